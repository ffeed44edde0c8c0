//! Filling a folder that cannot be renamed, such as a mount point, one top-level entry at a time.
//!
//! While entries are being moved in or taken out, the next receipt is a journal that names them.
//! Whoever finds it there removes them all, so the folder ends up whole or empty. Nothing is ever
//! removed that a receipt does not name.

use std::fs;
use std::path::Path;

use rustix::fs::CWD;

use super::flush::sync_folder;
use super::paths::{DestinationPaths, Sidecar};
use super::remove::remove_tree;
use super::{modes, receipt};
use crate::error::{Error, IoContext, Kind, Result, Setting};
use crate::format::manifest::{Entry, Manifest, Node};
use crate::text::escaped;
use crate::tree::INTO_PREFIX;

fn top_level(manifest: &Manifest) -> impl Iterator<Item = &Entry> {
    manifest.entries().iter().filter(|entry| !entry.path.contains('/'))
}

/// Refuses a destination that holds anything but entries of `old`.
pub fn check_only_holds(paths: &DestinationPaths, old: Option<&Manifest>) -> Result<()> {
    let is_old = |name: &str| old.is_some_and(|old| old.entry(name).is_some());
    match paths.occupants().at("list", &paths.dest)?.all(|name| name.to_str().is_some_and(is_old)) {
        true => Ok(()),
        false => Err(paths.foreign()),
    }
}

/// Refuses unless `manifest` can be put there, in place of `old` if there is one.
pub fn check(paths: &DestinationPaths, manifest: &Manifest, old: Option<&Manifest>) -> Result<()> {
    check_only_holds(paths, old)?;
    let is_taken = |Entry { path, .. }: &&Entry| {
        path.starts_with(INTO_PREFIX)
            || old.is_none_or(|old| old.entry(path).is_none())
                && paths.dest.join(path).symlink_metadata().is_ok()
    };
    let Some(entry) = top_level(manifest).find(is_taken) else { return Ok(()) };
    let (name, dest) = (escaped(&entry.path), escaped(paths.dest.display()));
    let cause = format!("the artifact holds {name}, a name that is taken in {dest}");
    Err(Error::new(Kind::Exists, cause)
        .adjust(Setting::Include, format!("leave it out with --include '*' --include '!/{name}'")))
}

/// Moves the entries of the staged `tree` in, and makes `new_receipt` the receipt.
pub fn commit(
    paths: &DestinationPaths,
    tree: &Path,
    new_receipt: &Path,
    manifest: &Manifest,
    old: Option<&Manifest>,
    sync: bool,
) -> Result<()> {
    check(paths, manifest, old)?;
    withdraw(paths, old.is_some())?;
    let journal = paths.sidecar(Sidecar::NextReceipt);
    fs::rename(new_receipt, &journal).at("write", &journal)?;
    let move_in = || {
        if sync {
            sync_folder(&paths.dest, tree)?;
        }
        top_level(manifest).try_for_each(|entry| move_entry(entry, tree, &paths.dest))?;
        fs::rename(&journal, paths.sidecar(Sidecar::Receipt)).at("rename", &journal)
    };
    move_in().inspect_err(|_| drop(roll_back(paths)))
}

fn move_entry(entry: &Entry, tree: &Path, dest: &Path) -> Result<()> {
    let (from, to) = (tree.join(&entry.path), dest.join(&entry.path));
    // Moving a folder rewrites its `..`, which takes write permission.
    let read_only = match entry.node {
        Node::Folder { mode } if mode & 0o200 == 0 => Some(mode),
        _ => None,
    };
    let unsealed = read_only.filter(|mode| modes::set(CWD, &from, mode | 0o200).is_ok());
    fs::rename(&from, &to).at("publish", &to)?;
    unsealed.map_or(Ok(()), |mode| modes::set(CWD, &to, mode)).at("set the mode of", &to)
}

/// Removes the receipt, and with `has_tree` all that it names.
pub fn withdraw(paths: &DestinationPaths, has_tree: bool) -> Result<()> {
    let receipt = paths.sidecar(Sidecar::Receipt);
    if !has_tree {
        return remove_tree(&receipt).at("remove", &receipt);
    }
    fs::rename(&receipt, paths.sidecar(Sidecar::NextReceipt)).at("rename", &receipt)?;
    roll_back(paths)
}

/// Removes the entries that the journal names, if there is one, and then the journal.
pub fn roll_back(paths: &DestinationPaths) -> Result<()> {
    let journal = paths.sidecar(Sidecar::NextReceipt);
    if journal.symlink_metadata().is_err() {
        return Ok(());
    }
    if let Some(unfinished) = receipt::read(paths, Sidecar::NextReceipt) {
        for entry in top_level(&unfinished.record.manifest) {
            let path = paths.dest.join(&entry.path);
            remove_tree(&path).at("remove", &path)?;
        }
    }
    fs::remove_file(&journal).at("remove", &journal)
}
