//! How much may be kept: the cap, eviction, and the room that a destination needs on the same disk.
//!
//! Processes share no counter. Each adds what it writes to what it last saw and looks again often,
//! so together they can pass the cap for a while; each trims when it ends.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::RwLockReadGuard;

use super::survey::{CacheEntry, Pruned, total};
use super::{Cache, folder};
use crate::disk;
use crate::error::Error;
use crate::text::escaped;

/// How long the cache keeps nothing after finding no room, rather than look again for every frame.
const PAUSE: Duration = Duration::from_secs(2);
/// Other processes' writes are looked for whenever ours add up to this share of the cap.
const SURVEYS_PER_CAP: u64 = 8;
const BLOCK_BYTES: u64 = 4096;
/// For the folders, inodes and rounding that a count of file bytes leaves out.
const SPARE_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Capacity {
    /// As last surveyed, plus what we have kept and less what we have evicted.
    bytes: u64,
    /// What the last survey found, the next to be evicted last.
    items: Vec<CacheEntry>,
    /// How much more we keep before the next survey.
    until_survey: u64,
    /// How much of the disk we may still take, while destinations need the rest.
    allowance: Option<u64>,
    /// What the live reservations ask for together.
    reserved: u64,
    paused_since: Option<Instant>,
    warned: bool,
}

impl Capacity {
    fn is_paused(&self) -> bool {
        self.paused_since.is_some_and(|since| since.elapsed() < PAUSE)
    }
}

/// Disk space that the cache leaves to a destination, until this is dropped.
pub struct Reservation {
    cache: Arc<Cache>,
    bytes: u64,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (cache, bytes) = (self.cache.clone(), self.bytes);
        // The lock may be held for a whole eviction.
        self.cache.runtime.disk().spawn(move || {
            let mut capacity = cache.capacity.lock();
            capacity.reserved -= bytes;
            if capacity.reserved == 0 {
                (capacity.allowance, capacity.paused_since) = (None, None);
            }
        });
    }
}

impl Cache {
    /// Leaves room for the `bytes` that the run has yet to write under the existing folder `dest`,
    /// if that is on the cache's filesystem. Evicts if that is what it takes for them to fit.
    pub fn reserve(self: &Arc<Self>, dest: &Path, bytes: u64) -> Option<Reservation> {
        let device = |path: &Path| fs::metadata(path).map(|meta| meta.dev()).ok();
        if self.folder.is_none() || device(dest) != device(&self.layout.top) {
            return None;
        }
        let mut free = disk::free_bytes(dest).ok()?;
        let needed = bytes.saturating_add(bytes / 64 + SPARE_BYTES);
        let mut capacity = self.capacity.lock();
        if free < needed {
            self.resurvey(&mut capacity);
            let pinned = self.pinned();
            let evictable = total(capacity.items.iter().filter(|item| !item.is_among(&pinned)));
            if free + evictable >= bytes {
                let target = capacity.bytes.saturating_sub(needed - free);
                free += self.evict(&mut capacity, target);
            }
        }
        capacity.reserved += needed;
        capacity.allowance = Some(free.saturating_sub(capacity.reserved));
        Some(Reservation { cache: self.clone(), bytes: needed })
    }

    /// Evicts down to the cap, sparing what is pinned: our own pins too, so drop those first.
    pub fn trim(&self) {
        if self.max.is_some() {
            self.prune();
        } else {
            self.sweep();
        }
    }

    /// Like [`Self::trim`], but walks the cache without holding up writers unless it is over the
    /// cap. Returns its size.
    pub fn maintain(&self) -> u64 {
        self.sweep();
        let bytes = total(&self.survey());
        if self.max.is_some_and(|max| bytes > max) { self.prune().bytes } else { bytes }
    }

    /// Evicts down to the cap, or all that is not pinned if there is no cap.
    pub fn prune(&self) -> Pruned {
        self.sweep();
        let mut capacity = self.capacity.lock();
        self.resurvey(&mut capacity);
        let freed_bytes = self.evict(&mut capacity, self.max.unwrap_or(0));
        Pruned { freed_bytes, bytes: capacity.bytes }
    }

    pub fn is_keeping(&self) -> bool {
        // This is asked on the runtime's threads, which must not wait for an eviction.
        self.folder.is_some()
            && self.max != Some(0)
            && !self.capacity.try_lock().is_some_and(|capacity| capacity.is_paused())
    }

    /// Makes room for a file of `bytes` and counts it, if there is room. The caller holds the guard
    /// while it writes the file, and does nothing else meanwhile.
    pub(super) fn admit(&self, bytes: u64) -> Option<RwLockReadGuard<'_, ()>> {
        let mut capacity = self.capacity.lock();
        self.make_room(&mut capacity, bytes).then(|| self.writing.read())
    }

    fn make_room(&self, capacity: &mut Capacity, bytes: u64) -> bool {
        if capacity.is_paused() {
            return false;
        }
        if let Some(max) = self.max {
            let Some(target) = max.checked_sub(bytes) else { return false };
            if capacity.until_survey < bytes || capacity.bytes > target && capacity.items.is_empty()
            {
                self.resurvey(capacity);
            }
            if capacity.bytes > target {
                self.evict(capacity, target);
            }
            if capacity.bytes > target {
                return self.pause(capacity, "what is in use fills --cache-max");
            }
        }
        let on_disk = bytes.next_multiple_of(BLOCK_BYTES);
        if capacity.allowance.is_some_and(|allowance| allowance < on_disk) {
            return self.pause(capacity, "the destination needs the rest of the disk");
        }
        capacity.allowance = capacity.allowance.map(|allowance| allowance - on_disk);
        capacity.until_survey = capacity.until_survey.saturating_sub(bytes);
        capacity.bytes += bytes;
        true
    }

    pub(super) fn write_failed(&self, path: &Path, bytes: u64, error: &io::Error) {
        let mut capacity = self.capacity.lock();
        capacity.bytes = capacity.bytes.saturating_sub(bytes);
        if folder::is_full(error) {
            self.pause(&mut capacity, "its disk is full");
        } else if !std::mem::replace(&mut capacity.warned, true) {
            tracing::warn!(
                "the cache did not keep everything: {}",
                Error::io("write", path, error)
            );
        }
    }

    /// Returns false, as the answer to whether there is room.
    fn pause(&self, capacity: &mut Capacity, why: &str) -> bool {
        capacity.paused_since = Some(Instant::now());
        if !std::mem::replace(&mut capacity.warned, true) {
            tracing::warn!("the cache {} keeps no more: {why}", escaped(self.layout.top.display()));
        }
        false
    }

    fn resurvey(&self, capacity: &mut Capacity) {
        // Our own writes under way would otherwise drop out of the count.
        drop(self.writing.write());
        capacity.items = self.survey();
        capacity.bytes = total(&capacity.items);
        capacity.until_survey = self.max.unwrap_or(0) / SURVEYS_PER_CAP;
    }

    /// Evicts the least recently used until at most `target` bytes are left. Returns the bytes freed.
    fn evict(&self, capacity: &mut Capacity, target: u64) -> u64 {
        if self.folder.is_none() {
            return 0;
        }
        let mut freed = 0;
        // The second pass starts from a new survey, and takes even what was used since the first.
        for last_pass in [false, true] {
            let pinned = self.pinned();
            let mut stale = false;
            while capacity.bytes > target || target == 0 {
                let Some(item) = capacity.items.pop() else { break };
                if item.is_among(&pinned) {
                    continue;
                }
                let used = fs::symlink_metadata(&item.path).and_then(|meta| meta.modified());
                if !last_pass && used.ok() != Some(item.used) {
                    stale = true;
                    break;
                }
                let bytes = item.remove();
                capacity.bytes = capacity.bytes.saturating_sub(bytes);
                freed += bytes;
            }
            if last_pass || capacity.bytes <= target && !stale {
                break;
            }
            self.resurvey(capacity);
        }
        capacity.allowance = capacity.allowance.map(|allowance| allowance + freed);
        freed
    }
}
