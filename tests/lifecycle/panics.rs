//! A panic hangs no peer, and leaves no call behind on buffers that it has unwound.

use std::panic::{self, AssertUnwindSafe};

use convoke::DataType::F32;
use convoke::{Collectives, Op, Request};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::job::{Job, Site};
use crate::rank::{TINY, expect_error};

#[test]
fn a_rank_that_panics_releases_its_peers() {
    for site in Site::BOTH {
        Job::new(site, 2).exiting(1, 101).run(|me| {
            let mut rank = me.join();
            if me.rank == 0 {
                expect_error(rank.sum(TINY), &["rank 1", "aborted"]);
                return;
            }
            if site == Site::Gpu {
                // Nobody will ever send this, so an ordinary drop would wait for good.
                rank.submit(|_, output| vec![Request::receive(output, TINY, F32, 0)]).unwrap();
            }
            panic!("on purpose");
        });
    }
}

#[test]
fn a_panic_does_not_wait_for_a_background_call_whose_peer_waits_for_the_rest() {
    Job::new(Site::Host, 2).exiting(1, 101).run(|me| {
        let (rank, mut answer) = (me.join(), [0]);
        if me.rank == 0 {
            expect_error(rank.communicator.receive(&mut answer, 1), &["rank 1", "aborted"]);
            return;
        }
        let _ = convoke::scope::<()>(|scope| {
            scope.with(&rank.communicator).receive(&mut answer, 0)?;
            scope.start()?;
            panic!("on purpose, before the question is sent");
        });
    });
}

#[test]
fn a_log_that_panics_while_a_group_starts_leaves_no_call_on_its_buffers() {
    Job::new(Site::Host, 1).run(|me| {
        let ([rank], mut outputs) = (me.threads(), [[0]; 2]);
        let (rank, [first, second]) = (&*rank.communicator, &mut outputs);
        // Only the first use of a collective is logged.
        rank.all_reduce(&[0], first, Op::Sum).unwrap();
        let outcome = with_broken_log(|| {
            convoke::scope(|scope| {
                scope.with(rank).all_reduce(&[1], first, Op::Sum)?;
                scope.with(rank).all_gather(&[1], second)
            })
        });
        assert!(outcome.is_err());
        outputs = [[0]; 2];
        rank.barrier().unwrap();
        assert_eq!(std::hint::black_box(&outputs), &[[0]; 2]);
    });
}

#[test]
fn a_log_that_panics_in_the_middle_of_a_call_ends_it_with_an_error() {
    Job::new(Site::HostTcp, 2).killing(1).run(|me| {
        let mut rank = me.join();
        rank.sum(TINY).unwrap();
        if me.rank == 1 {
            me.fetch("calling");
            me.die();
        }
        me.post("calling", "");
        // The end of the connection is logged.
        with_broken_log(|| rank.sum(TINY)).expect("the call unwound").unwrap_err();
    });
}

/// Runs `body` with a subscriber that panics, as one that prints to a closed pipe does.
fn with_broken_log<T>(body: impl FnOnce() -> T) -> std::thread::Result<T> {
    struct Broken;
    impl Subscriber for Broken {
        fn enabled(&self, _: &Metadata<'_>) -> bool {
            true
        }
        fn event(&self, _: &Event<'_>) {
            panic!("on purpose");
        }
        fn new_span(&self, _: &Attributes<'_>) -> Id {
            Id::from_u64(1)
        }
        fn record(&self, _: &Id, _: &Record<'_>) {}
        fn record_follows_from(&self, _: &Id, _: &Id) {}
        fn enter(&self, _: &Id) {}
        fn exit(&self, _: &Id) {}
    }
    panic::catch_unwind(AssertUnwindSafe(|| tracing::subscriber::with_default(Broken, body)))
}
