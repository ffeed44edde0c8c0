use clap::Args;

use crate::backend::Location;
use crate::cli::invocation::{Direction, Invocation};
use crate::cli::store::other_store;
use crate::cli::table::Table;
use crate::error::Result;
use crate::names::{Candidate, RefName};
use crate::ops::copy::copy;
use crate::text::{counted, size};

/// Copy artifacts and their refs to another store, sending only what it lacks
#[derive(Args)]
#[command(after_help = "\
Example:
  onggi copy --store s3://models --to /media/usb/models 'llama/*'")]
pub struct Copy {
    /// The store to copy to, which is made if the place is empty or absent
    #[arg(long, value_name = "STORE")]
    to: String,
    /// Refs, digests, or patterns in which * matches any text
    #[arg(required = true, value_name = "CANDIDATE")]
    candidates: Vec<Candidate>,
}

impl Copy {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let location: Location = self.to.parse()?;
        let (from, to) = (invocation.store()?, other_store(location.clone()));
        let copied = copy(&invocation.op, &from, &to, &self.candidates).await?;

        for artifact in copied.iter().filter(|artifact| artifact.refs.is_empty()) {
            let digest = artifact.manifest;
            tracing::warn!("{digest} has no ref there, so it lasts only for gc's grace period");
        }
        let output = &invocation.output;
        output.set("artifacts", &copied);
        invocation.report_stats(
            Direction::Both,
            copied.iter().map(|artifact| artifact.logical_bytes).sum(),
        );
        let mut table = Table::default();
        for artifact in &copied {
            table.row(
                [artifact.manifest.to_string()]
                    .into_iter()
                    .chain(artifact.refs.iter().map(RefName::to_string)),
            );
        }
        output.print(table.render());
        let (count, sent) =
            (counted(copied.len(), "artifact"), size(invocation.op.traffic().written.get()));
        output.sum_up(format!(
            "copied {count} to {location} ({sent} sent in {:.1} s)",
            invocation.seconds()
        ));
        Ok(())
    }
}
