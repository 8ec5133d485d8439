//! A schedule as the words that the kernel interprets; `kernels/layout.h` gives the format.

use crate::schedule::{Place, Round, Schedule, Step};

const SCRATCH_BASE: usize = 3;
const FIRST_LINK_BASE: usize = 4;

/// `peers` are the ranks behind the links, in order.
pub(super) fn encode(schedule: &Schedule, peers: &[usize]) -> Vec<u32> {
    schedule.rounds.iter().flat_map(|round| encode_round(round, peers)).collect()
}

fn encode_round(round: &Round, peers: &[usize]) -> Vec<u32> {
    let mut words = vec![0, round.steps.len() as u32];
    words.extend(peers.iter().map(|&peer| {
        let outgoing = if round.sends.contains(&peer) { 1 + round.positions(peer) as u32 } else { 0 };
        outgoing << 16 | u32::from(round.receives.contains(&peer))
    }));
    let offsets = words.len();
    words.resize(offsets + round.steps.len(), 0);
    for (index, Step { chunk, sources, targets, action }) in round.steps.iter().enumerate() {
        words[offsets + index] = words.len() as u32;
        words.extend([
            *chunk as u32,
            sources.len() as u32 | (targets.len() as u32) << 12 | (*action as u32) << 24,
        ]);
        words.extend(sources.iter().map(|&place| operand(place, false, peers)));
        words.extend(targets.iter().map(|&place| operand(place, true, peers)));
    }
    words[0] = words.len() as u32;
    words
}

fn operand(place: Place, is_target: bool, peers: &[usize]) -> u32 {
    let link = |peer, outgoing| {
        FIRST_LINK_BASE + 2 * peers.partition_point(|&other| other < peer) + usize::from(outgoing)
    };
    let (base, index) = match place {
        Place::Input(chunk) => (0, chunk),
        Place::Output(chunk) => (1, chunk),
        Place::Bias(chunk) => (2, chunk),
        Place::Scratch(index) => (SCRATCH_BASE, index),
        Place::Fifo { peer, position } => (link(peer, is_target), position),
        Place::PeerInput { peer, chunk } => (link(peer, false), chunk),
        Place::PeerOutput { peer, chunk } => (link(peer, true), chunk),
    };
    (base | index << 16) as u32
}
