//! For GPUs in islands: what all ranks need enters each island once, and a **relay** there passes it on.
//!
//! This serves all-gather, broadcast and the second half of an all-reduce. Its first half cannot cross less than in
//! two shots, since each element is reduced in one step, in rank order.

use super::{Buffers, Mesh};
use crate::schedule::Place::{Input, Output};
use crate::schedule::{Action, Builder, Layout, Schedule};

/// Every giver's input is a block of every output.
pub(super) fn one_shot(mut builder: Builder, mesh: &Mesh, buffers: Buffers, rank: usize) -> Schedule {
    let relays = Relays { mesh, rank, givers: buffers.givers().collect() };
    if buffers.gives(rank) {
        let mut targets = builder.multicast(0, relays.first_takers());
        targets.push(Output(buffers.block_from(rank)));
        builder.copy(0, 0, Input(0), targets);
    }
    relays.pass_on(&mut builder, 1, |giver| buffers.block_from(giver));
    builder.finish_after(2, Layout { width: relays.width(), ..buffers.whole() })
}

/// An all-reduce, in which rank `r` reduces chunk `r`.
pub(super) fn two_shot(mut builder: Builder, mesh: &Mesh, buffers: Buffers, rank: usize) -> Schedule {
    let relays = Relays { mesh, rank, givers: buffers.givers().collect() };
    for peer in buffers.others(rank) {
        let target = builder.send(0, peer);
        builder.copy(0, peer, Input(peer), vec![target]);
    }
    let source = |giver| if giver == rank { Input(rank) } else { builder.receive(1, giver) };
    let sources = buffers.givers().map(source).collect();
    let mut targets = builder.multicast(1, relays.first_takers());
    targets.push(Output(rank));
    builder.step(1, rank, Action::Complete, sources, targets);
    relays.pass_on(&mut builder, 2, |giver| giver);
    builder.finish_after(3, Layout { width: relays.width(), ..buffers.shared() })
}

struct Relays<'a> {
    mesh: &'a Mesh,
    rank: usize,
    givers: Vec<usize>,
}

impl Relays<'_> {
    /// The ranks of `island` take turns with the givers outside it.
    fn relay(&self, island: &[usize], giver: usize) -> usize {
        island[self.outside(island).take_while(|&other| other != giver).count() % island.len()]
    }

    fn outside(&self, island: &[usize]) -> impl Iterator<Item = usize> {
        self.givers.iter().copied().filter(|giver| !island.contains(giver))
    }

    fn island(&self) -> &[usize] {
        self.mesh
            .islands()
            .iter()
            .find(|island| island.contains(&self.rank))
            .expect("each rank is in an island")
    }

    /// The others of this rank's island, starting above it.
    fn mates(&self) -> impl Iterator<Item = usize> {
        let (below, rest) = self.island().split_at(self.island().partition_point(|&mate| mate < self.rank));
        rest[1..].iter().chain(below).copied()
    }

    /// Those who get this rank's block from itself.
    fn first_takers(&self) -> impl Iterator<Item = usize> {
        let others = self.mesh.islands().iter().filter(|island| !island.contains(&self.rank));
        self.mates().chain(others.map(|island| self.relay(island, self.rank)))
    }

    /// Takes the givers' blocks at `time`, or a round later from their relays.
    fn pass_on(&self, builder: &mut Builder, time: usize, chunk_of: impl Fn(usize) -> usize) {
        for &giver in self.givers.iter().filter(|&&giver| giver != self.rank) {
            let chunk = chunk_of(giver);
            let mut targets = vec![Output(chunk)];
            match (!self.island().contains(&giver)).then(|| self.relay(self.island(), giver)) {
                Some(relay) if relay != self.rank => {
                    let source = builder.receive(time + 1, relay);
                    builder.copy(time + 1, chunk, source, targets);
                }
                relay => {
                    targets.extend(
                        self.mates().filter(|_| relay.is_some()).map(|mate| builder.send(time, mate)),
                    );
                    let source = builder.receive_multicast(time, giver);
                    builder.copy(time, chunk, source, targets);
                }
            }
        }
    }

    /// The most blocks that one rank passes on.
    fn width(&self) -> usize {
        let shared = self.mesh.islands().iter().filter(|island| island.len() > 1);
        shared.map(|island| self.outside(island).count().div_ceil(island.len())).max().unwrap_or(0).max(1)
    }
}
