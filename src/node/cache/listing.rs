//! The artifacts that a cache knows, and how much of each it holds.

use std::time::SystemTime;

use super::{Cache, layout};
use crate::digest::Digest;
use crate::format::intervals::Intervals;
use crate::format::pack::Frame;
use crate::format::record::Record;
use crate::profile::Profile;

pub struct CachedArtifact {
    pub digest: Digest,
    pub logical_bytes: u64,
    pub profile: Option<Profile>,
    /// The frames that hold any of it, as stored. Artifacts may share them.
    pub cached_bytes: u64,
    /// Of its distinct bytes, from 0 to 1.
    pub share_held: f64,
    pub last_used: SystemTime,
}

impl Cache {
    /// Those with a record, most recently used first. Frames are counted by name, and not read.
    pub fn artifacts(&self) -> Vec<CachedArtifact> {
        let found = layout::entries(&self.layout.records).filter_map(|(name, entry)| {
            let last_used = entry.metadata().and_then(|meta| meta.modified()).ok()?;
            Some(self.measure(self.record(Digest::from_hex(&name)?)?, last_used))
        });
        let mut found: Vec<_> = found.collect();
        found.sort_by_key(|it| (std::cmp::Reverse(it.last_used), it.digest));
        found
    }

    fn measure(&self, record: Record, last_used: SystemTime) -> CachedArtifact {
        let length = |ranges: &Intervals| ranges.iter().map(|it| it.len() as u64).sum::<u64>();
        let (mut cached_bytes, mut needed, mut lacking) = (0, 0, 0);
        for (stream, used) in record.recipe.streams.iter().zip(record.recipe.used()) {
            let mut frames = self.frames(stream.id);
            frames.retain(|frame| used.touches(frame.range()));
            cached_bytes += frames.iter().map(|frame| u64::from(frame.stored_len)).sum::<u64>();
            needed += length(&used);
            lacking += length(&used.without(&frames.iter().map(Frame::range).collect()));
        }
        let share_held = 1.0 - lacking as f64 / needed.max(1) as f64;
        CachedArtifact {
            digest: record.digest(),
            logical_bytes: record.manifest.logical_bytes(),
            profile: record.manifest.profile().cloned(),
            cached_bytes,
            share_held,
            last_used,
        }
    }
}
