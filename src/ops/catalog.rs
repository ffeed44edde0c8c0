//! `ls` and `inspect`: what a store holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

use crate::digest::Digest;
use crate::error::Result;
use crate::format::manifest::Manifest;
use crate::names::{Artifact, Pattern, RefName};
use crate::profile::Profile;
use crate::runtime::Operation;
use crate::store::{History, StoreHandle, Version};

const VERSIONS_SHOWN: usize = 20;
/// The end of the year 9999.
const LAST_PRINTABLE: Duration = Duration::from_secs(253_402_300_799);

#[derive(Clone, Debug, Serialize)]
pub struct Listing {
    pub refs: Vec<ListedRef>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ListedRef {
    pub name: RefName,
    pub manifest: Digest,
    /// `None` if the artifact cannot be read.
    pub logical_bytes: Option<u64>,
    pub profile: Option<Profile>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

pub struct Inspection {
    pub manifest: Arc<Manifest>,
    /// All that name the artifact now.
    pub refs: Vec<RefName>,
    pub history: Vec<PastVersion>,
}

#[derive(Clone, Debug, Serialize)]
pub struct PastVersion {
    /// `None` where the ref was removed.
    pub manifest: Option<Digest>,
    pub time: String,
}

pub async fn list(op: &Operation, store: &StoreHandle, pattern: &Pattern) -> Result<Listing> {
    let store = &store.open(op).await?;
    let refs = store.find_refs(pattern).await?;
    let digests: BTreeSet<Digest> = refs.values().copied().collect();
    store.expect_lookups(digests.len()).await?;
    let read = store.each(digests, |digest| async move {
        match store.manifest(digest).await {
            Err(error) if !error.is_damage() => Err(error),
            read => Ok((digest, read.map(|it| (it.logical_bytes(), it.profile().cloned())))),
        }
    });
    let read: BTreeMap<_, _> = read.await?.into_iter().collect();
    let row = |(name, manifest)| {
        let artifact = read[&manifest].as_ref();
        ListedRef {
            name,
            manifest,
            logical_bytes: artifact.ok().map(|(bytes, _)| *bytes),
            profile: artifact.ok().and_then(|(_, profile)| profile.clone()),
            error: artifact.err().map(ToString::to_string),
        }
    };
    Ok(Listing { refs: refs.into_iter().map(row).collect() })
}

/// `on_history` hears of a ref's history first, since that is the way back from a damaged artifact.
pub async fn inspect(
    op: &Operation,
    store: &StoreHandle,
    artifact: &Artifact,
    on_history: impl FnOnce(&[PastVersion]),
) -> Result<Inspection> {
    let store = store.open(op).await?;
    let (digest, history) = match artifact {
        Artifact::Digest(digest) => (*digest, Vec::new()),
        Artifact::Ref(name) => {
            let history = store.history(name).await?;
            let versions = past_versions(&history);
            on_history(&versions);
            let Some(digest) = history.target() else {
                return Err(store.no_such_ref(name).await);
            };
            (digest, versions)
        }
    };
    let manifest = store.manifest(digest).await?;
    let all_refs = store.find_refs(&Pattern::everything()).await?.into_iter();
    let refs = all_refs.filter(|(_, to)| *to == digest).map(|(name, _)| name).collect();
    Ok(Inspection { manifest, refs, history })
}

/// Newest first.
fn past_versions(history: &History) -> Vec<PastVersion> {
    let change = |version: &Version| {
        let time = humantime::format_rfc3339_seconds(
            version.sealed?.clamp(UNIX_EPOCH, UNIX_EPOCH + LAST_PRINTABLE),
        );
        version
            .is_visible()
            .then(|| PastVersion { manifest: version.id.target, time: time.to_string() })
    };
    let mut changes: Vec<_> = history.0.iter().filter_map(change).collect();
    changes.dedup_by_key(|change| change.manifest);
    changes.into_iter().rev().take(VERSIONS_SHOWN).collect()
}
