//! The parts that the ranks of a [`Job`](crate::job::Job) play.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;
use std::{process, thread};

use convoke::DataType::{F32, U32};
use convoke::Op::Sum;
use convoke::{Error, Request, Result};

use crate::support;
use crate::worker::Worker;

/// Elements that need more slots than a FIFO has, and do not fill the last.
pub const LARGE: usize = 300_001;

/// The status of a rank that exits in the middle of its work.
pub const INTERRUPTED: i32 = 7;

/// `part` is a name, and for some a number. An error is printed, and ends the process with status 1.
pub fn play(part: &str) {
    let (name, number) =
        part.split_once(' ').map_or((part, 0), |(name, number)| (name, number.parse().unwrap()));
    let report = |error: &Error| println!("error: {error}");
    let outcome = Worker::join().inspect_err(report).and_then(|worker| {
        match name {
            "everything" => everything(&worker),
            "everything-and-close" => everything(&worker).map(|()| close_plugin(worker)),
            "sum-after-shutdown" => sum_after_shutdown(worker),
            "sum" => sum(&worker, number),
            "sum-and-exit" => sum(&worker, number).map(|()| process::exit(0)),
            "sum-for-ever" => sum_for_ever(&worker, number),
            "survive" => survive(&worker),
            "shrink-awaiting" => shrink_awaiting(&worker, number),
            "exit-meanwhile" => exit_meanwhile(&worker, number),
            "sum-floats" => sum_floats(&worker),
            "disagree" => sum(&worker, if worker.place().0 == number { LARGE } else { 8 }),
            "leave-early" if worker.place().0 == 1 => Ok(()),
            "leave-early" => need_rank_1(&worker, number),
            "split" => split(worker),
            _ => panic!("there is no part {name}"),
        }
        .inspect_err(report)
    });
    if outcome.is_err() {
        process::exit(1);
    }
}

fn sum_after_shutdown(worker: Worker) -> Result<()> {
    sum(&worker, 8)?;
    drop(worker);
    convoke::shutdown()?;
    let worker = Worker::new(convoke::Communicator::from_env(|_| convoke::Device::Host)?)?;
    assert!(worker.communicator.transports().contains(&convoke::Transport::Plugin));
    sum(&worker, 8)
}

/// Waits until the strict plugin has no connection left.
fn close_plugin(worker: Worker) {
    drop(worker);
    support::wait_until("all connections are closed", || {
        support::strict_plugin::counter("strict_connections") == 0
    });
}

/// What `rank` puts in: `len` elements from `first` on.
fn data(rank: usize, first: usize, len: usize) -> Vec<u32> {
    (first as u32..(first + len) as u32)
        .map(|index| index.wrapping_mul(2_654_435_761).wrapping_add(unit(rank)))
        .collect()
}

/// The sum of all ranks' [`data`].
fn total(ranks: usize, first: usize, len: usize) -> Vec<u32> {
    let units = (0..ranks).map(unit).fold(0, u32::wrapping_add);
    data(0, first, len).iter().map(|value| value.wrapping_mul(ranks as u32).wrapping_add(units)).collect()
}

fn unit(rank: usize) -> u32 {
    (rank as u32).wrapping_pow(3).wrapping_mul(40_503)
}

#[track_caller]
fn check(found: &[u32], expected: &[u32]) {
    if found != expected {
        panic!(
            "element {:?} of {} is wrong",
            found.iter().zip(expected).position(|(a, b)| a != b),
            found.len()
        );
    }
}

fn sum(worker: &Worker, count: usize) -> Result<()> {
    let (me, ranks) = worker.place();
    let found =
        worker.run(&data(me, 0, count), count, |i, o| [Request::all_reduce(i, o, count, U32, Sum)])?;
    check(&found, &total(ranks, 0, count));
    Ok(())
}

fn everything(worker: &Worker) -> Result<()> {
    let (me, ranks) = worker.place();
    for (root, n) in [(0, 1), (ranks - 1, 1000), (ranks / 2, LARGE / 4)] {
        let (block, blocks, all) = (data(me, 0, n), data(me, 0, n * ranks), n * ranks);
        let from_each = |first| (0..ranks).flat_map(|rank| data(rank, first, n)).collect::<Vec<_>>();
        sum(worker, all)?;
        check(&worker.run(&block, all, |i, o| [Request::all_gather(i, o, n, U32)])?, &from_each(0));
        check(
            &worker.run(&blocks, n, |i, o| [Request::reduce_scatter(i, o, n, U32, Sum)])?,
            &total(ranks, me * n, n),
        );
        check(
            &worker.run(&blocks, all, |i, o| [Request::broadcast(i, o, all, U32, root)])?,
            &data(root, 0, all),
        );
        check(&worker.run(&blocks, all, |i, o| [Request::all_to_all(i, o, n, U32)])?, &from_each(me * n));
        check(
            &worker.run(&blocks, n, |i, o| [Request::scatter(i, o, n, U32, root)])?,
            &data(root, me * n, n),
        );
        let reduced = worker.run(&blocks, all, |i, o| [Request::reduce(i, o, all, U32, Sum, root)])?;
        let gathered = worker.run(&block, all, |i, o| [Request::gather(i, o, n, U32, root)])?;
        if me == root {
            check(&reduced, &total(ranks, 0, all));
            check(&gathered, &from_each(0));
        }
    }
    pass_round(worker)?;
    replay(worker)
}

fn pass_round(worker: &Worker) -> Result<()> {
    let (me, ranks) = worker.place();
    let (next, previous) = ((me + 1) % ranks, (me + ranks - 1) % ranks);
    // Lengths on both sides of the one from which a message's header no longer fits its slot.
    for n in [0, 5, (128 << 10) - 20, (128 << 10) - 16, 128 << 10, LARGE] {
        let both = |i, o| [Request::receive(o, n, U32, previous), Request::send(i, n, U32, next)];
        check(&worker.run(&data(me, 0, n), n, both)?, &data(previous, 0, n));
    }
    // A small send, on a new route too, does not wait for its receive.
    worker.run(&data(me, 0, 9), 0, |i, _| [Request::send(i, 9, U32, previous)])?;
    check(&worker.run(&[], 9, |_, o| [Request::receive(o, 9, U32, next)])?, &data(next, 0, 9));
    Ok(())
}

/// Sums in place three times: on a GPU by a graph, which posts without telling the progress proxy.
fn replay(worker: &Worker) -> Result<()> {
    let (me, ranks) = worker.place();
    let mut array = worker.array(&data(me, 0, 5000))?;
    let request = Request::all_reduce(array.start(), array.start(), 5000, U32, Sum);
    // SAFETY: the array is read below.
    let call = || unsafe { worker.submit([request]) };
    match &worker.stream {
        Some(stream) => {
            stream.capture(call).and_then(|graph| (0..3).try_for_each(|_| graph.launch(stream)))?
        }
        None => (0..3).try_for_each(|_| call())?,
    }
    let expected: Vec<_> =
        total(ranks, 0, 5000).iter().map(|sum| sum.wrapping_mul((ranks * ranks) as u32)).collect();
    check(&worker.read(&array)?, &expected);
    Ok(())
}

fn sum_for_ever(worker: &Worker, count: usize) -> Result<()> {
    sum(worker, count)?;
    println!("under way");
    loop {
        sum(worker, count)?;
    }
}

/// Works until ranks are lost, then shrinks by one more at a time, and prints who is left.
fn survive(worker: &Worker) -> Result<()> {
    let (mut outcome, mut lost) = (sum_for_ever(worker, 8).map(|()| unreachable!()), Vec::new());
    while let Some(rank) = outcome.as_ref().err().and_then(Error::lost_rank) {
        lost.push(rank);
        outcome = worker.communicator.shrink(&lost);
    }
    let child = Worker::new(outcome?)?;
    sum(&child, LARGE)?;
    println!("left: {} ranks", child.place().1);
    Ok(())
}

/// All abort, and all but the `late` rank shrink by nobody. That one reports once they are waiting for it.
fn shrink_awaiting(worker: &Worker, late: usize) -> Result<()> {
    worker.communicator.abort();
    if worker.place().0 == late {
        thread::sleep(Duration::from_millis(400));
        println!("under way");
        loop {
            thread::park();
        }
    }
    println!("under way");
    worker.communicator.shrink(&[]).map(drop)
}

/// Another thread calls `exit` after so many microseconds of calls.
#[expect(clippy::disallowed_methods, reason = "the thread is the program's, not convoke's")]
fn exit_meanwhile(worker: &Worker, microseconds: usize) -> Result<()> {
    sum(worker, 8)?;
    thread::scope(|scope| {
        scope.spawn(|| sum_for_ever(worker, 50_000));
        thread::sleep(Duration::from_micros(microseconds as u64));
        process::exit(INTERRUPTED)
    })
}

/// Prints a digest of sums whose bits depend on the order of addition.
fn sum_floats(worker: &Worker) -> Result<()> {
    let (me, mut digest) = (worker.place().0, DefaultHasher::new());
    for n in [7, 5000, LARGE] {
        let input: Vec<_> =
            data(me + 1, 0, n).iter().map(|&bits| (1.0 / (bits % 1009 + 1) as f32).to_bits()).collect();
        worker.run(&input, n, |i, o| [Request::all_reduce(i, o, n, F32, Sum)])?.hash(&mut digest);
    }
    println!("digest: {:x}", digest.finish());
    Ok(())
}

/// Makes one of three calls that cannot end without rank 1.
fn need_rank_1(worker: &Worker, way: usize) -> Result<()> {
    let n = 8 * LARGE;
    match way {
        0 => sum(worker, 8),
        1 => worker.run(&[], 8, |_, o| [Request::receive(o, 8, U32, 1)]).map(drop),
        _ => worker.run(&vec![0; n], 0, |i, _| [Request::send(i, n, U32, 1)]).map(drop),
    }
}

/// Works in the odd or the even ranks' communicator, before and after its parent has gone.
fn split(parent: Worker) -> Result<()> {
    let child = parent.communicator.split(Some(parent.place().0 as u32 % 2), 0)?.unwrap();
    assert_eq!(child.transports().last(), parent.communicator.transports().last());
    let child = Worker::new(child)?;
    sum(&child, LARGE)?;
    sum(&parent, LARGE)?;
    drop(parent);
    sum(&child, LARGE)
}
