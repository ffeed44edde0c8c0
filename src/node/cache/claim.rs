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
use std::time::{Duration, SystemTime};

use tokio::time::{Instant, sleep};

use super::Cache;
use crate::digest::StreamId;
use crate::disk;
use crate::runtime::{Task, ThreadPool};

const HEARTBEAT: Duration = Duration::from_millis(500);
pub(super) const FROZEN_AFTER: Duration = Duration::from_secs(3);
/// For a holder that is alive but gets nowhere.
pub(super) const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// For how long after a frozen holder was met its other claims are taken without watching them.
const FROZEN_MEMORY: Duration = Duration::from_secs(60);
const FIRST_POLL: Duration = Duration::from_millis(2);
const SLOWEST_POLL: Duration = Duration::from_millis(25);

/// The turn to fetch a stream, until dropped.
#[must_use]
pub struct StreamClaim {
    _held: Option<HeldClaim>,
}

struct HeldClaim {
    _file: ClaimFile,
    _heartbeat: Task<()>,
}

struct ClaimFile {
    path: PathBuf,
    lock: File,
}

enum Attempt {
    Taken(ClaimFile),
    /// With the holder's last heartbeat.
    Held(Option<SystemTime>),
    Impossible,
}

impl StreamClaim {
    fn hold(file: ClaimFile, pool: &ThreadPool) -> Self {
        let (path, pool) = (file.path.clone(), pool.clone());
        let _heartbeat = Task::spawn(async move {
            loop {
                sleep(HEARTBEAT).await;
                let path = path.clone();
                pool.run(move || disk::touch(&path)).await;
            }
        });
        Self { _held: Some(HeldClaim { _file: file, _heartbeat }) }
    }
}

impl Drop for ClaimFile {
    fn drop(&mut self) {
        // If we were taken for frozen, the name is now another process's.
        if is_named(&self.lock) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

impl Cache {
    /// Waits, within bounds, until no other process is fetching `stream`. List its frames afterwards.
    pub async fn claim(self: &Arc<Self>, stream: StreamId) -> StreamClaim {
        let (path, pool) = (self.layout.claims.join(stream.hex()), self.runtime.disk());
        let started = Instant::now();
        let (mut beat, mut beat_seen) = (None, started);
        let mut pause = FIRST_POLL;
        // What we have no room for, the holder will not leave here either.
        while self.is_keeping() && started.elapsed() < LONGEST_WAIT {
            let (cache, path) = (self.clone(), path.clone());
            let frozen = beat.filter(|&beat| self.is_frozen(beat, beat_seen));
            match pool.run(move || cache.try_claim(path, frozen)).await {
                Attempt::Taken(file) => return StreamClaim::hold(file, pool),
                Attempt::Held(latest) if latest != beat => {
                    (beat, beat_seen) = (latest, Instant::now())
                }
                Attempt::Held(_) => {}
                Attempt::Impossible => break,
            }
            sleep(pause).await;
            pause = SLOWEST_POLL.min(pause * 2);
        }
        StreamClaim { _held: None }
    }

    /// Removes the claim of a holder whose last heartbeat is still `frozen`.
    fn try_claim(&self, path: PathBuf, frozen: Option<SystemTime>) -> Attempt {
        let Some(folder) = self.folder.as_ref().filter(|_| self.has_inode_to_spare()) else {
            return Attempt::Impossible;
        };
        match folder.open_or_create(&path).and_then(|file| Ok((disk::try_lock(&file)?, file))) {
            Ok((true, lock)) if is_named(&lock) => {
                disk::touch(&path);
                return Attempt::Taken(ClaimFile { path, lock });
            }
            Ok(_) => {}
            Err(error) if error.kind() == ErrorKind::PermissionDenied && path.exists() => {}
            Err(_) => return Attempt::Impossible,
        }
        let latest = last_beat(&path);
        if frozen.is_some() && latest == frozen {
            if !self.has_met_frozen_holder() {
                tracing::info!("a process that shares the cache has stopped; not waiting for it");
            }
            *self.met_frozen_holder.lock() = Some(Instant::now());
            if fs::remove_file(&path).is_err_and(|error| error.kind() != ErrorKind::NotFound) {
                return Attempt::Impossible;
            }
        }
        Attempt::Held(latest)
    }

    /// The first verdict rests on our own watch alone, since a file server's clock may differ from
    /// ours. After that a claim's age is enough, so that a frozen holder is waited for only once.
    fn is_frozen(&self, beat: SystemTime, seen: Instant) -> bool {
        seen.elapsed() >= FROZEN_AFTER
            || self.has_met_frozen_holder() && beat.elapsed().is_ok_and(|age| age >= FROZEN_AFTER)
    }

    fn has_met_frozen_holder(&self) -> bool {
        self.met_frozen_holder.lock().is_some_and(|at| at.elapsed() < FROZEN_MEMORY)
    }
}

fn last_beat(path: &Path) -> Option<SystemTime> {
    fs::symlink_metadata(path).and_then(|meta| meta.modified()).ok()
}

fn is_named(file: &File) -> bool {
    file.metadata().is_ok_and(|meta| meta.nlink() > 0)
}
