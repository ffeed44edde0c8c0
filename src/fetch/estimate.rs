//! What a fetch would read, worked out from metadata alone.

use std::sync::Arc;

use futures::stream::{self, StreamExt, TryStreamExt};

use super::Sources;
use super::wants::{Piece, Wants, need_a_full_pack, read_through, share_out, share_out_in_pack};
use crate::diff::RangePlan;
use crate::error::Result;
use crate::format::recipe::Stream;
use crate::format::record::Record;
use crate::store::coalesce;

/// The payload, as stored, that neither `bases` nor the cache has.
pub async fn fetch_bytes(
    sources: &Sources,
    record: &Arc<Record>,
    bases: &[Arc<RangePlan>],
) -> Result<u64> {
    let mut damage = match fetch_bytes_by(sources, record, bases).await {
        Err(error) if error.is_damage() => error,
        outcome => return outcome,
    };
    // A repack may have replaced the packs that this record names.
    let mut others = sources.store().await?.records(record.digest());
    loop {
        others.reject(damage);
        let other = others.next().await?.ok_or_else(|| others.failure())?;
        damage = match fetch_bytes_by(sources, &other.record, bases).await {
            Err(error) if error.is_damage() => error,
            outcome => return outcome,
        };
    }
}

async fn fetch_bytes_by(
    sources: &Sources,
    record: &Arc<Record>,
    bases: &[Arc<RangePlan>],
) -> Result<u64> {
    let wants = Wants::plan(sources, record, None, bases.to_vec()).await;
    let streams = record.recipe.streams.iter().zip(wants.streams);
    let reads: Vec<_> = streams
        .map(|(stream, pieces)| stream_bytes(sources, stream, pieces, wants.spare))
        .collect();
    stream::iter(reads)
        .buffer_unordered(sources.ctx().limits.connections)
        .try_fold(0, |sum, bytes| std::future::ready(Ok(sum + bytes)))
        .await
}

async fn stream_bytes(
    sources: &Sources,
    stream: &Stream,
    pieces: Vec<Piece>,
    spare: u64,
) -> Result<u64> {
    let mut rest = uncached(sources, stream, pieces).await;
    let mut bytes = 0;
    for pack in &stream.packs {
        if rest.is_empty() {
            break;
        }
        let head = sources.store().await?.head(pack).await?;
        let first_frame = head.tables_len();
        let whole = sources.peers.is_none() && need_a_full_pack(stream, &rest);
        let shares;
        (shares, rest) = share_out_in_pack(&rest, head);
        if let Some(len) = read_through(first_frame, &shares).filter(|_| whole) {
            bytes += len;
            continue;
        }
        for run in coalesce(shares, spare, |share| &share.source) {
            bytes +=
                run[run.len() - 1].source.stored_range().end - run[0].source.stored_range().start;
        }
    }
    if rest.is_empty() { Ok(bytes) } else { Err(super::uncovered(stream.id)) }
}

async fn uncached(sources: &Sources, stream: &Stream, pieces: Vec<Piece>) -> Vec<Piece> {
    let id = stream.id;
    match sources.on_cache(move |cache| cache.frames(id)).await {
        Some(frames) => share_out(&pieces, frames, |frame| *frame).1,
        None => pieces,
    }
}

/// Whether the cache has all of the artifact's frames.
pub async fn cache_holds(sources: &Sources, record: &Arc<Record>) -> bool {
    let wants = Wants::plan(sources, record, None, Vec::new()).await;
    for (stream, pieces) in record.recipe.streams.iter().zip(wants.streams) {
        if !uncached(sources, stream, pieces).await.is_empty() {
            return false;
        }
    }
    true
}
