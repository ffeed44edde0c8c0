//! `rm-ref`.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::digest::Digest;
use crate::error::Result;
use crate::format::notes::Provenance;
use crate::names::{Pattern, RefName};
use crate::ops::usage;
use crate::runtime::Operation;
use crate::store::StoreHandle;

#[derive(Clone, Debug, Default)]
pub struct RemoveOptions {
    pub provenance: Provenance,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct RemovedRefs {
    pub removed: Vec<RemovedRef>,
    pub dry_run: bool,
    /// In a dry run, what gc could free once the grace period is over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub freeable_bytes: Option<u64>,
    /// In a dry run, what no other ref needs. gc keeps some of it, in packs that are mostly in use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exclusive_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RemovedRef {
    /// What it named.
    pub manifest: Digest,
    pub name: RefName,
}

/// Removes nothing unless each of `patterns` matches a ref.
pub async fn remove(
    op: &Operation,
    store: &StoreHandle,
    patterns: &[Pattern],
    options: &RemoveOptions,
) -> Result<RemovedRefs> {
    let RemoveOptions { provenance, dry_run } = options;
    provenance.check()?;
    let store = &store.open(op).await?;
    let find = |pattern: Pattern| async move {
        if let Some(name) = pattern.as_name() {
            return store.current(&name).await.map(|it| BTreeMap::from([(name, it.digest)]));
        }
        match store.find_refs(&pattern).await? {
            refs if refs.is_empty() => Err(store.no_ref_matches(&[pattern]).await),
            refs => Ok(refs),
        }
    };
    let refs: BTreeMap<_, _> =
        store.each(patterns.to_vec(), find).await?.into_iter().flatten().collect();
    let usage = match dry_run {
        true => Some(usage::measure(store, |name| refs.contains_key(name)).await?),
        false => {
            store.remove_refs(refs.keys().cloned().collect(), provenance).await.map(|()| None)?
        }
    };
    Ok(RemovedRefs {
        removed: refs.into_iter().map(|(name, manifest)| RemovedRef { manifest, name }).collect(),
        dry_run: *dry_run,
        freeable_bytes: usage.as_ref().map(|usage| usage.freeable_bytes),
        exclusive_bytes: usage.map(|usage| usage.total.exclusive_bytes),
    })
}
