//! `tag`: naming one artifact, or promoting all that a pattern matches.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Serialize, Serializer};

use super::moves::{self, Move, Moved};
use super::{Change, RefOptions, warn_of_trailing_slash};
use crate::digest::Digest;
use crate::error::Result;
use crate::names::{Artifact, Candidate, RefName, Renaming};
use crate::profile::Assignment;
use crate::runtime::Operation;
use crate::store::{Store, StoreHandle};

#[derive(Clone, Debug)]
pub enum TagSource {
    One(Artifact, RefName),
    Promotion(Renaming),
}

#[derive(Clone, Debug, Default)]
pub struct TagOptions {
    pub refs: RefOptions,
    /// Changes to the profile, which make the same files another artifact.
    pub sets: Vec<Assignment>,
    pub dry_run: bool,
}

#[derive(Clone, Debug, Serialize)]
pub struct Tagged {
    /// What the ref names afterwards. `None` for a promotion.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub manifest: Option<Digest>,
    /// What each ref names afterwards, changed or not.
    #[serde(rename = "refs", serialize_with = "serialize_names")]
    pub named: BTreeMap<RefName, Digest>,
    pub changes: Vec<Change>,
    pub dry_run: bool,
}

fn serialize_names<S: Serializer>(
    named: &BTreeMap<RefName, Digest>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(named.keys())
}

pub async fn tag(
    op: &Operation,
    store: &StoreHandle,
    source: &TagSource,
    options: &TagOptions,
) -> Result<Tagged> {
    options.refs.provenance.check()?;
    let store = &store.open(op).await?;
    let held = match source {
        TagSource::One(artifact, _) => artifact.clone().into(),
        TagSource::Promotion(renaming) => Candidate::Pattern(renaming.sources().clone()),
    };
    let _lease = if options.dry_run { None } else { Some(store.lease(vec![held]).await?) };
    let moves = match source {
        TagSource::One(artifact, name) => {
            warn_of_trailing_slash(name);
            let (source, history) =
                futures::try_join!(store.resolve(artifact), store.history(name))?;
            vec![Move { name: name.clone(), history, source, source_moved: None }]
        }
        TagSource::Promotion(renaming) => promotion(store, renaming).await?,
    };
    let is_promotion = matches!(source, TagSource::Promotion(_));
    let Moved { named, changes } = moves::apply(store, moves, options, is_promotion).await?;
    let manifest = named.values().next().copied().filter(|_| !is_promotion);
    Ok(Tagged { manifest, named, changes, dry_run: options.dry_run })
}

async fn promotion(store: &Store, renaming: &Renaming) -> Result<Vec<Move>> {
    let sources = store.current_refs(renaming.sources()).await?;
    if sources.is_empty() {
        return Err(store.no_ref_matches(&[renaming.sources().clone()]).await);
    }
    let rename = |(from, current)| Ok((renaming.apply(&from)?, (from, current)));
    let targets: BTreeMap<_, _> = sources.into_iter().map(rename).collect::<Result<_>>()?;
    // Where the patterns overlap, as in '*' 'backup/*', a second run must not promote the results
    // of the first.
    let results: BTreeSet<_> =
        targets.iter().filter(|(to, (from, _))| *to != from).map(|(to, _)| to.clone()).collect();
    let mut histories = store.find_histories(renaming.targets(), |_| true).await?;
    let moves = targets.into_iter().filter(|(_, (from, _))| !results.contains(from));
    let moves = moves.map(|(name, (_, current))| Move {
        history: histories.remove(&name).unwrap_or_default(),
        name,
        source: current.digest,
        source_moved: Some(current.since),
    });
    Ok(moves.collect())
}
