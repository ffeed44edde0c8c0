//! Which matches cost a reader more than they save the store.
//!
//! A reader fetches whole frames, and makes at least two requests for each pack that it needs a part
//! of. Each cost has an allowance, within which every match stands, so that similar builds go on
//! sharing all that they can.

use std::ops::Range;

use crate::format::intervals::Intervals;
use crate::format::pack::FULL_STREAM_BYTES;

/// About what a gigabit link delivers in the time of a request to a store nearby.
const REQUEST_BYTES: u64 = 512 << 10;
/// A stream that gives less is a sliver: its two requests cost more than its bytes.
const SLIVER_BYTES: u64 = 2 * REQUEST_BYTES;
/// With these, a small artifact is still read in one round of concurrent requests.
const ALLOWED_SLIVERS: u64 = 8;
/// A full pack takes one request, so these add at most half to a large artifact's.
const BYTES_PER_FURTHER_SLIVER: u64 = 4 * FULL_STREAM_BYTES as u64;
/// Slivers are merged only into a pack this many times the largest of them. That bounds how often a
/// byte is stored again before its pack is no sliver.
const MERGE_GROWTH: u64 = 4;
/// A byte that is stored again is paid for twice: by the store, and by a node that had the old copy.
const REWRITE_COST: u64 = 2;
/// For this many bytes that a reader needs, it may be sent one from frames that it hardly needs.
const NEEDED_PER_WASTED_BYTE: u64 = 32;

/// What a recipe takes from one stream.
pub struct StreamUse {
    pub used: Intervals,
    /// Starts and ends both rise. There are none for a stream that this push wrote.
    pub frames: Vec<Range<u32>>,
}

impl StreamUse {
    fn used_of(&self, frame: &Range<u32>) -> u64 {
        self.used.within(frame.clone()).map(|part| part.len() as u64).sum()
    }

    /// What a reader drops of `frame`, if that outweighs storing the rest again.
    fn waste_of(&self, frame: &Range<u32>) -> Option<u64> {
        let used = self.used_of(frame);
        Some(frame.len() as u64 - used).filter(|&unused| used > 0 && unused > REWRITE_COST * used)
    }
}

/// For each stream, the frames to do without. What the recipe takes from them is to be stored again.
pub fn frames_to_decline(streams: &[StreamUse]) -> Vec<Vec<Range<u32>>> {
    let needed: u64 = streams.iter().flat_map(|it| it.used.iter()).map(|it| it.len() as u64).sum();
    let waste: u64 =
        streams.iter().flat_map(|it| it.frames.iter().filter_map(|frame| it.waste_of(frame))).sum();
    let is_wasteful = waste > SLIVER_BYTES.max(needed / NEEDED_PER_WASTED_BYTE);

    let (mut declined, mut slivers) = (Vec::new(), Vec::new());
    for (place, stream) in streams.iter().enumerate() {
        let frames = stream.frames.iter().cloned();
        let (poor, kept): (Vec<_>, Vec<_>) =
            frames.partition(|frame| is_wasteful && stream.waste_of(frame).is_some());
        declined.push(poor);
        let given: u64 = kept.iter().map(|frame| stream.used_of(frame)).sum();
        if (1..SLIVER_BYTES).contains(&given) {
            slivers.push((given, place));
        }
    }
    if slivers.len() as u64 > ALLOWED_SLIVERS + needed / BYTES_PER_FURTHER_SLIVER {
        slivers.sort_unstable();
        for &(_, place) in &slivers[..mergeable(slivers.iter().map(|&(given, _)| given))] {
            declined[place].clone_from(&streams[place].frames);
        }
    }
    declined
}

/// How many of the rising `sizes` to merge, from the smallest up.
fn mergeable(sizes: impl Iterator<Item = u64>) -> usize {
    let (mut merged, mut count) = (0, 0);
    for (before, size) in sizes.enumerate() {
        merged += size;
        if merged >= MERGE_GROWTH * size {
            count = before + 1;
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIB: u32 = 1 << 10;

    /// A stream of `count` frames of `len` KiB, of each of which `used` KiB are used.
    fn stream(count: u32, len: u32, used: u32) -> StreamUse {
        let starts = (0..count).map(|n| n * len * KIB);
        StreamUse {
            used: starts.clone().map(|start| start..start + used * KIB).collect(),
            frames: starts.map(|start| start..start + len * KIB).collect(),
        }
    }

    fn declined(streams: impl IntoIterator<Item = StreamUse>) -> Vec<usize> {
        frames_to_decline(&Vec::from_iter(streams)).iter().map(Vec::len).collect()
    }

    #[test]
    fn frames_are_declined_below_a_third_and_only_if_their_waste_matters() {
        assert_eq!(declined([stream(50, 210, 69), stream(50, 210, 70)]), [50, 0]);
        assert_eq!(declined([stream(4, 210, 2)]), [0]);
        assert_eq!(declined([stream(10, 210, 2), stream(300, 210, 210)]), [10, 0]);
        assert_eq!(declined([stream(10, 210, 2), stream(330, 210, 210)]), [0, 0]);
    }

    #[test]
    fn slivers_are_merged_once_they_are_many_and_only_with_their_like() {
        let slivers = |count| (0..count).map(|_| stream(1, 60, 60));
        assert_eq!(declined(slivers(8)), [0; 8]);
        assert_eq!(declined(slivers(9)), [1; 9]);
        assert_eq!(declined(slivers(8).chain([stream(9, 60, 60)])), [1, 1, 1, 1, 1, 1, 1, 1, 0]);
        assert_eq!(declined(slivers(9).chain([stream(240, 210, 210)])), [0; 10]);
        assert_eq!(declined((0..20).map(|_| stream(8, 128, 128))), [0; 20]);
    }

    #[test]
    fn what_this_push_wrote_is_never_declined() {
        let own = (0..20).map(|_| StreamUse { frames: Vec::new(), ..stream(9, 210, 2) });
        assert_eq!(declined(own.chain([stream(1, 60, 60)])), [0; 21]);
    }
}
