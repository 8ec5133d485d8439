//! One hop, for any collective: every giver sends every taker all that it needs.
//!
//! Nothing has lower latency, and for the collectives that count blocks nothing moves less. All-reduce,
//! broadcast and reduce move the whole buffer once per peer, which suits small sizes, and to a point pairs of ranks.

use super::Buffers;
use crate::schedule::Place::{Input, Output};
use crate::schedule::{Action, Builder, Schedule};

const SEND: usize = 0;
const RECEIVE: usize = 1;

pub(super) fn schedule(mut builder: Builder, buffers: Buffers, rank: usize) -> Schedule {
    if buffers.gives(rank) {
        give(&mut builder, buffers, rank);
    }
    if buffers.takes(rank) {
        take(&mut builder, buffers, rank);
    }
    builder.finish_after(RECEIVE, buffers.whole())
}

fn give(builder: &mut Builder, buffers: Buffers, rank: usize) {
    let keeps_a_copy = buffers.takes(rank) && !buffers.collective.reduces();
    let own_output = keeps_a_copy.then_some(Output(buffers.block_from(rank)));

    if buffers.splits_input() {
        for peer in buffers.other_takers(rank) {
            let target = builder.send(SEND, peer);
            builder.copy(SEND, peer, Input(peer), vec![target]);
        }
        if let Some(output) = own_output {
            // No peer waits for this copy, so it comes after the post.
            builder.copy(RECEIVE, rank, Input(rank), vec![output]);
        }
        return;
    }

    let mut targets = builder.multicast(SEND, buffers.other_takers(rank));
    targets.extend(own_output);
    if !targets.is_empty() {
        builder.copy(SEND, 0, Input(0), targets);
    }
}

fn take(builder: &mut Builder, buffers: Buffers, rank: usize) {
    let receive = if buffers.splits_input() { Builder::receive } else { Builder::receive_multicast };
    if buffers.collective.reduces() {
        let block = buffers.block_for(rank);
        let source = |giver| if giver == rank { Input(block) } else { receive(builder, RECEIVE, giver) };
        let sources = buffers.givers().map(source).collect();
        builder.step(RECEIVE, block, Action::Complete, sources, vec![Output(0)]);
        return;
    }

    for peer in buffers.other_givers(rank) {
        let (source, block) = (receive(builder, RECEIVE, peer), buffers.block_from(peer));
        builder.copy(RECEIVE, block, source, vec![Output(block)]);
    }
}
