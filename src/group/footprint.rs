//! The memory that calls touch. Calls whose footprints conflict must not share a launch.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::request::Request;

/// What a set of calls reads, and what it writes.
#[derive(Default)]
pub(super) struct Footprint {
    reads: Addresses,
    writes: Addresses,
}

impl Footprint {
    /// Adds the call of `rank`, one of `ranks`.
    pub fn add(&mut self, request: &Request, rank: usize, ranks: usize) {
        let [output, reads @ ..] = request.ranges(rank, ranks);
        self.writes.insert(output);
        reads.into_iter().for_each(|range| self.reads.insert(range));
    }

    /// Whether that call writes what these touch, or reads what these write.
    pub fn conflicts(&self, request: &Request, rank: usize, ranks: usize) -> bool {
        let ranges = request.ranges(rank, ranks);
        self.reads.overlaps(&ranges[0]) || ranges.iter().any(|range| self.writes.overlaps(range))
    }
}

/// The ends of disjoint ranges, by their starts.
#[derive(Default)]
struct Addresses(BTreeMap<usize, usize>);

impl Addresses {
    fn overlaps(&self, range: &Range<usize>) -> bool {
        self.last_overlap(range).is_some()
    }

    fn insert(&mut self, mut range: Range<usize>) {
        while let Some(other) = self.last_overlap(&range) {
            self.0.remove(&other.start);
            range = range.start.min(other.start)..range.end.max(other.end);
        }
        if !range.is_empty() {
            self.0.insert(range.start, range.end);
        }
    }

    fn last_overlap(&self, range: &Range<usize>) -> Option<Range<usize>> {
        let (&start, &end) = self.0.range(..range.end).next_back()?;
        (range.start < end && !range.is_empty()).then_some(start..end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_that_only_touch_do_not_overlap() {
        let mut addresses = Addresses::default();
        [10..20, 40..50, 0..0, 12..14, 30..45].into_iter().for_each(|range| addresses.insert(range));
        let overlapping =
            [0..10, 9..11, 14..15, 15..15, 20..30, 49..60, 50..60].map(|range| addresses.overlaps(&range));
        assert_eq!(overlapping, [false, true, true, false, false, true, false]);
    }
}
