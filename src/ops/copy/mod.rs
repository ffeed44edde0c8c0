//! Copying artifacts between stores, as stored: frames are checked, and never decoded.

mod target;

use std::sync::Arc;

use serde::Serialize;

use self::target::CopyTarget;
use crate::digest::Digest;
use crate::error::{Error, Kind, Result, Setting};
use crate::format::record::Record;
use crate::names::{Artifact, Candidate, RefName};
use crate::runtime::Operation;
use crate::store::{CommitOutcome, Found, PACK_BYTES_AT_ONCE, RecordSearch, Store, StoreHandle};

/// Each further round needs a collector to have deleted what the round before relied on.
const MOST_ROUNDS: usize = 8;

#[derive(Clone, Debug, Serialize)]
pub struct Copied {
    pub manifest: Digest,
    pub refs: Vec<RefName>,
    pub logical_bytes: u64,
}

/// Makes the target store if there is none.
pub async fn copy(
    op: &Operation,
    from: &StoreHandle,
    to: &StoreHandle,
    candidates: &[Candidate],
) -> Result<Vec<Copied>> {
    let (from, to) = (&from.open(op).await?, &to.open_or_create(op).await?);
    let _memory = op.budgets().memory(PACK_BYTES_AT_ONCE).await;
    let reading = from.lease(candidates.to_vec()).await?;
    let wanted = from.resolve_all(candidates).await?;
    let digests = wanted.keys().map(|&digest| Artifact::Digest(digest).into());
    let writing = to.lease(digests.collect()).await?;
    from.expect_lookups(wanted.len()).await?;

    let target = CopyTarget::new(to).await?;
    let mut copied = Vec::new();
    // One after the other, so that each finds in the target what those before it sent.
    for (manifest, Found { refs, .. }) in wanted {
        let logical_bytes = copy_artifact(from, to, &target, manifest, &refs).await?;
        copied.push(Copied { manifest, refs, logical_bytes });
    }
    futures::join!(reading.release(), writing.release());
    Ok(copied)
}

/// Returns the size of the artifact's files.
async fn copy_artifact(
    from: &Arc<Store>,
    to: &Arc<Store>,
    target: &CopyTarget,
    digest: Digest,
    refs: &[RefName],
) -> Result<u64> {
    let mut rounds = 0;
    loop {
        let marks = to.marks().await?;
        let (record, key) = match to.whole_record(digest, &marks).await {
            Ok(whole) if !whole.is_touched_by(&marks) => (whole.record, Some(whole.key)),
            Err(error) if !error.is_damage() => return Err(error),
            _ => {
                target.forget_marked(&marks);
                (Arc::new(send(from, from.records(digest), target).await?), None)
            }
        };
        let logical_bytes = record.manifest.logical_bytes();
        rounds += 1;
        match to.commit(record, key, refs).await? {
            CommitOutcome::Committed => return Ok(logical_bytes),
            CommitOutcome::Lost(error) if rounds == MOST_ROUNDS => {
                let cause = format!("gc kept collecting what was being copied: {}", error.cause);
                return Err(Error::new(Kind::Busy, cause)
                    .adjust(Setting::Grace, "try again, and give gc a longer --grace"));
            }
            CommitOutcome::Lost(_) => target.list_again().await?,
        }
    }
}

/// Sends what the target lacks by the first of the source's records that turns out to be whole.
async fn send(from: &Store, mut search: RecordSearch, target: &CopyTarget) -> Result<Record> {
    while let Some(stored) = search.next().await? {
        match target.complete(from, &stored.record).await {
            Err(error) if error.kind == Kind::Corrupt => search.reject(error),
            outcome => return outcome,
        }
    }
    Err(search.failure())
}
