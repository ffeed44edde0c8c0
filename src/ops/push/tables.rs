//! The chunk tables that a push has in memory: a bounded number, searchable by fingerprint.

use hashbrown::HashTable;

use crate::digest::{Checksum, StreamId};
use crate::format::pack::{Chunk, PackRef};

pub const MAX_CHUNKS_IN_TABLE: usize = 1 << 16;
/// The memory that a chunk takes in its table and in the hash table.
pub const BYTES_PER_CHUNK: u64 = 32;
/// Each table counts as this many more chunks, which bounds the number of tables.
const TABLE_WEIGHT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkLocation {
    pub stream: StreamId,
    pub offset: u32,
    /// `None` for a pack that this push is writing.
    pub pack: Option<PackRef>,
}

pub struct ChunkTable {
    pub stream: StreamId,
    pub pack: Option<PackRef>,
    /// The pack's number in the index. A table without one cannot be loaded again, so it is never
    /// evicted.
    pub indexed: Option<u32>,
    pub chunks: Vec<Chunk>,
}

/// Which tables to search.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Among {
    All,
    /// Those that this push is writing.
    Own,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ChunkHandle {
    table: u16,
    chunk: u16,
}

struct Slot {
    table: ChunkTable,
    last_used: u64,
    /// The last of its chunks that the tree had, whether or not it was taken from here.
    last_match: u16,
    /// Grows while matches come in the table's order, and is halved by each that does not.
    streak: u32,
}

impl Slot {
    /// Returns whether `chunk` is the very next one after the last match.
    fn note_match(&mut self, chunk: u16) -> bool {
        let last = std::mem::replace(&mut self.last_match, chunk);
        self.streak = if last <= chunk { self.streak.saturating_add(1) } else { self.streak / 2 };
        chunk.checked_sub(1) == Some(last)
    }
}

#[derive(Default)]
pub struct ChunkTables {
    slots: Vec<Option<Slot>>,
    handles: HashTable<ChunkHandle>,
    weight: usize,
    clock: u64,
    last_found: Option<ChunkHandle>,
}

fn chunk_at(slots: &[Option<Slot>], handle: ChunkHandle) -> Option<&Chunk> {
    slots[usize::from(handle.table)].as_ref()?.table.chunks.get(usize::from(handle.chunk))
}

impl ChunkTables {
    /// Lengths are compared too, since trailing zeros do not change a fingerprint.
    fn holds(&self, handle: ChunkHandle, fingerprint: Checksum, len: u16) -> bool {
        chunk_at(&self.slots, handle)
            .is_some_and(|chunk| (chunk.fingerprint, chunk.len) == (fingerprint, len))
    }

    pub fn contains(&self, fingerprint: Checksum, len: u16) -> bool {
        self.handle_of(fingerprint, len).is_some()
    }

    pub fn handle_of(&self, fingerprint: Checksum, len: u16) -> Option<ChunkHandle> {
        self.handles
            .find(fingerprint.prefix(), |&handle| self.holds(handle, fingerprint, len))
            .copied()
    }

    /// The chunk after `last` in its table, if it is this one.
    pub fn following(
        &self,
        last: Option<ChunkHandle>,
        fingerprint: Checksum,
        len: u16,
    ) -> Option<ChunkHandle> {
        last.map(|last| ChunkHandle { chunk: last.chunk.wrapping_add(1), ..last })
            .filter(|&handle| self.holds(handle, fingerprint, len))
    }

    /// Where a chunk is stored. Of several copies, the one after the last chunk found keeps extents
    /// long. Failing that, a table that resumes where it left off is taken, and then the one that has
    /// best followed the tree's order: if matches were declined before, that is the pack that gathered
    /// them, and not their scattered sources.
    pub fn find(&mut self, fingerprint: Checksum, len: u16, among: Among) -> Option<ChunkLocation> {
        let following = self.following(self.last_found, fingerprint, len);
        let mut best = None;
        for &handle in self.handles.iter_hash(fingerprint.prefix()) {
            if self.holds(handle, fingerprint, len)
                && let Some(slot) = &mut self.slots[usize::from(handle.table)]
                && (among == Among::All || slot.table.pack.is_none())
            {
                let resumes = slot.note_match(handle.chunk);
                let merit =
                    (following == Some(handle), resumes, slot.streak, slot.table.chunks.len());
                if best.is_none_or(|(highest, _)| merit > highest) {
                    best = Some((merit, handle));
                }
            }
        }
        let (_, handle) = best?;
        self.last_found = Some(handle);
        self.clock += 1;
        let Slot { table, last_used, .. } = self.slots[usize::from(handle.table)].as_mut()?;
        *last_used = self.clock;
        let offset = table.chunks[usize::from(handle.chunk)].offset;
        Some(ChunkLocation { stream: table.stream, offset, pack: table.pack })
    }

    /// Adds a table and returns its slot.
    pub fn insert(&mut self, mut table: ChunkTable) -> usize {
        table.chunks.truncate(MAX_CHUNKS_IN_TABLE);
        let count = table.chunks.len();
        let slot = self.slots.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.clock += 1;
        self.slots[slot] = Some(Slot { table, last_used: self.clock, last_match: 0, streak: 0 });
        self.weight += TABLE_WEIGHT;
        (0..count).for_each(|chunk| self.make_findable(slot, chunk));
        slot
    }

    pub fn append(&mut self, slot: usize, chunk: Chunk) {
        if let Some(Slot { table, .. }) = &mut self.slots[slot] {
            table.chunks.push(chunk);
            let last = table.chunks.len() - 1;
            self.make_findable(slot, last);
        }
    }

    fn make_findable(&mut self, slot: usize, chunk: usize) {
        let hash = |&handle: &ChunkHandle| {
            chunk_at(&self.slots, handle).map_or(0, |c| c.fingerprint.prefix())
        };
        let handle = ChunkHandle { table: slot as u16, chunk: chunk as u16 };
        self.handles.insert_unique(hash(&handle), handle, hash);
        self.weight += 1;
    }

    pub fn table_mut(&mut self, slot: usize) -> Option<&mut ChunkTable> {
        self.slots[slot].as_mut().map(|slot| &mut slot.table)
    }

    /// The number of chunks held, and a little for each table.
    pub fn weight(&self) -> usize {
        self.weight
    }

    /// Evicts the least recently used table, and returns its number in the index.
    pub fn evict(&mut self) -> Option<u32> {
        let ages = self.slots.iter().enumerate().filter_map(|(at, slot)| {
            slot.as_ref()
                .filter(|slot| slot.table.indexed.is_some())
                .map(|slot| (slot.last_used, at))
        });
        let (_, at) = ages.min()?;
        let table = self.slots[at].take()?.table;
        for (n, chunk) in table.chunks.iter().enumerate() {
            let handle = ChunkHandle { table: at as u16, chunk: n as u16 };
            if let Ok(entry) = self.handles.find_entry(chunk.fingerprint.prefix(), |&s| s == handle)
            {
                entry.remove();
            }
        }
        self.weight -= TABLE_WEIGHT + table.chunks.len();
        table.indexed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(number: u8, contents: &[u8]) -> ChunkTable {
        let chunk = |(n, content): (usize, &u8)| Chunk {
            fingerprint: Checksum::of(&[*content]),
            offset: n as u32,
            len: 1,
            starts_file: false,
        };
        let chunks = contents.iter().enumerate().map(chunk).collect();
        ChunkTable {
            stream: StreamId([number; 16]),
            pack: None,
            indexed: Some(number.into()),
            chunks,
        }
    }

    fn stream_of(tables: &mut ChunkTables, content: u8) -> Option<u8> {
        tables.find(Checksum::of(&[content]), 1, Among::All).map(|location| location.stream.0[0])
    }

    #[test]
    fn lone_chunks_come_from_the_table_that_has_them_in_order() {
        let mut tables = ChunkTables::default();
        tables.insert(table(1, b"d.c,b;a"));
        tables.insert(table(2, b"abcd"));
        tables.insert(table(3, b"x"));
        let found = b"axbxcxd".map(|content| stream_of(&mut tables, content).unwrap());
        assert_eq!(found, [1, 3, 2, 3, 2, 3, 2]);
    }

    #[test]
    fn a_run_stays_in_its_table_and_the_least_used_table_goes_first() {
        let mut tables = ChunkTables::default();
        tables.insert(table(1, b"ax"));
        tables.insert(table(2, b"bx"));
        let found = b"bxax".map(|content| stream_of(&mut tables, content));
        assert_eq!(found, [Some(2), Some(2), Some(1), Some(1)]);

        assert_eq!(tables.evict(), Some(2));
        assert_eq!(b"bx".map(|content| stream_of(&mut tables, content)), [None, Some(1)]);
        assert_eq!(tables.weight(), TABLE_WEIGHT + 2);
    }
}
