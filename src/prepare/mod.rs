//! `prepare`: choose an artifact and deliver it. `pull` and `prefetch` are its shorter forms.

mod select;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

pub use select::{Rejected, Request, Selection, resolve, select};

use crate::destination::{self, Claim, Preview, Published};
use crate::diff;
use crate::digest::Digest;
use crate::error::{Kind, Result};
use crate::fetch::{self, Base, Files, Job, Output, Sources};
use crate::format::record::Record;
use crate::text::shown;

#[derive(Clone, Debug)]
pub struct Delivery {
    pub destination: destination::Options,
    pub base_dir: Option<PathBuf>,
}

/// What a real run would do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Plan {
    pub fetch_bytes: u64,
    pub disk_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivered {
    pub logical_bytes: u64,
    /// The destination already held the artifact.
    pub was_current: bool,
}

pub async fn deliver(
    sources: &Arc<Sources>,
    digest: Digest,
    dest: &Path,
    delivery: &Delivery,
) -> Result<Delivered> {
    let (ctx, options) = (sources.ctx(), &delivery.destination);
    let record = sources.record(digest).await?;
    let logical_bytes = record.manifest.logical_bytes();
    let claim = || destination::claim(ctx, dest, &record.manifest, options);
    let claimed = match claim().await {
        // It may be the cache that fills the disk.
        Err(error) if error.kind == Kind::NoSpace && sources.cache().is_some() => {
            leave_room(sources, &record, dest).await?;
            claim().await?
        }
        other => other?,
    };
    let Claim::Staging(staging) = claimed else {
        return Ok(Delivered { logical_bytes, was_current: true });
    };
    leave_room(sources, &record, dest).await?;

    let dest = destination::absolute(dest)?;
    let files = Files::new(staging.root(), &dest, &record.manifest, &ctx.limits, options.sync);
    let files = Arc::new(files);
    let job = Job {
        output: Some(Output::new(&record, files.clone(), Output::all_spans(&record))),
        bases: bases(sources, &record, delivery, staging.old().cloned()).await,
        exhaustive: false,
    };
    let fetched = fetch::fetch(sources, record.clone(), &job).await;
    let record = fetched.map_err(|error| staging.explain(error, &record.manifest))?;
    drop(job);
    let finished = ctx.cpu.run(move || files.finish()).await;
    finished.map_err(|error| staging.explain(error, &record.manifest))?;
    staging.publish(&record).await?;
    sources.on_cache(|cache| cache.trim()).await;
    Ok(Delivered { logical_bytes, was_current: false })
}

/// Has the cache give way to the destination, evicting what this artifact needs last.
async fn leave_room(sources: &Sources, record: &Arc<Record>, dest: &Path) -> Result<()> {
    let (record, dest) = (record.clone(), destination::absolute(dest)?);
    let reserving = sources.on_cache(move |cache| {
        record.recipe.streams.iter().for_each(|stream| cache.touch(stream.id));
        if let Some(folder) = dest.ancestors().find(|folder| folder.is_dir()) {
            cache.reserve(folder, record.manifest.logical_bytes());
        }
    });
    reserving.await;
    Ok(())
}

/// Fails as [`deliver`] would for `dest`, and writes nothing.
pub async fn plan(
    sources: &Arc<Sources>,
    digest: Digest,
    dest: Option<&Path>,
    delivery: &Delivery,
) -> Result<Plan> {
    let record = sources.record(digest).await?;
    let preview = match dest {
        Some(dest) => {
            destination::preview(sources.ctx(), dest, &record.manifest, &delivery.destination)
                .await?
        }
        None => Preview::Needed { old: None },
    };
    let Preview::Needed { old } = preview else { return Ok(Plan::default()) };
    let bases = bases(sources, &record, delivery, old).await;
    let plans: Vec<_> = bases.into_iter().map(|base| base.plan).collect();
    let fetch_bytes = fetch::fetch_bytes(sources, &record, &plans).await?;
    Ok(Plan { fetch_bytes, disk_bytes: record.manifest.logical_bytes() })
}

/// Fills the cache. Returns the size of the artifacts' files, and whether the cache holds them all.
pub async fn prefetch(sources: &Arc<Sources>, digests: &[Digest]) -> Result<(u64, bool)> {
    let mut records = Vec::new();
    for &digest in digests {
        records.push(sources.record(digest).await?);
    }
    // So that no artifact evicts another that was asked for.
    let pin = sources.pin(&records).await;
    for record in &mut records {
        *record = fetch::fetch(sources, record.clone(), &Job::default()).await?;
    }
    drop(pin);
    sources.on_cache(|cache| cache.trim()).await;
    let mut is_complete = true;
    for record in &records {
        is_complete = is_complete && fetch::cache_holds(sources, record).await;
    }
    Ok((records.iter().map(|record| record.manifest.logical_bytes()).sum(), is_complete))
}

/// The tree being replaced and `--base-dir`, where they can be used.
async fn bases(
    sources: &Sources,
    record: &Arc<Record>,
    delivery: &Delivery,
    old: Option<Published>,
) -> Vec<Base> {
    let (record, base_dir) = (record.clone(), delivery.base_dir.clone());
    let find = move || {
        let named = base_dir.and_then(|dir| {
            destination::published(&dir).or_else(|| {
                tracing::warn!(
                    "not using --base-dir {}: onggi did not publish it there",
                    shown(dir.display())
                );
                None
            })
        });
        let base =
            |tree: Published| Base { plan: Arc::new(diff::plan(&tree.record, &record)), tree };
        old.into_iter().chain(named).map(base).collect()
    };
    sources.ctx().cpu.run(find).await
}
