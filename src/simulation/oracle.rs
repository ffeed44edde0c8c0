//! The invariants, judged from the bucket's content and from what commands reported.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use super::bucket::{Bucket, Request};
use super::commands::{Command, Promise, REFS, Target, name};
use crate::digest::Digest;
use crate::error::{Kind, Result};
use crate::format::keys::{self, Key, Label, RecordKey, RefKey, VersionId};
use crate::format::notes::{LeaseNote, Note};
use crate::format::record::Record;

#[derive(Debug, thiserror::Error)]
pub enum Violation {
    /// An artifact, an acknowledged write or a leased read was lost.
    #[error("loss: {0}")]
    Loss(String),
    #[error("fault: {0}")]
    Other(String),
}

/// What the oracle has seen of one process.
#[derive(Default)]
struct Witnessed {
    began: usize,
    /// The version whose seal was last acknowledged to it.
    sealed: Option<VersionId>,
    /// What the refs named when its lease landed.
    current_at_lease: Option<BTreeSet<Digest>>,
    /// Its lease was refused, or could have been taken for expired.
    is_unprotected: bool,
}

#[derive(Default)]
pub struct Oracle {
    step: usize,
    processes: BTreeMap<usize, Witnessed>,
    /// The keys of the packs that each record names.
    needs: BTreeMap<String, Vec<String>>,
    /// When each entry landed. Those of the starting store are left out.
    entered: BTreeMap<String, usize>,
    current: BTreeMap<Label, VersionId>,
    /// Refs that a reader may rightly have found absent.
    ever_absent: BTreeSet<Label>,
    /// Versions that commands reported as written, each with the step at which its command began.
    promised: Vec<(VersionId, usize)>,
    /// The holder of each lease, and when it expires.
    leases: BTreeMap<String, (usize, SystemTime)>,
    latest_time_told: Option<SystemTime>,
}

impl Oracle {
    pub fn new(bucket: &Bucket) -> Self {
        let mut oracle = Self::default();
        oracle.check(bucket).expect("the starting store is sound");
        oracle.promised = oracle.current.values().map(|version| (version.clone(), 0)).collect();
        oracle
    }

    pub fn began(&mut self, process: usize) {
        self.step += 1;
        self.processes.insert(process, Witnessed { began: self.step, ..Witnessed::default() });
    }

    pub fn unprotect(&mut self, process: usize) {
        self.processes.entry(process).or_default().is_unprotected = true;
    }

    /// No lease is promised anything across a long step back of the store's clock.
    pub fn clock_fell_back(&mut self) {
        self.processes.values_mut().for_each(|process| process.is_unprotected = true);
    }

    pub fn served(
        &mut self,
        bucket: &Bucket,
        process: usize,
        request: &Request,
        time: SystemTime,
        is_acknowledged: bool,
    ) -> Result<(), Violation> {
        self.step += 1;
        let witnessed = self.processes.entry(process).or_default();
        match request {
            Request::Now => self.latest_time_told = self.latest_time_told.max(Some(time)),
            Request::Put(key, body) if key.starts_with(keys::LEASES) => {
                let life = Duration::from_secs(LeaseNote::decode(body).unwrap().seconds.into());
                self.leases.insert(key.clone(), (process, time + life));
                let current = self.current.values().filter_map(|version| version.target);
                witnessed.current_at_lease.get_or_insert_with(|| current.collect());
            }
            Request::Put(key, _) if key.starts_with(keys::REFS) => {
                let RefKey { version, is_seal } = RefKey::parse(key).unwrap();
                self.ever_absent.extend(version.target.is_none().then(|| version.label.clone()));
                if !is_seal {
                    self.entered.insert(key.clone(), self.step);
                } else if is_acknowledged {
                    witnessed.sealed = Some(version);
                }
            }
            _ => {}
        }
        for (holder, expiry) in self.leases.values() {
            if Some(*expiry) < self.latest_time_told {
                self.processes.entry(*holder).or_default().is_unprotected = true;
            }
        }
        let (_, key) = request.verb_and_key();
        let matters = [keys::REFS, keys::RECORDS, keys::PACKS].iter().any(|it| key.starts_with(it));
        if request.is_write() && matters { self.check(bucket) } else { Ok(()) }
    }

    pub fn ended(
        &mut self,
        process: usize,
        command: Command,
        outcome: &Result<Promise>,
        digests: &[Digest],
    ) -> Result<(), Violation> {
        let witnessed = &self.processes[&process];
        let error = match outcome {
            Ok(None) => return Ok(()),
            Ok(Some((to, target))) => {
                let is_right = |v: &&VersionId| v.label == label(to) && v.target == *target;
                let Some(version) = witnessed.sealed.as_ref().filter(is_right) else {
                    return Err(Violation::Loss(format!("{command:?} succeeded without a seal")));
                };
                self.promised.push((version.clone(), witnessed.began));
                return self.check_promises();
            }
            Err(error) if matches!(error.kind, Kind::Unavailable | Kind::Busy) => return Ok(()),
            Err(error) => error,
        };
        let failure = format!("{command:?} failed: {error}");
        let (Command::Prepare(target) | Command::CopyOut(target)) = command else {
            let may_fail = matches!(command, Command::Tag(..) | Command::Remove(_));
            return if may_fail { Ok(()) } else { Err(Violation::Other(failure)) };
        };
        let found_no_ref = error.kind == Kind::NotFound && error.cause.contains("no ref");
        let is_covered = match target {
            Target::Ref(it) => !(found_no_ref && self.ever_absent.contains(&label(it))),
            Target::Everything => !(found_no_ref && self.ever_absent.len() == REFS.len()),
            Target::Tree(tree) => {
                witnessed.current_at_lease.as_ref().is_some_and(|it| it.contains(&digests[tree]))
            }
        };
        if is_covered && !witnessed.is_unprotected { Err(Violation::Loss(failure)) } else { Ok(()) }
    }

    pub fn refs(&self) -> impl Iterator<Item = &'static str> {
        let names = |it: &&str| self.current.get(&label(it)).is_some_and(|v| v.target.is_some());
        REFS.into_iter().filter(names)
    }

    fn check(&mut self, bucket: &Bucket) -> Result<(), Violation> {
        // Keys sort as versions do, so the last visible one of each ref stays.
        let mut visible = BTreeMap::new();
        for seal in bucket.under(keys::REFS) {
            if let Some(stem) = seal.strip_suffix("seal")
                && bucket.objects.contains_key(&format!("{stem}entry"))
            {
                visible.insert(stem.split('.').next(), seal);
            }
        }
        let versions = visible.into_values().map(|seal| RefKey::parse(seal).unwrap().version);
        self.current = versions.map(|id| (id.label.clone(), id)).collect();
        let absent = REFS.map(label).into_iter();
        let is_absent = |label: &Label| self.current.get(label).is_none_or(|v| v.target.is_none());
        self.ever_absent.extend(absent.filter(is_absent));

        for version in self.current.values() {
            let Some(digest) = version.target else { continue };
            let is_whole = |key: &String| {
                let needs = self.needs.entry(key.clone()).or_insert_with(|| {
                    let record = Record::decode(&bucket.objects[key].0, digest).unwrap();
                    record.recipe.packs().map(|pack| pack.id.key()).collect()
                });
                needs.iter().all(|pack| bucket.objects.contains_key(pack))
            };
            if !bucket.under(&RecordKey::prefix(digest)).any(is_whole) {
                return Err(Violation::Loss(format!("{} is not whole", version.entry_key())));
            }
        }
        self.check_promises()
    }

    /// A version gives way only to a higher one, and not to one that was there before it was begun.
    fn check_promises(&self) -> Result<(), Violation> {
        for (version, began) in &self.promised {
            let is_kept = self.current.get(&version.label).is_some_and(|current| {
                current == version
                    || current > version && self.entered.get(&current.entry_key()) > Some(began)
            });
            if !is_kept {
                return Err(Violation::Loss(format!("{} is not visible", version.entry_key())));
            }
        }
        Ok(())
    }
}

fn label(text: &str) -> Label {
    Label::of(&name(text))
}
