//! Keeps track of whom a host rank waits for, and tells the service proxy when that has gone on for long.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::call::{Descriptor, IN_COLLECTIVE};
use crate::control::Health;
use crate::error::Result;
use crate::executor::reported::Reported;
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
    reported: Reported,
    next_beat: Option<Instant>,
    slices_since_abort: u32,
}

impl Watch {
    pub fn new(health: Arc<Health>, ranks: usize) -> Self {
        Self {
            health,
            blocked: Vec::with_capacity(2 * ranks),
            reported: Reported::new(ranks),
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

    pub fn blocked_so_far(&self) -> usize {
        self.blocked.len()
    }

    /// Marks the current turn's waits, from the `first` on, as those of a collective's own sends and receives.
    pub fn mark_in_collective(&mut self, first: usize) {
        self.blocked[first..].iter_mut().for_each(|(_, call)| call[1] |= IN_COLLECTIVE);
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
        // Lanes move before transfers, so a peer's record shows the collective if one waits for it.
        self.reported.beat(status, &self.blocked);
        !status.aborted()
    }

    #[inline]
    pub fn end_waits(&mut self) {
        if self.next_beat.take().is_some() {
            self.reported.beat(self.health.status(), &[]);
        }
    }
}
