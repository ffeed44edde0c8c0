//! Where a symbolic link in a source tree leads.

use std::ffi::OsString;
use std::fs;
use std::path::{Component, Path, PathBuf};

/// As many as Linux follows for one path.
const MAX_HOPS: usize = 40;

/// Whether `link`, which lies `depth` folders below the top of its tree, resolves without ever
/// stepping above that top. Only such a link means the same wherever the tree is put.
pub fn stays_inside(link: &Path, mut depth: usize) -> bool {
    let (Some(folder), Some(name)) = (link.parent(), link.file_name()) else { return false };
    let mut here = folder.to_owned();
    let mut ahead = vec![name.to_owned()];
    let mut hops = 0;
    while let Some(name) = ahead.pop() {
        if name == ".." {
            let Some(above) = depth.checked_sub(1) else { return false };
            depth = above;
            here.pop();
            continue;
        }
        here.push(name);
        let Ok(target) = fs::read_link(&here) else {
            depth += 1;
            continue;
        };
        // A blob's link becomes a file of the tree, so another link may point at it.
        if hops > 0 && is_snapshot_link(&here, &target) {
            return true;
        }
        hops += 1;
        if target.is_absolute() || hops > MAX_HOPS {
            return false;
        }
        here.pop();
        let steps = target.components().filter(|step| *step != Component::CurDir);
        ahead.extend(steps.rev().map(|step| OsString::from(step.as_os_str())));
    }
    true
}

/// Whether this is how a Hugging Face cache keeps a file: a link from somewhere below
/// `snapshots/<revision>` to `blobs/<name>`, where `blobs` is beside `snapshots`.
pub fn is_snapshot_link(link: &Path, target: &Path) -> bool {
    let climbs = target.components().take_while(|step| *step == Component::ParentDir).count();
    let rest: PathBuf = target.components().skip(climbs).collect();
    if climbs < 2 || rest.parent() != Some(Path::new("blobs")) || rest.file_name().is_none() {
        return false;
    }
    let Some(Ok(folder)) = link.parent().map(fs::canonicalize) else { return false };
    folder.ancestors().nth(climbs - 1).is_some_and(|top| top.ends_with("snapshots"))
        && link.is_file()
}
