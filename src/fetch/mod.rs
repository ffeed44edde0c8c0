//! Getting an artifact's bytes from the cheapest source that has them, and checking the result.
//!
//! The work is done in passes. A pass asks for every span of the output that is not yet verified.
//! The first trusts its sources, since the span hashes catch whatever is wrong; later ones find out
//! which source it was.

mod base;
mod early_flush;
mod estimate;
mod files;
mod intake;
mod joiner;
mod output;
mod pass;
mod sources;
mod wants;
mod writeback;

use std::sync::Arc;

pub use base::Base;
pub use estimate::{cache_holds, fetch_bytes};
pub use files::Files;
pub use output::{Output, Sink};
pub use sources::Sources;

use self::intake::Trust;
use self::pass::Pass;
use self::wants::Wants;
use crate::digest::StreamId;
use crate::error::{Error, Result};
use crate::format::record::Record;
use crate::store::RecordSearch;

/// What to fetch for, and how.
#[derive(Default)]
pub struct Job {
    /// Without one, frames only go into the cache.
    pub output: Option<Arc<Output>>,
    /// Older trees, in the order in which to try them.
    pub bases: Vec<Base>,
    /// Check all that any command could need, and go on past damage to learn all that it costs.
    pub exhaustive: bool,
}

/// Fetches until the output is verified, turning to the artifact's other records when one is not
/// whole. Returns the record that served.
pub async fn fetch(
    sources: &Arc<Sources>,
    mut record: Arc<Record>,
    job: &Job,
) -> Result<Arc<Record>> {
    let mut others: Option<RecordSearch> = None;
    loop {
        let damage = match fetch_by(sources, &record, job).await? {
            Ok(()) => return Ok(record),
            Err(damage) => damage,
        };
        tracing::debug!("{}; looking for another record", damage.cause);
        let others = match &mut others {
            Some(others) => others,
            None => others.insert(sources.store().await?.records(record.digest())),
        };
        others.reject(damage);
        record = loop {
            match others.next().await? {
                Some(other) if other.record.recipe == record.recipe => {}
                Some(other) => break other.record,
                None => return Err(others.failure()),
            }
        };
        sources.remember(&record).await;
    }
}

/// The inner error is damage that another record may not have.
async fn fetch_by(sources: &Arc<Sources>, record: &Arc<Record>, job: &Job) -> Result<Result<()>> {
    let _pin = sources.pin(std::slice::from_ref(record)).await;
    let levels: &[Trust] = match job.output {
        Some(_) if !job.exhaustive => &[Trust::All, Trust::CheckedFrames, Trust::StoreOnly],
        _ => &[Trust::CheckedFrames],
    };
    for &trust in levels {
        let bases = if trust == Trust::All { job.bases.clone() } else { Vec::new() };
        let plans = bases.iter().map(|base| base.plan.clone()).collect();
        let wants = Wants::plan(sources, record, job.output.as_ref(), plans).await;
        let pass = Pass::new(sources, record, job, trust, bases);
        match pass.run(wants).await? {
            Ok(()) if job.output.as_ref().is_none_or(|output| output.is_verified()) => {
                return Ok(Ok(()));
            }
            Ok(()) => tracing::debug!("some bytes were wrong or missing; fetching them again"),
            Err(damage) => return Ok(Err(damage)),
        }
    }
    Ok(Err(Error::corrupt("its stored bytes do not match its hashes")))
}

fn uncovered(stream: StreamId) -> Error {
    Error::corrupt(format!("no pack holds all that is needed of stream {stream}"))
}
