//! Packs: a head with the frame table, then the chunk table, then the frames.
//!
//! A pack holds frames of one stream. As first written it holds them all; after a repack or a copy
//! it holds some, which keep their offsets in the stream.

use std::ops::Range;

use bytes::Bytes;

use super::codec::{MAX_FRAME_BYTES, MAX_STORED_FRAME_BYTES};
use super::wire::{Magic, Reader, Writer, malformed};
use crate::digest::{Checksum, Nonce, StreamId};
use crate::error::{Error, Result};

pub const MAX_STREAM_BYTES: u32 = 1 << 30;
/// The size at which a push ends a stream: large enough that a request's latency matters little, small
/// enough to hold several in memory.
pub const FULL_STREAM_BYTES: u32 = 12 << 20;
pub const MAX_HEAD_BYTES: u32 = 4 << 20;
pub const MAX_CHUNKS: usize = 1 << 20;
const MAX_CHUNK_TABLE_BYTES: u32 = 32 << 20;
/// The magic, the version and the lengths of the head and of the chunk table.
const PREFIX_BYTES: usize = 20;
const MAGIC: Magic = b"ONGGIPAK";

/// Names one stored pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PackId {
    pub stream: StreamId,
    pub nonce: Nonce,
}

/// A pack as a recipe names it, with what is needed to trust its frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PackRef {
    pub id: PackId,
    pub size: u32,
    pub head_len: u32,
    /// The checksum that ends the head.
    pub head_sum: Checksum,
}

/// Which part of a stream a frame holds, and how to recognise its stored bytes anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame {
    pub offset: u32,
    pub len: u32,
    pub stored_len: u32,
    pub sum: Checksum,
}

impl Frame {
    pub fn of(offset: u32, len: u32, stored: &[u8]) -> Self {
        Self { offset, len, stored_len: stored.len() as u32, sum: Checksum::of(stored) }
    }

    /// Its byte range in the stream.
    pub fn range(&self) -> Range<u32> {
        self.offset..self.offset + self.len
    }

    /// Whether every number is within the format's limits. Holds for frames from a [`Head`].
    pub fn is_plausible(&self) -> bool {
        (1..=MAX_FRAME_BYTES as u32).contains(&self.len)
            && (1..=MAX_STORED_FRAME_BYTES as u32).contains(&self.stored_len)
            && self.offset <= MAX_STREAM_BYTES - self.len
    }

    pub fn matches(&self, stored: &[u8]) -> bool {
        stored.len() == self.stored_len as usize && Checksum::of(stored) == self.sum
    }
}

/// A frame and where its stored bytes start in a pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackedFrame {
    pub frame: Frame,
    pub position: u32,
}

impl PackedFrame {
    /// Its byte range in the pack.
    pub fn stored_range(&self) -> Range<u64> {
        u64::from(self.position)..u64::from(self.position) + u64::from(self.frame.stored_len)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub fingerprint: Checksum,
    pub offset: u32,
    pub len: u16,
    pub starts_file: bool,
}

impl Chunk {
    pub fn range(&self) -> Range<u32> {
        self.offset..self.offset + u32::from(self.len)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Head {
    pub stream: StreamId,
    /// In stream order, without overlaps.
    pub frames: Vec<PackedFrame>,
    len: u32,
    sum: Checksum,
    chunk_table_len: u32,
    chunk_table_sum: Checksum,
    pack_size: u32,
}

/// The length of a pack's head and chunk table together, read from its first 20 bytes.
pub fn tables_len(start: &[u8]) -> Result<u32> {
    lengths(start).map(|(head, chunk_table)| head + chunk_table)
}

fn lengths(start: &[u8]) -> Result<(u32, u32)> {
    let mut reader = Reader::new(start, "pack");
    reader.bytes(12)?;
    let (head, chunk_table) = (reader.u32()?, reader.u32()?);
    reader.ensure(head <= MAX_HEAD_BYTES && chunk_table <= MAX_CHUNK_TABLE_BYTES)?;
    Ok((head, chunk_table))
}

impl Head {
    /// Reads the head at the start of `start`, which may go on beyond it.
    pub fn decode(start: &[u8]) -> Result<Self> {
        let (len, chunk_table_len) = lengths(start)?;
        let bytes = start.get(..len as usize).ok_or_else(|| malformed("pack"))?;
        let mut reader = Reader::checked(bytes, "pack head")?;
        reader.preamble(MAGIC)?;
        reader.bytes(PREFIX_BYTES - 12)?;
        let stream = StreamId(reader.array()?);
        let chunk_table_sum = Checksum(reader.array()?);
        let count = reader.count(19)?;
        let mut frames = Vec::with_capacity(count);
        let (mut end, mut position) = (0, len + chunk_table_len);
        for _ in 0..count {
            let frame = Frame {
                offset: end + reader.varint32(MAX_STREAM_BYTES)?,
                len: reader.varint32(u32::MAX)?,
                stored_len: reader.varint32(u32::MAX)?,
                sum: Checksum(reader.array()?),
            };
            reader.ensure(frame.is_plausible())?;
            frames.push(PackedFrame { frame, position });
            end = frame.range().end;
            position = position.checked_add(frame.stored_len).ok_or_else(|| malformed("pack"))?;
        }
        reader.end()?;
        let sum = Checksum(*bytes.last_chunk().expect("the checksum was checked"));
        Ok(Self { stream, frames, len, sum, chunk_table_len, chunk_table_sum, pack_size: position })
    }

    /// Reads a head and checks that it is the one whose checksum a recipe holds.
    pub fn decode_pinned(start: &[u8], pack: &PackRef) -> Result<Self> {
        let head = Self::decode(start)?;
        if head.pack_ref(pack.id.nonce) != *pack {
            return Err(Error::corrupt("the pack is not the one that the recipe names"));
        }
        Ok(head)
    }

    pub fn pack_ref(&self, nonce: Nonce) -> PackRef {
        let id = PackId { stream: self.stream, nonce };
        PackRef { id, size: self.pack_size, head_len: self.len, head_sum: self.sum }
    }

    /// Where the frames start.
    pub fn tables_len(&self) -> u32 {
        self.len + self.chunk_table_len
    }

    /// Reads the chunk table from the pack's first [`Self::tables_len`] bytes.
    pub fn chunks(&self, start: &[u8]) -> Result<Vec<Chunk>> {
        let table = start
            .get(self.len as usize..self.tables_len() as usize)
            .filter(|table| Checksum::of(table) == self.chunk_table_sum)
            .ok_or_else(|| Error::corrupt("the chunk table fails its checksum"))?;
        let mut reader = Reader::new(table, "chunk table");
        let count = reader.count(18)?;
        reader.ensure(count <= MAX_CHUNKS)?;
        let mut chunks = Vec::with_capacity(count);
        let mut frames = self.frames.iter().map(|packed| packed.frame.range()).peekable();
        let mut end = 0;
        for _ in 0..count {
            let gap_and_flag = reader.varint32(2 * MAX_STREAM_BYTES)?;
            let chunk = Chunk {
                offset: end + (gap_and_flag >> 1),
                starts_file: gap_and_flag & 1 == 1,
                len: reader.varint32(u16::MAX.into())? as u16,
                fingerprint: Checksum(reader.array()?),
            };
            end = chunk.range().end;
            while frames.next_if(|frame| frame.end < end).is_some() {}
            let in_a_frame = frames.peek().is_some_and(|frame| frame.start <= chunk.offset);
            reader.ensure(chunk.len > 0 && in_a_frame)?;
            chunks.push(chunk);
        }
        reader.end().map(|()| chunks)
    }
}

/// A pack that is ready to be stored.
#[derive(Clone, Debug)]
pub struct NewPack {
    pub head: Head,
    pub chunks: Vec<Chunk>,
    /// The object's bytes: the tables, then each frame.
    pub parts: Vec<Bytes>,
}

impl NewPack {
    /// A pack of some of a stream's frames, with those of `chunks` that lie wholly in one of them.
    pub fn of_some(stream: StreamId, frames: Vec<(Frame, Bytes)>, mut chunks: Vec<Chunk>) -> Self {
        chunks.retain(|chunk| {
            let at = frames.partition_point(|(frame, _)| frame.range().end < chunk.range().end);
            frames.get(at).is_some_and(|(frame, _)| frame.offset <= chunk.offset)
        });
        Self::new(stream, frames, chunks)
    }

    /// `frames` and `chunks` are in stream order without overlaps, and each chunk lies in one frame.
    pub fn new(stream: StreamId, frames: Vec<(Frame, Bytes)>, chunks: Vec<Chunk>) -> Self {
        let mut chunk_table = Vec::with_capacity(chunks.len() * 19 + 4);
        chunk_table.put_varint(chunks.len() as u64);
        let mut end = 0;
        for chunk in &chunks {
            chunk_table
                .put_varint(u64::from(chunk.offset - end) << 1 | u64::from(chunk.starts_file));
            chunk_table.put_varint(chunk.len.into());
            chunk_table.extend(chunk.fingerprint.0);
            end = chunk.range().end;
        }

        let mut fields = Vec::from(stream.0);
        fields.extend(Checksum::of(&chunk_table).0);
        fields.put_varint(frames.len() as u64);
        let mut end = 0;
        for (frame, _) in &frames {
            fields.put_varint((frame.offset - end).into());
            fields.put_varint(frame.len.into());
            fields.put_varint(frame.stored_len.into());
            fields.extend(frame.sum.0);
            end = frame.range().end;
        }

        let mut tables = Vec::new();
        tables.put_preamble(MAGIC);
        tables.put_u32((PREFIX_BYTES + fields.len() + size_of::<Checksum>()) as u32);
        tables.put_u32(chunk_table.len() as u32);
        tables.extend(fields);
        tables.put_checksum();
        tables.extend(chunk_table);

        let head = Head::decode(&tables).expect("a head that was just written reads back");
        let stored = frames.into_iter().map(|(_, stored)| stored);
        Self { head, chunks, parts: std::iter::once(tables.into()).chain(stored).collect() }
    }
}
