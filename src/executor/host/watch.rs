//! Keeps track of whom a host rank waits for, and tells the service proxy when that has gone on for long.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::bootstrap::Health;
use crate::call::Descriptor;
use crate::error::Result;
use crate::status::Fault;

/// The time before the first report of a wait, and between reports.
const BEAT: Duration = Duration::from_millis(1);

/// The slices that a failed rank still moves: enough to empty its FIFOs, so that calls whose peers have done
/// their part succeed, and few enough that an abort does not sit out a long call that never has to wait.
const LAST_SLICES: u32 = 64;

pub(super) struct Watch {
    pub health: Arc<Health>,
    /// What the current turn could not get on without.
    blocked: Vec<(usize, Descriptor)>,
    /// The call that the last beat showed for each peer.
    reported: Vec<(usize, Descriptor)>,
    next_beat: Option<Instant>,
    slices_since_abort: u32,
}

impl Watch {
    pub fn new(health: Arc<Health>, ranks: usize) -> Self {
        Self {
            health,
            blocked: Vec::with_capacity(2 * ranks),
            reported: Vec::with_capacity(ranks),
            next_beat: None,
            slices_since_abort: 0,
        }
    }

    #[inline]
    pub fn start_turn(&mut self) {
        self.blocked.clear();
    }

    /// Passes `ready` through, noting that `call` waits for `peer` if it is false.
    #[inline]
    pub fn needs(&mut self, peer: usize, call: Descriptor, ready: bool) -> bool {
        if !ready {
            self.blocked.push((peer, call));
        }
        ready
    }

    /// Fails unless the descriptor that `peer` sent is ours.
    #[inline]
    pub fn agree(&self, peer: usize, mine: Descriptor, theirs: Descriptor) -> Result<()> {
        if mine == theirs { Ok(()) } else { Err(self.health.mismatch(Fault { peer, mine, theirs })) }
    }

    /// Counts a slice that has moved. Fails if it is time for a failed rank to stop.
    #[inline]
    pub fn count_slice(&mut self) -> Result<()> {
        self.slices_since_abort += u32::from(self.health.status().aborted());
        if self.slices_since_abort > LAST_SLICES { self.health.check() } else { Ok(()) }
    }

    /// Whether to go on waiting. An abort ends only waits that have lasted a beat, so a call whose peers
    /// have all done their part still succeeds.
    pub fn lasts(&mut self) -> bool {
        let now = Instant::now();
        if now < *self.next_beat.get_or_insert(now + BEAT) {
            return true;
        }
        self.next_beat = Some(now + BEAT);
        let status = self.health.status();
        // A record is read while it is written, so it keeps one call for the whole of a wait. That is the first to
        // have blocked on the peer: a collective if there is one, since lanes move before transfers.
        let call_for =
            |peer| self.blocked.iter().find(|(blocker, _)| *blocker == peer).map(|&(_, call)| call);
        for (peer, _) in self.reported.extract_if(.., |&mut (peer, call)| call_for(peer) != Some(call)) {
            status.end_wait(peer);
        }
        for &(peer, call) in &self.blocked {
            if self.reported.iter().all(|&(other, _)| other != peer) {
                self.reported.push((peer, call));
            }
        }
        self.reported.iter().for_each(|&(peer, call)| status.beat(peer, call));
        !status.aborted()
    }

    #[inline]
    pub fn end_waits(&mut self) {
        if self.next_beat.take().is_some() {
            self.reported.drain(..).for_each(|(peer, _)| self.health.status().end_wait(peer));
        }
    }
}
