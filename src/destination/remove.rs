//! Removing a tree, whatever its modes, and nothing beyond it.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use super::place::is_mount_point;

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

/// Removes all that it can, and reports the first failure.
fn attempt(top: &Path) -> io::Result<()> {
    if !top.symlink_metadata()?.is_dir() {
        return fs::remove_file(top);
    }
    let mut outcome = Ok(());
    let mut folders = vec![top.to_owned()];
    let mut next = 0;
    while let Some(folder) = folders.get(next).cloned() {
        next += 1;
        let mut empty = || {
            if is_mount_point(&folder) {
                return Err(io::Error::other("something is mounted inside it"));
            }
            if folder.symlink_metadata()?.mode() & 0o700 != 0o700 {
                fs::set_permissions(&folder, Permissions::from_mode(0o700))?;
            }
            let mut outcome = Ok(());
            for child in fs::read_dir(&folder)? {
                let child = child?;
                if child.file_type()?.is_dir() {
                    folders.push(child.path());
                } else {
                    outcome = outcome.and(fs::remove_file(child.path()));
                }
            }
            outcome
        };
        outcome = outcome.and(empty());
    }
    folders.iter().rev().map(fs::remove_dir).fold(outcome, Result::and)
}
