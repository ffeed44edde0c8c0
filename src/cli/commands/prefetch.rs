use std::path::PathBuf;

use clap::Args;

use crate::cli::delivery::{Access, SourceArgs, origins};
use crate::cli::invocation::{Direction, Invocation};
use crate::cli::selection::{SelectionArgs, choose};
use crate::error::Result;
use crate::names::Candidate;
use crate::prepare::{prefetch, resolve};
use crate::text::{counted, size};

/// Fill a node's cache, so that a later prepare reads nothing from the store
#[derive(Args)]
#[command(after_help = "\
Example:
  onggi prefetch --cache /var/cache/onggi --request request.yaml 'llama/*'")]
pub struct Prefetch {
    /// Fetch only the candidate that matches this profile, and not all of them
    #[arg(long, value_name = "FILE")]
    request: Option<PathBuf>,
    /// Refs, digests, or patterns in which * matches any text
    #[arg(required = true, value_name = "CANDIDATE")]
    candidates: Vec<Candidate>,
    #[command(flatten)]
    sources: SourceArgs,
    #[command(flatten)]
    selection: SelectionArgs,
}

impl Prefetch {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        self.sources.cache.require()?;
        let request = match &self.request {
            Some(file) => Some(self.selection.request(invocation, file).await?),
            None => None,
        };
        let sources = self.sources.open(invocation, &self.candidates, Access::Full)?;
        let digests = match request {
            Some(request) => vec![choose(invocation, &sources, &request, &self.candidates).await?],
            None => resolve(&sources, &self.candidates).await?.into_keys().collect(),
        };
        let report = &invocation.report;
        report.set("manifests", &digests);
        let (logical_bytes, is_complete) = prefetch(&sources, &digests).await?;
        if !is_complete {
            tracing::warn!(
                "the cache has no room for all of it; raise --cache-max or free some space"
            );
        }

        report.set("complete", &is_complete);
        invocation.report_stats(Direction::Reading, logical_bytes);
        digests.iter().for_each(|digest| report.print(digest.to_string()));
        let (count, bytes) = (counted(digests.len(), "artifact"), size(logical_bytes));
        let (seconds, origins) = (invocation.seconds(), origins(invocation));
        let share = if is_complete { "" } else { "part of " };
        report.sum_up(format!("prefetched {share}{count} ({bytes} in {seconds:.1} s; {origins})"));
        Ok(())
    }
}
