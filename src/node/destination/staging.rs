//! The tree under construction, and the rename that publishes it.
//!
//! It is built inside a private folder, so it can have its final modes before anyone sees it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{
    AtFlags, CWD, Mode, RenameFlags, chmodat, mkdirat, renameat, renameat_with, statat, symlinkat,
};
use rustix::io::Errno;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::flush::{Flush, sync_file};
use super::lock::Lock;
use super::paths::{DestinationPaths, Sidecar, unwritable};
use super::receipt::{self, Identity, Published};
use super::remove::remove_tree;
use super::space;
use crate::digest::Nonce;
use crate::error::{Error, IoContext, Kind, Result, Setting};
use crate::format::manifest::{Manifest, Node};
use crate::format::record::Record;
use crate::runtime::{Operation, ThreadPool};
use crate::text::escaped;

const TREE: &str = "tree";
const RECEIPT: &str = "receipt";

/// Removed, on the disk pool, once it and every handle to its root have been dropped.
pub struct Staging {
    op: Operation,
    tree: Arc<StagedTree>,
    old: Option<Published>,
    sync: bool,
}

/// The top of the staged tree. Jobs that write below it hold it, so none races with its removal.
struct StagedTree {
    root: File,
    folder: StagingFolder,
}

impl AsFd for StagedTree {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}

/// The private folder around the tree. The destination stays locked until it is gone.
struct StagingFolder {
    paths: DestinationPaths,
    path: PathBuf,
    lock: Arc<Lock>,
    pool: ThreadPool,
    unfinished: TaskTrackerToken,
}

impl Drop for StagingFolder {
    fn drop(&mut self) {
        let (path, held) = (self.path.clone(), (self.lock.clone(), self.unfinished.clone()));
        self.pool.spawn(move || {
            if let Err(error) = remove_tree(&path) {
                tracing::warn!("{}", Error::io("remove", &path, &error));
            }
            drop(held);
        });
    }
}

impl Staging {
    pub(super) async fn create(
        op: &Operation,
        paths: DestinationPaths,
        lock: Arc<Lock>,
        manifest: &Arc<Manifest>,
        old: Option<Published>,
        sync: bool,
    ) -> Result<Self> {
        let folder = StagingFolder {
            path: paths.sidecar(Sidecar::Staging),
            paths,
            lock,
            pool: op.disk().clone(),
            unfinished: op.defer_finish(),
        };
        let (manifest, will_swap) = (manifest.clone(), old.is_some());
        let create = move || {
            let (tree, paths) = (folder.path.join(TREE), &folder.paths);
            make_folder(CWD, &folder.path)
                .and_then(|()| make_folder(CWD, &tree))
                .map_err(|error| unwritable(&paths.parent, &error))?;
            let root = File::open(&tree).at("open", &tree)?;
            if will_swap {
                check_swap(&folder)?;
            }
            for entry in manifest.entries() {
                if let Node::Folder { .. } = entry.node {
                    let path = Path::new(&entry.path);
                    make_folder(&root, path).at("create the folder", &paths.dest.join(path))?;
                }
            }
            Ok::<_, Error>(Arc::new(StagedTree { root, folder }))
        };
        Ok(Self { op: op.clone(), tree: op.disk().run(create).await?, old, sync })
    }

    /// The top of the staged tree, in which the caller creates every regular file.
    pub fn root(&self) -> Arc<dyn AsFd + Send + Sync> {
        self.tree.clone()
    }

    /// The tree that is being replaced.
    pub fn old(&self) -> Option<&Published> {
        self.old.as_ref()
    }

    /// Says how much space was lacking, if that is why writing the tree failed.
    pub fn explain(&self, error: Error, manifest: &Manifest) -> Error {
        space::explain(error, &self.tree.folder.paths, manifest)
    }

    /// Completes a tree whose files are all written and verified, and puts it in place.
    pub async fn publish(self, record: &Record) -> Result<()> {
        let (op, sync, replaces) = (&self.op, self.sync, self.old.is_some());
        let explain = |error| self.explain(error, &record.manifest);
        let (tree, record) = (self.tree.clone(), record.clone());
        let finish = move || {
            let StagedTree { root, folder } = &*tree;
            let dest = &folder.paths.dest;
            let flush = sync.then(|| Flush::open(root, &record.manifest));
            let mut flush = flush.transpose().at("flush", dest)?;
            complete(root, &record.manifest, dest)?;
            let identity = Identity::assign(root).at("identify", dest)?;
            let receipt = receipt::write(&folder.path.join(RECEIPT), identity, &record)?;
            if let Some(flush) = &mut flush {
                flush.include(receipt);
            }
            Ok::<_, Error>(flush)
        };
        if let Some(flush) = op.disk().run(finish).await.map_err(explain)? {
            flush.run(op).await.at("flush", &self.tree.folder.paths.dest).map_err(explain)?;
        }

        let tree = self.tree.clone();
        let commit = move || {
            tree.commit(replaces)?;
            let StagingFolder { paths: DestinationPaths { parent, .. }, path, .. } = &tree.folder;
            if sync {
                let flushed = match File::open(parent) {
                    Ok(parent) => sync_file(&parent),
                    Err(_) => File::open(path).and_then(|at| Ok(rustix::fs::syncfs(at)?)),
                };
                flushed.at("flush", parent)?;
            }
            // It now holds the old tree. If that cannot be removed, dropping the folder says so.
            let _ = remove_tree(path);
            Ok(())
        };
        op.disk().run(commit).await
    }
}

impl StagedTree {
    /// Whenever this is cut short, one of the two receipts belongs to the destination.
    fn commit(&self, replaces: bool) -> Result<()> {
        let StagingFolder { paths, path, .. } = &self.folder;
        let (tree, dest) = (path.join(TREE), &paths.dest);
        let is_ours =
            |found: fs::Metadata| self.root.metadata().is_ok_and(|root| root.ino() == found.ino());
        if !tree.symlink_metadata().is_ok_and(is_ours) {
            let cause = format!("{} was removed while it was in use", escaped(path.display()));
            return Err(Error::new(Kind::Unavailable, cause).hint("try again"));
        }
        let was_working_folder = std::env::current_dir().is_ok_and(|at| at.starts_with(dest));
        let next = paths.sidecar(Sidecar::NextReceipt);
        fs::rename(path.join(RECEIPT), &next).at("write", &next)?;

        // A plain rename takes the place of an empty folder and of nothing else.
        let renamed = if replaces && receipt::is_current(paths, Sidecar::Receipt) {
            renameat_with(CWD, &tree, CWD, dest, RenameFlags::EXCHANGE)
        } else {
            renameat(CWD, &tree, CWD, dest)
        };
        if let Err(error) = renamed {
            let _ = fs::remove_file(&next);
            return match error {
                Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR => Err(paths.foreign()),
                _ => Err(error).at("publish", dest),
            };
        }
        // The tree is in place, and its receipt is found under either name.
        let _ = fs::rename(&next, paths.sidecar(Sidecar::Receipt));
        if was_working_folder {
            tracing::warn!("the working folder was replaced; run cd \"$PWD\" to see the new one");
        }
        Ok(())
    }
}

/// Finishes or undoes what a killed run left. The caller holds the lock.
pub fn recover(paths: &DestinationPaths, aside: Nonce) -> Result<()> {
    let next = paths.sidecar(Sidecar::NextReceipt);
    if receipt::is_current(paths, Sidecar::NextReceipt) {
        fs::rename(&next, paths.sidecar(Sidecar::Receipt)).at("rename", &next)?;
    } else if next.symlink_metadata().is_ok() {
        fs::remove_file(&next).at("remove", &next)?;
    }

    let staging = paths.sidecar(Sidecar::Staging);
    if staging.symlink_metadata().is_err() {
        return Ok(());
    }
    tracing::info!("removing what an interrupted run left in {}", escaped(staging.display()));
    if let Err(error) = remove_tree(&staging) {
        // Typically another user's. It takes up space, but need not stop this run.
        let aside = paths.hidden(&format!("left-{}", &aside.hex()[..8]));
        fs::rename(&staging, &aside).map_err(|_| Error::io("remove", &staging, &error))?;
        tracing::warn!("{}", Error::io("remove", &aside, &error).hint("have its owner remove it"));
    }
    Ok(())
}

/// Makes a folder that only we can enter, whatever the umask. An inherited setgid bit stays until
/// the tree is complete, so that files get the volume's group.
fn make_folder(at: impl AsFd + Copy, path: &Path) -> io::Result<()> {
    mkdirat(at, path, Mode::RWXU)?;
    let mode = Mode::from_raw_mode(statat(at, path, AtFlags::empty())?.st_mode);
    if !mode.contains(Mode::RWXU) {
        chmodat(at, path, mode | Mode::RWXU, AtFlags::empty())?;
    }
    Ok(())
}

fn check_swap(StagingFolder { paths, path, .. }: &StagingFolder) -> Result<()> {
    let (one, other) = (path.join("one"), path.join("other"));
    make_folder(CWD, &one).and_then(|()| make_folder(CWD, &other)).at("write in", path)?;
    match renameat_with(CWD, &one, CWD, &other, RenameFlags::EXCHANGE).map_err(io::Error::from) {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
            let dest = escaped(paths.dest.display());
            let cause = format!("the filesystem of {dest} cannot swap two folders in one step");
            Err(Error::new(Kind::Exists, cause).adjust(
                Setting::Destination,
                "deliver to a new folder, with --base-dir naming this one",
            ))
        }
        outcome => outcome.at("rename in", path),
    }
}

/// Makes the links and sets the final modes, a folder's after those of all that it holds.
fn complete(root: &File, manifest: &Manifest, dest: &Path) -> Result<()> {
    let set_mode = |path, mode| chmodat(root, path, Mode::from_raw_mode(mode), AtFlags::empty());
    for entry in manifest.entries().iter().rev() {
        let path = entry.path.as_str();
        let (action, outcome) = match &entry.node {
            Node::Link { target } => ("create the link", symlinkat(target.as_str(), root, path)),
            Node::File { mode, .. } | Node::Folder { mode } => {
                ("set the mode of", set_mode(path, *mode))
            }
        };
        outcome.map_err(|error| Error::io(action, &dest.join(path), &error.into()))?;
    }
    set_mode(".", 0o755).at("set the mode of", dest)
}
