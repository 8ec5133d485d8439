//! Host ranks that several threads use at once. `scripts/sanitize` runs these under ThreadSanitizer too.

use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::Barrier;
use std::time::Duration;
use std::{iter, thread};

use convoke::{Collectives, Communicator, Device, ErrorKind, Op};

use crate::c_abi::*;
use crate::job::{Job, Site};
use crate::rank::{LARGE, MEDIUM, TINY, Work};
use crate::support::wait_until;

#[test]
fn threads_get_right_results_on_every_wire() {
    for zero_copy in [0, 1] {
        Job::new(Site::Host, 1).env("CONVOKE_ZERO_COPY", zero_copy).run(|me| {
            let works = || Work::ON_EACH_WIRE.into_iter().chain([Work::Sum(MEDIUM)]).cycle().take(20);
            thread::scope(|scope| {
                for mut rank in me.threads::<3>() {
                    scope.spawn(move || works().for_each(|work| rank.work(work).unwrap()));
                }
            });
        });
    }
}

#[test]
fn callers_and_the_progress_proxy_share_a_rank() {
    let work = |rank: &Communicator| {
        let mut buffers = [TINY, LARGE, MEDIUM, TINY, LARGE].map(|count| vec![1.0f32; count]);
        convoke::scope(|scope| {
            buffers.iter_mut().try_for_each(|buffer| {
                scope.with(rank).all_reduce_in_place(buffer, Op::Sum)?;
                scope.start()
            })?;
            rank.barrier()
        })
        .unwrap();
        assert!(buffers.iter().flatten().all(|&sum| sum == 2.0));
    };
    let exchange = |rank: &Communicator| {
        for number in 0..200 {
            let mut received = [-1];
            rank.send(&[number], 1 - rank.rank()).unwrap();
            rank.receive(&mut received, 1 - rank.rank()).unwrap();
            assert_eq!(received, [number]);
        }
    };
    Job::new(Site::Host, 1).run(|_| {
        let ranks = Communicator::threads(&[Device::Host; 2]).unwrap();
        thread::scope(|scope| {
            for rank in &ranks {
                scope.spawn(move || (0..5).for_each(|_| work(rank)));
                scope.spawn(move || exchange(rank));
            }
        });
    });
}

#[test]
fn abort_destroy_and_shutdown_may_race_calls_requests_splits_and_queries() {
    let endings: [fn(Handle) -> c_int; 3] =
        [|comm| ncclCommAbort(comm), |comm| ncclCommDestroy(comm), |_| convokeShutdown()];
    Job::new(Site::Host, 1).run(|_| {
        for round in 0..36 {
            let (mut comms, start) = ([0; 2], Barrier::new(3));
            // SAFETY: there is room for both handles.
            assert_eq!(unsafe { ncclCommInitAll(comms.as_mut_ptr(), 2, null()) }, SUCCESS);
            thread::scope(|scope| {
                for comm in comms {
                    let start = &start;
                    scope.spawn(move || {
                        (0..round / 3).for_each(|step| assert_eq!(take_step(comm, step), SUCCESS));
                        start.wait();
                        let failure =
                            (round / 3..).map(|step| take_step(comm, step)).find(|&it| it != SUCCESS);
                        assert!((INVALID_ARGUMENT..=REMOTE_ERROR).contains(&failure.unwrap()), "{failure:?}");
                    });
                }
                // SAFETY: the result has a place.
                let is_stale = move || unsafe { ncclCommGetAsyncError(comms[0], &mut 0) } != SUCCESS;
                scope.spawn(move || wait_until("the handle is stale", is_stale));
                start.wait();
                assert_eq!(endings[round % 3](comms[0]), SUCCESS);
            });
            assert_eq!(convokeShutdown(), SUCCESS);
        }
    });
}

#[test]
fn an_abort_at_any_point_of_a_split_reaches_the_other_rank() {
    Job::new(Site::Host, 1).env("CONVOKE_TIMEOUT", 20).run(|_| {
        for round in 0..200 {
            let ranks = Communicator::threads(&[Device::Host; 2]).unwrap();
            thread::scope(|scope| {
                for rank in &ranks {
                    scope.spawn(move || {
                        let failure = iter::repeat_with(|| rank.split(Some(0), 0)).find(Result::is_err);
                        assert_ne!(failure.unwrap().unwrap_err().kind(), ErrorKind::Timeout);
                    });
                }
                thread::sleep(Duration::from_micros(5 * round));
                ranks[round as usize % 2].abort();
            });
        }
    });
}

/// One of four kinds of call, by turns. A success must be right.
fn take_step(comm: Handle, step: usize) -> c_int {
    let (mut values, mut handle) = (vec![1.0f32; if step.is_multiple_of(4) { TINY } else { LARGE }], 0);
    let (buffer, count) = (values.as_mut_ptr(), values.len());
    // SAFETY: the buffer outlives the call, and the request is waited for.
    let result = unsafe {
        let sum = || ncclAllReduce(buffer, buffer, count, FLOAT, 0, comm, null_mut());
        match step % 4 {
            0 | 1 => sum(),
            2 => [ncclGroupStart(), sum(), convokeGroupEndAsync(&mut handle), convokeRequestWait(handle)]
                .into_iter()
                .fold(SUCCESS, c_int::max),
            _ => return ncclCommSplit(comm, 0, 0, &mut handle, null()).max(ncclCommDestroy(handle)),
        }
    };
    assert!(result != SUCCESS || values.iter().all(|&sum| sum == 2.0));
    result
}
