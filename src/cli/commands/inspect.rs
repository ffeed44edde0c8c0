use clap::Args;

use crate::cli::invocation::Invocation;
use crate::cli::output::Output;
use crate::cli::table::Table;
use crate::error::Result;
use crate::format::manifest::{Manifest, Node};
use crate::names::{Artifact, RefName};
use crate::ops::catalog::{Inspection, PastVersion, inspect};
use crate::text::{counted, size};

const ENTRIES_SHOWN: usize = 200;

/// Show an artifact's profile and files, and a ref's recent history
#[derive(Args)]
#[command(after_help = "\
Example:
  onggi inspect llama/rngd/b4-s256")]
pub struct Inspect {
    /// A ref, or sha256:<64 hex>
    artifact: Artifact,
}

impl Inspect {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let Invocation { op, output, .. } = invocation;
        let mut known = Vec::new();
        let inspected = inspect(op, &invocation.store()?, &self.artifact, |history| {
            output.set("history", &history);
            known = history.to_vec();
        })
        .await;
        let still_exists = known.first().is_some_and(|latest| latest.manifest.is_some());
        if inspected.is_err() && still_exists {
            print_history(output, &known);
        }
        let Inspection { manifest, refs, history } = inspected?;
        output.set("manifest", &manifest.digest());
        output.set("refs", &refs);
        output.set("logical_bytes", &manifest.logical_bytes());
        output.set("profile", &manifest.profile());
        output.set("entries", &manifest.entries());
        output.set("history", &history);
        output.print(overview(&manifest, &refs));
        output.print(format!("\n{}", entries(&manifest)));
        print_history(output, &history);
        Ok(())
    }
}

fn print_history(output: &Output, history: &[PastVersion]) {
    if history.is_empty() {
        return;
    }
    let mut table = Table::new(["SINCE", "THE REF HAS NAMED"]);
    for PastVersion { manifest, time } in history {
        table.row([time.clone(), manifest.map_or("(removed)".into(), |digest| digest.to_string())]);
    }
    output.print(format!("\n{}", table.render()));
}

fn overview(manifest: &Manifest, refs: &[RefName]) -> String {
    let mut table = Table::default();
    table.row(["digest".into(), manifest.digest().to_string()]);
    let names: Vec<_> = refs.iter().map(RefName::to_string).collect();
    table.row(["refs".into(), if names.is_empty() { "none".into() } else { names.join(", ") }]);
    let files = counted(manifest.files().len(), "file");
    table.row(["size".into(), format!("{} in {files}", size(manifest.logical_bytes()))]);
    match manifest.profile() {
        Some(profile) => {
            profile.fields().into_iter().for_each(|field| table.row(<[String; 2]>::from(field)))
        }
        None => table.row(["profile", "none"]),
    }
    table.render()
}

fn entries(manifest: &Manifest) -> String {
    let mut table = Table::new(["MODE", "SIZE", "PATH"]);
    for entry in manifest.entries().iter().take(ENTRIES_SHOWN) {
        let path = &entry.path;
        table.row(match &entry.node {
            Node::File { mode, size: bytes, .. } => {
                [format!("{mode:04o}"), size(*bytes), path.clone()]
            }
            Node::Folder { mode } => [format!("{mode:04o}"), String::new(), format!("{path}/")],
            Node::Link { target } => ["link".into(), String::new(), format!("{path} -> {target}")],
        });
    }
    match manifest.entries().len().saturating_sub(ENTRIES_SHOWN) {
        0 => table.render(),
        more => format!("{}and {more} more, which --json lists", table.render()),
    }
}
