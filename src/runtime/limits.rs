//! How much to do at once, from the CPU and memory that the container is given.

use std::fs;
use std::path::Path;

use procfs_core::{FromBufRead, ProcessCGroups};

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Threads in the CPU pool.
    pub threads: usize,
    /// Requests to the store or to peers that are under way at once.
    pub connections: usize,
    /// Concurrent reads from a low-latency store, such as a folder. More would only fill buffers.
    pub near_streams: usize,
    /// The cgroup's memory limit, towards which the page cache counts.
    pub memory: Option<u64>,
}

impl Limits {
    /// `workers` is the `--workers` flag, which sets the connections and caps the threads.
    pub fn detect(workers: Option<usize>) -> Self {
        // The standard library already heeds the CPU quota and the affinity mask.
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let own_groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let mut limits = Self::of(cores, memory_limit(Path::new("/sys/fs/cgroup"), &own_groups));
        if let Some(workers) = workers {
            (limits.connections, limits.near_streams) = (workers, workers);
            limits.threads = limits.threads.min(workers);
        }
        limits
    }

    pub fn of(cores: usize, memory: Option<u64>) -> Self {
        let affordable = |each: u64| memory.map_or(usize::MAX, |limit| (limit / each) as usize);
        let connections = (cores * 4).clamp(24, 64).min(affordable(12 * MIB)).max(2);
        Self {
            threads: cores.min(16).min(affordable(32 * MIB)).max(1),
            connections,
            near_streams: (cores * 4).max(8).min(connections),
            memory,
        }
    }

    /// `wanted` bytes, capped at the memory limit divided by `share`.
    pub fn budget(&self, wanted: u64, share: u64) -> u64 {
        self.memory.map_or(wanted, |limit| wanted.min(limit / share))
    }
}

/// The lowest limit on our cgroup or any above it, in either cgroup version.
fn memory_limit(mount: &Path, own_groups: &str) -> Option<u64> {
    // Version 1 writes "no limit" as a number near the largest it can hold.
    const UNLIMITED: u64 = 1 << 60;
    let mut limits = Vec::new();
    for group in ProcessCGroups::from_buf_read(own_groups.as_bytes()).ok()? {
        let (root, files): (_, &[&str]) = match &group.controllers[..] {
            [] => (mount.to_owned(), &["memory.max", "memory.high"]),
            [only] if only == "memory" => (mount.join("memory"), &["memory.limit_in_bytes"]),
            _ => continue,
        };
        for folder in Path::new(group.pathname.trim_start_matches('/')).ancestors() {
            let values = files.iter().map(|file| fs::read_to_string(root.join(folder).join(file)));
            limits.extend(values.filter_map(|text| text.ok()?.trim().parse::<u64>().ok()));
        }
    }
    limits.into_iter().min().filter(|&limit| limit < UNLIMITED)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_us_counts_in_both_cgroup_versions() {
        let mount = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("pod/memory.max", "1000\n"),
            ("pod/app/memory.max", "max\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/job/memory.limit_in_bytes", "2000\n"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        assert_eq!(memory_limit(mount.path(), "0::/pod/app\n"), Some(1000));
        assert_eq!(memory_limit(mount.path(), "3:cpu:/pod\n4:memory:/job\n"), Some(2000));
        assert_eq!(memory_limit(mount.path(), "4:memory:/\n"), None);
    }

    #[test]
    fn a_small_container_does_less_at_once() {
        let (small, large) = (Limits::of(64, Some(128 * MIB)), Limits::of(64, None));
        assert_eq!((small.threads, small.connections), (4, 10));
        assert_eq!((large.threads, large.connections), (16, 64));
    }
}
