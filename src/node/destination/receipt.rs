//! The receipt: the record of a published tree, tied to that very folder.
//!
//! docs/preparing.md specifies it.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, StatxFlags, statx};

use super::paths::{DestinationPaths, Sidecar};
use crate::digest::Digest;
use crate::error::{IoContext, Result};
pub use crate::format::receipt::{Clock, Identity};
use crate::format::receipt::{HEADER_BYTES, decode_header, encode_header};
use crate::format::record::{MAX_RECORD_BYTES, Record};
use crate::tree::private_mode;

/// A tree that onggi published. Its files may have changed since.
#[derive(Clone, Debug)]
pub struct Published {
    pub dir: PathBuf,
    pub record: Arc<Record>,
}

impl Identity {
    pub fn read(folder: &File, clock: Clock) -> Option<Self> {
        let found = folder.metadata().ok()?;
        let (seconds, nanoseconds) = match clock {
            Clock::Modified => (found.mtime(), found.mtime_nsec() as u32),
            Clock::Birth => {
                let found = statx(folder, "", AtFlags::EMPTY_PATH, StatxFlags::BTIME).ok()?;
                let known = found.stx_mask & StatxFlags::BTIME.bits() != 0;
                let born = found.stx_btime;
                (known && born.tv_sec != 0).then_some((born.tv_sec, born.tv_nsec))?
            }
        };
        Some(Self { inode: found.ino(), clock, seconds, nanoseconds })
    }

    /// The identity of a folder that has all its entries.
    pub fn assign(folder: &File) -> io::Result<Self> {
        Self::read(folder, Clock::Birth).map_or_else(|| Self::backdate(folder), Ok)
    }

    /// Gives the folder a time that no later one can be created with, however coarse the clock.
    pub fn backdate(folder: &File) -> io::Result<Self> {
        // Where times cannot be set, the folder's own still serves.
        let _ = folder.set_modified(SystemTime::now() - Duration::from_secs(10));
        Self::read(folder, Clock::Modified).ok_or_else(|| io::Error::other("it has no times"))
    }
}

/// Writes the receipt, unflushed, to a new file.
pub fn write(path: &Path, identity: Identity, record: &Record) -> Result<File> {
    let header = encode_header(identity, record.digest());
    let body = record.encode()?.bytes;

    // It holds names and hashes, so it is no more public than the tree.
    let private = record.manifest.entries().iter().any(|entry| private_mode(&entry.node).is_some());
    let mode = Permissions::from_mode(if private { 0o600 } else { 0o644 });
    let mut file = File::create_new(path).at("write", path)?;
    file.write_all(&header).and_then(|()| file.write_all(&body)).at("write", path)?;
    file.set_permissions(mode).at("set the mode of", path)?;
    Ok(file)
}

/// The record that `dir` was published with, if onggi published this very folder.
pub fn published(dir: &Path) -> Option<Published> {
    let paths = DestinationPaths::of(&fs::canonicalize(dir).ok()?).ok()?;
    // In this order, since the first may be renamed to the second meanwhile.
    [Sidecar::NextReceipt, Sidecar::Receipt].into_iter().find_map(|which| {
        let (file, digest) = open(&paths, which)?;
        let mut bytes = Vec::new();
        file.take(MAX_RECORD_BYTES).read_to_end(&mut bytes).ok()?;
        let record = Arc::new(Record::decode(&bytes, digest).ok()?);
        Some(Published { dir: paths.dest.clone(), record })
    })
}

/// Whether this receipt belongs to the folder that is at the destination now.
pub fn is_current(paths: &DestinationPaths, which: Sidecar) -> bool {
    open(paths, which).is_some()
}

/// Reads the header of a current receipt, leaving the file at its record.
fn open(paths: &DestinationPaths, which: Sidecar) -> Option<(File, Digest)> {
    let open = |path: &Path, flags| {
        File::options().read(true).custom_flags(flags | libc::O_NOFOLLOW).open(path).ok()
    };
    let folder = open(&paths.dest, libc::O_PATH | libc::O_DIRECTORY)?;
    let mut file = open(&paths.sidecar(which), libc::O_NONBLOCK)?;
    // In a shared folder such as /tmp, a stranger's receipt must not license --replace.
    let trusted = [0, rustix::process::geteuid().as_raw(), folder.metadata().ok()?.uid()];
    file.metadata().ok().filter(|found| found.is_file() && trusted.contains(&found.uid()))?;

    let mut header = [0; HEADER_BYTES];
    file.read_exact(&mut header).ok()?;
    let (identity, digest) = decode_header(&header).ok()?;
    (Identity::read(&folder, identity.clock)? == identity).then_some((file, digest))
}
