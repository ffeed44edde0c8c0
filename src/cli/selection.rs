//! Reading a request, and showing people how the candidates compared with it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::Value;

use super::invocation::Invocation;
use super::table::Table;
use crate::digest::Digest;
use crate::error::{Error, IoContext, Kind, Result};
use crate::fetch::Sources;
use crate::names::{Candidate, RefName};
use crate::prepare::{self, Rejected, Request, Selection};
use crate::profile::{self, Assignment, MAX_PROFILE_BYTES, Profile};
use crate::text::{counted, shown};

const NEAREST_SHOWN: usize = 5;

#[derive(Args)]
#[command(next_help_heading = "Selection")]
pub struct SelectionArgs {
    /// Override a field of the request, such as firmware=2026.4.0 or extra.driver=1.2
    #[arg(long, value_name = "FIELD=VALUE", requires = "request")]
    set: Vec<Assignment>,
    /// Also accept a larger batch and sequence; the smallest shape wins
    #[arg(long, requires = "request")]
    allow_padding: bool,
}

impl SelectionArgs {
    pub async fn request(&self, invocation: &Invocation, file: &Path) -> Result<Request> {
        let profile = read_profile(invocation, file, &self.set).await?;
        Ok(Request { profile, allow_padding: self.allow_padding })
    }
}

/// Reads a profile from a file, or from standard input if the name is `-`.
pub async fn read_profile(
    invocation: &Invocation,
    file: &Path,
    sets: &[Assignment],
) -> Result<Profile> {
    let path = PathBuf::from(file);
    let is_stdin = path == Path::new("-");
    let name = if is_stdin { "standard input".into() } else { shown(path.display()) };
    let read = move || {
        let source: Box<dyn Read> = if is_stdin {
            Box::new(std::io::stdin())
        } else {
            Box::new(File::open(&path).at("read", &path)?)
        };
        let mut bytes = Vec::new();
        source
            .take(MAX_PROFILE_BYTES as u64 + 1)
            .read_to_end(&mut bytes)
            .at("read", &path)
            .map(|_| bytes)
    };
    let bytes = invocation
        .blocking(read)
        .await
        .map_err(|error| Error { kind: Kind::InvalidInput, ..error })?;
    profile::parse(&bytes, sets).map_err(|error| error.about(name))
}

/// Selects, reports the selection, and returns the winner.
pub async fn choose(
    invocation: &Invocation,
    sources: &Sources,
    request: &Request,
    candidates: &[Candidate],
) -> Result<Digest> {
    let mut selection = prepare::select(sources, request, candidates).await?;
    let report = &invocation.report;
    report.set("selection", &selection);
    // A candidate with no profile to compare is further from the request than any with one.
    selection.rejected.sort_by_key(|candidate| candidate.mismatches.is_empty());
    if !selection.rejected.is_empty() {
        report.sum_up(rejections(&selection.rejected));
    }
    let winner = selection.manifest.ok_or_else(|| no_match(&selection))?;
    let padding = selection
        .padded
        .filter(|shape| {
            (shape.batch, shape.sequence) != (request.profile.batch, request.profile.sequence)
        })
        .map(|shape| format!(", padded to batch {} and sequence {}", shape.batch, shape.sequence));
    report.sum_up(format!(
        "selected: {}{}",
        describe(winner, &selection.refs),
        padding.unwrap_or_default()
    ));
    Ok(winner)
}

/// An artifact by a ref and its short digest, or by the digest alone.
pub fn describe(digest: Digest, refs: &[RefName]) -> String {
    match refs.first() {
        Some(name) => format!("{name} ({})", digest.short()),
        None => digest.short(),
    }
}

fn label(rejected: &Rejected) -> String {
    rejected.refs.first().map_or_else(|| rejected.manifest.short(), RefName::to_string)
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => "(not set)".into(),
        Value::String(text) => shown(text),
        other => other.to_string(),
    }
}

/// Digests are cut short, unless that would hide their difference.
fn brief(wanted: &Value, found: &Value) -> [String; 2] {
    let both = [wanted, found].map(plain);
    let short =
        both.clone().map(|text| text.parse::<Digest>().map_or(text, |digest| digest.short()));
    if short[0] == short[1] { both } else { short }
}

fn rejections(rejected: &[Rejected]) -> String {
    let mut table = Table::new(["REJECTED", "FIELD", "WANTED", "FOUND"]);
    for candidate in rejected.iter().take(NEAREST_SHOWN) {
        let mut label = label(candidate);
        if candidate.mismatches.is_empty() {
            table.row([label.clone(), "-".into(), "-".into(), candidate.reasons.join(", ")]);
        }
        for mismatch in &candidate.mismatches {
            let [wanted, found] = brief(&mismatch.wanted, &mismatch.found);
            table.row([std::mem::take(&mut label), mismatch.field.clone(), wanted, found]);
        }
    }
    match rejected.len().saturating_sub(NEAREST_SHOWN) {
        0 => table.render(),
        more => format!("{}and {more} more, which the JSON report lists", table.render()),
    }
}

fn no_match(selection: &Selection) -> Error {
    let mut cause = format!("no match among {}", counted(selection.rejected.len(), "candidate"));
    let mut hint = "push a build with this profile, or correct the request";
    if let Some(nearest) = selection.rejected.first() {
        let explain = |mismatch: &profile::Mismatch| {
            let [wanted, found] = brief(&mismatch.wanted, &mismatch.found);
            format!("{} (wanted {wanted}, found {found})", shown(mismatch.reason()))
        };
        let mut reasons: Vec<_> = nearest.mismatches.iter().take(3).map(explain).collect();
        match nearest.mismatches.len() {
            0 => reasons.clone_from(&nearest.reasons),
            1..=3 => {}
            all => reasons.push(format!("and {} more", all - 3)),
        }
        cause += &format!(": for the nearest, {}, {}", label(nearest), reasons.join(", "));
        if nearest.mismatches.is_empty() && nearest.error.is_none() {
            hint = "push it again with --profile, or fetch it with `onggi pull`";
        }
    }
    Error::new(Kind::NoMatch, cause).hint(hint)
}
