//! Whether an artifact fits, asked before any of it is fetched.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::paths::{DestinationPaths, Sidecar};
use crate::disk::{Space, Volume};
use crate::error::{Error, Kind, Result, Setting};
use crate::format::manifest::{Manifest, Node};
use crate::text::{escaped, size};

/// Some filesystems report their transfer size, of megabytes, as their block size.
const MAX_BLOCK_BYTES: u64 = 4096;
/// The staging folder, the top of the tree and the receipt.
const OWN_INODES: u64 = 3;

struct SpaceNeeds {
    needed: Space,
    free: Space,
}

impl SpaceNeeds {
    /// What is staged counts as free, since a run that ends or the next one removes it. `None` on a
    /// filesystem that does not tell its size.
    fn measure(paths: &DestinationPaths, manifest: &Manifest) -> Option<Self> {
        let volume = Volume::of(paths.nearest_existing()).ok()?;
        let staged = [Sidecar::Staging, Sidecar::LockFolder].map(|it| usage(&paths.sidecar(it)));
        let block = volume.block_bytes.clamp(1, MAX_BLOCK_BYTES);
        let on_disk = |node: &Node<_>| match node {
            Node::File { size, .. } => size.next_multiple_of(block),
            Node::Folder { .. } => block,
            Node::Link { .. } => 0,
        };
        let needed = Space {
            bytes: manifest.entries().iter().map(|entry| on_disk(&entry.node)).sum(),
            inodes: manifest.entries().len() as u64
                + OWN_INODES
                + u64::from(!paths.has(Sidecar::Lock)),
        };
        Some(Self { needed, free: volume.free + staged.into_iter().sum() })
    }

    /// `None` if enough of both is free, as when it is a quota that has run out.
    fn shortage(&self) -> Option<String> {
        let Self { needed, free } = self;
        if needed.bytes > free.bytes {
            let (needed, free) = (needed.bytes, free.bytes);
            return Some(format!(
                "needs {needed} bytes ({}), and {free} bytes ({}) are free",
                size(needed),
                size(free)
            ));
        }
        (needed.inodes > free.inodes)
            .then(|| format!("needs {} inodes, and {} are free", needed.inodes, free.inodes))
    }
}

pub fn check(
    paths: &DestinationPaths,
    manifest: &Manifest,
    replacing: bool,
    reclaimable: Space,
) -> Result<()> {
    let measured = SpaceNeeds::measure(paths, manifest);
    let counted = measured.map(|it| SpaceNeeds { free: it.free + reclaimable, ..it });
    let Some(shortage) = counted.and_then(|it| it.shortage()) else { return Ok(()) };
    let cause = format!("{} {shortage}", escaped(paths.dest.display()));
    Err(Error::new(Kind::NoSpace, cause).adjust(
        Setting::Destination,
        match replacing {
            true => {
                "free some space or use a larger volume, since --replace needs room for both trees"
            }
            false => "free some space or use a larger volume",
        },
    ))
}

/// Adds the figures to the error of a disk that filled after [`check`].
pub fn explain(mut error: Error, paths: &DestinationPaths, manifest: &Manifest) -> Error {
    if error.kind == Kind::NoSpace
        && let Some(shortage) = SpaceNeeds::measure(paths, manifest).and_then(|it| it.shortage())
    {
        error.cause += &format!("; the artifact {shortage}");
    }
    error
}

/// What a staging folder takes up.
fn usage(staging: &Path) -> Space {
    let mut used = Space::default();
    let mut ahead = vec![staging.to_owned()];
    while let Some(path) = ahead.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        used = used + Space { bytes: found.blocks() * 512, inodes: 1 };
        if found.is_dir() {
            ahead.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|at| at.path()));
        }
    }
    used
}
