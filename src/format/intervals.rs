//! Sets of byte ranges within one stream.

use std::ops::Range;

/// Sorted ranges that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Intervals(Vec<Range<u32>>);

impl FromIterator<Range<u32>> for Intervals {
    fn from_iter<I: IntoIterator<Item = Range<u32>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let joins = next.start <= kept.end;
            if joins {
                kept.end = kept.end.max(next.end);
            }
            joins
        });
        ranges.shrink_to_fit();
        Self(ranges)
    }
}

impl Intervals {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = Range<u32>> {
        self.0.iter().cloned()
    }

    /// The parts of the set that lie inside `window`.
    pub fn within(&self, window: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let first = self.0.partition_point(|range| range.end <= window.start);
        self.0[first..]
            .iter()
            .take_while(move |range| range.start < window.end)
            .map(move |range| range.start.max(window.start)..range.end.min(window.end))
    }

    pub fn touches(&self, window: Range<u32>) -> bool {
        self.within(window).next().is_some()
    }

    #[must_use]
    pub fn without(&self, other: &Self) -> Self {
        let mut left = Vec::new();
        for range in self.iter() {
            let mut from = range.start;
            for hole in other.within(range.clone()) {
                left.push(from..hole.start);
                from = hole.end;
            }
            left.push(from..range.end);
        }
        left.into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_merge_clip_and_subtract() {
        let set: Intervals = [8..10, 0..3, 2..5, 5..6, 7..7].into_iter().collect();
        assert_eq!(set.iter().collect::<Vec<_>>(), [0..6, 8..10]);
        assert_eq!(set.within(4..9).collect::<Vec<_>>(), [4..6, 8..9]);
        assert!(!set.touches(6..8));
        let left = set.without(&[1..2, 5..9].into_iter().collect());
        assert_eq!(left.iter().collect::<Vec<_>>(), [0..1, 2..5, 9..10]);
    }
}
