//! The status pages, as `kernels/layout.h` has them.

use std::sync::atomic::AtomicU64;

/// The bits of [`Head::awaited`] that name a peer.
pub(super) const PEER_BITS: u64 = 0xffff;

#[repr(C)]
pub(super) struct Head {
    pub abort: AtomicU64,
    /// The peer of the fault, plus one; written after the two descriptors.
    pub faulted: AtomicU64,
    pub mine: [AtomicU64; 2],
    pub theirs: [AtomicU64; 2],
    /// Nonzero once any wait has grown long, so that an idle rank's records need no scan.
    pub waited: AtomicU64,
    /// Where a kernel puts a word of device memory that the host has asked for.
    pub reading: AtomicU64,
    /// The time that collectives have waited, and the longest wait since the last look, with its peer.
    pub waited_ns: AtomicU64,
    pub awaited: AtomicU64,
    /// Every block of a replay reads the abort word, and reads of one line of host memory wait for each other.
    pub abort_copies: [Line; 32],
}

#[repr(C, align(128))]
pub(super) struct Line(pub AtomicU64);

#[repr(C)]
pub(super) struct Record {
    pub beat: AtomicU64,
    pub ended: AtomicU64,
    pub call: [AtomicU64; 2],
    /// The time of the collectives' waits that this peer has ended, and the calls in which it came last.
    pub delay_ns: AtomicU64,
    pub came_last: AtomicU64,
}
