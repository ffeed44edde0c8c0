//! How a candidate's profile differs from a request.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

use super::Profile;
use crate::text::escaped;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Mismatch {
    /// A required field, or `extra.KEY`.
    pub field: String,
    /// Null for an extra key that only the candidate has.
    pub wanted: Value,
    /// Null for an extra key that only the request has.
    pub found: Value,
}

impl Mismatch {
    pub fn reason(&self) -> String {
        format!("{} differs", escaped(&self.field))
    }
}

/// In the order of the fields. `allow_padding` accepts a larger batch and sequence.
pub fn mismatches(request: &Profile, candidate: &Profile, allow_padding: bool) -> Vec<Mismatch> {
    let pairs = request.fixed().into_iter().zip(candidate.fixed());
    let fixed =
        pairs.map(|((field, wanted), (_, found))| Mismatch { field: field.into(), wanted, found });
    let keys: BTreeSet<_> = request.extra.keys().chain(candidate.extra.keys()).collect();
    let extra = keys.into_iter().map(|key| Mismatch {
        field: format!("extra.{key}"),
        wanted: request.extra.get(key).cloned().into(),
        found: candidate.extra.get(key).cloned().into(),
    });
    let rejects = |Mismatch { field, wanted, found }: &Mismatch| match field.as_str() {
        "batch" | "sequence" if allow_padding => found.as_u64() < wanted.as_u64(),
        _ => found != wanted,
    };
    fixed.chain(extra).filter(rejects).collect()
}
