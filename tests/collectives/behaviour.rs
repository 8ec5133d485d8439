//! What the reference cannot show: refusals, barriers, derived communicators, and very large counts.

use std::fs::File;
use std::path::Path;
use std::ptr::{null, null_mut};
use std::time::Duration;
use std::{env, mem, thread};

use convoke::DataType::{Bf16, F32, U8};
use convoke::Transport::{PeerMemory, SharedMemory, Tcp};
use convoke::{Collectives, Communicator, Device, DeviceBuffer, ErrorKind, Op, Request, Scalar, Stream};

use crate::cases::{Cases, Manner, Scope};
use crate::driver::{Driver, Rank};
use crate::random::Random;
use crate::setup::Drive::{Processes, Threads};
use crate::setup::{Setup, room_for};
use crate::support;

fn setups() -> [Setup; 4] {
    [
        Setup::new(Threads, "hhhhh", &[SharedMemory]),
        Setup::new(Threads, "0011", &[PeerMemory]),
        Setup::new(Processes, "0h0h", &[PeerMemory, SharedMemory]),
        Setup::new(Processes, "hh0hh", &[SharedMemory, Tcp]).on_hosts("abcab"),
    ]
    .map(|setup| setup.thinned(8))
}

#[test]
fn a_refused_call_leaves_the_communicator_usable() {
    for setup in [Setup::new(Threads, "hh", &[SharedMemory]), Setup::new(Threads, "01", &[PeerMemory])] {
        let batches = Cases::medley(2, setup.clone().thinned(8).scope);
        setup.run(room_for(&batches, 2), |driver| {
            // One rank alone, so that a refusal that counted as a call would put it out of step.
            if driver.ranks[0].communicator.rank() == 1 {
                make_bad_calls(&mut driver.ranks[0]);
            }
            driver.run(&batches);
        });
    }
}

fn make_bad_calls(Rank { communicator, station }: &mut Rank) {
    let a = station.load(&[0; 1 << 16]);
    let at = |offset| a.wrapping_add(offset);
    let b = at(1024);
    let sum = Request::all_reduce(a, b, 8, F32, Op::Sum);
    for (request, words) in [
        (Request::all_reduce(null(), b, 8, F32, Op::Sum), "the input is null"),
        (Request::all_gather(a, null_mut(), 8, F32), "the output is null"),
        (Request::all_reduce(at(2), b, 8, F32, Op::Sum), "not aligned"),
        (Request::all_reduce(a, at(4), 8, F32, Op::Sum), "overlap"),
        (Request::all_gather(a, a, 8, F32), "overlap"),
        (Request::all_to_all(a, at(32), 8, F32), "overlap"),
        (Request::all_reduce(a, b, 8, F32, Op::Xor), "integer"),
        (Request::all_reduce(a, b, usize::MAX, F32, Op::Sum), "cannot exceed"),
        (Request::broadcast(a, b, 8, F32, 2), "the root is 2"),
        (Request::send(a, 8, F32, 7), "the peer is 7"),
        (Request::send(a, 8, F32, 1), "in one group"),
        (Request::all_reduce(a, b, 8, F32, Op::Max).premultiplied(Scalar::Value([0; 8])), "only a sum"),
        (sum.premultiplied(Scalar::At(null())), "the scalar is null"),
        (sum.biased(b), "the bias overlaps"),
        (Request::reduce(a, b, 8, F32, Op::Sum, 0).biased(at(2048)), "only an all-reduce"),
    ] {
        // SAFETY: a refused call touches nothing.
        let error = unsafe { communicator.submit(request, station.raw_stream(0)) }.unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::InvalidUsage), "{error:?}");
        assert!(error.to_string().contains(words) && error.to_string().contains("rank 1"), "{error}");
    }
}

#[test]
fn no_rank_leaves_a_barrier_before_all_have_come() {
    const FOLDER: &str = "CONVOKE_TEST_ARRIVALS";
    for setup in setups() {
        let folder = support::role().is_none().then(|| tempfile::tempdir().unwrap());
        let path = folder.as_ref().map_or("", |folder| folder.path().to_str().unwrap());
        setup.with(FOLDER, path).run(1 << 16, |driver| {
            let Rank { communicator, station } = &driver.ranks[0];
            let arrival = |late, rank| Path::new(&env::var(FOLDER).unwrap()).join(format!("{late}-{rank}"));
            for late in 0..communicator.ranks() {
                if communicator.rank() == late {
                    // Time for the others to leave, if the barrier would let them.
                    thread::sleep(Duration::from_millis(20));
                }
                File::create(arrival(late, communicator.rank())).unwrap();
                // SAFETY: it has no buffers, and the stream is the rank's.
                unsafe { communicator.submit(Request::barrier(), station.raw_stream(0)) }.unwrap();
                communicator.synchronize().unwrap();
                assert!((0..communicator.ranks()).all(|rank| arrival(late, rank).exists()));
            }
        });
    }
}

#[test]
fn a_split_orders_ranks_by_key_and_leaves_its_parent_working() {
    setups().iter().for_each(check_split);
}

pub fn check_split(setup: &Setup) {
    // Rank 0 stays out; the others part into odd and even, each in reverse.
    let members = |rank: usize| (1..setup.ranks()).rev().filter(|other| other % 2 == rank % 2).collect();
    check_derived(setup, members, |parent| {
        let rank = parent.rank();
        parent.split((rank > 0).then_some(rank as u32 % 2), -(rank as i32)).unwrap()
    });
}

#[test]
fn a_shrink_keeps_the_order_and_leaves_its_parent_working() {
    for setup in setups() {
        let members = |_| (0..setup.ranks()).filter(|&rank| rank != 1).collect();
        check_derived(&setup, members, |parent| (parent.rank() != 1).then(|| parent.shrink(&[1]).unwrap()));
    }
}

#[test]
fn a_shrink_waits_for_a_late_thread_that_has_aborted_the_parent() {
    let parents = Communicator::threads(&[Device::Host; 3]).unwrap();
    parents.iter().for_each(Communicator::abort);
    thread::scope(|scope| {
        for parent in &parents {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(300) * parent.rank() as u32);
                assert_eq!(parent.shrink(&[]).unwrap().ranks(), 3);
            });
        }
    });
}

/// `members` lists the old ranks of a rank's new communicator.
fn check_derived(
    setup: &Setup,
    members: impl Fn(usize) -> Vec<usize> + Sync,
    derive: impl Fn(&Communicator) -> Option<Communicator> + Sync,
) {
    let cases = |ranks| {
        // Without graphs, for whose sake all threads would have to meet.
        let batches = Cases::medley(ranks, Scope { large: 64 << 10, ..setup.scope }).into_iter();
        batches.filter(|batch| batch.manner != Manner::Graph).collect::<Vec<_>>()
    };
    let room = (1..=setup.ranks()).map(|ranks| room_for(&cases(ranks), ranks)).max().unwrap();
    setup.run(room, |Driver { ranks, meeting }| {
        let parent = &ranks[0].communicator;
        let (old, members, child) = (parent.rank(), members(parent.rank()), derive(parent));
        let place = members.iter().position(|&member| member == old).map(|rank| (rank, members.len()));
        assert_eq!(child.as_ref().map(|child| (child.rank(), child.ranks())), place);
        // Starting a communicator allocates, which may wait for running kernels.
        meeting.wait();

        if let Some(child) = child {
            let parent = mem::replace(&mut ranks[0].communicator, child);
            Driver { ranks, meeting }.run(&cases(members.len()));
            ranks[0].communicator = parent;
        }
        Driver { ranks, meeting }.run(&cases(setup.ranks()));
    });
}

#[test]
fn across_hosts_all_ranks_get_the_same_bits_however_sums_round() {
    const ROOM: usize = 8 << 20;
    let setup = Setup::new(Processes, "hh0hh0", &[SharedMemory, Tcp]).on_hosts("abcadb");
    setup.run(ROOM, |driver| {
        let Rank { communicator, station } = &mut driver.ranks[0];
        let mut random = Random::new(communicator.rank());
        for (data_type, bytes) in
            [64, 8 << 10, 1 << 20].into_iter().flat_map(|bytes| [(F32, bytes), (Bf16, bytes)])
        {
            let mut image = vec![0; ROOM];
            // Between 1 and 2, as either type.
            let halves = bytemuck::cast_slice_mut(&mut image[..bytes]);
            halves.fill_with(|| (0x3f80 | random.below(0x80) as u16).to_ne_bytes());
            let (sums, stream) = (station.load(&image), station.raw_stream(0));
            // SAFETY: the station has room for a block more than there are ranks, and is left alone.
            unsafe {
                communicator
                    .submit(
                        Request::all_reduce(sums, sums, bytes / data_type.size(), data_type, Op::Sum),
                        stream,
                    )
                    .unwrap();
                communicator.submit(Request::all_gather(sums, sums.add(bytes), bytes, U8), stream).unwrap();
            }
            let after = station.unload(ROOM);
            assert!(after[..bytes] != image[..bytes]);
            assert!(
                after[bytes..]
                    .chunks(bytes)
                    .take(communicator.ranks())
                    .all(|theirs| *theirs == after[..bytes])
            );
        }
    });
}

#[test]
#[ignore = "needs 9 GiB, and a release build to be quick"]
fn a_count_beyond_32_bits_works() {
    check_large_count(&[Device::Host; 2]);
}

/// On two ranks, through the peers' buffers and through slots.
pub fn check_large_count(devices: &[Device; 2]) {
    const COUNT: usize = (1 << 32) + 12_345;
    const MARKS: [usize; 5] = [0, (1 << 31) + 1, (1 << 32) - 1, (1 << 32) + 2, COUNT - 1];
    let run = || {
        let ranks = Communicator::threads(devices).unwrap();
        let mut buffers = [(); 2].map(|()| vec![1u8; COUNT]);
        for (mark, value) in MARKS.into_iter().zip(10..) {
            buffers.iter_mut().for_each(|buffer| buffer[mark] = value);
        }
        if devices[0] == Device::Host {
            let mut calls = ranks.iter().zip(&mut buffers);
            convoke::scope(|scope| {
                calls.try_for_each(|(rank, buffer)| scope.with(rank).all_reduce_in_place(buffer, Op::Sum))
            })
            .unwrap();
        } else {
            let streams = devices.map(|device| Stream::new(device).unwrap());
            let mut copies =
                [0, 1].map(|rank| DeviceBuffer::from_slice(devices[rank], &buffers[rank]).unwrap());
            for ((rank, stream), copy) in ranks.iter().zip(&streams).zip(&mut copies) {
                rank.on(stream).all_reduce_in_place(copy, Op::Sum).unwrap();
            }
            buffers = [0, 1].map(|rank| copies[rank].to_vec(&streams[rank]).unwrap());
        }
        let twos = vec![2; 1 << 20];
        for buffer in &mut buffers {
            assert_eq!(MARKS.map(|mark| mem::replace(&mut buffer[mark], 2)), [20, 22, 24, 26, 28]);
            assert!(buffer.chunks(twos.len()).all(|chunk| *chunk == twos[..chunk.len()]));
        }
    };
    for zero_copy in ["1", "0"] {
        support::in_child(|command| _ = command.env("CONVOKE_ZERO_COPY", zero_copy), run);
    }
}
