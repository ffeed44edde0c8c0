use clap::Args;

use crate::cli::invocation::Invocation;
use crate::cli::table::Table;
use crate::error::Result;
use crate::names::Pattern;
use crate::ops::catalog::{ListedRef, list};
use crate::text::size;

/// List refs, with their digests, sizes and profiles
#[derive(Args)]
#[command(after_help = "\
Example:
  onggi ls 'llama/*'")]
pub struct Ls {
    /// Only the refs that match; * matches any text, slashes included
    pattern: Option<Pattern>,
}

impl Ls {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let Invocation { op, output, .. } = invocation;
        let pattern = self.pattern.unwrap_or_else(Pattern::everything);
        let listing = list(op, &invocation.store()?, &pattern).await?;
        output.record(&listing);
        if listing.refs.is_empty() {
            output.sum_up("no refs");
        } else {
            output.print(table(&listing.refs));
        }
        Ok(())
    }
}

fn table(rows: &[ListedRef]) -> String {
    let mut table = Table::new([
        "REF", "DIGEST", "SIZE", "DEVICE", "SDK", "FIRMWARE", "TP", "BATCH", "SEQUENCE",
    ]);
    for row in rows {
        let bytes = row.logical_bytes.map_or("unreadable".into(), size);
        let mut cells = vec![row.name.to_string(), row.manifest.short(), bytes];
        if let Some(profile) = &row.profile {
            cells.extend([&profile.device, &profile.sdk, &profile.firmware].map(String::clone));
            cells.extend(
                [profile.tp, profile.batch, profile.sequence].map(|number| number.to_string()),
            );
        }
        table.row(cells);
    }
    table.render()
}
