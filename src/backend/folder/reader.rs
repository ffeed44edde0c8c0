//! Reading a range of a file in pieces of bounded size.

use std::fs::{File, OpenOptions};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use bytes::Bytes;

use super::found;
use crate::error::{Error, IoContext, Result};

/// Below 1 MiB, from which size on the allocator maps each buffer afresh and every page faults.
pub const PIECE: u64 = 960 << 10;

pub struct PieceReader {
    path: PathBuf,
    file: File,
    pub unread: Range<u64>,
}

impl PieceReader {
    pub fn open(path: PathBuf, range: Option<Range<u64>>) -> Result<Option<Self>> {
        // Without the flag, a pipe under a key's name would block for ever.
        let file = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
        let Some(file) = found(file).at("read", &path)? else { return Ok(None) };
        let metadata = file.metadata().at("read", &path)?;
        let wanted = range.unwrap_or(0..u64::MAX);
        let unread = wanted.start..wanted.end.min(metadata.len());
        Ok(metadata.is_file().then_some(Self { path, file, unread }))
    }

    pub fn piece(&mut self) -> Result<Option<Bytes>> {
        if self.unread.is_empty() {
            return Ok(None);
        }
        let wanted = (self.unread.end - self.unread.start).min(PIECE) as usize;
        let mut piece = Vec::with_capacity(wanted);
        let read = rustix::io::retry_on_intr(|| {
            let room = rustix::buffer::spare_capacity(&mut piece);
            rustix::io::pread(&self.file, room, self.unread.start)
        });
        if read == Err(rustix::io::Errno::STALE) {
            // Deleted by another client of the file server, which opening it again will show.
            return read.map(|_| None).at("read", &self.path).map_err(Error::transient);
        }
        read.at("read", &self.path)?;
        piece.truncate(wanted);
        self.unread.start += piece.len() as u64;
        Ok((!piece.is_empty()).then(|| piece.into()))
    }
}
