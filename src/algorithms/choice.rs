//! Picks an algorithm and a wire for a call: by a cost model, or for the host ranks of one host by size.

use super::cost::forecast;
use super::{Algorithm, Choice, Engine, Mapping, Mesh, Topology, compression, cost};
use crate::call::{Call, Collective};
use crate::device::host::in_default_float_mode;
use crate::schedule::Wire;

const KIB: usize = 1024;

/// Host ranks use the flagged wire while a message has at most this many bytes.
const HOST_FLAGGED_MESSAGE: usize = 48;
/// Host ranks use one shot while the buffer times the number of peers is at most this.
const HOST_ONE_SHOT_SENT: usize = 16 * KIB;
/// A pair sends as much in one shot as in two, but touches more of its own memory. It uses one up to this size.
const HOST_PAIR_ONE_SHOT: usize = 16 * KIB;
/// Host processes copy from each other's buffers from this count, in bytes.
const HOST_COPY_FROM: usize = 64 * KIB;
/// Host threads use each other's buffers from this count, in bytes.
const HOST_MAPPED_FROM: usize = 64 * KIB;

/// The most GPU ranks on the flagged wire. One warp minds all of a rank's links.
pub(crate) const MAX_FLAGGED_GPUS: usize = 32;
/// The most bytes that a GPU rank sends in a call on the flagged wire, which has room for no more.
pub(crate) const GPU_FLAGGED_SENT: usize = 512 * KIB;
/// GPU ranks use each other's buffers from this count, in bytes.
const GPU_MAPPED_FROM: usize = 512 * KIB;

/// Beyond this many hosts a ring's schedule is long, and its latency outweighs its larger messages.
const MAX_RING_HOSTS: usize = 32;

/// What any mesh can do with any call.
const PLAINEST: Choice = Choice { algorithm: Algorithm::OneShot, wire: Wire::Slots };

/// The same on every rank that makes the same call. Allocates nothing.
pub(crate) fn choose(topology: &Topology, call: &Call) -> Choice {
    if call.is_compressed {
        return on_slots(topology, call, 1);
    }
    if !topology.is_direct() {
        return Choice {
            algorithm: in_default_float_mode(|| across_hosts(topology, call)),
            wire: Wire::Slots,
        };
    }
    if let Some(algorithm) = mapped(topology, call) {
        return Choice { algorithm, wire: Wire::Mapped };
    }

    if let Some(mesh) = topology.mesh() {
        return cheapest(
            mesh,
            topology.ranks(),
            call,
            mesh.blocks,
            &[Wire::Flagged, Wire::Slots],
            usize::MAX,
        )
        .unwrap_or(PLAINEST);
    }
    let slots = on_slots(topology, call, 1);
    let ranks = topology.ranks();
    let message = match slots.algorithm {
        Algorithm::OneShot => call.bytes(),
        _ => call.count.div_ceil(ranks) * call.data_type.size(),
    };
    let is_flagged = topology.engine == Engine::Host
        && ranks > 1
        && topology.hosts() == 1
        && message <= HOST_FLAGGED_MESSAGE;
    Choice { wire: if is_flagged { Wire::Flagged } else { Wire::Slots }, ..slots }
}

/// The best that ranks of a direct topology can do on slots, with this many lanes.
pub(crate) fn on_slots(topology: &Topology, call: &Call, lanes: usize) -> Choice {
    if call.is_compressed {
        return Choice { algorithm: compression::algorithm(topology, call), wire: Wire::Slots };
    }
    if let Some(mesh) = topology.mesh() {
        return cheapest(mesh, topology.ranks(), call, lanes, &[Wire::Slots], 0).unwrap_or(PLAINEST);
    }
    let peers = topology.ranks() - 1;
    let one_shot_sent = match peers {
        0 => usize::MAX,
        1 if call.collective != Collective::AllReduce => usize::MAX,
        1 => HOST_PAIR_ONE_SHOT,
        _ => HOST_ONE_SHOT_SENT,
    };
    let one_shot = call.collective.counts_blocks() || call.bytes().saturating_mul(peers) <= one_shot_sent;
    Choice { algorithm: if one_shot { Algorithm::OneShot } else { Algorithm::TwoShot }, wire: Wire::Slots }
}

/// The best on the flagged wire, if the call fits in so many `lanes`, each with room for `lane_bytes` from a peer.
pub(super) fn on_lines(
    mesh: &Mesh,
    ranks: usize,
    call: &Call,
    lanes: usize,
    lane_bytes: usize,
) -> Option<Choice> {
    cheapest(mesh, ranks, call, lanes, &[Wire::Flagged], lanes * lane_bytes).filter(|_| lane_bytes > 0)
}

/// Of equally cheap choices, the first. On the flagged wire a rank sends a peer no more than `room`.
fn cheapest(
    mesh: &Mesh,
    ranks: usize,
    call: &Call,
    lanes: usize,
    wires: &[Wire],
    room: usize,
) -> Option<Choice> {
    use Algorithm::*;
    let has_islands = !mesh.islands().is_empty();
    let algorithms: &[Algorithm] = match call.collective {
        _ if ranks == 1 => &[OneShot],
        Collective::AllReduce if has_islands => &[OneShot, TwoShot, RelayedTwoShot],
        Collective::AllGather | Collective::Broadcast if has_islands => &[OneShot, RelayedOneShot],
        Collective::AllReduce | Collective::Broadcast | Collective::Reduce => &[OneShot, TwoShot],
        _ => &[OneShot],
    };
    let choices =
        wires.iter().flat_map(|&wire| algorithms.iter().map(move |&algorithm| Choice { algorithm, wire }));
    in_default_float_mode(|| {
        choices
            .filter(|choice| choice.wire != Wire::Flagged || fits_lines(ranks, choice.algorithm, call, room))
            .map(|choice| (cost(mesh, ranks, choice, call).on(lanes), choice))
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, choice)| choice)
    })
}

/// Whether a GPU's flagged wire can carry the call. It runs only schedules of a simple outline.
fn fits_lines(ranks: usize, algorithm: Algorithm, call: &Call, room: usize) -> bool {
    let per_peer = match (algorithm, call.collective) {
        (Algorithm::OneShot, _) => call.bytes(),
        (Algorithm::TwoShot, Collective::AllReduce) => 2 * call.count.div_ceil(ranks) * call.data_type.size(),
        _ => return false,
    };
    (2..=MAX_FLAGGED_GPUS).contains(&ranks)
        && !call.premultiplied
        && !call.biased
        && per_peer <= room
        && per_peer.saturating_mul(ranks - 1) <= GPU_FLAGGED_SENT
}

/// The algorithm for the mapped wire, if the ranks can use it and the call is large enough.
fn mapped(topology: &Topology, call: &Call) -> Option<Algorithm> {
    let from = match (topology.engine, topology.mapping) {
        (Engine::Host, Mapping::Copy) => HOST_COPY_FROM,
        (Engine::Host, _) => HOST_MAPPED_FROM,
        (Engine::Gpu, _) => GPU_MAPPED_FROM,
        (Engine::Mixed, _) => return None,
    };
    if call.bytes() < from
        || call.premultiplied
        || call.biased
        || topology.hosts() > 1
        || topology.ranks() == 1
    {
        return None;
    }
    let on_gpu = topology.engine == Engine::Gpu;
    match (topology.mapping, call.collective) {
        (Mapping::None, _) => None,
        (mapping, collective) if collective.reduces() => {
            (mapping == Mapping::Full).then_some(Algorithm::Share)
        }
        (Mapping::Copy, _) => Some(Algorithm::Pull),
        (Mapping::Write, _) => Some(Algorithm::Push),
        // Given the choice, spare the root from doing all the work.
        (Mapping::Full, Collective::Gather) => Some(Algorithm::Push),
        (Mapping::Full, Collective::Scatter) => Some(Algorithm::Pull),
        (Mapping::Full, Collective::Broadcast) if on_gpu => Some(Algorithm::Share),
        // A GPU need not wait for its writes; a CPU does best to write where it will read next.
        (Mapping::Full, _) => Some(if on_gpu { Algorithm::Push } else { Algorithm::Pull }),
    }
}

fn across_hosts(topology: &Topology, call: &Call) -> Algorithm {
    use Algorithm::*;
    let candidates: &[Algorithm] = match call.collective {
        Collective::AllReduce => &[Doubling, Circulant, Ring],
        Collective::AllGather | Collective::ReduceScatter => &[Circulant, Ring],
        Collective::Broadcast | Collective::Reduce => &[Tree, Circulant, Ring],
        Collective::Barrier | Collective::AllToAllUneven => return Doubling,
        Collective::AllToAll | Collective::Gather | Collective::Scatter | Collective::Transfer => {
            return Transfers;
        }
    };
    candidates
        .iter()
        .filter(|&&algorithm| algorithm != Ring || topology.hosts() <= MAX_RING_HOSTS)
        .map(|&algorithm| (forecast(topology, algorithm, call), algorithm))
        .min_by(|a, b| a.0.total_cmp(&b.0))
        .map_or(Circulant, |(_, algorithm)| algorithm)
}
