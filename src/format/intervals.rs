//! Byte ranges: sets of them, and finding which of several holds what.

use std::ops::Range;

/// Sorted ranges that neither overlap nor touch.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Intervals(Vec<Range<u32>>);

impl FromIterator<Range<u32>> for Intervals {
    fn from_iter<I: IntoIterator<Item = Range<u32>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().collect();
        merge(&mut ranges);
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

/// Sorts `ranges`, drops the empty ones and joins those that overlap or touch.
pub fn merge<N: Ord + Copy>(ranges: &mut Vec<Range<N>>) {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, kept| {
        let joins = next.start <= kept.end;
        if joins {
            kept.end = kept.end.max(next.end);
        }
        joins
    });
}

/// Sorts `items` and drops those that lie inside another, so that starts and ends both rise.
pub fn keep_outermost<T>(items: &mut Vec<T>, range: impl Fn(&T) -> Range<u32>) {
    items.sort_by_key(|item| (range(item).start, std::cmp::Reverse(range(item).end)));
    items.dedup_by(|next, kept| range(next).end <= range(kept).end);
}

/// Cuts `wanted` into parts, each with the index of the item that holds it, if one does. The items'
/// starts and ends must both rise.
pub fn split_among<T, N: Ord + Copy>(
    mut wanted: Range<N>,
    items: &[T],
    range: impl Fn(&T) -> Range<N>,
) -> impl Iterator<Item = (Range<N>, Option<usize>)> {
    std::iter::from_fn(move || {
        let start = Some(wanted.start).filter(|&start| start < wanted.end)?;
        let after = items.partition_point(|item| range(item).start <= start);
        let holder = after.checked_sub(1).filter(|&at| range(&items[at]).end > start);
        let until = match holder {
            Some(at) => range(&items[at]).end,
            None => items.get(after).map_or(wanted.end, |next| range(next).start),
        };
        wanted.start = until.min(wanted.end);
        Some((start..wanted.start, holder))
    })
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

    #[test]
    fn a_range_is_split_among_overlapping_holders() {
        let mut items = vec![12..14, 2..6, 3..5, 4..9];
        keep_outermost(&mut items, Range::clone);
        let parts: Vec<_> = split_among(0..13, &items, Range::clone).collect();
        assert_eq!(
            parts,
            [(0..2, None), (2..6, Some(0)), (6..9, Some(1)), (9..12, None), (12..13, Some(2))]
        );
    }
}
