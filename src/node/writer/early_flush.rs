//! Emptying the disk's own write cache while a tree is still arriving.
//!
//! Write-back only moves pages as far as that cache, and a virtual disk's can hold a whole build. The
//! final flush would then start on all of it. That flush alone is what makes the tree durable.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use crate::runtime::{Runtime, ThreadPool};

/// The least that is sent to the disk between two flushes.
const STEP_BYTES: u64 = 16 << 20;
/// Flushes begin this far from the end. They hold up the disk's other work, and it has time to store
/// what came earlier by itself.
const LAST_BYTES: u64 = 1 << 30;

pub struct EarlyFlush {
    sent: AtomicU64,
    first_at: u64,
    pool: ThreadPool,
    flusher: Arc<Flusher>,
}

struct Flusher {
    flush: Box<dyn Fn() -> io::Result<()> + Send + Sync>,
    /// A flush has been asked for since the last one began.
    is_due: AtomicBool,
    /// A job is queued or running. One at a time, so that a tree occupies one thread at most.
    has_job: AtomicBool,
    /// Locked during a flush, and holding the first failure.
    outcome: Mutex<io::Result<()>>,
}

impl EarlyFlush {
    /// `None` if a tree of `bytes` is too small to gain, or the system does not allow it.
    pub fn for_writing(bytes: u64, folder: &impl AsFd, runtime: &Runtime) -> Option<Self> {
        if bytes <= STEP_BYTES {
            return None;
        }
        // Flushing any file empties the cache. With one of the tree, it would also write out the
        // scattered pieces of unfinished spans, so this one is empty and has no name.
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let empty = rustix::fs::openat(folder, ".", flags, Mode::empty()).ok()?;
        Some(Self::new(bytes, runtime.disk().clone(), move || {
            match rustix::fs::fdatasync(&empty) {
                Err(Errno::INVAL | Errno::NOTSUP | Errno::NOSYS | Errno::PERM | Errno::INTR) => {
                    Ok(())
                }
                outcome => Ok(outcome?),
            }
        }))
    }

    fn new(
        bytes: u64,
        pool: ThreadPool,
        flush: impl Fn() -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let flusher = Arc::new(Flusher {
            flush: Box::new(flush),
            is_due: false.into(),
            has_job: false.into(),
            outcome: Mutex::new(Ok(())),
        });
        Self { sent: 0.into(), first_at: bytes.saturating_sub(LAST_BYTES), pool, flusher }
    }

    /// Write-back has been started for this many more bytes. Never waits for the disk.
    pub fn sent(&self, bytes: u64) {
        let before = self.sent.fetch_add(bytes, Relaxed);
        if before + bytes <= self.first_at || before % STEP_BYTES + bytes < STEP_BYTES {
            return;
        }
        self.flusher.is_due.store(true, SeqCst);
        if !self.flusher.has_job.swap(true, SeqCst) {
            let flusher = self.flusher.clone();
            self.pool.spawn(move || {
                flusher.catch_up();
                // A request that slips in here waits for the next step, or for `finish`.
                flusher.has_job.store(false, SeqCst);
            });
        }
    }

    /// Fails if any flush did: the disk may have dropped what it held, and may not say so again.
    pub fn finish(&self) -> io::Result<()> {
        self.flusher.catch_up();
        std::mem::replace(&mut self.flusher.outcome.lock(), Ok(()))
    }
}

impl Flusher {
    fn catch_up(&self) {
        let mut outcome = self.outcome.lock();
        while outcome.is_ok() && self.is_due.swap(false, SeqCst) {
            *outcome = (self.flush)();
        }
    }
}

/// A flush cannot be interrupted, so none may start for a tree that has been given up.
impl Drop for EarlyFlush {
    fn drop(&mut self) {
        self.flusher.is_due.store(false, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use crossbeam_channel::{Receiver, Sender};

    use super::*;

    fn on_a_failing_disk(tree: u64, parts: &[u64]) -> Result<(), Option<i32>> {
        let early = EarlyFlush::new(tree, ThreadPool::new("test", 1), || Err(Errno::IO.into()));
        parts.iter().for_each(|&bytes| early.sent(bytes));
        early.finish().map_err(|error| error.raw_os_error())
    }

    #[test]
    fn a_large_tree_is_flushed_only_near_its_end() {
        let tree = LAST_BYTES + 3 * STEP_BYTES;
        assert_eq!(on_a_failing_disk(tree, &[STEP_BYTES; 3]), Ok(()));
        assert_eq!(on_a_failing_disk(tree, &[STEP_BYTES; 4]), Err(Some(libc::EIO)));
    }

    #[test]
    fn a_step_of_bytes_brings_a_flush_and_its_failure_is_kept() {
        let outcome = |parts: &[u64]| on_a_failing_disk(LAST_BYTES, parts);
        assert_eq!(outcome(&[STEP_BYTES - 2, 1]), Ok(()));
        assert_eq!(outcome(&[STEP_BYTES - 2, 1, 1]), Err(Some(libc::EIO)));
        assert_eq!(outcome(&[STEP_BYTES; 5]), Err(Some(libc::EIO)));
    }

    /// Asks for many flushes while the first is stuck, which the sender's drop ends. The receiver
    /// hears of each one that starts afterwards.
    fn on_a_slow_disk() -> (EarlyFlush, Sender<()>, Receiver<()>) {
        let (started, starts) = crossbeam_channel::unbounded();
        let (release, gate) = crossbeam_channel::bounded::<()>(0);
        let flush = move || {
            started.send(()).unwrap();
            gate.recv().unwrap_err();
            Ok(())
        };
        let early = EarlyFlush::new(LAST_BYTES, ThreadPool::new("test", 1), flush);
        early.sent(STEP_BYTES);
        starts.recv().unwrap();
        (0..10).for_each(|_| early.sent(STEP_BYTES));
        (early, release, starts)
    }

    #[test]
    fn writers_do_not_wait_for_a_slow_disk() {
        let (early, release, starts) = on_a_slow_disk();
        drop(release);
        early.finish().unwrap();
        drop(early);
        assert_eq!(starts.iter().count(), 1);
    }

    #[test]
    fn no_flush_starts_for_a_tree_that_is_given_up() {
        let (early, release, starts) = on_a_slow_disk();
        drop(early);
        drop(release);
        assert_eq!(starts.iter().count(), 0);
    }
}
