//! The memory that calls touch. Calls whose footprints conflict must not share a launch.

use std::ops::Range;

/// A call's output, then what it reads.
pub(super) type Buffers = [Range<usize>; 4];

/// What a set of calls reads, and what it writes.
#[derive(Default)]
pub(super) struct Footprint {
    reads: Addresses,
    writes: Addresses,
}

impl Footprint {
    pub fn add(&mut self, [output, reads @ ..]: Buffers) {
        self.writes.insert(output);
        reads.into_iter().for_each(|range| self.reads.insert(range));
    }

    /// Whether a call with these buffers writes what the set touches, or reads what it writes.
    pub fn conflicts(&self, buffers: &Buffers) -> bool {
        self.reads.overlaps(&buffers[0]) || buffers.iter().any(|range| self.writes.overlaps(range))
    }
}

/// Disjoint ranges, in order.
#[derive(Default)]
struct Addresses(Vec<Range<usize>>);

impl Addresses {
    #[inline]
    fn overlaps(&self, range: &Range<usize>) -> bool {
        !range.is_empty() && self.0.get(self.before(range)).is_some_and(|next| next.start < range.end)
    }

    #[inline]
    fn insert(&mut self, range: Range<usize>) {
        if range.is_empty() {
            return;
        }
        let first = self.before(&range);
        let end = first + self.0[first..].partition_point(|other| other.start < range.end);
        let joined = self.0.drain(first..end).fold(range, |a, b| a.start.min(b.start)..a.end.max(b.end));
        self.0.insert(first, joined);
    }

    /// How many lie wholly before `range`.
    fn before(&self, range: &Range<usize>) -> usize {
        self.0.partition_point(|other| other.end <= range.start)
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
