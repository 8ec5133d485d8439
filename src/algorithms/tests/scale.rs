//! What grows, and what must not, with the size of the job.

use super::{KIB, MIB, call, cluster, placed, schedules, slots, verified};
use crate::algorithms::Algorithm::{self, Circulant, Doubling, Ring, Tree};
use crate::algorithms::cost::forecast;
use crate::algorithms::{Topology, choose, peers, schedule};
use crate::call::Collective::{self, AllGather, AllReduce, Barrier, Broadcast, Reduce, ReduceScatter};
use crate::call::{Call, MAX_RANKS};
use crate::schedule::Place;

/// The most that any host sends to other hosts, in units of the largest buffer.
fn traffic(topology: &Topology, algorithm: Algorithm, collective: Collective) -> f64 {
    let schedules = schedules(topology, slots(algorithm), &call(collective, 1));
    let mut chunks_sent = vec![0; topology.hosts()];
    for (rank, schedule) in schedules.iter().enumerate() {
        let host = topology.host_of(rank);
        let targets = schedule.rounds.iter().flat_map(|round| &round.steps).flat_map(|step| &step.targets);
        let leaves =
            |target: &&Place| matches!(target, Place::Fifo { peer, .. } if topology.host_of(*peer) != host);
        chunks_sent[host] += targets.filter(leaves).count();
    }
    chunks_sent.into_iter().max().unwrap() as f64 / schedules[0].layout.chunks as f64
}

#[test]
fn traffic_between_hosts_does_not_grow_with_the_ranks_per_host() {
    // Of six hosts, each must hear the five sixths that it lacks, and in an all-reduce first give as much.
    let least = 5.0 / 6.0;
    for (algorithm, collective, buffers) in [
        (Ring, AllReduce, 2.0 * least),
        (Circulant, AllReduce, 2.0 * least),
        (Ring, AllGather, least),
        (Circulant, AllGather, least),
        (Ring, ReduceScatter, least),
        (Circulant, ReduceScatter, least),
        (Ring, Broadcast, 1.0),
        (Circulant, Broadcast, 2.0 * least),
        (Tree, Broadcast, 3.0),
        (Tree, Reduce, 1.0),
        (Doubling, AllReduce, 3.0),
    ] {
        for ranks_per_host in [1, 2, 7] {
            let sent = traffic(&cluster(6, ranks_per_host), algorithm, collective);
            assert!((sent - buffers).abs() < 1e-9, "{collective:?} by {algorithm:?} sends {sent}");
        }
    }
}

#[test]
fn peers_are_mutual_and_grow_with_the_host_and_the_logarithm_of_the_job() {
    let uneven = placed((0..1000).map(|rank| rank * rank % 211).collect());
    for topology in [cluster(2, 1), cluster(MAX_RANKS, 1), cluster(500, 8), uneven] {
        let all: Vec<_> = (0..topology.ranks()).map(|rank| peers(&topology, rank)).collect();
        let logarithm = topology.hosts().next_power_of_two().ilog2() as usize;
        for (rank, mine) in all.iter().enumerate() {
            let remote = mine.len() - topology.neighbours(rank).count();
            assert!(remote <= 2 * logarithm * topology.rails_of(rank).count() && remote <= 64);
            assert!(remote <= topology.most_remote_peers());
            assert!(mine.is_sorted_by(|a, b| a < b));
            assert!(mine.iter().all(|&peer| peer != rank && all[peer].contains(&rank)));
        }
    }
}

#[test]
fn a_small_host_does_not_narrow_the_links_between_the_others() {
    // Two hosts of eight ranks, and one of a single rank.
    let topology = placed((0..17).map(|rank| rank / 8).collect());
    for algorithm in [Ring, Circulant] {
        let schedules = verified(&topology, slots(algorithm), &call(AllReduce, 1));
        for (rank, schedule) in schedules.iter().enumerate().take(8) {
            assert!(schedule.rounds.iter().any(|round| round.positions(rank + 8) > 0), "rank {rank} is idle");
        }
        assert_eq!(schedules[0].layout.width, 1);
    }
}

#[test]
fn a_faster_network_and_larger_slots_change_the_choice() {
    let last_doubling = |megabits| {
        let topology = cluster(8, 1).with_network(MIB, Some(megabits));
        (0..30).rfind(|bits| choose(&topology, &call(AllReduce, 1 << bits)).algorithm == Doubling)
    };
    assert!(last_doubling(1_000) < last_doubling(100_000));
    let algorithm =
        |round_bytes| choose(&cluster(8, 1).with_network(round_bytes, None), &call(AllReduce, 4 * MIB));
    assert_eq!([64 * KIB, 4 * MIB].map(|bytes| algorithm(bytes).algorithm), [Ring, Circulant]);
}

#[test]
fn no_message_has_more_positions_than_there_are_ranks() {
    let lopsided = placed((0..MAX_RANKS).map(|rank| rank.min(40)).collect());
    for topology in [cluster(MAX_RANKS, 1), lopsided] {
        for collective in [AllReduce, AllGather, ReduceScatter] {
            let layout = schedule(&topology, slots(Circulant), &call(collective, 1), 0).layout;
            assert!(layout.width <= MAX_RANKS && layout.scratch <= MAX_RANKS, "{layout:?}");
        }
    }
}

/// Verifies each schedule that `collective` is given at 1,024 ranks, from the smallest size to the largest.
fn verify_at_1024_ranks(collective: Collective) {
    // Hosts of seven and eight, with their ranks dealt out in turn.
    let topology = placed((0..1024).map(|rank| rank % 131).collect());
    let call = |bytes| Call { root: if collective.has_root() { 1023 } else { 0 }, ..call(collective, bytes) };
    let mut choices: Vec<_> = (0..=34).map(|bits| choose(&topology, &call(1 << bits))).collect();
    choices.dedup();
    for choice in choices {
        verified(&topology, choice, &call(1));
    }
}

#[test]
fn all_reduce_and_barrier_are_sound_at_1024_ranks() {
    verify_at_1024_ranks(AllReduce);
    verify_at_1024_ranks(Barrier);
}

#[test]
fn all_gather_is_sound_at_1024_ranks() {
    verify_at_1024_ranks(AllGather);
}

#[test]
fn reduce_scatter_is_sound_at_1024_ranks() {
    verify_at_1024_ranks(ReduceScatter);
}

#[test]
fn broadcast_is_sound_at_1024_ranks() {
    verify_at_1024_ranks(Broadcast);
}

#[test]
fn reduce_is_sound_at_1024_ranks() {
    verify_at_1024_ranks(Reduce);
}

/// `cargo test --lib forecast -- --nocapture` prints the table, for hosts of eight ranks. Sizes are
/// those of the output.
#[test]
fn forecast_grows_with_the_logarithm_of_the_job() {
    let sizes = [16 * KIB, MIB, 1024 * MIB];
    for collective in [AllReduce, AllGather] {
        println!("\n| {} on ranks | 16 KiB | 1 MiB | 1 GiB |\n|---|---|---|---|", collective.name());
        let row = |ranks: usize| {
            let topology = cluster(ranks / 8, 8);
            let cells = sizes.map(|bytes| {
                let call = call(collective, if collective.counts_blocks() { bytes / ranks } else { bytes });
                let algorithm = choose(&topology, &call).algorithm;
                (forecast(&topology, algorithm, &call), algorithm)
            });
            let texts = cells.map(|(seconds, algorithm)| format!("{:.3} ms ({algorithm:?})", seconds * 1e3));
            println!("| {ranks} | {} |", texts.join(" | "));
            cells.map(|(seconds, _)| seconds)
        };
        let rows = [16, 64, 256, 1024, 4096, 16384].map(row);

        // From 2 hosts to 2,048, the logarithm grows elevenfold.
        let (first, last) = (rows[0], rows[rows.len() - 1]);
        assert!(first.iter().zip(last).all(|(&first, last)| first < last && last < 11.0 * first));
    }
}
