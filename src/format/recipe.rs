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
        self.extents.iter().scan(0, |end, &extent| {
            let at = *end;
            *end += u64::from(extent.len);
            Some((at, extent))
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recipe {
    pub streams: Vec<Stream>,
    /// In the order of [`Manifest::files`].
    pub files: Vec<FileRecipe>,
}

impl Recipe {
    /// Every object that the recipe needs.
    pub fn packs(&self) -> impl Iterator<Item = &PackRef> {
        self.streams.iter().flat_map(|stream| &stream.packs)
    }

    /// The bytes used of each stream, in the order of `streams`.
    pub fn used(&self) -> Vec<Intervals> {
        let mut used = vec![Vec::new(); self.streams.len()];
        for extent in self.files.iter().flat_map(|file| &file.extents) {
            if let Some(stream) = extent.stream() {
                used[stream].push(extent.range());
            }
        }
        used.into_iter().map(Intervals::from_iter).collect()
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
        for file in &self.files {
            out.put_varint(file.extents.len() as u64);
            for extent in &file.extents {
                out.put_varint(extent.source.into());
                if extent.source != 0 {
                    out.put_varint(extent.offset.into());
                }
                out.put_varint(extent.len.into());
            }
            if file.spans.len() > 1 {
                out.extend(file.spans.as_flattened());
            }
        }
        out
    }

    /// Reads a recipe whose extents fill `manifest`'s files and whose spans merge to their hashes.
    pub(super) fn decode(bytes: &[u8], manifest: &Manifest) -> Result<Self> {
        let mut reader = Reader::new(bytes, "recipe");
        let streams: Vec<_> =
            (0..reader.count(17)?).map(|_| read_stream(&mut reader)).collect::<Result<_>>()?;
        let mut files = Vec::with_capacity(manifest.files().len());
        for file in manifest.files() {
            let count = reader.count(2)?;
            let mut extents = Vec::with_capacity(count);
            for _ in 0..count {
                extents.push(read_extent(&mut reader, streams.len() as u32)?);
            }
            let filled: u64 = extents.iter().map(|extent| u64::from(extent.len)).sum();
            reader.ensure(filled == file.size)?;
            let spans = match span_count(file.size) {
                1 => vec![file.hash.0],
                count => reader.bytes(count * size_of::<SpanHash>())?.as_chunks().0.to_vec(),
            };
            if merge_spans(&spans) != file.hash {
                return Err(Error::corrupt("the recipe does not match the manifest's hashes"));
            }
            files.push(FileRecipe { extents, spans });
        }
        let recipe = Self { streams, files };
        reader.ensure(recipe.stream_places().len() == recipe.streams.len())?;
        reader.end().map(|()| recipe)
    }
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
