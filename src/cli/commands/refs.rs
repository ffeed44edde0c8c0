use clap::Args;

use crate::cli::invocation::Invocation;
use crate::error::Result;
use crate::names::{Artifact, RefName};
use crate::ops::refs::{self, RemovedRef};

/// Make a ref name an artifact that is in the store
#[derive(Args)]
#[command(after_help = "\
Example:
  onggi tag llama/rngd/candidate llama/rngd/stable")]
pub struct Tag {
    /// A ref, or sha256:<64 hex>
    artifact: Artifact,
    /// The ref to make or move
    name: RefName,
}

impl Tag {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let tagged =
            refs::tag(&invocation.op, &invocation.store()?, &self.artifact, &self.name).await?;
        invocation.output.record(&tagged);
        invocation.output.print(tagged.manifest.to_string());
        Ok(())
    }
}

/// Remove refs; their artifacts stay usable by digest for gc's grace period
#[derive(Args)]
#[command(after_help = "\
Example:
  onggi rm-ref llama/rngd/old")]
pub struct RmRef {
    /// The refs to remove
    #[arg(required = true, value_name = "NAME")]
    names: Vec<RefName>,
}

impl RmRef {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let report = refs::remove(&invocation.op, &invocation.store()?, &self.names).await?;
        invocation.output.record(&report);
        for RemovedRef { name, manifest } in report.removed {
            invocation.output.print(format!("removed {name}, which named {manifest}"));
        }
        Ok(())
    }
}
