//! What ranks allocate: a bounded amount at the start, and nothing for a collective that has been made once.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::process::Command;

use convoke::Transport::{PeerMemory, SharedMemory, Tcp};
use convoke::{Communicator, DataType, Device, Op, Request};

use crate::driver::Rank;
use crate::setup::{Drive, Setup};
use crate::support;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn a_warm_call_on_the_host_allocates_nothing() {
    check(Setup::new(Drive::Threads, "hhh", &[SharedMemory]));
    check(Setup::new(Drive::Processes, "hh", &[SharedMemory]));
    check(Setup::new(Drive::Processes, "hh", &[Tcp]).on_hosts("ab"));
}

#[test]
fn a_warm_call_on_a_gpu_allocates_nothing() {
    check(Setup::new(Drive::Threads, "000", &[PeerMemory]));
}

fn check(setup: Setup) {
    const ROOM: usize = 8 << 20;
    setup.run(ROOM, |driver| {
        let Rank { communicator, station } = &mut driver.ranks[0];
        let input = station.load(&vec![0; ROOM]);
        let output = input.wrapping_add(ROOM / 2);
        let requests = [8, 4 << 10, 64 << 10, 256 << 10].map(|count| {
            [
                Request::all_reduce(input, output, count, DataType::F32, Op::Sum),
                Request::all_gather(input, output, count, DataType::F32),
                Request::reduce_scatter(input, output, count, DataType::F32, Op::Max),
                Request::broadcast(input, output, count, DataType::F32, 1),
                Request::barrier(),
            ]
        });
        let allocations_in_a_pass = || {
            let before = ALLOCATIONS.get();
            for &request in requests.as_flattened() {
                // SAFETY: each half of the station has room for all ranks' blocks, and is left alone.
                unsafe { communicator.submit(request, station.raw_stream(0)) }.unwrap();
            }
            ALLOCATIONS.get() - before
        };
        assert!(allocations_in_a_pass() > 0, "the first pass builds schedules, which must show");
        // A wait that grows long is reported to a proxy, which may allocate; so one quiet pass is enough.
        assert!((0..20).any(|_| allocations_in_a_pass() == 0));
        communicator.synchronize().unwrap();
    });
}

#[test]
fn each_of_two_or_eight_ranks_takes_at_most_64_mib_of_its_gpu() {
    let Some(variables) = support::tools::stand_in_env() else { return };
    let prepare = |command: &mut Command| {
        command.envs(variables.clone()).env("STAND_IN_DEVICES", "8").env("STAND_IN_MULTIPROCESSORS", "132");
    };
    support::in_child(prepare, || {
        let gpus = Device::gpus().unwrap();
        let free = || gpus[0].memory().unwrap().free;
        let mut alive = Vec::new();
        for ranks in [8, 2] {
            let before = free();
            alive.push(Communicator::threads(&gpus[..ranks]).unwrap());
            let used = before - free();
            assert!((1..=64 << 20).contains(&used), "{used} bytes for each of {ranks}");
        }
    });
}
