//! Putting one artifact into a destination, or working out what that would take.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use super::nesting::{nested, path_within};
use crate::diff;
use crate::digest::Digest;
use crate::error::{Kind, Result};
use crate::fetch::{self, Base, FetchJob, Fetcher, Output};
use crate::format::record::Record;
use crate::node::cache::Reservation;
use crate::node::destination::{self, Acquired, Preview, Published};
use crate::node::writer::{TreeWriter, space_needed};
use crate::text::escaped;

#[derive(Clone, Debug, Default)]
pub struct DeliveryOptions {
    pub destination: destination::PublishOptions,
    pub base_dir: Option<PathBuf>,
}

/// What a real run would do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Plan {
    pub fetch_bytes: u64,
    pub disk_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivered {
    pub manifest: Digest,
    /// The destination, as an absolute path.
    pub directory: PathBuf,
    pub logical_bytes: u64,
    /// The destination already held the artifact.
    pub was_current: bool,
}

/// Makes the refusals of a destination that hold whatever the artifact is. `keep_outside` names the
/// local folders, such as the store and the cache, that replacing it must not take away.
pub fn precheck(dest: &Path, keep_outside: &[(&str, Option<PathBuf>)]) -> Result<()> {
    destination::precheck(dest)?;
    for (what, folder) in keep_outside {
        if let Some(folder) = folder.as_ref().filter(|folder| path_within(folder, dest).is_some()) {
            return Err(nested(what, folder, dest));
        }
    }
    Ok(())
}

pub async fn deliver(
    fetcher: &Arc<Fetcher>,
    digest: Digest,
    dest: &Path,
    delivery: &DeliveryOptions,
) -> Result<Delivered> {
    let (op, options) = (fetcher.op(), &delivery.destination);
    let record = fetcher.record(digest).await?;
    let (directory, logical_bytes) =
        (destination::absolute(dest)?, record.manifest.logical_bytes());
    let delivered = |was_current| Delivered {
        manifest: digest,
        directory: directory.clone(),
        logical_bytes,
        was_current,
    };
    let acquire = || destination::acquire(op, dest, &record.manifest, options);
    let claimed = match acquire().await {
        // It may be the cache that fills the disk.
        Err(error) if error.kind == Kind::NoSpace && fetcher.cache().is_some() => {
            let _reservation = reserve_disk(fetcher, &record, &directory).await;
            acquire().await?
        }
        other => other?,
    };
    let Acquired::Staging(staging) = claimed else {
        return Ok(delivered(true));
    };
    let reservation = reserve_disk(fetcher, &record, &directory).await;

    let files =
        TreeWriter::new(staging.root(), &directory, &record.manifest, op.runtime(), options.sync);
    let files = Arc::new(files.with_reservation(reservation));
    let job = FetchJob {
        output: Some(Output::new(&record, files.clone(), Output::all_spans(&record))),
        bases: bases(fetcher, &record, delivery, staging.old().cloned()).await,
        ..FetchJob::default()
    };
    let fetched = fetch::fetch(fetcher, record.clone(), &job).await;
    let record = fetched.map_err(|error| staging.explain(error, &record.manifest))?;
    drop(job);
    let finished = op.disk().run(move || files.finish()).await;
    finished.map_err(|error| staging.explain(error, &record.manifest))?;
    staging.publish(&record).await?;
    fetcher.maintain_cache(|cache| cache.trim()).await;
    Ok(delivered(false))
}

/// Has the cache give way to the destination, evicting what this artifact needs last.
async fn reserve_disk(fetcher: &Fetcher, record: &Arc<Record>, dest: &Path) -> Option<Reservation> {
    let (record, dest) = (record.clone(), dest.to_owned());
    let reserving = fetcher.maintain_cache(move |cache| {
        record.recipe.streams.iter().for_each(|stream| cache.touch(stream.id));
        let folder = dest.ancestors().find(|folder| folder.is_dir())?;
        cache.reserve(folder, space_needed(&record.manifest))
    });
    reserving.await.flatten()
}

/// Fails as [`deliver`] would for `dest`, and writes nothing.
pub async fn plan(
    fetcher: &Arc<Fetcher>,
    digest: Digest,
    dest: Option<&Path>,
    delivery: &DeliveryOptions,
) -> Result<Plan> {
    let record = fetcher.record(digest).await?;
    let preview = match dest {
        Some(dest) => {
            destination::preview(fetcher.op(), dest, &record.manifest, &delivery.destination)
                .await?
        }
        None => Preview::Needed { old: None },
    };
    let Preview::Needed { old } = preview else { return Ok(Plan::default()) };
    let bases = bases(fetcher, &record, delivery, old).await;
    let plans: Vec<_> = bases.into_iter().map(|base| base.plan).collect();
    let fetch_bytes = fetch::fetch_bytes(fetcher, &record, &plans).await?;
    Ok(Plan { fetch_bytes, disk_bytes: record.manifest.logical_bytes() })
}

/// The tree being replaced and `--base-dir`, where they can be used.
async fn bases(
    fetcher: &Fetcher,
    record: &Arc<Record>,
    delivery: &DeliveryOptions,
    old: Option<Published>,
) -> Vec<Base> {
    let (record, base_dir) = (record.clone(), delivery.base_dir.clone());
    let find = move || {
        let named = base_dir.and_then(|dir| {
            destination::published(&dir).or_else(|| {
                tracing::warn!(
                    "not using --base-dir {}: onggi did not publish it there",
                    escaped(dir.display())
                );
                None
            })
        });
        let base =
            |tree: Published| Base { plan: Arc::new(diff::plan(&tree.record, &record)), tree };
        old.into_iter().chain(named).map(base).collect()
    };
    fetcher.op().cpu().run(find).await
}
