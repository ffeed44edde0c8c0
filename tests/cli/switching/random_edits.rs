//! Chains of switches between trees that differ by random edits.

use std::collections::BTreeMap;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::support::snapshot;

const NAMES: [&str; 4] = ["model.bin", "graphs/decode.bin", "graphs/prefill.bin", "tokens"];

/// A tree that is edited again and again.
struct Lineage {
    rng: StdRng,
    files: BTreeMap<&'static str, Vec<u8>>,
}

impl Lineage {
    fn new(seed: u64) -> Self {
        let files = [(NAMES[0], random(seed, 5 * MIB)), (NAMES[1], random(!seed, 900 * KIB))];
        Self { rng: StdRng::seed_from_u64(seed), files: files.into() }
    }

    /// Three in four are whole blocks.
    fn length(&mut self, most: usize) -> usize {
        let len = self.rng.random_range(0..=most.min(700 * KIB));
        if self.rng.random_ratio(3, 4) { len - len % 4096 } else { len }
    }

    fn edit(&mut self) {
        let names: Vec<_> = self.files.keys().copied().collect();
        let (name, other) =
            (*names.choose(&mut self.rng).unwrap(), *NAMES.choose(&mut self.rng).unwrap());
        let mut file = self.files.remove(name).unwrap();
        let at = self.rng.random_range(0..=file.len());
        let part = at..at + self.length(file.len() - at);
        let new = random(self.rng.random(), self.length(usize::MAX));
        let elsewhere = self.rng.random_range(0..=file.len() - part.len());
        match self.rng.random_range(0..10) {
            0 | 1 => drop(file.splice(at..at, new)),
            2 | 3 => drop(file.drain(part)),
            4 => drop(file.splice(part, new)),
            5 => file[part].fill(0),
            6 => drop(file.splice(at..at, vec![0; new.len()])),
            7 => {
                let moved: Vec<_> = file.drain(part).collect();
                file.splice(elsewhere..elsewhere, moved);
            }
            8 => drop(self.files.insert(other, [&new, &file[part], &file[elsewhere..]].concat())),
            _ => {
                // The two change names.
                let swapped = self.files.insert(other, file).filter(|_| other != name);
                file = swapped.unwrap_or_else(|| self.files[other].clone());
            }
        }
        self.files.insert(name, file);
    }

    /// Pushes the present tree as `a` and the next as `b`, from folders of those names.
    fn step(&mut self, sandbox: &Sandbox) {
        for name in ["a", "b"] {
            if name == "b" {
                (0..self.rng.random_range(1..5)).for_each(|_| self.edit());
            }
            let _ = fs::remove_dir_all(sandbox.path(name));
            self.files
                .iter()
                .for_each(|(path, it)| drop(sandbox.write(format!("{name}/{path}"), it)));
            sandbox.run(&format!("push --ref {name} {name}")).ok();
        }
    }
}

/// Returns how many switches kept the inode of a file.
fn switch_along(sandbox: &Sandbox, seed: u64, steps: usize) -> usize {
    let (mut lineage, mut edited) = (Lineage::new(seed), 0);
    let inodes = |dir: &str| -> Vec<_> {
        let files = crate::support::files_under(&sandbox.path(dir));
        files.iter().map(|file| file.metadata().unwrap().ino()).collect()
    };
    for step in 0..steps {
        println!("seed {seed}, step {step}");
        lineage.step(sandbox);
        if step == 0 {
            sandbox.run("pull a disk/old").ok();
        }
        let copied = sandbox.run("pull --json --no-sync --base-dir disk/old b copy").ok();
        sandbox.run("pull --no-sync --base-dir disk/old b disk/clone").ok();
        sandbox.assert_same("a", "disk/old");

        let before = inodes("disk/old");
        let switched = assert_consumed(sandbox, sandbox.run(CONSUME));
        // Bytes that were moved to a wrong place would be fetched, and hide the fault.
        assert_eq!(switched.stat("read_bytes"), copied.stat("read_bytes"));
        edited += usize::from(inodes("disk/new").iter().any(|it| before.contains(it)));
        for folder in ["copy", "disk/clone"] {
            sandbox.assert_same("b", folder);
            fs::remove_dir_all(sandbox.path(folder)).unwrap();
        }
        // The next step edits the files that this one has.
        sandbox.run("pull --base-dir disk/new --consume-base b disk/old").ok();
    }
    edited
}

#[test]
fn random_edits_are_switched_on_any_filesystem() {
    switch_along(&Sandbox::new(), 1, 4);
}

#[test]
#[ignore = "needs root and mkfs"]
fn random_edits_are_switched_on_ext4_xfs_and_btrfs() {
    on_disk("ext4", |sandbox, _, _| assert!(switch_along(sandbox, 2, 24) > 12));
    on_disk("xfs", |sandbox, _, _| assert_eq!(switch_along(sandbox, 3, 12), 0));
    on_disk("btrfs", |sandbox, _, _| assert_eq!(switch_along(sandbox, 4, 4), 0));
}

/// Kills a switch at each call of each kind in turn. strace counts a thread's calls, so the kill
/// comes when any thread has made that many.
fn kill_at_every_step(sandbox: &Sandbox, seed: u64) {
    let (mut lineage, mut outcomes) = (Lineage::new(seed), BTreeMap::new());
    for call in ["/^rename", "/^unlink", "fallocate", "ioctl", "ftruncate", "pwrite64", "fsync"] {
        lineage.step(sandbox);
        let linked = *lineage.files.keys().find(|it| sandbox.exists(format!("a/{it}"))).unwrap();
        for count in [1, 2, 3, 4, 5, 7, 10, 15] {
            println!("seed {seed}, {call} number {count}");
            sandbox.run("pull --no-sync a disk/old").ok();
            if count % 2 == 0 {
                fs::hard_link(
                    sandbox.path(format!("disk/old/{linked}")),
                    sandbox.path("disk/link"),
                )
                .unwrap();
            }
            let inject = format!("--inject={call}:signal=KILL:when={count}");
            let code = sandbox
                .command(CONSUME)
                .under(&["strace", "-f", "-o", "/dev/null", &inject])
                .run()
                .code;
            assert!(matches!(code, 0 | -9), "exit {code}");
            let is_whole = |source: &str, name: &str| {
                let found = sandbox.exists(name).then(|| snapshot(&sandbox.path(name)));
                assert!(
                    found.as_ref().is_none_or(|it| *it == snapshot(&sandbox.path(source))),
                    "{name}"
                );
                found.is_some()
            };
            *outcomes.entry((is_whole("a", "disk/old"), is_whole("b", "disk/new"))).or_insert(0) +=
                1;

            sandbox.run(CONSUME).ok();
            sandbox.assert_same("b", "disk/new");
            if count % 2 == 0 {
                assert!(sandbox.read("disk/link") == sandbox.read(format!("a/{linked}")));
                fs::remove_file(sandbox.path("disk/link")).unwrap();
            }
            fs::remove_dir_all(sandbox.path("disk/new")).unwrap();
            assert!(sandbox.names_in("disk").iter().all(|name| name == "lost+found"));
            if code == 0 {
                break;
            }
        }
    }
    // Before the base was taken, in between, and after the new tree was published.
    assert_eq!(
        Vec::from_iter(outcomes.into_keys()),
        [(false, false), (false, true), (true, false)]
    );
}

#[test]
#[ignore = "needs root, mkfs and strace"]
fn a_kill_at_any_step_leaves_no_half_tree_and_changes_no_linked_file() {
    on_disk("ext4", |sandbox, _, _| kill_at_every_step(sandbox, 5));
    on_disk("xfs", |sandbox, _, _| kill_at_every_step(sandbox, 6));
}
