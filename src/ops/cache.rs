//! `cache status`, `cache ls` and `cache prune`.

use std::io::ErrorKind;
use std::path::Path;

use crate::error::{IoContext, Result};
use crate::node::cache::{Cache, CacheLimits, CacheStatus, CachedArtifact, Pruned};
use crate::runtime::Operation;

pub async fn status(op: &Operation, dir: &Path, max_bytes: Option<u64>) -> Result<CacheStatus> {
    Ok(CacheStatus { max_bytes, ..look(op, dir, Cache::status).await? })
}

pub async fn list(op: &Operation, dir: &Path) -> Result<Vec<CachedArtifact>> {
    look(op, dir, Cache::artifacts).await
}

/// Changes nothing, not even the times of use.
async fn look<T: Send + 'static>(op: &Operation, dir: &Path, look: fn(&Cache) -> T) -> Result<T> {
    let (cache, dir) = (Cache::peek(op.runtime(), dir), dir.to_owned());
    // A cache that we may not read must not pass for an empty one.
    let look = move || match dir.read_dir() {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error).at("read the cache", &dir),
        _ => Ok(look(&cache)),
    };
    op.disk().run(look).await
}

/// Evicts down to `limits`, or without any all that is not in use.
pub async fn prune(op: &Operation, dir: &Path, limits: CacheLimits) -> Result<Pruned> {
    let (runtime, dir) = (op.runtime().clone(), dir.to_owned());
    // A mistyped path must not become a cache.
    let prune = move || match Cache::is_absent(&dir) {
        true => Ok(Cache::peek(&runtime, &dir).prune()),
        false => Ok(Cache::open_with(&runtime, &dir, limits)?.prune()),
    };
    op.disk().run(prune).await
}
