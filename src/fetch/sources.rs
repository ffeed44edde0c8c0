//! The places that bytes can come from. The store is opened only when something is needed from it,
//! so that a warm cache works while the store is down.

use std::collections::BTreeSet;
use std::future::Future;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use tokio::sync::Semaphore;

use crate::cache::{Cache, Pin};
use crate::context::Ctx;
use crate::digest::Digest;
use crate::error::Result;
use crate::format::manifest::Manifest;
use crate::format::record::Record;
use crate::names::{Artifact, Candidate};
use crate::peer::Peers;
use crate::store::{Lease, Store};

type Opened = (Arc<Store>, Arc<Option<Lease>>);

pub struct Sources {
    ctx: Ctx,
    store: Shared<BoxFuture<'static, Result<Opened>>>,
    pub(super) cache: Option<Arc<Cache>>,
    pub(super) peers: Option<Arc<Peers>>,
    pub(super) connections: Semaphore,
}

impl Sources {
    /// With `lease`, one that holds those candidates is taken as soon as the store is open, and
    /// kept for as long as the sources are.
    pub fn new(
        ctx: &Ctx,
        open: impl Future<Output = Result<Arc<Store>>> + Send + 'static,
        lease: Option<Vec<Candidate>>,
        cache: Option<Arc<Cache>>,
        peers: Option<Arc<Peers>>,
    ) -> Arc<Self> {
        let opened = async move {
            let store = open.await?;
            let lease = match lease {
                Some(holds) => Some(store.lease(holds).await?),
                None => None,
            };
            Ok((store, Arc::new(lease)))
        };
        let connections = Semaphore::new(ctx.limits.connections);
        Arc::new(Self {
            ctx: ctx.clone(),
            store: opened.boxed().shared(),
            cache,
            peers,
            connections,
        })
    }

    pub fn ctx(&self) -> &Ctx {
        &self.ctx
    }

    pub fn cache(&self) -> Option<&Arc<Cache>> {
        self.cache.as_ref()
    }

    pub async fn store(&self) -> Result<Arc<Store>> {
        self.store.clone().await.map(|(store, _)| store)
    }

    /// A digest does not open the store.
    pub async fn resolve(&self, artifact: &Artifact) -> Result<Digest> {
        match artifact {
            Artifact::Digest(digest) => Ok(*digest),
            Artifact::Ref(_) => self.store().await?.resolve(artifact).await,
        }
    }

    /// Runs blocking work on the cache, if there is one.
    pub async fn on_cache<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Arc<Cache>) -> T + Send + 'static,
    ) -> Option<T> {
        let cache = self.cache.clone()?;
        Some(self.ctx.cpu.run(move || work(&cache)).await)
    }

    pub async fn manifest(&self, digest: Digest) -> Result<Arc<Manifest>> {
        if let Some(cached) = self.on_cache(move |cache| cache.manifest(digest)).await.flatten() {
            return Ok(cached);
        }
        let manifest = self.store().await?.manifest(digest).await?;
        let kept = manifest.clone();
        self.on_cache(move |cache| cache.keep_manifest(&kept)).await;
        Ok(manifest)
    }

    /// A record of `digest`. One from the cache may name packs that have since been replaced.
    pub async fn record(&self, digest: Digest) -> Result<Arc<Record>> {
        if let Some(cached) = self.on_cache(move |cache| cache.record(digest)).await.flatten() {
            return Ok(Arc::new(cached));
        }
        let record = self.store().await?.record(digest).await?.record;
        self.remember(&record).await;
        Ok(record)
    }

    pub(super) async fn remember(&self, record: &Arc<Record>) {
        let record = record.clone();
        self.on_cache(move |cache| cache.keep_record(&record)).await;
    }

    pub async fn pin(&self, records: &[Arc<Record>]) -> Option<Pin> {
        let streams = records.iter().flat_map(|record| &record.recipe.streams);
        let streams: BTreeSet<_> = streams.map(|stream| stream.id).collect();
        self.on_cache(move |cache| cache.pin(streams.into_iter())).await
    }
}
