//! The threads that hash, compress and touch files.

use std::future::Future;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use crossbeam_channel::Sender;
use tokio::sync::oneshot;

type Job = Box<dyn FnOnce() + Send>;

/// A fixed pool with an unbounded queue: callers bound what they have in flight.
pub struct Cpu {
    queue: Option<Sender<Job>>,
}

impl Cpu {
    pub fn pool(threads: usize) -> Self {
        let (queue, jobs) = crossbeam_channel::unbounded::<Job>();
        let mut started = 0;
        for _ in 0..threads {
            let jobs = jobs.clone();
            let worker = std::thread::Builder::new().name("onggi-cpu".into());
            started += usize::from(worker.spawn(|| jobs.into_iter().for_each(|job| job())).is_ok());
        }
        Self { queue: (started > 0).then_some(queue) }
    }

    /// Runs every job on the thread that submits it.
    #[cfg(test)]
    pub fn inline() -> Self {
        Self { queue: None }
    }

    /// Queues `work` at once. It is skipped if the future is dropped before its turn.
    pub fn run<T, F>(&self, work: F) -> impl Future<Output = T> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (done, result) = oneshot::channel();
        let job = move || {
            if !done.is_closed() {
                let _ = done.send(catch_unwind(AssertUnwindSafe(work)));
            }
        };
        match &self.queue {
            Some(queue) => queue.send(Box::new(job)).expect("workers live as long as the queue"),
            None => job(),
        }
        async {
            let outcome = result.await.expect("a queued job is always run");
            outcome.unwrap_or_else(|panic| resume_unwind(panic))
        }
    }
}
