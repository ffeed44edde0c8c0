//! The connections and memory that all operations of a process share.
//!
//! Waiters are served in order. To rule out deadlock, memory is reserved before a transfer slot, and
//! a transfer slot before a request slot; nothing waits for a second one of the same kind.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Counter, Limits};

/// For buffers that an operation holds throughout, such as the packs of a push.
const BUFFER_BYTES: u64 = 1 << 30;

/// A share of a budget, given back when it is dropped.
pub type Permit = OwnedSemaphorePermit;

pub struct Budgets {
    transfers: Arc<Semaphore>,
    requests: Arc<Semaphore>,
    leases: Arc<Semaphore>,
    memory: Arc<Semaphore>,
    memory_bytes: u64,
    /// The trees being written now, whose dirty pages share the memory limit.
    pub trees_being_written: Counter,
    pub bytes_being_written: Counter,
}

impl Budgets {
    pub fn new(limits: &Limits) -> Self {
        let memory_bytes = limits.budget(BUFFER_BYTES, 2);
        Self {
            transfers: Arc::new(Semaphore::new(limits.connections)),
            requests: Arc::new(Semaphore::new(limits.connections)),
            leases: Arc::new(Semaphore::new(limits.connections)),
            memory: Arc::new(Semaphore::new(memory_bytes as usize)),
            memory_bytes,
            trees_being_written: Counter::default(),
            bytes_being_written: Counter::default(),
        }
    }

    /// A slot for moving payload. It also stands for the frames that the connection has in memory.
    pub async fn transfer(&self) -> Permit {
        acquire(&self.transfers, 1).await
    }

    /// A slot for one short request. These have a budget of their own, so that a lookup
    /// never queues behind downloads.
    pub async fn request(&self) -> Permit {
        acquire(&self.requests, 1).await
    }

    /// A slot for writing a lease. On a store that serves reads and hangs on writes, these would
    /// otherwise take every slot for requests.
    pub async fn lease(&self) -> Permit {
        acquire(&self.leases, 1).await
    }

    /// Waits for `bytes` of buffers, or for the whole budget if that is less.
    pub async fn memory(&self, bytes: u64) -> Permit {
        acquire(&self.memory, bytes.min(self.memory_bytes) as u32).await
    }
}

async fn acquire(budget: &Arc<Semaphore>, amount: u32) -> Permit {
    budget.clone().acquire_many_owned(amount).await.expect("budgets are never closed")
}
