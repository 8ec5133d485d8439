//! A forked child leaves its parent's ranks alone, and can have ranks of its own.

use std::panic::{self, AssertUnwindSafe};
use std::process;

use convoke::{Communicator, Device, UniqueId};
use rustix::process::{Pid, Signal, WaitOptions, set_parent_process_death_signal, waitpid};

use crate::job::{Job, Site};
use crate::rank::{LARGE, Rank, TINY, expect_error};

#[test]
fn a_child_cannot_use_or_harm_its_parents_ranks() {
    for site in [Site::Host, Site::HostTcp, Site::Gpu] {
        Job::new(site, 2).run(|me| {
            let mut rank = Some(me.join());
            expect_success(fork(|| {
                let inherited = rank.take().unwrap();
                expect_error(inherited.communicator.status(), &["forked"]);
                expect_error(inherited.communicator.split(Some(0), 0), &["forked"]);
                inherited.communicator.abort();
            }));
            rank.unwrap().sum(LARGE).unwrap();
        });
    }
}

#[test]
fn a_child_of_a_gpu_rank_gets_an_error_from_the_gpu_and_can_use_the_host() {
    Job::new(Site::Gpu, 1).run(|me| {
        let _rank = me.join();
        expect_success(fork(|| {
            expect_error(Communicator::threads(&[me.device]), &["forked"]);
            Rank::new(Communicator::threads(&[Device::Host]).unwrap().remove(0)).sum(TINY).unwrap();
        }));
    });
}

#[test]
fn children_can_join_with_an_id_that_their_parent_made() {
    for site in Site::BOTH {
        Job::new(site, 1).run(|_| {
            let id = UniqueId::new().unwrap();
            let play = |rank| {
                Rank::new(Communicator::join(&id, rank, 2, site.device(rank)).unwrap()).sum(LARGE).unwrap()
            };
            [0, 1].map(|rank| fork(|| play(rank))).into_iter().for_each(expect_success);
        });
    }
}

#[test]
fn a_live_child_does_not_hide_its_parents_death() {
    for site in [Site::Host, Site::HostTcp, Site::Gpu] {
        Job::new(site, 2).killing(1).run(|me| {
            let mut rank = me.join();
            if me.rank == 1 {
                fork(|| {
                    set_parent_process_death_signal(None).unwrap();
                    me.post("forked", "");
                    me.fetch("told");
                    me.post("leaving", "");
                });
                me.fetch("forked");
                me.die();
            }
            expect_error(rank.sum(TINY), &["rank 1", "died"]);
            me.post("told", "");
            me.fetch("leaving");
        });
    }
}

/// Runs `body` in a child, which then exits with its handlers.
fn fork(body: impl FnOnce()) -> Pid {
    // SAFETY: glibc keeps its allocator usable, and the harness's other thread holds no lock while it waits.
    Pid::from_raw(unsafe { libc::fork() }).unwrap_or_else(|| {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        process::exit(panic::catch_unwind(AssertUnwindSafe(body)).is_err().into())
    })
}

fn expect_success(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "the forked child ended with {status:?}");
}
