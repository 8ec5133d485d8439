//! The links between the GPU ranks of a communicator that has no other ranks, and only one host.

use super::{LinkKind, Speed};

const USUAL_BLOCKS: usize = 32;
/// How many trips of a flag a pipelined round should last.
const ROUND_TRIPS: usize = 12;

/// The same on every rank.
///
/// An **island** is a set of ranks that all reach each other without host memory, as under one PCIe switch.
#[derive(Clone, Debug)]
pub(crate) struct Mesh {
    /// By rank, then peer. Empty if all are of the slowest kind.
    kinds: Vec<Vec<LinkKind>>,
    /// Empty unless there are several, and one of them has several ranks.
    islands: Vec<Vec<usize>>,
    pub slowest: LinkKind,
    pub fastest: LinkKind,
    /// The worst of any link, with the bandwidth that is left to a rank where several share a GPU.
    pub speed: Speed,
    /// The most blocks that a rank may use for a call.
    pub blocks: usize,
}

impl Mesh {
    /// Links that are all alike.
    pub fn uniform(kind: LinkKind, speed: Speed) -> Self {
        Self {
            kinds: Vec::new(),
            islands: Vec::new(),
            slowest: kind,
            fastest: kind,
            speed,
            blocks: USUAL_BLOCKS,
        }
    }

    /// `kinds` is by rank, then peer, and symmetric. A rank's entry for itself means nothing.
    pub fn new(kinds: Vec<Vec<LinkKind>>, speed: Speed) -> Self {
        let mut islands: Vec<Vec<usize>> = Vec::new();
        for (rank, links) in kinds.iter().enumerate() {
            let is_near =
                |island: &&mut Vec<usize>| island.iter().all(|&peer| links[peer] != LinkKind::HostMemory);
            match islands.iter_mut().find(is_near) {
                Some(island) => island.push(rank),
                None => islands.push(vec![rank]),
            }
        }
        if islands.len() == 1 || islands.len() == kinds.len() {
            islands.clear();
        }
        let lower = kinds.iter().enumerate().flat_map(|(rank, links)| &links[..rank]);
        let [slowest, fastest] =
            [lower.clone().max(), lower.min()].map(|kind| *kind.unwrap_or(&LinkKind::OwnMemory));
        Self { kinds, islands, slowest, fastest, speed, blocks: USUAL_BLOCKS }
    }

    pub fn kind(&self, rank: usize, peer: usize) -> LinkKind {
        self.kinds.get(rank).map_or(self.slowest, |links| links[peer])
    }

    pub fn islands(&self) -> &[Vec<usize>] {
        &self.islands
    }

    pub fn with_blocks(self, blocks: usize) -> Self {
        Self { blocks, ..self }
    }

    /// Whether some link is PCIe. A few blocks fill such a link, if they send ahead while they wait. Faster links take
    /// many blocks, which hide each other's waits, and there larger slots pay more than more of them.
    pub fn has_pcie(&self) -> bool {
        self.slowest >= LinkKind::PciePeer
    }

    /// Over PCIe, the fewest bytes that a rank's lanes together should send in a round. They keep the link busy while
    /// the lanes wait for the round before.
    pub fn pipelined_bytes(&self) -> Option<usize> {
        let Speed { latency_ns, megabytes_per_second } = self.speed;
        self.has_pcie().then(|| ROUND_TRIPS * latency_ns as usize * megabytes_per_second as usize / 1000)
    }

    /// The slots of a FIFO: over PCIe, enough to pipeline the longest schedule.
    pub fn depth(&self) -> usize {
        match (self.has_pcie(), self.islands.is_empty()) {
            (false, _) => 2,
            (true, true) => 4,
            (true, false) => 8,
        }
    }
}
