//! One process at a time for each destination.
//!
//! The kernel holds the lock, so it ends with its holder and no PID is ever judged. The file is
//! never removed: a waiter that has it open would lock another file than the next to arrive.

use std::fs::{File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::paths::{DestinationPaths, Sidecar, unwritable};
use crate::disk;
use crate::error::{Error, IoContext, Kind, Result, Setting};
use crate::text::escaped;

const POLL: Duration = Duration::from_millis(25);

pub struct Lock {
    _held: File,
}

pub fn open(paths: &DestinationPaths) -> Result<File> {
    let path = paths.sidecar(Sidecar::Lock);
    let mut options = File::options();
    options.read(true).mode(0o644).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK);
    match options.clone().write(true).create_new(true).open(&path) {
        Ok(file) => {
            // Past the umask, so that other users can wait for it. Some filesystems have no modes.
            let _ = file.set_permissions(Permissions::from_mode(0o644));
            Ok(file)
        }
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            // Only NFS needs the file open for writing, and another user's may not allow it.
            let writable = options.clone().write(true).open(&path);
            writable.or_else(|_| options.open(&path)).at("open the lock", &path)
        }
        Err(error) => Err(unwritable(&paths.parent, &error)),
    }
}

impl Lock {
    pub async fn take(file: File, paths: &DestinationPaths, timeout: Duration) -> Result<Self> {
        let started = Instant::now();
        let (dest, limit) = (escaped(paths.dest.display()), humantime::format_duration(timeout));
        let mut announced = false;
        while !disk::try_lock(&file).at("lock", &paths.sidecar(Sidecar::Lock))? {
            let left = timeout.saturating_sub(started.elapsed());
            if left.is_zero() {
                let cause = format!("another process is still preparing {dest} after {limit}");
                return Err(Error::new(Kind::Busy, cause).adjust(
                    Setting::Destination,
                    "let it finish, stop it, or raise --lock-timeout",
                ));
            }
            if !std::mem::replace(&mut announced, true) {
                tracing::info!(
                    "waiting up to {limit} for another process that is preparing {dest}"
                );
            }
            sleep(POLL.min(left)).await;
        }
        Ok(Self { _held: file })
    }
}
