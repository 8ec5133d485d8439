//! Algorithms: pure functions from a topology, a call and a rank to a [`Schedule`], and the choice among
//! them. No unsafe code, no I/O.
//!
//! The **direct** algorithms (`one_shot`, `two_shot`, `relayed`, `mapped`) link every rank to every other and reduce
//! each element in one step, in rank order. They serve one host, and any layout that must be reproducible.
//! The others (`doubling`, `hierarchy`) link a rank to its own host and to log-many other hosts.
//!
//! A round holds the messages that it reads until it has posted its own, so schedules that forward data
//! need FIFOs of two slots. None needs more, unless it is pipelined.

#![forbid(unsafe_code)]

mod algorithm;
mod buffers;
mod choice;
mod compression;
mod cost;
mod doubling;
mod hierarchy;
mod link;
mod mapped;
mod mesh;
mod mesh_cost;
mod network;
mod one_shot;
mod reason;
mod relayed;
mod spread;
#[cfg(test)]
mod tests;
mod topology;
mod tree;
mod two_shot;

pub(crate) use algorithm::{Algorithm, Choice};
pub(crate) use choice::{GPU_FLAGGED_SENT, MAX_FLAGGED_GPUS, choose, on_slots};
pub(crate) use link::{LinkKind, Speed};
pub(crate) use mesh::Mesh;
pub(crate) use spread::{Alone, spread};
pub(crate) use topology::{Engine, Mapping, Topology};

use crate::call::{Call, Collective};
use crate::schedule::{Builder, Schedule, Wire};
use buffers::Buffers;
use mesh_cost::{cost, trip};

/// What `rank` does in `call`. The call's count, type and operator make no difference.
pub(crate) fn schedule(topology: &Topology, choice: Choice, call: &Call, rank: usize) -> Schedule {
    let is_barrier = call.collective.is_barrier() || choice.needs_transfers();
    let buffers = Buffers {
        collective: if is_barrier { Collective::AllReduce } else { call.collective },
        root: call.root,
        ranks: topology.ranks(),
    };
    let builder = topology.mesh().map_or(Builder::new(rank), |mesh| {
        let has_outbox = |peer| choice.wire == Wire::Slots && mesh.kind(rank, peer) == LinkKind::HostMemory;
        Builder::in_lockstep(rank, (0..topology.ranks()).map(has_outbox).collect())
    });
    let mesh = || topology.mesh().expect("only a mesh has islands");
    let mut schedule = match choice.algorithm {
        Algorithm::OneShot => one_shot::schedule(builder, buffers, rank),
        Algorithm::TwoShot => two_shot::schedule(builder, buffers, rank),
        Algorithm::RelayedOneShot => relayed::one_shot(builder, mesh(), buffers, rank),
        Algorithm::RelayedTwoShot => relayed::two_shot(builder, mesh(), buffers, rank),
        Algorithm::Push => mapped::push(buffers, rank),
        Algorithm::Pull => mapped::pull(buffers, rank),
        Algorithm::Share => mapped::share(buffers, rank),
        Algorithm::Doubling | Algorithm::Transfers => doubling::schedule(topology, rank),
        Algorithm::Tree => hierarchy::tree(topology, buffers, rank),
        Algorithm::Circulant => hierarchy::circulant(topology, buffers, rank),
        Algorithm::Star => hierarchy::star(topology, buffers, rank),
        Algorithm::Ring => hierarchy::ring(topology, buffers, rank),
    };
    if is_barrier {
        schedule.keep_only_tokens();
    }
    if call.premultiplied {
        schedule.premultiply();
    }
    if topology.mesh().is_some_and(Mesh::has_pcie) && can_pipeline(call, choice.wire) {
        schedule.pipeline();
    }
    if call.biased {
        schedule.add_bias();
    }
    schedule.pair();
    if call.is_compressed {
        schedule.quantise(|peer| topology.is_slow(rank, peer));
    }
    schedule
}

/// Whether the call's rounds overlap over PCIe. A product waits in scratch, which holds only one slice.
pub(crate) fn can_pipeline(call: &Call, wire: Wire) -> bool {
    wire == Wire::Slots && !call.premultiplied
}

/// Every rank that some schedule of `rank` may use, in order. The relation is symmetric.
///
/// Unless the topology is direct, these are the ranks of its host and, on its rails, those of the hosts
/// that lie a power of two away in either direction. Stars link all hosts.
pub(crate) fn peers(topology: &Topology, rank: usize) -> Vec<usize> {
    if topology.is_direct() {
        return (0..topology.ranks()).filter(|&peer| peer != rank).collect();
    }
    let (hosts, host) = (topology.hosts(), topology.host_of(rank));
    let mut peers: Vec<_> = topology.neighbours(rank).collect();
    for rail in topology.rails_of(rank) {
        for distance in (1..hosts).filter(|distance| distance.is_power_of_two() || topology.has_stars()) {
            let both_ways = [host + distance, host + hosts - distance];
            peers.extend(both_ways.map(|other| topology.on_rail(other % hosts, rail)));
        }
    }
    peers.sort_unstable();
    peers.dedup();
    peers
}
