//! Suspension: a rank gives up the GPU memory that it can do without, and takes no calls until it resumes.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::{Executor, Rank};
use crate::error::{Error, Result, error};

/// Whether a rank is suspended. Relaxed: the program orders a suspend and a resume with the rank's calls.
#[derive(Default)]
pub(super) struct Suspension(AtomicBool);

/// The GPU memory that a rank has allocated, in bytes. A host rank has none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MemoryUse {
    /// What a suspend gives up. It counts while the rank is suspended too.
    pub suspendable: u64,
    pub persistent: u64,
    pub is_suspended: bool,
}

impl Rank {
    /// Waits for this rank's calls, and refuses more until it resumes. All ranks call it.
    pub fn suspend(&self) -> Result<()> {
        self.drain()?;
        if self.suspension.0.swap(true, Relaxed) {
            return Err(error!(InvalidUsage, "rank {} is already suspended", self.setting.rank));
        }
        Ok(())
    }

    /// Undoes [`suspend`](Self::suspend). Graphs that were captured before it can be replayed again.
    pub fn resume(&self) -> Result<()> {
        self.status()?;
        if !self.suspension.0.swap(false, Relaxed) {
            return Err(error!(InvalidUsage, "rank {} is not suspended", self.setting.rank));
        }
        Ok(())
    }

    /// Works in any state.
    pub fn memory(&self) -> MemoryUse {
        let persistent = match &self.executor {
            Executor::Host(_) => 0,
            Executor::Gpu(launcher) => launcher.lock().allocated_bytes() as u64,
        };
        MemoryUse { suspendable: 0, persistent, is_suspended: self.suspension.0.load(Relaxed) }
    }

    /// As [`status`](Self::status), and an error too while the rank is suspended.
    #[inline]
    pub fn check_active(&self) -> Result<()> {
        self.status()?;
        if self.suspension.0.load(Relaxed) { Err(self.suspended()) } else { Ok(()) }
    }

    #[cold]
    fn suspended(&self) -> Error {
        error!(InvalidUsage, "rank {} is suspended, and takes no calls until it resumes", self.setting.rank)
    }
}
