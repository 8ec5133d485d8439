//! The kinds of link between the GPUs of one host, and how fast a link is.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What lies between two GPU ranks of a host, in the order in which links usually get slower.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum LinkKind {
    /// The ranks share a GPU, and meet in its memory.
    OwnMemory,
    /// NVLink or xGMI.
    Fast,
    /// Each writes the other's memory over PCIe.
    PciePeer,
    /// One writes pinned host memory, and the other reads it.
    HostMemory,
}

/// How fast a link is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Speed {
    /// A flag's trip from one kernel's store to another kernel's load.
    pub latency_ns: u32,
    /// What one rank's kernels move over the link in one direction.
    pub megabytes_per_second: u32,
}

impl LinkKind {
    /// The speed that is assumed of a link that cannot be timed.
    pub fn nominal(self) -> Speed {
        let (latency_ns, megabytes_per_second) = match self {
            Self::OwnMemory => (700, 400_000),
            Self::Fast => (1_500, 100_000),
            Self::PciePeer => (1_500, 20_000),
            Self::HostMemory => (2_500, 20_000),
        };
        Speed { latency_ns, megabytes_per_second }
    }
}

impl Speed {
    /// The higher latency and the lower bandwidth.
    pub fn worst(self, other: Self) -> Self {
        Self {
            latency_ns: self.latency_ns.max(other.latency_ns),
            megabytes_per_second: self.megabytes_per_second.min(other.megabytes_per_second),
        }
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::OwnMemory => "the GPU's own memory",
            Self::Fast => "NVLink or xGMI",
            Self::PciePeer => "PCIe peer access",
            Self::HostMemory => "host memory",
        })
    }
}

impl fmt::Display for Speed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (latency, bandwidth) = (f64::from(self.latency_ns), f64::from(self.megabytes_per_second));
        write!(f, "{:.1} µs, {:.1} GB/s", latency / 1e3, bandwidth / 1e3)
    }
}
