//! A node's shared trees: immutable, verified, and mounted into any number of pods.
//!
//! docs/internals/node-agent.md has the layout and the reasons.

mod base_claims;
mod build;
mod catalog;
mod eviction;
pub mod json_file;
mod layout;
mod metrics;
mod mount;
mod sharing;
mod staging;
mod switching;

use std::fs;
use std::panic::AssertUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::FutureExt;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

pub use self::catalog::{TreeHold, TreeState, TreeStatus};
pub use self::layout::private_folder;
pub use self::metrics::TreeMetrics;
pub use self::mount::{is_mounted, unmount};

use self::base_claims::BaseClaims;
use self::catalog::{Catalog, TreeEntry, TreeJob};
use self::layout::TreeLayout;
use self::mount::ReadOnlyView;
use self::sharing::FileLocks;
use crate::digest::Digest;
use crate::error::{Error, IoContext, Kind, Result};
use crate::fetch::{Fetcher, Include, Sources, Subset};
use crate::format::manifest::{Entry, Manifest, Node};
use crate::node::cache::{Cache, MinFree};
use crate::node::extents::ExtentSupport;
use crate::runtime::{Runtime, Task};

/// An artifact, or the part of it that patterns choose.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TreeSpec {
    pub manifest: Digest,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub include: Vec<String>,
}

/// The digest of a tree's own manifest, which has neither a profile nor private modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TreeId(pub Digest);

pub struct TreeOptions {
    /// On the cache's filesystem.
    pub dir: PathBuf,
    /// A folder that a boot empties.
    pub run_dir: PathBuf,
    pub min_free: MinFree,
    pub cache_max: Option<u64>,
    pub max_idle: Duration,
}

pub struct SharedTrees {
    runtime: Runtime,
    sources: Sources,
    cache: Arc<Cache>,
    layout: TreeLayout,
    view: ReadOnlyView,
    extents: ExtentSupport,
    min_free: MinFree,
    cache_max: Option<u64>,
    max_idle: Duration,
    metrics: TreeMetrics,
    catalog: Catalog,
    file_locks: FileLocks,
    base_claims: BaseClaims,
    /// Held while a tree's folder is put in place or taken away.
    renaming: Mutex<()>,
    /// Shared while files of stored trees are linked into a new one.
    linking: RwLock<()>,
    /// Held while a note is rewritten.
    noting: Mutex<()>,
    /// Held from measuring the free space until it is reserved.
    making_room: Mutex<()>,
}

impl TreeSpec {
    fn subset_of(&self, artifact: &Arc<Manifest>) -> Result<Subset> {
        Subset::of(artifact, &Include::new(&self.include)?)
    }
}

impl SharedTrees {
    /// Takes over what an earlier process left. The caller has locked the folder. It blocks.
    pub fn open(
        runtime: &Runtime,
        sources: Sources,
        cache: Arc<Cache>,
        options: TreeOptions,
        metrics: TreeMetrics,
    ) -> Result<Arc<Self>> {
        let layout = TreeLayout::create(&options.dir, &options.run_dir)?;
        let view = ReadOnlyView::mount(&layout)?;
        let mounted = mount::mounted_trees()?;
        let catalog = Catalog::default();
        for (id, used) in layout.stored_trees()? {
            // A mount does not outlive a boot, so its tree has been verified in this one.
            let is_verified = mounted.contains(&id) || layout.is_marked_verified(id);
            let note = Some(json_file::read(&layout.note(id)).unwrap_or_default());
            catalog.lock().insert(id, TreeEntry { note, is_verified, ..TreeEntry::new(used) });
        }
        let leftovers = fs::read_dir(&layout.staging).at("list", &layout.staging)?;
        let leftovers: Vec<_> = leftovers.flatten().map(|entry| entry.path()).collect();
        let trees = Arc::new(Self {
            runtime: runtime.clone(),
            sources,
            cache,
            extents: ExtentSupport::probe(&layout.staging),
            layout,
            view,
            min_free: options.min_free,
            cache_max: options.cache_max,
            max_idle: options.max_idle,
            metrics,
            catalog,
            file_locks: FileLocks::default(),
            base_claims: BaseClaims::default(),
            renaming: Mutex::default(),
            linking: RwLock::default(),
            noting: Mutex::default(),
            making_room: Mutex::default(),
        });
        let sweeper = trees.clone();
        runtime.disk().spawn(move || {
            // A download that resumes must not evict anything for the room that its last try took.
            let _making_room = sweeper.making_room.lock();
            leftovers.iter().for_each(|leftover| staging::discard(leftover));
        });
        Ok(trees)
    }

    /// Makes the tree ready to mount, or joins the work under way, which goes on if this is dropped.
    /// Access and trust are the caller's to check.
    pub async fn hold(self: &Arc<Self>, spec: &TreeSpec) -> Result<TreeHold> {
        let hold = self.catalog.hold(self.identify(spec).await?);
        while let Some(job) = self.job_for(hold.id(), spec) {
            match job.outcome.await {
                // Another artifact of the same files may fail where this one will not.
                Err(error) if job.spec.manifest == spec.manifest => return Err(error),
                Ok(()) | Err(_) => {}
            }
        }
        if self.catalog.find(spec).is_none() {
            let (trees, hold, spec) = (self.clone(), hold.clone(), spec.clone());
            self.runtime.disk().run(move || trees.add_to_note(&hold, spec)).await;
        }
        Ok(hold)
    }

    /// Keeps a tree from eviction without making it ready, for what an earlier process held.
    /// `known_as` will be found to be this tree without its manifest.
    pub fn retain(&self, id: TreeId, known_as: Option<&TreeSpec>) -> TreeHold {
        self.catalog.update(id, |entry| {
            if let (Some(note), Some(spec)) = (&mut entry.note, known_as) {
                note.add(spec.clone());
            }
        });
        self.catalog.hold(id)
    }

    /// Mounts a tree that [`Self::hold`] has made ready. It blocks.
    pub fn mount(&self, tree: &TreeHold, target: &Path, is_read_only: bool) -> Result<()> {
        self.view.mount_tree(tree.id(), target, is_read_only)
    }

    /// Whether it could be mounted at once.
    pub fn is_ready(&self, spec: &TreeSpec) -> bool {
        self.catalog.find(spec).is_some_and(|id| self.catalog.update(id, |entry| entry.is_verified))
    }

    pub fn statuses(&self) -> Vec<TreeStatus> {
        self.catalog.statuses()
    }

    pub async fn identify(&self, spec: &TreeSpec) -> Result<TreeId> {
        if let Some(id) = self.catalog.find(spec) {
            return Ok(id);
        }
        let scope = self.runtime.begin();
        let fetcher = Fetcher::new(scope.op(), &self.sources, None);
        let (artifact, spec) = (fetcher.manifest(spec.manifest).await?, spec.clone());
        let identify = move || Ok(TreeId(tree_manifest(&spec.subset_of(&artifact)?)?.digest()));
        self.runtime.cpu().run(identify).await
    }

    /// The job that will make a held tree ready, unless it is ready.
    fn job_for(self: &Arc<Self>, id: TreeId, spec: &TreeSpec) -> Option<TreeJob> {
        let mut catalog = self.catalog.lock();
        let entry = catalog.get_mut(&id).filter(|entry| !entry.is_verified)?;
        let start = || {
            let (trees, scope, wanted) = (self.clone(), self.runtime.begin(), spec.clone());
            let op = scope.op().clone();
            let task = Task::spawn(async move {
                let making = AssertUnwindSafe(trees.make_ready(scope.op(), id, &wanted));
                let outcome = making.catch_unwind().await.unwrap_or_else(|_| {
                    Err(Error::new(Kind::Unavailable, "the agent failed; its log has the reason"))
                });
                trees.metrics.count(scope.op().traffic().usage());
                trees.catalog.update(id, |entry| entry.job = None);
                outcome
            });
            TreeJob { spec: spec.clone(), op, outcome: task.shared() }
        };
        Some(entry.job.get_or_insert_with(start).clone())
    }

    /// Without this the tree is still found, by way of the artifact's manifest.
    fn add_to_note(&self, tree: &TreeHold, spec: TreeSpec) {
        let _noting = self.noting.lock();
        let added = self.catalog.update(tree.id(), |entry| {
            let note = entry.note.as_mut()?;
            note.add(spec);
            Some(note.clone())
        });
        if let Some(Err(error)) =
            added.map(|it| json_file::write(&self.layout.note(tree.id()), &it))
        {
            tracing::warn!("{}", error.cause);
        }
    }

    fn mark_verified(&self, id: TreeId) {
        self.layout.mark_verified(id);
        self.catalog
            .update(id, |entry| (entry.is_verified, entry.used) = (true, SystemTime::now()));
    }
}

/// What a shared tree holds. Root owns it and pods run as anyone, so everything is made readable; and
/// with only two modes left, equal files can nearly always be one inode.
fn tree_manifest(subset: &Subset) -> Result<Manifest> {
    let readable = |mut entry: Entry<_>| {
        match &mut entry.node {
            Node::File { mode, .. } if *mode & 0o100 == 0 => *mode = 0o644,
            Node::File { mode, .. } | Node::Folder { mode } => *mode = 0o755,
            Node::Link { .. } => {}
        }
        entry
    };
    Manifest::of_sorted(subset.manifest().entries().iter().map(readable).collect(), None)
}
