//! A rank's launches and replays run in the order in which the host made them, whatever their streams.
//!
//! Rank 0 makes all of its calls while rank 1 has made none, so any two that are not ordered overlap.

use std::thread;
use std::time::Duration;

use convoke::DataType::U32;
use convoke::{Communicator, DeviceBuffer, ErrorKind, Graph, Op, Request, Result, Stream};

use crate::driver;
use crate::holdings::live;
use crate::job::{Job, Player, Site};
use crate::rank::{TINY, Work, expect_error};
use crate::support::wait_until;

const VERSION: &str = "STAND_IN_HIP_VERSION";

/// Sums that differ in their values and counts, so that none can pass for another.
struct Sums {
    communicator: Communicator,
    buffers: Vec<DeviceBuffer<u32>>,
}

impl Sums {
    /// Has rank 0 make `count` sums, in order, by `calls`. What that returns lives until they have run.
    fn run<T>(me: &Player, count: usize, calls: impl FnOnce(&Self) -> T) {
        let values = |index: usize, factor: usize| vec![(factor * (index + 1)) as u32; 100 + index];
        let buffer = |index| DeviceBuffer::from_slice(me.device, &values(index, 1 + 999 * me.rank)).unwrap();
        let buffers = (0..count).map(buffer).collect();
        let (sums, stream) = (Self { communicator: me.member.join(me.device).unwrap(), buffers }, stream(me));
        let _held = (me.rank == 0).then(|| calls(&sums));
        me.meet("queued");
        if me.rank == 1 {
            // Any moment is right; this gives a launch that is out of turn the time to start.
            thread::sleep(Duration::from_millis(100));
            (0..count).for_each(|index| sums.call(index, &stream).unwrap());
        }
        sums.communicator.synchronize().unwrap();
        for (index, buffer) in sums.buffers.iter().enumerate() {
            assert_eq!(buffer.to_vec(&stream).unwrap(), values(index, 1001), "sum {index}");
        }
        me.meet("done");
    }

    fn call(&self, index: usize, stream: &Stream) -> Result<()> {
        let (at, count) = (self.buffers[index].as_ptr().cast::<u8>(), self.buffers[index].len());
        let request = Request::all_reduce(at, at.cast_mut(), count, U32, Op::Sum);
        // SAFETY: the buffer has that many elements, and is read only after the calls have ended.
        unsafe { self.communicator.submit(request, stream.as_raw()) }
    }

    fn capture(&self, indices: &[usize], stream: &Stream) -> Graph {
        stream.capture(|| indices.iter().try_for_each(|&index| self.call(index, stream))).unwrap()
    }
}

fn stream(me: &Player) -> Stream {
    Stream::new(me.device).unwrap()
}

/// With a hardware queue for each stream.
fn job() -> Job {
    Job::new(Site::Gpu, 2).env("GPU_MAX_HW_QUEUES", 16)
}

#[test]
fn replays_and_eager_calls_run_in_the_order_of_their_launch() {
    for version in ["5.7", "6.1", "6.3", "7.1"] {
        job().env(VERSION, version).run(|me| {
            Sums::run(me, 8, |sums| {
                let streams = [(); 7].map(|()| stream(me));
                sums.call(0, &streams[0]).unwrap();
                let graphs = [&[1, 2][..], &[3], &[6]].map(|indices| sums.capture(indices, &streams[1]));
                graphs[0].launch(&streams[1]).unwrap();
                graphs[1].launch(&streams[2]).unwrap();
                sums.call(4, &streams[3]).unwrap();
                sums.call(5, &streams[4]).unwrap();
                graphs[2].launch(&streams[5]).unwrap();
                // A graph that is destroyed still has its replay to run.
                drop(graphs);
                sums.call(7, &streams[6]).unwrap();
            });
        });
    }
}

#[test]
fn calls_on_the_branches_of_one_capture_keep_their_order() {
    job().run(|me| {
        Sums::run(me, 5, |sums| {
            let [origin, branch, other] = [(); 3].map(|()| stream(me));
            let record = || {
                driver::join(&origin, &branch);
                (0..4).try_for_each(|index| sums.call(index, [&branch, &origin][index % 2]))?;
                driver::join(&branch, &origin);
                Ok(())
            };
            origin.capture(record).unwrap().launch(&origin).unwrap();
            sums.call(4, &other).unwrap();
        });
    });
}

#[test]
fn a_stream_with_the_handle_of_a_destroyed_one_follows_its_work() {
    job().env(VERSION, "7.1").run(|me| {
        Sums::run(me, 4, |sums| {
            let call_and_destroy = |index| {
                let stream = stream(me);
                let handle = stream.as_raw();
                sums.call(index, &stream).unwrap();
                driver::destroy(stream);
                handle
            };
            let handles = [0, 1, 2, 3].map(call_and_destroy);
            me.figure(format_args!("the handles were {handles:?}"));
            assert!(live(c"streams") == 0 || handles[0] == handles[1], "the stand-in reuses handles");
        });
    });
}

#[test]
fn a_captured_call_adds_one_node() {
    Job::new(Site::Gpu, 1).run(|me| {
        let [mut rank, _peer] = me.threads();
        let stream = rank.buffers.stream();
        let mut nodes = |calls| {
            driver::count_nodes(&stream, || (0..calls).for_each(|_| rank.start(Work::Sum(TINY)).unwrap()))
        };
        assert_eq!([nodes(1), nodes(10)], [4, 13]);
    });
}

#[test]
fn a_capture_that_finds_a_call_running_has_one_more_node_to_wait_for_it() {
    Job::new(Site::Gpu, 1).run(|me| {
        let [mut rank, mut peer] = me.threads();
        let stream = rank.buffers.stream();
        rank.start(Work::Sum(TINY)).unwrap();
        assert_eq!(driver::count_nodes(&stream, || rank.start(Work::Sum(TINY)).unwrap()), 5);
        peer.sum(TINY).unwrap();
        rank.finish().unwrap();
    });
}

#[test]
fn across_hosts_a_graph_has_one_more_node_to_wake_the_proxy() {
    Job::new(Site::GpuTcp, 2).run(|me| {
        let mut rank = me.join();
        let stream = rank.buffers.stream();
        // A capture gives the GPU only a moment to show that it is idle, which a crowded machine may miss.
        rank.communicator.synchronize().unwrap();
        let nodes =
            driver::count_nodes(&stream, || (0..10).for_each(|_| rank.start(Work::Sum(TINY)).unwrap()));
        assert_eq!(nodes, 14);
        me.meet("done");
    });
}

#[test]
fn a_replay_just_after_an_abort_ignores_the_share_that_a_peer_has_sent() {
    Job::new(Site::Gpu, 1).run(|me| {
        let mut ranks = me.threads::<2>();
        let graphs = ranks
            .each_mut()
            .map(|rank| rank.buffers.stream().capture(|| rank.start(Work::Sum(TINY))).unwrap());
        graphs[1].launch(&ranks[1].buffers.stream()).unwrap();
        // Any moment is right; this makes it likely that the share has arrived.
        thread::sleep(Duration::from_millis(100));
        ranks[0].communicator.abort();
        graphs[0].launch(&ranks[0].buffers.stream()).unwrap();
        assert!(ranks[0].buffers.output_is_clear());
    });
}

#[test]
fn stand_in_calls_use_no_event_once_the_graphs_are_gone() {
    Job::new(Site::Gpu, 2).env("STAND_IN_FAIL", "hipEventRecord").run(|me| {
        let mut rank = me.join();
        let stream = rank.buffers.stream();
        let graph = stream.capture(|| rank.start(Work::Sum(TINY))).unwrap();
        graph.launch(&stream).unwrap();
        rank.finish().unwrap();
        drop(graph);
        wait_until("the graph is destroyed", || live(c"graphs") == 0);
        rank.sum(TINY).unwrap();
        me.meet("done");
        if me.rank == 1 {
            return drop(me.fetch("failed"));
        }
        let _graph = stream.capture(|| rank.start(Work::Sum(TINY))).unwrap();
        expect_error(rank.start(Work::Sum(TINY)), &["hipEventRecord"]);
        me.post("failed", "");
    });
}

#[test]
fn stand_in_releases_that_cannot_capture_say_so() {
    for version in ["5.2", "5.6"] {
        Job::new(Site::Gpu, 1).env(VERSION, version).run(|me| {
            let [mut rank, _peer] = me.threads();
            let stream = rank.buffers.stream();
            let words = ["cannot capture", "HIP 5.7", version];
            assert_eq!(expect_error(stream.capture(|| Ok(())), &words).kind(), ErrorKind::InvalidUsage);
            let refused = || drop(expect_error(rank.start(Work::Sum(TINY)), &words));
            assert_eq!(driver::count_nodes(&stream, refused), 0);
            assert!(rank.buffers.output_is_clear());
        });
    }
}
