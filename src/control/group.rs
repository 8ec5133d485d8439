//! The ranks of a communicator as one of them sees them, and the graph that their links form.
//!
//! Ranks stand in a ring, host by host. Each is linked to all of its own host, and to those 1, 2, 4, ...
//! places away in either direction. A lost rank or host is a gap in the ring, which leaves the rest
//! connected; news crosses the graph in logarithmically many hops; and no rank is special.

use std::collections::HashMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::address::Address;
use super::dial::Target;
use super::handshake::{Purpose, Secret};

/// What a rank tells all others about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Card {
    pub host: u64,
    pub process: u64,
    pub hostname: String,
    pub pid: u32,
    pub addresses: Vec<Address>,
}

/// A rank of the communicator, which may be this one.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    /// Hosts are numbered from 0, in the order of their first ranks.
    pub host: usize,
    pub hostname: String,
    /// For people, and for trying: ranks in different containers may have the same.
    pub pid: u32,
    /// Tells the processes of a host apart.
    pub process: u64,
    /// In this rank's process, and counted to its host.
    pub same_process: bool,
}

pub(super) struct Group {
    pub rank: usize,
    pub secret: Secret,
    pub peers: Vec<Peer>,
    /// The ranks in the order of the ring.
    pub ring: Vec<usize>,
    /// This rank's index in `ring`.
    pub place: usize,
    /// Sorted.
    pub neighbours: Vec<usize>,
    addresses: Vec<Vec<Address>>,
}

impl Group {
    pub fn new(rank: usize, secret: Secret, cards: &[Card]) -> Self {
        let home = (cards[rank].host, cards[rank].process);
        let entry = |card: &Card| {
            let peer = Peer {
                host: card.host as usize,
                hostname: card.hostname.clone(),
                pid: card.pid,
                process: card.process,
                same_process: (card.host, card.process) == home,
            };
            (peer, card.addresses.clone())
        };
        Self::arrange(rank, secret, cards.iter().map(entry).unzip())
    }

    /// The group whose rank `i` is `members[i]` of this one. `None` unless they are distinct ranks, and
    /// include ours.
    pub fn subset(&self, members: &[usize], salt: u64) -> Option<Self> {
        let mut taken = vec![false; self.peers.len()];
        if !members.iter().all(|&old| taken.get_mut(old).is_some_and(|taken| !std::mem::replace(taken, true)))
        {
            return None;
        }
        let rank = members.iter().position(|&old| old == self.rank)?;
        let entries = members.iter().map(|&old| (self.peers[old].clone(), self.addresses[old].clone()));
        Some(Self::arrange(rank, self.secret.derive("subset", &(members, salt)), entries.unzip()))
    }

    fn arrange(rank: usize, secret: Secret, (mut peers, addresses): (Vec<Peer>, Vec<Vec<Address>>)) -> Self {
        let mut numbers = HashMap::new();
        for peer in &mut peers {
            let next = numbers.len();
            peer.host = *numbers.entry(peer.host).or_insert(next);
        }
        let ranks = peers.len();
        let mut ring: Vec<_> = (0..ranks).collect();
        ring.sort_by_key(|&rank| peers[rank].host);
        let place = ring.partition_point(|&other| (peers[other].host, other) < (peers[rank].host, rank));
        let far = strides(ranks)
            .flat_map(|stride| [place + stride, place + ranks - stride])
            .map(|at| ring[at % ranks]);
        let near = (0..ranks).filter(|&other| other != rank && peers[other].host == peers[rank].host);
        let mut neighbours: Vec<_> = far.chain(near).collect();
        neighbours.sort_unstable();
        neighbours.dedup();
        Self { rank, secret, peers, ring, place, neighbours, addresses }
    }

    /// Whether `peer` is on this rank's host.
    pub fn is_near(&self, peer: usize) -> bool {
        self.peers[peer].host == self.peers[self.rank].host
    }

    pub fn is_neighbour(&self, peer: usize) -> bool {
        self.neighbours.binary_search(&peer).is_ok()
    }

    /// How to dial `peer`: by Unix socket for a link within the host, and otherwise by TCP.
    pub fn target(&self, peer: usize, purpose: Purpose) -> Target {
        let tcp = purpose != Purpose::Link || !self.is_near(peer);
        let addresses =
            self.addresses[peer].iter().copied().filter(|address| address.is_tcp() == tcp).collect();
        Target { addresses, secret: self.secret, from: self.rank, to: Some(peer), purpose }
    }

    /// Such as `rank 2 (process 4711 on node7)`.
    pub fn name(&self, rank: usize) -> String {
        let Peer { pid, hostname, .. } = &self.peers[rank];
        format!("rank {rank} (process {pid} on {hostname})")
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} on {}", self.pid, self.hostname)
    }
}

/// The powers of two below `ranks`.
pub(super) fn strides(ranks: usize) -> impl Iterator<Item = usize> {
    (0..).map(|exponent| 1 << exponent).take_while(move |&stride| stride < ranks)
}
