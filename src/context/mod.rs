//! What one run shares: limits, the CPU pool, counters, randomness and last duties.
//!
//! Operations get threads and randomness only from here, so that a simulation can replay them.

mod cpu;
mod limits;
mod meters;

use std::future::Future;
use std::sync::Arc;

use futures::future::{BoxFuture, FutureExt, join_all};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

pub use cpu::Cpu;
pub use limits::Limits;
pub use meters::{Counter, Progress, Traffic};

use crate::digest::Nonce;

pub type Ctx = Arc<Context>;

pub struct Context {
    pub limits: Limits,
    pub cpu: Cpu,
    pub progress: Progress,
    pub traffic: Traffic,
    random: Mutex<StdRng>,
    last_duties: Mutex<Vec<BoxFuture<'static, ()>>>,
}

impl Context {
    pub fn new(limits: Limits) -> Ctx {
        Self::with(limits, Cpu::pool(limits.threads), StdRng::from_rng(&mut rand::rng()))
    }

    /// A context without threads, whose every choice follows from `seed`.
    #[cfg(test)]
    pub fn seeded(seed: u64) -> Ctx {
        Self::with(Limits::of(2, None), Cpu::inline(), StdRng::seed_from_u64(seed))
    }

    fn with(limits: Limits, cpu: Cpu, random: StdRng) -> Ctx {
        Arc::new(Self {
            limits,
            cpu,
            progress: Progress::default(),
            traffic: Traffic::default(),
            random: Mutex::new(random),
            last_duties: Mutex::default(),
        })
    }

    pub fn nonce(&self) -> Nonce {
        Nonce(self.random.lock().random())
    }

    /// A number from 0 up to 1, for spreading retries.
    pub fn jitter(&self) -> f64 {
        self.random.lock().random()
    }

    /// Leaves `duty` for [`Self::finish`]. A cancelled operation is simply dropped, so this is
    /// where clean-up that needs the store belongs.
    pub fn at_finish(&self, duty: impl Future<Output = ()> + Send + 'static) {
        self.last_duties.lock().push(duty.boxed());
    }

    /// Runs the duties left by operations, however those ended. The caller bounds the time.
    pub async fn finish(&self) {
        let duties = std::mem::take(&mut *self.last_duties.lock());
        join_all(duties).await;
    }
}

/// A spawned task that ends when its handle is dropped, so that cancelling an operation leaves
/// nothing running.
pub struct Task<T>(tokio::task::JoinHandle<T>);

impl<T: Send + 'static> Task<T> {
    pub fn spawn(work: impl Future<Output = T> + Send + 'static) -> Self {
        Self(tokio::spawn(work))
    }
}

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(
        mut self: std::pin::Pin<&mut Self>,
        cx: &mut std::task::Context<'_>,
    ) -> std::task::Poll<T> {
        match std::task::ready!(self.0.poll_unpin(cx)) {
            Ok(value) => value.into(),
            Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // Only a runtime that is shutting down cancels a task whose handle is alive.
            Err(_) => std::task::Poll::Pending,
        }
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}
