//! Leases: how a running command asks collectors to leave what it uses alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, UNIX_EPOCH};

use futures::FutureExt;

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

/// Renewed until it is dropped, and deleted by [`Self::release`] or when the operation ends.
#[must_use]
pub struct Lease {
    object: Arc<LeaseObject>,
    _renewal: Option<Task<()>>,
}

struct LeaseObject {
    client: Client,
    key: String,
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
        let object = Arc::new(LeaseObject {
            client: self.client.clone(),
            key: LeaseKey(self.op().nonce()).key(),
            may_exist: self.performs(Step::TakeLease).into(),
        });
        if !object.may_exist.load(Relaxed) {
            return Ok(Lease { object, _renewal: None });
        }
        let note = LeaseNote { seconds: LIVE_SECONDS, began: None, holds };
        let first_write = object.clone().create(note.encode().into(), bytes).boxed().shared();
        let (leftover, unanswered) = (object.clone(), first_write.clone());
        self.op().on_cleanup(async move {
            // Cancelled while the write was under way, which may land after a deletion.
            if unanswered.peek().is_none() {
                let _ = futures::join!(unanswered, leftover.client.delete(&leftover.key));
            }
            leftover.delete().await;
        });
        match first_write.await {
            Ok(()) => Ok(Lease { _renewal: Some(Task::spawn(object.clone().renew(note))), object }),
            Err(error) if matches!(error.kind, Kind::Denied | Kind::NoSpace) => {
                tracing::debug!("going on without a lease: {}", error.cause);
                object.may_exist.store(false, Relaxed);
                Ok(Lease { object, _renewal: None })
            }
            Err(error) => Err(error),
        }
    }
}

impl Lease {
    pub async fn release(self) {
        drop(self._renewal);
        self.object.delete().await;
    }
}

impl LeaseObject {
    async fn create(self: Arc<Self>, note: Body, upload_bytes: u64) -> Result<()> {
        if upload_bytes >= PROBE_REPAYS_FROM {
            self.client.probe(&self.key, note.clone()).await;
        }
        self.client.put(&self.key, note).await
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
        self.client.put(&self.key, note.encode().into()).await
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
