//! Indexing the packs that an interrupted copy sent and did not index. A push finds only packs that
//! the index names, and would send their bytes again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::error::Result;
use crate::format::index::{IndexEntry, PackOrigin};
use crate::format::keys::{self, IndexKey};
use crate::format::pack::PackId;
use crate::store::{Batch, PackTables, Store};

const OBJECTS_AT_ONCE: usize = 16;
const MOST_ABSORBED: usize = 256;

pub struct MissingEntries {
    store: Arc<Store>,
    /// With those that have been found missing, so that each gets one entry.
    indexed: OnceCell<Mutex<BTreeSet<PackId>>>,
    missing: Mutex<BTreeMap<PackId, IndexEntry>>,
}

impl MissingEntries {
    pub fn new(store: &Arc<Store>) -> Self {
        Self { store: store.clone(), indexed: OnceCell::new(), missing: Mutex::default() }
    }

    /// Takes note of a pack that the target had. The first call reads the index.
    pub async fn check(&self, id: PackId, tables: &PackTables, batch: &Batch) -> Result<()> {
        let indexed = self.indexed.get_or_try_init(|| self.read_index(batch).map_ok(Mutex::new));
        if indexed.await?.lock().insert(id) {
            let origin = PackOrigin::default();
            let entry = IndexEntry::sample(&tables.head, id.nonce, &tables.chunks, origin);
            self.missing.lock().insert(id, entry);
        }
        Ok(())
    }

    /// Makes the pack the next one of `batch`, if it lacks an entry.
    pub fn supply(&self, id: PackId, batch: &Batch) {
        if let Some(entry) = self.missing.lock().remove(&id) {
            batch.adopt(IndexEntry { origin: batch.next_origin(), ..entry });
        }
    }

    /// An object that is missed only leads to a second entry, which gc removes. Small ones are
    /// merged, so that a mirror which is never collected does not gain one for every run.
    async fn read_index(&self, batch: &Batch) -> Result<BTreeSet<PackId>> {
        let listed = self.store.list::<IndexKey>(keys::INDEX).await?;
        let mut objects =
            stream::iter(listed).map(|it| self.store.read_index(it.id)).buffered(OBJECTS_AT_ONCE);
        let (mut indexed, mut small) = (BTreeSet::new(), Vec::new());
        while let Some(object) = objects.try_next().await? {
            indexed.extend(object.iter().flat_map(|it| &it.entries).map(|entry| entry.pack));
            small.extend(object.filter(|it| it.is_small() && small.len() < MOST_ABSORBED));
        }
        batch.absorb(small).await;
        Ok(indexed)
    }
}
