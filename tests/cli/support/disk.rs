//! Real filesystems on loop devices. They need root, and their `mkfs`.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use super::Sandbox;

/// It is gone when the mounts of [`super::with_mounts`] are.
pub struct Disk(PathBuf);

impl Disk {
    /// Mounts a new filesystem of some 300 MB, such as `xfs`, at the sandbox's folder `name`.
    pub fn mount(sandbox: &Sandbox, mount: &dyn Fn(&str), kind: &str, name: &str) -> Self {
        let image = sandbox.write(format!("{name}.img"), "");
        File::create(&image).unwrap().set_len(320 << 20).unwrap();
        let mut mkfs = Command::new(format!("mkfs.{kind}"));
        if kind == "ext4" {
            // As on a large disk, and with no writes of its own in the background.
            mkfs.args(["-b", "4096", "-m", "0", "-E", "lazy_itable_init=0,lazy_journal_init=0"]);
        }
        let made = mkfs.arg("-q").arg(&image).output().unwrap();
        assert!(made.status.success(), "{made:?}");
        let folder = sandbox.mkdir(name, 0o755);
        mount(&format!("-o loop {name}.img {name}"));
        Self(folder)
    }

    /// What the device is sent for `work`, the filesystem's own records included. Not on btrfs.
    pub fn bytes_written_by(&self, work: impl FnOnce()) -> u64 {
        let device = self.0.metadata().unwrap().dev();
        let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
        let so_far = || {
            rustix::fs::syncfs(File::open(&self.0).unwrap()).unwrap();
            let counts =
                fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat")).unwrap();
            512 * counts.split_whitespace().nth(6).unwrap().parse::<u64>().unwrap()
        };
        let before = so_far();
        work();
        so_far() - before
    }
}
