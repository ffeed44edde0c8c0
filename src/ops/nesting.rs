//! Keeping the store and the cache out of folders that a command reads whole or replaces.

use std::path::{Path, PathBuf};

use crate::error::Error;
use crate::text::escaped;

/// The way from `outer` down to `inner`, if there is one. Neither has to exist.
pub fn path_within(inner: &Path, outer: &Path) -> Option<PathBuf> {
    Some(real(inner)?.strip_prefix(real(outer)?).ok()?.into())
}

/// `path` with the links in as much of it as exists resolved.
fn real(path: &Path) -> Option<PathBuf> {
    let path = crate::node::destination::absolute(path).ok()?;
    path.ancestors()
        .find_map(|known| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?)))
}

pub fn nested(what: &str, inner: &Path, outer: &Path) -> Error {
    Error::invalid(format!(
        "the {what} {} is inside {}",
        escaped(inner.display()),
        escaped(outer.display())
    ))
    .hint("keep it somewhere else")
}
