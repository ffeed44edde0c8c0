use std::path::PathBuf;

use clap::Args;

use crate::cli::delivery::{Access, DeliveryArgs};
use crate::cli::invocation::Invocation;
use crate::error::Result;
use crate::names::Artifact;
use crate::text::shown;

/// Put one artifact into a folder, verified and all at once
#[derive(Args)]
#[command(after_help = "\
Example:
  onggi pull --cache /var/cache/onggi llama/rngd/b4-s256 /models/llama")]
pub struct Pull {
    /// A ref, or sha256:<64 hex>
    artifact: Artifact,
    /// The folder to make
    dest: PathBuf,
    #[command(flatten)]
    delivery: DeliveryArgs,
}

impl Pull {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        invocation.report.set("ready", &false);
        self.delivery.precheck(invocation, &self.dest)?;
        let sources = self.delivery.sources.open(
            invocation,
            &[self.artifact.clone().into()],
            Access::Full,
        )?;
        let digest = sources.resolve(&self.artifact).await?;
        invocation.report.set("manifest", &digest);
        let directory = self.delivery.deliver(invocation, &sources, digest, &self.dest).await?;
        invocation.report.print(shown(directory));
        Ok(())
    }
}
