//! Timeouts that count only the time in which this process runs.
//!
//! A process that is throttled, frozen or short of CPU finds its timers expired before it has read
//! what arrived meanwhile. That is no fault of a peer or of the store.

use std::time::Duration;

use tokio::time::{Instant, timeout};

const TICK: Duration = Duration::from_millis(50);

/// Waits for `step` and takes the wait off `left`. `None` if that runs out.
pub async fn spend<T>(left: &mut Duration, step: impl Future<Output = T>) -> Option<T> {
    let mut step = std::pin::pin!(step);
    loop {
        let started = Instant::now();
        let outcome = timeout(TICK.min(*left), &mut step).await.ok();
        // By as much as a tick ends late, we did not run.
        *left = left.saturating_sub(started.elapsed().min(TICK));
        if outcome.is_some() || left.is_zero() {
            return outcome;
        }
    }
}
