//! Removing a tree, whatever its modes, and nothing beyond it.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use super::paths::is_mount_point;

/// Threads of a cancelled run may add an entry or close a folder while it is being emptied.
const ATTEMPTS: usize = 16;

/// Follows no link and enters no mount. A path that is absent counts as removed.
pub fn remove_tree(top: &Path) -> io::Result<()> {
    let mut outcome = Ok(());
    for _ in 0..ATTEMPTS {
        outcome = attempt(top);
        if top.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            return Ok(());
        }
    }
    outcome
}

fn attempt(top: &Path) -> io::Result<()> {
    if !top.symlink_metadata()?.is_dir() {
        return fs::remove_file(top);
    }
    let us = rustix::process::geteuid().as_raw();
    let mut ahead = vec![top.to_owned()];
    while let Some(folder) = ahead.pop() {
        if is_mount_point(&folder) {
            return Err(io::Error::other("something is mounted inside it"));
        }
        let found = folder.symlink_metadata()?;
        if found.is_dir() && found.uid() == us && found.mode() & 0o700 != 0o700 {
            fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
        }
        for child in fs::read_dir(&folder)? {
            let child = child?;
            if child.file_type()?.is_dir() {
                ahead.push(child.path());
            }
        }
    }
    // This works by descriptors, so a folder that is swapped for a link cannot lead it astray.
    fs::remove_dir_all(top)
}
