//! Copying artifacts between stores, as stored: frames are checked, and never decoded.

mod target;

use std::sync::Arc;

use serde::Serialize;

use self::target::CopyTarget;
use super::refs::{Recency, in_waves};
use crate::digest::Digest;
use crate::error::{Error, Kind, Result, Setting};
use crate::fetch::untrusted;
use crate::format::notes::Provenance;
use crate::format::record::Record;
use crate::names::{Artifact, Candidate, RefName};
use crate::runtime::Operation;
use crate::signing::TrustedKeys;
use crate::store::{
    Commit, CommitOutcome, Found, PACK_BYTES_AT_ONCE, RecordSearch, Signatures, Store, StoreHandle,
};
use crate::text::counted;

const NAMES_IN_ERROR: usize = 20;
/// Each further round needs a collector to have deleted what the round before relied on.
const MOST_ROUNDS: usize = 8;

#[derive(Clone, Debug, Serialize)]
pub struct Copied {
    pub manifest: Digest,
    pub refs: Vec<RefName>,
    pub logical_bytes: u64,
}

/// An artifact that was not copied.
#[derive(Clone, Debug, Serialize)]
pub struct NotCopied {
    pub manifest: Digest,
    pub refs: Vec<RefName>,
    #[serde(serialize_with = "serialize_error")]
    pub error: Error,
}

#[derive(Clone, Debug, Default)]
pub struct CopyOptions {
    /// If set, only artifacts that one of these keys has signed are copied.
    pub trust: Option<Arc<TrustedKeys>>,
    pub provenance: Provenance,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct CopyReport {
    pub artifacts: Vec<Copied>,
    /// Damaged or archived in the source, or untrusted although asked for by name.
    pub failed: Vec<NotCopied>,
    /// Untrusted, and reached only by a pattern.
    pub rejected: Vec<NotCopied>,
}

impl CopyReport {
    /// Fails if an artifact failed, or if every one was rejected.
    pub fn outcome(&self) -> Result<()> {
        let missed = match self.failed.is_empty() && self.artifacts.is_empty() {
            true => &self.rejected,
            false => &self.failed,
        };
        let Some(first) = missed.first() else { return Ok(()) };
        let mut names = Vec::new();
        for NotCopied { manifest, refs, .. } in missed {
            names.extend(refs.iter().map(RefName::to_string));
            names.extend(refs.is_empty().then(|| manifest.short()));
        }
        if names.len() > NAMES_IN_ERROR {
            let more = names.split_off(NAMES_IN_ERROR).len();
            names.push(format!("and {}", counted(more, "other")));
        }
        Err(first.error.clone().about(format!("did not copy {}", names.join(", "))))
    }
}

fn serialize_error<S: serde::Serializer>(error: &Error, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(error)
}

/// Makes the target store if there is none. An artifact that cannot be copied does not stop the
/// others, so callers check [`CopyReport::outcome`].
pub async fn copy(
    op: &Operation,
    from: &StoreHandle,
    to: &StoreHandle,
    candidates: &[Candidate],
    options: &CopyOptions,
) -> Result<CopyReport> {
    options.provenance.check()?;
    let (from, to) = (&from.open(op).await?, &to.open_or_create(op).await?);
    let _memory = op.budgets().memory(PACK_BYTES_AT_ONCE).await;
    let reading = from.lease_to_read(candidates.to_vec()).await?;
    let wanted = from.resolve_all(candidates).await?;
    let digests = wanted.keys().map(|&digest| Artifact::Digest(digest).into());
    let writing = to.lease(digests.collect()).await?;
    from.expect_lookups(wanted.len()).await?;

    let target = CopyTarget::new(to).await?;
    let mut report = CopyReport::default();
    let has_several = wanted.len() > 1;
    let rank = |(digest, found): (Digest, Found)| async move {
        // An artifact that cannot be read fails in its turn.
        let manifest = if has_several { from.manifest(digest).await.ok() } else { None };
        let recency = manifest.map(|manifest| Recency::of(&manifest, found.moved));
        Ok((recency.unwrap_or_default(), (digest, found)))
    };
    for wave in in_waves(from.each(wanted, rank).await?) {
        // One after the other, so that each finds in the target what those before it sent.
        for (manifest, Found { refs, is_named, .. }) in wave.begin().await {
            match copy_artifact(from, to, &target, manifest, &refs, options).await {
                Ok(logical_bytes) => {
                    report.artifacts.push(Copied { manifest, refs, logical_bytes })
                }
                Err(error) if error.kind == Kind::Untrusted && !is_named => {
                    report.rejected.push(NotCopied { manifest, refs, error });
                }
                Err(error) if error.kind == Kind::Untrusted || error.is_damage() => {
                    report.failed.push(NotCopied { manifest, refs, error });
                }
                Err(error) => return Err(error),
            }
        }
    }
    report.artifacts.sort_by_key(|artifact| artifact.manifest);
    futures::join!(reading.release(), writing.release());
    Ok(report)
}

/// Returns the size of the artifact's files.
async fn copy_artifact(
    from: &Arc<Store>,
    to: &Arc<Store>,
    target: &CopyTarget,
    digest: Digest,
    refs: &[RefName],
    CopyOptions { trust, provenance }: &CopyOptions,
) -> Result<u64> {
    let bundles = from.bundles(digest).await?;
    if trust.as_ref().is_some_and(|keys| !bundles.iter().any(|it| keys.accepts(digest, it))) {
        // An artifact that is not there at all should say so.
        from.manifest(digest).await?;
        return Err(untrusted(digest, bundles.len()));
    }
    let signatures = &mut Signatures { bundles, key: None };
    let mut rounds = 0;
    loop {
        let marks = to.marks().await?;
        let (record, stored) = match to.reusable_record(digest, &marks).await? {
            Some(whole) => (whole.record, Some(whole.key)),
            None => {
                target.forget_marked(&marks);
                (Arc::new(send(from, from.records(digest), target).await?), None)
            }
        };
        let logical_bytes = record.manifest.logical_bytes();
        rounds += 1;
        match to.commit(Commit { record, stored, refs, provenance, signatures }).await? {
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
            Err(error) if matches!(error.kind, Kind::Corrupt | Kind::Archived) => {
                search.reject(error)
            }
            outcome => return outcome,
        }
    }
    Err(search.failure())
}
