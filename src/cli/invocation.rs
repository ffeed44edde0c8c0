//! What every command has: the shared flags, the way to the store, and the output.

use std::sync::OnceLock;
use std::time::Instant;

use serde::Serialize;

use super::global::Global;
use super::output::Output;
use crate::error::Result;
use crate::runtime::{Operation, Usage};
use crate::store::StoreHandle;

pub struct Invocation {
    pub op: Operation,
    pub global: Global,
    pub output: Output,
    started: Instant,
    stats: OnceLock<(Direction, u64)>,
}

/// Which way a command moves bytes, and so which counts its `stats` has.
#[derive(Clone, Copy)]
pub enum Direction {
    Reading,
    Writing,
    Both,
}

#[derive(Serialize)]
struct Stats {
    logical_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    written_bytes: Option<u64>,
    #[serde(flatten)]
    reading: Option<ReadStats>,
    metadata_bytes: u64,
    requests: u64,
    seconds: f64,
}

#[derive(Serialize)]
struct ReadStats {
    read_bytes: u64,
    cache_bytes: u64,
    peer_bytes: u64,
    base_bytes: u64,
}

impl Invocation {
    pub fn new(op: Operation, global: Global, output: Output) -> Self {
        Self { op, global, output, started: Instant::now(), stats: OnceLock::new() }
    }

    /// Checks the store's address now, and connects when an operation needs the store.
    pub fn store(&self) -> Result<StoreHandle> {
        self.global.store.handle()
    }

    pub fn seconds(&self) -> f64 {
        self.started.elapsed().as_millis() as f64 / 1000.0
    }

    /// Adds `stats` to the output. They are counted at the very end, so that they miss no request.
    pub fn report_stats(&self, direction: Direction, logical_bytes: u64) {
        let _ = self.stats.set((direction, logical_bytes));
    }

    pub fn stamp_stats(&self, usage: Usage) {
        let Some(&(direction, logical_bytes)) = self.stats.get() else { return };
        let Usage { read_bytes, cache_bytes, peer_bytes, base_bytes, .. } = usage;
        let reading = ReadStats { read_bytes, cache_bytes, peer_bytes, base_bytes };
        let stats = Stats {
            logical_bytes,
            written_bytes: (!matches!(direction, Direction::Reading))
                .then_some(usage.written_bytes),
            reading: (!matches!(direction, Direction::Writing)).then_some(reading),
            metadata_bytes: usage.metadata_bytes,
            requests: usage.requests,
            seconds: self.seconds(),
        };
        self.output.set("stats", &stats);
    }
}
