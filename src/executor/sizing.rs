//! How much memory a communicator's FIFOs get, and how a call's bytes are cut to fit them.
//!
//! All of this follows from what every rank knows, so all ranks cut alike.

use std::ops::RangeInclusive;

use convoke_transports::{CELLS, Geometry, INLINE_BYTES};

use crate::algorithms::{Engine, GPU_FLAGGED_SENT, MAX_FLAGGED_GPUS, Mesh, Topology, can_pipeline};
use crate::call::Call;
use crate::device::host::quantised::{self, BLOCK_ELEMENTS};
use crate::schedule::{Layout, Wire};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// Lanes of a communicator whose GPU ranks meet host ranks, and the fewest of one whose FIFOs cross a network.
const NARROW_LANES: usize = 4;
/// Across hosts, GPU ranks have up to so many lanes while that takes no more than so many channels a rank.
const NETWORK_LANES: usize = 16;
const NETWORK_CHANNELS: usize = 64;
/// It holds 16 bytes for each of the most ranks that there can be.
const SMALLEST_NETWORK_SLOT: usize = 64 * KIB;
/// Over TCP, a host rank gets a lane for each of its cores, within this range. A call gets one for so many bytes.
const COPIED_LANES: RangeInclusive<usize> = 4..=8;
const COPIED_LANE_BYTES: usize = MIB;
/// The most lanes of a send or a receive, and the bytes for which one more pays.
const TRANSFER_LANES: usize = 32;
const TRANSFER_LANE_BYTES: usize = 32 * KIB;
/// The bytes for which one more GPU lane pays: of a chunk from every rank, and of a call's largest buffer.
const FLAGGED_LANE_BYTES: usize = 4 * KIB;
const PLAIN_LANE_BYTES: usize = 16 * KIB;
/// Between hosts they are those of one chunk, since each of a lane's messages costs a proxy a send and a receive.
const NETWORK_LANE_BYTES: usize = 64 * KIB;

/// What a GPU lane sends to all its peers in one round, and the bounds on that for all of a rank's lanes together. With
/// less, lanes wait too often, since a round costs about 3 µs; with more, the slots leave the L2 cache.
const GPU_ROUND_BYTES: usize = 256 * KIB;
const GPU_ROUNDS_BYTES: (usize, usize) = (4 * MIB, 8 * MIB);
/// But the lanes of all ranks together may always send this much, so a pair gets longer rounds, as do four ranks with few
/// lanes.
const MESH_ROUNDS_BYTES: usize = 32 * MIB;

/// Room among the flagged lines for shares that are rounded up.
const SPARE_LINE_BYTES: usize = 256;

/// The most ports of a GPU rank's collectives. Many ranks get fewer lanes, and keep slots of a useful size.
const GPU_PORTS: usize = 512;

/// The lanes, and the bytes of a FIFO, that fill a PCIe link.
const PCIE_LANES: usize = 16;
const PCIE_FIFO_BYTES: usize = 256 * KIB;
/// Over PCIe, one direction of the link is idle during a call's first slice, and the other during its last. So a share
/// is cut into up to so many slices, none shorter than this.
const PIPELINED_SLICES: usize = 64;
const SHORTEST_PIPELINED_SLICE: usize = 2 * KIB;

/// The sizes that the ranks of a communicator share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sizing {
    pub lanes: usize,
    /// The blocks that every GPU rank can have running at once. It may be more than a rank is to use.
    pub resident_blocks: usize,
    pub geometry: Geometry,
    /// Scratch for each lane.
    pub scratch_bytes: usize,
    pub transfer_lanes: usize,
    pub transfer_geometry: Geometry,
    /// Whether host ranks have lanes beyond their first only so that proxies can copy to and from sockets for them.
    pub has_copied_lanes: bool,
    /// [`Mesh::pipelined_bytes`], if ranks have a mesh.
    pipelined_bytes: Option<usize>,
    has_network: bool,
    has_only_slow_links: bool,
    engine: Engine,
    ranks: usize,
}

/// How one call's chunks are divided among lanes, and the lanes' shares into slices.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cut {
    /// Of the largest buffer.
    pub total_bytes: usize,
    pub chunk_bytes: usize,
    pub lanes: usize,
    pub share_bytes: usize,
    pub slice_bytes: usize,
}

impl Sizing {
    /// Every GPU rank may use `blocks` of its `resident_blocks` for a call.
    pub fn new(topology: &Topology, (blocks, resident_blocks): (usize, usize)) -> Self {
        let engine = topology.engine();
        let peers = (topology.most_local_ranks() - 1).max(1).next_power_of_two();
        let ring = |depth, slot_bytes| Geometry { depth, slot_bytes, line_bytes: 0 };
        let (lanes, geometry, scratch_bytes) = match engine {
            // Slots large enough to spread the cost of a system call, and to hold a position for every rank.
            _ if topology.hosts() > 1 => {
                let slot_bytes = match engine {
                    _ if topology.is_direct() => 64 * KIB,
                    // Few ranks must fill their host's link, and a kernel sends no further ahead than its slots.
                    Engine::Gpu if topology.most_local_ranks() <= 2 => MIB,
                    _ => 512 * KIB,
                };
                let lanes = match engine {
                    Engine::Host => 1,
                    Engine::Gpu if !topology.is_direct() => {
                        let fitting = NETWORK_CHANNELS / topology.most_remote_peers().next_power_of_two();
                        blocks.min(fitting.clamp(NARROW_LANES, NETWORK_LANES))
                    }
                    _ => blocks.min(NARROW_LANES),
                };
                // Further lanes take no further memory.
                let slot_bytes = slot_bytes / lanes.div_ceil(NARROW_LANES).next_power_of_two();
                (lanes, ring(2, slot_bytes), MIB.max(2 * slot_bytes))
            }
            Engine::Mixed => {
                (blocks.min(NARROW_LANES), ring(2, (MIB / peers).clamp(16 * KIB, 256 * KIB)), 256 * KIB)
            }
            // The slots stay in a core's L2. The more there are, the less often a sender reads its credit.
            Engine::Host => {
                let depth = if peers == 1 { 8 } else { 4 };
                (1, ring(depth, (256 * KIB / peers).clamp(16 * KIB, 64 * KIB)), MIB)
            }
            Engine::Gpu => {
                let (lanes, geometry) = on_mesh(topology, blocks);
                (lanes, geometry, 32 * KIB)
            }
        };
        let (transfer_lanes, transfer_bytes) = match topology.mesh() {
            Some(_) => {
                (lanes.div_ceil(2).min(TRANSFER_LANES), (512 * KIB / peers).clamp(32 * KIB, 256 * KIB))
            }
            None => {
                let joined = lanes.div_ceil(NARROW_LANES).next_power_of_two();
                (lanes.min(NARROW_LANES).div_ceil(2), joined * geometry.depth * geometry.slot_bytes)
            }
        };
        // As under NCCL, eight small sends need no receive.
        let transfer_geometry = ring(CELLS as usize, transfer_bytes / CELLS as usize);
        let ranks = topology.ranks();
        Self {
            lanes,
            resident_blocks,
            geometry,
            scratch_bytes,
            transfer_lanes,
            transfer_geometry,
            has_copied_lanes: false,
            pipelined_bytes: topology.mesh().and_then(Mesh::pipelined_bytes),
            has_network: topology.hosts() > 1,
            has_only_slow_links: topology.has_only_slow_links(),
            engine,
            ranks,
        }
    }

    /// For hosts that talk over TCP, where every rank has at least so many `cores`.
    pub fn over_tcp(mut self, topology: &Topology, cores: usize) -> Self {
        if self.engine != Engine::Host || topology.is_direct() {
            return self;
        }
        // With no FIFOs there are no slots to keep small. Between two messages a connection runs dry, so longer ones
        // are faster.
        if topology.most_local_ranks() == 1 {
            (self.geometry.slot_bytes, self.scratch_bytes) = (2 * MIB, 4 * MIB);
        }
        let lanes = cores.min(*COPIED_LANES.end()).min(NETWORK_CHANNELS / topology.most_remote_peers());
        if COPIED_LANES.contains(&lanes) {
            (self.lanes, self.has_copied_lanes) = (lanes, true);
        }
        self
    }

    /// With smaller slots, as far as it takes for the collectives' ports with one peer to fit in so many `bytes`.
    pub fn within(mut self, bytes: usize) -> Self {
        while 2 * self.lanes * self.geometry.port_bytes() > bytes
            && self.geometry.slot_bytes > SMALLEST_NETWORK_SLOT
        {
            self.geometry.slot_bytes /= 2;
            self.transfer_geometry.slot_bytes = (self.transfer_geometry.slot_bytes / 2).max(4 * KIB);
        }
        self
    }

    /// What a rank can send a peer in one round. Lanes that depend on the cores do not count, since this decides
    /// between algorithms, and so changes bits.
    pub fn round_bytes(&self) -> usize {
        self.geometry.slot_bytes * if self.has_copied_lanes { 1 } else { self.lanes }
    }

    /// What one lane of a GPU rank can send a peer in a call on the flagged wire.
    pub fn flagged_bytes(&self) -> usize {
        self.geometry.line_bytes.saturating_sub(SPARE_LINE_BYTES) / 2
    }

    /// The bytes of one lane's outbox.
    pub fn outbox_bytes(&self) -> usize {
        self.geometry.depth * self.geometry.slot_bytes
    }

    /// On as many lanes as pay, unless they are `fixed`.
    pub(super) fn cut(&self, call: &Call, layout: Layout, wire: Wire, fixed: Option<usize>) -> Cut {
        let grain = if wire == Wire::Flagged { 16 } else { 128 };
        let (total_bytes, chunk_bytes) = match call.collective.counts_blocks() {
            true => (call.bytes() * layout.chunks, call.bytes()),
            false => (call.bytes(), call.bytes().div_ceil(layout.chunks).next_multiple_of(grain)),
        };
        let paying = match wire {
            Wire::Flagged => (chunk_bytes * self.ranks).div_ceil(FLAGGED_LANE_BYTES),
            _ if self.has_copied_lanes => total_bytes.div_ceil(COPIED_LANE_BYTES),
            _ if self.has_network => chunk_bytes.div_ceil(NETWORK_LANE_BYTES),
            _ => total_bytes.div_ceil(PLAIN_LANE_BYTES),
        };
        let lanes = fixed.unwrap_or(paying.clamp(1, self.lanes));
        let share_bytes = chunk_bytes.div_ceil(lanes).next_multiple_of(grain);
        let message_bytes = match (wire, self.engine) {
            (Wire::Slots, _) => self.geometry.slot_bytes,
            (Wire::Flagged, Engine::Host) => INLINE_BYTES,
            (Wire::Flagged, _) => self.geometry.line_bytes / 2,
            // A host rank claims its peers' buffers for a slice at a time, which may pass through its scratch at
            // any offset in a page. A kernel counts in 32 bits.
            (Wire::Mapped, Engine::Host) => self.scratch_bytes - 4 * KIB,
            (Wire::Mapped, _) => 1024 * MIB,
        };
        let room = match message_bytes / layout.width {
            room if call.is_compressed && self.has_only_slow_links => {
                quantised::fitting(room, call.data_type)
            }
            room => room,
        };
        let room = room.min(self.scratch_bytes.checked_div(layout.scratch).unwrap_or(usize::MAX));
        let room = match self.pipelined_bytes.filter(|_| can_pipeline(call, wire) && !call.is_compressed) {
            Some(bytes) => {
                let shortest = SHORTEST_PIPELINED_SLICE.max(bytes / lanes / (layout.chunks - 1).max(1));
                let slices = (share_bytes / shortest).clamp(1, PIPELINED_SLICES);
                room.min(share_bytes.div_ceil(slices).next_multiple_of(grain).max(shortest))
            }
            None => room,
        };
        // Blocks of int8 lie alike however a call is cut.
        let least = if call.is_compressed { BLOCK_ELEMENTS * size_of::<f32>() } else { 16 };
        let slice_bytes = room & !(if room >= KIB { 127 } else { least - 1 });
        Cut {
            total_bytes,
            chunk_bytes,
            lanes: fixed.unwrap_or(chunk_bytes.div_ceil(share_bytes.max(1)).max(1)),
            share_bytes,
            slice_bytes,
        }
    }

    /// The lanes of a send or a receive of `bytes`, and each one's share, as `kernels/transfer.h` has it.
    pub(super) fn cut_transfer(&self, bytes: usize) -> (usize, usize) {
        let lanes = bytes.div_ceil(TRANSFER_LANE_BYTES).clamp(1, self.transfer_lanes);
        (lanes, bytes.div_ceil(lanes).next_multiple_of(128))
    }
}

/// The lanes and the ports of GPU ranks on one host. Start-up lays out device memory before it knows the links, so
/// slower links never get more of either.
fn on_mesh(topology: &Topology, blocks: usize) -> (usize, Geometry) {
    let (mesh, ranks) = (topology.mesh().expect("the GPUs have one host"), topology.ranks());
    let peers = (ranks - 1).max(1).next_power_of_two();
    let lanes = blocks.min(GPU_PORTS / peers).max(1);
    let (all, (least, most)) = (lanes.next_power_of_two(), GPU_ROUNDS_BYTES);
    let round_bytes = GPU_ROUND_BYTES.clamp(least / all, most / all);
    let round_bytes = round_bytes.max(MESH_ROUNDS_BYTES / ranks.next_power_of_two().max(2) / all);
    let fifo_bytes = (2 * round_bytes / peers).clamp(64 * KIB, 2 * MIB);
    let (lanes, fifo_bytes) = match mesh.has_pcie() {
        // A block converts int8 more slowly than its share of the link carries it. Further lanes take no further memory.
        true if topology.allows_compression && lanes >= 2 * PCIE_LANES => {
            (2 * PCIE_LANES, fifo_bytes.min(PCIE_FIFO_BYTES / 2))
        }
        true => (lanes.min(PCIE_LANES), fifo_bytes.min(PCIE_FIFO_BYTES)),
        false => (lanes, fifo_bytes),
    };
    let depth = mesh.depth();
    (lanes, Geometry { depth, slot_bytes: fifo_bytes / depth, line_bytes: line_bytes(ranks, lanes) })
}

/// Room for a lane's share of all that one GPU rank sends another in a call on the flagged wire, which is never
/// sliced. Flags double the bytes.
fn line_bytes(ranks: usize, lanes: usize) -> usize {
    if !(2..=MAX_FLAGGED_GPUS).contains(&ranks) {
        return 0;
    }
    let data = (GPU_FLAGGED_SENT / (ranks - 1)).div_ceil(lanes).max(FLAGGED_LANE_BYTES);
    (2 * data + SPARE_LINE_BYTES).next_multiple_of(256)
}

impl Cut {
    /// The offset in each chunk, and the length, of the slice that starts `done` bytes into a lane's share.
    #[inline]
    pub(super) fn slice(&self, lane: usize, done: usize) -> (usize, usize) {
        let offset = lane * self.share_bytes + done;
        (offset, self.slice_bytes.min(self.share_bytes - done).min(self.chunk_bytes.saturating_sub(offset)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithms::{self, Algorithm, LinkKind, Mapping};
    use crate::call::Collective;
    use crate::call::number::DataType;

    #[test]
    fn a_call_over_pcie_has_enough_slices_to_overlap_and_none_is_tiny() {
        let mesh = Mesh::uniform(LinkKind::HostMemory, LinkKind::HostMemory.nominal());
        let topology = Topology::new(vec![0; 4], Engine::Gpu, Mapping::None, false).with_mesh(mesh);
        let sizing = Sizing::new(&topology, (32, 32));
        let slices = |bytes: usize| {
            let call = Call::new(Collective::ReduceScatter, bytes / 4, DataType::U8);
            let cut = sizing.cut(&call, Layout { chunks: 4, width: 1, scratch: 0 }, Wire::Slots, None);
            assert!((SHORTEST_PIPELINED_SLICE..=sizing.geometry.slot_bytes).contains(&cut.slice_bytes));
            cut.share_bytes.div_ceil(cut.slice_bytes)
        };
        assert_eq!([0, 256 * KIB, 4 * MIB, 64 * MIB, 1024 * MIB].map(slices), [0, 1, 5, 64, 512]);
    }

    #[test]
    fn small_meshes_get_longer_slots_but_at_most_32_mib_with_a_peer() {
        let slot_kib = |(ranks, lanes)| {
            let topology = Topology::new(vec![0; ranks], Engine::Gpu, Mapping::None, false);
            let Geometry { depth, slot_bytes, .. } = Sizing::new(&topology, (lanes, lanes)).geometry;
            assert!(lanes * depth * slot_bytes <= 32 * MIB);
            slot_bytes / KIB
        };
        let meshes = [(2, 4), (2, 32), (2, 64), (4, 16), (4, 32), (8, 16), (8, 32)];
        assert_eq!(meshes.map(slot_kib), [1024, 512, 256, 128, 64, 32, 32]);
    }

    #[test]
    fn every_flagged_call_fits_the_lines_of_a_gpu_in_one_slice() {
        let mut checked = 0;
        for (ranks, lanes) in
            (2..=MAX_FLAGGED_GPUS).flat_map(|ranks| [1, 3, 16, 32, 64].map(|lanes| (ranks, lanes)))
        {
            let topology = Topology::new(vec![0; ranks], Engine::Gpu, Mapping::None, false);
            let sizing = Sizing::new(&topology, (lanes, lanes));
            let edge = GPU_FLAGGED_SENT / (ranks - 1);
            let counts = (0..GPU_FLAGGED_SENT).step_by(4093).chain([edge, edge / 2 * ranks]);
            for (count, collective) in
                counts.flat_map(|count| [Collective::AllReduce, Collective::AllGather].map(|c| (count, c)))
            {
                let call = Call::new(collective, count, DataType::U8);
                let choice = algorithms::choose(&topology, &call);
                if choice.wire == Wire::Flagged {
                    let layout = algorithms::schedule(&topology, choice, &call, 0).layout;
                    let messages = if choice.algorithm == Algorithm::TwoShot { 2 } else { 1 };
                    let share = sizing.cut(&call, layout, choice.wire, None).share_bytes;
                    assert!(
                        2 * messages * share <= sizing.geometry.line_bytes,
                        "{call}, {ranks} ranks, {lanes} lanes"
                    );
                    checked += 1;
                }
            }
        }
        assert!(checked > 1000);
    }
}
