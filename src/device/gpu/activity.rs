//! Tells the driver proxy when a rank's kernels may be running, at no driver call per launch.
//!
//! The host counts the blocks that it launches, and each block counts itself in GPU memory as it ends.
//! A graph launches blocks behind our back, so a rank that was ever captured is busy until it retires.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use convoke_proxy::Epoch;
use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::Memory;
use super::driver_proxy::{self, Turn};
use super::table::{call, fetch};

// Offsets in a counter.
const FINISHED: usize = 0;
const RETIRED: usize = 8;

/// Shared by launches, and exclusive while the driver proxy frees. That one only ever tries the lock,
/// so a thread may hold it for several ranks at once.
static LAUNCHES: RwLock<()> = RwLock::new(());

/// One rank's kernels. Dropping it retires it.
pub(crate) struct Activity(Arc<Tally>);

/// What an [`Activity`] and the driver proxy share.
pub(super) struct Tally {
    counter: Arc<Memory>,
    epoch: Epoch,
    /// Relaxed, like `captured`: the driver proxy's last look at both is ordered by `LAUNCHES`.
    launched: AtomicU64,
    captured: AtomicBool,
    retiring: AtomicBool,
    /// The counter's latest reading. Relaxed: only the driver proxy uses it.
    finished: AtomicU64,
}

/// A launch in progress, which holds frees off.
#[must_use = "frees are held off only while this lives"]
pub(crate) struct Launching<'a> {
    tally: &'a Tally,
    blocks: u64,
    _hold: RwLockReadGuard<'static, ()>,
}

impl Activity {
    /// In the first `u64` of `counter`, kernels count the blocks that were announced by
    /// [`launching`](Self::launching) and have ended. Once the second is 1, they return at once.
    pub fn new(counter: Arc<Memory>) -> Arc<Self> {
        let tally = Arc::new(Tally {
            counter,
            epoch: Epoch::now(),
            launched: AtomicU64::new(0),
            captured: AtomicBool::new(false),
            retiring: AtomicBool::new(false),
            finished: AtomicU64::new(0),
        });
        driver_proxy::watch(tally.clone());
        Arc::new(Self(tally))
    }

    /// Announces `blocks` blocks, waiting first for any frees in progress.
    #[inline]
    pub fn launching(&self, blocks: u32) -> Launching<'_> {
        let _hold = LAUNCHES.read_recursive();
        self.0.launched.fetch_add(blocks.into(), Relaxed);
        Launching { tally: &self.0, blocks: blocks.into(), _hold }
    }

    /// The blocks announced so far.
    pub fn launched(&self) -> u64 {
        self.0.launched.load(Relaxed)
    }

    /// Says that a graph may launch this rank's kernels at any time from now on.
    pub fn mark_captured(&self) {
        let _hold = LAUNCHES.read_recursive();
        self.0.captured.store(true, Relaxed);
    }

    /// Says that no more launches will come. Never blocks.
    pub fn retire(&self) {
        // Release: pairs with `is_retiring`, so that the driver proxy sees the final count.
        if !self.0.epoch.is_inherited() && !self.0.retiring.swap(true, Release) {
            driver_proxy::wake();
        }
    }
}

impl Drop for Activity {
    fn drop(&mut self) {
        self.retire();
    }
}

impl Launching<'_> {
    /// Takes the announcement back, because the launch failed.
    pub fn cancel(self) {
        self.tally.launched.fetch_sub(self.blocks, Relaxed);
    }
}

impl Tally {
    /// Whether its rank is done with it. A shutdown ends every rank.
    pub fn is_retiring(&self) -> bool {
        // Acquire: pairs with `Activity::retire`.
        self.retiring.load(Acquire) || self.epoch.check().is_err()
    }

    pub fn is_captured(&self) -> bool {
        self.captured.load(Relaxed)
    }

    /// Whether every announced block has ended. Reads the counter only if the last reading leaves doubt.
    pub fn poll(&self) -> bool {
        if !self.was_idle() {
            let mut bytes = [0; 8];
            // A GPU that cannot be read has faulted, which ends all of its kernels.
            let finished =
                self.counter.read(FINISHED, &mut bytes).map_or(u64::MAX, |()| u64::from_ne_bytes(bytes));
            self.finished.store(finished, Relaxed);
        }
        self.was_idle()
    }

    /// Makes any later replay of the rank's kernels return at once.
    pub fn close(&self) {
        if !self.is_captured() {
            return;
        }
        let _ = self.counter.write(RETIRED, &1u64.to_ne_bytes());
        // A graph may read that word for as long as the process lives.
        self.counter.never_release();
        // A replay may be running still, on memory of other GPUs too. A free waits for it, and unlike a
        // synchronisation of the device it is allowed while some stream captures.
        // SAFETY: nothing else ever sees the allocation.
        driver_proxy::defer(&self.counter.gpu().context, Turn::Fence, |runtime| unsafe {
            let scratch = fetch(|address| call!(runtime, allocate(address, 1)))?;
            call!(runtime, free(scratch))
        });
    }

    fn was_idle(&self) -> bool {
        self.finished.load(Relaxed) >= self.launched.load(Relaxed)
    }
}

/// Holds launches off, if none is in progress and `tallies` are as idle as when they were last polled.
/// The list is taken under the hold, so that a rank made meanwhile is in it.
pub(super) fn hold_launches(
    tallies: impl FnOnce() -> Vec<Arc<Tally>>,
) -> Option<RwLockWriteGuard<'static, ()>> {
    let hold = LAUNCHES.try_write()?;
    tallies().iter().all(|tally| tally.was_idle() && !tally.is_captured()).then_some(hold)
}
