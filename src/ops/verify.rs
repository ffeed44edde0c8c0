//! `verify`: checking an artifact in the store, or a folder against an artifact.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::diff::FilePosition;
use crate::digest::Digest;
use crate::error::{Error, Kind, Result, Setting};
use crate::fetch::{self, FetchJob, Fetcher, Output, Sources};
use crate::format::manifest::Manifest;
use crate::format::record::Record;
use crate::format::span::{SPAN_BYTES, span_range};
use crate::names::Artifact;
use crate::node::Sink;
use crate::node::destination::published;
use crate::runtime::Operation;
use crate::text::{counted, escaped};
use crate::tree::{Differences, compare};

/// Spans are assembled in memory, this many bytes at a time.
const WINDOW_BYTES: u64 = 128 << 20;
const MOST_SPANS_IN_WINDOW: usize = 50_000;

pub struct Verification {
    pub manifest: Arc<Manifest>,
    pub differences: Differences,
    /// What is wrong and the way out, unless all is well.
    pub fault: Option<Error>,
}

/// Reads the whole artifact back from the store, without a disk to put it on.
pub async fn verify_stored(
    op: &Operation,
    sources: &Sources,
    artifact: &Artifact,
    on_resolved: impl FnOnce(Digest),
) -> Result<Verification> {
    let fetcher = Fetcher::new(op, sources, Some(vec![artifact.clone().into()]));
    let digest = fetcher.resolve(artifact).await?;
    on_resolved(digest);
    let record = fetcher.record(digest).await?;
    let (damaged, fault) = damaged_files(&fetcher, record.clone()).await?;
    let differences = Differences { damaged, ..Differences::default() };
    Ok(Verification { manifest: record.manifest.clone(), differences, fault })
}

pub async fn verify_folder(
    op: &Operation,
    sources: &Sources,
    artifact: &Artifact,
    dir: &Path,
    on_resolved: impl FnOnce(Digest),
) -> Result<Verification> {
    let fetcher = Fetcher::new(op, sources, None);
    let digest = fetcher.resolve(artifact).await?;
    on_resolved(digest);
    let manifest = fetcher.manifest(digest).await?;
    let differences = compare(op, &manifest, dir, false).await?;
    let fault = (!differences.is_empty()).then(|| {
        let Differences { damaged, missing, extra } = &differences;
        let paths = counted(damaged.len() + missing.len() + extra.len(), "path");
        let cause = format!("{} differs from {artifact} in {paths}", escaped(dir.display()));
        let hint = match published(dir) {
            Some(_) => "restore it with `onggi pull --replace`",
            None => "`onggi pull` the artifact into a new folder",
        };
        Error::corrupt(cause).adjust(Setting::Destination, hint)
    });
    Ok(Verification { manifest, differences, fault })
}

/// The files that cannot be read back whole, and the first damage that was met.
async fn damaged_files(
    fetcher: &Arc<Fetcher>,
    record: Arc<Record>,
) -> Result<(Vec<String>, Option<Error>)> {
    let (op, manifest) = (fetcher.op(), record.manifest.clone());
    op.progress().begin("verifying", manifest.logical_bytes());
    let room = op.limits().budget(WINDOW_BYTES, 4).max(SPAN_BYTES);
    let _memory = op.budgets().memory(room).await;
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
        let job = FetchJob {
            output: Some(output.clone()),
            exhaustive: true,
            is_window: true,
            ..FetchJob::default()
        };
        match fetch::fetch(fetcher, record.clone(), &job).await {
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
