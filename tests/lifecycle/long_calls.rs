//! A host call that has all that it needs never waits, and must still notice an abort.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::ptr::null_mut;
use std::thread;
use std::time::Instant;

use convoke::DataType::F32;
use convoke::{Communicator, Device, Group, Op, Request};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::job::{Job, Site};
use crate::rank::expect_error;
use crate::support::wait_until;

#[test]
fn abort_cuts_short_a_long_host_call_that_never_waits() {
    const PART: usize = 16 << 20;
    const BYTES: usize = 1024 * PART;
    type Calls = fn(*const u8, *mut u8) -> Vec<Request>;
    let sum: Calls = |input, output| vec![Request::all_reduce(input, output, BYTES / 4, F32, Op::Sum)];
    let pass: Calls = |input, output| {
        vec![Request::send(input, BYTES / 4, F32, 0), Request::receive(output, BYTES / 4, F32, 0)]
    };
    // A copy, the mapped wire and a transfer. One thread drives all ranks.
    for (ranks, calls) in [(1, sum), (2, sum), (1, pass)] {
        Job::new(Site::Host, 1).run(|me| {
            let ranks = Communicator::threads(&vec![Device::Host; ranks]).unwrap();
            // The input is zeros, and the output shows one small file again and again: neither takes memory.
            let (file, mut group) =
                (File::from(memfd_create("", MemfdFlags::CLOEXEC).unwrap()), Group::new());
            file.write_all_at(&[1], PART as u64 - 1).unwrap();
            // SAFETY: the mappings are new, never unmapped, and used through the file alone.
            unsafe {
                let reserve =
                    || mmap_anonymous(null_mut(), BYTES, ProtFlags::READ, MapFlags::PRIVATE).unwrap();
                let (input, output) = (reserve(), reserve());
                for at in (0..BYTES).step_by(PART) {
                    let flags = MapFlags::SHARED | MapFlags::FIXED;
                    mmap(output.add(at), PART, ProtFlags::READ | ProtFlags::WRITE, flags, &file, 0).unwrap();
                }
                for rank in &ranks {
                    let calls = calls(input.cast(), output.cast());
                    calls.into_iter().for_each(|call| group.push(rank, call, null_mut()).unwrap());
                }
            }
            thread::scope(|scope| {
                let aborter = scope.spawn(|| {
                    let mut mark = [1];
                    wait_until("the call is under way", || {
                        file.read_exact_at(&mut mark, PART as u64 - 1).is_ok() && mark == [0]
                    });
                    ranks.iter().for_each(Communicator::abort);
                    Instant::now()
                });
                expect_error(group.run(), &["aborted"]);
                me.figure(format_args!("released after {:.1?}", aborter.join().unwrap().elapsed()));
            });
            let resident = fs::read_to_string("/proc/self/statm").unwrap();
            let pages: usize = resident.split(' ').nth(1).unwrap().parse().unwrap();
            assert!(pages * rustix::param::page_size() < BYTES / 2, "a rank has finished its share");
        });
    }
}
