//! A communicator's calls and replays run in the order of their launch on the host, on any streams.

use std::thread;

use crate::job::{Site, at_both_sites};
use crate::nccl::{group, ncclCommAbort};
use crate::rank::{A_WHILE, Rank, expect};
use crate::runtime::{Stream, use_gpu};

/// A count for the wire of small calls, and one for that of large ones.
const COUNTS: [usize; 2] = [1000, 300_000];

at_both_sites!(
    a_call_stays_behind_a_replay_that_waits_for_a_peer,
    a_call_does_not_overtake_a_replay,
    a_replay_does_not_overtake_a_call,
    a_replay_does_not_overtake_another_graphs,
    a_transfer_does_not_overtake_a_replay,
    a_call_stays_behind_one_whose_stream_is_destroyed,
    a_call_stays_behind_one_on_another_threads_default_stream,
    a_replay_after_an_abort_does_nothing,
);

#[derive(Clone, Copy, PartialEq)]
enum Launch {
    Eager,
    Replay,
}

fn a_call_stays_behind_a_replay_that_waits_for_a_peer(site: Site) {
    check_order(site, [Launch::Replay, Launch::Eager], |_| thread::sleep(A_WHILE));
}

fn a_call_does_not_overtake_a_replay(site: Site) {
    check_order(site, [Launch::Replay, Launch::Eager], |me| me.delay(me.stream, A_WHILE));
}

fn a_replay_does_not_overtake_a_call(site: Site) {
    check_order(site, [Launch::Eager, Launch::Replay], |me| me.delay(me.stream, A_WHILE));
}

fn a_replay_does_not_overtake_another_graphs(site: Site) {
    check_order(site, [Launch::Replay, Launch::Replay], |me| me.delay(me.stream, A_WHILE));
}

/// Two sums that look alike, each on its own stream. Rank 1 first does what makes it `late`.
fn check_order(site: Site, launches: [Launch; 2], late: fn(&Rank)) {
    site.job(2).run(|me| {
        let (comm, streams, values) = (me.join(), [me.stream, Stream::new()], [1, 1000]);
        for count in COUNTS {
            let buffers = values.map(|value| (me.filled(value, count), me.filled(0, count)));
            let sum = |index: usize, stream| comm.sum(buffers[index].0, buffers[index].1, count, stream);
            let graphs = [0, 1].map(|index| {
                (launches[index] == Launch::Replay).then(|| me.capture(|| sum(index, me.stream)))
            });
            for _ in 0..2 {
                buffers.iter().for_each(|&(_, output)| me.stream.write(output, &vec![0; count]));
                me.meet();
                if me.rank == 1 {
                    late(me);
                }
                for (index, stream) in streams.into_iter().enumerate() {
                    graphs[index].as_ref().map_or_else(|| sum(index, stream), |graph| stream.replay(graph));
                }
                // The second launch's stream is through only when both are.
                (0..2).for_each(|index| expect(comm, streams[1], buffers[index].1, count, 2 * values[index]));
            }
        }
    });
}

fn a_transfer_does_not_overtake_a_replay(site: Site) {
    site.job(2).run(|me| {
        let (comm, other, peer) = (me.join(), Stream::new(), 1 - me.rank);
        for count in COUNTS {
            let [one, two, first, second] = [1, 2, 0, 0].map(|value| me.filled(value, count));
            let swap = |input, output, stream| {
                group(|| {
                    comm.send(input, count, peer, stream);
                    comm.receive(output, count, peer, stream);
                });
            };
            let graph = me.capture(|| swap(one, first, me.stream));
            if me.rank == 1 {
                me.delay(me.stream, A_WHILE);
            }
            me.stream.replay(&graph);
            swap(two, second, other);
            expect(comm, other, second, count, 2);
            expect(comm, me.stream, first, count, 1);
        }
    });
}

/// CUDA destroys a stream without waiting for its work, and gives the next one the same handle.
fn a_call_stays_behind_one_whose_stream_is_destroyed(site: Site) {
    site.job(2).run(|me| {
        let (comm, count) = (me.join(), COUNTS[0]);
        let (data, mut stream) = (me.filled(1, count), Stream::new());
        for turn in 0..4 {
            if turn % 2 == 0 {
                me.delay(stream, A_WHILE);
                stream.fill(data, 1 + turn, count);
            }
            comm.sum(data, data, count, stream);
            if turn % 2 == 1 {
                expect(comm, stream, data, count, 4 * 0x0101_0101 * u32::from(turn));
            }
            stream.destroy();
            stream = Stream::new();
        }
    });
}

fn a_call_stays_behind_one_on_another_threads_default_stream(site: Site) {
    site.job(2).run(|me| {
        let (comm, count, rank) = (me.join(), COUNTS[0], me.rank);
        let [input, between, output] = [1, 0, 0].map(|value| me.filled(value, count));
        me.delay(Stream::PER_THREAD, A_WHILE);
        comm.sum(input, between, count, Stream::PER_THREAD);
        let second = move || {
            use_gpu(rank);
            comm.sum(between, output, count, Stream::PER_THREAD);
            expect(comm, Stream::PER_THREAD, output, count, 4);
        };
        thread::spawn(second).join().unwrap();
    });
}

/// Rank 1 has sent its share by the time that rank 0 aborts.
fn a_replay_after_an_abort_does_nothing(site: Site) {
    site.job(2).run(|me| {
        for count in COUNTS {
            let (comm, input, output) = (me.join(), me.filled(1, count), me.filled(0, count));
            let graph = me.capture(|| comm.sum(input, output, count, me.stream));
            me.meet();
            if me.rank == 0 {
                thread::sleep(A_WHILE);
                ncclCommAbort(comm).ok();
            }
            me.stream.replay(&graph);
            let values = me.stream.read(output, count);
            assert!(me.rank == 1 || values.iter().all(|&value| value == 0), "the replay wrote its output");
            me.meet();
        }
    });
}
