//! The writer's order, shared by every command that writes a ref: announce, then look.
//!
//! An entry is a root as soon as it exists. A collector marks before it reads the refs, and a writer
//! writes its entry before it reads the marks, so at least one of them sees the other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use super::records::PackSurvey;
use super::{Marks, Signatures, Step, Store};
use crate::digest::Digest;
use crate::error::{Error, Kind, Result, Setting};
use crate::format::keys::{Key, Label, MAX_SEQUENCE, RecordKey, VersionId};
use crate::format::notes::{Note, Provenance, RefNote};
use crate::format::pack::PackRef;
use crate::format::record::Record;
use crate::names::RefName;

/// Each further round needs a collector to have marked what the round before just wrote.
pub const MOST_ROUNDS: usize = 12;
const PACKS_REWRITTEN_AT_ONCE: usize = 3;

#[must_use]
#[derive(Debug)]
pub enum CommitOutcome {
    Committed,
    /// A pack that the record needs is gone or damaged. Get its bytes anew and commit again.
    Lost(Error),
}

/// An artifact whose packs have been written, and the refs that are to name it.
pub struct Commit<'a> {
    pub record: Arc<Record>,
    /// The record's key, if it is in the store already.
    pub stored: Option<RecordKey>,
    pub refs: &'a [RefName],
    pub provenance: &'a Provenance,
    /// Gains those that the store has, in case another commit is needed.
    pub signatures: &'a mut Signatures,
}

type Entries = Vec<(RefNote, VersionId)>;

impl Store {
    /// The caller holds a lease.
    pub async fn commit(self: &Arc<Self>, commit: Commit<'_>) -> Result<CommitOutcome> {
        let Commit { mut record, mut stored, refs, provenance, signatures } = commit;
        let digest = record.digest();
        let mut pending: BTreeSet<RefName> = refs.iter().cloned().collect();
        // Without a ref, only the age of a record holds the artifact, so it must be a new one.
        stored = stored.filter(|_| !refs.is_empty());
        for _ in 0..MOST_ROUNDS {
            let key = match stored.take() {
                Some(key) => key,
                None => self.put_record(&record, refs.is_empty()).await?,
            };
            let entries = self.put_entries(&pending, Some(digest), provenance).await?;

            // In this order: a mark outlives its deletions, so a key that is unmarked and then
            // present is safe from every collector that has not seen the entry.
            let marks = self.marks_for(Step::ReadMarksBeforeSeal).await?;
            let confirming = async {
                if !self.performs(Step::ConfirmKeysBeforeSeal) {
                    return Ok((PackSurvey::default(), true));
                }
                let has_record = async { Ok(self.client.stat(&key.key()).await?.is_some()) };
                futures::try_join!(self.survey_packs(&record), has_record)
            };
            let signing = async {
                match self.performs(Step::SignBeforeSeal) {
                    true => self.secure_signatures(digest, signatures, &marks).await,
                    false => Ok(false),
                }
            };
            let ((PackSurvey { missing, .. }, has_record), _) =
                futures::try_join!(confirming, signing)?;
            let marked: Vec<PackRef> =
                record.recipe.packs().filter(|pack| marks.names(&pack.id.key())).copied().collect();

            if missing.is_empty() && marked.is_empty() && has_record && !marks.names(&key.key()) {
                pending = self.seal(entries, &marks).await?;
                if !self.performs(Step::SignBeforeSeal) {
                    self.secure_signatures(digest, signatures, &marks).await?;
                }
                if pending.is_empty() {
                    return Ok(CommitOutcome::Committed);
                }
                continue;
            }
            self.withdraw(entries).await;
            if let Some(pack) = missing.first() {
                let cause = format!("{} is missing or cut short", pack.id.key());
                return Ok(CommitOutcome::Lost(Error::corrupt(cause)));
            }
            match self.with_packs_rewritten(&record, marked).await {
                Ok(rewritten) => record = Arc::new(rewritten),
                Err(error) if error.is_damage() => return Ok(CommitOutcome::Lost(error)),
                Err(error) => return Err(error),
            }
        }
        Err(outrun())
    }

    pub async fn remove_refs(
        &self,
        mut pending: BTreeSet<RefName>,
        provenance: &Provenance,
    ) -> Result<()> {
        let _lease = self.lease(Vec::new()).await?;
        for _ in 0..MOST_ROUNDS {
            let entries = self.put_entries(&pending, None, provenance).await?;
            pending = self.seal(entries, &Marks::default()).await?;
            if pending.is_empty() {
                return Ok(());
            }
        }
        Err(outrun())
    }

    async fn marks_for(&self, step: Step) -> Result<Marks> {
        if self.performs(step) { self.marks().await } else { Ok(Marks::default()) }
    }

    async fn put_entries(
        &self,
        names: &BTreeSet<RefName>,
        target: Option<Digest>,
        provenance: &Provenance,
    ) -> Result<Entries> {
        self.each(names.clone(), |name| async move {
            let history = self.history(&name).await?;
            let sequence = history.0.last().map_or(1, |last| last.id.sequence + 1);
            if sequence > MAX_SEQUENCE {
                let cause = format!("the ref {name} has run out of version numbers");
                return Err(Error::corrupt(cause).hint("use another name"));
            }
            let version = |nonce| VersionId { label: Label::of(&name), sequence, nonce, target };
            let (previous, provenance) = (history.target(), provenance.clone());
            let note = RefNote { name: name.clone(), previous, provenance };
            let body = note.encode().into();
            let id = version(self.client.put_new(|nonce| version(nonce).entry_key(), body).await?);
            Ok((note, id))
        })
        .await
    }

    /// Seals the entries that `known` does not name, and returns the refs that must be written
    /// again. A collector that saw an entry unsealed may delete it even after its seal has landed,
    /// so the marks are read once more, and then the entry is looked for.
    async fn seal(&self, entries: Entries, known: &Marks) -> Result<BTreeSet<RefName>> {
        let (doomed, entries): (Entries, Entries) =
            entries.into_iter().partition(|(_, id)| known.names(&id.entry_key()));
        self.each(entries.clone(), |(note, id)| async move {
            self.client.put(&id.seal_key(), note.encode().into()).await
        })
        .await?;
        let marks = &self.marks_for(Step::ReadMarksAfterSeal).await?;
        let unsure = self.each(entries, |(note, id)| async move {
            let holds = !marks.names(&id.entry_key())
                && (!self.performs(Step::ConfirmEntryAfterSeal)
                    || self.client.stat(&id.entry_key()).await?.is_some());
            Ok((!holds).then_some(note.name))
        });
        let unsure = unsure.await?.into_iter().flatten();
        Ok(unsure.chain(doomed.into_iter().map(|(note, _)| note.name)).collect())
    }

    /// Deletes entries that will never be sealed, which would otherwise wait for a collector.
    async fn withdraw(&self, entries: Entries) {
        let delete =
            |(_, id): (_, VersionId)| async move { self.client.delete(&id.entry_key()).await };
        if let Err(error) = self.each(entries, delete).await {
            tracing::debug!("leaving an unsealed entry to gc: {}", error.cause);
        }
    }

    /// `record`, with each of `packs` replaced by a copy under a new key.
    async fn with_packs_rewritten(
        self: &Arc<Self>,
        record: &Record,
        packs: Vec<PackRef>,
    ) -> Result<Record> {
        let batch = &self.batch();
        let rewrite = |old: PackRef| async move {
            let origin = batch.next_origin();
            let (new, _) = batch.put(self.read_pack(old.id).await?, origin).await?;
            Ok::<_, Error>((old.id, new))
        };
        let rewritten = futures::stream::iter(packs).map(rewrite).buffered(PACKS_REWRITTEN_AT_ONCE);
        let copies: BTreeMap<_, _> = rewritten.try_collect().await?;
        batch.flush().await;
        let mut record = record.clone();
        for pack in record.recipe.streams.iter_mut().flat_map(|stream| &mut stream.packs) {
            *pack = copies.get(&pack.id).copied().unwrap_or(*pack);
        }
        Ok(record)
    }
}

fn outrun() -> Error {
    Error::new(Kind::Busy, "gc kept collecting what was being written")
        .adjust(Setting::Grace, "try again, and give gc a longer --grace")
}
