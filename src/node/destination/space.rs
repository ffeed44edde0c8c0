//! Whether an artifact fits, asked before any of it is fetched.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::paths::{DestinationPaths, Sidecar};
use crate::disk;
use crate::error::{Error, IoContext, Kind, Result, Setting};
use crate::format::manifest::{Manifest, Node};
use crate::text::{escaped, size};

/// Some filesystems report their transfer size, of megabytes, as their block size.
const MAX_BLOCK_BYTES: u64 = 4096;

/// What is needed and what is free, where the filesystem has a limit.
struct SpaceNeeds {
    bytes: Option<(u64, u64)>,
    inodes: Option<(u64, u64)>,
}

impl SpaceNeeds {
    /// What is staged counts as free, since a run that ends or the next one removes it.
    fn measure(paths: &DestinationPaths, manifest: &Manifest) -> Result<Self> {
        let volume = paths.nearest_existing();
        let totals = rustix::fs::statvfs(volume).at("measure the free space in", volume)?;
        let free = disk::free_bytes(volume).at("measure the free space in", volume)?;
        let (staged_bytes, staged_entries) = usage(&paths.sidecar(Sidecar::Staging));
        let block = totals.f_frsize.clamp(1, MAX_BLOCK_BYTES);
        let on_disk = |node: &Node| match node {
            Node::File { size, .. } => size.next_multiple_of(block),
            Node::Folder { .. } => block,
            Node::Link { .. } => 0,
        };
        let needed = manifest.entries().iter().map(|entry| on_disk(&entry.node)).sum();
        let entries = manifest.entries().len() as u64;
        // A filesystem that has no fixed size or number of inodes reports a total of zero.
        Ok(Self {
            bytes: (totals.f_blocks > 0).then_some((needed, free.saturating_add(staged_bytes))),
            inodes: (totals.f_files > 0)
                .then_some((entries, totals.f_favail.saturating_add(staged_entries))),
        })
    }
}

fn in_bytes((needed, free): (u64, u64)) -> String {
    format!("needs {needed} bytes ({}), and {free} bytes ({}) are free", size(needed), size(free))
}

pub fn check(paths: &DestinationPaths, manifest: &Manifest, replacing: bool) -> Result<()> {
    let shortage = match SpaceNeeds::measure(paths, manifest)? {
        SpaceNeeds { bytes: Some((needed, free)), .. } if needed > free => in_bytes((needed, free)),
        SpaceNeeds { inodes: Some((needed, free)), .. } if needed > free => {
            format!("needs {needed} inodes, and {free} are free")
        }
        _ => return Ok(()),
    };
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
        && let Ok(SpaceNeeds { bytes: Some(bytes), .. }) = SpaceNeeds::measure(paths, manifest)
    {
        error.cause += &format!("; the artifact {}", in_bytes(bytes));
    }
    error
}

/// The bytes and inodes that a staging folder takes up.
fn usage(staging: &Path) -> (u64, u64) {
    let (mut bytes, mut entries) = (0, 0);
    let mut ahead = vec![staging.to_owned()];
    while let Some(path) = ahead.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        bytes += found.blocks() * 512;
        entries += 1;
        if found.is_dir() {
            ahead.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|at| at.path()));
        }
    }
    (bytes, entries)
}
