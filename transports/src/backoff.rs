//! How a thread waits for memory that nobody will wake it for: it spins, then yields, then sleeps.

use std::cell::Cell;
use std::time::{Duration, Instant};
use std::{hint, thread};

/// Turns of spinning before the first yield.
const SPINS: u32 = 256;
/// A yield that takes longer than this has let another thread run.
const LONE_YIELD: Duration = Duration::from_micros(2);
/// How long a thread yields before it sleeps.
const YIELDING: Duration = Duration::from_millis(2);
/// A sleep is this fraction of the wait so far, which bounds the delay that sleeping adds.
const SLEEP_FRACTION: u32 = 128;

thread_local! {
    /// Whether this thread's last yield found its core shared. Spinning then only delays the peer.
    static CROWDED: Cell<bool> = const { Cell::new(false) };
}

/// One wait.
#[derive(Debug, Default)]
pub struct Backoff {
    spins: u32,
    since: Option<Instant>,
}

impl Backoff {
    /// Spins once, unless the time for spinning is over.
    #[inline]
    pub fn spin(&mut self) -> bool {
        let spins = self.spins < SPINS && !CROWDED.get();
        if spins {
            self.spins += 1;
            hint::spin_loop();
        }
        spins
    }

    /// Yields, or sleeps for at most `longest`; an unpark cuts the sleep short. Returns the wait so far.
    pub fn rest(&mut self, longest: Duration) -> Duration {
        let now = Instant::now();
        let waited = now - *self.since.get_or_insert(now);
        if waited < YIELDING {
            thread::yield_now();
            CROWDED.set(now.elapsed() > LONE_YIELD);
        } else {
            thread::park_timeout(longest.min(waited / SLEEP_FRACTION));
        }
        waited
    }
}
