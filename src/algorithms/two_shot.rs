//! Two hops, for large all-reduces, broadcasts and reduces: rank `r` looks after chunk `r`.
//!
//! Givers scatter their chunks, each rank reduces its own and sends the result on, and takers gather the
//! results. No rank sends more than twice the buffer, however many there are.

use super::Buffers;
use crate::schedule::Place::{Input, Output};
use crate::schedule::{Builder, Schedule};

const SCATTER: usize = 0;
const REDUCE: usize = 1;
const GATHER: usize = 2;

pub(super) fn schedule(mut builder: Builder, buffers: Buffers, rank: usize) -> Schedule {
    // A broadcast's root has every result from the start.
    let knows_results = |rank| buffers.gives(rank) && !buffers.collective.reduces();

    if buffers.gives(rank) {
        for peer in buffers.others(rank) {
            let mut targets = vec![builder.send(SCATTER, peer)];
            targets.extend(knows_results(rank).then_some(Output(peer)));
            builder.copy(SCATTER, peer, Input(peer), targets);
        }
    }

    let source = |giver| if giver == rank { Input(rank) } else { builder.receive(REDUCE, giver) };
    let sources = buffers.givers().map(source).collect();
    let waiting = buffers.other_takers(rank).filter(|&peer| !knows_results(peer));
    let mut targets = builder.multicast(REDUCE, waiting);
    targets.extend(buffers.takes(rank).then_some(Output(rank)));
    builder.step(REDUCE, rank, buffers.last_action(), sources, targets);

    if buffers.takes(rank) && !knows_results(rank) {
        for peer in buffers.others(rank).rev() {
            let source = builder.receive_multicast(GATHER, peer);
            builder.copy(GATHER, peer, source, vec![Output(peer)]);
        }
    }
    builder.finish_after(GATHER, buffers.shared())
}
