//! Keeping the free-space floor, and evicting idle trees by age. Every call here blocks.
//!
//! Cached frames go first, then idle trees, the least recently used first.

use std::collections::HashMap;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant, SystemTime};

use super::catalog::TreeEntry;
use super::sharing::file_ids;
use super::{SharedTrees, TreeId, mount, staging};
use crate::disk::{Space, Volume};
use crate::error::{Error, IoContext, Kind, Result};
use crate::node::cache::Reservation;
use crate::text::size;

/// A download that nothing waits for goes on this long, in case its pod is being replaced.
const ABANDON_AFTER: Duration = Duration::from_secs(600);
/// So that a pod which came and went between two upkeeps still counts after a restart.
const RECENT_USE: Duration = Duration::from_secs(10);
/// After this, the kubelet's next call finds any room that is still to come.
const FREED_WITHIN: Duration = Duration::from_secs(2);

impl SharedTrees {
    /// To be called every few seconds.
    pub fn upkeep(&self) -> Result<()> {
        let now = SystemTime::now();
        let idle_for = |used| now.duration_since(used).unwrap_or_default();
        self.catalog.lock().retain(|_, entry| {
            if entry.holds == 0 && idle_for(entry.used) > ABANDON_AFTER {
                entry.job = None;
            }
            entry.note.is_some() || entry.holds > 0 || entry.job.is_some()
        });
        let is_recent = |entry: &TreeEntry| entry.holds > 0 || idle_for(entry.used) < RECENT_USE;
        for id in self.catalog.stored(|id, entry| is_recent(entry).then_some(id)) {
            self.layout.stamp_use(id, now);
        }

        let _making_room = self.making_room.lock();
        self.cache.make_room(Space::default());
        for (used, id) in self.idle_trees()? {
            if idle_for(used) >= self.max_idle {
                self.evict(id, "age")?;
            } else if !self.cache.shortfall(Space::default()).is_empty() {
                self.evict(id, "space")?;
            }
        }
        Ok(())
    }

    pub fn volume(&self) -> Result<Volume> {
        Volume::of(&self.layout.trees).at("measure the free space in", &self.layout.trees)
    }

    /// Makes room for a tree's new files, or fails without evicting anything in vain, as far as that
    /// can be foreseen.
    ///
    /// A tree that is needed may take a fifth of the floor. Other files often keep a node's disk near
    /// the floor, and that must not stop every mount; but the default of 20 % has to stay above the
    /// 15 % at which the kubelet evicts pods. `base` goes last, and only for the tree itself;
    /// `spared` does not go.
    pub(super) fn reserve(
        &self,
        needed: Space,
        base: Option<TreeId>,
        spared: Option<TreeId>,
    ) -> Result<Option<Reservation>> {
        let _making_room = self.making_room.lock();
        // The tree's frames should fit as well, or peers would each read them from the store.
        let frame_bytes = needed.bytes.min(self.cache_max.unwrap_or(u64::MAX));
        let with_frames = needed + Space { bytes: frame_bytes, inodes: 0 };
        if !self.cache.shortfall(with_frames).is_empty() {
            let cached = self.cache.status();
            let frames = Space {
                bytes: cached.bytes.saturating_sub(cached.pinned_bytes),
                inodes: cached.frames,
            };
            let mut idle = self.idle_trees()?;
            idle.retain(|&(_, id)| Some(id) != spared);
            idle.sort_by_key(|&(_, id)| Some(id) == base);
            let floor = self.min_free.of(self.volume()?.total);
            let leeway = Space { bytes: floor.bytes / 5, inodes: floor.inodes / 5 };
            let lacking = self.cache.shortfall(needed) - leeway - frames - self.space_of(&idle);
            if !lacking.is_empty() {
                return Err(no_room(needed, lacking));
            }
            for (_, id) in idle {
                let wanted = if Some(id) == base { needed } else { with_frames };
                if !frames.covers(self.cache.shortfall(wanted)) {
                    self.evict(id, "space")?;
                }
            }
            if self.extents.can_clone {
                self.await_room(needed, leeway + frames)?;
            }
        }
        Ok(self.cache.reserve(&self.layout.staging, needed))
    }

    /// Evicting a tree frees none of the blocks that it shares with another, which shows only
    /// afterwards. Filesystems with clones also take a moment to count what is freed.
    fn await_room(&self, needed: Space, allowance: Space) -> Result<()> {
        let started = Instant::now();
        loop {
            let lacking = self.cache.shortfall(needed) - allowance;
            if lacking.is_empty() {
                return Ok(());
            } else if started.elapsed() > FREED_WITHIN {
                return Err(no_room(needed, lacking));
            }
            std::thread::sleep(FREED_WITHIN / 40);
        }
    }

    /// The least recently used first. The mount table also knows of mounts that we have no hold for.
    pub(super) fn idle_trees(&self) -> Result<Vec<(SystemTime, TreeId)>> {
        let mut idle = self.catalog.stored(|id, it| it.is_evictable().then_some((it.used, id)));
        if !idle.is_empty() {
            let mounted = mount::mounted_trees()?;
            idle.retain(|(_, id)| !mounted.contains(id));
        }
        idle.sort();
        Ok(idle)
    }

    /// What evicting all of `trees` would free: the inodes that have no link elsewhere.
    fn space_of(&self, trees: &[(SystemTime, TreeId)]) -> Space {
        let (mut links_seen, mut space) = (HashMap::<u64, u64>::new(), Space::default());
        for &(_, id) in trees {
            let Some(manifest) = self.layout.manifest(id) else { continue };
            let files = self.layout.files(id);
            for found in file_ids(&manifest).flat_map(|(path, _)| files.join(path).metadata()) {
                let links = links_seen.entry(found.ino()).or_default();
                *links += 1;
                if *links == found.nlink() {
                    space = space + Space::of_file(found.len());
                }
            }
        }
        space
    }

    /// Does nothing if the tree has been taken into use since it was found idle.
    fn evict(&self, id: TreeId, reason: &str) -> Result<()> {
        let Some(evicted) = self.take_idle(id)? else { return Ok(()) };
        staging::discard(&evicted);
        self.metrics.evicted.inc();
        tracing::info!(tree = %id.0, reason, "evicted a tree");
        Ok(())
    }

    /// [`Self::take_away`], unless the tree has been taken into use.
    pub(super) fn take_idle(&self, id: TreeId) -> Result<Option<PathBuf>> {
        let _renaming = self.renaming.lock();
        let mut catalog = self.catalog.lock();
        if !catalog.get(&id).is_some_and(|entry| entry.is_evictable()) {
            return Ok(None);
        }
        catalog.remove(&id);
        drop(catalog);
        self.take_away(id).map(Some)
    }

    /// Moves the tree's folder, if there is one, to a name under which no restart takes it for a tree.
    pub(super) fn take_away(&self, id: TreeId) -> Result<PathBuf> {
        let (folder, aside) =
            (self.layout.folder(id), self.layout.staging.join(self.runtime.nonce().hex()));
        self.layout.unmark_verified(id);
        match fs::rename(&folder, &aside) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error).at("remove", &folder),
            _ => Ok(aside),
        }
    }
}

fn no_room(needed: Space, lacking: Space) -> Error {
    let (needed, lacking) = match lacking.bytes {
        0 => (format!("{} inodes", needed.inodes), lacking.inodes.to_string()),
        bytes => (size(needed.bytes), size(bytes)),
    };
    let cause = format!(
        "the node's disk has no room: the artifact needs {needed}, which is {lacking} more than \
         evicting all that is idle would leave"
    );
    Error::new(Kind::NoSpace, cause)
        .hint("free some space there, use another node, or lower `cache.minFree` in onggi's chart")
}
