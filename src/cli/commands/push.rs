use std::path::PathBuf;
use std::sync::Arc;

use clap::Args;

use crate::cli::invocation::{Direction, Invocation};
use crate::cli::nesting::{nested, path_within};
use crate::cli::selection::read_profile;
use crate::error::Result;
use crate::names::RefName;
use crate::push::{Options, push};
use crate::store::Store;
use crate::text::{counted, size};
use crate::tree::{ScanOptions, scan};

/// Store a folder, sending only what the store lacks, and print its digest
#[derive(Args)]
#[command(after_help = "\
Example:
  onggi push --ref llama/rngd/b4-s256 --profile profile.yaml --exclude '*.log' build/")]
pub struct Push {
    /// Name the artifact; may be repeated
    #[arg(long = "ref", value_name = "NAME")]
    refs: Vec<RefName>,
    /// What the build was made from and for, as JSON or YAML; - reads standard input
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
    /// Leave out what matches, in gitignore syntax; may be repeated
    #[arg(long, value_name = "GLOB")]
    exclude: Vec<String>,
    /// Store what links that leave the folder point to
    #[arg(long)]
    follow_symlinks: bool,
    /// Store modes 0644 and 0755, so that any user can read the files
    #[arg(long)]
    normalize_modes: bool,
    /// Read back what the store already has, and send again whatever is damaged
    #[arg(long)]
    repair: bool,
    /// The folder to store
    dir: PathBuf,
}

impl Push {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let Self { mut refs, profile, exclude, follow_symlinks, normalize_modes, repair, dir } =
            self;
        let profile = match profile {
            Some(file) => Some(read_profile(invocation, &file, &[]).await?),
            None => None,
        };
        let connection = invocation.connection()?;
        let scanning = ScanOptions { excludes: exclude, follow_symlinks, normalize_modes };
        if let Some(store) = invocation.store_folder()?
            && let Some(inside) = path_within(&store, &dir)
            && !scanning.excludes_folder(&inside)?
        {
            return Err(
                nested("store", &store, &dir).hint("keep it somewhere else, or --exclude it")
            );
        }
        let tree = Arc::new(invocation.blocking(move || scan(&dir, &scanning)).await?);
        let (files, logical_bytes) = (tree.files.len(), tree.size());

        let mut seen = std::collections::BTreeSet::new();
        refs.retain(|name| seen.insert(name.clone()));
        let options = Options { refs, profile, repair };
        let digest = push(&Store::open_or_create(connection.await?).await?, tree, &options).await?;
        if options.refs.is_empty() && !repair {
            tracing::warn!(
                "without --ref the artifact lasts only for gc's grace period; name it with `onggi tag`"
            );
        }

        let report = &invocation.report;
        report.set("manifest", &digest);
        report.set("refs", &options.refs);
        invocation.report_stats(Direction::Writing, logical_bytes);
        report.print(digest.to_string());
        report.sum_up(format!(
            "pushed {} ({} in {:.1} s; {} sent)",
            counted(files, "file"),
            size(logical_bytes),
            invocation.seconds(),
            size(invocation.ctx.traffic.written.get())
        ));
        Ok(())
    }
}
