//! Listing a source tree, and refusing what an artifact cannot hold before any byte is read.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::links::{is_snapshot_link, stays_inside};
use super::source::{SourceFile, SourceTree, absent_is_invalid};
use crate::digest::FileHash;
use crate::error::{Error, IoContext, Result};
use crate::format::manifest::{
    Entry, MAX_ENTRIES, MAX_PATH_BYTES, MAX_TOTAL_BYTES, Node, check_entries, dangling_link,
};
use crate::text::{counted, escaped};

const LEAVE_OUT: &str = "remove it, or leave it out with --exclude";
const SPLIT: &str = "leave some out with --exclude, or push the tree as several artifacts";

#[derive(Clone, Debug, Default)]
pub struct ScanOptions {
    /// Patterns in gitignore syntax.
    pub excludes: Vec<String>,
    /// Store what a link that leaves the tree points to. Links that stay inside remain links.
    pub follow_symlinks: bool,
    pub normalize_modes: bool,
}

struct ScannedFolder {
    /// Empty for the root.
    path: String,
    identity: (u64, u64),
    parent: Option<usize>,
    /// How far below the root, or below the nearest link that was followed to get here.
    depth: usize,
}

struct Scan<'a> {
    root: &'a Path,
    options: &'a ScanOptions,
    excludes: Gitignore,
    excluded: usize,
    /// The patterns that have not left anything out yet.
    idle_excludes: Vec<&'a String>,
    folders: Vec<ScannedFolder>,
    found: Vec<(Entry, Option<SourceFile>)>,
    bytes: u64,
}

pub fn scan(root: &Path, options: &ScanOptions) -> Result<SourceTree> {
    let excludes = compile(&options.excludes)?;
    let top = fs::metadata(root).at("read", root).map_err(absent_is_invalid)?;
    if !top.is_dir() {
        return Err(refusal(root, "is not a folder", "name the folder that holds the files"));
    }
    let identity = (top.dev(), top.ino());
    let folders = vec![ScannedFolder { path: String::new(), identity, parent: None, depth: 0 }];
    let mut scan = Scan {
        root,
        options,
        excludes,
        excluded: 0,
        idle_excludes: options
            .excludes
            .iter()
            .filter(|pattern| !pattern.starts_with('!'))
            .collect(),
        folders,
        found: Vec::new(),
        bytes: 0,
    };
    let mut next = 0;
    while next < scan.folders.len() {
        scan.list(next)?;
        next += 1;
    }
    scan.finish()
}

impl ScanOptions {
    /// Whether a folder at this path within a tree would be left out.
    pub fn excludes_folder(&self, path: &Path) -> Result<bool> {
        Ok(compile(&self.excludes)?.matched_path_or_any_parents(path, true).is_ignore())
    }
}

impl Scan<'_> {
    fn list(&mut self, folder: usize) -> Result<()> {
        let inside = PathBuf::from(&self.folders[folder].path);
        let on_disk = self.root.join(&inside);
        let listing = fs::read_dir(&on_disk).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let mut children = listing.at("list", &on_disk)?;
        // Sorted, so that a tree with several faults is always refused for the same one.
        children.sort_by_cached_key(fs::DirEntry::file_name);
        for child in children {
            let (path, on_disk) = (inside.join(child.file_name()), child.path());
            let is_folder = child.file_type().at("read", &on_disk)?.is_dir();
            if !self.leaves_out(&path, is_folder) {
                self.add(folder, path, child.metadata().at("read", &on_disk)?)?;
            }
        }
        Ok(())
    }

    fn leaves_out(&mut self, path: &Path, is_folder: bool) -> bool {
        let Match::Ignore(pattern) = self.excludes.matched(path, is_folder) else { return false };
        tracing::debug!("left out {}", escaped(path.display()));
        self.excluded += 1;
        self.idle_excludes.retain(|idle| idle.trim_end() != pattern.original().trim_end());
        true
    }

    fn add(&mut self, parent: usize, path: PathBuf, mut found: Metadata) -> Result<()> {
        let on_disk = self.root.join(&path);
        let mut depth = self.folders[parent].depth + 1;
        if found.is_symlink() {
            let target = fs::read_link(&on_disk).at("read the link", &on_disk)?;
            found = resolve(&on_disk, &target)?;
            if stays_inside(&on_disk, depth - 1) {
                let target = text(&target, &on_disk)?;
                return self.keep(text(&path, &on_disk)?, Node::Link { target }, None);
            }
            if found.is_dir() && self.leaves_out(&path, true) {
                return Ok(());
            }
            if !self.options.follow_symlinks && !is_snapshot_link(&on_disk, &target) {
                let how = if target.is_absolute() { "is absolute" } else { "leaves the tree" };
                let fault = format!("is a link to {}, which {how}", escaped(target.display()));
                let hint = "pass --follow-symlinks to store what it points to, or --exclude it";
                return Err(refusal(&on_disk, &fault, hint));
            }
            depth = 0;
        }

        let path = text(&path, &on_disk)?;
        let mode = match (self.options.normalize_modes, found.mode() & 0o777) {
            (false, mode) => mode,
            (true, mode) if found.is_dir() || mode & 0o111 != 0 => 0o755,
            (true, _) => 0o644,
        };
        if found.is_dir() {
            let identity = (found.dev(), found.ino());
            let mut above = std::iter::successors(Some(parent), |&at| self.folders[at].parent);
            if above.any(|at| self.folders[at].identity == identity) {
                let fault = "loops back to a folder that holds it";
                return Err(refusal(&on_disk, fault, "remove the link, or --exclude it"));
            }
            self.folders.push(ScannedFolder {
                path: path.clone(),
                identity,
                parent: Some(parent),
                depth,
            });
            self.keep(path, Node::Folder { mode }, None)
        } else if found.is_file() {
            self.bytes = self.bytes.saturating_add(found.len());
            let node = Node::File { mode, size: found.len(), hash: FileHash([0; 32]) };
            self.keep(path, node, Some(SourceFile::new(on_disk, &found)))
        } else {
            let kind = match found.file_type() {
                kind if kind.is_fifo() => "a named pipe",
                kind if kind.is_socket() => "a socket",
                _ => "a device",
            };
            Err(refusal(&on_disk, &format!("is {kind}, which an artifact cannot hold"), LEAVE_OUT))
        }
    }

    fn keep(&mut self, path: String, node: Node, file: Option<SourceFile>) -> Result<()> {
        if path.len() > MAX_PATH_BYTES {
            let fault = format!("is more than {MAX_PATH_BYTES} bytes below the top of the tree");
            return Err(refusal(&self.root.join(path), &fault, "shorten its path"));
        }
        if self.found.len() == MAX_ENTRIES {
            let fault = format!("holds more than {MAX_ENTRIES} files, folders and links");
            return Err(refusal(self.root, &fault, SPLIT));
        }
        if self.bytes > MAX_TOTAL_BYTES {
            let fault = format!("takes the tree past {} TiB", MAX_TOTAL_BYTES >> 40);
            return Err(refusal(&self.root.join(path), &fault, SPLIT));
        }
        self.found.push((Entry { path, node }, file));
        Ok(())
    }

    fn finish(mut self) -> Result<SourceTree> {
        if self.found.is_empty() {
            return Err(match self.excluded {
                0 => refusal(self.root, "is empty", "name the folder that holds the files"),
                _ => refusal(self.root, "is empty after --exclude", "exclude less"),
            });
        }
        self.found.sort_by(|a, b| a.0.path.cmp(&b.0.path));
        let (entries, files): (Vec<_>, Vec<_>) = self.found.into_iter().unzip();
        // Every link resolved on disk, so one that no longer does has lost its target to a pattern.
        if let Some((path, target)) = dangling_link(&entries).filter(|_| self.excluded > 0) {
            let fault = format!("is a link to {}, which --exclude leaves out", escaped(target));
            let hint = "exclude the link too, or keep its target";
            return Err(refusal(&self.root.join(path), &fault, hint));
        }
        check_entries(&entries).map_err(|fault| {
            Error::invalid(fault).about(escaped(self.root.display())).hint(LEAVE_OUT)
        })?;
        if self.excluded > 0 {
            tracing::info!("--exclude left out {}", counted(self.excluded, "path"));
        }
        for pattern in self.idle_excludes {
            tracing::info!(
                "--exclude '{}' left out nothing; patterns start at the top of the tree",
                escaped(pattern)
            );
        }
        warn_of_private(&entries);
        Ok(SourceTree { files: files.into_iter().flatten().collect(), entries })
    }
}

fn compile(patterns: &[String]) -> Result<Gitignore> {
    let refused = |error: ignore::Error| {
        Error::invalid(format!("--exclude is refused: {}", escaped(error)))
            .hint("write a gitignore pattern, such as '*.log' or '/tmp/'")
    };
    let mut builder = GitignoreBuilder::new(".");
    for pattern in patterns {
        // Shells complete paths as ./name, which in a gitignore file would match nothing.
        let anchored = pattern.strip_prefix('.').filter(|rest| rest.starts_with('/'));
        builder.add_line(None, anchored.unwrap_or(pattern)).map_err(refused)?;
    }
    builder.build().map_err(refused)
}

fn resolve(link: &Path, target: &Path) -> Result<Metadata> {
    fs::metadata(link).map_err(|error| {
        let fault = match error.raw_os_error() {
            Some(libc::ELOOP) => "loops",
            Some(libc::ENOENT | libc::ENOTDIR) => "does not exist",
            _ => return Error::io("follow the link", link, &error),
        };
        refusal(
            link,
            &format!("is a link to {}, which {fault}", escaped(target.display())),
            LEAVE_OUT,
        )
    })
}

fn text(path: &Path, on_disk: &Path) -> Result<String> {
    path.to_str().map(str::to_owned).ok_or_else(|| {
        let fault = format!("uses a name that is not UTF-8, {path:?}");
        refusal(on_disk, &fault, "rename it, or leave it out with --exclude")
    })
}

fn refusal(path: &Path, fault: &str, hint: &str) -> Error {
    Error::invalid(format!("{} {fault}", escaped(path.display()))).hint(hint)
}

/// The engine usually runs under another UID than the one that prepares its files.
fn warn_of_private(entries: &[Entry]) {
    let mut private = entries.iter().filter_map(|entry| Some((entry, private_mode(&entry.node)?)));
    let Some((first, mode)) = private.next() else { return };
    let more = match private.count() {
        0 => String::new(),
        more => format!(" and {more} more"),
    };
    tracing::warn!(
        "other users cannot read {} (mode {mode:04o}){more}, here or where it is delivered; \
         pass --normalize-modes to store 0644 and 0755",
        escaped(&first.path)
    );
}

/// The mode, if it keeps other users out.
pub fn private_mode(node: &Node) -> Option<u32> {
    match *node {
        Node::File { mode, .. } if mode & 0o004 == 0 => Some(mode),
        Node::Folder { mode } if mode & 0o005 != 0o005 => Some(mode),
        _ => None,
    }
}
