//! The end of an endpoint. What cannot be closed safely is leaked.

use std::mem;
use std::time::{Duration, Instant};

use super::Endpoint;
use crate::Backoff;
use crate::fabric::sys::{FI_MR_ENDPOINT, fid};

/// How long operations get to end. An abort may wait for this.
const SETTLING: Duration = Duration::from_millis(30);

impl Endpoint {
    /// Cancels the operations that have not begun, and waits for the others. Returns whether all have ended.
    fn settle(&mut self) -> bool {
        let endpoint = self.endpoint;
        for context in self.contexts.lent() {
            // SAFETY: a context is lent only to an open endpoint. One that cannot be cancelled is left alone.
            let _ = self
                .library
                .enter("fi_cancel", |_| unsafe { ((*(*endpoint).ops).cancel)(endpoint.cast(), context) });
        }
        let (since, mut backoff, mut ended) = (Instant::now(), Backoff::default(), Vec::new());
        while self.contexts.lent().next().is_some() {
            if self.poll(&mut ended).is_err() || ended.is_empty() && since.elapsed() > SETTLING {
                return false;
            }
            if ended.drain(..).count() == 0 {
                backoff.rest(SETTLING / 30);
            }
        }
        true
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let is_settled = !self.must_settle || self.settle();
        let close = |object: *mut fid| {
            // SAFETY: each object is null or open, and is not used once this has succeeded.
            object.is_null()
                || self.library.call("fi_close", |_| unsafe { ((*(*object).ops).close)(object) }).is_ok()
        };
        // Closing the endpoint discards its operations, and frees the regions to be closed. But some providers
        // hold an endpoint busy while regions are bound to it.
        let closed = is_settled && close(self.endpoint.cast());
        let may_go_on = closed || is_settled && self.memory_mode & FI_MR_ENDPOINT != 0;
        let all_closed = may_go_on
            && self.regions.iter().all(|(region, _)| close(region.cast()))
            && (closed || close(self.endpoint.cast()))
            && [self.table.cast(), self.queue.cast(), self.domain.cast(), self.fabric.cast()]
                .into_iter()
                .all(close);
        if !all_closed {
            // As at exit, when the gate is closed. The provider may still write to both.
            mem::forget((mem::take(&mut self.regions), mem::take(&mut self.contexts)));
        }
    }
}
