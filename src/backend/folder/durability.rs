//! Getting writes to last, on filesystems that lack some calls or report failures late.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::IntoRawFd;
use std::path::Path;

use super::parent;
use crate::error::{IoContext, Result};

/// Whether the filesystem does not have the call, as opposed to having failed at it.
pub fn is_lacking(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOSYS | libc::EOPNOTSUPP))
}

/// Says whether the filesystem can sync.
pub fn sync(file: &File) -> io::Result<bool> {
    match file.sync_all() {
        Err(error) if is_lacking(&error) => Ok(false),
        result => result.map(|()| true),
    }
}

/// Some network filesystems cannot sync a folder, and commit each change to one anyway.
pub fn sync_parent(path: &Path) -> Result<()> {
    File::open(parent(path)).and_then(|folder| sync(&folder)).map(drop).at("sync", parent(path))
}

/// On NFS and FUSE this may be the first call to report a failed write, which a drop would ignore.
pub fn close(file: File) -> io::Result<()> {
    // SAFETY: the descriptor is ours, and is not used again.
    if unsafe { libc::close(file.into_raw_fd()) } == 0 {
        return Ok(());
    }
    match io::Error::last_os_error() {
        // Linux has closed the file all the same.
        error if error.kind() == ErrorKind::Interrupted => Ok(()),
        error => Err(error),
    }
}
