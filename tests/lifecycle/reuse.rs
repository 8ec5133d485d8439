//! GPU memory is reused while it cannot be freed, and never under a kernel.

use convoke::DataType::U8;
use convoke::{Communicator, Device, DeviceBuffer, Graph, Request, Stream};

use crate::holdings::{free_dropped, live};
use crate::job::{Job, Site};
use crate::rank::{Rank, TINY, Work};
use crate::support::wait_until;

const MIB: usize = 1 << 20;

fn in_use(device: Device) -> usize {
    let memory = device.memory().unwrap();
    (memory.total - memory.free) as usize
}

fn capture(rank: &mut Rank) -> Graph {
    rank.buffers.stream().capture(|| rank.start(Work::Sum(TINY))).unwrap()
}

/// The inboxes of processes come back through receipts.
#[test]
fn short_lived_communicators_beside_a_graph_take_no_more_than_a_few() {
    Job::new(Site::Gpu, 2).run(|me| {
        let mut rank = me.join();
        let graph = capture(&mut rank);
        let mut used = vec![in_use(me.device)];
        for turn in 0..12 {
            graph.launch(&rank.buffers.stream()).unwrap();
            rank.finish().unwrap();
            drop(rank.communicator.split(Some(0), 0).unwrap());
            me.meet(&format!("turn {turn}"));
            used.push(in_use(me.device));
            me.meet(&format!("measured {turn}"));
        }
        me.figure(format_args!("MiB in use: {:?}", used.iter().map(|bytes| bytes / MIB).collect::<Vec<_>>()));
        assert!(used[12].saturating_sub(used[0]) <= 4 * (used[1] - used[0]), "{used:?}");
    });
}

/// No free is ever safe here, since a replay of one rank may start to wait for a launch of the other.
#[test]
fn stand_in_threads_with_graphs_reuse_device_memory_and_pinned_pages() {
    for site in [Site::Gpu, Site::GpuPinned] {
        Job::new(site, 1).env("STAND_IN_HANG", "hipFree").run(|me| {
            let mut ranks = me.threads::<2>();
            let _graphs = ranks.each_mut().map(capture);
            let churn = |turns| {
                (0..turns).for_each(|_| drop(Communicator::threads(&[me.device; 2]).unwrap()));
                free_dropped();
                (live(c"bytes"), live(c"pinned"))
            };
            let (before, once, often) = (churn(0), churn(1), churn(10));
            assert!(often.0 - before.0 <= 3 * (once.0 - before.0), "{before:?} {once:?} {often:?}");
            // Only the page of each rank's status is new every time.
            assert!(often.1 - once.1 <= 2 * 10 + 8, "{once:?} {often:?}");
        });
    }
}

#[test]
fn stand_in_inbox_is_not_reused_while_another_process_may_write_to_it() {
    Job::new(Site::Gpu, 2).run(|me| {
        let parent = me.join();
        let split = || Rank::new(parent.communicator.split(Some(0), 0).unwrap().unwrap());
        let mut first = Some(split());
        if me.rank == 0 {
            first = None;
        }
        let mut second = split();
        if let Some(first) = &mut first {
            // Its share lands in the inbox that rank 0 had, unless it has heard already that rank 0 is gone.
            first.buffers.spoil_input();
            first.start(Work::Sum(TINY)).and_then(|()| first.finish()).unwrap_err();
        }
        me.meet("written");
        second.sum(TINY).unwrap();
        me.meet("done");
    });
}

#[test]
fn stand_in_buffer_is_kept_for_the_launch_or_the_graph_that_uses_it() {
    const LEN: usize = 30 * MIB;
    for is_captured in [false, true] {
        Job::new(Site::Gpu, 1).env("STAND_IN_MEMORY", 128 * MIB).run(|me| {
            let ranks = Communicator::threads(&[me.device; 2]).unwrap();
            let streams = [(); 2].map(|()| Stream::new(me.device).unwrap());
            let buffer = || DeviceBuffer::<u8>::zeroed(me.device, LEN).unwrap();
            let before = live(c"bytes");
            let mut used = buffer();
            let address = used.as_mut_ptr();
            // SAFETY: a dropped buffer stays valid for the calls that use it.
            let receive =
                || unsafe { ranks[0].submit(Request::receive(address, 8, U8, 1), streams[0].as_raw()) };
            let graph = is_captured.then(|| streams[0].capture(receive).unwrap());
            if !is_captured {
                receive().unwrap();
            }
            drop(used);
            // The card has room for four at most.
            (0..8).for_each(|_| assert_ne!(buffer().as_ptr(), address));

            graph.inspect(|graph| graph.launch(&streams[0]).unwrap());
            let sent = DeviceBuffer::<u8>::zeroed(me.device, 8).unwrap();
            // SAFETY: the buffer has that many bytes.
            unsafe { ranks[1].submit(Request::send(sent.as_ptr(), 8, U8, 0), streams[1].as_raw()) }.unwrap();
            ranks.iter().for_each(|rank| rank.synchronize().unwrap());
            wait_until("the buffer is freed", || {
                free_dropped();
                live(c"bytes") < before + LEN
            });
        });
    }
}

#[test]
fn stand_in_ranks_leave_little_to_their_graphs_and_nothing_after_them() {
    Job::new(Site::Gpu, 1).run(|me| {
        let mut ranks = me.threads::<2>();
        let graphs = ranks.each_mut().map(capture);
        drop(ranks);
        wait_until("only a state and a status are left", || {
            (live(c"allocations"), live(c"pinned")) == (2, 2)
        });
        assert!(live(c"bytes") < MIB);
        drop(graphs);
        let kinds = [c"allocations", c"pinned", c"events", c"graphs"];
        wait_until("nothing is left", || kinds.map(live) == [0; 4]);
    });
}
