//! The tree under construction, and the rename that publishes it.
//!
//! It is built inside a private folder, so it can have its final modes before anyone sees it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{
    AtFlags, CWD, Mode, RenameFlags, chmodat, mkdirat, renameat, renameat_with, statat, symlinkat,
};
use rustix::io::Errno;

use super::flush::{Flush, sync_file};
use super::lock::Lock;
use super::place::{Beside, Place, unwritable};
use super::receipt::{self, Identity, Published};
use super::remove::remove_tree;
use super::space;
use crate::context::Ctx;
use crate::digest::Nonce;
use crate::error::{Error, IoContext, Kind, Result};
use crate::format::manifest::{Manifest, Node};
use crate::format::record::Record;
use crate::text::shown;

const TREE: &str = "tree";
const RECEIPT: &str = "receipt";

/// Removed when it is dropped.
pub struct Staging {
    ctx: Ctx,
    folder: Private,
    root: Arc<File>,
    old: Option<Published>,
    sync: bool,
}

/// The private folder. Jobs that name it by path hold the lock too, so that none outlives it.
struct Private {
    place: Place,
    path: PathBuf,
    lock: Arc<Lock>,
}

impl Drop for Private {
    fn drop(&mut self) {
        if let Err(error) = remove_tree(&self.path) {
            tracing::warn!("{}", Error::io("remove", &self.path, &error));
        }
    }
}

impl Staging {
    pub(super) async fn create(
        ctx: &Ctx,
        place: Place,
        lock: Arc<Lock>,
        manifest: &Arc<Manifest>,
        old: Option<Published>,
        sync: bool,
    ) -> Result<Self> {
        // Not on the pool: the folder must never exist without the guard that removes it.
        let folder = Private { path: place.beside(Beside::Staging), place, lock };
        let tree = folder.path.join(TREE);
        make_folder(CWD, &folder.path)
            .and_then(|()| make_folder(CWD, &tree))
            .map_err(|error| unwritable(&folder.place.parent, &error))?;
        let root = Arc::new(File::open(&tree).at("open", &tree)?);
        if old.is_some() {
            check_swap(&folder)?;
        }

        let (inside, manifest, dest) = (root.clone(), manifest.clone(), folder.place.dest.clone());
        let make_folders = move || {
            let entries = manifest.entries().iter();
            entries.filter(|entry| matches!(entry.node, Node::Folder { .. })).try_for_each(
                |entry| {
                    let path = Path::new(&entry.path);
                    make_folder(&*inside, path).at("create the folder", &dest.join(path))
                },
            )
        };
        ctx.cpu.run(make_folders).await?;
        Ok(Self { ctx: ctx.clone(), folder, root, old, sync })
    }

    /// The top of the staged tree, in which the caller creates every regular file.
    pub fn root(&self) -> Arc<File> {
        self.root.clone()
    }

    /// The tree that is being replaced.
    pub fn old(&self) -> Option<&Published> {
        self.old.as_ref()
    }

    /// Says how much space was lacking, if that is why writing the tree failed.
    pub fn explain(&self, error: Error, manifest: &Manifest) -> Error {
        space::explain(error, &self.folder.place, manifest)
    }

    /// Completes a tree whose files are all written and verified, and puts it in place.
    pub async fn publish(self, record: &Record) -> Result<()> {
        let Self { ctx, folder: Private { place, path, lock }, .. } = &self;
        let explain = |error| self.explain(error, &record.manifest);
        let (root, record, sync) = (self.root(), record.clone(), self.sync);
        let (dest, receipt, held) = (place.dest.clone(), path.join(RECEIPT), lock.clone());
        let finish = move || {
            let _held = held;
            let flush = sync.then(|| Flush::open(&root, &record.manifest));
            let mut flush = flush.transpose().at("flush", &dest)?;
            complete(&root, &record.manifest, &dest)?;
            let identity = Identity::assign(&root).at("identify", &dest)?;
            let receipt = receipt::write(&receipt, identity, &record)?;
            if let Some(flush) = &mut flush {
                flush.include(receipt);
            }
            Ok::<_, Error>(flush)
        };
        if let Some(flush) = ctx.cpu.run(finish).await.map_err(explain)? {
            flush.run(ctx).await.at("flush", &place.dest).map_err(explain)?;
        }

        // Not on the pool: a cancellation must not start removing a tree that is being renamed.
        self.commit()?;

        let (parent, path, held) = (place.parent.clone(), path.clone(), lock.clone());
        let settle = move || {
            let _held = held;
            if sync {
                let flushed = match File::open(&parent) {
                    Ok(parent) => sync_file(&parent),
                    Err(_) => File::open(&path).and_then(|at| Ok(rustix::fs::syncfs(at)?)),
                };
                flushed.at("flush", &parent)?;
            }
            // It now holds the old tree. If that cannot be removed, dropping the guard says so.
            let _ = remove_tree(&path);
            Ok(())
        };
        ctx.cpu.run(settle).await
    }

    /// Whenever this is cut short, one of the two receipts belongs to the destination.
    fn commit(&self) -> Result<()> {
        let Private { place, path, .. } = &self.folder;
        let (tree, dest) = (path.join(TREE), &place.dest);
        let is_ours =
            |found: fs::Metadata| self.root.metadata().is_ok_and(|root| root.ino() == found.ino());
        if !tree.symlink_metadata().is_ok_and(is_ours) {
            let cause = format!("{} was removed while it was in use", shown(path.display()));
            return Err(Error::new(Kind::Unavailable, cause).hint("try again"));
        }
        let was_working_folder = std::env::current_dir().is_ok_and(|at| at.starts_with(dest));
        let next = place.beside(Beside::NextReceipt);
        fs::rename(path.join(RECEIPT), &next).at("write", &next)?;

        // A plain rename takes the place of an empty folder and of nothing else.
        let renamed = if self.old.is_some() && receipt::is_current(place, Beside::Receipt) {
            renameat_with(CWD, &tree, CWD, dest, RenameFlags::EXCHANGE)
        } else {
            renameat(CWD, &tree, CWD, dest)
        };
        if let Err(error) = renamed {
            let _ = fs::remove_file(&next);
            return match error {
                Errno::NOTEMPTY | Errno::EXIST | Errno::NOTDIR => Err(place.foreign()),
                _ => Err(error).at("publish", dest),
            };
        }
        // The tree is in place, and its receipt is found under either name.
        let _ = fs::rename(&next, place.beside(Beside::Receipt));
        if was_working_folder {
            tracing::warn!("the working folder was replaced; run cd \"$PWD\" to see the new one");
        }
        Ok(())
    }
}

/// Finishes or undoes what a killed run left. The caller holds the lock.
pub fn recover(place: &Place, aside: Nonce) -> Result<()> {
    let next = place.beside(Beside::NextReceipt);
    if receipt::is_current(place, Beside::NextReceipt) {
        fs::rename(&next, place.beside(Beside::Receipt)).at("rename", &next)?;
    } else if next.symlink_metadata().is_ok() {
        fs::remove_file(&next).at("remove", &next)?;
    }

    let staging = place.beside(Beside::Staging);
    if staging.symlink_metadata().is_err() {
        return Ok(());
    }
    tracing::info!("removing what an interrupted run left in {}", shown(staging.display()));
    if let Err(error) = remove_tree(&staging) {
        // Typically another user's. It takes up space, but need not stop this run.
        let aside = place.hidden(&format!("left-{}", &aside.hex()[..8]));
        fs::rename(&staging, &aside).map_err(|_| Error::io("remove", &staging, &error))?;
        tracing::warn!("{}", Error::io("remove", &aside, &error).hint("have its owner remove it"));
    }
    Ok(())
}

/// Makes a folder that only we can enter, whatever the umask. An inherited setgid bit stays until
/// the tree is complete, so that files get the volume's group.
fn make_folder(at: impl rustix::fd::AsFd + Copy, path: &Path) -> io::Result<()> {
    mkdirat(at, path, Mode::RWXU)?;
    let mode = Mode::from_raw_mode(statat(at, path, AtFlags::empty())?.st_mode);
    if !mode.contains(Mode::RWXU) {
        chmodat(at, path, mode | Mode::RWXU, AtFlags::empty())?;
    }
    Ok(())
}

fn check_swap(Private { place, path, .. }: &Private) -> Result<()> {
    let (one, other) = (path.join("one"), path.join("other"));
    make_folder(CWD, &one).and_then(|()| make_folder(CWD, &other)).at("write in", path)?;
    match renameat_with(CWD, &one, CWD, &other, RenameFlags::EXCHANGE).map_err(io::Error::from) {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
            let dest = shown(place.dest.display());
            let cause = format!("the filesystem of {dest} cannot swap two folders in one step");
            Err(Error::new(Kind::Exists, cause)
                .hint("deliver to a new folder, with --base-dir naming this one"))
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
