use std::collections::{BTreeMap, BTreeSet};

use clap::Args;
use serde::Serialize;

use crate::cli::invocation::Invocation;
use crate::cli::table::Table;
use crate::digest::Digest;
use crate::error::Result;
use crate::names::{Pattern, RefName};
use crate::profile::Profile;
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

#[derive(Serialize)]
struct Row<'a> {
    name: &'a RefName,
    manifest: Digest,
    /// `None` if the artifact cannot be read.
    logical_bytes: Option<u64>,
    profile: Option<&'a Profile>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Ls {
    pub async fn run(self, invocation: &Invocation) -> Result<()> {
        let store = &invocation.store().await?;
        let refs = store.find_refs(&self.pattern.unwrap_or_else(Pattern::everything)).await?;
        let digests: BTreeSet<Digest> = refs.values().copied().collect();
        store.expect_lookups(digests.len()).await?;
        let read = store.each(digests, |digest| async move {
            match store.manifest(digest).await {
                Err(error) if !error.is_damage() => Err(error),
                read => Ok((
                    digest,
                    read.map(|manifest| (manifest.logical_bytes(), manifest.profile().cloned())),
                )),
            }
        });
        let read: BTreeMap<_, _> = read.await?.into_iter().collect();

        let rows: Vec<_> = refs
            .iter()
            .map(|(name, &manifest)| {
                let artifact = read[&manifest].as_ref();
                Row {
                    name,
                    manifest,
                    logical_bytes: artifact.ok().map(|(bytes, _)| *bytes),
                    profile: artifact.ok().and_then(|(_, profile)| profile.as_ref()),
                    error: artifact.err().map(ToString::to_string),
                }
            })
            .collect();
        invocation.report.set("refs", &rows);
        if rows.is_empty() {
            invocation.report.sum_up("no refs");
        } else {
            invocation.report.print(table(&rows));
        }
        Ok(())
    }
}

fn table(rows: &[Row]) -> String {
    let mut table = Table::new([
        "REF", "DIGEST", "SIZE", "DEVICE", "SDK", "FIRMWARE", "TP", "BATCH", "SEQUENCE",
    ]);
    for row in rows {
        let bytes = row.logical_bytes.map_or("unreadable".into(), size);
        let mut cells = vec![row.name.to_string(), row.manifest.short(), bytes];
        if let Some(profile) = row.profile {
            cells.extend([&profile.device, &profile.sdk, &profile.firmware].map(String::clone));
            cells.extend(
                [profile.tp, profile.batch, profile.sequence].map(|number| number.to_string()),
            );
        }
        table.row(cells);
    }
    table.render()
}
