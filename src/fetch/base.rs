//! Reading an older tree. It may have been edited or removed, so nothing here can fail a run.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use crate::diff::{self, FilePosition, RangePlan};
use crate::format::record::Record;
use crate::node::destination::Published;

/// An older tree, and what it has of the artifact.
#[derive(Clone)]
pub struct Base {
    pub tree: Published,
    pub plan: Arc<RangePlan>,
    /// It has been taken away, and will be removed.
    pub(super) is_consumed: bool,
}

impl Base {
    pub fn of(tree: Published, wanted: &Record) -> Self {
        Self { plan: Arc::new(diff::plan(&tree.record, wanted)), tree, is_consumed: false }
    }

    /// It has been taken away to `dir`.
    pub fn consume_at(&mut self, dir: PathBuf) {
        (self.tree.dir, self.is_consumed) = (dir, true);
    }

    pub(super) fn path(&self, file: u32) -> PathBuf {
        self.tree.dir.join(self.tree.record.manifest.file(file as usize).path)
    }

    pub(super) fn open(&self, file: u32) -> Option<File> {
        // Not blocking, in case a pipe has taken the file's place.
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
        let file = OpenOptions::new().read(true).custom_flags(flags).open(self.path(file)).ok()?;
        file.metadata().ok()?.is_file().then_some(file)
    }
}

/// Keeps the last file open, since pieces come in runs from one file.
pub struct BaseReader<'a> {
    trees: &'a [Base],
    last: Option<((usize, u32), Option<File>)>,
}

impl<'a> BaseReader<'a> {
    pub fn new(trees: &'a [Base]) -> Self {
        Self { trees, last: None }
    }

    /// Whether `buffer` could be filled.
    pub fn read(&mut self, tree: usize, from: FilePosition, buffer: &mut [u8]) -> bool {
        let wanted = (tree, from.file);
        self.last.take_if(|(open, _)| *open != wanted);
        let (_, file) = self.last.get_or_insert_with(|| (wanted, self.trees[tree].open(from.file)));
        file.as_ref().is_some_and(|file| file.read_exact_at(buffer, from.offset).is_ok())
    }
}
