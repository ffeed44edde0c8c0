//! Noticing that a backup is being restored into the store.
//!
//! A restore brings objects in any order, so whatever looks unused may be used by a ref that has not
//! landed yet. The commit protocol cannot help, since the copying tool takes no part in it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use super::GcOptions;
use super::plan::GcPlan;
use super::snapshot::Snapshot;
use crate::backend::Object;
use crate::digest::Digest;
use crate::error::{Error, Kind, Result, Setting};
use crate::format::keys::{self, Key};
use crate::format::pack::PackId;
use crate::store::Store;

/// A store that looks whole is collected once nothing has been copied into it for this long.
const QUIET_PERIOD: Duration = Duration::from_secs(3600);
/// One that lacks something is left alone for this long, since a restore that failed on a Friday
/// will be run again.
const UNFINISHED_PERIOD: Duration = Duration::from_secs(7 * 24 * 3600);
/// Where listings do not tell copies, this many of the newest objects are asked about, and as many
/// of the loose ends.
const SAMPLED: usize = 8;

#[must_use]
pub enum RestoreVerdict {
    MayCollect,
    HalfRestored(String),
}

pub struct RestoreWatch<'a> {
    store: &'a Store,
    options: &'a GcOptions,
    /// What the store has answered when asked whether an object is a copy.
    answers: BTreeMap<String, bool>,
    postpones: bool,
}

/// An object that lacks its counterpart, and what that is.
type LooseEnd<'a> = (&'a Object, &'static str);

impl RestoreVerdict {
    pub fn into_result(self) -> Result<()> {
        let Self::HalfRestored(sign) = self else { return Ok(()) };
        let cause = format!("gc has stopped because the store looks half restored: {sign}");
        let hint = "finish the restore; if none is under way, run `onggi gc --force` once";
        Err(Error::new(Kind::Busy, cause).adjust(Setting::Grace, hint))
    }
}

impl<'a> RestoreWatch<'a> {
    pub fn new(store: &'a Store, options: &'a GcOptions) -> Self {
        Self { store, options, answers: BTreeMap::new(), postpones: false }
    }

    /// Whether any snapshot has shown copies so recent that more may be coming.
    pub fn postpones(&self) -> bool {
        self.postpones
    }

    /// Judges by the objects that another tool has copied in, where the store can tell them.
    pub async fn examine(&mut self, snapshot: &Snapshot) -> Result<RestoreVerdict> {
        if self.options.force || snapshot.objects.values().all(|it| it.is_copy == Some(false)) {
            return Ok(RestoreVerdict::MayCollect);
        }
        let grace = self.options.grace;
        let is_within = |time: SystemTime, period: Duration| {
            snapshot.now.duration_since(time).unwrap_or_default() < period.max(grace)
        };
        let loose_ends = loose_ends(snapshot);
        let mut sample = newest(snapshot.objects.values());
        sample.extend(newest(loose_ends.iter().map(|(object, _)| *object)));
        sample.retain(|object| self.is_copy(object).is_none());
        let client = self.store.client();
        let ask = |key: String| async move {
            Ok(client.stat(&key).await?.and_then(|object| Some((key, object.is_copy?))))
        };
        let keys: BTreeSet<String> = sample.into_iter().map(|it| it.key.clone()).collect();
        self.answers.extend(self.store.each(keys, ask).await?.into_iter().flatten());

        let copies = snapshot.objects.values().filter(|it| self.is_copy(it) == Some(true));
        let Some(last_copy) = copies.map(|object| object.arrived).max() else {
            return Ok(RestoreVerdict::MayCollect);
        };
        let loose_copy = loose_ends.iter().find(|(object, _)| self.is_copy(object) == Some(true));
        if let Some((object, lack)) = loose_copy.filter(|_| is_within(last_copy, UNFINISHED_PERIOD))
        {
            return Ok(RestoreVerdict::HalfRestored(format!(
                "{} was copied in, but {lack}",
                object.key
            )));
        }
        // Someone who has changed a ref since is using the store, and so takes it for whole.
        let is_in_use = snapshot.objects.values().any(|object| {
            object.key.starts_with(keys::REFS)
                && object.arrived >= last_copy
                && self.is_copy(object) == Some(false)
        });
        self.postpones |= is_within(last_copy, QUIET_PERIOD) && !is_in_use;
        Ok(RestoreVerdict::MayCollect)
    }

    /// Judges by what the plan would do, which works on any store: where no ref has ever been
    /// visible, only what was pushed without one is known to be garbage.
    pub fn review(&self, snapshot: &Snapshot, plan: &GcPlan) -> RestoreVerdict {
        if self.options.force || snapshot.refs.values().any(|history| history.current().is_some()) {
            return RestoreVerdict::MayCollect;
        }
        let going: BTreeSet<String> = plan.keys().collect();
        match loose_ends(snapshot).iter().any(|(object, _)| going.contains(&object.key)) {
            true => {
                RestoreVerdict::HalfRestored("it holds data, but no ref or history of one".into())
            }
            false => RestoreVerdict::MayCollect,
        }
    }

    fn is_copy(&self, object: &Object) -> Option<bool> {
        object.is_copy.or_else(|| self.answers.get(&object.key).copied())
    }
}

fn newest<'a>(objects: impl Iterator<Item = &'a Object>) -> Vec<&'a Object> {
    let mut objects: Vec<_> = objects.collect();
    objects.sort_by_key(|object| Reverse(object.arrived));
    objects.truncate(SAMPLED);
    objects
}

/// A half-restored store has these. So has one in which a command is running or was killed.
fn loose_ends(snapshot: &Snapshot) -> Vec<LooseEnd<'_>> {
    let mut ends = Vec::new();
    let recorded: BTreeSet<Digest> = snapshot.records.keys().map(|key| key.digest).collect();
    let without_ref = snapshot.records.keys().filter(|key| key.is_without_ref());
    let mut accounted_for: BTreeSet<Digest> = without_ref.map(|key| key.digest).collect();
    for history in snapshot.refs.values() {
        for version in &history.0 {
            accounted_for.extend(version.id.target);
            ends.extend(match (version.entered, version.sealed) {
                (_, None) => Some((version.id.entry_key(), "its seal is missing")),
                (None, _) => Some((version.id.seal_key(), "its entry is missing")),
                _ => None,
            });
        }
        if let Some(current) = history.live().filter(|it| !recorded.contains(&it.digest)) {
            ends.push((current.id.entry_key(), "its record is missing"));
        }
    }
    let mut needed = BTreeSet::<PackId>::new();
    for (key, record) in &snapshot.records {
        needed.extend(record.packs().map(|pack| pack.id));
        if !accounted_for.contains(&key.digest) {
            ends.push((key.key(), "no ref leads to it"));
        } else if record.packs().any(|pack| !snapshot.packs.contains_key(&pack.id)) {
            ends.push((key.key(), "one of its packs is missing"));
        }
    }
    let unneeded = snapshot.packs.keys().filter(|pack| !needed.contains(pack));
    ends.extend(unneeded.map(|pack| (pack.key(), "no record leads to it")));
    let unrecorded = snapshot.signatures.iter().filter(|it| !recorded.contains(&it.id.digest));
    ends.extend(unrecorded.map(|it| (it.id.key(), "its artifact's record is missing")));
    ends.into_iter().filter_map(|(key, lack)| Some((snapshot.objects.get(&key)?, lack))).collect()
}
