//! A pool of threads for work that must not run on the async workers.

use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use tokio::sync::oneshot;

type Job = Box<dyn FnOnce() + Send>;

/// Starts threads as they are needed, up to a limit. The queue is unbounded, so callers bound what
/// they have in flight.
#[derive(Clone)]
pub struct ThreadPool(Arc<Shared>);

struct Shared {
    name: &'static str,
    max_threads: usize,
    started: Mutex<usize>,
    /// Jobs that are queued or running.
    unfinished: Arc<AtomicUsize>,
    queue: (Sender<Job>, Receiver<Job>),
}

impl ThreadPool {
    /// With no threads, each job runs on the thread that submits it.
    pub fn new(name: &'static str, max_threads: usize) -> Self {
        Self(Arc::new(Shared {
            name,
            max_threads,
            started: Mutex::new(0),
            unfinished: Arc::default(),
            queue: crossbeam_channel::unbounded(),
        }))
    }

    /// Queues `work` at once. It is skipped if the future is dropped before its turn.
    pub fn run<T, F>(&self, work: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (done, result) = oneshot::channel();
        self.spawn(move || {
            if !done.is_closed() {
                let _ = done.send(catch_unwind(AssertUnwindSafe(work)));
            }
        });
        async {
            let outcome = result.await.expect("a queued job is always run");
            outcome.unwrap_or_else(|panic| resume_unwind(panic))
        }
    }

    /// Queues `work`, which runs whether or not anyone waits for it.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) {
        let pool = &self.0;
        let unfinished = pool.unfinished.fetch_add(1, Relaxed) + 1;
        let mut started = pool.started.lock();
        if *started < unfinished.min(pool.max_threads) && pool.start_thread().is_ok() {
            *started += 1;
        }
        let has_threads = *started > 0;
        drop(started);
        if has_threads {
            pool.queue.0.send(Box::new(work)).expect("the pool holds a receiver");
        } else {
            pool.unfinished.fetch_sub(1, Relaxed);
            work();
        }
    }
}

impl Shared {
    fn start_thread(&self) -> std::io::Result<()> {
        let (jobs, unfinished) = (self.queue.1.clone(), self.unfinished.clone());
        let work = move || {
            for job in jobs {
                // The panic has been printed, and must not cost the pool a thread.
                let _ = catch_unwind(AssertUnwindSafe(job));
                unfinished.fetch_sub(1, Relaxed);
            }
        };
        std::thread::Builder::new().name(self.name.into()).spawn(work).map(drop)
    }
}
