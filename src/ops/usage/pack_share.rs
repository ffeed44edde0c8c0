//! Dividing one pack's size among the artifacts that use it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use crate::digest::Digest;
use crate::format::intervals::Intervals;
use crate::format::pack::{Head, PackRef};
use crate::ops::gc::{is_worth_rewriting, with_padding};

/// Each artifact, with the bytes that it uses of the pack's stream.
pub type PackUsers = Vec<(Digest, Arc<Intervals>)>;

/// How a pack's size is spread over its stream. Within a frame it is taken to be even.
pub struct PackCost {
    frames: Vec<(Range<u32>, f64)>,
    size: u64,
    /// gc cannot repack a pack whose head it cannot read.
    is_divisible: bool,
}

pub struct PackShare {
    pub stored_bytes: u64,
    pub exclusive_bytes: u64,
    pub freeable_bytes: u64,
    /// Each wanted artifact with what it needs, and what it alone needs.
    pub artifacts: Vec<(Digest, u64, u64)>,
}

impl PackCost {
    pub fn new(pack: &PackRef, head: Option<Head>, users: &PackUsers) -> Self {
        let is_divisible = head.is_some();
        let mut frames: Vec<(Range<u32>, f64)> = match head {
            Some(head) => head
                .frames
                .iter()
                .map(|it| (it.frame.range(), it.frame.stored_len.into()))
                .collect(),
            None => union(users, |_| true).iter().map(|it| (it.clone(), it.len() as f64)).collect(),
        };
        let scale = f64::from(pack.size) / frames.iter().map(|(_, bytes)| bytes).sum::<f64>();
        frames.iter_mut().for_each(|(_, bytes)| *bytes *= scale);
        Self { frames, size: pack.size.into(), is_divisible }
    }

    /// `staying` are the artifacts that other refs name, which may be among the `wanted`.
    pub fn share(
        &self,
        users: &PackUsers,
        wanted: &BTreeSet<Digest>,
        staying: &BTreeSet<Digest>,
    ) -> PackShare {
        let (all, rest) = (union(users, |_| true), union(users, |it| staying.contains(it)));
        let shared = used_twice(users);
        let artifacts = users.iter().filter(|(digest, _)| wanted.contains(digest));
        let artifacts = artifacts.map(|(digest, used)| {
            (*digest, self.of(&with_padding(used)), self.of(&used.without(&shared)))
        });
        PackShare {
            stored_bytes: self.of(&union(users, |it| wanted.contains(it))),
            exclusive_bytes: self.of(&all.without(&rest)),
            freeable_bytes: self.left_by_gc(&all).saturating_sub(self.left_by_gc(&rest)),
            artifacts: artifacts.collect(),
        }
    }

    fn of(&self, used: &Intervals) -> u64 {
        let part = |(range, bytes): &(Range<u32>, f64)| {
            bytes * overlap(used, range) as f64 / range.len() as f64
        };
        self.frames.iter().map(part).sum::<f64>().round() as u64
    }

    /// The pack's size once gc has run, if `live` is all that is used of it.
    fn left_by_gc(&self, live: &Intervals) -> u64 {
        let dead = self.size.saturating_sub(self.of(live));
        if live.is_empty() {
            return 0;
        } else if !self.is_divisible || !is_worth_rewriting(dead, self.size) {
            return self.size;
        }
        let left = |(range, bytes): &(Range<u32>, f64)| {
            let (used, len) = (overlap(live, range), range.len() as u64);
            if is_worth_rewriting(len - used, len) {
                bytes * used as f64 / len as f64
            } else {
                *bytes
            }
        };
        self.frames.iter().map(left).sum::<f64>().round() as u64
    }
}

fn overlap(used: &Intervals, range: &Range<u32>) -> u64 {
    used.within(range.clone()).map(|run| run.len() as u64).sum()
}

fn union(users: &PackUsers, counts: impl Fn(&Digest) -> bool) -> Intervals {
    let counted = users.iter().filter(|(digest, _)| counts(digest));
    with_padding(&counted.flat_map(|(_, used)| used.iter()).collect())
}

/// The bytes that more than one artifact uses.
fn used_twice(users: &PackUsers) -> Intervals {
    let mut ranges: Vec<_> = users.iter().flat_map(|(_, used)| used.iter()).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    let mut covered_to = 0;
    let overlap_with_earlier = |range: Range<u32>| {
        let twice = range.start..range.end.min(covered_to);
        covered_to = covered_to.max(range.end);
        twice
    };
    ranges.into_iter().map(overlap_with_earlier).collect()
}
