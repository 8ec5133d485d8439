//! The cost model for the GPUs of one host, from the measured latency and bandwidth of their slowest link.
//!
//! All its choices reduce in rank order, so a timing changes no bit of any result. All ranks have the same figures,
//! and run the model in the default rounding mode, so they choose alike.

use super::{Algorithm, Choice, LinkKind, Mesh};
use crate::call::{Call, Collective};
use crate::schedule::Wire;

/// Bytes per nanosecond that one block loads and stores, however fast the link.
const BLOCK_BANDWIDTH: f64 = 55.0;
/// The most bytes that one block has in flight.
const BLOCK_WINDOW: f64 = 64.0 * 1024.0;
/// What a kernel adds to the link's latency each time that it waits: a barrier, and the step's bookkeeping.
const WAIT_NS: f64 = 400.0;

/// What a call costs, in nanoseconds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cost {
    /// Of its hops, whatever its size.
    pub latency: f64,
    /// Of its bytes, on a link that has nothing else to do.
    pub link: f64,
    /// Of its bytes, on one block.
    pub block: f64,
}

impl Cost {
    pub fn on(self, lanes: usize) -> f64 {
        self.latency + self.link.max(self.block / lanes as f64)
    }
}

/// The nanoseconds from one kernel's store until another kernel acts on it.
pub(crate) fn trip(mesh: &Mesh) -> f64 {
    f64::from(mesh.speed.latency_ns) + WAIT_NS
}

pub(crate) fn cost(mesh: &Mesh, ranks: usize, choice: Choice, call: &Call) -> Cost {
    let (hops, crossings) = traffic(mesh, ranks, choice, call.collective);
    // A flagged line carries its own flag, which doubles its size, and a line in host memory is often read too early
    // and then again. On slots each hop waits for a fence and then for the flag, and a call also reads its credits
    // and fetches the data.
    let (trips, inflation) = match (choice.wire, mesh.slowest) {
        (Wire::Flagged, LinkKind::HostMemory) => (hops, 2.5),
        (Wire::Flagged, _) => (hops, 2.0),
        _ => (2.0 * hops + 2.0, 1.0),
    };
    let on_link = call.bytes() as f64 * crossings * inflation;
    let in_buffers = call.bytes() as f64
        * match (choice.algorithm, call.collective) {
            (_, collective) if collective.counts_blocks() => ranks as f64 + 1.0,
            // The input is read once for the peers, and again for the sum.
            (Algorithm::OneShot, Collective::AllReduce) => 3.0,
            _ => 2.0,
        };
    Cost {
        latency: trips * trip(mesh),
        link: match mesh.slowest {
            // A GPU's memory is faster than the blocks that a rank may use.
            LinkKind::OwnMemory => 0.0,
            _ => on_link * 1e3 / f64::from(mesh.speed.megabytes_per_second),
        },
        block: in_buffers / BLOCK_BANDWIDTH + 2.0 * on_link / BLOCK_BANDWIDTH.min(BLOCK_WINDOW / trip(mesh)),
    }
}

/// The hops, and how many times the call's bytes cross the busiest rank's link in its busier direction.
fn traffic(mesh: &Mesh, ranks: usize, choice: Choice, collective: Collective) -> (f64, f64) {
    let (peers, share) = ((ranks - 1) as f64, (ranks - 1) as f64 / ranks as f64);
    let has_one_copy =
        mesh.slowest == LinkKind::HostMemory && mesh.islands().is_empty() && choice.wire == Wire::Slots;
    // What is relayed crosses the slowest link once for each island, where it would once for each rank.
    let relayed = || {
        let smallest = mesh.islands().iter().map(Vec::len).min().unwrap_or(1);
        (ranks - smallest) as f64 / smallest as f64
    };
    match (choice.algorithm, collective) {
        (Algorithm::RelayedOneShot, Collective::Broadcast) => (2.0, 1.0),
        (Algorithm::RelayedOneShot, _) => (2.0, relayed().min(peers * 0.75)),
        (Algorithm::RelayedTwoShot, _) => (3.0, share + relayed().min(peers * 0.75) / ranks as f64),
        (Algorithm::TwoShot, Collective::AllReduce) => (2.0, 2.0 * share),
        (Algorithm::TwoShot, _) => (2.0, 1.0),
        (_, Collective::Broadcast) if has_one_copy => (1.0, 1.0),
        _ => (1.0, peers),
    }
}
