use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use crate::cli::invocation::Invocation;
use crate::error::Result;
use crate::tree::{ScanOptions, digest_file, digest_tree, scan};

/// Print a file's SHA-256, or the digest that `push --normalize-modes` would give a folder
#[derive(Args)]
#[command(after_help = "\
Examples:
  onggi digest checkpoint/           # for a profile's model_source
  onggi digest build-options.json    # for its options")]
pub struct Digest {
    /// In a folder, leave out what matches, in gitignore syntax; may be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// In a folder, count what links that leave it point to
    #[arg(long)]
    follow_symlinks: bool,
    /// A file or a folder
    path: PathBuf,
}

impl Digest {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let Self { exclude, follow_symlinks, path } = self;
        let digest = if path.is_dir() {
            let scanning =
                ScanOptions { excludes: exclude, follow_symlinks, normalize_modes: true };
            let tree = invocation.blocking(move || scan(&path, &scanning)).await?;
            digest_tree(&invocation.ctx, Arc::new(tree)).await?
        } else {
            invocation.blocking(move || digest_file(&path)).await?
        };
        invocation.report.set("digest", &digest);
        invocation.report.print(digest.to_string());
        Ok(())
    }
}
