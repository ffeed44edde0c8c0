//! Copying one artifact, beside others.

use std::sync::Arc;
use std::time::SystemTime;

use super::CopyOptions;
use super::survey::{Present, TargetSurvey};
use super::target::CopyTarget;
use super::turns::{Stamp, Stamps, Turn};
use crate::digest::Digest;
use crate::error::{Error, Kind, Result, Setting};
use crate::fetch::untrusted;
use crate::format::bundle::Bundle;
use crate::format::record::Record;
use crate::names::RefName;
use crate::ops::refs::Recency;
use crate::store::{ArtifactKeys, Commit, CommitOutcome, Found, Signatures, Store};

/// Each further round needs a collector to have deleted what the round before relied on.
const MOST_ROUNDS: usize = 8;

pub struct Copier<'a> {
    pub from: &'a Arc<Store>,
    pub to: &'a Arc<Store>,
    pub target: CopyTarget,
    pub options: &'a CopyOptions,
    pub stamps: Stamps,
}

pub struct Job {
    pub digest: Digest,
    pub found: Found,
    pub work: Work,
}

pub enum Work {
    Everything,
    /// The target has the artifact and its signatures, and lacks only these refs, unless the others
    /// turn out to be out of order.
    Refs {
        unsettled: Vec<RefName>,
        moved: SystemTime,
    },
    /// Unless its refs turn out to be out of order.
    Nothing {
        logical_bytes: u64,
        moved: SystemTime,
    },
}

impl Copier<'_> {
    /// What is left to do, once an artifact that the target has is given the signatures that it
    /// lacks. The recency comes with it if that took no more reading. `source` are its keys there.
    pub async fn examine(
        &self,
        survey: &TargetSurvey,
        digest: Digest,
        found: Found,
        source: &ArtifactKeys,
    ) -> Result<(Option<Recency>, Job)> {
        if let Some(Present { record, unsettled, moved }) = survey.find(digest, &found.refs).await?
        {
            let recency = Recency::of(&record.manifest, found.moved);
            let work = match unsettled.is_empty() {
                true => Work::Nothing { logical_bytes: record.manifest.logical_bytes(), moved },
                false => Work::Refs { unsettled, moved },
            };
            let bundles = self.from.listed_bundles(digest, &source.signatures).await?;
            if self.trusts(digest, &bundles) {
                survey.secure_signatures(digest, bundles).await?;
                return Ok((Some(recency), Job { digest, found, work }));
            }
        }
        Ok((None, Job { digest, found, work: Work::Everything }))
    }

    /// Returns the size of the artifact's files.
    pub async fn run(&self, job: &Job, turn: Turn) -> Result<u64> {
        let refs = match job.work {
            Work::Nothing { logical_bytes, moved }
                if turn.is_in_order(moved, &self.stamps).await =>
            {
                turn.end(Some(Stamp::At(moved)), &self.stamps).await;
                return Ok(logical_bytes);
            }
            Work::Refs { ref unsettled, moved } if turn.is_in_order(moved, &self.stamps).await => {
                unsettled
            }
            _ => &job.found.refs,
        };
        let written = self.write(job.digest, refs, &turn).await;
        if written.as_ref().is_err_and(|error| !is_about_one_artifact(error)) {
            // The copy is over, so nothing is to be waited for.
            return written;
        }
        turn.end(written.is_ok().then_some(Stamp::ThisRun), &self.stamps).await;
        written
    }

    fn trusts(&self, digest: Digest, bundles: &[Bundle]) -> bool {
        let keys = self.options.trust.as_ref();
        keys.is_none_or(|keys| bundles.iter().any(|bundle| keys.accepts(digest, bundle)))
    }

    async fn write(&self, digest: Digest, refs: &[RefName], turn: &Turn) -> Result<u64> {
        let Self { from, to, target, options: CopyOptions { provenance, .. }, .. } = self;
        let bundles = from.bundles(digest).await?;
        if !self.trusts(digest, &bundles) {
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
                    (Arc::new(self.send(digest).await?), None)
                }
            };
            let logical_bytes = record.manifest.logical_bytes();
            rounds += 1;
            turn.wait_to_write().await;
            match to.commit(Commit { record, stored, refs, provenance, signatures }).await? {
                CommitOutcome::Committed => return Ok(logical_bytes),
                CommitOutcome::Lost(error) if rounds == MOST_ROUNDS => {
                    let cause =
                        format!("gc kept collecting what was being copied: {}", error.cause);
                    return Err(Error::new(Kind::Busy, cause)
                        .adjust(Setting::Grace, "try again, and give gc a longer --grace"));
                }
                CommitOutcome::Lost(_) => target.list_again().await?,
            }
        }
    }

    /// Sends what the target lacks by the first of the source's records that turns out to be whole.
    async fn send(&self, digest: Digest) -> Result<Record> {
        let mut search = self.from.records(digest);
        while let Some(stored) = search.next().await? {
            match self.target.complete(self.from, &stored.record).await {
                Err(error) if matches!(error.kind, Kind::Corrupt | Kind::Archived) => {
                    search.reject(error)
                }
                outcome => return outcome,
            }
        }
        Err(search.failure())
    }
}

/// Whether the other artifacts can still be copied.
pub fn is_about_one_artifact(error: &Error) -> bool {
    error.kind == Kind::Untrusted || error.is_damage()
}
