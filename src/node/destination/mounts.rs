//! What the mount table says about a folder.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use procfs_core::process::MountInfo;
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

const TABLE: &str = "/proc/self/mountinfo";

pub fn is_mount_point(folder: &Path) -> bool {
    const ROOT: StatxAttributes = StatxAttributes::MOUNT_ROOT;
    match statx(CWD, folder, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty()) {
        Ok(found) if found.stx_attributes_mask.contains(ROOT) => {
            found.stx_attributes.contains(ROOT)
        }
        // Before Linux 5.8. Device numbers would miss a bind mount, so they are the last resort.
        _ => match (fs::read(TABLE), fs::canonicalize(folder)) {
            (Ok(table), Ok(real)) => lists_mount(&table, &real),
            _ => {
                let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
                device(folder) != device(&folder.join(".."))
            }
        },
    }
}

/// A place where `folder`, or something in it, is bind-mounted. Mounts in other namespaces, such as
/// a container's, cannot be seen.
pub fn mounted_elsewhere(folder: &Path) -> Option<PathBuf> {
    let (mounts, folder) = (parse(&fs::read(TABLE).ok()?), as_listed(&folder.canonicalize().ok()?));
    let above = mounts.iter().filter(|mount| folder.starts_with(&mount.mount_point));
    let home = above.max_by_key(|mount| mount.mount_point.as_os_str().len())?;
    let source = Path::new(&home.root).join(folder.strip_prefix(&home.mount_point).ok()?);
    let is_of_folder = |mount: &&MountInfo| {
        mount.majmin == home.majmin && Path::new(&mount.root).starts_with(&source)
    };
    Some(mounts.iter().find(is_of_folder)?.mount_point.clone())
}

pub(super) fn lists_mount(table: &[u8], folder: &Path) -> bool {
    let folder = as_listed(folder);
    parse(table).iter().any(|mount| mount.mount_point == folder)
}

fn parse(table: &[u8]) -> Vec<MountInfo> {
    let table = String::from_utf8_lossy(table);
    table.lines().filter_map(|line| MountInfo::from_line(line).ok()).collect()
}

/// `path` with the table's octal escapes, which the parser leaves in.
fn as_listed(path: &Path) -> PathBuf {
    let escape = |text: String, c: char| text.replace(c, &format!("\\{:03o}", u32::from(c)));
    ['\\', ' ', '\t', '\n'].into_iter().fold(path.to_string_lossy().into_owned(), escape).into()
}
