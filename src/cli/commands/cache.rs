use clap::Subcommand;

use crate::cli::cache::CacheArgs;
use crate::cli::invocation::Invocation;
use crate::cli::table::Table;
use crate::error::Result;
use crate::node::cache::{CacheStatus, Pruned};
use crate::ops::cache;
use crate::text::size;

/// Look at a node's cache, or shrink it
#[derive(Subcommand)]
#[command(after_help = "\
Example:
  onggi cache status --cache /var/cache/onggi")]
pub enum CacheCommand {
    /// Show what the cache holds
    #[command(after_help = "\
Example:
  onggi cache status --cache /var/cache/onggi")]
    Status(CacheArgs),
    /// Evict down to --cache-max and --cache-min-free, or without them all that no running command uses
    #[command(after_help = "\
Example:
  onggi cache prune --cache /var/cache/onggi --cache-max 100GiB")]
    Prune(CacheArgs),
}

impl CacheCommand {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let Invocation { op, output, .. } = invocation;
        match self {
            Self::Status(args) => {
                let status = cache::status(op, &args.require()?, args.limits().max).await?;
                output.record(&status);
                output.print(describe(&status));
            }
            Self::Prune(args) => {
                let pruned @ Pruned { freed_bytes, bytes } =
                    cache::prune(op, &args.require()?, args.limits()).await?;
                output.record(&pruned);
                output.print(format!(
                    "freed {}; the cache holds {}",
                    size(freed_bytes),
                    size(bytes)
                ));
            }
        }
        Ok(())
    }
}

fn describe(status: &CacheStatus) -> String {
    let limit = status.max_bytes.map(|max| format!(" of at most {}", size(max)));
    let mut table = Table::default();
    table.row(["cache", &status.directory]);
    table.row(["size".into(), size(status.bytes) + &limit.unwrap_or_default()]);
    table.row(["in use".into(), size(status.pinned_bytes)]);
    table.row(["artifacts".into(), status.artifacts.to_string()]);
    table.row(["frames".into(), status.frames.to_string()]);
    table.render()
}
