//! Tells an object whether the process that made it has since forked, shut down or begun to exit.
//!
//! One counter, which publishes no other data: every access to it is relaxed.

use std::fmt;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// From the top: the number of forks that led to this process, of shutdowns, and the exit bit.
static NOW: AtomicU64 = AtomicU64::new(0);

const FORK: u64 = 1 << 40;
const SHUTDOWN: u64 = 1 << 1;
const EXITING: u64 = 1;

/// A stretch of one process's life, which ends at exit and at [`shutdown`](crate::shutdown).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Epoch(u64);

impl Epoch {
    /// The current epoch. During exit it is already over.
    pub fn now() -> Self {
        Self(NOW.load(Relaxed) & !EXITING)
    }

    /// Fails in a forked child, at exit and after a shutdown. One atomic load.
    #[inline]
    pub fn check(self) -> Result<(), Refused> {
        match NOW.load(Relaxed) {
            now if now == self.0 => Ok(()),
            now if now / FORK != self.0 / FORK => Err(Refused::Forked),
            now if now & EXITING != 0 => Err(Refused::Exiting),
            _ => Err(Refused::ShutDown),
        }
    }

    /// Whether this epoch belongs to an ancestor, whose threads and locks must be left alone.
    #[inline]
    pub fn is_inherited(self) -> bool {
        NOW.load(Relaxed) / FORK != self.0 / FORK
    }
}

pub(crate) fn note_fork() {
    NOW.fetch_add(FORK, Relaxed);
}

pub(crate) fn note_shutdown() {
    NOW.fetch_add(SHUTDOWN, Relaxed);
}

pub(crate) fn note_exit() {
    NOW.fetch_or(EXITING, Relaxed);
}

pub(crate) fn is_exiting() -> bool {
    NOW.load(Relaxed) & EXITING != 0
}

/// Why the lifecycle did not allow an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refused {
    /// The process is exiting.
    Exiting,
    /// The object was made before a [`shutdown`](crate::shutdown).
    ShutDown,
    /// The object or the driver belongs to the process that forked this one.
    Forked,
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Exiting => "the process is exiting",
            Self::ShutDown => "the library was shut down",
            Self::Forked => "this is a forked child, which cannot use its parent's communicators or drivers",
        })
    }
}

impl std::error::Error for Refused {}

impl From<Refused> for io::Error {
    fn from(refused: Refused) -> Self {
        Self::other(refused)
    }
}
