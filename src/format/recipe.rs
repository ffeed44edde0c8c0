//! The recipe: where each file's bytes are, as extents of streams, and which packs hold them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::intervals::Intervals;
use super::manifest::Manifest;
use super::pack::{MAX_HEAD_BYTES, MAX_STREAM_BYTES, PackId, PackRef};
use super::span::{SpanHash, merge_spans, span_count};
use super::wire::{Reader, Writer};
use crate::digest::{Checksum, Nonce, StreamId};
use crate::error::{Error, Result};

/// A run of a file's bytes. Kept to twelve bytes, because a re-tiled build has very many.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    source: u32,
    /// Within the stream; 0 for zeros.
    pub offset: u32,
    pub len: u32,
}

impl Extent {
    pub fn zeros(len: u32) -> Self {
        Self { source: 0, offset: 0, len }
    }

    /// `stream` is an index into [`Recipe::streams`].
    pub fn stored(stream: usize, offset: u32, len: u32) -> Self {
        Self { source: stream as u32 + 1, offset, len }
    }

    /// The index into [`Recipe::streams`], or `None` for zeros.
    pub fn stream(&self) -> Option<usize> {
        self.source.checked_sub(1).map(|stream| stream as usize)
    }

    pub fn range(&self) -> Range<u32> {
        self.offset..self.offset + self.len
    }
}

/// A stream and the packs that hold the parts of it that the recipe uses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stream {
    pub id: StreamId,
    pub packs: Vec<PackRef>,
}

/// One file's part of a recipe, while it is put together.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FileRecipe {
    pub extents: Vec<Extent>,
    /// One for each span of the file.
    pub spans: Vec<SpanHash>,
}

impl FileRecipe {
    /// Appends an extent, as part of the last one if it continues it.
    pub fn push(&mut self, next: Extent) {
        match self.extents.last_mut() {
            Some(last)
                if last.source == next.source
                    && (last.source == 0 || last.range().end == next.offset)
                    && last.len + next.len <= MAX_STREAM_BYTES =>
            {
                last.len += next.len;
            }
            _ => self.extents.push(next),
        }
    }

    /// Each extent with its offset in the file.
    pub fn placed(&self) -> impl Iterator<Item = (u64, Extent)> {
        placed(&self.extents)
    }
}

fn placed(extents: &[Extent]) -> impl Iterator<Item = (u64, Extent)> {
    extents.iter().scan(0, |end, &extent| {
        let at = *end;
        *end += u64::from(extent.len);
        Some((at, extent))
    })
}

/// The recipes of all files by their numbers, packed since there may be half a million.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FileRecipes {
    extents: Vec<Extent>,
    /// Where each file's extents end.
    ends: Vec<u32>,
    /// Of the files with several spans. The manifest has the hash of a single one.
    spans: BTreeMap<usize, Box<[SpanHash]>>,
}

impl FileRecipes {
    /// Adds the next file.
    pub fn push(&mut self, extents: impl IntoIterator<Item = Extent>, spans: &[SpanHash]) {
        if spans.len() > 1 {
            self.spans.insert(self.ends.len(), spans.into());
        }
        self.extents.extend(extents);
        self.ends.push(self.extents.len() as u32);
    }

    pub fn numbers(&self) -> Range<usize> {
        0..self.ends.len()
    }

    pub fn extents(&self, file: usize) -> &[Extent] {
        let start = if file == 0 { 0 } else { self.ends[file - 1] };
        &self.extents[start as usize..self.ends[file] as usize]
    }

    /// Each extent with its offset in the file.
    pub fn placed(&self, file: usize) -> impl Iterator<Item = (u64, Extent)> {
        placed(self.extents(file))
    }

    pub(super) fn spans(&self, file: usize) -> Option<&[SpanHash]> {
        self.spans.get(&file).map(|spans| &**spans)
    }
}

impl FromIterator<FileRecipe> for FileRecipes {
    fn from_iter<I: IntoIterator<Item = FileRecipe>>(files: I) -> Self {
        let mut packed = Self::default();
        files.into_iter().for_each(|file| packed.push(file.extents, &file.spans));
        packed
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recipe {
    pub streams: Vec<Stream>,
    /// In the order of [`Manifest::files`].
    pub files: FileRecipes,
}

impl Recipe {
    /// Every object that the recipe needs.
    pub fn packs(&self) -> impl Iterator<Item = &PackRef> {
        self.streams.iter().flat_map(|stream| &stream.packs)
    }

    /// The bytes used of each stream, in the order of `streams`.
    pub fn used(&self) -> Vec<Intervals> {
        used_by(&self.files.extents, &self.streams)
    }

    /// Each stream's index, by its id.
    pub fn stream_places(&self) -> BTreeMap<StreamId, usize> {
        self.streams.iter().enumerate().map(|(place, stream)| (stream.id, place)).collect()
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_varint(self.streams.len() as u64);
        for stream in &self.streams {
            out.extend(stream.id.0);
            out.put_varint(stream.packs.len() as u64);
            for pack in &stream.packs {
                out.extend(pack.id.nonce.0);
                out.put_varint(pack.size.into());
                out.put_varint(pack.head_len.into());
                out.extend(pack.head_sum.0);
            }
        }
        for file in self.files.numbers() {
            out.put_varint(self.files.extents(file).len() as u64);
            for extent in self.files.extents(file) {
                out.put_varint(extent.source.into());
                if extent.source != 0 {
                    out.put_varint(extent.offset.into());
                }
                out.put_varint(extent.len.into());
            }
            if let Some(spans) = self.files.spans(file) {
                out.extend(spans.as_flattened());
            }
        }
        out
    }

    /// Reads a recipe whose extents fill `manifest`'s files and whose spans merge to their hashes.
    pub(super) fn decode(bytes: &[u8], manifest: &Manifest) -> Result<Self> {
        let mut reader = Reader::new(bytes, "recipe");
        let streams: Vec<_> =
            (0..reader.count(17)?).map(|_| read_stream(&mut reader)).collect::<Result<_>>()?;
        let mut files = FileRecipes::default();
        for file in manifest.files() {
            let mut filled = 0;
            for _ in 0..reader.count(2)? {
                let extent = read_extent(&mut reader, streams.len() as u32)?;
                filled += u64::from(extent.len);
                files.extents.push(extent);
            }
            reader.ensure(filled == file.size)?;
            let spans = match span_count(file.size) {
                1 => std::slice::from_ref(&file.hash.0),
                count => reader.bytes(count * size_of::<SpanHash>())?.as_chunks().0,
            };
            if merge_spans(spans) != file.hash {
                return Err(Error::corrupt("the recipe does not match the manifest's hashes"));
            }
            files.push([], spans);
        }
        let recipe = Self { streams, files };
        reader.ensure(recipe.stream_places().len() == recipe.streams.len())?;
        reader.end().map(|()| recipe)
    }
}

/// A recipe whose files can still be changed in any order.
pub struct DraftRecipe {
    pub streams: Vec<Stream>,
    pub files: Vec<FileRecipe>,
}

impl DraftRecipe {
    /// As [`Recipe::used`].
    pub fn used(&self) -> Vec<Intervals> {
        used_by(self.files.iter().flat_map(|file| &file.extents), &self.streams)
    }
}

impl From<DraftRecipe> for Recipe {
    fn from(DraftRecipe { streams, files }: DraftRecipe) -> Self {
        Self { streams, files: files.into_iter().collect() }
    }
}

/// The bytes that `extents` use of each of `streams`.
fn used_by<'a>(
    extents: impl IntoIterator<Item = &'a Extent>,
    streams: &[Stream],
) -> Vec<Intervals> {
    let mut used = vec![Vec::new(); streams.len()];
    for extent in extents {
        if let Some(stream) = extent.stream() {
            used[stream].push(extent.range());
        }
    }
    used.into_iter().map(Intervals::from_iter).collect()
}

fn read_stream(reader: &mut Reader) -> Result<Stream> {
    let id = StreamId(reader.array()?);
    let mut packs = Vec::new();
    for _ in 0..reader.count(34)? {
        let pack = PackRef {
            id: PackId { stream: id, nonce: Nonce(reader.array()?) },
            size: reader.varint32(u32::MAX)?,
            head_len: reader.varint32(MAX_HEAD_BYTES)?,
            head_sum: Checksum(reader.array()?),
        };
        reader.ensure(pack.head_len > 0)?;
        packs.push(pack);
    }
    Ok(Stream { id, packs })
}

fn read_extent(reader: &mut Reader, streams: u32) -> Result<Extent> {
    let source = reader.varint32(streams)?;
    let offset = if source == 0 { 0 } else { reader.varint32(MAX_STREAM_BYTES)? };
    let len = reader.varint32(MAX_STREAM_BYTES - offset)?;
    reader.ensure(len > 0).map(|()| Extent { source, offset, len })
}
