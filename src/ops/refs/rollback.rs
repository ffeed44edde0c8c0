//! `rollback`: giving refs the digests that they named before, as new versions.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::moves::{self, Move};
use super::{Change, RefOptions, TagOptions};
use crate::digest::Digest;
use crate::error::{Error, Kind, Result, Setting};
use crate::format::notes::Provenance;
use crate::names::{Artifact, Pattern, RefName};
use crate::ops::history::timestamp;
use crate::runtime::Operation;
use crate::store::{History, Store, StoreHandle};

/// Refs that changed further apart than this were hardly changed by one release.
const ONE_RELEASE: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, Default)]
pub struct RollbackOptions {
    pub provenance: Provenance,
    /// Only the refs that changed this recently, by the store's clock.
    pub since: Option<Duration>,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct RolledBack {
    pub changes: Vec<Change>,
    /// The refs that stay as they are, since their history has no other digest.
    pub skipped: Vec<RefName>,
    pub dry_run: bool,
}

enum Earlier {
    Stored(Digest),
    Collected(Digest),
    Nothing,
}

/// Nothing is written unless every earlier artifact is whole.
pub async fn rollback(
    op: &Operation,
    store: &StoreHandle,
    pattern: &Pattern,
    options: &RollbackOptions,
) -> Result<RolledBack> {
    let RollbackOptions { ref provenance, since, dry_run } = *options;
    provenance.check()?;
    let store = &store.open(op).await?;
    let mut histories = store.find_histories(pattern, |it| it.current().is_some()).await?;
    if histories.is_empty() {
        return Err(match pattern.as_name() {
            Some(name) => store.no_such_ref(&name).await,
            None => store.no_ref_matches(std::slice::from_ref(pattern)).await,
        });
    }
    let changed = |history: &History| history.current().and_then(|version| version.sealed);
    if let Some(since) = since {
        let start = store.client().now().await?.checked_sub(since);
        histories.retain(|_, history| changed(history) >= start);
        if histories.is_empty() {
            let cause = format!("{pattern} has not changed that recently");
            return Err(Error::new(Kind::NotFound, cause)
                .adjust(Setting::Candidates, "see `onggi log`, and check --since"));
        }
    }
    let is_named = pattern.as_name().is_some();
    let look_back = |(name, history): (RefName, History)| async move {
        Ok((name, (earlier(store, &history, is_named).await?, history)))
    };
    let found: BTreeMap<_, _> = store.each(histories, look_back).await?.into_iter().collect();

    let (mut moves, mut skipped) = (Vec::new(), Vec::new());
    for (name, (earlier, history)) in found {
        let exists = history.target().is_some();
        match earlier {
            Earlier::Stored(source) => {
                let version = history.visible().rfind(|it| it.id.target == Some(source));
                let source_moved = version.and_then(|version| version.sealed);
                moves.push(Move { name, history, source, source_moved });
            }
            Earlier::Collected(digest) if exists || is_named => {
                let cause = format!("{name} named {digest} before, which gc has collected");
                let hint = "push that build again; `onggi gc --keep-last 2` keeps the way back";
                return Err(Error::new(Kind::NotFound, cause).adjust(Setting::Grace, hint));
            }
            _ => skipped.extend(exists.then_some(name)),
        }
    }
    if moves.is_empty() {
        let cause = format!("{pattern} has no earlier version to go back to");
        let hint = "see `onggi log`; history lasts for gc's --grace, or as --keep-last says";
        return Err(Error::new(Kind::NotFound, cause).adjust(Setting::Grace, hint));
    }

    let times = || moves.iter().filter_map(|it| changed(&it.history));
    if let Some((first, last)) = times().min().zip(times().max())
        && last.duration_since(first).is_ok_and(|apart| apart > ONE_RELEASE)
    {
        tracing::warn!(
            "these refs last changed between {} and {}, so this undoes more than one release; \
             --since limits it to the latest",
            timestamp(first),
            timestamp(last)
        );
    }

    let held = moves.iter().map(|it| Artifact::Digest(it.source).into());
    let _lease = if dry_run { None } else { Some(store.lease(held.collect()).await?) };
    let refs = RefOptions { provenance: provenance.clone(), ..RefOptions::default() };
    let options = TagOptions { refs, sets: Vec::new(), dry_run };
    let may_be_partial = moves.len() > 1 && !dry_run;
    let moved = moves::apply(store, moves, &options, false).await;
    if may_be_partial && moved.as_ref().is_err_and(|error| !error.is_damage()) {
        tracing::warn!(
            "some refs may have been rolled back, and another rollback would undo that; \
             see `onggi log`, and roll back the rest by name"
        );
    }
    let changes = moved?.changes;
    Ok(RolledBack { changes, skipped, dry_run })
}

/// The last digest that the ref named other than its current one. Only for a ref that `is_named`
/// does that reach past what gc has kept: under a pattern, such a ref was no part of the last release.
async fn earlier(store: &Arc<Store>, history: &History, is_named: bool) -> Result<Earlier> {
    let is_other = |digest: &Digest| Some(*digest) != history.target();
    let mut found = history.visible().filter_map(|version| version.id.target).rfind(is_other);
    if found.is_none()
        && is_named
        && let Some(oldest) = history.visible().next()
    {
        // Its predecessor has been deleted, but another ref may have kept that artifact.
        found = store.note_of(&oldest.id).await?.and_then(|note| note.previous).filter(is_other);
    }
    let Some(digest) = found else { return Ok(Earlier::Nothing) };
    match store.manifest(digest).await {
        Ok(_) => Ok(Earlier::Stored(digest)),
        Err(error) if error.kind == Kind::NotFound => Ok(Earlier::Collected(digest)),
        Err(error) => Err(error),
    }
}
