//! `verify`: reading a whole artifact back from the store, without a disk to put it on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;

use crate::diff::Place;
use crate::error::{Error, Kind, Result};
use crate::fetch::{self, Job, Output, Sink, Sources};
use crate::format::record::Record;
use crate::format::span::{SPAN_BYTES, span_range};

/// Spans are assembled in memory, this many bytes at a time.
const WINDOW_BYTES: u64 = 128 << 20;
const MOST_SPANS_IN_WINDOW: usize = 50_000;

/// The files that cannot be read back whole, and the first damage that was met.
pub async fn damaged_files(
    sources: &Arc<Sources>,
    record: Arc<Record>,
) -> Result<(Vec<String>, Option<Error>)> {
    let (ctx, manifest) = (sources.ctx(), record.manifest.clone());
    ctx.progress.begin("verifying", manifest.logical_bytes());
    let room = ctx.limits.budget(WINDOW_BYTES, 4).max(SPAN_BYTES);
    let mut spans = Output::all_spans(&record).collect::<Vec<_>>().into_iter().peekable();
    let (mut record, mut damaged, mut first_damage) = (record, BTreeSet::new(), None);
    while spans.peek().is_some() {
        let mut window = Window::default();
        let mut used = 0;
        while window.0.len() < MOST_SPANS_IN_WINDOW
            && used + SPAN_BYTES <= room
            && let Some((file, span)) = spans.next()
        {
            let range = span_range(manifest.file(file as usize).size, span as usize);
            used += range.end - range.start;
            window.0.insert((file, span), Mutex::new(vec![0; (range.end - range.start) as usize]));
        }
        let listed: Vec<_> = window.0.keys().copied().collect();
        let output = Output::new(&record, Arc::new(window), listed);
        let job = Job { output: Some(output.clone()), bases: Vec::new(), exhaustive: true };
        match fetch::fetch(sources, record.clone(), &job).await {
            Ok(whole) => record = whole,
            Err(error) if error.kind == Kind::Corrupt => {
                damaged.extend(output.unverified_files());
                first_damage.get_or_insert(error);
            }
            Err(error) => return Err(error),
        }
    }
    let paths = damaged.into_iter().map(|file| manifest.file(file as usize).path.to_owned());
    Ok((paths.collect(), first_damage))
}

#[derive(Default)]
struct Window(BTreeMap<(u32, u32), Mutex<Vec<u8>>>);

impl Window {
    fn with<T>(&self, place: Place, len: usize, use_bytes: impl FnOnce(&mut [u8]) -> T) -> T {
        let mut span = self.0[&(place.file, (place.offset / SPAN_BYTES) as u32)].lock();
        use_bytes(&mut span[(place.offset % SPAN_BYTES) as usize..][..len])
    }
}

impl Sink for Window {
    fn write(&self, to: Place, bytes: &[u8]) -> Result<()> {
        self.with(to, bytes.len(), |room| room.copy_from_slice(bytes));
        Ok(())
    }

    fn read(&self, from: Place, buffer: &mut [u8]) -> Result<()> {
        self.with(from, buffer.len(), |held| buffer.copy_from_slice(held));
        Ok(())
    }
}
