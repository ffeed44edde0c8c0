use std::path::PathBuf;

use clap::Args;

use crate::cli::delivery::store_alone;
use crate::cli::invocation::Invocation;
use crate::destination::published;
use crate::error::{Error, Result};
use crate::names::Artifact;
use crate::text::{counted, shown, size};
use crate::tree::{Differences, compare};
use crate::verify::damaged_files;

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
        let report = &invocation.report;
        report.set("verified", &false);
        let lease = self.dir.is_none().then(|| vec![self.artifact.clone().into()]);
        let sources = store_alone(invocation, lease)?;
        let digest = sources.resolve(&self.artifact).await?;
        report.set("manifest", &digest);

        let (manifest, differences, failure) = match &self.dir {
            Some(dir) => {
                let manifest = sources.manifest(digest).await?;
                let differences = compare(&invocation.ctx, &manifest, dir, false).await?;
                let Differences { damaged, missing, extra } = &differences;
                let paths = counted(damaged.len() + missing.len() + extra.len(), "path");
                let failure = Error::corrupt(format!(
                    "{} differs from {} in {paths}",
                    shown(dir.display()),
                    self.artifact
                ))
                .hint(match published(dir) {
                    Some(_) => "restore it with `onggi pull --replace`",
                    None => "`onggi pull` the artifact into a new folder",
                });
                let failure = (!differences.is_empty()).then_some(failure);
                (manifest, differences, failure)
            }
            None => {
                let record = sources.record(digest).await?;
                let (damaged, failure) = damaged_files(&sources, record.clone()).await?;
                (
                    record.manifest.clone(),
                    Differences { damaged, ..Differences::default() },
                    failure,
                )
            }
        };

        report.set_all(&differences);
        let Differences { damaged, missing, extra } = differences;
        for (fault, paths) in [("damaged", damaged), ("missing", missing), ("extra", extra)] {
            paths.iter().for_each(|path| report.print(format!("{fault}: {}", shown(path))));
        }
        failure.map_or(Ok(()), Err)?;
        report.set("verified", &true);
        let files = counted(manifest.files().len(), "file");
        report.print(format!("verified {files} ({}) of {digest}", size(manifest.logical_bytes())));
        Ok(())
    }
}
