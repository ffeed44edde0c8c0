//! `prefetch`: filling the cache, with no destination.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::select::{Query, Selection, resolve, select};
use crate::digest::Digest;
use crate::error::{Kind, Result};
use crate::fetch::{self, FetchJob, Fetcher, Include, Sources, Subset};
use crate::format::record::Record;
use crate::names::Candidate;
use crate::runtime::Operation;

/// Records beyond this much of manifests' JSON are read again when needed, normally from the cache.
const MANIFEST_BYTES_HELD: usize = 16 << 20;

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

/// An artifact's record, and what is wanted of it.
#[derive(Clone)]
struct Wanted {
    record: Arc<Record>,
    subset: Subset,
}

impl Wanted {
    async fn read(fetcher: &Fetcher, digest: Digest, include: &Include) -> Result<Self> {
        let record = fetcher.record(digest).await?;
        Ok(Self { subset: Subset::choose(fetcher.op(), &record.manifest, include).await?, record })
    }

    async fn part(&self, fetcher: &Fetcher) -> Arc<Record> {
        fetch::narrowed(fetcher, &self.record, Some(&self.subset)).await
    }
}

async fn fill_cache(
    fetcher: &Arc<Fetcher>,
    digests: &[Digest],
    include: &Include,
) -> Result<Prefetched> {
    let (mut held, mut bytes, mut streams) = (Vec::new(), 0, BTreeSet::new());
    for &digest in digests {
        let wanted = Wanted::read(fetcher, digest, include).await?;
        streams.extend(wanted.part(fetcher).await.recipe.streams.iter().map(|stream| stream.id));
        bytes += wanted.record.manifest.json_len();
        held.push((held.is_empty() || bytes <= MANIFEST_BYTES_HELD).then_some(wanted));
    }
    let recall = |digest, held: Option<Wanted>| async move {
        match held {
            Some(wanted) => Ok(wanted),
            None => Wanted::read(fetcher, digest, include).await,
        }
    };
    // So that no artifact evicts another that was asked for.
    let pin = fetcher.pin_streams(streams).await;
    for (&digest, held) in digests.iter().zip(&mut held) {
        let Wanted { record, subset } = recall(digest, held.clone()).await?;
        let job = FetchJob { subset: Some(subset), ..FetchJob::default() };
        let served = fetch::fetch(fetcher, record, &job).await?;
        if let Some(wanted) = held {
            wanted.record = served;
        }
    }
    drop(pin);
    fetcher.maintain_cache(|cache| cache.trim()).await;
    let (mut logical_bytes, mut is_complete) = (0, true);
    for (&digest, held) in digests.iter().zip(held) {
        let part = recall(digest, held).await?.part(fetcher).await;
        is_complete = is_complete && fetch::cache_holds(fetcher, &part).await;
        logical_bytes += part.manifest.logical_bytes();
    }
    Ok(Prefetched { artifacts: digests.len(), logical_bytes, is_complete })
}
