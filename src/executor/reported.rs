//! Keeps a rank's wait records up to date from the host. Kernels write theirs themselves.

use crate::call::Descriptor;
use crate::status::Status;

/// The waits that are on, each with its peer and the call that its record shows.
pub(super) struct Reported(Vec<(usize, Descriptor)>);

impl Reported {
    pub fn new(ranks: usize) -> Self {
        Self(Vec::with_capacity(ranks))
    }

    /// Beats once for each peer that a call is `blocked` on, and ends the other waits.
    ///
    /// A record is read while it is written, so it keeps one call for the whole of a wait: the peer's first.
    pub fn beat(&mut self, status: &Status, blocked: &[(usize, Descriptor)]) {
        let call_for = |peer| blocked.iter().find(|(blocker, _)| *blocker == peer).map(|&(_, call)| call);
        for (peer, _) in self.0.extract_if(.., |&mut (peer, call)| call_for(peer) != Some(call)) {
            status.end_wait(peer);
        }
        for &(peer, call) in blocked {
            if self.0.iter().all(|&(other, _)| other != peer) {
                self.0.push((peer, call));
            }
        }
        self.0.iter().for_each(|&(peer, call)| status.beat(peer, call));
    }
}
