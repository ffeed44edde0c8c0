//! What every command has: the shared flags, the way to the store, and the report.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use futures::FutureExt;
use futures::future::BoxFuture;
use serde::Serialize;

use super::args::Global;
use super::report::Report;
use super::values::{text_variable, variable};
use crate::backend::{Client, Location, connect};
use crate::context::Ctx;
use crate::error::{Error, Result};
use crate::store::Store;

pub struct Invocation {
    pub ctx: Ctx,
    pub global: Global,
    pub report: Report,
    started: Instant,
    stats: OnceLock<(Direction, u64)>,
}

/// Which way a command moves bytes, and so which counts its `stats` has.
#[derive(Clone, Copy)]
pub enum Direction {
    Reading,
    Writing,
    Both,
}

#[derive(Serialize)]
struct Stats {
    logical_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    written_bytes: Option<u64>,
    #[serde(flatten)]
    reading: Option<ReadStats>,
    metadata_bytes: u64,
    requests: u64,
    seconds: f64,
}

#[derive(Serialize)]
struct ReadStats {
    read_bytes: u64,
    cache_bytes: u64,
    peer_bytes: u64,
    base_bytes: u64,
}

impl Invocation {
    pub fn new(ctx: Ctx, global: Global, report: Report) -> Self {
        Self { ctx, global, report, started: Instant::now(), stats: OnceLock::new() }
    }

    /// The store that the flag or the environment names, if either does.
    fn named_store(&self) -> Result<Option<Location>> {
        let text = match &self.global.store {
            Some(text) => Some(text.clone()),
            None => text_variable("ONGGI_STORE")?,
        };
        text.map(|text| text.parse()).transpose()
    }

    /// Where the store is, if it is a folder.
    pub fn store_folder(&self) -> Result<Option<PathBuf>> {
        Ok(match self.named_store()? {
            Some(Location::Folder(folder)) => Some(folder),
            Some(_) => None,
            None => default_folder(),
        })
    }

    /// Checks the store's name now, and connects when the future is awaited.
    pub fn connection(&self) -> Result<BoxFuture<'static, Result<Client>>> {
        let (named, anonymous, ctx) =
            (self.named_store()?, self.global.no_sign_request, self.ctx.clone());
        Ok(async move { connect(&named.map_or_else(default_store, Ok)?, anonymous, &ctx).await }
            .boxed())
    }

    pub async fn store(&self) -> Result<Arc<Store>> {
        Store::open(self.connection()?.await?).await
    }

    /// Runs work that may block for long, such as reading standard input, without delaying a signal.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        self.ctx.cpu.run(work).await
    }

    pub fn seconds(&self) -> f64 {
        self.started.elapsed().as_millis() as f64 / 1000.0
    }

    /// Adds `stats` to the report. They are counted at the very end, so that they miss no request.
    pub fn report_stats(&self, direction: Direction, logical_bytes: u64) {
        let _ = self.stats.set((direction, logical_bytes));
    }

    pub fn stamp_stats(&self) {
        let Some(&(direction, logical_bytes)) = self.stats.get() else { return };
        let traffic = &self.ctx.traffic;
        let reading = ReadStats {
            read_bytes: traffic.read.get(),
            cache_bytes: traffic.cache.get(),
            peer_bytes: traffic.peer.get(),
            base_bytes: traffic.base.get(),
        };
        let stats = Stats {
            logical_bytes,
            written_bytes: (!matches!(direction, Direction::Reading))
                .then(|| traffic.written.get()),
            reading: (!matches!(direction, Direction::Writing)).then_some(reading),
            metadata_bytes: traffic.metadata.get(),
            requests: traffic.requests.get(),
            seconds: self.seconds(),
        };
        self.report.set("stats", &stats);
    }
}

fn default_folder() -> Option<PathBuf> {
    let data_home = variable("XDG_DATA_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let data_home =
        data_home.or_else(|| Some(PathBuf::from(variable("HOME")?).join(".local/share")));
    Some(data_home?.join("onggi/store"))
}

fn default_store() -> Result<Location> {
    let store = default_folder().map(Location::Folder).ok_or_else(|| {
        Error::invalid("no store is named, and there is no home folder for the default one")
            .hint("pass --store or set ONGGI_STORE")
    })?;
    tracing::info!("using the default store {store}; pass --store or set ONGGI_STORE for another");
    Ok(store)
}
