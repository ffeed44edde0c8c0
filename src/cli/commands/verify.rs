use std::path::PathBuf;

use clap::Args;

use crate::cli::invocation::Invocation;
use crate::error::Result;
use crate::names::Artifact;
use crate::ops::verify::{Verification, verify_folder, verify_stored};
use crate::text::{counted, escaped, size};
use crate::tree::Differences;

/// Read an artifact back from the store, or check a folder against it
#[derive(Args)]
#[command(after_help = "\
Examples:
  onggi verify llama/rngd/b4-s256
  onggi verify llama/rngd/b4-s256 --dir /models/ready")]
pub struct Verify {
    /// A ref, or sha256:<64 hex>
    artifact: Artifact,
    /// Check this folder, and not the store
    #[arg(long)]
    dir: Option<PathBuf>,
}

impl Verify {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let Invocation { op, output, .. } = invocation;
        output.set("verified", &false);
        let sources = invocation.store()?.into();
        let on_resolved = |digest| output.set("manifest", &digest);
        let Verification { manifest, differences, fault } = match &self.dir {
            Some(dir) => verify_folder(op, &sources, &self.artifact, dir, on_resolved).await?,
            None => verify_stored(op, &sources, &self.artifact, on_resolved).await?,
        };
        output.record(&differences);
        let Differences { damaged, missing, extra } = differences;
        for (what, paths) in [("damaged", damaged), ("missing", missing), ("extra", extra)] {
            paths.iter().for_each(|path| output.print(format!("{what}: {}", escaped(path))));
        }
        fault.map_or(Ok(()), Err)?;
        let digest = manifest.digest();
        output.set("verified", &true);
        let files = counted(manifest.files().len(), "file");
        output.print(format!("verified {files} ({}) of {digest}", size(manifest.logical_bytes())));
        Ok(())
    }
}
