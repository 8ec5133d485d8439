//! The address ranges that a rank's latest launches use, in a fixed amount of room.

use std::ops::Range;

const ENTRIES: usize = 256;

/// A range, which is in use until the rank has finished `until` blocks.
#[derive(Clone, Default)]
struct Use {
    range: Range<u64>,
    until: u64,
}

pub(super) struct Uses {
    latest: [Use; ENTRIES],
    next: usize,
    /// One range around all the older ones.
    older: Use,
}

impl Uses {
    pub fn new() -> Self {
        Self { latest: std::array::from_fn(|_| Use::default()), next: 0, older: Use::default() }
    }

    /// `until` never falls from one call to the next.
    #[inline]
    pub fn add(&mut self, range: Range<u64>, until: u64) {
        let evicted = std::mem::replace(&mut self.latest[self.next], Use { range, until });
        self.next = (self.next + 1) % ENTRIES;
        let (Range { start, end }, older) = (evicted.range, &self.older.range);
        let range = if older.is_empty() { start..end } else { start.min(older.start)..end.max(older.end) };
        self.older = Use { range, until: evicted.until };
    }

    /// The count of blocks at which no launch uses any of `range`.
    pub fn until(&self, range: &Range<u64>) -> u64 {
        let overlapping = self.latest.iter().chain([&self.older]).filter(|used| overlap(&used.range, range));
        overlapping.map(|used| used.until).max().unwrap_or(0)
    }
}

pub(super) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn recent_ranges_are_known_exactly_and_no_older_one_is_forgotten() {
        let (mut uses, count) = (Uses::new(), 3 * ENTRIES as u64);
        (1..=count).for_each(|launch| uses.add(10 * launch..10 * launch + 5, launch));
        for launch in 1..=count {
            let expected = launch.max(count - ENTRIES as u64);
            assert_eq!(uses.until(&(10 * launch + 4..10 * launch + 6)), expected);
        }
        assert_eq!(uses.until(&(10 * count - 5..10 * count)), 0);
    }
}
