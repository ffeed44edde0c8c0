//! Index objects: a sample of each pack's fingerprints, which tells `push` whose tables to load.
//!
//! They are hints. Losing one costs deduplication, never data.

use super::pack::{Chunk, Head, PackId};
use super::wire::{Magic, Reader, Writer};
use crate::digest::{Nonce, StreamId};
use crate::error::Result;

pub const MAX_INDEX_BYTES: u64 = 64 << 20;
const MAGIC: Magic = b"ONGGIIDX";
const SPARSEST_SAMPLING: usize = 256;
/// Small packs hold a variant's scattered changes, which a sparse sample would miss.
const MIN_HOOKS: usize = 16;

/// Which push wrote a pack, and in what order. Packs written together tend to be needed together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PackOrigin {
    pub batch: u64,
    pub ordinal: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IndexEntry {
    pub pack: PackId,
    pub origin: PackOrigin,
    /// Lets the head and the chunk table be read in one request.
    pub tables_len: u32,
    /// The first eight bytes of each sampled fingerprint. A push that meets one loads the pack's
    /// chunk table.
    pub hooks: Vec<u64>,
}

impl IndexEntry {
    /// Samples by position, so that any long run of a pack's chunks is sure to hold a hook.
    pub fn sample(head: &Head, nonce: Nonce, chunks: &[Chunk], origin: PackOrigin) -> Self {
        let stride = (chunks.len() / MIN_HOOKS).clamp(1, SPARSEST_SAMPLING);
        let sampled = chunks.iter().enumerate().filter(|(n, c)| c.starts_file || n % stride == 0);
        Self {
            pack: head.pack_ref(nonce).id,
            origin,
            tables_len: head.tables_len(),
            hooks: sampled.map(|(_, chunk)| chunk.fingerprint.prefix()).collect(),
        }
    }

    /// The most that the entry adds to an index object.
    pub fn encoded_len(&self) -> usize {
        55 + 8 * self.hooks.len()
    }
}

pub fn encode_index(entries: &[IndexEntry]) -> Vec<u8> {
    let mut out = Vec::new();
    out.put_preamble(MAGIC);
    out.put_varint(entries.len() as u64);
    for entry in entries {
        out.extend(entry.pack.stream.0);
        out.extend(entry.pack.nonce.0);
        out.extend(entry.origin.batch.to_le_bytes());
        out.put_varint(entry.origin.ordinal.into());
        out.put_varint(entry.tables_len.into());
        out.put_varint(entry.hooks.len() as u64);
        out.extend(entry.hooks.iter().flat_map(|hook| hook.to_le_bytes()));
    }
    out.put_checksum();
    out
}

pub fn decode_index(bytes: &[u8]) -> Result<Vec<IndexEntry>> {
    let mut reader = Reader::checked(bytes, "index")?;
    reader.preamble(MAGIC)?;
    let mut entries = Vec::new();
    for _ in 0..reader.count(43)? {
        let pack = PackId { stream: StreamId(reader.array()?), nonce: Nonce(reader.array()?) };
        let batch = u64::from_le_bytes(reader.array()?);
        let origin = PackOrigin { batch, ordinal: reader.varint32(u32::MAX)? };
        let tables_len = reader.varint32(u32::MAX)?;
        let count = reader.count(8)?;
        let hooks = reader.bytes(count * 8)?.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        entries.push(IndexEntry { pack, origin, tables_len, hooks: hooks.collect() });
    }
    reader.end().map(|()| entries)
}
