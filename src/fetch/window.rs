//! Spans that are assembled in memory, for readers that have no disk to put them on.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Output;
use crate::diff::FilePosition;
use crate::error::Result;
use crate::format::record::Record;
use crate::format::span::{SPAN_BYTES, span_range};
use crate::node::Sink;

const MOST_SPANS: usize = 50_000;

/// The bytes of some spans, by the numbers of their file and of the span in it.
pub struct Window(BTreeMap<(u32, u32), Mutex<Vec<u8>>>);

/// A window whose bytes nobody wants. It keeps only those that are still to be hashed, so most of
/// its pages are never touched, and frees each span that is verified.
struct Discarding(Arc<Window>);

impl Window {
    /// Covers `record` in order with windows of `room` bytes at most, or one span if that is more.
    /// Each is allocated when it is asked for, and comes with the output that fills it.
    pub fn over(
        record: &Arc<Record>,
        room: u64,
    ) -> impl Iterator<Item = (Arc<Self>, Arc<Output>)> + Send + use<> {
        Self::with_sinks(record, room, |window| window)
    }

    /// The same for a caller that only wants to know whether the bytes are right.
    pub fn to_check(
        record: &Arc<Record>,
        room: u64,
    ) -> impl Iterator<Item = Arc<Output>> + Send + use<> {
        Self::with_sinks(record, room, |it| Arc::new(Discarding(it))).map(|(_, output)| output)
    }

    fn with_sinks(
        record: &Arc<Record>,
        room: u64,
        sink: fn(Arc<Self>) -> Arc<dyn Sink>,
    ) -> impl Iterator<Item = (Arc<Self>, Arc<Output>)> + Send + use<> {
        let mut spans = Output::all_spans(record).collect::<Vec<_>>().into_iter().peekable();
        let record = record.clone();
        std::iter::from_fn(move || {
            spans.peek()?;
            let (mut buffers, mut used) = (BTreeMap::new(), 0);
            while buffers.len() < MOST_SPANS
                && used + SPAN_BYTES <= room.max(SPAN_BYTES)
                && let Some((file, span)) = spans.next()
            {
                let range = span_range(record.manifest.file(file as usize).size, span as usize);
                used += range.end - range.start;
                buffers
                    .insert((file, span), Mutex::new(vec![0; (range.end - range.start) as usize]));
            }
            let window = Arc::new(Self(buffers));
            Some((
                window.clone(),
                Output::new(&record, sink(window.clone()), window.0.keys().copied()),
            ))
        })
    }

    /// Takes each span's bytes out, in order.
    pub fn drain(&self) -> impl Iterator<Item = Vec<u8>> {
        self.0.values().map(|span| std::mem::take(&mut *span.lock()))
    }

    fn with<T>(
        &self,
        place: FilePosition,
        len: usize,
        use_bytes: impl FnOnce(&mut [u8]) -> T,
    ) -> T {
        let mut span = self.0[&(place.file, (place.offset / SPAN_BYTES) as u32)].lock();
        use_bytes(&mut span[(place.offset % SPAN_BYTES) as usize..][..len])
    }
}

impl Sink for Window {
    fn write(&self, to: FilePosition, bytes: &[u8]) -> Result<()> {
        self.with(to, bytes.len(), |room| room.copy_from_slice(bytes));
        Ok(())
    }

    fn read(&self, from: FilePosition, buffer: &mut [u8]) -> Result<()> {
        self.with(from, buffer.len(), |held| buffer.copy_from_slice(held));
        Ok(())
    }
}

impl Sink for Discarding {
    fn write(&self, to: FilePosition, bytes: &[u8]) -> Result<()> {
        self.0.write(to, bytes)
    }

    fn write_hashed(&self, to: FilePosition, bytes: &[u8], hashed: Range<usize>) -> Result<()> {
        self.0.with(to, bytes.len(), |room| {
            room[..hashed.start].copy_from_slice(&bytes[..hashed.start]);
            room[hashed.end..].copy_from_slice(&bytes[hashed.end..]);
        });
        Ok(())
    }

    fn read(&self, from: FilePosition, buffer: &mut [u8]) -> Result<()> {
        self.0.read(from, buffer)
    }

    fn verified(&self, file: u32, range: Range<u64>) -> Result<()> {
        *self.0.0[&(file, (range.start / SPAN_BYTES) as u32)].lock() = Vec::new();
        Ok(())
    }
}
