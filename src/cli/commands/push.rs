use std::path::PathBuf;

use clap::Args;

use crate::cli::invocation::{Direction, Invocation};
use crate::cli::selection::read_profile;
use crate::cli::source_tree::SourceTreeArgs;
use crate::error::Result;
use crate::names::RefName;
use crate::ops::push::{PushOptions, Pushed, push};
use crate::text::{counted, size};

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
    #[command(flatten)]
    tree: SourceTreeArgs,
    /// Read back what the store already has, and send again whatever is damaged
    #[arg(long)]
    repair: bool,
    /// The folder to store
    dir: PathBuf,
}

impl Push {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let Self { mut refs, profile, tree, repair, dir } = self;
        let op = &invocation.op;
        let profile = match profile {
            Some(file) => Some(read_profile(op, &file, &[]).await?),
            None => None,
        };
        let (store, scan) = (invocation.store()?, tree.options(invocation, &dir)?);
        let mut seen = std::collections::BTreeSet::new();
        refs.retain(|name| seen.insert(name.clone()));
        let options = PushOptions { scan, refs, profile, repair };
        let Pushed { manifest: digest, files, logical_bytes } =
            push(op, &store, &dir, &options).await?;
        if options.refs.is_empty() && !repair {
            tracing::warn!(
                "without --ref the artifact lasts only for gc's grace period; name it with `onggi tag`"
            );
        }

        let output = &invocation.output;
        output.set("manifest", &digest);
        output.set("refs", &options.refs);
        invocation.report_stats(Direction::Writing, logical_bytes);
        output.print(digest.to_string());
        output.sum_up(format!(
            "pushed {} ({} in {:.1} s; {} sent)",
            counted(files, "file"),
            size(logical_bytes),
            invocation.seconds(),
            size(invocation.op.traffic().written.get())
        ));
        Ok(())
    }
}
