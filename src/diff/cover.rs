//! Looking up where the base's files hold a given range of a stream.

use std::ops::Range;

use super::{FilePlan, FilePosition};
use crate::format::intervals::{keep_outermost, split_among};
use crate::format::recipe::{Extent, Recipe};
use crate::format::record::Record;

pub struct BaseCoverage {
    /// For each stream of the target, its index among the base's streams.
    base_streams: Vec<Option<usize>>,
    /// For each stream of the base, the ranges that it uses: sorted, and none inside another.
    held: Vec<Vec<(Range<u32>, FilePosition)>>,
    longest_zeros: Option<(u32, FilePosition)>,
}

impl BaseCoverage {
    pub fn new(base: &Record, target: &Recipe) -> Self {
        let mut held = vec![Vec::new(); base.recipe.streams.len()];
        let mut longest_zeros: Option<(u32, FilePosition)> = None;
        for file in base.recipe.files.numbers() {
            for (offset, extent) in base.recipe.files.placed(file) {
                let place = FilePosition { file: file as u32, offset };
                match extent.stream() {
                    Some(stream) => held[stream].push((extent.range(), place)),
                    None if longest_zeros.is_some_and(|(len, _)| len >= extent.len) => {}
                    None => longest_zeros = Some((extent.len, place)),
                }
            }
        }
        held.iter_mut().for_each(|ranges| keep_outermost(ranges, |(range, _)| range.clone()));
        let places = base.recipe.stream_places();
        let base_streams =
            target.streams.iter().map(|stream| places.get(&stream.id).copied()).collect();
        Self { base_streams, held, longest_zeros }
    }

    pub fn base_stream(&self, target_stream: usize) -> Option<usize> {
        self.base_streams[target_stream]
    }

    /// Appends the runs of one extent of the target to `plan`.
    pub fn locate(&self, extent: &Extent, plan: &mut FilePlan) {
        let Some(stream) = extent.stream() else {
            let zeros = self.longest_zeros.filter(|&(len, _)| len >= extent.len);
            return plan.push(extent.len.into(), zeros.map(|(_, place)| place));
        };
        let held = self.base_stream(stream).map_or(&[][..], |stream| &self.held[stream]);
        for (part, holder) in split_among(extent.range(), held, |(range, _)| range.clone()) {
            let source = holder.map(|at| held[at].1.ahead((part.start - held[at].0.start).into()));
            plan.push(part.len() as u64, source);
        }
    }
}
