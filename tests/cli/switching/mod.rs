//! Switching to a variant by moving extents: clones, and `--consume-base`.

mod guards;
mod random_edits;

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::{Disk, Outcome, Sandbox, random, with_mounts};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const CONSUME: &str = "pull --json --base-dir disk/old --consume-base b disk/new";

/// Pushes `a`, with a model of `len` bytes, and `b`, in which all but its start lies `shift` later.
fn push_variants(sandbox: &Sandbox, len: usize, shift: usize) {
    let model = random(1, len);
    let (start, rest) = model.split_at(300 * KIB + 5);
    for (name, inserted) in [("a", Vec::new()), ("b", random(2, shift))] {
        sandbox.write(format!("{name}/graphs/model.bin"), [start, &inserted, rest].concat());
        sandbox.write(format!("{name}/name.txt"), name);
        sandbox.run(&format!("push --ref {name} {name}")).ok();
    }
}

/// `a` is published at `disk/old`, on whatever filesystem the tests run on.
fn with_old_tree() -> Sandbox {
    let sandbox = Sandbox::new();
    push_variants(&sandbox, 2 * MIB, 64 * KIB);
    sandbox.run("pull a disk/old").ok();
    sandbox
}

fn on_disk(kind: &str, work: impl FnOnce(&Sandbox, &Disk, &dyn Fn(&str)) + Send) {
    let sandbox = Sandbox::new();
    with_mounts(&sandbox, |mount| {
        work(&sandbox, &Disk::mount(&sandbox, mount, kind, "disk"), mount)
    });
}

#[track_caller]
fn assert_consumed(sandbox: &Sandbox, outcome: Outcome) -> Outcome {
    let outcome = outcome.ok();
    assert_eq!(outcome.json()["base_consumed"], true, "{outcome}");
    assert!(!sandbox.exists("disk/old") && !sandbox.exists("disk/.old.onggi-receipt"));
    assert!(!sandbox.exists("disk/.new.onggi-staging"));
    sandbox.assert_same("b", "disk/new");
    outcome
}

#[test]
fn the_base_is_gone_and_the_same_command_can_run_again() {
    let sandbox = with_old_tree();
    let switched = assert_consumed(&sandbox, sandbox.run(CONSUME));
    assert!(switched.stat("base_bytes") > (2 * MIB - 100 * KIB) as u64);
    assert_eq!(sandbox.run(CONSUME).ok().json()["base_consumed"], false);
    sandbox.run("verify --dir disk/new b").ok();
    let plain = sandbox.run("pull --json --base-dir disk/new a disk/old").ok();
    assert!(plain.json().get("base_consumed").is_none());
}

#[test]
fn a_destination_can_be_its_own_base() {
    let sandbox = with_old_tree();
    let switch = "pull --json --base-dir disk/old --consume-base b disk/old";
    sandbox.run(switch).fails("exists").says("--replace");
    sandbox.assert_same("a", "disk/old");
    assert_eq!(sandbox.run(&format!("{switch} --replace")).ok().json()["base_consumed"], true);
    sandbox.assert_same("b", "disk/old");
    assert_eq!(sandbox.names_in("disk"), ["old"]);
}

#[test]
fn a_subset_and_a_destination_that_is_filled_in_place_can_consume_a_base() {
    let sandbox = with_old_tree();
    let switched = sandbox.run(&format!("{CONSUME} --into --include /graphs/")).ok();
    assert_eq!(switched.json()["base_consumed"], true);
    sandbox.assert_same("b/graphs", "disk/new/graphs");
    assert!(!sandbox.exists("disk/new/name.txt"));
}

#[test]
#[ignore = "needs root and mkfs"]
fn a_switch_writes_little_more_than_what_is_new() {
    for (kind, flags) in [("ext4", "--consume-base"), ("xfs", "--consume-base"), ("xfs", "")] {
        on_disk(kind, |sandbox, disk, _| {
            push_variants(sandbox, 40 * MIB, 256 * KIB);
            sandbox.run("pull a disk/old").ok();
            let switch = format!("pull --base-dir disk/old {flags} b disk/new");
            let written = disk.bytes_written_by(|| drop(sandbox.run(&switch).ok()));
            assert!(written < 2 * MIB as u64, "{written} bytes on {kind}");
            sandbox.assert_same("b", "disk/new");
            if flags.is_empty() {
                sandbox.assert_same("a", "disk/old");
                let replace = "pull --replace a disk/new";
                assert!(disk.bytes_written_by(|| drop(sandbox.run(replace).ok())) < 2 * MIB as u64);
                sandbox.assert_same("a", "disk/new");
            }
        });
    }
}

#[test]
#[ignore = "needs root and mkfs"]
fn a_volume_with_room_for_one_tree_is_switched_or_keeps_the_old_one() {
    for kind in ["ext4", "xfs"] {
        on_disk(kind, |sandbox, _, _| {
            push_variants(sandbox, 20 * MIB, 1001);
            sandbox.run("pull a disk/old").ok();
            let found = rustix::fs::statvfs(sandbox.path("disk")).unwrap();
            let filler = fs::File::create(sandbox.path("disk/filler")).unwrap();
            let len = found.f_bavail * found.f_frsize - 10 * MIB as u64;
            rustix::fs::fallocate(&filler, rustix::fs::FallocateFlags::empty(), 0, len).unwrap();

            sandbox.run(CONSUME).fails("no_space");
            sandbox.assert_same("a", "disk/old");
            push_variants(sandbox, 20 * MIB, 4 * KIB);
            assert_consumed(sandbox, sandbox.run(CONSUME));
        });
    }
}

#[test]
#[ignore = "needs root and mkfs"]
fn moved_bytes_are_hashed_and_damage_among_them_is_repaired() {
    for kind in ["ext4", "xfs", "btrfs"] {
        on_disk(kind, |sandbox, _, _| {
            push_variants(sandbox, 13 * MIB, 8 * KIB);
            sandbox.run("pull a disk/old").ok();
            let mut model = sandbox.read("disk/old/graphs/model.bin");
            model[6 * MIB] ^= 1;
            let path = sandbox.write("disk/old/graphs/model.bin", model);
            let inode = path.metadata().unwrap().ino();
            let read = assert_consumed(sandbox, sandbox.run(CONSUME)).stat("read_bytes");
            assert!((4 * MIB..5 * MIB).contains(&(read as usize)), "{read} bytes on {kind}");
            let is_edited = sandbox.metadata("disk/new/graphs/model.bin").ino() == inode;
            assert_eq!(is_edited, kind == "ext4");
        });
    }
}
