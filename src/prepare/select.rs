//! Choosing among candidates by their profiles. Only manifests are read.

use std::collections::BTreeMap;

use futures::stream::{self, StreamExt};
use serde::Serialize;

use crate::digest::Digest;
use crate::error::Result;
use crate::fetch::Sources;
use crate::names::{Artifact, Candidate, RefName};
use crate::profile::{self, Mismatch, Profile};
use crate::store::Found;

#[derive(Clone, Debug)]
pub struct Request {
    pub profile: Profile,
    pub allow_padding: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Selection {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifest: Option<Digest>,
    /// The refs by which the winner was found.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub refs: Vec<RefName>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub padded: Option<Padded>,
    pub profile: Profile,
    /// Best first.
    pub compatible: Vec<Digest>,
    /// Fewest mismatches first.
    pub rejected: Vec<Rejected>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Padded {
    pub batch: u32,
    pub sequence: u32,
}

#[derive(Clone, Debug, Serialize)]
pub struct Rejected {
    pub manifest: Digest,
    pub refs: Vec<RefName>,
    pub reasons: Vec<String>,
    pub mismatches: Vec<Mismatch>,
    /// Why an unreadable candidate could not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// The artifacts that `candidates` name now. Digests alone do not open the store.
pub async fn resolve(
    sources: &Sources,
    candidates: &[Candidate],
) -> Result<BTreeMap<Digest, Found>> {
    let as_digest = |candidate: &Candidate| match candidate {
        Candidate::Named(Artifact::Digest(digest)) => {
            Some((*digest, Found { refs: Vec::new(), is_named: true }))
        }
        _ => None,
    };
    if let Some(digests) = candidates.iter().map(as_digest).collect() {
        return Ok(digests);
    }
    let store = sources.store().await?;
    let found = store.resolve_all(candidates).await?;
    store.expect_lookups(found.len()).await?;
    Ok(found)
}

pub async fn select(
    sources: &Sources,
    request: &Request,
    candidates: &[Candidate],
) -> Result<Selection> {
    let read = |(digest, found): (Digest, Found)| async move {
        (digest, found, sources.manifest(digest).await.map(|manifest| manifest.profile().cloned()))
    };
    let reads = stream::iter(resolve(sources, candidates).await?).map(read);
    let mut reads = reads.buffer_unordered(sources.ctx().limits.connections);

    let mut matches = Vec::new();
    let mut rejected = Vec::new();
    while let Some((manifest, Found { refs, is_named }, profile)) = reads.next().await {
        let (reasons, mismatches, error) = match profile {
            Err(error) if is_named || !error.is_damage() => return Err(error),
            Err(error) => (vec!["unreadable".into()], Vec::new(), Some(error.to_string())),
            Ok(None) => (vec!["missing profile".into()], Vec::new(), None),
            Ok(Some(found)) => {
                let mismatches =
                    profile::mismatches(&request.profile, &found, request.allow_padding);
                if mismatches.is_empty() {
                    matches.push((
                        manifest,
                        refs,
                        Padded { batch: found.batch, sequence: found.sequence },
                    ));
                    continue;
                }
                (mismatches.iter().map(Mismatch::reason).collect(), mismatches, None)
            }
        };
        rejected.push(Rejected { manifest, refs, reasons, mismatches, error });
    }

    matches.sort_by_key(|(digest, _, shape)| {
        (u64::from(shape.batch) * u64::from(shape.sequence), *digest)
    });
    rejected.sort_by_key(|candidate| (candidate.mismatches.len(), candidate.manifest));
    let best = matches.first();
    Ok(Selection {
        manifest: best.map(|(digest, ..)| *digest),
        refs: best.map(|(_, refs, _)| refs.clone()).unwrap_or_default(),
        padded: best.map(|&(.., shape)| shape).filter(|_| request.allow_padding),
        profile: request.profile.clone(),
        compatible: matches.iter().map(|(digest, ..)| *digest).collect(),
        rejected,
    })
}
