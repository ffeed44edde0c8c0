//! Sending written pages to the disk early.
//!
//! Pages that are dirty or under write-back cannot be reclaimed, and they count towards a
//! container's memory limit. Left alone, a large file would get the process killed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::context::Limits;
use crate::disk::{await_write_back, start_write_back};

/// Holds writers to the disk's pace: one window is being written out while the next is filled.
pub struct Throttle {
    window: u64,
    filling: Mutex<(u64, BTreeSet<u32>)>,
    leaving: Mutex<BTreeSet<u32>>,
}

impl Throttle {
    /// `None` if `bytes` fit into memory with room to spare.
    pub fn for_writing(bytes: u64, limits: &Limits) -> Option<Self> {
        let limit = limits.memory.filter(|&limit| bytes > limit / 4)?;
        Some(Self {
            window: (limit / 12).max(1 << 20),
            filling: Mutex::default(),
            leaving: Mutex::default(),
        })
    }

    pub fn wrote(
        &self,
        file: u32,
        bytes: usize,
        open: impl Fn(u32) -> io::Result<Arc<File>>,
    ) -> io::Result<()> {
        {
            let (filled, files) = &mut *self.filling.lock();
            // Even one byte dirties a page.
            *filled += (bytes as u64).next_multiple_of(4096);
            files.insert(file);
            if *filled < self.window {
                return Ok(());
            }
        }
        let mut leaving = self.leaving.lock();
        if self.filling.lock().0 < self.window {
            return Ok(());
        }
        for &number in leaving.iter() {
            await_write_back(&*open(number)?)?;
        }
        *leaving = std::mem::take(&mut *self.filling.lock()).1;
        leaving.iter().try_for_each(|&number| start_write_back(&*open(number)?, None))
    }
}
