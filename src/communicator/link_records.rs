//! What this process has found out about its GPUs' links. A later communicator over the same cards, such as a
//! split, neither waits for a peer's kernel nor times anything again.

use std::collections::{BTreeMap, HashMap};

use convoke_proxy::PerProcess;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::algorithms::{LinkKind, Speed};
use crate::device::gpu::{Gpu, Identity};

static RECORDS: PerProcess<Mutex<HashMap<Identity, Records>>> = PerProcess::new();

/// Of one GPU.
#[derive(Default)]
pub(crate) struct Records {
    /// Of its own memory and of host memory, which it times alone.
    pub memories: BTreeMap<LinkKind, Timing>,
    pub peers: HashMap<Identity, PeerRecord>,
}

/// Of the link to one other GPU.
#[derive(Clone, Copy, Default)]
pub(crate) struct PeerRecord {
    /// Whether a running kernel here sees what the peer writes, once that has been tested.
    pub is_coherent: Option<bool>,
    /// The bandwidth is that of writes to the peer.
    pub timing: Timing,
}

/// As much of a [`Speed`] as has been measured.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Timing {
    pub latency_ns: Option<u32>,
    pub megabytes_per_second: Option<u32>,
}

impl Records {
    /// Reads or changes the records of `gpu`, under a lock.
    pub fn of<T>(gpu: &Gpu, action: impl FnOnce(&mut Self) -> T) -> T {
        let Ok(records) = RECORDS.get_or_try_init(|| Ok::<_, std::convert::Infallible>(Mutex::default()));
        action(records.lock().entry(gpu.info().identity.clone()).or_default())
    }

    pub fn peer(&mut self, card: &Identity) -> &mut PeerRecord {
        self.peers.entry(card.clone()).or_default()
    }
}

impl Timing {
    /// With the nominal figures of `kind` for what has not been timed.
    pub fn speed(self, kind: LinkKind) -> Speed {
        Speed {
            latency_ns: self.latency_ns.unwrap_or(kind.nominal().latency_ns),
            megabytes_per_second: self.megabytes_per_second.unwrap_or(kind.nominal().megabytes_per_second),
        }
    }
}
