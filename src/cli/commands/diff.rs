use clap::Args;

use crate::cli::invocation::Invocation;
use crate::cli::table::Table;
use crate::diff::PathChanges;
use crate::error::Result;
use crate::names::Artifact;
use crate::ops::diff::{FileReport, RangeReport, Totals, diff};
use crate::text::{counted, escaped, size};

/// Show which bytes of one artifact another already has, reading no payload
#[derive(Args)]
#[command(after_help = "\
Examples:
  onggi diff llama/rngd/b4-s256 llama/rngd/b8-s256
  onggi diff --ranges --json llama/rngd/b4-s256 llama/rngd/b8-s256")]
pub struct Diff {
    /// List every range of every file
    #[arg(long)]
    ranges: bool,
    /// The artifact that a node has
    base: Artifact,
    /// The artifact that it wants
    target: Artifact,
}

impl Diff {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let store = invocation.store()?;
        let report = diff(&invocation.op, &store, &self.base, &self.target, self.ranges).await?;
        invocation.output.record(&report);
        if !invocation.global.json {
            let conclusion = conclusion(report.totals, report.new_stored);
            invocation.output.print(describe(&report.files, &report.paths) + &conclusion);
        }
        Ok(())
    }
}

fn describe(files: &[FileReport], paths: &PathChanges) -> String {
    let differing: Vec<_> = files
        .iter()
        .filter(|file| {
            !file.changed.is_empty() || (&file.base, file.base_size) != (&file.path, file.size)
        })
        .collect();
    let mut text = String::new();
    if !differing.is_empty() {
        let mut table = Table::new(["PATH", "SIZE", "SAME", "MOVED", "NEW", "BASE"]);
        for FileReport { path, base, size: bytes, totals, .. } in &differing {
            let sizes = [*bytes, totals.same, totals.moved, totals.new].map(size);
            let base = if base.is_empty() { "-" } else { base };
            table.row([path.to_string()].into_iter().chain(sizes).chain([base.to_string()]));
        }
        text = table.render();
    }
    for file in differing {
        if let Some(ranges) = &file.ranges {
            let mut table = Table::new(["OFFSET", "LENGTH", "KIND", "SOURCE"]);
            for RangeReport { offset, length, kind, source_file, source_offset } in ranges {
                let source = source_file
                    .as_ref()
                    .zip(*source_offset)
                    .map(|(file, offset)| format!("{file} at {offset}"));
                table.row([
                    offset.to_string(),
                    length.to_string(),
                    kind.to_string(),
                    source.unwrap_or_default(),
                ]);
            }
            text += &format!(
                "\n{}, {}:\n{}",
                escaped(&file.path),
                counted(ranges.len(), "range"),
                table.render()
            );
        }
    }
    let lists = [
        ("added", &paths.added),
        ("removed", &paths.removed),
        ("mode, type or link changed", &paths.retyped),
    ];
    for (what, list) in lists {
        list.iter().for_each(|path| text += &format!("{what}: {}\n", escaped(path)));
    }
    text
}

fn conclusion(Totals { same, moved, new }: Totals, new_stored: u64) -> String {
    let [same, moved, new, fetched] = [same, moved, new, new_stored].map(size);
    format!("{same} same, {moved} moved, {new} new; a node with the base would fetch {fetched}")
}
