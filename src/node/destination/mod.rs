//! The destination: judged, locked, staged beside, and published in one rename.
//!
//! docs/preparing.md has the table of what happens to each kind of destination.

mod flush;
mod lock;
mod paths;
mod receipt;
mod remove;
mod space;
mod staging;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use paths::absolute;
pub use receipt::{Published, published};
pub use staging::Staging;

use crate::error::{Error, Kind, Result, Setting};
use crate::format::manifest::Manifest;
use crate::runtime::Operation;
use crate::text::escaped;
use crate::tree::{Differences, compare};
use flush::Flush;
use lock::Lock;
use paths::{DestinationPaths, Sidecar};

#[derive(Clone, Debug)]
pub struct PublishOptions {
    pub replace: bool,
    pub sync: bool,
    pub lock_timeout: Duration,
}

impl Default for PublishOptions {
    fn default() -> Self {
        Self { replace: false, sync: true, lock_timeout: Duration::from_secs(600) }
    }
}

#[derive(Debug)]
pub enum Preview {
    /// The destination is exactly the artifact already.
    Current,
    /// The artifact has to be delivered, in place of `old` if there is one.
    Needed { old: Option<Published> },
}

pub enum Acquired {
    Current,
    Staging(Staging),
}

/// Makes the refusals that hold whatever the artifact is.
pub fn precheck(dest: &Path) -> Result<()> {
    DestinationPaths::of(dest)?.is_occupied().map(drop)
}

/// Says what [`acquire`] would find, without writing anything.
pub async fn preview(
    op: &Operation,
    dest: &Path,
    manifest: &Arc<Manifest>,
    options: &PublishOptions,
) -> Result<Preview> {
    let paths = DestinationPaths::of(dest)?;
    let preview = judge(op, &paths, manifest, options).await?;
    if let Preview::Needed { old } = &preview {
        check_room(op, &paths, manifest, old.is_some()).await?;
    }
    Ok(preview)
}

/// Takes the destination for this process, unless it is the artifact already.
pub async fn acquire(
    op: &Operation,
    dest: &Path,
    manifest: &Arc<Manifest>,
    options: &PublishOptions,
) -> Result<Acquired> {
    let paths = DestinationPaths::of(dest)?;
    let lock = lock_and_tidy(op, &paths, options).await;
    let lock = match lock {
        // On a volume that is read-only by now, a finished destination is still a success.
        Err(error) if matches!(error.kind, Kind::Denied | Kind::NoSpace) => Err(error),
        Err(error) => return Err(error),
        Ok(lock) => Ok(lock),
    };
    let Preview::Needed { old } = judge(op, &paths, manifest, options).await? else {
        if options.sync {
            Flush::existing(op, &paths, manifest).await?;
        }
        return Ok(Acquired::Current);
    };
    check_room(op, &paths, manifest, old.is_some()).await?;
    let Some(lock) = lock? else {
        // What was there has gone since we looked.
        return Box::pin(acquire(op, dest, manifest, options)).await;
    };
    Staging::create(op, paths, lock, manifest, old, options.sync).await.map(Acquired::Staging)
}

/// Takes no lock for a folder of someone else's, so that nothing is left beside it.
async fn lock_and_tidy(
    op: &Operation,
    paths: &DestinationPaths,
    options: &PublishOptions,
) -> Result<Option<Arc<Lock>>> {
    let (at, sync) = (paths.clone(), options.sync);
    let file = op.disk().run(move || {
        let is_known = |file| at.sidecar(file).symlink_metadata().is_ok();
        if at.is_occupied()? && !is_known(Sidecar::Lock) && published(&at.dest).is_none() {
            return Ok(None);
        }
        at.create_parents(sync)?;
        lock::open(&at).map(Some)
    });
    let Some(file) = file.await? else { return Ok(None) };
    let lock = Arc::new(Lock::take(file, paths, options.lock_timeout).await?);
    let (at, aside) = (paths.clone(), op.nonce());
    op.disk().run(move || staging::recover(&at, aside).map(|()| Some(lock))).await
}

async fn judge(
    op: &Operation,
    paths: &DestinationPaths,
    manifest: &Arc<Manifest>,
    options: &PublishOptions,
) -> Result<Preview> {
    let at = paths.clone();
    let look = move || Ok::<_, Error>(at.is_occupied()?.then(|| published(&at.dest)));
    let Some(old) = op.disk().run(look).await? else { return Ok(Preview::Needed { old: None }) };
    let other = old.as_ref().filter(|old| old.record.manifest.entries() != manifest.entries());
    if options.replace && other.is_some() {
        return Ok(Preview::Needed { old });
    }
    let differences = match compare(op, manifest, &paths.dest, true).await {
        Ok(differences) if differences.is_empty() => return Ok(Preview::Current),
        Ok(differences) => differences,
        Err(error) if error.kind == Kind::Denied && old.is_none() => return Err(paths.foreign()),
        Err(error) if error.kind == Kind::Denied && options.replace => {
            return Ok(Preview::Needed { old });
        }
        Err(error) => return Err(error),
    };
    let holds = match (&old, other) {
        (None, _) => return Err(paths.foreign()),
        _ if options.replace => return Ok(Preview::Needed { old }),
        (_, Some(other)) => format!("another artifact, {}", other.record.digest()),
        (_, None) => format!("a damaged copy of this artifact ({})", example(&differences)),
    };
    Err(Error::new(Kind::Exists, format!("{} holds {holds}", escaped(paths.dest.display())))
        .adjust(Setting::Destination, "pass --replace to swap it, or choose another folder"))
}

fn example(Differences { damaged, missing, extra }: &Differences) -> String {
    [(damaged, "differs"), (missing, "is missing"), (extra, "is extra")]
        .into_iter()
        .find_map(|(paths, fault)| Some(format!("{} {fault}", escaped(paths.first()?))))
        .unwrap_or_default()
}

async fn check_room(
    op: &Operation,
    paths: &DestinationPaths,
    manifest: &Arc<Manifest>,
    replacing: bool,
) -> Result<()> {
    let (paths, manifest) = (paths.clone(), manifest.clone());
    let check = move || {
        paths.check_writable(replacing)?;
        space::check(&paths, &manifest, replacing)
    };
    op.disk().run(check).await
}
