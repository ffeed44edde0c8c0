//! Index compaction. New objects are written before old ones go, and a lost entry costs only
//! some deduplication.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::plan::GcPlan;
use super::repack::unless_damaged;
use super::snapshot::Snapshot;
use crate::error::Result;
use crate::format::index::{IndexEntry, PackOrigin, encode_index};
use crate::format::keys::{IndexKey, Key};
use crate::format::pack::PackId;
use crate::store::{PackTables, Store};

const FULL_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Compacted {
    pub deleted_bytes: u64,
    pub written_bytes: u64,
}

/// Call once `plan` has been carried out.
pub async fn compact(store: &Arc<Store>, snapshot: &Snapshot, plan: &GcPlan) -> Result<Compacted> {
    let exists = |pack: &PackId| snapshot.packs.contains_key(pack) && !plan.packs.contains(pack);
    let mut indexed = BTreeSet::new();
    let (mut replaced, mut entries, mut has_waste) = (Vec::new(), Vec::new(), false);
    for (&key, object) in &snapshot.index {
        let useful: Vec<_> = object
            .iter()
            .filter(|entry| exists(&entry.pack) && indexed.insert(entry.pack))
            .collect();
        let is_wasteful = useful.is_empty() || useful.len() < object.len();
        has_waste |= is_wasteful;
        if is_wasteful || snapshot.size_of(&key.key()) < FULL_BYTES as u64 / 2 {
            replaced.push(key);
            entries.extend(useful.into_iter().cloned());
        }
    }

    let batch = store.batch();
    let unindexed = plan.settled_packs.difference(&indexed);
    let unindexed: Vec<_> = unindexed.map(|&pack| (pack, batch.next_origin())).collect();
    let sample = |(pack, origin): (PackId, PackOrigin)| async move {
        let tables = unless_damaged(store, pack, store.tables(pack, None).await).await?;
        let sample =
            |PackTables { head, chunks }| IndexEntry::sample(&head, pack.nonce, &chunks, origin);
        Ok(tables.map(sample))
    };
    let added: Vec<_> = store.each(unindexed, sample).await?.into_iter().flatten().collect();
    if !has_waste && added.is_empty() && replaced.len() < 2 {
        return Ok(Compacted::default());
    }
    entries.extend(added);
    entries.sort_by_key(|entry| entry.origin);

    let mut written_bytes = 0;
    let mut filled = 0;
    let is_last_of_object = |entry: &IndexEntry| {
        filled = if filled >= FULL_BYTES { 0 } else { filled } + entry.encoded_len();
        filled >= FULL_BYTES
    };
    for object in entries.split_inclusive(is_last_of_object) {
        store.put_index(object).await?;
        written_bytes += encode_index(object).len() as u64;
    }
    let deleted_bytes = replaced.iter().map(|key| snapshot.size_of(&key.key())).sum();
    let delete = |key: IndexKey| async move { store.client().delete(&key.key()).await };
    store.each(replaced, delete).await?;
    Ok(Compacted { deleted_bytes, written_bytes })
}
