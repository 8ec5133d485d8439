//! A schedule as the moves of `convoke_flagged`; `kernels/layout.h` gives the format.
//!
//! Every schedule on this wire has the same outline: copies from the input, at most one reduction of all
//! ranks, and copies from messages. So the kernel runs those three loops, and interprets nothing.

use convoke_transports::Geometry;

use super::layout::{Link, Moves};
use crate::schedule::Place::{Fifo, Input, Output};
use crate::schedule::Schedule;

/// `links` are those of lane 0, to every other rank in order.
pub(super) fn encode(schedule: &Schedule, rank: usize, links: &[Link], geometry: Geometry) -> Moves {
    // What follows a reduction is a second message, in the second half of the call's lines.
    let lines = |port: u64, second: bool| {
        port + (geometry.lines_at() + usize::from(second) * geometry.line_bytes / 2) as u64
    };
    let link = |peer: usize| links[peer - usize::from(peer > rank)];
    let entry =
        |address: u64, other: usize, chunk: usize| address | (other as u64) << 56 | (chunk as u64) << 60;
    let append = |list: &mut [u64], len: &mut u8, entry| {
        list[usize::from(*len)] = entry;
        *len += 1;
    };

    let mut moves = Moves {
        port_bytes: geometry.port_bytes() as u32,
        line_bytes: geometry.line_bytes as u32,
        rank: rank as u8,
        ..Moves::default()
    };
    for step in schedule.rounds.iter().flat_map(|round| &round.steps) {
        if step.sources.len() > 1 {
            (moves.reduces, moves.input_chunk) = (1, step.chunk as u8);
            moves.source = std::array::from_fn(|giver| match step.sources.get(giver) {
                Some(&Fifo { peer, .. }) => lines(link(peer).mine, false),
                _ => lines(links[0].mine, false),
            });
        }
        for &target in &step.targets {
            match (&step.sources[..], target) {
                (&[Input(chunk)], Fifo { peer, .. }) => {
                    append(
                        &mut moves.push,
                        &mut moves.pushes,
                        entry(lines(link(peer).theirs, false), 0, chunk),
                    );
                }
                (&[Input(chunk)], Output(own)) => {
                    append(&mut moves.push, &mut moves.pushes, entry(0, own, chunk))
                }
                (&[Fifo { peer, .. }], Output(chunk)) => {
                    let address = lines(link(peer).mine, moves.reduces > 0);
                    append(&mut moves.pull, &mut moves.pulls, entry(address, peer, chunk));
                }
                ([_, _, ..], Fifo { peer, .. }) => {
                    append(&mut moves.forward, &mut moves.forwards, lines(link(peer).theirs, true));
                }
                ([_, _, ..], Output(chunk)) => moves.output_chunk = chunk as u8,
                _ => unreachable!("no algorithm on the flagged wire has the step {step:?}"),
            }
        }
    }
    moves
}
