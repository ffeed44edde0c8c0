use clap::Args;
use serde_json::json;

use crate::cli::invocation::Invocation;
use crate::error::Result;
use crate::names::{Artifact, RefName};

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
        let digest = invocation.store().await?.tag(&self.artifact, &self.name).await?;
        invocation.report.set("manifest", &digest);
        invocation.report.set("refs", &[&self.name]);
        invocation.report.print(digest.to_string());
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
        let removed = invocation.store().await?.remove_refs(&self.names).await?;
        let rows: Vec<_> = removed
            .iter()
            .map(|(name, digest)| json!({"name": name, "manifest": digest}))
            .collect();
        invocation.report.set("removed", &rows);
        for (name, digest) in removed {
            invocation.report.print(format!("removed {name}, which named {digest}"));
        }
        Ok(())
    }
}
