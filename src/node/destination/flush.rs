//! Making a tree durable.

use std::fs::File;
use std::io;
use std::sync::Arc;

use futures::future::try_join_all;
use rustix::fs::{Mode, OFlags, openat, syncfs};

use super::paths::DestinationPaths;
use crate::error::{IoContext, Result};
use crate::format::manifest::{Manifest, Node};
use crate::runtime::Operation;

/// Up to here entries are flushed one by one, which does not wait for other programs' writes.
/// Beyond, one flush of the filesystem is cheaper than a disk round trip for each.
const MAX_SINGLY: usize = 128;

pub enum Flush {
    Each(Vec<File>),
    Filesystem(File),
}

impl Flush {
    /// Opens what is to be flushed, so that its modes may then keep us out.
    pub fn open(root: &File, manifest: &Manifest) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let each = || {
            let entries = manifest.entries().iter();
            let paths = entries.filter(|entry| !matches!(entry.node, Node::Link { .. }));
            let paths = paths.map(|entry| entry.path.as_str()).chain(["."]);
            paths
                .map(|path| openat(root, path, flags, Mode::empty()).ok().map(File::from))
                .collect()
        };
        match (manifest.entries().len() <= MAX_SINGLY).then(each).flatten() {
            Some(files) => Ok(Self::Each(files)),
            None => root.try_clone().map(Self::Filesystem),
        }
    }

    /// Adds a file on the same filesystem.
    pub fn include(&mut self, file: File) {
        if let Self::Each(files) = self {
            files.push(file);
        }
    }

    pub async fn run(self, op: &Operation) -> io::Result<()> {
        match self {
            Self::Filesystem(root) => op.disk().run(move || Ok(syncfs(root)?)).await,
            Self::Each(files) => {
                let start = |file| op.disk().run(move || sync_file(&file));
                let jobs: Vec<_> = files.into_iter().map(start).collect();
                try_join_all(jobs).await.map(drop)
            }
        }
    }

    /// Flushes a tree that was found complete: whoever wrote it may not have.
    pub async fn existing(
        op: &Operation,
        paths: &DestinationPaths,
        manifest: &Arc<Manifest>,
    ) -> Result<()> {
        let (at, manifest) = (paths.clone(), manifest.clone());
        let open = move || {
            let mut flush = Self::open(&File::open(&at.dest)?, &manifest)?;
            if let Ok(parent) = File::open(&at.parent) {
                flush.include(parent);
            }
            Ok::<_, io::Error>(flush)
        };
        let flush = op.disk().run(open).await.at("flush", &paths.dest)?;
        flush.run(op).await.at("flush", &paths.dest)
    }
}

/// Read-only filesystems, and some others for folders, have no flush and need none.
pub fn sync_file(file: &File) -> io::Result<()> {
    match file.sync_all() {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOTSUP)) => Ok(()),
        outcome => outcome,
    }
}
