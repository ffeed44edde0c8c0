//! Copying artifacts between stores, as stored: frames are checked, and never decoded.

mod copier;
mod index;
mod survey;
mod target;
mod turns;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use serde::Serialize;

use self::copier::{Copier, Job, is_about_one_artifact};
use self::survey::TargetSurvey;
use self::target::CopyTarget;
use self::turns::{Stamps, in_turns};
use super::refs::Recency;
use crate::digest::Digest;
use crate::error::{Error, Kind, Result};
use crate::format::notes::Provenance;
use crate::names::{Artifact, Candidate, RefName};
use crate::runtime::Operation;
use crate::signing::TrustedKeys;
use crate::store::{Found, PACK_BYTES_AT_ONCE, Store, StoreHandle};
use crate::text::counted;

const NAMES_IN_ERROR: usize = 20;
/// As stored. Each artifact under way holds its record decoded, at up to 32 times that size.
const RECORD_BYTES_AT_ONCE: u64 = 2 << 20;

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

    let (sources, survey) = futures::try_join!(
        from.artifact_keys(wanted.keys().copied()),
        TargetSurvey::take(to, &wanted)
    )?;
    let records = sources.values().chain(survey.artifacts()).flat_map(|keys| &keys.records);
    let at_once = to.at_once(RECORD_BYTES_AT_ONCE, records.map(|record| record.size));
    let target = CopyTarget::new(to, survey.packs.iter().map(|(&id, pack)| (id, pack.size)));
    let copier = &Copier { from, to, target, options, stamps: Stamps::default() };

    let examine = |(digest, found)| copier.examine(&survey, digest, found, &sources[&digest]);
    let jobs = stream::iter(wanted).map(examine).buffered(at_once).try_collect().await?;
    drop(survey);
    let turns = in_turns(with_recency(from, jobs, at_once).await?);
    let runs = stream::iter(turns).enumerate().map(|(place, (turn, job))| async move {
        match copier.run(&job, turn).await {
            Err(error) if !is_about_one_artifact(&error) => Err(error),
            outcome => Ok((place, (job, outcome))),
        }
    });
    let outcomes: BTreeMap<_, _> = runs.buffer_unordered(at_once).try_collect().await?;

    let mut report = CopyReport::default();
    for (Job { digest: manifest, found, .. }, outcome) in outcomes.into_values() {
        let Found { refs, is_named, .. } = found;
        match outcome {
            Ok(logical_bytes) => report.artifacts.push(Copied { manifest, refs, logical_bytes }),
            Err(error) if error.kind == Kind::Untrusted && !is_named => {
                report.rejected.push(NotCopied { manifest, refs, error });
            }
            Err(error) => report.failed.push(NotCopied { manifest, refs, error }),
        }
    }
    report.artifacts.sort_by_key(|artifact| artifact.manifest);
    futures::join!(reading.release(), writing.release());
    Ok(report)
}

/// Reads the source's manifests for the jobs whose recency is not known yet.
async fn with_recency(
    from: &Arc<Store>,
    jobs: Vec<(Option<Recency>, Job)>,
    at_once: usize,
) -> Result<Vec<(Recency, Job)>> {
    from.expect_lookups(jobs.iter().filter(|(known, _)| known.is_none()).count()).await?;
    let has_several = jobs.len() > 1;
    let rank = |(mut recency, job): (Option<Recency>, Job)| async move {
        if recency.is_none() && has_several {
            // An artifact that cannot be read fails in its turn.
            let manifest = from.manifest(job.digest).await.ok();
            recency = manifest.map(|manifest| Recency::of(&manifest, job.found.moved));
        }
        (recency.unwrap_or_default(), job)
    };
    Ok(stream::iter(jobs).map(rank).buffered(at_once).collect().await)
}
