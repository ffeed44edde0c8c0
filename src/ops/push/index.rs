//! The store's index in memory: from hooks, which are sampled chunk fingerprints, to their packs.

use std::collections::BTreeSet;

use crate::digest::Checksum;
use crate::format::index::{IndexEntry, PackOrigin};
use crate::format::pack::PackId;

/// A hook and its pack's number share eight bytes. A false match only costs reading a table.
const NUMBER_BITS: u32 = 22;
const NUMBER_MASK: u64 = (1 << NUMBER_BITS) - 1;
const BYTES_PER_HOOK: u64 = 14;
const BYTES_PER_PACK: u64 = 96;

#[derive(Clone, Copy)]
pub struct IndexedPack {
    pub id: PackId,
    pub origin: PackOrigin,
    pub tables_len: u32,
}

/// Packs are numbered in the order in which they were added.
#[derive(Default)]
pub struct HookIndex {
    packs: Vec<IndexedPack>,
    by_origin: BTreeSet<(PackOrigin, u32)>,
    hooks: BTreeSet<u64>,
}

impl HookIndex {
    pub fn memory(&self) -> u64 {
        self.hooks.len() as u64 * BYTES_PER_HOOK + self.packs.len() as u64 * BYTES_PER_PACK
    }

    pub fn pack(&self, number: u32) -> IndexedPack {
        self.packs[number as usize]
    }

    /// Adds a pack unless it is there already, and returns its number.
    pub fn add(&mut self, entry: &IndexEntry) -> u32 {
        let IndexEntry { pack: id, origin, tables_len, .. } = *entry;
        if let Some(number) = self.at(origin).find(|&n| self.pack(n).id == id) {
            return number;
        }
        let number = self.packs.len() as u32;
        self.packs.push(IndexedPack { id, origin, tables_len });
        self.by_origin.insert((origin, number));
        if u64::from(number) <= NUMBER_MASK {
            self.hooks
                .extend(entry.hooks.iter().map(|hook| hook & !NUMBER_MASK | u64::from(number)));
        }
        number
    }

    pub fn pack_count(&self) -> usize {
        self.packs.len()
    }

    /// The packs that probably hold a chunk.
    pub fn hooked_by(&self, fingerprint: Checksum) -> impl Iterator<Item = u32> {
        let hook = fingerprint.prefix();
        self.hooks.range(hook & !NUMBER_MASK..=hook | NUMBER_MASK).map(|h| (h & NUMBER_MASK) as u32)
    }

    /// The packs with this origin. There is more than one after a repack.
    pub fn at(&self, origin: PackOrigin) -> impl Iterator<Item = u32> {
        self.between(origin, origin)
    }

    /// The next `count` packs of the same batch.
    pub fn following(&self, origin: PackOrigin, count: u32) -> impl Iterator<Item = u32> {
        let at = |ahead| PackOrigin { ordinal: origin.ordinal.saturating_add(ahead), ..origin };
        self.between(at(1), at(count))
    }

    /// Every pack of the same batch, the nearest first.
    pub fn siblings(&self, origin: PackOrigin) -> Vec<u32> {
        let at = |ordinal| PackOrigin { ordinal, ..origin };
        let mut siblings: Vec<_> = self.between(at(0), at(u32::MAX)).collect();
        siblings.sort_by_key(|&number| self.pack(number).origin.ordinal.abs_diff(origin.ordinal));
        siblings
    }

    fn between(&self, first: PackOrigin, last: PackOrigin) -> impl Iterator<Item = u32> {
        self.by_origin.range((first, 0)..=(last, u32::MAX)).map(|&(_, number)| number)
    }
}
