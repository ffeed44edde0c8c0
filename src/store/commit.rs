//! The writer's order, shared by `push`, `tag`, `copy` and `rm-ref`: announce, then look.
//!
//! An entry is a root as soon as it exists. A collector marks before it reads the refs, and a writer
//! writes its entry before it reads the marks, so at least one of them sees the other.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};

use super::{Marks, Step, Store};
use crate::digest::Digest;
use crate::error::{Error, Kind, Result, Setting};
use crate::format::keys::{Key, Label, MAX_SEQUENCE, RecordKey, VersionId};
use crate::format::notes::{Note, RefNote};
use crate::format::pack::PackRef;
use crate::format::record::Record;
use crate::names::{Artifact, RefName};

/// Each further round needs a collector to have marked what the round before just wrote.
const MOST_ROUNDS: usize = 12;
const PACKS_REWRITTEN_AT_ONCE: usize = 3;

#[must_use]
#[derive(Debug)]
pub enum CommitOutcome {
    Committed,
    /// A pack that the record needs is gone or damaged. Get its bytes anew and commit again.
    Lost(Error),
}

type Entries = Vec<(RefName, VersionId)>;

impl Store {
    /// Makes `refs` name `record`, whose packs have been written. `stored` is the record's key if it
    /// is in the store already. The caller holds a lease.
    pub async fn commit(
        self: &Arc<Self>,
        mut record: Arc<Record>,
        mut stored: Option<RecordKey>,
        refs: &[RefName],
    ) -> Result<CommitOutcome> {
        let mut pending: BTreeSet<RefName> = refs.iter().cloned().collect();
        // Without a ref, only the age of a record holds the artifact, so it must be a new one.
        stored = stored.filter(|_| !refs.is_empty());
        for _ in 0..MOST_ROUNDS {
            let key = match stored.take() {
                Some(key) => key,
                None => self.put_record(&record).await?,
            };
            let entries = self.put_entries(&pending, Some(record.digest())).await?;

            // In this order: a mark outlives its deletions, so a key that is unmarked and then
            // present is safe from every collector that has not seen the entry.
            let marks = self.marks_for(Step::ReadMarksBeforeSeal).await?;
            let (missing, has_record) = if self.performs(Step::ConfirmKeysBeforeSeal) {
                let has_record = async { Ok(self.client.stat(&key.key()).await?.is_some()) };
                futures::try_join!(self.missing_packs(&record), has_record)?
            } else {
                (Vec::new(), true)
            };
            let marked: Vec<PackRef> =
                record.recipe.packs().filter(|pack| marks.names(&pack.id.key())).copied().collect();

            if missing.is_empty() && marked.is_empty() && has_record && !marks.names(&key.key()) {
                pending = self.seal(entries, &marks).await?;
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

    /// Makes `name` name an artifact that is already in the store.
    pub async fn tag(self: &Arc<Self>, artifact: &Artifact, name: &RefName) -> Result<Digest> {
        let _lease = self.lease(vec![artifact.clone().into()]).await?;
        let digest = self.resolve(artifact).await?;
        let mut lost = outrun();
        for _ in 0..MOST_ROUNDS {
            let whole = self.whole_record(digest, &self.marks().await?).await?;
            match self.commit(whole.record, Some(whole.key), std::slice::from_ref(name)).await? {
                CommitOutcome::Committed => return Ok(digest),
                CommitOutcome::Lost(error) => lost = error,
            }
        }
        Err(lost
            .about(format!("{digest} is damaged"))
            .adjust(Setting::Artifact, super::REPAIR_HINT))
    }

    /// Removes refs, all of which must exist, and says what each named.
    pub async fn remove_refs(&self, names: &[RefName]) -> Result<BTreeMap<RefName, Digest>> {
        let resolve = |name: RefName| async move {
            self.resolve(&Artifact::Ref(name.clone())).await.map(|digest| (name, digest))
        };
        let removed: BTreeMap<_, _> =
            self.each(names.to_vec(), resolve).await?.into_iter().collect();
        let _lease = self.lease(Vec::new()).await?;
        let mut pending: BTreeSet<RefName> = removed.keys().cloned().collect();
        for _ in 0..MOST_ROUNDS {
            let entries = self.put_entries(&pending, None).await?;
            pending = self.seal(entries, &Marks::default()).await?;
            if pending.is_empty() {
                return Ok(removed);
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
    ) -> Result<Entries> {
        self.each(names.clone(), |name| async move {
            let history = self.history(&name).await?;
            let sequence = history.0.last().map_or(1, |last| last.id.sequence + 1);
            if sequence > MAX_SEQUENCE {
                let cause = format!("the ref {name} has run out of version numbers");
                return Err(Error::corrupt(cause).hint("use another name"));
            }
            let version = |nonce| VersionId { label: Label::of(&name), sequence, nonce, target };
            let body = RefNote { name: name.clone() }.encode().into();
            let id = version(self.client.put_new(|nonce| version(nonce).entry_key(), body).await?);
            Ok((name, id))
        })
        .await
    }

    /// Seals the entries that `known` does not name, and returns the refs that must be written
    /// again. A collector that saw an entry unsealed may delete it even after its seal has landed,
    /// so the marks are read once more, and then the entry is looked for.
    async fn seal(&self, entries: Entries, known: &Marks) -> Result<BTreeSet<RefName>> {
        let (doomed, entries): (Entries, Entries) =
            entries.into_iter().partition(|(_, id)| known.names(&id.entry_key()));
        self.each(entries.clone(), |(name, id)| async move {
            self.client.put(&id.seal_key(), RefNote { name }.encode().into()).await
        })
        .await?;
        let marks = &self.marks_for(Step::ReadMarksAfterSeal).await?;
        let unsure = self.each(entries, |(name, id)| async move {
            let holds = !marks.names(&id.entry_key())
                && (!self.performs(Step::ConfirmEntryAfterSeal)
                    || self.client.stat(&id.entry_key()).await?.is_some());
            Ok((!holds).then_some(name))
        });
        let unsure = unsure.await?.into_iter().flatten();
        Ok(unsure.chain(doomed.into_iter().map(|(name, _)| name)).collect())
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
