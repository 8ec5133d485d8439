//! Abort and destroy: bounded, safe beside any call, and safe for graphs that outlive them.

use std::ptr::null_mut;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use convoke::DataType::F32;
use convoke::{Communicator, Device, ErrorKind, Graph, Op, Request};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

use crate::holdings::live;
use crate::job::{Job, Site};
use crate::rank::{LARGE, Rank, TINY, Work, expect_error};
use crate::support::wait_until;

#[test]
fn abort_from_another_thread_releases_a_waiting_call() {
    for site in Site::BOTH {
        Job::new(site, 1).run(|me| {
            let mut slowest = Duration::ZERO;
            for work in Work::ON_EACH_WIRE {
                let [mut aborted, mut late] = me.threads();
                let handle = aborted.communicator.clone();
                let waiter = thread::spawn(move || (aborted.work(work), Instant::now(), aborted));
                // Either order is right; this makes the interesting one likely.
                thread::sleep(Duration::from_millis(30));
                let start = Instant::now();
                handle.abort();
                let (outcome, released, _aborted) = waiter.join().unwrap();
                slowest = slowest.max(released - start);
                assert_eq!(expect_error(outcome, &["rank 0 was aborted"]).kind(), ErrorKind::Aborted);
                expect_error(Err::<(), _>(late.work_until_error(work)), &["rank 0", "aborted its"]);
            }
            me.figure(format_args!("released within {slowest:.1?}"));
        });
    }
}

#[test]
fn a_thread_aborted_in_mid_call_gets_its_buffers_back_and_spoils_no_result() {
    for site in Site::BOTH {
        Job::new(site, 1).run(|me| {
            for (round, work) in Work::ON_EACH_WIRE.into_iter().cycle().take(8).enumerate() {
                let mut ranks = me.threads::<3>();
                let (victim, warm) = (ranks[round % 3].communicator.clone(), Barrier::new(4));
                thread::scope(|scope| {
                    for rank in &mut ranks {
                        scope.spawn(|| {
                            rank.work(work).unwrap();
                            warm.wait();
                            work_until_aborted(rank, work);
                        });
                    }
                    warm.wait();
                    thread::sleep(Duration::from_micros(700 * round as u64));
                    victim.abort();
                });
                assert!(ranks.iter().all(|rank| rank.buffers.output_is_clear()), "a late write in {work:?}");
            }
        });
    }
}

#[test]
fn a_process_aborted_in_mid_call_spoils_no_result() {
    for site in [Site::Host, Site::HostTcp, Site::Gpu] {
        for work in Work::ON_EACH_WIRE {
            Job::new(site, 3).run(|me| {
                let mut rank = me.join();
                if me.rank == 1 {
                    let handle = rank.communicator.clone();
                    thread::spawn(move || {
                        thread::sleep(Duration::from_millis(20));
                        handle.abort();
                    });
                }
                work_until_aborted(&mut rank, work);
                me.meet("done");
            });
        }
    }
}

#[test]
fn a_buffer_on_the_mapped_wire_can_be_unmapped_as_soon_as_its_call_has_failed() {
    const BYTES: usize = 8 << 20;
    let call_until_aborted = |communicator: &Communicator| {
        // SAFETY: the mapping is new and long enough, and is taken away only after the last call has ended.
        // Its addresses stay reserved, so that a late access faults.
        unsafe {
            let pages =
                mmap_anonymous(null_mut(), BYTES, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)
                    .unwrap();
            let request = Request::all_reduce(pages.cast(), pages.cast(), BYTES / 4, F32, Op::Sum);
            while communicator.submit(request, null_mut()).is_ok() {}
            mprotect(pages, BYTES, MprotectFlags::empty()).unwrap();
        }
    };
    Job::new(Site::Host, 1).run(|_| {
        for round in 0..12 {
            let ranks = Communicator::threads(&[Device::Host; 3]).unwrap();
            thread::scope(|scope| {
                ranks.iter().for_each(|rank| drop(scope.spawn(move || call_until_aborted(rank))));
                thread::sleep(Duration::from_millis(3 * round as u64));
                ranks[round % 3].abort();
            });
        }
    });
}

#[test]
fn destroy_waits_for_queued_work_and_for_no_peers_destroy() {
    Job::new(Site::Gpu, 1).run(|me| {
        let mut ranks = me.threads::<3>();
        ranks.iter_mut().for_each(|rank| rank.start(Work::Sum(LARGE)).unwrap());
        for Rank { communicator, buffers } in ranks {
            drop(communicator);
            assert!(buffers.output_starts_with(&vec![6.0; LARGE]));
        }
    });
}

#[test]
fn a_graph_replayed_after_destroy_or_abort_does_nothing() {
    for aborts in [false, true] {
        Job::new(Site::Gpu, 1).run(|me| {
            let mut ranks = me.threads::<2>();
            let graphs = ranks.each_mut().map(capture);
            if aborts {
                graphs[0].launch(&ranks[0].buffers.stream()).unwrap();
                ranks.iter().for_each(|rank| rank.communicator.abort());
            }
            let mut buffers = ranks.map(|rank| rank.buffers);
            wait_until("all but the page of each status is released", || live(c"pinned") <= 2);
            for (graph, buffers) in graphs.iter().zip(&mut buffers) {
                buffers.clear_output();
                graph.launch(&buffers.stream()).unwrap();
                assert!(buffers.output_is_clear());
            }
        });
    }
}

#[test]
fn an_aborted_rank_with_graphs_ends_without_waiting_for_other_communicators() {
    Job::new(Site::Gpu, 1).run(|me| {
        let ([mut waiting, mut late], [mut aborted]) = (me.threads(), me.threads());
        let _graph = capture(&mut aborted);
        waiting.start(Work::Sum(TINY)).unwrap();
        aborted.communicator.abort();
        drop(aborted);
        late.sum(TINY).unwrap();
    });
}

/// Then reuses the buffers at once, as a caller may.
fn work_until_aborted(rank: &mut Rank, work: Work) {
    let error = rank.work_until_error(work);
    rank.buffers.spoil_input();
    rank.buffers.clear_output();
    expect_error(Err::<(), _>(error), &["aborted"]);
}

/// A graph with a call on each wire.
fn capture(rank: &mut Rank) -> Graph {
    rank.buffers
        .stream()
        .capture(|| Work::ON_EACH_WIRE.into_iter().try_for_each(|work| rank.start(work)))
        .unwrap()
}
