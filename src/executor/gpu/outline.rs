//! A schedule as the outline that the flagged wire runs; `kernels/layout.h` gives the format.
//!
//! Every schedule on this wire has the same outline: copies from the input, at most one reduction of all
//! ranks, and copies from messages. So the kernel runs those three loops, and interprets nothing.

use super::layout::{Outline, Run};
use crate::schedule::Place::{Fifo, Input, Output};
use crate::schedule::Schedule;

/// The rank has links to all others, in order. It pushes to one of them or to all, and pulls likewise.
pub(super) fn encode(schedule: &Schedule, rank: usize) -> Outline {
    let extend = |run: &mut Run, peer: usize, chunk: usize| {
        if run.count == 0 {
            run.first = (peer - usize::from(peer > rank)) as u8;
        }
        run.count += 1;
        run.by_peer |= u8::from(chunk != 0);
    };

    let mut outline = Outline::default();
    for step in schedule.rounds.iter().flat_map(|round| &round.steps) {
        if step.sources.len() > 1 {
            (outline.reduces, outline.input_chunk) = (1, step.chunk as u8);
        }
        for &target in &step.targets {
            match (&step.sources[..], target) {
                (&[Input(chunk)], Fifo { peer, .. }) => extend(&mut outline.pushes, peer, chunk),
                (&[Input(from)], Output(to)) => {
                    (outline.keeps, outline.input_chunk, outline.output_chunk) = (1, from as u8, to as u8);
                }
                (&[Fifo { peer, .. }], Output(chunk)) => extend(&mut outline.pulls, peer, chunk),
                ([_, _, ..], Fifo { .. }) => outline.forwards = 1,
                ([_, _, ..], Output(chunk)) => outline.output_chunk = chunk as u8,
                _ => unreachable!("no algorithm on the flagged wire has the step {step:?}"),
            }
        }
    }
    outline
}
