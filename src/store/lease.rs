//! Leases: how a running command asks collectors to leave what it uses alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use futures::FutureExt;
use tokio::time::timeout;

use super::{Step, Store};
use crate::backend::{Body, Client};
use crate::error::{Kind, Result};
use crate::format::keys::{Key, LeaseKey};
use crate::format::notes::{LeaseNote, Note};
use crate::names::Candidate;
use crate::runtime::Task;

const LIVE_SECONDS: u32 = 120;
const PROBE_REPAYS_FROM: u64 = 32 << 20;
const RENEW_EVERY: Duration = Duration::from_secs(30);
/// How long a reader waits for its lease. A store may take no writes and still serve reads.
const READER_PATIENCE: Duration = Duration::from_secs(5);
/// How long a reader tries to delete its lease, which would soon expire anyway.
const READER_RELEASE_PATIENCE: Duration = Duration::from_secs(2);

/// Renewed until it is dropped, and deleted by [`Self::release`] or when the operation ends.
#[must_use]
pub struct Lease {
    object: Arc<LeaseObject>,
    _renewal: Option<Task<()>>,
}

#[derive(Clone, Copy)]
enum Holder {
    Reader,
    Writer { upload_bytes: u64 },
}

struct LeaseObject {
    client: Client,
    key: String,
    holder: Holder,
    may_exist: AtomicBool,
}

impl Store {
    /// Takes a lease. Where none can be written, the grace period is all that protects the run.
    pub async fn lease(&self, holds: Vec<Candidate>) -> Result<Lease> {
        self.lease_to_upload(holds, 0).await
    }

    /// The same for a run that may upload `bytes`. The lease serves to probe the store, because
    /// nothing is left over if the probe lands.
    pub async fn lease_to_upload(&self, holds: Vec<Candidate>, bytes: u64) -> Result<Lease> {
        self.take_lease(holds, Holder::Writer { upload_bytes: bytes }).await
    }

    /// The same for a run that only reads, and so goes on if the lease fails or takes long.
    pub async fn lease_to_read(&self, holds: Vec<Candidate>) -> Result<Lease> {
        self.take_lease(holds, Holder::Reader).await
    }

    /// A shortened digest that names nothing has nothing to hold, and is for selection to report.
    async fn with_whole_digests(&self, holds: Vec<Candidate>) -> Result<Vec<Candidate>> {
        let mut whole = Vec::new();
        for hold in holds {
            match self.expand_prefixes(vec![hold]).await {
                Err(error) if error.kind == Kind::NotFound => {}
                expanded => whole.extend(expanded?),
            }
        }
        Ok(whole)
    }

    async fn take_lease(&self, holds: Vec<Candidate>, holder: Holder) -> Result<Lease> {
        let object = Arc::new(LeaseObject {
            client: self.client.clone(),
            key: LeaseKey(self.op().nonce()).key(),
            holder,
            may_exist: self.performs(Step::TakeLease).into(),
        });
        if !object.may_exist.load(Relaxed) {
            return Ok(Lease { object, _renewal: None });
        }
        let note = LeaseNote::new(LIVE_SECONDS, self.with_whole_digests(holds).await?);
        let first_write = object.clone().create(note.encode().into()).boxed().shared();
        let (leftover, unanswered) = (object.clone(), first_write.clone());
        self.op().on_cleanup(holder.briefly(async move {
            // Cancelled while the write was under way, which may land after a deletion.
            if unanswered.peek().is_none() {
                let _ = futures::join!(unanswered, leftover.client.delete(&leftover.key));
            }
            leftover.delete().await;
        }));
        let outcome = match holder {
            Holder::Reader => timeout(READER_PATIENCE, first_write.clone()).await.ok(),
            Holder::Writer { .. } => Some(first_write.clone().await),
        };
        let trouble = match (outcome, holder) {
            (Some(Ok(())), _) => None,
            (Some(Err(error)), _) if matches!(error.kind, Kind::Denied | Kind::NoSpace) => {
                tracing::debug!("going on without a lease: {}", error.cause);
                object.may_exist.store(false, Relaxed);
                return Ok(Lease { object, _renewal: None });
            }
            (Some(Err(error)), Holder::Writer { .. }) => return Err(error),
            (Some(Err(error)), Holder::Reader) => Some(error.cause),
            (None, _) => Some(format!("{} is not taking writes", self.client.location())),
        };
        if let Some(cause) = trouble {
            tracing::warn!(
                "{cause}; reading without a lease, so only gc's grace period protects this run"
            );
        }
        let renewed = object.clone();
        let renewal = Task::spawn(async move {
            // A write that was not waited for goes on, and protects the rest of the run if it lands.
            if first_write.await.is_ok() {
                renewed.renew(note).await;
            }
        });
        Ok(Lease { object, _renewal: Some(renewal) })
    }
}

impl Holder {
    async fn briefly(self, release: impl Future<Output = ()>) {
        match self {
            Self::Reader => drop(timeout(READER_RELEASE_PATIENCE, release).await),
            Self::Writer { .. } => release.await,
        }
    }
}

impl Lease {
    pub async fn release(self) {
        drop(self._renewal);
        self.object.holder.briefly(self.object.delete()).await;
    }
}

impl LeaseObject {
    async fn create(self: Arc<Self>, note: Body) -> Result<()> {
        if matches!(self.holder, Holder::Writer { upload_bytes: PROBE_REPAYS_FROM.. }) {
            self.client.probe(&self.key, note.clone()).await;
        }
        self.client.put_lease(&self.key, note).await
    }

    async fn renew(self: Arc<Self>, mut note: LeaseNote) {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            if let Err(error) = self.rewrite(&mut note).await {
                tracing::warn!("cannot renew the lease: {}", error.cause);
            }
        }
    }

    async fn rewrite(&self, note: &mut LeaseNote) -> Result<()> {
        // Rewriting loses the time of the first write, so carry it over, by the store's clock.
        if note.began.is_none() {
            let first = self.client.stat(&self.key).await?;
            let since_epoch =
                first.and_then(|first| first.modified.duration_since(UNIX_EPOCH).ok());
            note.began = since_epoch.map(|time| time.as_secs());
        }
        self.client.put_lease(&self.key, note.encode().into()).await
    }

    async fn delete(&self) {
        if self.may_exist.load(Relaxed) {
            match self.client.delete(&self.key).await {
                Ok(()) => self.may_exist.store(false, Relaxed),
                Err(error) => tracing::debug!("leaving the lease to expire: {}", error.cause),
            }
        }
    }
}
