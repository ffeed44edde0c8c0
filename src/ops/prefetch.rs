//! `prefetch`: filling the cache, with no destination.

use std::sync::Arc;

use super::select::{Query, Selection, resolve, select};
use crate::digest::Digest;
use crate::error::{Kind, Result};
use crate::fetch::{self, FetchJob, Fetcher, Include, Sources, Subset};
use crate::names::Candidate;
use crate::runtime::Operation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Prefetched {
    pub artifacts: usize,
    pub logical_bytes: u64,
    /// Whether the cache had room for all of it.
    pub is_complete: bool,
}

/// Fetches every artifact that `candidates` name. An untrusted one that only a pattern reached is
/// skipped, unless that leaves none.
pub async fn prefetch_all(
    op: &Operation,
    sources: &Sources,
    candidates: &[Candidate],
    include: &Include,
    on_resolved: impl FnOnce(&[Digest]),
) -> Result<Prefetched> {
    let fetcher = Fetcher::new(op, sources, Some(candidates.to_vec()));
    let (mut digests, mut untrusted) = (Vec::new(), None);
    for (digest, found) in resolve(&fetcher, candidates).await? {
        match fetcher.require_trust(digest).await {
            Ok(()) => digests.push(digest),
            Err(error) if error.kind == Kind::Untrusted && !found.is_named => {
                let name = found.refs.first().map_or_else(|| digest.short(), ToString::to_string);
                tracing::warn!("skipping {name}: {}", error.cause);
                untrusted = Some(error);
            }
            Err(error) => return Err(error),
        }
    }
    untrusted.filter(|_| digests.is_empty()).map_or(Ok(()), Err)?;
    on_resolved(&digests);
    fill_cache(&fetcher, &digests, include).await
}

/// Fetches the artifact that `prepare` would choose.
pub async fn prefetch_match(
    op: &Operation,
    sources: &Sources,
    query: &Query,
    include: &Include,
    on_selection: impl FnOnce(&Selection),
) -> Result<Prefetched> {
    let fetcher = Fetcher::new(op, sources, Some(query.candidates.clone()));
    let selection = select(&fetcher, query).await?;
    on_selection(&selection);
    fill_cache(&fetcher, &[selection.winner()?], include).await
}

async fn fill_cache(
    fetcher: &Arc<Fetcher>,
    digests: &[Digest],
    include: &Include,
) -> Result<Prefetched> {
    let (mut wanted, mut parts) = (Vec::new(), Vec::new());
    for &digest in digests {
        let record = fetcher.record(digest).await?;
        let subset = Some(Subset::choose(fetcher.op(), &record.manifest, include).await?);
        parts.push(fetch::narrowed(fetcher, &record, subset.as_ref()).await);
        wanted.push((record, FetchJob { subset, ..FetchJob::default() }));
    }
    // So that no artifact evicts another that was asked for.
    let pin = fetcher.pin(&parts).await;
    for ((record, job), part) in wanted.into_iter().zip(&mut parts) {
        let served = fetch::fetch(fetcher, record, &job).await?;
        *part = fetch::narrowed(fetcher, &served, job.subset.as_ref()).await;
    }
    drop(pin);
    fetcher.maintain_cache(|cache| cache.trim()).await;
    let mut is_complete = true;
    for part in &parts {
        is_complete = is_complete && fetch::cache_holds(fetcher, part).await;
    }
    let logical_bytes = parts.iter().map(|part| part.manifest.logical_bytes()).sum();
    Ok(Prefetched { artifacts: digests.len(), logical_bytes, is_complete })
}
