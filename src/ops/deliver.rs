//! Putting one artifact into a destination, or working out what that would take.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use super::bases::{self, Reuse};
use super::nesting::{nested, path_within};
use crate::digest::Digest;
use crate::disk::Space;
use crate::error::{Kind, Result};
use crate::fetch::{self, FetchJob, Fetcher, Include, Output, Subset};
use crate::format::manifest::Manifest;
use crate::format::receipt::SubsetOf;
use crate::format::record::Record;
use crate::node::cache::Reservation;
use crate::node::destination::{self, Acquired, Preview, Staging, WantedTree};
use crate::node::writer::{TreeWriter, space_needed};
use crate::runtime::Operation;

#[derive(Clone, Debug, Default)]
pub struct DeliveryOptions {
    pub destination: destination::PublishOptions,
    pub base_dir: Option<PathBuf>,
    /// Take the tree at `base_dir` away, and edit its files into the new ones.
    pub consume_base: bool,
    pub include: Include,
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
    /// Whether the base has gone, if it was to be consumed.
    pub base_consumed: Option<bool>,
    /// The patterns, if they left anything out.
    pub include: Option<Vec<String>>,
}

/// Makes the refusals of a destination that hold whatever the artifact is. `keep_outside` names the
/// local folders, such as the store and the cache, that replacing it or consuming the base must not
/// take away.
pub fn precheck(
    dest: &Path,
    options: &DeliveryOptions,
    keep_outside: &[(&str, Option<PathBuf>)],
) -> Result<()> {
    destination::precheck(dest, &options.destination)?;
    let consumed = options.base_dir.as_deref().filter(|_| options.consume_base);
    for outer in [dest].into_iter().chain(consumed) {
        for (what, folder) in keep_outside {
            if let Some(folder) = folder.as_ref().filter(|it| path_within(it, outer).is_some()) {
                return Err(nested(what, folder, outer));
            }
        }
    }
    let is_above = |base: &&Path| path_within(dest, base).is_some_and(|way| way != Path::new(""));
    consumed.filter(is_above).map_or(Ok(()), |base| Err(nested("destination", dest, base)))
}

/// The manifest of the artifact that onggi delivered to `dest`, from its receipt.
pub async fn manifest_at(op: &Operation, dest: &Path) -> Option<Arc<Manifest>> {
    let dest = dest.to_owned();
    op.disk().run(move || Some(destination::receipt_of(&dest)?.artifact().clone())).await
}

/// Makes `dest` an empty folder, and returns its absolute path. What is there is refused, or with
/// `replace` removed, as a delivery would.
pub async fn leave_empty(
    op: &Operation,
    dest: &Path,
    delivery: &DeliveryOptions,
) -> Result<PathBuf> {
    destination::leave_empty(op, dest, &delivery.destination).await?;
    destination::absolute(dest)
}

/// Fails as [`leave_empty`] would, and writes nothing.
pub async fn preview_empty(op: &Operation, dest: &Path, delivery: &DeliveryOptions) -> Result<()> {
    destination::preview_empty(op, dest, &delivery.destination).await
}

/// A destination that is already right is a success without the store.
pub async fn deliver(
    fetcher: &Arc<Fetcher>,
    digest: Digest,
    dest: &Path,
    delivery: &DeliveryOptions,
) -> Result<Delivered> {
    let (op, directory) = (fetcher.op(), destination::absolute(dest)?);
    let Goal { subset, tree, record } = Goal::of(fetcher, digest, Some(dest), delivery).await?;
    let consumable = bases::consumable_space(op, delivery).await;
    let acquire = |reclaimable| {
        destination::acquire(op, dest, &tree, &delivery.destination, consumable + reclaimable)
    };
    let acquired = match acquire(Space::default()).await {
        // It may be the cache that fills the disk.
        Err(error) if error.kind == Kind::NoSpace => {
            let reserved =
                reserve_disk(fetcher, &subset, record.clone(), &directory, consumable).await;
            let _reserved = reserved.ok_or(error)?;
            acquire(fetcher.maintain_cache(|it| it.reclaimable()).await.unwrap_or_default()).await?
        }
        other => other?,
    };
    let was_current = matches!(acquired, Acquired::Current);
    let mut is_consumed = false;
    if let Acquired::Staging(staging) = acquired {
        let record = record_of(fetcher, digest, record).await?;
        match fill(fetcher, &staging, record, &subset, &directory, delivery).await {
            Ok(filled) => {
                is_consumed = filled.has_consumed_base;
                staging.publish(&filled.record).await?;
            }
            Err(error) => return Err(staging.explain(error).await),
        }
        fetcher.maintain_cache(|cache| cache.trim()).await;
    }
    Ok(Delivered {
        manifest: digest,
        directory,
        logical_bytes: tree.manifest.logical_bytes(),
        was_current,
        base_consumed: delivery.consume_base.then_some(is_consumed),
        include: tree.subset_of.map(|subset| subset.include),
    })
}

/// Fails as [`deliver`] would for `dest`, and writes nothing.
pub async fn plan(
    fetcher: &Arc<Fetcher>,
    digest: Digest,
    dest: Option<&Path>,
    delivery: &DeliveryOptions,
) -> Result<Plan> {
    let Goal { subset, tree, record } = Goal::of(fetcher, digest, dest, delivery).await?;
    let op = fetcher.op();
    let preview = match dest {
        Some(dest) => {
            let consumable = bases::consumable_space(op, delivery).await;
            destination::preview(op, dest, &tree, &delivery.destination, consumable).await?
        }
        None => Preview::Needed { old: None },
    };
    let Preview::Needed { old } = preview else { return Ok(Plan::default()) };
    let record = record_of(fetcher, digest, record).await?;
    let part = fetch::narrowed(fetcher, &record, Some(&subset)).await;
    let bases = bases::find(op, &part, old, bases::named(op, delivery).await).await;
    let plans: Vec<_> = bases.into_iter().map(|base| base.plan).collect();
    let fetch_bytes = fetch::subset_fetch_bytes(fetcher, &record, &subset, &plans).await?;
    Ok(Plan { fetch_bytes, disk_bytes: tree.manifest.logical_bytes() })
}

/// What a delivery is to produce.
struct Goal {
    subset: Subset,
    tree: WantedTree,
    /// The artifact's, unless the destination's receipt had the manifest.
    record: Option<Arc<Record>>,
}

impl Goal {
    async fn of(
        fetcher: &Fetcher,
        digest: Digest,
        dest: Option<&Path>,
        delivery: &DeliveryOptions,
    ) -> Result<Self> {
        let known = match dest {
            Some(dest) => manifest_at(fetcher.op(), dest).await,
            None => None,
        };
        let (artifact, record) = match known.filter(|known| known.digest() == digest) {
            Some(known) => (known, None),
            None => fetcher.record(digest).await.map(|it| (it.manifest.clone(), Some(it)))?,
        };
        let subset = Subset::choose(fetcher.op(), &artifact, &delivery.include).await?;
        let include = delivery.include.patterns().to_vec();
        let subset_of = (!subset.is_whole()).then_some(SubsetOf { artifact, include });
        Ok(Self {
            tree: WantedTree { manifest: subset.manifest().clone(), subset_of },
            subset,
            record,
        })
    }
}

async fn record_of(
    fetcher: &Fetcher,
    digest: Digest,
    known: Option<Arc<Record>>,
) -> Result<Arc<Record>> {
    match known {
        Some(record) => Ok(record),
        None => fetcher.record(digest).await,
    }
}

struct Filled {
    /// That of the tree, which for a subset is not the artifact's.
    record: Arc<Record>,
    has_consumed_base: bool,
}

/// Writes and verifies the files of `subset`.
async fn fill(
    fetcher: &Arc<Fetcher>,
    staging: &Staging,
    record: Arc<Record>,
    subset: &Subset,
    directory: &Path,
    delivery: &DeliveryOptions,
) -> Result<Filled> {
    let (op, sync) = (fetcher.op(), delivery.destination.sync);
    let part = fetch::narrowed(fetcher, &record, Some(subset)).await;
    let mut reuse = Reuse::plan(op, staging, &part, delivery).await;
    let reservation =
        reserve_disk(fetcher, subset, Some(record.clone()), directory, reuse.spared()).await;
    let shares_disk = reservation.is_some();
    let has_consumed_base = delivery.consume_base
        && reuse.consume(fetcher, staging, &record, subset, shares_disk).await?;
    let files = TreeWriter::new(staging.root(), directory, &part.manifest, op.runtime(), sync);
    let files =
        Arc::new(files.with_reservation(reservation).with_final_modes(!staging.keeps_modes()));
    let (Reuse { bases, extents, .. }, writer) = (reuse, files.clone());
    let (in_place, bases) = op.disk().run(move || (extents.apply(&bases, &writer), bases)).await;
    let job = FetchJob {
        output: Some(Output::new(&part, files.clone(), Output::all_spans(&part))),
        bases,
        in_place: in_place?,
        subset: Some(subset.clone()),
        ..FetchJob::default()
    };
    let served = fetch::fetch(fetcher, record, &job).await?;
    drop(job);
    op.disk().run(move || files.finish()).await?;
    Ok(Filled { record: fetch::narrowed(fetcher, &served, Some(subset)).await, has_consumed_base })
}

/// Has the cache give way to the destination, evicting what this artifact needs last. `spared` of
/// the tree needs no room.
async fn reserve_disk(
    fetcher: &Fetcher,
    subset: &Subset,
    record: Option<Arc<Record>>,
    dest: &Path,
    spared: Space,
) -> Option<Reservation> {
    let (subset, dest) = (subset.clone(), dest.to_owned());
    let reserving = fetcher.maintain_cache(move |cache| {
        if let Some(record) = record {
            subset.narrow(&record).recipe.streams.iter().for_each(|stream| cache.touch(stream.id));
        }
        let folder = dest.ancestors().find(|folder| folder.is_dir())?;
        cache.reserve(folder, space_needed(subset.manifest()) - spared)
    });
    reserving.await.flatten()
}
