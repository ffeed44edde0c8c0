//! Whether an artifact fits, asked before any of it is fetched.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::place::{Beside, Place};
use crate::disk;
use crate::error::{Error, IoContext, Kind, Result};
use crate::format::manifest::{Manifest, Node};
use crate::text::{shown, size};

/// Some filesystems report their transfer size, of megabytes, as their block size.
const MAX_BLOCK_BYTES: u64 = 4096;

pub fn check(place: &Place, manifest: &Manifest, replacing: bool) -> Result<()> {
    let volume = place.nearest_existing();
    let totals = rustix::fs::statvfs(volume).at("measure the free space in", volume)?;
    let (left_bytes, left_entries) = usage(&place.beside(Beside::Staging));
    let block = totals.f_frsize.clamp(1, MAX_BLOCK_BYTES);
    let on_disk = |node: &Node| match node {
        Node::File { size, .. } => size.next_multiple_of(block),
        Node::Folder { .. } => block,
        Node::Link { .. } => 0,
    };
    let needed: u64 = manifest.entries().iter().map(|entry| on_disk(&entry.node)).sum();
    let free = disk::free_bytes(volume).at("measure the free space in", volume)?;
    let free = free.saturating_add(left_bytes);
    let (entries, inodes) =
        (manifest.entries().len() as u64, totals.f_favail.saturating_add(left_entries));

    // A filesystem that has no fixed size or number of inodes reports a total of zero.
    let shortage = if totals.f_blocks > 0 && needed > free {
        format!("{needed} bytes ({}), and {free} bytes ({}) are free", size(needed), size(free))
    } else if totals.f_files > 0 && entries > inodes {
        format!("{entries} inodes, and {inodes} are free")
    } else {
        return Ok(());
    };
    let cause = format!("{} needs {shortage}", shown(place.dest.display()));
    Err(Error::new(Kind::NoSpace, cause).hint(match replacing {
        true => "free some space or use a larger volume, since --replace needs room for both trees",
        false => "free some space or use a larger volume",
    }))
}

/// The bytes and inodes that removing what a killed run left would free.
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
