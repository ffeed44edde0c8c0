//! The read plan: which bytes of which stream go where, and what needs no stream at all.

use std::ops::Range;
use std::sync::Arc;

use super::{Fetcher, InPlace, Output};
use crate::diff::{FilePosition, RangePlan, Run};
use crate::format::intervals::{Intervals, keep_outermost, split_among};
use crate::format::pack::{FULL_STREAM_BYTES, Frame, Head, PackedFrame};
use crate::format::recipe::Stream;
use crate::format::record::Record;
use crate::format::span::SPAN_BYTES;
use crate::store::BRIDGED_GAP;

/// Less than a frame of weights, and room for the small files between them that a variant changes.
const UNNEEDED_IN_FULL_PACK: usize = 192 << 10;
/// For this many bytes that are wanted from streams, one more may be read to save requests.
const WANTED_PER_GAP_BYTE: u64 = 32;

/// Bytes of a stream, and their place in the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub offset: u32,
    pub len: u32,
    pub to: FilePosition,
}

/// At most one span of the output that is filled without a stream.
#[derive(Clone, Copy, Debug)]
pub struct LocalPiece {
    pub len: u32,
    pub to: FilePosition,
    pub from: LocalSource,
}

#[derive(Clone, Copy, Debug)]
pub enum LocalSource {
    Zeros,
    /// The number of an older tree, and a place in it.
    Base(usize, FilePosition),
    /// The output has the bytes, which only have to be hashed.
    InPlace,
}

pub struct ReadPlan {
    /// For each stream of the recipe.
    pub streams: Vec<Vec<Piece>>,
    pub local: Vec<LocalPiece>,
    pub bytes: u64,
    /// What each pack that is read in parts may add to them, to save requests.
    pub gap_budget: u64,
}

impl ReadPlan {
    /// What `output` still lacks, or without one, the whole artifact.
    pub async fn plan(
        fetcher: &Fetcher,
        record: &Arc<Record>,
        output: Option<&Arc<Output>>,
        bases: Vec<Arc<RangePlan>>,
        in_place: InPlace,
    ) -> Self {
        let (record, output) = (record.clone(), output.cloned());
        // With other sources, the store's part may be small, and is not known beforehand.
        let is_store_alone = fetcher.cache.is_none() && fetcher.peers.is_none();
        fetcher
            .op()
            .cpu()
            .run(move || {
                let whole = || {
                    record.manifest.files().zip(0..).map(|(file, n)| (n, 0..file.size)).collect()
                };
                let lacking = output.map_or_else(whole, |output| output.restart(&in_place));
                let plan = Self::of(&record, lacking, &bases, &in_place);
                let gap_budget = if is_store_alone { plan.gap_budget_per_pack(&record) } else { 0 };
                Self { gap_budget, ..plan }
            })
            .await
    }

    /// `lacking` and `in_place` are sorted, and each of `bases` has a plan for every file.
    pub fn of(
        record: &Record,
        mut lacking: Vec<(u32, Range<u64>)>,
        bases: &[Arc<RangePlan>],
        in_place: &[(u32, Range<u64>)],
    ) -> Self {
        let streams = vec![Vec::new(); record.recipe.streams.len()];
        let mut plan = Self { streams, local: Vec::new(), bytes: 0, gap_budget: 0 };
        if !in_place.is_empty() {
            lacking = plan.take_in_place(lacking, in_place);
        }
        for ranges in lacking.chunk_by(|a, b| a.0 == b.0) {
            let file = ranges[0].0;
            if record.recipe.files.extents(file as usize).is_empty() {
                plan.local.push(LocalPiece {
                    len: 0,
                    to: FilePosition { file, offset: 0 },
                    from: LocalSource::Zeros,
                });
            }
            for (at, extent) in record.recipe.files.placed(file as usize) {
                let parts =
                    split_among(at..at + u64::from(extent.len), ranges, |(_, range)| range.clone());
                for (part, _) in parts.filter(|(_, lacked)| lacked.is_some()) {
                    plan.bytes += part.end - part.start;
                    let Some(stream) = extent.stream() else {
                        plan.add_local(file, part, LocalSource::Zeros);
                        continue;
                    };
                    for rest in plan.take_from_bases(file, part, bases) {
                        plan.streams[stream].push(Piece {
                            offset: extent.offset + (rest.start - at) as u32,
                            len: (rest.end - rest.start) as u32,
                            to: FilePosition { file, offset: rest.start },
                        });
                    }
                }
            }
        }
        plan
    }

    fn gap_budget_per_pack(&self, record: &Record) -> u64 {
        let wanted: u64 = self.streams.iter().flatten().map(|piece| u64::from(piece.len)).sum();
        let in_parts = record
            .recipe
            .streams
            .iter()
            .zip(&self.streams)
            .filter(|(stream, pieces)| !pieces.is_empty() && !need_a_full_pack(stream, pieces));
        let packs: usize = in_parts.map(|(stream, _)| stream.packs.len()).sum();
        wanted / WANTED_PER_GAP_BYTE / packs.max(1) as u64
    }

    /// Returns what is still lacking.
    fn take_in_place(
        &mut self,
        lacking: Vec<(u32, Range<u64>)>,
        in_place: &[(u32, Range<u64>)],
    ) -> Vec<(u32, Range<u64>)> {
        let across_files =
            |(file, range): &(u32, Range<u64>)| (*file, range.start)..(*file, range.end);
        let mut rest = Vec::new();
        for wanted in lacking {
            // An empty file has no parts, and still has to be created.
            rest.extend(wanted.1.is_empty().then(|| wanted.clone()));
            for (part, holder) in split_among(across_files(&wanted), in_place, across_files) {
                let (file, part) = (wanted.0, part.start.1..part.end.1);
                if holder.is_some() {
                    self.bytes += part.end - part.start;
                    self.add_local(file, part, LocalSource::InPlace);
                } else {
                    rest.push((file, part));
                }
            }
        }
        rest
    }

    /// Returns the parts of `range` that no base has.
    fn take_from_bases(
        &mut self,
        file: u32,
        range: Range<u64>,
        bases: &[Arc<RangePlan>],
    ) -> Vec<Range<u64>> {
        let mut rest = vec![range];
        for (base, plans) in bases.iter().enumerate() {
            let runs = &*plans.runs(file as usize);
            for range in std::mem::take(&mut rest) {
                for (part, run) in split_among(range, runs, Run::range) {
                    let source =
                        |at: usize| Some(runs[at].source?.ahead(part.start - runs[at].offset));
                    match run.and_then(source) {
                        Some(place) => self.add_local(file, part, LocalSource::Base(base, place)),
                        None => rest.push(part),
                    }
                }
            }
        }
        rest
    }

    fn add_local(&mut self, file: u32, range: Range<u64>, from: LocalSource) {
        let mut offset = range.start;
        while offset < range.end {
            let end = range.end.min((offset + 1).next_multiple_of(SPAN_BYTES));
            let from = match from {
                LocalSource::Base(base, place) => {
                    LocalSource::Base(base, place.ahead(offset - range.start))
                }
                other => other,
            };
            self.local.push(LocalPiece {
                len: (end - offset) as u32,
                to: FilePosition { file, offset },
                from,
            });
            offset = end;
        }
    }
}

/// A frame, and the pieces that lie in it.
#[derive(Clone, Debug)]
pub struct FrameUse<F> {
    pub source: F,
    pub pieces: Vec<Piece>,
}

/// Cuts `pieces` up among frames, so that each frame is read once however scattered its bytes are.
/// Returns the frames that are needed, in stream order, and the pieces that none has.
pub fn assign_to_frames<F>(
    pieces: &[Piece],
    mut fetcher: Vec<F>,
    frame: impl Fn(&F) -> Frame,
) -> (Vec<FrameUse<F>>, Vec<Piece>) {
    let range = |source: &F| frame(source).range();
    keep_outermost(&mut fetcher, range);
    let mut uses = vec![Vec::new(); fetcher.len()];
    let mut rest = Vec::new();
    for piece in pieces {
        for (part, holder) in split_among(piece.offset..piece.offset + piece.len, &fetcher, range) {
            let to = piece.to.ahead((part.start - piece.offset).into());
            let part = Piece { offset: part.start, len: part.end - part.start, to };
            holder.map_or(&mut rest, |at| &mut uses[at]).push(part);
        }
    }
    let uses = fetcher.into_iter().zip(uses).filter(|(_, pieces)| !pieces.is_empty());
    (uses.map(|(source, pieces)| FrameUse { source, pieces }).collect(), rest)
}

/// Shares `pieces` out among the frames of one pack.
pub fn uses_in_pack(pieces: &[Piece], head: Head) -> (Vec<FrameUse<PackedFrame>>, Vec<Piece>) {
    assign_to_frames(pieces, head.frames, |packed| packed.frame)
}

/// Whether `pieces` cover so much of a full stream that its one pack is worth asking for whole, head
/// and frames together.
pub fn need_a_full_pack(stream: &Stream, pieces: &[Piece]) -> bool {
    if stream.packs.len() != 1 {
        return false;
    }
    // A short gap lies in a frame that is needed anyway, or would be read to save a request.
    let with_gap = |piece: &Piece| piece.offset..piece.offset + piece.len + BRIDGED_GAP as u32;
    let needed: Intervals = pieces.iter().map(with_gap).collect();
    let needed: usize = needed.iter().map(|range| range.len() - BRIDGED_GAP as usize).sum();
    needed + UNNEEDED_IN_FULL_PACK >= FULL_STREAM_BYTES as usize
}

/// The length of one read from `start` to the end of `shares`, unless it would pass over too much.
pub fn read_through(start: u32, uses: &[FrameUse<PackedFrame>]) -> Option<u64> {
    let (mut end, mut unneeded) = (u64::from(start), 0);
    for range in uses.iter().map(|used| used.source.stored_range()) {
        // Short gaps would be read in any case.
        unneeded += Some(range.start - end).filter(|&gap| gap > BRIDGED_GAP).unwrap_or(0);
        end = range.end;
    }
    (!uses.is_empty() && unneeded <= UNNEEDED_IN_FULL_PACK as u64).then(|| end - u64::from(start))
}
