//! File locks and free space. The only module that uses `fs2`, so that it is easy to replace.

use std::fs::File;
use std::io;
use std::path::Path;

/// Takes the exclusive lock on `file` unless it is held. The kernel releases it when the file is
/// closed, so a killed process leaves no stale lock.
pub fn try_lock(file: &File) -> io::Result<bool> {
    match fs2::FileExt::try_lock_exclusive(file) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        Err(error) => Err(error),
    }
}

/// The bytes that an unprivileged user may still write to the filesystem that holds `path`.
pub fn free_bytes(path: &Path) -> io::Result<u64> {
    fs2::available_space(path)
}
