use clap::Subcommand;

use crate::cache::{Cache, Pruned, Status};
use crate::cli::delivery::{Access, CacheArgs};
use crate::cli::invocation::Invocation;
use crate::cli::table::Table;
use crate::error::{IoContext, Result};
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
    /// Evict down to --cache-max, or without it all that no running command uses
    #[command(after_help = "\
Example:
  onggi cache prune --cache /var/cache/onggi --cache-max 100GiB")]
    Prune(CacheArgs),
}

impl CacheCommand {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let report = &invocation.report;
        match self {
            Self::Status(args) => {
                let (dir, cache) = (args.require()?, args.open(invocation, Access::ReadOnly)?);
                // One that we may not read must not pass for an empty one.
                match dir.read_dir() {
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                    listing => drop(listing.at("read the cache", &dir)?),
                }
                let status = Status {
                    max_bytes: args.max(),
                    ..invocation.blocking(move || cache.status()).await
                };
                report.set_all(&status);
                report.print(describe(&status));
            }
            Self::Prune(args) => {
                // A mistyped path must not become a cache.
                let is_absent = Cache::is_absent(&args.require()?);
                let access = if is_absent { Access::ReadOnly } else { Access::Full };
                let cache = args.open(invocation, access)?;
                let pruned @ Pruned { freed_bytes, bytes } =
                    invocation.blocking(move || cache.prune()).await;
                report.set_all(&pruned);
                report.print(format!(
                    "freed {}; the cache holds {}",
                    size(freed_bytes),
                    size(bytes)
                ));
            }
        }
        Ok(())
    }
}

fn describe(status: &Status) -> String {
    let limit = status.max_bytes.map(|max| format!(" of at most {}", size(max)));
    let mut table = Table::default();
    table.row(["cache", &status.directory]);
    table.row(["size".into(), size(status.bytes) + &limit.unwrap_or_default()]);
    table.row(["in use".into(), size(status.pinned_bytes)]);
    table.row(["artifacts".into(), status.artifacts.to_string()]);
    table.row(["frames".into(), status.frames.to_string()]);
    table.render()
}
