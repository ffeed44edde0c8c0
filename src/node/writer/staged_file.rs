//! An open file of a staged tree, whose `close` is checked by whichever thread lets go of it last.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::disk;

/// The first file of a tree that could not be closed: its number, and why.
pub type CloseFailure = Arc<Mutex<Option<(u32, io::Error)>>>;

pub struct StagedFile {
    /// `None` only while it is dropped.
    file: Option<File>,
    number: u32,
    failure: CloseFailure,
}

impl StagedFile {
    pub fn new(file: File, number: u32, failure: &CloseFailure) -> Arc<Self> {
        Arc::new(Self { file: Some(file), number, failure: failure.clone() })
    }
}

impl Deref for StagedFile {
    type Target = File;

    fn deref(&self) -> &File {
        self.file.as_ref().expect("it is open until it is dropped")
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.file.take().map(disk::close) {
            self.failure.lock().get_or_insert((self.number, error));
        }
    }
}
