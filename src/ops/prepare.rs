//! `prepare`: under a lease, choose an artifact and deliver it. `pull` skips the choice.

use std::path::Path;

use super::deliver::{self, Delivered, DeliveryOptions, Plan};
use super::select::{Query, Selection, select};
use crate::digest::Digest;
use crate::error::Result;
use crate::fetch::{Fetcher, Sources};
use crate::names::Artifact;
use crate::runtime::Operation;

pub async fn prepare(
    op: &Operation,
    sources: &Sources,
    query: &Query,
    dest: &Path,
    options: &DeliveryOptions,
    on_selection: impl FnOnce(&Selection),
) -> Result<Delivered> {
    let fetcher = Fetcher::new(op, sources, Some(query.candidates.clone()));
    let selection = select(&fetcher, query).await?;
    on_selection(&selection);
    deliver::deliver(&fetcher, selection.winner()?, dest, options).await
}

/// Says what [`prepare`] would do, and fails as it would. It takes no lease.
pub async fn plan(
    op: &Operation,
    sources: &Sources,
    query: &Query,
    dest: Option<&Path>,
    options: &DeliveryOptions,
    on_selection: impl FnOnce(&Selection),
) -> Result<Plan> {
    let fetcher = Fetcher::new(op, sources, None);
    let selection = select(&fetcher, query).await?;
    on_selection(&selection);
    deliver::plan(&fetcher, selection.winner()?, dest, options).await
}

pub async fn pull(
    op: &Operation,
    sources: &Sources,
    artifact: &Artifact,
    dest: &Path,
    options: &DeliveryOptions,
    on_resolved: impl FnOnce(Digest),
) -> Result<Delivered> {
    let fetcher = Fetcher::new(op, sources, Some(vec![artifact.clone().into()]));
    let digest = fetcher.resolve(artifact).await?;
    on_resolved(digest);
    deliver::deliver(&fetcher, digest, dest, options).await
}
