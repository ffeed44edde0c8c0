//! The destination: judged, locked, staged beside, and published in one rename.
//!
//! docs/preparing.md has the table of what happens to each kind of destination.

mod flush;
mod lock;
mod place;
mod receipt;
mod remove;
mod space;
mod staging;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

pub use place::absolute;
pub use receipt::{Published, published};
pub use staging::Staging;

use crate::context::Ctx;
use crate::error::{Error, Kind, Result};
use crate::format::manifest::Manifest;
use crate::text::shown;
use crate::tree::{Differences, compare};
use flush::Flush;
use lock::Lock;
use place::{Beside, Place};

#[derive(Clone, Debug)]
pub struct Options {
    pub replace: bool,
    pub sync: bool,
    pub lock_timeout: Duration,
}

#[derive(Debug)]
pub enum Preview {
    /// The destination is exactly the artifact already.
    Current,
    /// The artifact has to be delivered, in place of `old` if there is one.
    Needed { old: Option<Published> },
}

pub enum Claim {
    Current,
    Staging(Staging),
}

/// Makes the refusals that hold whatever the artifact is.
pub fn precheck(dest: &Path) -> Result<()> {
    Place::of(dest)?.is_occupied().map(drop)
}

/// Says what [`claim`] would find, without writing anything.
pub async fn preview(
    ctx: &Ctx,
    dest: &Path,
    manifest: &Arc<Manifest>,
    options: &Options,
) -> Result<Preview> {
    let place = Place::of(dest)?;
    let preview = judge(ctx, &place, manifest, options).await?;
    if let Preview::Needed { old } = &preview {
        check_room(ctx, &place, manifest, old.is_some()).await?;
    }
    Ok(preview)
}

/// Takes the destination for this process, unless it is the artifact already.
pub async fn claim(
    ctx: &Ctx,
    dest: &Path,
    manifest: &Arc<Manifest>,
    options: &Options,
) -> Result<Claim> {
    let place = Place::of(dest)?;
    let lock = lock_and_tidy(ctx, &place, options).await;
    let lock = match lock {
        // On a volume that is read-only by now, a finished destination is still a success.
        Err(error) if matches!(error.kind, Kind::Denied | Kind::NoSpace) => Err(error),
        Err(error) => return Err(error),
        Ok(lock) => Ok(lock),
    };
    let Preview::Needed { old } = judge(ctx, &place, manifest, options).await? else {
        if options.sync {
            Flush::existing(ctx, &place, manifest).await?;
        }
        return Ok(Claim::Current);
    };
    check_room(ctx, &place, manifest, old.is_some()).await?;
    let Some(lock) = lock? else {
        // What was there has gone since we looked.
        return Box::pin(claim(ctx, dest, manifest, options)).await;
    };
    Staging::create(ctx, place, lock, manifest, old, options.sync).await.map(Claim::Staging)
}

/// Takes no lock for a folder of someone else's, so that nothing is left beside it.
async fn lock_and_tidy(ctx: &Ctx, place: &Place, options: &Options) -> Result<Option<Arc<Lock>>> {
    let (at, sync) = (place.clone(), options.sync);
    let file = ctx.cpu.run(move || {
        let is_known = |file| at.beside(file).symlink_metadata().is_ok();
        if at.is_occupied()? && !is_known(Beside::Lock) && published(&at.dest).is_none() {
            return Ok(None);
        }
        at.create_parents(sync)?;
        lock::open(&at).map(Some)
    });
    let Some(file) = file.await? else { return Ok(None) };
    let lock = Arc::new(Lock::take(file, place, options.lock_timeout).await?);
    let (at, aside) = (place.clone(), ctx.nonce());
    ctx.cpu.run(move || staging::recover(&at, aside).map(|()| Some(lock))).await
}

async fn judge(
    ctx: &Ctx,
    place: &Place,
    manifest: &Arc<Manifest>,
    options: &Options,
) -> Result<Preview> {
    let at = place.clone();
    let look = move || Ok::<_, Error>(at.is_occupied()?.then(|| published(&at.dest)));
    let Some(old) = ctx.cpu.run(look).await? else { return Ok(Preview::Needed { old: None }) };
    let other = old.as_ref().filter(|old| old.record.manifest.entries() != manifest.entries());
    if options.replace && other.is_some() {
        return Ok(Preview::Needed { old });
    }
    let differences = match compare(ctx, manifest, &place.dest, true).await {
        Ok(differences) if differences.is_empty() => return Ok(Preview::Current),
        Ok(differences) => differences,
        Err(error) if error.kind == Kind::Denied && old.is_none() => return Err(place.foreign()),
        Err(error) if error.kind == Kind::Denied && options.replace => {
            return Ok(Preview::Needed { old });
        }
        Err(error) => return Err(error),
    };
    let holds = match (&old, other) {
        (None, _) => return Err(place.foreign()),
        _ if options.replace => return Ok(Preview::Needed { old }),
        (_, Some(other)) => format!("another artifact, {}", other.record.digest()),
        (_, None) => format!("a damaged copy of this artifact ({})", example(&differences)),
    };
    Err(Error::new(Kind::Exists, format!("{} holds {holds}", shown(place.dest.display())))
        .hint("pass --replace to swap it, or choose another folder"))
}

fn example(Differences { damaged, missing, extra }: &Differences) -> String {
    [(damaged, "differs"), (missing, "is missing"), (extra, "is extra")]
        .into_iter()
        .find_map(|(paths, fault)| Some(format!("{} {fault}", shown(paths.first()?))))
        .unwrap_or_default()
}

async fn check_room(
    ctx: &Ctx,
    place: &Place,
    manifest: &Arc<Manifest>,
    replacing: bool,
) -> Result<()> {
    let (place, manifest) = (place.clone(), manifest.clone());
    let check = move || {
        place.check_writable(replacing)?;
        space::check(&place, &manifest, replacing)
    };
    ctx.cpu.run(check).await
}
