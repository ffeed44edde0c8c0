//! How much may be kept: the cap, eviction, and the room that a destination needs on the same disk.
//!
//! Processes share no counter. Each adds what it writes to what it last saw and looks again often,
//! so together they can pass the cap for a while; each trims when it ends.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use parking_lot::RwLockReadGuard;

use super::survey::{Item, Pruned, total};
use super::{Cache, folder};
use crate::disk;
use crate::error::Error;
use crate::text::shown;

/// How long the cache keeps nothing after finding no room, rather than look again for every frame.
const REST: Duration = Duration::from_secs(2);
/// Other processes' writes are looked for whenever ours add up to this share of the cap.
const SURVEYS_PER_CAP: u64 = 8;
const BLOCK_BYTES: u64 = 4096;
/// For the folders, inodes and rounding that a count of file bytes leaves out.
const SPARE_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Room {
    /// As last surveyed, plus what we have kept and less what we have evicted.
    bytes: u64,
    /// What the last survey found, the next to be evicted last.
    items: Vec<Item>,
    /// How much more we keep before the next survey.
    until_survey: u64,
    /// How much of the disk we may still take, if a destination needs the rest.
    allowance: Option<u64>,
    resting_since: Option<Instant>,
    warned: bool,
}

impl Room {
    fn is_resting(&self) -> bool {
        self.resting_since.is_some_and(|since| since.elapsed() < REST)
    }
}

impl Cache {
    /// Leaves room for the `bytes` that the run has yet to write under the existing folder `dest`,
    /// if that is on the cache's filesystem. Evicts if that is what it takes for them to fit.
    pub fn reserve(&self, dest: &Path, bytes: u64) {
        let device = |path: &Path| fs::metadata(path).map(|meta| meta.dev()).ok();
        if self.folder.is_none() || device(dest) != device(&self.layout.top) {
            return;
        }
        let Ok(mut free) = disk::free_bytes(dest) else { return };
        let needed = bytes.saturating_add(bytes / 64 + SPARE_BYTES);
        let mut room = self.room.lock();
        if free < needed {
            self.look(&mut room);
            let pinned = self.pinned();
            let evictable = total(room.items.iter().filter(|item| !item.is_among(&pinned)));
            if free + evictable >= bytes {
                let target = room.bytes.saturating_sub(needed - free);
                free += self.evict(&mut room, target);
            }
        }
        room.allowance = Some(free.saturating_sub(needed));
    }

    /// Evicts down to the cap, sparing what is pinned: our own pins too, so drop those first.
    pub fn trim(&self) {
        if self.max.is_some() {
            self.prune();
        } else {
            self.sweep();
        }
    }

    /// Evicts down to the cap, or all that is not pinned if there is no cap.
    pub fn prune(&self) -> Pruned {
        self.sweep();
        let mut room = self.room.lock();
        self.look(&mut room);
        let freed_bytes = self.evict(&mut room, self.max.unwrap_or(0));
        Pruned { freed_bytes, bytes: room.bytes }
    }

    pub fn is_keeping(&self) -> bool {
        // This is asked on the runtime's threads, which must not wait for an eviction.
        self.folder.is_some()
            && self.max != Some(0)
            && !self.room.try_lock().is_some_and(|room| room.is_resting())
    }

    /// Makes room for a file of `bytes` and counts it, if there is room. The caller holds the guard
    /// while it writes the file, and does nothing else meanwhile.
    pub(super) fn admit(&self, bytes: u64) -> Option<RwLockReadGuard<'_, ()>> {
        let mut room = self.room.lock();
        self.make_room(&mut room, bytes).then(|| self.writing.read())
    }

    fn make_room(&self, room: &mut Room, bytes: u64) -> bool {
        if room.is_resting() {
            return false;
        }
        if let Some(max) = self.max {
            let Some(target) = max.checked_sub(bytes) else { return false };
            if room.until_survey < bytes || room.bytes > target && room.items.is_empty() {
                self.look(room);
            }
            if room.bytes > target {
                self.evict(room, target);
            }
            if room.bytes > target {
                return self.rest(room, "what is in use fills --cache-max");
            }
        }
        let on_disk = bytes.next_multiple_of(BLOCK_BYTES);
        if room.allowance.is_some_and(|allowance| allowance < on_disk) {
            return self.rest(room, "the destination needs the rest of the disk");
        }
        room.allowance = room.allowance.map(|allowance| allowance - on_disk);
        room.until_survey = room.until_survey.saturating_sub(bytes);
        room.bytes += bytes;
        true
    }

    pub(super) fn write_failed(&self, path: &Path, bytes: u64, error: &io::Error) {
        let mut room = self.room.lock();
        room.bytes = room.bytes.saturating_sub(bytes);
        if folder::is_full(error) {
            self.rest(&mut room, "its disk is full");
        } else if !std::mem::replace(&mut room.warned, true) {
            tracing::warn!(
                "the cache did not keep everything: {}",
                Error::io("write", path, error)
            );
        }
    }

    /// Returns false, as the answer to whether there is room.
    fn rest(&self, room: &mut Room, why: &str) -> bool {
        room.resting_since = Some(Instant::now());
        if !std::mem::replace(&mut room.warned, true) {
            tracing::warn!("the cache {} keeps no more: {why}", shown(self.layout.top.display()));
        }
        false
    }

    fn look(&self, room: &mut Room) {
        // Our own writes under way would otherwise drop out of the count.
        drop(self.writing.write());
        room.items = self.survey();
        room.bytes = total(&room.items);
        room.until_survey = self.max.unwrap_or(0) / SURVEYS_PER_CAP;
    }

    /// Evicts the least recently used until at most `target` bytes are left. Returns the bytes freed.
    fn evict(&self, room: &mut Room, target: u64) -> u64 {
        if self.folder.is_none() {
            return 0;
        }
        let mut freed = 0;
        // The second pass starts from a new survey, and takes even what was used since the first.
        for last_pass in [false, true] {
            let pinned = self.pinned();
            let mut stale = false;
            while room.bytes > target || target == 0 {
                let Some(item) = room.items.pop() else { break };
                if item.is_among(&pinned) {
                    continue;
                }
                let used = fs::symlink_metadata(&item.path).and_then(|meta| meta.modified());
                if !last_pass && used.ok() != Some(item.used) {
                    stale = true;
                    break;
                }
                let bytes = item.remove();
                room.bytes = room.bytes.saturating_sub(bytes);
                freed += bytes;
            }
            if last_pass || room.bytes <= target && !stale {
                break;
            }
            self.look(room);
        }
        room.allowance = room.allowance.map(|allowance| allowance + freed);
        freed
    }
}
