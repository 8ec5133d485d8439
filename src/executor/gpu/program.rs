//! A schedule as the words that the kernel interprets; `kernels/layout.h` gives the format.

use crate::schedule::{Place, Round, Schedule, Step};

const SCRATCH_BASE: usize = 3;
const FIRST_LINK_BASE: usize = 4;
/// The most operands that a block resolves at once.
const MAX_OPERANDS: usize = 512;

// A link's duties in a round.
const AWAIT_MESSAGE: u32 = 1;
const AWAIT_ROOM: u32 = 2;
const CONSUME: u32 = 4;
const POST: u32 = 8;

/// `peers` are the ranks behind the links, in order. A block has `threads`.
pub(super) fn encode(schedule: &Schedule, peers: &[usize], threads: u32) -> Vec<u32> {
    let mut words = Vec::new();
    for round in &schedule.rounds {
        let pieces = pieces(&round.steps);
        for (index, steps) in pieces.iter().enumerate() {
            let waits = if index == 0 { AWAIT_MESSAGE | AWAIT_ROOM } else { 0 };
            let posts = if index + 1 == pieces.len() { CONSUME | POST } else { 0 };
            words.push((steps.len() | steps.iter().map(operand_count).sum::<usize>() << 16) as u32);
            words.push(crews(steps.len() as u32, threads / 32));
            words.extend(peers.iter().map(|&peer| duties(round, peer, waits | posts)));
            encode_steps(steps, peers, &mut words);
        }
    }
    words
}

/// At least one run of steps, each with few enough operands.
fn pieces(steps: &[Step]) -> Vec<&[Step]> {
    let (mut pieces, mut start, mut operands) = (Vec::new(), 0, 0);
    for (index, step) in steps.iter().enumerate() {
        operands += operand_count(step);
        if operands > MAX_OPERANDS {
            pieces.push(&steps[start..index]);
            (start, operands) = (index, operand_count(step));
        }
    }
    pieces.push(&steps[start..]);
    pieces
}

fn operand_count(step: &Step) -> usize {
    step.sources.len() + step.targets.len()
}

fn crews(steps: u32, warps: u32) -> u32 {
    let count = steps.clamp(1, warps);
    let each = warps / count;
    count | each << 8 | (1u32 << 15).div_ceil(each) << 16
}

fn duties(round: &Round, peer: usize, allowed: u32) -> u32 {
    let incoming = if round.receives.contains(&peer) { AWAIT_MESSAGE | CONSUME } else { 0 };
    let outgoing = if round.sends.contains(&peer) { AWAIT_ROOM | POST } else { 0 };
    (incoming | outgoing) & allowed | (round.positions(peer) as u32) << 16
}

fn encode_steps(steps: &[Step], peers: &[usize], words: &mut Vec<u32>) {
    let mut first_operand = 0;
    for step @ Step { chunk, sources, targets, .. } in steps {
        words.push((chunk | first_operand << 16) as u32);
        words.push((sources.len() | targets.len() << 8) as u32 | step.code() << 16);
        first_operand += operand_count(step);
    }
    for step in steps {
        words.extend(step.sources.iter().map(|&place| operand(place, false, peers)));
        words.extend(step.targets.iter().map(|&place| operand(place, true, peers)));
    }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::{Action, Layout};

    #[test]
    fn a_long_round_waits_in_its_first_piece_and_posts_in_its_last() {
        let step = |chunk| Step {
            chunk,
            sources: vec![Place::Fifo { peer: 1, position: chunk }],
            targets: vec![Place::Fifo { peer: 1, position: chunk }],
            action: Action::Combine,
            counts: [1, 1],
        };
        let round = Round { receives: vec![1], sends: vec![1], steps: (0..600).map(step).collect() };
        let layout = Layout { chunks: 600, width: 600, scratch: 0 };
        let words = encode(&Schedule { layout, rounds: vec![round] }, &[1], 512);

        let (mut at, mut pieces) = (0, Vec::new());
        while at < words.len() {
            let (steps, operands) = (words[at] as usize & 0xffff, words[at] as usize >> 16);
            pieces.push((steps, words[at + 2] & 0xffff));
            at += 3 + 2 * steps + operands;
        }
        assert_eq!(pieces, [(256, AWAIT_MESSAGE | AWAIT_ROOM), (256, 0), (88, CONSUME | POST)]);
    }

    #[test]
    fn the_reciprocal_puts_every_warp_in_its_crew() {
        for (steps, warps) in (0..40).flat_map(|steps| (1..=32).map(move |warps| (steps, warps))) {
            let word = crews(steps, warps);
            let (each, reciprocal) = (word >> 8 & 0xff, word >> 16);
            assert!((0..warps).all(|warp| (warp * reciprocal) >> 15 == warp / each));
        }
    }
}
