//! Claims: of the processes that lack a stream, one fetches it while the others wait.
//!
//! A claim is a locked file whose time the holder keeps renewing. Death releases the lock. A frozen
//! holder keeps it, so a waiter removes the file and the waiters compete for a new one. Any race
//! here costs a second fetch and nothing more.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};

use super::{Cache, folder};
use crate::digest::StreamId;
use crate::disk;
use crate::runtime::Task;

const HEARTBEAT: Duration = Duration::from_millis(500);
pub(super) const FROZEN_AFTER: Duration = Duration::from_secs(3);
/// For a holder that is alive but gets nowhere.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(60);
const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(25);

/// The turn to fetch a stream, until dropped.
#[must_use]
pub struct StreamClaim(Option<HeldClaim>);

struct HeldClaim {
    path: PathBuf,
    lock: File,
    _heartbeat: Task<()>,
}

impl StreamClaim {
    fn hold(path: PathBuf, lock: File) -> Self {
        folder::stamp(&path);
        let beating = path.clone();
        let _heartbeat = Task::spawn(async move {
            loop {
                sleep(HEARTBEAT).await;
                folder::stamp(&beating);
            }
        });
        Self(Some(HeldClaim { path, lock, _heartbeat }))
    }
}

impl Drop for StreamClaim {
    fn drop(&mut self) {
        // If we were taken for frozen, the name is now another process's.
        if let Some(held) = self.0.as_ref().filter(|held| is_named(&held.lock)) {
            let _ = fs::remove_file(&held.path);
        }
    }
}

impl Cache {
    /// Waits, within bounds, until no other process is fetching `stream`. List its frames afterwards.
    pub async fn claim(self: &Arc<Self>, stream: StreamId) -> StreamClaim {
        let Some(folder) = &self.folder else { return StreamClaim(None) };
        let path = self.layout.claims.join(stream.hex());
        let started = Instant::now();
        let (mut beat, mut beat_seen) = (None, started);
        let mut pause = FIRST_POLL;
        // What we have no room for, the holder will not leave here either.
        while self.is_keeping() && started.elapsed() < LONGEST_WAIT {
            match folder.open_or_create(&path).and_then(|file| Ok((disk::try_lock(&file)?, file))) {
                Ok((true, file)) if is_named(&file) => return StreamClaim::hold(path, file),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::PermissionDenied && path.exists() => {}
                Err(_) => break,
            }
            let latest = last_beat(&path);
            if latest != beat {
                (beat, beat_seen) = (latest, Instant::now());
            } else if beat.is_some_and(|beat| self.is_frozen(beat, beat_seen)) {
                if !self.met_frozen_holder.swap(true, Relaxed) {
                    tracing::info!(
                        "a process that shares the cache has stopped; not waiting for it"
                    );
                }
                if fs::remove_file(&path).is_err_and(|error| error.kind() != ErrorKind::NotFound) {
                    break;
                }
            }
            sleep(pause).await;
            pause = SLOWEST_POLL.min(pause * 2);
        }
        StreamClaim(None)
    }

    /// The first verdict rests on our own watch alone, since a file server's clock may differ from
    /// ours. After that a claim's age is enough, so that a frozen holder is waited for only once.
    fn is_frozen(&self, beat: SystemTime, seen: Instant) -> bool {
        seen.elapsed() >= FROZEN_AFTER
            || self.met_frozen_holder.load(Relaxed)
                && beat.elapsed().is_ok_and(|age| age >= FROZEN_AFTER)
    }
}

fn last_beat(path: &Path) -> Option<SystemTime> {
    fs::symlink_metadata(path).and_then(|meta| meta.modified()).ok()
}

fn is_named(file: &File) -> bool {
    file.metadata().is_ok_and(|meta| meta.nlink() > 0)
}
