//! Mounting trees so that they are read-only from the first instant, and reading the mount table.

use std::collections::HashSet;
use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use procfs_core::process::MountInfo;
use rustix::io::Errno;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};

use super::TreeId;
use super::layout::{FILES, TreeLayout};
use crate::digest::Digest;
use crate::error::{Error, IoContext, Result};

const MOUNT_TABLE: &str = "/proc/self/mountinfo";
const RESTRICTIONS: MountFlags =
    MountFlags::RDONLY.union(MountFlags::NOSUID).union(MountFlags::NODEV);

/// All trees, mounted read-only for this process. A bind mount inherits the flags of its source, in
/// every namespace that it propagates to, whereas a later remount would change ours alone.
pub struct ReadOnlyView {
    path: PathBuf,
    empty: PathBuf,
}

impl ReadOnlyView {
    pub fn mount(layout: &TreeLayout) -> Result<Self> {
        let view = Self { path: layout.view.clone(), empty: layout.empty.clone() };
        // Outside a container, a killed agent's view is still there.
        view.detach();
        mount::mount_bind(&layout.trees, &view.path)
            .and_then(|()| mount::mount_change(&view.path, MountPropagationFlags::PRIVATE))
            .and_then(|()| mount::mount_remount(&view.path, MountFlags::BIND | RESTRICTIONS, ""))
            .at("mount", &view.path)
            .map_err(|error| error.hint("run the agent as root, in a privileged container"))?;
        Ok(view)
    }

    /// `is_read_only` says that the container runtime will be told so too. Otherwise it may clear a
    /// bind mount's flags, so the pod gets an overlay without an upper layer, which cannot be written
    /// however it is remounted.
    pub fn mount_tree(&self, id: TreeId, target: &Path, is_read_only: bool) -> Result<()> {
        let name = Path::new(&id.0.hex()).join(FILES);
        let files = self.path.join(&name);
        let overlay = || {
            // By descriptor, since commas and colons in a path would split the option.
            let layers = [File::open(&files)?, File::open(&self.empty)?];
            let paths = layers.each_ref().map(|it| format!("/proc/self/fd/{}", it.as_raw_fd()));
            let options = CString::new(format!("lowerdir={}", paths.join(":")))?;
            io::Result::Ok(mount::mount(&name, target, "overlay", RESTRICTIONS, &*options)?)
        };
        match is_read_only {
            true => mount::mount_bind(&files, target).at("mount", target),
            false => overlay()
                .at("mount", target)
                .map_err(|error| error.hint("set readOnly: true on the pod's volume")),
        }
    }

    fn detach(&self) {
        while mount::unmount(&self.path, UnmountFlags::DETACH).is_ok() {}
    }
}

impl Drop for ReadOnlyView {
    fn drop(&mut self) {
        self.detach();
    }
}

/// Succeeds once nothing is mounted at `target`.
pub fn unmount(target: &Path) -> Result<()> {
    loop {
        match mount::unmount(target, UnmountFlags::NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::INVAL | Errno::NOENT) => return Ok(()),
            Err(error) => return Err(Error::io("unmount", target, &error.into())),
        }
    }
}

/// Whether a tree is mounted at `target`.
pub fn is_mounted(target: &Path) -> Result<bool> {
    let Ok(target) = target.canonicalize() else { return Ok(false) };
    let mut listed = target.to_string_lossy().into_owned();
    for special in ['\\', ' ', '\t', '\n'] {
        listed = listed.replace(special, &format!("\\{:03o}", special as u8));
    }
    Ok(tree_mounts()?.iter().any(|(_, mount_point)| mount_point.as_os_str() == &*listed))
}

/// The trees of which any part is mounted, as a pod's `subPath` is too.
pub fn mounted_trees() -> Result<HashSet<TreeId>> {
    Ok(tree_mounts()?.into_iter().map(|(id, _)| id).collect())
}

fn tree_mounts() -> Result<Vec<(TreeId, PathBuf)>> {
    let table = fs::read(MOUNT_TABLE).at("read", Path::new(MOUNT_TABLE))?;
    let tree_mount = |line: &str| {
        let mount = MountInfo::from_line(line).ok()?;
        let source = mount.mount_source.as_deref().and_then(tree_in);
        Some((source.or_else(|| tree_in(&mount.root))?, mount.mount_point))
    };
    Ok(String::from_utf8_lossy(&table)
        .lines()
        .filter(may_name_tree)
        .filter_map(tree_mount)
        .collect())
}

/// Spares the parsing of a busy node's thousands of other mounts.
fn may_name_tree(line: &&str) -> bool {
    line.contains(FILES)
}

/// The table gives paths from the top of their filesystem, which may lie outside our container.
fn tree_in(path: &str) -> Option<TreeId> {
    let mut pairs = path.split('/').zip(path.split('/').skip(1));
    pairs.find_map(|(name, next)| Digest::from_hex(name).filter(|_| next == FILES)).map(TreeId)
}
