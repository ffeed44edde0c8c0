//! One pass over the sources: older trees, then for each stream the cache, peers and the store.

use std::collections::BTreeMap;
use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{FutureExt, try_join_all};
use futures::stream::{self, BoxStream, Stream, StreamExt, TryStreamExt};
use parking_lot::{Mutex, RwLock};

use super::base::Base;
use super::intake::{Arrival, Intake, Trust};
use super::wants::{
    LocalPiece, Piece, Share, Wants, need_a_full_pack, read_through, share_out, share_out_in_pack,
};
use super::{Job, Sources};
use crate::context::{Limits, Task};
use crate::digest::StreamId;
use crate::error::{Error, Kind, Result};
use crate::format::codec::MAX_FRAME_BYTES;
use crate::format::pack::{PackId, PackRef, PackedFrame};
use crate::format::record::Record;
use crate::store::coalesce;

/// Enough work for one CPU job to repay queueing it, and little enough to cancel promptly.
const MOST_FRAMES_PER_JOB: usize = 8;
const LOCAL_PIECES_PER_JOB: usize = 64;
const LOCAL_BYTES_PER_JOB: u32 = 4 << 20;
/// For each connection: one being decoded while the next arrives.
const JOBS_IN_FLIGHT: usize = 2;
/// For all connections together: the more there are, the smaller their jobs.
const BYTES_IN_FLIGHT: u64 = 48 << 20;
/// A job goes without its full number of frames after this, so that a slow or stalled connection
/// does not keep what has arrived from the cache.
const LONGEST_GATHERING: Duration = Duration::from_millis(25);

pub struct Pass {
    sources: Arc<Sources>,
    record: Arc<Record>,
    intake: Intake,
    exhaustive: bool,
    damage: Mutex<Option<Error>>,
    /// CPU jobs hold this for reading. Once it is false, none touches the output again.
    is_running: RwLock<bool>,
}

/// Why a stream could not be fetched.
enum Failure {
    /// In the store, under this record.
    Damage(Error),
    Fatal(Error),
}

impl Failure {
    fn of_store(error: Error) -> Self {
        match error.kind {
            Kind::Corrupt | Kind::TooNew => Self::Damage(error),
            _ => Self::Fatal(error),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Fatal(error)
    }
}

/// Ends the pass however its future ends, waiting for the jobs that are writing.
struct Running<'a>(&'a Pass);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        *self.0.is_running.write() = false;
    }
}

impl Pass {
    pub fn new(
        sources: &Arc<Sources>,
        record: &Arc<Record>,
        job: &Job,
        trust: Trust,
        bases: Vec<Base>,
    ) -> Arc<Self> {
        Arc::new(Self {
            sources: sources.clone(),
            record: record.clone(),
            intake: Intake { sources: sources.clone(), output: job.output.clone(), bases, trust },
            exhaustive: job.exhaustive,
            damage: Mutex::default(),
            is_running: true.into(),
        })
    }

    /// The inner error is damage in the store.
    pub async fn run(self: &Arc<Self>, wants: Wants) -> Result<Result<()>> {
        let _running = Running(self);
        let ctx = self.sources.ctx();
        if !self.exhaustive {
            ctx.progress.begin("fetching", wants.bytes);
        }
        let is_near = self.sources.peers.is_none() && ctx.traffic.is_store_near();
        let at_once = if is_near { ctx.limits.near_streams } else { ctx.limits.connections };
        let wanted = wants.streams.into_iter().enumerate().filter(|(_, pieces)| !pieces.is_empty());
        let streams = stream::iter(wanted)
            .map(|(place, pieces)| {
                Task::spawn(self.clone().fetch_stream(place, pieces, wants.spare).boxed())
            })
            .buffer_unordered(at_once)
            .map(|outcome| self.tolerate(outcome))
            .try_collect::<()>();
        match futures::try_join!(streams, self.fill_locally(wants.local)) {
            Ok(_) => Ok(self.damage.lock().take().map_or(Ok(()), Err)),
            Err(Failure::Damage(damage)) => Ok(Err(damage)),
            Err(Failure::Fatal(error)) => Err(error),
        }
    }

    /// An exhaustive pass only notes damage.
    fn tolerate(&self, outcome: Result<(), Failure>) -> Result<(), Failure> {
        match outcome {
            Err(Failure::Damage(damage)) if self.exhaustive => {
                self.damage.lock().get_or_insert(damage);
                Ok(())
            }
            other => other,
        }
    }

    /// Fetching only for a cache that has no room would drop all that it reads.
    fn has_nowhere_to_put(&self) -> bool {
        self.intake.output.is_none() && !self.sources.cache().is_some_and(|it| it.is_keeping())
    }

    fn on_cpu<T, F>(
        self: &Arc<Self>,
        work: F,
    ) -> impl Future<Output = Result<T, Failure>> + use<T, F>
    where
        T: Default + Send + 'static,
        F: FnOnce(&Self) -> Result<T, Failure> + Send + 'static,
    {
        let pass = self.clone();
        self.sources.ctx().cpu.run(move || {
            let is_running = pass.is_running.read();
            if *is_running { work(&pass) } else { Ok(T::default()) }
        })
    }

    async fn fill_locally(self: &Arc<Self>, pieces: Vec<LocalPiece>) -> Result<(), Failure> {
        let mut pieces = pieces.into_iter().peekable();
        let jobs = std::iter::from_fn(move || {
            let mut bytes = 0;
            let mut fits = |piece: &LocalPiece| {
                bytes += piece.len;
                bytes <= LOCAL_BYTES_PER_JOB
            };
            let job = std::iter::from_fn(|| pieces.next_if(&mut fits)).take(LOCAL_PIECES_PER_JOB);
            Some(job.collect::<Vec<_>>()).filter(|job| !job.is_empty())
        });
        stream::iter(jobs)
            .map(|job| self.on_cpu(move |pass| Ok(pass.intake.write_local(&job)?)))
            .buffer_unordered(2 * self.sources.ctx().limits.threads)
            .try_collect()
            .boxed()
            .await
    }

    async fn fetch_stream(
        self: Arc<Self>,
        place: usize,
        pieces: Vec<Piece>,
        spare: u64,
    ) -> Result<(), Failure> {
        let stream = &self.record.recipe.streams[place];
        let mut rest = self.take_cached(stream.id, pieces).await?;
        if self.has_nowhere_to_put() {
            return Ok(());
        }
        let mut _claim = None;
        if let Some(cache) = self.sources.cache().filter(|_| !rest.is_empty()) {
            // Whoever held the claim has probably fetched what we lack.
            _claim = Some(cache.claim(stream.id).await);
            rest = self.take_cached(stream.id, rest).await?;
        }
        for pack in &stream.packs {
            if rest.is_empty() {
                break;
            }
            let whole = self.sources.peers.is_none() && need_a_full_pack(stream, &rest);
            rest = self.take_from_pack(pack, &rest, whole, spare).await?;
        }
        if !rest.is_empty() {
            return Err(Failure::Damage(super::uncovered(stream.id)));
        }
        Ok(())
    }

    /// Returns the pieces that the pack does not hold.
    async fn take_from_pack(
        self: &Arc<Self>,
        pack: &PackRef,
        pieces: &[Piece],
        whole: bool,
        spare: u64,
    ) -> Result<Vec<Piece>, Failure> {
        let store = self.sources.store().await?;
        let connection = self.sources.connections.acquire().await;
        if self.exhaustive {
            self.tolerate(store.pinned_tables(pack).await.map(drop).map_err(Failure::of_store))?;
        }
        let (head, under_way) = if whole {
            store.head_and_frames(pack).await.map(|(head, frames)| (head, Some(frames)))
        } else {
            store.head(pack).await.map(|head| (head, None))
        }
        .map_err(Failure::of_store)?;
        let first_frame = head.tables_len();
        let (shares, rest) = share_out_in_pack(pieces, head);
        // A pack larger than a full one may hold much that we do not need.
        let under_way = under_way.filter(|_| read_through(first_frame, &shares).is_some());
        let frames_of = |run: &[Share<PackedFrame>]| run.iter().map(|share| share.source).collect();
        if let Some(frames) = under_way {
            return self
                .accept_run(pack.id, frames.read(frames_of(&shares)), shares)
                .await
                .map(|()| rest);
        }
        drop(connection);

        let shares = self.take_from_peers(pack.id, shares).await?;
        let read_run = |run: Vec<Share<PackedFrame>>| async {
            let _connection = self.sources.connections.acquire().await;
            self.accept_run(pack.id, store.read_run(pack.id, frames_of(&run)), run).await
        };
        let runs = coalesce(shares, spare, |share| &share.source);
        try_join_all(runs.into_iter().map(read_run)).await?;
        Ok(rest)
    }

    async fn accept_run(
        self: &Arc<Self>,
        pack: PackId,
        frames: BoxStream<'static, Result<(PackedFrame, Bytes)>>,
        run: Vec<Share<PackedFrame>>,
    ) -> Result<(), Failure> {
        let arrivals = frames.zip(stream::iter(run)).map(|(frame, share)| {
            frame.map(|(_, stored)| (share, stored)).map_err(Failure::of_store)
        });
        self.accept_all(pack, arrivals.boxed(), false).await
    }

    /// Returns the pieces that the cache could not give.
    async fn take_cached(
        self: &Arc<Self>,
        stream: StreamId,
        pieces: Vec<Piece>,
    ) -> Result<Vec<Piece>, Failure> {
        let Some(frames) = self.sources.on_cache(move |cache| cache.frames(stream)).await else {
            return Ok(pieces);
        };
        let (shares, mut rest) = share_out(&pieces, frames, |frame| *frame);
        drop(pieces);
        let mut shares = shares.into_iter().peekable();
        let mut jobs = Vec::new();
        while shares.peek().is_some() {
            let job: Vec<_> = shares.by_ref().take(MOST_FRAMES_PER_JOB).collect();
            jobs.push(self.on_cpu(move |pass| Ok(pass.intake.write_cached(stream, job)?)));
        }
        rest.extend(try_join_all(jobs).await?.into_iter().flatten());
        Ok(rest)
    }

    /// Returns the frames that no peer gave.
    async fn take_from_peers(
        self: &Arc<Self>,
        pack: PackId,
        shares: Vec<Share<PackedFrame>>,
    ) -> Result<Vec<Share<PackedFrame>>, Failure> {
        let Some(peers) = self.sources.peers.as_ref().filter(|_| !shares.is_empty()) else {
            return Ok(shares);
        };
        let given = peers.fetch(pack, shares.iter().map(|share| share.source).collect());
        let mut rest: BTreeMap<_, _> =
            shares.into_iter().map(|share| (share.source.position, share)).collect();
        let arrivals = given.filter_map(|(packed, stored)| {
            std::future::ready(rest.remove(&packed.position).map(|share| Ok((share, stored))))
        });
        self.accept_all(pack, arrivals.boxed(), true).await?;
        Ok(rest.into_values().collect())
    }

    async fn accept_all(
        self: &Arc<Self>,
        pack: PackId,
        arrivals: impl Stream<Item = Result<Arrival, Failure>> + Send,
        are_checked: bool,
    ) -> Result<(), Failure> {
        let accept = move |batch: Vec<Result<Arrival, Failure>>| {
            self.on_cpu(move |pass| {
                // What arrived before a failure still counts.
                let mut failure = None;
                let arrived =
                    batch.into_iter().map_while(|it| it.map_err(|e| failure = Some(e)).ok());
                let accepted = pass.intake.accept(pack, arrived.collect(), are_checked)?;
                pass.tolerate(accepted.map_err(Failure::Damage))?;
                failure.map_or(Ok(()), Err)
            })
        };
        let arrivals = arrivals.take_while(|_| std::future::ready(!self.has_nowhere_to_put()));
        let per_job = frames_per_job(&self.sources.ctx().limits);
        let batches =
            tokio_stream::StreamExt::chunks_timeout(arrivals, per_job, LONGEST_GATHERING).map(Ok);
        let outcome = batches.try_for_each_concurrent(JOBS_IN_FLIGHT, accept).boxed().await;
        self.tolerate(outcome)
    }
}

fn frames_per_job(limits: &Limits) -> usize {
    let frames = limits.budget(BYTES_IN_FLIGHT, 8) as usize / MAX_FRAME_BYTES;
    (frames / JOBS_IN_FLIGHT / limits.connections).clamp(1, MOST_FRAMES_PER_JOB)
}
