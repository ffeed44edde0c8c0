//! `prefetch`: filling the cache, with no destination.

use std::sync::Arc;

use super::select::{Query, Selection, resolve, select};
use crate::digest::Digest;
use crate::error::Result;
use crate::fetch::{self, FetchJob, Fetcher, Sources};
use crate::names::Candidate;
use crate::runtime::Operation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefetched {
    pub artifacts: usize,
    pub logical_bytes: u64,
    /// Whether the cache had room for all of it.
    pub is_complete: bool,
}

/// Fetches every artifact that `candidates` name.
pub async fn prefetch_all(
    op: &Operation,
    sources: &Sources,
    candidates: &[Candidate],
    on_resolved: impl FnOnce(&[Digest]),
) -> Result<Prefetched> {
    let fetcher = Fetcher::new(op, sources, Some(candidates.to_vec()));
    let digests: Vec<_> = resolve(&fetcher, candidates).await?.into_keys().collect();
    on_resolved(&digests);
    for &digest in &digests {
        fetcher.require_trust(digest).await?;
    }
    fill_cache(&fetcher, &digests).await
}

/// Fetches the artifact that `prepare` would choose.
pub async fn prefetch_match(
    op: &Operation,
    sources: &Sources,
    query: &Query,
    on_selection: impl FnOnce(&Selection),
) -> Result<Prefetched> {
    let fetcher = Fetcher::new(op, sources, Some(query.candidates.clone()));
    let selection = select(&fetcher, query).await?;
    on_selection(&selection);
    fill_cache(&fetcher, &[selection.winner()?]).await
}

async fn fill_cache(fetcher: &Arc<Fetcher>, digests: &[Digest]) -> Result<Prefetched> {
    let mut records = Vec::new();
    for &digest in digests {
        records.push(fetcher.record(digest).await?);
    }
    // So that no artifact evicts another that was asked for.
    let pin = fetcher.pin(&records).await;
    for record in &mut records {
        *record = fetch::fetch(fetcher, record.clone(), &FetchJob::default()).await?;
    }
    drop(pin);
    fetcher.maintain_cache(|cache| cache.trim()).await;
    let mut is_complete = true;
    for record in &records {
        is_complete = is_complete && fetch::cache_holds(fetcher, record).await;
    }
    let logical_bytes = records.iter().map(|record| record.manifest.logical_bytes()).sum();
    Ok(Prefetched { artifacts: digests.len(), logical_bytes, is_complete })
}
