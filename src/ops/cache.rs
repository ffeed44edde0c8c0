//! `cache status` and `cache prune`.

use std::path::Path;

use crate::error::{IoContext, Result};
use crate::node::cache::{Cache, CacheLimits, CacheStatus, Pruned};
use crate::runtime::Operation;

pub async fn status(op: &Operation, dir: &Path, max_bytes: Option<u64>) -> Result<CacheStatus> {
    // A cache that we may not read must not pass for an empty one.
    match dir.read_dir() {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
        listing => drop(listing.at("read the cache", dir)?),
    }
    let cache = Cache::peek(op.runtime(), dir);
    Ok(CacheStatus { max_bytes, ..op.disk().run(move || cache.status()).await })
}

/// Evicts down to `limits`, or without any all that is not in use.
pub async fn prune(op: &Operation, dir: &Path, limits: CacheLimits) -> Result<Pruned> {
    // A mistyped path must not become a cache.
    let cache = match Cache::is_absent(dir) {
        true => Cache::peek(op.runtime(), dir),
        false => Cache::open_with(op.runtime(), dir, limits)?,
    };
    Ok(op.disk().run(move || cache.prune()).await)
}
