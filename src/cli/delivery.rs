//! The flags that say where bytes may come from and how they are put in place.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use clap::Args;

use super::invocation::{Direction, Invocation};
use super::nesting::{nested, path_within};
use super::values::{self, text_variable, variable};
use crate::cache::Cache;
use crate::destination;
use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::fetch::Sources;
use crate::names::Candidate;
use crate::peer::{PeerUrl, Peers};
use crate::prepare::{self, Delivery};
use crate::store::Store;
use crate::text::{shown, size};

#[derive(Args)]
pub struct CacheArgs {
    /// The node's cache folder [env: ONGGI_CACHE]
    #[arg(long, value_name = "DIR")]
    cache: Option<PathBuf>,
    /// Keep the cache within this size, such as 200GiB
    #[arg(long, value_name = "SIZE", value_parser = values::size)]
    cache_max: Option<u64>,
}

#[derive(Args)]
pub struct SourceArgs {
    #[command(flatten)]
    pub cache: CacheArgs,
    /// Other nodes to ask before the store [env: ONGGI_PEERS, ONGGI_PEER_TOKEN]
    #[arg(long, value_name = "URL[,URL]...")]
    peers: Vec<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Delivery")]
pub struct DeliveryArgs {
    #[command(flatten)]
    pub sources: SourceArgs,
    /// Take what bytes it has from a folder that onggi published earlier
    #[arg(long, value_name = "DIR")]
    base_dir: Option<PathBuf>,
    /// Swap out another or a damaged tree that onggi published at the destination
    #[arg(long)]
    replace: bool,
    /// Do not flush to disk; a crash of the machine may then damage the files
    #[arg(long)]
    no_sync: bool,
    /// How long to wait for another process that is preparing the destination
    #[arg(long, value_name = "DURATION", value_parser = values::duration, default_value = "10m")]
    lock_timeout: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    /// Nothing is written anywhere: no lease, and nothing into the cache.
    ReadOnly,
    Full,
}

pub fn peer_token() -> Result<Option<String>> {
    text_variable("ONGGI_PEER_TOKEN")
}

impl CacheArgs {
    fn dir(&self) -> Option<PathBuf> {
        self.cache.clone().or_else(|| variable("ONGGI_CACHE").map(PathBuf::from))
    }

    pub fn require(&self) -> Result<PathBuf> {
        self.dir().ok_or_else(|| {
            Error::invalid("no cache is named").hint("pass --cache DIR or set ONGGI_CACHE")
        })
    }

    pub fn max(&self) -> Option<u64> {
        self.cache_max
    }

    pub fn open(&self, invocation: &Invocation, access: Access) -> Result<Arc<Cache>> {
        match access {
            Access::ReadOnly => Ok(Cache::peek(&invocation.ctx, &self.require()?)),
            Access::Full => Cache::open(&invocation.ctx, &self.require()?, self.cache_max),
        }
    }
}

impl SourceArgs {
    pub fn open(
        &self,
        invocation: &Invocation,
        candidates: &[Candidate],
        access: Access,
    ) -> Result<Arc<Sources>> {
        let ctx = &invocation.ctx;
        let connection = invocation.connection()?;
        let urls = self.peer_urls()?;
        let peers = match urls.is_empty() {
            true => None,
            false => Some(Peers::new(ctx, &urls, peer_token()?)),
        };
        let wants_cache = self.cache.dir().is_some() || self.cache.cache_max.is_some();
        let cache = wants_cache.then(|| self.cache.open(invocation, access)).transpose()?;
        let lease = (access == Access::Full).then(|| candidates.to_vec());
        Ok(Sources::new(ctx, async { Store::open(connection.await?).await }, lease, cache, peers))
    }

    fn peer_urls(&self) -> Result<Vec<PeerUrl>> {
        let lists = match self.peers.is_empty() {
            true => Vec::from_iter(text_variable("ONGGI_PEERS")?),
            false => self.peers.clone(),
        };
        let urls = lists.iter().flat_map(|list| list.split(',')).map(str::trim);
        urls.filter(|url| !url.is_empty()).map(str::parse).collect()
    }
}

/// The store as the only source, under a lease if any candidates are given.
pub fn store_alone(invocation: &Invocation, lease: Option<Vec<Candidate>>) -> Result<Arc<Sources>> {
    let connection = invocation.connection()?;
    Ok(Sources::new(
        &invocation.ctx,
        async { Store::open(connection.await?).await },
        lease,
        None,
        None,
    ))
}

impl DeliveryArgs {
    /// Makes the refusals of a destination that need neither the store nor the cache.
    pub fn precheck(&self, invocation: &Invocation, dest: &Path) -> Result<()> {
        destination::precheck(dest)?;
        for (what, folder) in
            [("store", invocation.store_folder()?), ("cache", self.sources.cache.dir())]
        {
            if let Some(folder) = folder.filter(|folder| path_within(folder, dest).is_some()) {
                return Err(nested(what, &folder, dest));
            }
        }
        Ok(())
    }

    pub fn delivery(&self) -> Delivery {
        let (replace, sync, lock_timeout) = (self.replace, !self.no_sync, self.lock_timeout);
        Delivery {
            destination: destination::Options { replace, sync, lock_timeout },
            base_dir: self.base_dir.clone(),
        }
    }

    /// Delivers the artifact, reports on it, and returns the destination as reported.
    pub async fn deliver(
        &self,
        invocation: &Invocation,
        sources: &Arc<Sources>,
        digest: Digest,
        dest: &Path,
    ) -> Result<String> {
        let directory = destination::absolute(dest)?.to_string_lossy().into_owned();
        let delivered = prepare::deliver(sources, digest, dest, &self.delivery()).await?;
        let report = &invocation.report;
        report.set("ready", &true);
        report.set("directory", &directory);
        invocation.report_stats(Direction::Reading, delivered.logical_bytes);
        let how = if delivered.was_current {
            "already there and verified".into()
        } else {
            origins(invocation)
        };
        let (bytes, seconds) = (size(delivered.logical_bytes), invocation.seconds());
        report.sum_up(format!("ready: {} ({bytes} in {seconds:.1} s; {how})", shown(&directory)));
        Ok(directory)
    }
}

/// Where the run's bytes came from, in words.
pub fn origins(invocation: &Invocation) -> String {
    let traffic = &invocation.ctx.traffic;
    let nearer =
        [(&traffic.base, "an older tree"), (&traffic.cache, "the cache"), (&traffic.peer, "peers")];
    let used = nearer
        .into_iter()
        .filter(|(bytes, _)| bytes.get() > 0)
        .chain([(&traffic.read, "the store")]);
    used.map(|(bytes, source)| format!("{} from {source}", size(bytes.get())))
        .collect::<Vec<_>>()
        .join(", ")
}
