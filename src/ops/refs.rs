//! `tag` and `rm-ref`: changing what refs name.

use serde::Serialize;

use crate::digest::Digest;
use crate::error::Result;
use crate::names::{Artifact, RefName};
use crate::runtime::Operation;
use crate::store::StoreHandle;

#[derive(Clone, Debug, Serialize)]
pub struct Tagged {
    pub manifest: Digest,
    pub refs: Vec<RefName>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RemovedRefs {
    pub removed: Vec<RemovedRef>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RemovedRef {
    /// What it named.
    pub manifest: Digest,
    pub name: RefName,
}

pub async fn tag(
    op: &Operation,
    store: &StoreHandle,
    artifact: &Artifact,
    name: &RefName,
) -> Result<Tagged> {
    let manifest = store.open(op).await?.tag(artifact, name).await?;
    Ok(Tagged { manifest, refs: vec![name.clone()] })
}

/// Removes refs, all of which must exist.
pub async fn remove(op: &Operation, store: &StoreHandle, names: &[RefName]) -> Result<RemovedRefs> {
    let removed = store.open(op).await?.remove_refs(names).await?.into_iter();
    Ok(RemovedRefs {
        removed: removed.map(|(name, manifest)| RemovedRef { manifest, name }).collect(),
    })
}
