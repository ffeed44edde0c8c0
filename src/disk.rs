//! File locks, free space and write-back. The only module that uses `fs2`, so that it is easy to replace.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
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

/// Starts writing the dirty pages in `range`, or else in all of `file`, to disk. This bounds memory;
/// it promises no durability.
pub fn start_write_back(file: &File, range: Option<Range<u64>>) -> io::Result<()> {
    write_back(file, range.unwrap_or_default(), libc::SYNC_FILE_RANGE_WRITE)
}

/// Waits for what [`start_write_back`] started.
pub fn await_write_back(file: &File) -> io::Result<()> {
    write_back(file, 0..0, libc::SYNC_FILE_RANGE_WAIT_BEFORE)
}

fn write_back(file: &File, range: Range<u64>, flags: libc::c_uint) -> io::Result<()> {
    let (offset, len) = (range.start as i64, (range.end - range.start) as i64);
    // SAFETY: the call takes no pointers, and the descriptor is open while `file` is borrowed.
    if unsafe { libc::sync_file_range(file.as_raw_fd(), offset, len, flags) } == 0 {
        return Ok(());
    }
    // A failed write is reported only once, so it must not be lost here. Anything else means that
    // the call is not supported.
    let error = io::Error::last_os_error();
    match error.raw_os_error() {
        Some(libc::EIO | libc::ENOSPC | libc::EDQUOT) => Err(error),
        _ => Ok(()),
    }
}
