//! The packs of the store that is copied to: which parts of a stream it has, and sending the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, Semaphore};

use super::index::MissingEntries;
use crate::digest::StreamId;
use crate::error::{Error, Result};
use crate::format::index::PackOrigin;
use crate::format::intervals::Intervals;
use crate::format::keys::{self, Key};
use crate::format::pack::{Head, NewPack, PackId, PackRef, PackedFrame};
use crate::format::recipe::Stream;
use crate::format::record::Record;
use crate::store::{Batch, Marks, PACK_BYTES_AT_ONCE, Store};

pub struct CopyTarget {
    store: Arc<Store>,
    batch: Batch,
    packs: Mutex<BTreeMap<StreamId, BTreeMap<PackId, Pack>>>,
    /// Held while parts of a stream are sent, so that artifacts which share them send them once.
    claims: Mutex<BTreeMap<StreamId, Arc<tokio::sync::Mutex<()>>>>,
    /// A permit for each byte of the packs on their way, of all artifacts together.
    buffers: Semaphore,
    buffer_bytes: u64,
    missing_entries: MissingEntries,
}

#[derive(Clone)]
enum Pack {
    Listed { size: u64 },
    Read(PackRef, Arc<Intervals>),
}

/// Frames of one of the source's packs, which become a pack of the target.
struct PackSlice {
    source: PackRef,
    frames: Vec<PackedFrame>,
}

impl PackSlice {
    fn size(&self) -> u64 {
        self.frames.iter().map(|packed| u64::from(packed.frame.stored_len)).sum()
    }
}

impl CopyTarget {
    /// `listed` are its packs, each with its size.
    pub fn new(store: &Arc<Store>, listed: impl Iterator<Item = (PackId, u64)>) -> Self {
        let buffer_bytes = store.op().limits().budget(PACK_BYTES_AT_ONCE, 4);
        let target = Self {
            store: store.clone(),
            batch: store.batch(),
            packs: Mutex::default(),
            claims: Mutex::default(),
            buffers: Semaphore::new(buffer_bytes as usize),
            buffer_bytes,
            missing_entries: MissingEntries::new(store),
        };
        listed.for_each(|(id, size)| target.note(id, Pack::Listed { size }));
        target
    }

    pub async fn list_again(&self) -> Result<()> {
        let listed = self.store.list::<PackId>(keys::PACKS).await?;
        self.packs.lock().clear();
        listed.into_iter().for_each(|pack| self.note(pack.id, Pack::Listed { size: pack.size }));
        Ok(())
    }

    pub fn forget_marked(&self, marks: &Marks) {
        let mut packs = self.packs.lock();
        let keys = marks.0.values().flat_map(|mark| &mark.keys);
        for id in keys.filter_map(|key| PackId::parse(key)) {
            packs.entry(id.stream).or_default().remove(&id);
        }
    }

    fn note(&self, id: PackId, pack: Pack) {
        self.packs.lock().entry(id.stream).or_default().insert(id, pack);
    }

    /// Sends what `record` needs and the target lacks, and returns the record as it reads there.
    /// `Kind::Corrupt` is about the source.
    pub async fn complete(&self, from: &Store, record: &Record) -> Result<Record> {
        let streams: Vec<_> = record.recipe.streams.iter().zip(record.recipe.used()).collect();
        let mut claims = self.claim_incomplete(&streams).await?;
        let plans =
            self.store.each(&streams, |(stream, used)| self.plan(from, stream, used)).await?;

        let mut record = record.clone();
        let mut slices = Vec::new();
        for (place, (present, missing)) in plans.into_iter().enumerate() {
            let stream = &mut record.recipe.streams[place];
            if missing.is_empty() {
                claims.remove(&stream.id);
            }
            present.iter().for_each(|pack| self.missing_entries.supply(pack.id, &self.batch));
            stream.packs = present;
            slices.extend(missing.into_iter().map(|it| (place, it, self.batch.next_origin())));
        }
        self.expect_bytes(slices.iter().map(|(_, slice, _)| slice.size()).sum());
        let send = |(place, slice, origin)| async move {
            self.send(from, slice, origin).await.map(|pack| (pack, place))
        };
        let at_once = self.store.op().limits().connections;
        let sent: BTreeMap<PackRef, usize> =
            stream::iter(slices).map(send).buffer_unordered(at_once).try_collect().await?;
        drop(claims);
        self.batch.flush().await;
        for (pack, place) in sent {
            record.recipe.streams[place].packs.push(pack);
        }
        Ok(record)
    }

    /// Waits until no other artifact is sending a stream of which this one lacks a part.
    async fn claim_incomplete(
        &self,
        streams: &[(&Stream, Intervals)],
    ) -> Result<BTreeMap<StreamId, OwnedMutexGuard<()>>> {
        let covers = self.store.each(streams, |(stream, used)| self.cover(stream.id, used)).await?;
        let incomplete = streams.iter().zip(covers).filter(|(_, (_, missing))| !missing.is_empty());
        // In the order of their ids, so that no two artifacts wait for each other.
        let ids: BTreeSet<_> = incomplete.map(|((stream, _), _)| stream.id).collect();
        let mut claims = BTreeMap::new();
        for id in ids {
            let claim = self.claims.lock().entry(id).or_default().clone();
            claims.insert(id, claim.lock_owned().await);
        }
        Ok(claims)
    }

    /// Adds to the total of the one step that all artifacts share.
    fn expect_bytes(&self, bytes: u64) {
        let progress = self.store.op().progress();
        let (_, done, total) = progress.now().unwrap_or_default();
        progress.begin("copying", total + bytes);
        progress.advance(done);
    }

    /// The target's packs that hold some of `used`, and what none of them holds.
    async fn cover(&self, stream: StreamId, used: &Intervals) -> Result<(Vec<PackRef>, Intervals)> {
        let at_hand = self.packs_of(stream).await?;
        let (mut present, mut missing) = (Vec::new(), used.clone());
        // The most useful first, so that the record names few packs.
        while let Some((_, pack, held)) = at_hand
            .iter()
            .map(|(pack, held)| (overlap(held, &missing), pack, held))
            .filter(|(overlap, ..)| *overlap > 0)
            .max_by_key(|(overlap, pack, _)| (*overlap, std::cmp::Reverse(pack.size)))
        {
            missing = missing.without(held);
            present.push(*pack);
        }
        Ok((present, missing))
    }

    /// The target's packs that hold some of `used`, and the source's frames that hold the rest.
    async fn plan(
        &self,
        from: &Store,
        stream: &Stream,
        used: &Intervals,
    ) -> Result<(Vec<PackRef>, Vec<PackSlice>)> {
        let (present, mut missing) = self.cover(stream.id, used).await?;
        let mut slices = Vec::new();
        for &source in &stream.packs {
            if missing.is_empty() {
                break;
            }
            let mut frames = from.head(&source).await?.frames;
            frames.retain(|packed| missing.touches(packed.frame.range()));
            missing = missing.without(&held_by(&frames));
            slices.extend((!frames.is_empty()).then_some(PackSlice { source, frames }));
        }
        match missing.is_empty() {
            true => Ok((present, slices)),
            false => Err(Error::corrupt(format!("no pack holds part of the stream {}", stream.id))),
        }
    }

    /// The usable packs of a stream, with the part of it that each holds.
    async fn packs_of(&self, stream: StreamId) -> Result<Vec<(PackRef, Arc<Intervals>)>> {
        let known = self.packs.lock().get(&stream).cloned().unwrap_or_default();
        let mut usable = Vec::new();
        for (id, pack) in known {
            match pack {
                Pack::Read(pack, held) => usable.push((pack, held)),
                Pack::Listed { size } => match self.store.tables(id, None).await {
                    Ok(tables) if size == u64::from(tables.head.pack_ref(id.nonce).size) => {
                        self.missing_entries.check(id, &tables, &self.batch).await?;
                        usable.push(self.note_head(id, &tables.head));
                    }
                    Err(error) if !error.is_damage() => return Err(error),
                    _ => tracing::debug!("not relying on {}, which is gone or damaged", id.key()),
                },
            }
        }
        Ok(usable)
    }

    fn note_head(&self, id: PackId, head: &Head) -> (PackRef, Arc<Intervals>) {
        let (pack, held) = (head.pack_ref(id.nonce), Arc::new(held_by(&head.frames)));
        self.note(id, Pack::Read(pack, held.clone()));
        (pack, held)
    }

    async fn send(&self, from: &Store, slice: PackSlice, origin: PackOrigin) -> Result<PackRef> {
        let (size, PackSlice { source, frames }) = (slice.size(), slice);
        let _buffer = self.buffers.acquire_many(size.min(self.buffer_bytes) as u32).await;
        let (tables, frames) = futures::try_join!(
            from.pinned_tables(&source),
            from.checked_frames(source.id, frames)
        )?;
        let pack = NewPack::of_some(source.id.stream, frames, tables.chunks);
        let head = pack.head.clone();
        let (stored, _) = self.batch.put(pack, origin).await?;
        self.note_head(stored.id, &head);
        self.store.op().progress().advance(size);
        Ok(stored)
    }
}

fn held_by(frames: &[PackedFrame]) -> Intervals {
    frames.iter().map(|packed| packed.frame.range()).collect()
}

fn overlap(a: &Intervals, b: &Intervals) -> usize {
    a.iter().flat_map(|range| b.within(range)).map(|range| range.len()).sum()
}
