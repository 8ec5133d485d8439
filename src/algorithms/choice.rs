//! Picks an algorithm and a wire for a call: by size on one host, by the cost model on several.

use std::fmt;

use super::cost::forecast;
use super::{Engine, Mapping, Topology};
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

/// The most GPU ranks on the flagged wire. A thread holds a line from each in its registers.
pub(crate) const MAX_FLAGGED_GPUS: usize = 8;
/// GPU ranks use the flagged wire while none sends more than this many bytes in all.
pub(crate) const GPU_FLAGGED_SENT: usize = 512 * KIB;
/// GPU ranks use one shot while the buffer times the number of peers is at most this.
const GPU_ONE_SHOT_SENT: usize = 256 * KIB;
/// As [`HOST_PAIR_ONE_SHOT`].
const GPU_PAIR_ONE_SHOT: usize = 8 * KIB * KIB;
/// GPU ranks use each other's buffers from this count, in bytes.
const GPU_MAPPED_FROM: usize = 512 * KIB;

/// Beyond this many hosts a ring's schedule is long, and its latency outweighs its larger messages.
const MAX_RING_HOSTS: usize = 32;

/// How a call is carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Choice {
    pub algorithm: Algorithm,
    pub wire: Wire,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Algorithm {
    OneShot,
    TwoShot,
    Push,
    Pull,
    Share,
    Doubling,
    Tree,
    Circulant,
    Ring,
    /// A barrier, after which the communicator moves the data with sends and receives.
    Transfers,
}

/// The same on every rank that makes the same call. Allocates nothing.
pub(crate) fn choose(topology: &Topology, call: &Call) -> Choice {
    if !topology.is_direct() {
        return Choice {
            algorithm: in_default_float_mode(|| across_hosts(topology, call)),
            wire: Wire::Slots,
        };
    }
    if let Some(algorithm) = mapped(topology, call) {
        return Choice { algorithm, wire: Wire::Mapped };
    }

    let slots = on_slots(topology, call);
    Choice {
        wire: if is_flagged(topology, slots.algorithm, call) { Wire::Flagged } else { Wire::Slots },
        ..slots
    }
}

/// The best that ranks of a direct topology can do on slots.
pub(crate) fn on_slots(topology: &Topology, call: &Call) -> Choice {
    let peers = topology.ranks() - 1;
    let one_shot_sent = match (topology.engine, peers) {
        (_, 0) => usize::MAX,
        (_, 1) if call.collective != Collective::AllReduce => usize::MAX,
        (Engine::Gpu, 1) => GPU_PAIR_ONE_SHOT,
        (Engine::Gpu, _) => GPU_ONE_SHOT_SENT,
        (_, 1) => HOST_PAIR_ONE_SHOT,
        _ => HOST_ONE_SHOT_SENT,
    };
    let one_shot = call.collective.counts_blocks() || call.bytes().saturating_mul(peers) <= one_shot_sent;
    Choice { algorithm: if one_shot { Algorithm::OneShot } else { Algorithm::TwoShot }, wire: Wire::Slots }
}

fn is_flagged(topology: &Topology, algorithm: Algorithm, call: &Call) -> bool {
    let (ranks, one_shot) = (topology.ranks(), algorithm == Algorithm::OneShot);
    let (message, per_peer) =
        if one_shot { (call.bytes(), 1) } else { (call.count.div_ceil(ranks) * call.data_type.size(), 2) };
    match topology.engine {
        _ if ranks == 1 || topology.hosts() > 1 => false,
        Engine::Host => message <= HOST_FLAGGED_MESSAGE,
        // That kernel runs only schedules of a simple outline.
        Engine::Gpu => {
            let is_simple =
                (one_shot || call.collective == Collective::AllReduce) && !call.premultiplied && !call.biased;
            is_simple
                && ranks <= MAX_FLAGGED_GPUS
                && message.saturating_mul(per_peer * (ranks - 1)) <= GPU_FLAGGED_SENT
        }
        Engine::Mixed => false,
    }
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

impl Choice {
    /// Whether the schedule is only a barrier, to be followed by sends and receives.
    pub fn needs_transfers(self) -> bool {
        self.algorithm == Algorithm::Transfers
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let algorithm = match self.algorithm {
            Algorithm::OneShot => "one-shot",
            Algorithm::TwoShot => "two-shot",
            Algorithm::Push => "push",
            Algorithm::Pull => "pull",
            Algorithm::Share => "share",
            Algorithm::Doubling => "doubling",
            Algorithm::Tree => "tree",
            Algorithm::Circulant => "circulant",
            Algorithm::Ring => "ring",
            Algorithm::Transfers => "transfers",
        };
        let wire = match self.wire {
            Wire::Flagged => "flagged",
            Wire::Slots => "slots",
            Wire::Mapped => "mapped",
        };
        write!(f, "{algorithm}/{wire}")
    }
}
