//! Whether the two ends of a FIFO run on cores that share a cache.
//!
//! If they do, a message is best left in that cache. If not, every line of a slot has to be taken from the reader
//! before it is written, and fetched from the writer afterwards. Between the dies of an AMD CPU, going through
//! memory is then twice as fast; on Intel's mesh it never is. The system cannot be asked where the ends run:
//! threads move, and a virtual machine's cores move too.

use std::sync::LazyLock;
use std::time::Duration;

/// A line from a core with the same last-level cache takes less than this, the clock's own time included.
const NEAR: Duration = Duration::from_nanos(110);
const SURE: i8 = 3;

/// Whether this CPU has cores that are far apart in that sense.
pub(crate) static MATTERS: LazyLock<bool> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    #[allow(unused_unsafe, reason = "newer compilers know that it is safe")]
    // SAFETY: every x86-64 CPU has the instruction. Its first leaf names the maker: "AuthenticAMD".
    let is_amd = unsafe { std::arch::x86_64::__cpuid(0) }.ebx == u32::from_le_bytes(*b"Auth");
    #[cfg(not(target_arch = "x86_64"))]
    let is_amd = false;
    is_amd
});

/// A running vote among the times that it took to fetch a line which the peer had written.
#[derive(Debug, Default)]
pub(crate) struct Distance(i8);

impl Distance {
    pub fn record(&mut self, fetch: Duration) {
        self.0 = (self.0 + if fetch < NEAR { -1 } else { 1 }).clamp(-SURE, SURE);
    }

    #[inline]
    pub fn is_far(&self) -> bool {
        self.0 > 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_slow_fetch_changes_nothing_and_a_run_of_them_does() {
        let mut distance = Distance::default();
        (0..100).for_each(|_| distance.record(NEAR / 2));
        distance.record(Duration::from_millis(5));
        assert!(!distance.is_far());
        (0..SURE).for_each(|_| distance.record(NEAR * 2));
        assert!(distance.is_far());
    }
}
