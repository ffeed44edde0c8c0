//! Reading a request, and showing people how the candidates compared with it.

use std::path::Path;

use clap::Args;

use super::input::{name_of, read_bytes};
use super::output::Output;
use super::table::Table;
use crate::digest::Digest;
use crate::error::Result;
use crate::names::{Candidate, RefName};
use crate::ops::select::{Query, Rejected, Selection, brief};
use crate::profile::{self, Assignment, MAX_PROFILE_BYTES, Profile};
use crate::runtime::Operation;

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
    pub async fn query(
        &self,
        op: &Operation,
        request: &Path,
        candidates: Vec<Candidate>,
    ) -> Result<Query> {
        let request = read_profile(op, request, &self.set).await?;
        Ok(Query { allow_padding: self.allow_padding, ..Query::new(candidates, request) })
    }
}

/// Reads a profile from a file, or from standard input if the name is `-`.
pub async fn read_profile(op: &Operation, file: &Path, sets: &[Assignment]) -> Result<Profile> {
    let bytes = read_bytes(op, file, MAX_PROFILE_BYTES as u64).await?;
    profile::parse(&bytes, sets).map_err(|error| error.about(name_of(file)))
}

/// Adds the selection to the output, as soon as it is known.
pub fn show_selection(output: &Output, selection: &Selection) {
    output.set("selection", selection);
    if !selection.rejected.is_empty() {
        output.sum_up(rejections(&selection.nearest_rejections()));
    }
    let Some(winner) = selection.manifest else { return };
    let request = &selection.profile;
    let padding = selection
        .padded
        .filter(|shape| (shape.batch, shape.sequence) != (request.batch, request.sequence))
        .map(|shape| format!(", padded to batch {} and sequence {}", shape.batch, shape.sequence));
    let name = describe(winner, &selection.refs);
    output.sum_up(format!("selected: {name}{}", padding.unwrap_or_default()));
}

/// An artifact by a ref and its short digest, or by the digest alone.
pub fn describe(digest: Digest, refs: &[RefName]) -> String {
    match refs.first() {
        Some(name) => format!("{name} ({})", digest.short()),
        None => digest.short(),
    }
}

fn rejections(rejected: &[&Rejected]) -> String {
    let mut table = Table::new(["REJECTED", "FIELD", "WANTED", "FOUND"]);
    for candidate in rejected.iter().take(NEAREST_SHOWN) {
        let mut label = candidate.label();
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
