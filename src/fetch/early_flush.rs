//! Emptying the disk's own write cache while a tree is still arriving.
//!
//! Write-back only moves pages as far as that cache, and a virtual disk's can hold a whole build. The
//! final flush would then start on all of it. That flush alone is what makes the tree durable.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

/// The least that is sent to the disk between two flushes.
const STEP_BYTES: u64 = 16 << 20;
/// Flushes begin this far from the end. They hold up the disk's other work, and it has time to store
/// what came earlier by itself.
const LAST_BYTES: u64 = 1 << 30;

pub struct EarlyFlush {
    sent: AtomicU64,
    first_at: u64,
    worker: Mutex<Option<Worker>>,
}

struct Worker {
    requests: Sender<()>,
    waiting: Receiver<()>,
    thread: JoinHandle<io::Result<()>>,
}

impl EarlyFlush {
    /// `None` if a tree of `bytes` is too small to gain, or the system does not allow it.
    pub fn for_writing(bytes: u64, folder: &File) -> Option<Self> {
        if bytes <= STEP_BYTES {
            return None;
        }
        // Flushing any file empties the cache. With one of the tree, it would also write out the
        // scattered pieces of unfinished spans, so this one is empty and has no name.
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let empty = rustix::fs::openat(folder, ".", flags, Mode::empty()).ok()?;
        Self::start(bytes, move || match rustix::fs::fdatasync(&empty) {
            Err(Errno::INVAL | Errno::NOTSUP | Errno::NOSYS | Errno::PERM | Errno::INTR) => Ok(()),
            outcome => Ok(outcome?),
        })
    }

    fn start(
        bytes: u64,
        mut flush: impl FnMut() -> io::Result<()> + Send + 'static,
    ) -> Option<Self> {
        let (requests, waiting) = crossbeam_channel::bounded(1);
        let queue = waiting.clone();
        let work = move || queue.into_iter().try_for_each(|()| flush());
        // Not on the CPU pool, where waiting for the disk would idle a core.
        let thread = thread::Builder::new().name("onggi-flush".into()).spawn(work).ok()?;
        Some(Self {
            sent: 0.into(),
            first_at: bytes.saturating_sub(LAST_BYTES),
            worker: Some(Worker { requests, waiting, thread }).into(),
        })
    }

    /// Write-back has been started for this many more bytes. Never waits for the disk.
    pub fn sent(&self, bytes: u64) {
        let before = self.sent.fetch_add(bytes, Relaxed);
        if before + bytes > self.first_at
            && before % STEP_BYTES + bytes >= STEP_BYTES
            && let Some(worker) = &*self.worker.lock()
        {
            // A request that is already waiting covers these bytes too.
            let _ = worker.requests.try_send(());
        }
    }

    /// Fails if any flush did: the disk may have dropped what it held, and may not say so again.
    pub fn finish(&self) -> io::Result<()> {
        let Some(Worker { requests, thread, .. }) = self.worker.lock().take() else {
            return Ok(());
        };
        drop(requests);
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

/// A flush cannot be interrupted, so none may start for a tree that has been given up.
impl Drop for EarlyFlush {
    fn drop(&mut self) {
        if let Some(worker) = self.worker.get_mut() {
            let _ = worker.waiting.try_recv();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_a_failing_disk(tree: u64, parts: &[u64]) -> Result<(), Option<i32>> {
        let early = EarlyFlush::start(tree, || Err(Errno::IO.into())).unwrap();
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
        let early = EarlyFlush::start(LAST_BYTES, flush).unwrap();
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
