//! What the GPUs of one host choose, and what they then move, over each kind of link.

use proptest::collection::vec;
use proptest::prelude::*;

use super::soundness::{seeded, varied};
use super::{KIB, MIB, call, collectives, verified};
use crate::algorithms::LinkKind::{self, HostMemory, OwnMemory, PciePeer};
use crate::algorithms::{Alone, Engine, Mapping, Mesh, Speed, Topology, choose, spread};
use crate::call::Collective::{self, AllGather, AllReduce, Broadcast, ReduceScatter};
use crate::schedule::{Place, Wire};

fn meshed(ranks: usize, speed: Speed, kind: impl Fn(usize, usize) -> LinkKind) -> Topology {
    let kinds = (0..ranks).map(|rank| (0..ranks).map(|peer| kind(rank, peer)).collect()).collect();
    Topology::new(vec![0; ranks], Engine::Gpu, Mapping::None, false).with_mesh(Mesh::new(kinds, speed))
}

/// Ranks have peer access within each run of `size`.
fn islands(ranks: usize, size: usize) -> Topology {
    meshed(ranks, HostMemory.nominal(), |a, b| if a / size == b / size { PciePeer } else { HostMemory })
}

/// What all ranks together write to host memory in a large call, and what they read there, in its largest buffers.
fn through_host(topology: &Topology, collective: Collective) -> [f64; 2] {
    let (call, mesh) = (call(collective, 64 * MIB), topology.mesh().unwrap());
    let schedules = verified(topology, choose(topology, &call), &call);
    let mut chunks = [0, 0];
    for (rank, schedule) in schedules.iter().enumerate() {
        let is_there = |place: &&Place| match **place {
            Place::Fifo { peer, .. } => mesh.kind(rank, peer) == HostMemory,
            place => matches!(place, Place::Outbox | Place::PeerOutbox(_)),
        };
        for step in schedule.rounds.iter().flat_map(|round| &round.steps) {
            chunks[0] += step.targets.iter().filter(is_there).count();
            chunks[1] += step.sources.iter().filter(is_there).count();
        }
    }
    chunks.map(|count| count as f64 / schedules[0].layout.chunks as f64)
}

#[test]
fn without_peer_access_each_byte_goes_up_once() {
    let topology = islands(8, 1);
    assert_eq!(through_host(&topology, AllReduce), [8.0, 14.0]);
    assert_eq!(through_host(&topology, AllGather), [1.0, 7.0]);
    assert_eq!(through_host(&topology, ReduceScatter), [7.0, 7.0]);
    assert_eq!(through_host(&topology, Broadcast), [1.0, 7.0]);
}

#[test]
fn a_result_enters_each_island_once() {
    let topology = islands(8, 4);
    assert_eq!(through_host(&topology, AllGather), [1.0, 1.0]);
    // Half of every input must reach the other island, where it is reduced in rank order.
    assert_eq!(through_host(&topology, AllReduce), [5.0, 5.0]);
    assert_eq!(through_host(&topology, Broadcast), [1.0, 1.0]);
}

#[test]
fn flagged_lines_serve_longer_on_a_link_with_more_latency_or_bandwidth() {
    let longest = |kind, latency_ns, megabytes_per_second| {
        let topology = meshed(4, Speed { latency_ns, megabytes_per_second }, |_, _| kind);
        (1..).take_while(|size| choose(&topology, &call(AllGather, size * 256)).wire == Wire::Flagged).count()
    };
    let plain = longest(PciePeer, 1000, 10_000);
    assert!(longest(PciePeer, 2000, 10_000) > plain && longest(PciePeer, 1000, 20_000) > plain);
    assert!((1..plain).contains(&longest(HostMemory, 1000, 10_000)));
}

#[test]
fn many_small_calls_are_spread_and_a_large_one_among_them_gets_most_lanes() {
    let topology = meshed(4, OwnMemory.nominal(), |_, _| OwnMemory);
    let alone = |bytes, lanes| {
        let call = call(AllReduce, bytes);
        Alone { call, choice: choose(&topology, &call), lanes }
    };
    let (lanes, _): (Vec<_>, Vec<_>) =
        spread(&topology, &[alone(KIB, 1); 32], 16, 0).unwrap().into_iter().unzip();
    assert_eq!(lanes, Vec::from_iter((0..32).map(|index| index / 2..index / 2 + 1)));

    let mut mixed = vec![alone(KIB, 1); 20];
    mixed.push(alone(MIB, 16));
    assert!(spread(&topology, &mixed, 16, 0).unwrap()[20].0.len() >= 8);
    assert_eq!(spread(&topology, &[alone(KIB, 1); 2], 16, 0), None);

    let wires = |calls: &[Alone], room| {
        Vec::from_iter(spread(&topology, calls, 16, room).unwrap().iter().map(|(_, choice)| choice.wire))
    };
    assert_eq!(wires(&[alone(KIB, 1); 32], 4 * KIB), [Wire::Flagged; 32]);
    assert_eq!(wires(&[alone(KIB, 1); 32], 256), [Wire::Slots; 32]);
    assert_eq!(wires(&mixed, 4 * KIB), [Wire::Slots; 21]);
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn whatever_is_chosen_is_sound_on_any_links(
        island_of in vec(0..4usize, 1..=9),
        odd_links in vec((0..9usize, 0..9usize), 0..3),
        (root, premultiplied, biased) in any::<(usize, bool, bool)>(),
        bytes in (0..30u32).prop_map(|bits| 1 << bits),
    ) {
        let is_near = |a: usize, b: usize| (island_of[a] == island_of[b]) != odd_links.contains(&(a.min(b), a.max(b)));
        let topology = meshed(island_of.len(), HostMemory.nominal(), |a, b| if is_near(a, b) { PciePeer } else { HostMemory });
        for collective in collectives() {
            let call = varied(call(collective, bytes), root % topology.ranks(), premultiplied, biased);
            verified(&topology, choose(&topology, &call), &call);
        }
    }
}
