//! Reading through to the store, once for all the clients that want a frame.
//!
//! The cache's claims play no part here: this node's own client may hold one while it asks us.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::channel::oneshot;
use futures::future::{FutureExt, Shared};
use futures::stream::{BoxStream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout};

use super::metrics::Metrics;
use crate::cache::Cache;
use crate::context::Ctx;
use crate::digest::StreamId;
use crate::error::{Error, Kind, Result};
use crate::format::pack::{Frame, PackId, PackedFrame};

/// Bounds what clients that ask and leave can queue up.
const MOST_FRAMES_PENDING: usize = 32 << 10;
/// A store that is silent this long is left to the clients, which have their own way to it.
const SILENCE: Duration = Duration::from_secs(6);
/// For how long after that, or after a failure, clients are told at once that frames are absent.
const REST: Duration = Duration::from_secs(10);

/// Reads frames of a pack from the store: in order, unverified.
pub type ReadFrames = Box<
    dyn Fn(PackId, Vec<PackedFrame>) -> BoxStream<'static, Result<(PackedFrame, Bytes)>>
        + Send
        + Sync,
>;

/// Ends with a frame's verified bytes, or without them if the cache is the only place to look.
pub type Flight = Shared<oneshot::Receiver<Bytes>>;

pub struct Origin {
    ctx: Ctx,
    cache: Arc<Cache>,
    metrics: Arc<Metrics>,
    read_frames: ReadFrames,
    flights: Mutex<HashMap<(StreamId, Frame), Flight>>,
    connections: Semaphore,
    /// In bytes, for frames that wait in memory for slow clients.
    memory: Arc<Semaphore>,
    failed: Mutex<Option<Instant>>,
}

/// The frames that one task has undertaken to fetch. However it ends, their flights end.
struct Undertaking {
    origin: Arc<Origin>,
    pack: PackId,
    landings: HashMap<Frame, oneshot::Sender<Bytes>>,
}

struct Budgeted {
    bytes: Vec<u8>,
    _memory: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Budgeted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Origin {
    pub fn new(
        ctx: &Ctx,
        cache: &Arc<Cache>,
        metrics: &Arc<Metrics>,
        read_frames: ReadFrames,
    ) -> Arc<Self> {
        Arc::new(Self {
            ctx: ctx.clone(),
            cache: cache.clone(),
            metrics: metrics.clone(),
            read_frames,
            flights: Mutex::default(),
            connections: Semaphore::new(ctx.limits.connections),
            memory: Arc::new(Semaphore::new(ctx.limits.budget(64 << 20, 8) as usize)),
            failed: Mutex::default(),
        })
    }

    /// Joins the flights of `frames`, starting those that are not under way. They are finished and
    /// kept whatever becomes of the caller.
    pub fn fetch(self: &Arc<Self>, pack: PackId, frames: &[PackedFrame]) -> HashMap<Frame, Flight> {
        let may_start = !self.is_resting();
        let (mut joined, mut landings, mut new) = (HashMap::new(), HashMap::new(), Vec::new());
        let mut flights = self.flights.lock();
        for packed in frames {
            let key = (pack.stream, packed.frame);
            if may_start && flights.len() < MOST_FRAMES_PENDING && !flights.contains_key(&key) {
                let (landing, flight) = oneshot::channel();
                flights.insert(key, flight.shared());
                landings.insert(packed.frame, landing);
                new.push(*packed);
            }
            joined.extend(flights.get(&key).map(|flight| (packed.frame, flight.clone())));
        }
        drop(flights);
        if !new.is_empty() {
            tokio::spawn(Undertaking { origin: self.clone(), pack, landings }.run(new));
        }
        joined
    }

    fn is_resting(&self) -> bool {
        self.failed.lock().is_some_and(|failed| failed.elapsed() < REST)
    }

    fn report(&self, error: &Error) {
        self.metrics.store_errors.inc();
        // A pack that is gone or damaged says nothing about the rest of the store.
        if error.is_damage() {
            tracing::debug!("cannot read through: {error}");
        } else if !self.is_resting() {
            tracing::warn!("not reading through for {} s: {error}", REST.as_secs());
            *self.failed.lock() = Some(Instant::now());
        }
    }
}

impl Undertaking {
    async fn run(mut self, frames: Vec<PackedFrame>) {
        let origin = self.origin.clone();
        let _connection = origin.connections.acquire().await;
        if !origin.is_resting()
            && let Err(error) = self.read(frames).await
        {
            origin.report(&error);
        }
    }

    async fn read(&mut self, mut frames: Vec<PackedFrame>) -> Result<()> {
        let (origin, stream) = (self.origin.clone(), self.pack.stream);
        // A flight may have landed between the client's look at the cache and its asking us.
        let cache = origin.cache.clone();
        let held: HashSet<_> =
            origin.ctx.cpu.run(move || HashSet::from_iter(cache.frames(stream))).await;
        for packed in frames.extract_if(.., |packed| held.contains(&packed.frame)) {
            self.land(packed.frame, None);
        }
        if frames.is_empty() {
            return Ok(());
        }

        let silent = |_| Error::new(Kind::Unavailable, "the store does not answer");
        let mut read = (origin.read_frames)(self.pack, frames);
        while let Some(next) = timeout(SILENCE, read.next()).await.map_err(silent)? {
            let (PackedFrame { frame, .. }, stored) = next?;
            origin.metrics.store_bytes.inc_by(stored.len() as u64);
            let cache = origin.cache.clone();
            let kept = origin.ctx.cpu.run(move || {
                frame.matches(&stored).then(|| cache.keep(stream, &frame, &stored)).map(|()| stored)
            });
            let stored = kept.await;
            if stored.is_none() {
                origin.report(&Error::corrupt(format!("a frame of {stream} fails its checksum")));
            }
            self.land(frame, stored);
        }
        Ok(())
    }

    fn land(&mut self, frame: Frame, stored: Option<Bytes>) {
        let Some(landing) = self.landings.remove(&frame) else { return };
        self.origin.flights.lock().remove(&(self.pack.stream, frame));
        let memory = self.origin.memory.clone().try_acquire_many_owned(frame.stored_len);
        if let (Some(stored), Ok(_memory)) = (stored, memory) {
            // As a vector, since a slice of a larger buffer would hold more than it pays for.
            let _ = landing.send(Bytes::from_owner(Budgeted { bytes: stored.to_vec(), _memory }));
        }
    }
}

impl Drop for Undertaking {
    fn drop(&mut self) {
        let mut flights = self.origin.flights.lock();
        for &frame in self.landings.keys() {
            flights.remove(&(self.pack.stream, frame));
        }
    }
}
