//! A store: refs, records, packs, leases and marks, and the one procedure by which all writers
//! commit. docs/gc.md gives the invariants and the order of operations that keeps them.

mod batch;
mod commit;
mod handle;
mod lease;
mod marks;
mod packs;
mod pins;
mod records;
mod refs;
mod safety;
mod signatures;

use std::collections::BTreeMap;
use std::future::Future;
use std::sync::Arc;
use std::time::SystemTime;

use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

pub use batch::{Batch, IndexObject};
pub use commit::CommitOutcome;
pub use handle::StoreHandle;
pub use lease::Lease;
pub use marks::Marks;
pub use packs::{BRIDGED_GAP, PACK_BYTES_AT_ONCE, PackTables, coalesce, damaged_frame};
pub use records::{REPAIR_HINT, RecordSearch, StoredRecord};
pub use refs::{Found, History, Version, histories_of};
pub use safety::{Safety, Step};

use crate::backend::Client;
use crate::digest::Digest;
use crate::error::Result;
use crate::format::keys::{Key, MarkKey, RecordKey};
use crate::format::notes::MarkNote;
use crate::runtime::Operation;

/// One operation's view of a store. What it remembers ends with the operation.
pub struct Store {
    client: Client,
    /// Marks never change, so each is read once.
    marks_read: Mutex<BTreeMap<MarkKey, Arc<MarkNote>>>,
    /// Where records were last seen. Only a first guess: a miss lists them again.
    records_seen: Mutex<BTreeMap<Digest, Vec<RecordKey>>>,
    safety: Safety,
}

/// A listed object whose key is one of ours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed<K> {
    pub id: K,
    pub size: u64,
    pub modified: SystemTime,
}

impl Store {
    fn on(client: Client, safety: Safety) -> Arc<Self> {
        Arc::new(Self {
            client,
            marks_read: Mutex::default(),
            records_seen: Mutex::default(),
            safety,
        })
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn op(&self) -> &Operation {
        self.client.op()
    }

    /// Our keys of one kind that start with `prefix`, sorted.
    pub async fn list<K: Key>(&self, prefix: &str) -> Result<Vec<Listed<K>>> {
        let objects = self.client.list(prefix).await?.into_iter();
        Ok(objects
            .filter_map(|o| {
                Some(Listed { id: K::parse(&o.key)?, size: o.size, modified: o.modified })
            })
            .collect())
    }

    /// How many objects of these sizes to work on at once, so as to hold about `bytes` at most.
    pub fn at_once(&self, bytes: u64, sizes: impl Iterator<Item = u64>) -> usize {
        let limits = self.op().limits();
        let largest = sizes.max().unwrap_or_default().max(1);
        (limits.budget(bytes, 4) / largest).clamp(1, limits.connections as u64) as usize
    }

    /// Runs `call` on every item, as many at once as there are connections, keeping the order.
    pub fn each<I, T, F, C>(
        &self,
        items: I,
        call: C,
    ) -> impl Future<Output = Result<Vec<T>>> + use<I, T, F, C>
    where
        I: IntoIterator,
        C: FnMut(I::Item) -> F,
        F: Future<Output = Result<T>>,
    {
        futures::stream::iter(items)
            .map(call)
            .buffered(self.op().limits().connections)
            .try_collect()
    }
}
