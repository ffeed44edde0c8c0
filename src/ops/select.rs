//! Choosing among candidates by their profiles. Only manifests are read.

use std::collections::BTreeMap;

use futures::stream::{self, StreamExt};
use serde::Serialize;
use serde_json::Value;

use crate::digest::Digest;
use crate::error::{Error, Kind, Result, Setting};
use crate::fetch::Fetcher;
use crate::names::{Artifact, Candidate, RefName};
use crate::profile::{self, Mismatch, Profile};
use crate::store::Found;
use crate::text::{counted, escaped};

#[derive(Clone, Debug)]
pub struct Query {
    pub candidates: Vec<Candidate>,
    /// The profile that the node needs.
    pub request: Profile,
    pub allow_padding: bool,
    pub prefer: Prefer,
}

/// Which of several equally good matches wins. What this leaves equal goes to the lowest digest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Prefer {
    /// The lowest digest
    #[default]
    Digest,
    /// The first candidate given
    Order,
    /// The ref that moved last
    Newest,
}

impl std::str::FromStr for Prefer {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim() {
            "digest" => Ok(Self::Digest),
            "order" => Ok(Self::Order),
            "newest" => Ok(Self::Newest),
            _ => Err(Error::invalid(format!("'{}' is not a preference", escaped(text)))
                .hint("write digest, order or newest")),
        }
    }
}

impl Query {
    /// Asks for an exact match.
    pub fn new(candidates: Vec<Candidate>, request: Profile) -> Self {
        Self { candidates, request, allow_padding: false, prefer: Prefer::default() }
    }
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
    fetcher: &Fetcher,
    candidates: &[Candidate],
) -> Result<BTreeMap<Digest, Found>> {
    let as_digest = |candidate: &Candidate| match candidate {
        Candidate::Named(Artifact::Digest(digest)) => {
            Some((*digest, Found { is_named: true, ..Found::default() }))
        }
        _ => None,
    };
    if let Some(digests) = candidates.iter().map(as_digest).collect() {
        return Ok(digests);
    }
    let store = fetcher.store().await?;
    let found = store.resolve_all(candidates).await?;
    store.expect_lookups(found.len()).await?;
    Ok(found)
}

/// Compares the candidates with the request. Finding no match is not an error here.
pub async fn select(fetcher: &Fetcher, query: &Query) -> Result<Selection> {
    let read = |(digest, found): (Digest, Found)| async move {
        (digest, found, fetcher.manifest(digest).await.map(|manifest| manifest.profile().cloned()))
    };
    let reads = stream::iter(resolve(fetcher, &query.candidates).await?).map(read);
    let mut reads = reads.buffer_unordered(fetcher.op().limits().connections);

    let mut matches = Vec::new();
    let mut rejected = Vec::new();
    while let Some((manifest, Found { refs, is_named, .. }, profile)) = reads.next().await {
        let (reasons, mismatches, error) = match profile {
            Err(error) if is_named || !error.is_damage() => return Err(error),
            Err(error) => (vec!["unreadable".into()], Vec::new(), Some(error.to_string())),
            Ok(None) => (vec!["missing profile".into()], Vec::new(), None),
            Ok(Some(found)) => {
                let mismatches = profile::mismatches(&query.request, &found, query.allow_padding);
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
        padded: best.map(|&(.., shape)| shape).filter(|_| query.allow_padding),
        profile: query.request.clone(),
        compatible: matches.iter().map(|(digest, ..)| *digest).collect(),
        rejected,
    })
}

impl Selection {
    /// The best match, or else an error that describes the nearest candidate.
    pub fn winner(&self) -> Result<Digest> {
        self.manifest.ok_or_else(|| no_match(self))
    }

    /// The rejected candidates, nearest first. One without a profile to compare is the farthest.
    pub fn nearest_rejections(&self) -> Vec<&Rejected> {
        let mut nearest: Vec<_> = self.rejected.iter().collect();
        nearest.sort_by_key(|candidate| candidate.mismatches.is_empty());
        nearest
    }
}

impl Rejected {
    /// Its first ref, or else its short digest.
    pub fn label(&self) -> String {
        self.refs.first().map_or_else(|| self.manifest.short(), RefName::to_string)
    }
}

fn plain(value: &Value) -> String {
    match value {
        Value::Null => "(not set)".into(),
        Value::String(text) => escaped(text),
        other => other.to_string(),
    }
}

/// Two values of a field, for people. Digests are cut short, unless that would hide their difference.
pub fn brief(wanted: &Value, found: &Value) -> [String; 2] {
    let both = [wanted, found].map(plain);
    let short =
        both.clone().map(|text| text.parse::<Digest>().map_or(text, |digest| digest.short()));
    if short[0] == short[1] { both } else { short }
}

fn no_match(selection: &Selection) -> Error {
    let mut cause = format!("no match among {}", counted(selection.rejected.len(), "candidate"));
    let mut lacks_profile = false;
    if let Some(nearest) = selection.nearest_rejections().first() {
        let explain = |mismatch: &profile::Mismatch| {
            let [wanted, found] = brief(&mismatch.wanted, &mismatch.found);
            format!("{} (wanted {wanted}, found {found})", escaped(mismatch.reason()))
        };
        let mut reasons: Vec<_> = nearest.mismatches.iter().take(3).map(explain).collect();
        match nearest.mismatches.len() {
            0 => reasons.clone_from(&nearest.reasons),
            1..=3 => {}
            all => reasons.push(format!("and {} more", all - 3)),
        }
        cause += &format!(": for the nearest, {}, {}", nearest.label(), reasons.join(", "));
        lacks_profile = nearest.mismatches.is_empty() && nearest.error.is_none();
    }
    let error = Error::new(Kind::NoMatch, cause);
    match lacks_profile {
        true => error.adjust(
            Setting::Artifact,
            "push it again with --profile, or fetch it with `onggi pull`",
        ),
        false => error.hint("push a build with this profile, or correct the request"),
    }
}
