//! One call's own state: its meters, its randomness and the clean-up that it leaves.

use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, FutureExt, join_all};
use parking_lot::Mutex;
use rand::RngExt;
use rand::rngs::StdRng;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::{Budgets, Limits, Progress, Runtime, ThreadPool, Traffic, Usage};
use crate::digest::Nonce;

/// How long clean-up may wait for the store. What it leaves undone expires or is collected.
pub const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);

type Cleanups = Vec<BoxFuture<'static, ()>>;

/// A handle to one running push, prepare or other call. It is cheap to clone.
#[derive(Clone)]
pub struct Operation(Arc<State>);

struct State {
    runtime: Runtime,
    progress: Progress,
    traffic: Traffic,
    random: Mutex<StdRng>,
    /// `None` once the operation has ended.
    cleanups: Mutex<Option<Cleanups>>,
    local_work: TaskTracker,
}

/// Owns an operation. It cleans up in [`Self::finish`], or else in the background when dropped, so
/// an operation is cancelled by dropping its future and its scope.
pub struct Scope(Operation);

impl Scope {
    pub(super) fn new(runtime: Runtime, random: StdRng) -> Self {
        Self(Operation(Arc::new(State {
            runtime,
            progress: Progress::default(),
            traffic: Traffic::default(),
            random: Mutex::new(random),
            cleanups: Mutex::new(Some(Vec::new())),
            local_work: TaskTracker::new(),
        })))
    }

    pub fn op(&self) -> &Operation {
        &self.0
    }

    /// Cleans up, waiting `timeout` at most for the store, and returns what the operation used.
    pub async fn finish(self, timeout: Duration) -> Usage {
        // A task of its own, which goes on if this future is dropped.
        if let Some(cleaning) = self.0.end(timeout) {
            let _ = cleaning.await;
        }
        self.0.traffic().usage()
    }
}

impl Drop for Scope {
    fn drop(&mut self) {
        self.0.end(CLEANUP_TIMEOUT);
    }
}

impl Operation {
    /// An operation without threads, whose every choice follows from `seed`. It never cleans up.
    #[cfg(test)]
    pub fn seeded(seed: u64) -> Self {
        let scope = Runtime::seeded(seed).begin();
        let op = scope.op().clone();
        std::mem::forget(scope);
        op
    }

    pub fn runtime(&self) -> &Runtime {
        &self.0.runtime
    }

    pub fn limits(&self) -> Limits {
        self.0.runtime.limits()
    }

    pub fn cpu(&self) -> &ThreadPool {
        self.0.runtime.cpu()
    }

    pub fn disk(&self) -> &ThreadPool {
        self.0.runtime.disk()
    }

    pub fn budgets(&self) -> &Budgets {
        self.0.runtime.budgets()
    }

    pub fn progress(&self) -> &Progress {
        &self.0.progress
    }

    pub fn traffic(&self) -> &Traffic {
        &self.0.traffic
    }

    pub fn nonce(&self) -> Nonce {
        Nonce(self.0.random.lock().random())
    }

    /// A number from 0 up to 1, for spreading retries.
    pub fn jitter(&self) -> f64 {
        self.0.random.lock().random()
    }

    /// Runs `cleanup` when the operation ends, however it ends. This is the place for clean-up that
    /// needs the store, which a `Drop` cannot wait for.
    pub fn on_cleanup(&self, cleanup: impl Future<Output = ()> + Send + 'static) {
        match &mut *self.0.cleanups.lock() {
            Some(cleanups) => cleanups.push(cleanup.boxed()),
            // From a task that has been aborted but has not stopped yet.
            None => drop(self.runtime().spawn(tokio::time::timeout(CLEANUP_TIMEOUT, cleanup))),
        }
    }

    /// Keeps the operation from finishing until the token is dropped. For work on this machine that
    /// outlives the operation's future, such as removing a staging folder.
    pub fn defer_finish(&self) -> TaskTrackerToken {
        self.0.local_work.token()
    }

    /// Starts the clean-up, unless that has been done.
    fn end(&self, timeout: Duration) -> Option<tokio::task::JoinHandle<()>> {
        let cleanups = self.0.cleanups.lock().take()?;
        let local_work = self.0.local_work.clone();
        local_work.close();
        self.runtime().spawn(async move {
            let _ = tokio::time::timeout(timeout, join_all(cleanups)).await;
            local_work.wait().await;
        })
    }
}
