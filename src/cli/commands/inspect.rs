use std::time::{Duration, UNIX_EPOCH};

use clap::Args;
use serde::Serialize;

use crate::cli::invocation::Invocation;
use crate::cli::report::Report;
use crate::cli::table::Table;
use crate::digest::Digest;
use crate::error::Result;
use crate::format::manifest::{Manifest, Node};
use crate::names::{Artifact, Pattern, RefName};
use crate::store::{History, Version};
use crate::text::{counted, size};

const VERSIONS_SHOWN: usize = 20;
const ENTRIES_SHOWN: usize = 200;
/// The end of the year 9999.
const LAST_PRINTABLE: Duration = Duration::from_secs(253_402_300_799);

/// Show an artifact's profile and files, and a ref's recent history
#[derive(Args)]
#[command(after_help = "\
Example:
  onggi inspect llama/rngd/b4-s256")]
pub struct Inspect {
    /// A ref, or sha256:<64 hex>
    artifact: Artifact,
}

#[derive(Serialize)]
struct Change {
    /// `None` where the ref was removed.
    manifest: Option<Digest>,
    time: String,
}

impl Inspect {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let store = invocation.store().await?;
        let (digest, history) = match &self.artifact {
            Artifact::Digest(digest) => (*digest, Vec::new()),
            Artifact::Ref(name) => {
                let history = store.history(name).await?;
                // Also when what follows fails: the history is the way back to a good version.
                invocation.report.set("history", &changes(&history));
                let Some(digest) = history.target() else {
                    return Err(store.no_such_ref(name).await);
                };
                (digest, changes(&history))
            }
        };
        let report = &invocation.report;
        let manifest =
            store.manifest(digest).await.inspect_err(|_| print_history(report, &history))?;
        let all_refs = store.find_refs(&Pattern::everything()).await?;
        let refs: Vec<RefName> =
            all_refs.into_iter().filter(|(_, to)| *to == digest).map(|(name, _)| name).collect();

        report.set("manifest", &digest);
        report.set("refs", &refs);
        report.set("logical_bytes", &manifest.logical_bytes());
        report.set("profile", &manifest.profile());
        report.set("entries", &manifest.entries());
        report.set("history", &history);
        report.print(overview(&manifest, &refs));
        report.print(format!("\n{}", entries(&manifest)));
        print_history(report, &history);
        Ok(())
    }
}

/// Newest first.
fn changes(history: &History) -> Vec<Change> {
    let change = |version: &Version| {
        let time = humantime::format_rfc3339_seconds(
            version.sealed?.clamp(UNIX_EPOCH, UNIX_EPOCH + LAST_PRINTABLE),
        );
        version.is_visible().then(|| Change { manifest: version.id.target, time: time.to_string() })
    };
    let mut changes: Vec<_> = history.0.iter().filter_map(change).collect();
    changes.dedup_by_key(|change| change.manifest);
    changes.into_iter().rev().take(VERSIONS_SHOWN).collect()
}

fn print_history(report: &Report, history: &[Change]) {
    if history.is_empty() {
        return;
    }
    let mut table = Table::new(["SINCE", "THE REF HAS NAMED"]);
    for Change { manifest, time } in history {
        table.row([time.clone(), manifest.map_or("(removed)".into(), |digest| digest.to_string())]);
    }
    report.print(format!("\n{}", table.render()));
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
