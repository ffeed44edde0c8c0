//! Finding the artifacts that the target has already, whole and under their refs.
//!
//! Listings show which versions are settled and which packs exist. They do not show which packs a
//! record needs, or whether a small object is intact, so records and signatures are read.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use crate::backend::Object;
use crate::digest::Digest;
use crate::error::Result;
use crate::format::bundle::Bundle;
use crate::format::keys::{self, Key, Label};
use crate::format::pack::{PackId, PackRef};
use crate::format::record::Record;
use crate::names::RefName;
use crate::store::{ArtifactKeys, Found, SettledRefs, Signatures, Store};

pub struct TargetSurvey {
    store: Arc<Store>,
    settled: SettledRefs,
    /// Of the artifacts that have a settled ref.
    artifacts: BTreeMap<Digest, ArtifactKeys>,
    pub packs: BTreeMap<PackId, Object>,
    /// Packs that the listing left in doubt, and that have since been seen not to be archived.
    readable: Mutex<BTreeSet<PackId>>,
}

/// An artifact that is whole in the target, and that some of its refs name there.
pub struct Present {
    pub record: Arc<Record>,
    /// Its other refs.
    pub unsettled: Vec<RefName>,
    /// When the latest of the settled ones was written, by the target's clock.
    pub moved: SystemTime,
}

impl TargetSurvey {
    pub async fn take(store: &Arc<Store>, wanted: &BTreeMap<Digest, Found>) -> Result<Self> {
        let mut refs = BTreeMap::new();
        for (&digest, found) in wanted {
            refs.extend(found.refs.iter().map(|name| (Label::of(name), digest)));
        }
        let settled = store.settled_refs(&refs).await?;
        let digests = settled.versions.values().map(|version| version.digest);
        let (artifacts, packs) =
            futures::try_join!(store.artifact_keys(digests), store.client().list(keys::PACKS))?;
        let packs =
            packs.into_iter().filter_map(|it| Some((PackId::parse(&it.key)?, it))).collect();
        Ok(Self { store: store.clone(), settled, artifacts, packs, readable: Mutex::default() })
    }

    pub fn artifacts(&self) -> impl Iterator<Item = &ArtifactKeys> {
        self.artifacts.values()
    }

    /// `None` if the artifact has to be committed anew.
    pub async fn find(&self, digest: Digest, refs: &[RefName]) -> Result<Option<Present>> {
        let Some(keys) = self.artifacts.get(&digest) else { return Ok(None) };
        let since = |name: RefName| async move { Ok((self.settled_since(&name).await?, name)) };
        let (record, refs) =
            futures::try_join!(self.whole_record(keys), self.store.each(refs.to_vec(), since))?;
        let moved = refs.iter().filter_map(|(since, _)| *since).max();
        let unsettled = refs.into_iter().filter(|(since, _)| since.is_none());
        let unsettled = unsettled.map(|(_, name)| name).collect();
        Ok(record.zip(moved).map(|(record, moved)| Present { record, unsettled, moved }))
    }

    /// Stores the signatures that are lacking, damaged or marked, of an artifact that
    /// [`Self::find`] has found. That needs no new version of its refs.
    pub async fn secure_signatures(&self, digest: Digest, bundles: Vec<Bundle>) -> Result<()> {
        let (keys, marks) = (self.artifacts[&digest].signatures.clone(), &self.settled.marks);
        let signatures = &mut Signatures { bundles, key: None };
        self.store.secure_listed_signatures(digest, keys, signatures, marks).await.map(drop)
    }

    async fn settled_since(&self, name: &RefName) -> Result<Option<SystemTime>> {
        let label = Label::of(name);
        let Some(version) = self.settled.versions.get(&label) else { return Ok(None) };
        // Patterns find a long name only through its note.
        let has_name = label.name().is_some() || self.store.note_of(&version.id).await?.is_some();
        Ok(has_name.then_some(version.since))
    }

    /// One that no mark touches, since a mark may say that a pack is damaged.
    async fn whole_record(&self, keys: &ArtifactKeys) -> Result<Option<Arc<Record>>> {
        for listed in &keys.records {
            let stored = match self.store.read_record(listed.id).await {
                Err(error) if error.is_damage() => None,
                read => read?,
            };
            if let Some(stored) = stored.filter(|it| !it.is_touched_by(&self.settled.marks)) {
                let packs: Vec<_> = stored.record.recipe.packs().copied().collect();
                if !self.store.each(packs, |pack| self.can_read(pack)).await?.contains(&false) {
                    return Ok(Some(stored.record));
                }
            }
        }
        Ok(None)
    }

    async fn can_read(&self, pack: PackRef) -> Result<bool> {
        let listed = self.packs.get(&pack.id).filter(|it| it.size == u64::from(pack.size));
        let Some(listed) = listed else { return Ok(false) };
        if !(listed.archived || listed.is_tiered) || self.readable.lock().contains(&pack.id) {
            return Ok(true);
        }
        let is_readable =
            self.store.client().stat(&listed.key).await?.is_some_and(|it| !it.archived);
        self.readable.lock().extend(is_readable.then_some(pack.id));
        Ok(is_readable)
    }
}
