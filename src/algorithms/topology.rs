//! Where the ranks are and how they can reach each other: all that an algorithm knows of the machine.

use std::collections::HashMap;
use std::sync::Arc;

use super::{LinkKind, Mesh};

/// What the ranks of a communicator are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Engine {
    Host,
    Gpu,
    /// Ranks of different kinds, which have only slots in common.
    Mixed,
}

/// What every rank may do to every other rank's buffers, from least to most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub(crate) enum Mapping {
    None,
    /// Copy from a peer's input to the own output: processes on one host.
    Copy,
    /// Write to a peer's output, but read nothing: GPUs over PCIe.
    Write,
    /// Read and write: threads, ranks that share a GPU, NVLink and xGMI.
    Full,
}

/// The same on every rank.
///
/// A rank's **seat** is its index among the ranks of its host. A **rail** is a seat that every host
/// fills; only ranks on the same rail talk across the network.
#[derive(Clone, Debug)]
pub(crate) struct Topology {
    pub(super) engine: Engine,
    pub(super) mapping: Mapping,
    reproducible: bool,
    has_fnuz: bool,
    mesh: Option<Arc<Mesh>>,
    host_of: Vec<usize>,
    seat_of: Vec<usize>,
    ranks_on: Vec<Vec<usize>>,
    rails: usize,
    seats: usize,
}

impl Topology {
    /// Ranks with the same entry in `host_of` share a host. Hosts are numbered in order of first rank.
    pub fn new(mut host_of: Vec<usize>, engine: Engine, mapping: Mapping, reproducible: bool) -> Self {
        let mut numbers = HashMap::new();
        let mut ranks_on: Vec<Vec<usize>> = Vec::new();
        let mut seat_of = Vec::with_capacity(host_of.len());
        for (rank, host) in host_of.iter_mut().enumerate() {
            *host = *numbers.entry(*host).or_insert_with(|| {
                ranks_on.push(Vec::new());
                ranks_on.len() - 1
            });
            seat_of.push(ranks_on[*host].len());
            ranks_on[*host].push(rank);
        }
        let rails = ranks_on.iter().map(Vec::len).min().unwrap_or(0);
        let seats = ranks_on.iter().map(Vec::len).max().unwrap_or(0);
        let mesh = (engine == Engine::Gpu && ranks_on.len() == 1)
            .then(|| Arc::new(Mesh::uniform(LinkKind::OwnMemory, LinkKind::OwnMemory.nominal())));
        Self {
            engine,
            mapping,
            reproducible,
            has_fnuz: false,
            mesh,
            host_of,
            seat_of,
            ranks_on,
            rails,
            seats,
        }
    }

    /// The same ranks, once they have found out what they can map.
    pub fn with_mapping(self, mapping: Mapping) -> Self {
        Self { mapping, ..self }
    }

    /// The same ranks, once they know whether all their GPUs have the FNUZ encodings of 8-bit floats.
    pub fn with_fnuz(self, has_fnuz: bool) -> Self {
        Self { has_fnuz, ..self }
    }

    /// The same ranks, once they know their links. Until then these count as the fastest.
    pub fn with_mesh(self, mesh: Mesh) -> Self {
        Self { mesh: Some(Arc::new(mesh)), ..self }
    }

    /// The links, if all ranks are GPU ranks of one host. Such ranks run in lockstep.
    pub fn mesh(&self) -> Option<&Mesh> {
        self.mesh.as_deref()
    }

    pub fn has_fnuz(&self) -> bool {
        self.has_fnuz
    }

    pub fn engine(&self) -> Engine {
        self.engine
    }

    pub fn ranks(&self) -> usize {
        self.host_of.len()
    }

    pub fn hosts(&self) -> usize {
        self.ranks_on.len()
    }

    pub fn host_of(&self, rank: usize) -> usize {
        self.host_of[rank]
    }

    /// Whether every rank talks to every other.
    pub fn is_direct(&self) -> bool {
        self.hosts() == 1 || self.reproducible
    }

    pub(super) fn seat_of(&self, rank: usize) -> usize {
        self.seat_of[rank]
    }

    /// The ranks of `host`, by seat.
    pub(super) fn ranks_on(&self, host: usize) -> &[usize] {
        &self.ranks_on[host]
    }

    /// The other ranks of `rank`'s host, starting with the next seat.
    pub(super) fn neighbours(&self, rank: usize) -> impl Iterator<Item = usize> {
        let (before, after) = self.ranks_on(self.host_of(rank)).split_at(self.seat_of(rank));
        after[1..].iter().chain(before).copied()
    }

    /// The number of ranks on the emptiest host.
    pub(super) fn rails(&self) -> usize {
        self.rails
    }

    /// The number of ranks on the fullest host.
    pub fn seats(&self) -> usize {
        self.seats
    }
}
