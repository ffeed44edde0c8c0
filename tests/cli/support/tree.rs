//! Looking at folders without the code under test.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::kernel::with_own_descriptors;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Node {
    Folder { mode: u32 },
    File { mode: u32, size: u64, hash: blake3::Hash },
    Link(PathBuf),
}

fn walk(root: &Path) -> Vec<(PathBuf, fs::Metadata)> {
    let mut found = Vec::new();
    for entry in fs::read_dir(root).unwrap_or_else(|e| panic!("{}: {e}", root.display())) {
        let entry = entry.unwrap();
        // A running process may remove what was just listed.
        let Ok(metadata) = entry.metadata() else { continue };
        if metadata.is_dir() {
            found.extend(walk(&entry.path()));
        }
        found.push((entry.path(), metadata));
    }
    found
}

/// Everything under `root`, by relative path.
pub fn snapshot(root: &Path) -> BTreeMap<PathBuf, Node> {
    let describe = |(path, metadata): (PathBuf, fs::Metadata)| {
        let mode = metadata.permissions().mode() & 0o7777;
        let node = if metadata.is_symlink() {
            Node::Link(fs::read_link(&path).unwrap())
        } else if metadata.is_dir() {
            Node::Folder { mode }
        } else {
            let file = fs::File::open(&path).unwrap();
            let hash = blake3::Hasher::new().update_reader(file).unwrap().finalize();
            Node::File { mode, size: metadata.len(), hash }
        };
        (path.strip_prefix(root).unwrap().to_owned(), node)
    };
    with_own_descriptors(|| walk(root).into_iter().map(describe).collect())
}

/// Compares paths, bytes, modes and link targets.
#[track_caller]
pub fn assert_same_tree(expected: &Path, actual: &Path) {
    let (expected, actual) = (snapshot(expected), snapshot(actual));
    for path in expected.keys().chain(actual.keys()) {
        assert_eq!(expected.get(path), actual.get(path), "at {}", path.display());
    }
}

/// The regular files under `root`, sorted.
pub fn files_under(root: &Path) -> Vec<PathBuf> {
    let files = walk(root).into_iter().filter(|(_, metadata)| metadata.is_file());
    let mut paths: Vec<_> = files.map(|(path, _)| path).collect();
    paths.sort();
    paths
}

/// The bytes in all regular files under `root`.
pub fn size_of_tree(root: &Path) -> u64 {
    walk(root).iter().filter(|(_, it)| it.is_file()).map(|(_, file)| file.len()).sum()
}
