//! A group is one operation on all of its streams, and its sends and receives progress together.

use crate::job::{Site, at_both_sites};
use crate::nccl::{FLOAT32, SUM, UINT32, group, ncclAllReduce, ncclAlltoAll, ncclCommDestroy};
use crate::rank::{A_WHILE, expect};
use crate::runtime::Stream;

const COUNT: usize = 1000;

at_both_sites!(
    a_group_holds_all_of_its_streams,
    a_group_waits_for_all_of_its_streams,
    a_group_keeps_its_order_across_communicators,
    ranks_may_group_small_calls_differently,
    a_group_that_is_made_again_works_on_its_new_buffers,
    a_mismatch_among_small_calls_is_an_error,
    many_sends_to_one_peer_hold_up_no_other,
    eight_tiny_sends_need_no_receive,
    a_tiny_send_outlives_its_communicator,
    an_all_to_all_works_in_place,
);

fn a_group_holds_all_of_its_streams(site: Site) {
    site.job(2).run(|me| {
        let (comm, other, large) = (me.join(), Stream::new(), 1 << 20);
        for (first, second) in [(me.stream, other), (other, me.stream)] {
            let (x, y) = (me.filled(1, COUNT), me.filled(1, large));
            me.delay(other, A_WHILE);
            group(|| {
                comm.sum(x, x, COUNT, first);
                comm.sum(y, y, large, second);
            });
            expect(comm, me.stream, y, large, 2);
            expect(comm, me.stream, x, COUNT, 2);
        }
    });
}

/// The input of the call on one stream is written on the other.
fn a_group_waits_for_all_of_its_streams(site: Site) {
    site.job(2).run(|me| {
        let (comm, other) = (me.join(), Stream::new());
        let (x, y) = (me.filled(0, COUNT), me.filled(1, COUNT));
        me.delay(other, A_WHILE);
        other.fill(x, 1, COUNT);
        group(|| {
            comm.sum(x, x, COUNT, me.stream);
            comm.sum(y, y, COUNT, other);
        });
        expect(comm, other, x, COUNT, 0x0202_0202);
    });
}

/// Five streams share four hardware queues, so two ranks that launch in different orders wait for each other.
fn a_group_keeps_its_order_across_communicators(site: Site) {
    site.job(3).with("CUDA_DEVICE_MAX_CONNECTIONS", 4).run(|me| {
        let (first, second, is_paired) = (me.join(), me.join(), me.rank != 1);
        let (pair, streams) = (first.split(is_paired, 0), [(); 5].map(|()| Stream::new()));
        let [x, y, z] = [(); 3].map(|()| me.filled(1, COUNT));
        group(|| {
            if is_paired {
                pair.sum(z, z, COUNT, streams[0]);
            }
            first.sum(x, x, COUNT, streams[0]);
            second.sum(y, y, COUNT, streams[4]);
        });
        expect(first, streams[0], x, COUNT, 3);
        expect(second, streams[4], y, COUNT, 3);
        expect(first, streams[0], z, COUNT, 1 + u32::from(is_paired));
    });
}

/// Where all ranks group alike, the calls run side by side. Otherwise each rank must fall back on their order.
fn ranks_may_group_small_calls_differently(site: Site) {
    const CALLS: usize = 60;
    const ROOM: usize = 3000;
    for job in [site.job(3), site.job(3).with("NCCL_P2P_DISABLE", 1)] {
        job.run(|me| {
            let (comm, stream) = (me.join(), me.stream);
            let (data, token) = (me.filled(0, CALLS * ROOM), me.filled(0, 2));
            // The calls in each rank's groups, the longest call, and whether rank 0's groups also hold transfers.
            let cases = [
                ([20, 20, 20], 100, false),
                ([30, 30, 30], ROOM, false),
                ([20, 20, 1], 100, false),
                ([30, 20, 2], ROOM, false),
                ([60, 30, 60], 100, false),
                ([20, 20, 20], 100, true),
            ];
            for (number, (lengths, longest, has_transfers)) in cases.into_iter().enumerate() {
                let count = |call: usize| 1 + call * 37 * longest / 100 % longest;
                let calls: Vec<_> = (0..CALLS).collect();
                let work = || {
                    for calls in calls.chunks(lengths[me.rank]) {
                        group(|| {
                            calls.iter().for_each(|&call| {
                                comm.sum(data.at(call * ROOM), data.at(call * ROOM), count(call), stream)
                            });
                            if has_transfers && me.rank == 0 {
                                comm.send(token, 1, 0, stream);
                                comm.receive(token.at(1), 1, 0, stream);
                            }
                        });
                    }
                };
                let value = |index: usize| (number + index) as u32;
                stream.write(
                    data,
                    &Vec::from_iter((0..CALLS * ROOM).map(|index| value(index) + me.rank as u32)),
                );
                work();
                stream.replay(&me.capture(work));
                let found = stream.read(data, CALLS * ROOM);
                comm.state().ok();
                let expected = |index| match index % ROOM < count(index / ROOM) {
                    true => 9 * value(index) + 9,
                    false => value(index) + me.rank as u32,
                };
                assert_eq!(
                    (0..CALLS * ROOM).find(|&index| found[index] != expected(index)),
                    None,
                    "case {number}"
                );
            }
        });
    }
}

/// The calls are as long as a lane can carry on the flagged wire. Their counts and addresses are odd and even.
fn a_group_that_is_made_again_works_on_its_new_buffers(site: Site) {
    const CALLS: usize = 30;
    const ROOM: usize = 4100;
    site.job(2).run(|me| {
        let (comm, stream, words) = (me.join(), me.stream, CALLS * ROOM);
        let floats = |value: &dyn Fn(usize) -> usize| {
            Vec::from_iter((0..words).map(|at| (value(at) as f32).to_bits()))
        };
        let input = me.upload(&floats(&|at| at + me.rank));
        for (longest, skew) in
            [100, 4096].into_iter().flat_map(|longest| (0..3).map(move |skew| (longest, skew)))
        {
            let (output, count) = (me.filled(0, words), |call: usize| longest - 3 * call);
            group(|| {
                for (call, at) in (skew..words).step_by(ROOM).enumerate() {
                    ncclAllReduce(input.at(at), output.at(at), count(call), FLOAT32, SUM, comm, stream).ok();
                }
            });
            let found = stream.read(output, words);
            comm.state().ok();
            let is_summed = |at: usize| (skew..skew + count(at / ROOM)).contains(&(at % ROOM));
            let expected = floats(&|at| if is_summed(at) { 2 * at + 1 } else { 0 });
            assert_eq!((0..words).find(|&at| found[at] != expected[at]), None, "{longest} from word {skew}");
        }
    });
}

fn a_mismatch_among_small_calls_is_an_error(site: Site) {
    site.job(2).run(|me| {
        let (comm, data) = (me.join(), me.filled(1, 20 * COUNT));
        let count = |call| 100 + usize::from(call == 13) * me.rank;
        group(|| {
            (0..20).for_each(|call| {
                comm.sum(data.at(call * COUNT), data.at(call * COUNT), count(call), me.stream)
            })
        });
        me.stream.synchronize();
        let failure = comm.failure().unwrap();
        assert!(failure.contains("100") && failure.contains("101"), "{failure}");
    });
}

/// Rank 1 takes rank 0's messages only after it has heard from rank 2, who waits for one of the same group.
fn many_sends_to_one_peer_hold_up_no_other(site: Site) {
    site.job(3).run(|me| {
        let (comm, stream) = (me.join(), me.stream);
        for (many, to_rank_2_at) in [(64, 0), (64, 63), (1000, 999)] {
            let sent: Vec<_> = (0..(many + 1) * COUNT).map(|index| index as u32).collect();
            let data = if me.rank == 0 { me.upload(&sent) } else { me.filled(0, sent.len()) };
            let (message, relayed) = (|index| data.at((index + 1) * COUNT), data);
            match me.rank {
                0 => group(|| {
                    for index in 0..many {
                        comm.send(message(index), COUNT, 1, stream);
                        if index == to_rank_2_at {
                            comm.send(relayed, COUNT, 2, stream);
                        }
                    }
                }),
                1 => {
                    comm.receive(relayed, COUNT, 2, stream);
                    (0..many).for_each(|index| comm.receive(message(index), COUNT, 0, stream));
                }
                _ => {
                    comm.receive(relayed, COUNT, 0, stream);
                    comm.send(relayed, COUNT, 1, stream);
                }
            }
            let found = stream.read(data, sent.len());
            comm.state().ok();
            assert!(me.rank == 2 || found == sent, "the {many} messages did not arrive in their order");
        }
    });
}

/// Both stages of a pipeline send their tensors' shapes before either receives.
fn eight_tiny_sends_need_no_receive(site: Site) {
    for job in [site.job(2), site.job(2).with("NCCL_P2P_DISABLE", 1), site.job(2).across_hosts()] {
        job.run(|me| {
            let (comm, peer) = (me.join(), 1 - me.rank);
            let words = |rank| (0..32).map(|index| (100 * rank + index) as u32).collect::<Vec<_>>();
            let (input, output) = (me.upload(&words(me.rank)), me.filled(0, 32));
            (0..8).for_each(|index| comm.send(input.at(4 * index), 4, peer, me.stream));
            (0..8).for_each(|index| comm.receive(output.at(4 * index), 4, peer, me.stream));
            let found = me.stream.read(output, 32);
            comm.state().ok();
            assert_eq!(found, words(peer));
        });
    }
}

fn a_tiny_send_outlives_its_communicator(site: Site) {
    for job in [site.job(2), site.job(2).across_hosts()] {
        job.run(|me| {
            let (comm, data) = (me.join(), me.filled(7 - me.rank as u32, 4));
            if me.rank == 0 {
                comm.send(data, 4, 1, me.stream);
                ncclCommDestroy(comm).ok();
            }
            me.meet();
            if me.rank == 1 {
                std::thread::sleep(A_WHILE);
                comm.receive(data, 4, 0, me.stream);
                expect(comm, me.stream, data, 4, 7);
            }
        });
    }
}

/// rccl-tests makes this call with its default flags.
fn an_all_to_all_works_in_place(site: Site) {
    let on_threads = (site == Site::StandIn).then(|| site.job(3).threads(3));
    for job in [site.job(3), site.job(3).across_hosts()].into_iter().chain(on_threads) {
        job.run(|me| {
            let comm = me.join();
            for count in [5, 5000, 300_000] {
                let blocks = (0..3).flat_map(|peer| vec![10 * me.rank as u32 + peer; count]);
                let data = me.upload(&blocks.collect::<Vec<_>>());
                ncclAlltoAll(data, data, count, UINT32, comm, me.stream).ok();
                for peer in 0..3 {
                    expect(comm, me.stream, data.at(peer * count), count, (10 * peer + me.rank) as u32);
                }
            }
        });
    }
}
