//! Ranks that disagree on a call all get an error that shows both calls, and never a wrong result.

use std::thread;

use convoke::DataType::{F32, I32};
use convoke::Op::{Max, Sum};
use convoke::{Communicator, ErrorKind, Request};

use crate::job::{Job, Site};
use crate::rank::{Call, LARGE, MEDIUM, Rank, TINY, expect_error};
use crate::support::wait_until;

/// A call, and how an error shows it.
type Shown = (Call, &'static str);

const SMALL_SUM: Shown = (|i, o| Request::all_reduce(i, o, TINY, F32, Sum), "all_reduce(count 7, f32, sum)");
const LARGE_SUM: Shown =
    (|i, o| Request::all_reduce(i, o, LARGE, F32, Sum), "all_reduce(count 131072, f32, sum)");

/// What ranks 0 and 2 call, and what rank 1 does.
const DISAGREEMENTS: &[[Shown; 2]] = &[
    [SMALL_SUM, (|i, o| Request::all_gather(i, o, TINY, F32), "all_gather(count 7, f32)")],
    [LARGE_SUM, (|i, o| Request::all_gather(i, o, LARGE, F32), "all_gather(count 131072, f32)")],
    [SMALL_SUM, (|_, _| Request::barrier(), "barrier")],
    [SMALL_SUM, (|i, o| Request::all_reduce(i, o, 8, F32, Sum), "all_reduce(count 8,")],
    [SMALL_SUM, (|i, o| Request::all_reduce(i, o, 0, F32, Sum), "all_reduce(count 0,")],
    [SMALL_SUM, LARGE_SUM],
    [LARGE_SUM, SMALL_SUM],
    [LARGE_SUM, (|i, o| Request::all_reduce(i, o, MEDIUM, F32, Sum), "all_reduce(count 5000,")],
    [SMALL_SUM, (|i, o| Request::all_reduce(i, o, TINY, I32, Sum), "all_reduce(count 7, i32")],
    [LARGE_SUM, (|i, o| Request::all_reduce(i, o, LARGE, F32, Max), "f32, max)")],
    // Rank 1 waits for a rank that sends it nothing.
    [
        (|i, o| Request::broadcast(i, o, TINY, F32, 2), "f32, root 2)"),
        (|i, o| Request::broadcast(i, o, TINY, F32, 0), "f32, root 0)"),
    ],
    // Each root waits for the other.
    [
        (|i, o| Request::reduce(i, o, TINY, F32, Sum, 0), "sum, root 0)"),
        (|i, o| Request::reduce(i, o, TINY, F32, Sum, 1), "sum, root 1)"),
    ],
];

#[test]
fn processes_that_disagree_are_shown_both_calls() {
    for site in Site::ALL {
        Job::new(site, 3).run(|me| {
            let parent = me.join();
            for (index, calls) in DISAGREEMENTS.iter().enumerate() {
                let mut rank = Rank::new(parent.communicator.split(Some(0), 0).unwrap().unwrap());
                me.meet(&format!("split {index}"));
                disagree(&mut rank, calls);
                me.meet(&format!("told {index}"));
            }
        });
    }
}

#[test]
fn threads_that_disagree_are_shown_both_calls() {
    for site in Site::BOTH {
        Job::new(site, 1).run(|me| {
            for calls in DISAGREEMENTS {
                let mut ranks = me.threads::<3>();
                thread::scope(|scope| {
                    ranks.iter_mut().for_each(|rank| drop(scope.spawn(|| disagree(rank, calls))))
                });
            }
        });
    }
}

#[test]
fn a_receive_that_disagrees_with_its_send_is_shown_both() {
    for site in [Site::Host, Site::HostTcp, Site::Gpu, Site::GpuTcp] {
        Job::new(site, 2).run(|me| {
            let parent = me.join();
            for (sent, received, data_type) in [
                (TINY, 8, F32),
                (TINY, TINY, I32),
                (0, TINY, F32),
                (3 * LARGE, TINY, F32),
                (TINY, LARGE, F32),
            ] {
                let mut rank = Rank::new(parent.communicator.split(Some(0), 0).unwrap().unwrap());
                if me.rank == 0 {
                    // A sender may finish first.
                    let _ = rank.run(|input, _| Request::send(input, sent, F32, 1));
                } else {
                    rank.run(|_, output| Request::receive(output, received, data_type, 0)).unwrap_err();
                }
                expect_mismatch(
                    &rank.communicator,
                    [&format!("(count {sent}, f32)"), &format!("(count {received}, {data_type})")],
                );
            }
        });
    }
}

/// A rank may finish a rooted call if it only sends, or hears only from ranks that agree with it.
fn disagree(rank: &mut Rank, calls: &[Shown; 2]) {
    let number = rank.communicator.rank();
    let (call, shown) = calls[usize::from(number == 1)];
    let outcome = rank.run(call);
    let may_finish = shown.contains("root") && number != 1;
    assert!(outcome.is_err() || may_finish, "rank {number} finished {shown}");
    // Ranks that wait for nothing more may find the mismatch only in their next call.
    if outcome.is_ok() {
        let _ = rank.run(call);
    }
    expect_mismatch(&rank.communicator, calls.map(|(_, shown)| shown));
}

fn expect_mismatch(communicator: &Communicator, [one, other]: [&str; 2]) {
    wait_until("the mismatch is known", || communicator.status().is_err());
    assert_eq!(expect_error(communicator.status(), &["rank 1", one, other]).kind(), ErrorKind::Mismatch);
}
