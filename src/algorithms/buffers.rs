//! Which ranks have which buffers in a collective, so that one algorithm can serve many collectives.

use crate::call::Collective::{self, *};
use crate::schedule::{Action, Layout};

/// The buffers of all ranks. A **giver** has an input and a **taker** has an output.
#[derive(Clone, Copy)]
pub(super) struct Buffers {
    pub collective: Collective,
    pub root: usize,
    pub ranks: usize,
}

impl Buffers {
    pub fn gives(self, rank: usize) -> bool {
        rank == self.root || !matches!(self.collective, Broadcast | Scatter)
    }

    pub fn takes(self, rank: usize) -> bool {
        rank == self.root || !matches!(self.collective, Reduce | Gather)
    }

    /// All givers, in rank order.
    pub fn givers(self) -> impl Iterator<Item = usize> {
        (0..self.ranks).filter(move |&rank| self.gives(rank))
    }

    /// The givers other than `rank`, starting below it.
    pub fn other_givers(self, rank: usize) -> impl Iterator<Item = usize> {
        self.others(rank).rev().filter(move |&peer| self.gives(peer))
    }

    /// The takers other than `rank`, starting above it.
    pub fn other_takers(self, rank: usize) -> impl Iterator<Item = usize> {
        self.others(rank).filter(move |&peer| self.takes(peer))
    }

    /// The ranks other than `rank`, starting above it, so that no two ranks start with the same peer.
    pub fn others(self, rank: usize) -> impl DoubleEndedIterator<Item = usize> {
        (rank + 1..self.ranks).chain(0..rank)
    }

    /// Whether an input holds a different block for each taker.
    pub fn splits_input(self) -> bool {
        matches!(self.collective, ReduceScatter | AllToAll | Scatter)
    }

    /// The block of an input that is meant for `taker`.
    pub fn block_for(self, taker: usize) -> usize {
        if self.splits_input() { taker } else { 0 }
    }

    /// The block of an output that comes from `giver`.
    pub fn block_from(self, giver: usize) -> usize {
        if matches!(self.collective, AllGather | AllToAll | Gather) { giver } else { 0 }
    }

    /// The action of a step whose sources stand for all givers.
    pub fn last_action(self) -> Action {
        if self.collective.reduces() { Action::Complete } else { Action::Combine }
    }

    /// The layout of a direct algorithm that moves whole blocks.
    pub fn whole(self) -> Layout {
        Layout { chunks: if self.collective.counts_blocks() { self.ranks } else { 1 }, width: 1, scratch: 0 }
    }

    /// The layout of a direct algorithm that gives each rank a chunk to look after.
    pub fn shared(self) -> Layout {
        Layout { chunks: self.ranks, width: 1, scratch: 0 }
    }
}
