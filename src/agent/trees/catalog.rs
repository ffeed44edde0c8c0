//! What the process knows of each tree: whether it is stored, verified, being made, or held.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use futures::future::Shared;
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::layout::TreeNote;
use super::{TreeId, TreeSpec};
use crate::error::Result;
use crate::runtime::{Operation, Task};

/// Its lock is never held across a wait for the disk. It is cheap to clone.
#[derive(Clone, Default)]
pub struct Catalog(Arc<Mutex<BTreeMap<TreeId, TreeEntry>>>);

pub struct TreeEntry {
    /// Set while the tree is on the disk.
    pub note: Option<TreeNote>,
    /// Hashed since the machine booted.
    pub is_verified: bool,
    pub holds: usize,
    /// When it was last held.
    pub used: SystemTime,
    pub job: Option<TreeJob>,
}

/// The work of making a tree ready. It is cancelled when the last clone is dropped.
#[derive(Clone)]
pub struct TreeJob {
    pub spec: TreeSpec,
    pub op: Operation,
    pub outcome: Shared<Task<Result<()>>>,
}

/// Keeps a tree from eviction until it is dropped.
pub struct TreeHold {
    catalog: Catalog,
    id: TreeId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TreeState {
    /// Being fetched, verified or repaired.
    Preparing,
    /// Held for a volume or an ArtifactSet.
    InUse,
    Idle,
    /// On the disk, and not hashed since the machine booted.
    Unverified,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TreeStatus {
    pub id: TreeId,
    pub state: TreeState,
    pub artifacts: Vec<TreeSpec>,
    pub logical_bytes: u64,
    /// In RFC 3339.
    pub last_used: String,
    /// Such as `fetching 1.2 GB of 16.0 GB`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<String>,
}

impl TreeState {
    pub const ALL: [Self; 4] = [Self::Preparing, Self::InUse, Self::Idle, Self::Unverified];

    pub fn name(self) -> &'static str {
        match self {
            Self::Preparing => "preparing",
            Self::InUse => "in_use",
            Self::Idle => "idle",
            Self::Unverified => "unverified",
        }
    }
}

impl TreeEntry {
    pub fn new(used: SystemTime) -> Self {
        Self { note: None, is_verified: false, holds: 0, used, job: None }
    }

    pub fn is_evictable(&self) -> bool {
        self.note.is_some() && self.holds == 0 && self.job.is_none()
    }

    fn status(&self, id: TreeId) -> TreeStatus {
        let state = match self {
            Self { job: Some(_), .. } => TreeState::Preparing,
            Self { is_verified: false, .. } => TreeState::Unverified,
            Self { holds: 0, .. } => TreeState::Idle,
            _ => TreeState::InUse,
        };
        let mut note = self.note.clone().unwrap_or_default();
        self.job.iter().for_each(|job| note.add(job.spec.clone()));
        let progress = self.job.as_ref().and_then(|job| job.op.progress().now());
        let size = crate::text::size;
        let used = if self.holds > 0 { SystemTime::now() } else { self.used };
        TreeStatus {
            id,
            state,
            artifacts: note.artifacts,
            logical_bytes: note.logical_bytes,
            last_used: humantime::format_rfc3339_seconds(used.max(SystemTime::UNIX_EPOCH))
                .to_string(),
            progress: progress
                .map(|(step, done, total)| format!("{step} {} of {}", size(done), size(total))),
        }
    }
}

impl Catalog {
    pub fn lock(&self) -> MutexGuard<'_, BTreeMap<TreeId, TreeEntry>> {
        self.0.lock()
    }

    /// An entry is kept only for as long as there is something to say about its tree.
    pub fn update<T>(&self, id: TreeId, change: impl FnOnce(&mut TreeEntry) -> T) -> T {
        let mut entries = self.lock();
        let entry = entries.entry(id).or_insert_with(|| TreeEntry::new(SystemTime::now()));
        let result = change(entry);
        if entry.note.is_none() && entry.holds == 0 && entry.job.is_none() {
            entries.remove(&id);
        }
        result
    }

    pub fn hold(&self, id: TreeId) -> TreeHold {
        self.update(id, |entry| entry.holds += 1);
        TreeHold { catalog: self.clone(), id }
    }

    /// The stored tree that `spec` is known to be.
    pub fn find(&self, spec: &TreeSpec) -> Option<TreeId> {
        let is_it = |note: &TreeNote| note.artifacts.contains(spec);
        let entries = self.lock();
        entries.iter().find(|(_, entry)| entry.note.as_ref().is_some_and(is_it)).map(|(&id, _)| id)
    }

    /// What `pick` makes of the stored trees.
    pub fn stored<T>(&self, pick: impl Fn(TreeId, &TreeEntry) -> Option<T>) -> Vec<T> {
        let entries = self.lock();
        let stored = entries.iter().filter(|(_, entry)| entry.note.is_some());
        stored.filter_map(|(&id, entry)| pick(id, entry)).collect()
    }

    pub fn statuses(&self) -> Vec<TreeStatus> {
        let entries = self.lock();
        let real = entries.iter().filter(|(_, entry)| entry.note.is_some() || entry.job.is_some());
        real.map(|(&id, entry)| entry.status(id)).collect()
    }
}

impl TreeHold {
    pub fn id(&self) -> TreeId {
        self.id
    }
}

impl Clone for TreeHold {
    fn clone(&self) -> Self {
        self.catalog.hold(self.id)
    }
}

impl Drop for TreeHold {
    fn drop(&mut self) {
        self.catalog.update(self.id, |entry| {
            entry.holds -= 1;
            entry.used = SystemTime::now();
        });
    }
}
