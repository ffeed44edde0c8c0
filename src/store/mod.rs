//! A store: refs, records, packs, leases and marks, and the one procedure by which all writers
//! commit. docs/gc.md gives the invariants and the order of operations that keeps them.

mod batch;
mod commit;
mod lease;
mod marks;
mod packs;
mod records;
mod refs;
mod safety;

use std::collections::BTreeMap;
use std::future::Future;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;

pub use batch::{Batch, IndexObject};
pub use commit::Outcome;
pub use lease::Lease;
pub use marks::Marks;
pub use packs::{BRIDGED_GAP, PACK_BYTES_AT_ONCE, Tables, coalesce, damaged_frame};
pub use records::{REPAIR_HINT, RecordSearch, StoredRecord};
pub use refs::{Found, History, Version, histories_of};
pub use safety::{Safety, Step};

use crate::backend::Client;
use crate::context::Ctx;
use crate::digest::Digest;
use crate::error::{Error, Kind, Result};
use crate::format::keys::{self, Key, MarkKey, RecordKey};
use crate::format::notes::{self, MarkNote};

pub struct Store {
    client: Client,
    /// Marks never change, so each is read once.
    marks_read: Mutex<BTreeMap<MarkKey, Arc<MarkNote>>>,
    /// Where records were last seen. Only a first guess: a miss lists them again.
    records_seen: Mutex<BTreeMap<Digest, Vec<RecordKey>>>,
    #[cfg(test)]
    omitted: Mutex<Option<Step>>,
}

/// A listed object whose key is one of ours.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listed<K> {
    pub id: K,
    pub size: u64,
    pub modified: SystemTime,
}

impl Store {
    pub async fn open(client: Client) -> Result<Arc<Self>> {
        if !has_header(&client).await? {
            let cause = format!("there is no onggi store at {}", client.location());
            return Err(Error::new(Kind::NotFound, cause)
                .hint("check --store or ONGGI_STORE, or push to it first"));
        }
        Ok(Self::on(client))
    }

    /// Opens the store, first making one if the place is empty or absent.
    pub async fn open_or_create(client: Client) -> Result<Arc<Self>> {
        if !has_header(&client).await? {
            if client.is_empty().await? {
                client.put(keys::HEADER, notes::encode_header().into()).await?;
            } else if !has_header(&client).await? {
                // Looked at twice because another push may have made the store meanwhile.
                let cause = format!("{} is neither empty nor an onggi store", client.location());
                return Err(Error::new(Kind::Exists, cause).hint("name a new folder or prefix"));
            }
        }
        Ok(Self::on(client))
    }

    /// For serving frames, which their checksums vouch for: a store that is down, or yet to be
    /// made, will do.
    pub async fn open_unless_down(client: Client, patience: Duration) -> Result<Arc<Self>> {
        let cause = match tokio::time::timeout(patience, Self::open(client.clone())).await {
            Ok(Err(error)) if matches!(error.kind, Kind::Unavailable | Kind::NotFound) => {
                error.cause
            }
            Ok(opened) => return opened,
            Err(_) => format!("{} does not answer", client.location()),
        };
        tracing::warn!("{cause}; starting without it");
        Ok(Self::on(client))
    }

    fn on(client: Client) -> Arc<Self> {
        Arc::new(Self {
            client,
            marks_read: Mutex::default(),
            records_seen: Mutex::default(),
            #[cfg(test)]
            omitted: Mutex::default(),
        })
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn ctx(&self) -> &Ctx {
        self.client.ctx()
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
        let limits = self.ctx().limits;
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
        futures::stream::iter(items).map(call).buffered(self.ctx().limits.connections).try_collect()
    }
}

async fn has_header(client: &Client) -> Result<bool> {
    let Some(header) = client.get(keys::HEADER, notes::MAX_HEADER_BYTES).await? else {
        return Ok(false);
    };
    notes::check_header(&header).map(|()| true).map_err(|error| {
        let error = error.about(format!("{} in {}", keys::HEADER, client.location()));
        match error.kind {
            Kind::Corrupt => error.hint("check --store, or restore that file from any other store"),
            _ => error,
        }
    })
}
