//! A cache and destinations that share a small disk.

use super::*;
use crate::support::{Request, Scene, wait_until, with_mounts};

fn on_tmpfs(sandbox: &Sandbox, options: &str, work: impl FnOnce() + Send) {
    sandbox.mkdir("volume", 0o755);
    with_mounts(sandbox, |mount| {
        mount(&format!("-t tmpfs -o {options} tmpfs volume"));
        work();
    });
}

/// In bytes and in inodes.
fn free(sandbox: &Sandbox) -> (usize, u64) {
    let found = rustix::fs::statvfs(sandbox.path("volume")).unwrap();
    ((found.f_bavail * found.f_frsize) as usize, found.f_favail)
}

fn prefetches_all(sandbox: &Sandbox, words: &str) -> bool {
    sandbox.run(&format!("prefetch --json --cache volume/cache {words}")).ok().json()["complete"]
        == true
}

#[test]
#[ignore = "needs root"]
fn two_pulls_that_fit_without_a_cache_fit_with_one() {
    let scene = Scene::empty();
    push_files(&scene, "a", 1, 30, 2 * MIB);
    push_files(&scene, "b", 2, 30, 2 * MIB);
    let pull =
        |name| scene.spawn(&format!("pull --no-sync --cache volume/cache {name} volume/{name}"));
    let check = |pulls: [crate::support::Child; 2]| {
        for (pull, name) in pulls.into_iter().zip(["a", "b"]) {
            pull.wait().ok();
            scene.assert_same(name, &format!("volume/{name}"));
        }
    };
    on_tmpfs(&scene, "size=160m", || {
        // Both have measured the disk before either writes to it.
        let gate = scene.proxy.hold(Request::is_pack_read);
        let pulls = ["a", "b"].map(pull);
        let pins = scene.path("volume/cache/v1/pins");
        wait_until("both are fetching", || pins.read_dir().is_ok_and(|pins| pins.count() == 2));
        gate.release();
        check(pulls);
    });
    scene.proxy.heal();
    on_tmpfs(&scene, "size=160m", || {
        // The first is nearly done, and has pinned what fills the disk, when the second starts.
        scene.run("prefetch --cache volume/cache a").ok();
        scene.write("a/late", "late");
        scene.run("push --ref a a").ok();
        let (first, gate) =
            scene.paused(scene.command("pull --no-sync --cache volume/cache a volume/a"));
        wait_until("too little is free", || free(&scene).0 < 50 * MIB);
        let mut second = pull("b");
        wait_until("the second ends", || !second.is_running());
        gate.release();
        check([first, second]);
    });
}

#[test]
#[ignore = "needs root"]
fn a_cache_gives_up_its_inodes_and_errors_say_what_is_short() {
    let sandbox = Sandbox::new();
    push_files(&sandbox, "cached", 1, 1, 20 * MIB);
    push_files(&sandbox, "many", 2, 40, 100 << 10);
    push_files(&sandbox, "too-many", 3, 100, 10);
    on_tmpfs(&sandbox, "size=100m,nr_inodes=70", || {
        assert!(!prefetches_all(&sandbox, "cached") && free(&sandbox).1 < 10);
        let pull =
            |name| sandbox.run(&format!("pull --json --cache volume/cache {name} volume/out"));
        pull("too-many").fails("no_space").says("inodes").never_says("bytes (");
        pull("many").ok();
        sandbox.assert_same("many", "volume/out");
    });
}

#[test]
#[ignore = "needs root"]
fn inodes_that_run_out_during_the_download_are_named() {
    let scene = Scene::with_variants();
    on_tmpfs(&scene, "nr_inodes=20", || {
        let (pull, gate) = scene.paused(scene.command("pull --json a volume/out"));
        (0..free(&scene).1).for_each(|n| drop(scene.write(format!("volume/{n}"), "")));
        gate.release();
        pull.wait().fails("no_space").says("inodes").never_says("bytes (");
    });
}

#[test]
#[ignore = "needs root"]
fn the_floor_is_kept_in_bytes_and_inodes_by_evicting_the_oldest() {
    let sandbox = Sandbox::new();
    for (seed, name) in [(1, "a"), (2, "b"), (3, "c")] {
        push_files(&sandbox, name, seed, 1, 4 * MIB);
    }
    push_files(&sandbox, "large", 4, 1, 16 * MIB);
    let fetched = |name| {
        sandbox.run(&format!("prefetch --json --cache volume/cache {name}")).ok().stat("read_bytes")
            > 0
    };
    on_tmpfs(&sandbox, "size=20m", || {
        for words in ["50% a", "50% b", "10MiB c"] {
            assert!(prefetches_all(&sandbox, &format!("--cache-min-free {words}")));
            assert!(free(&sandbox).0 >= 10 * MIB);
        }
        assert_eq!(["b", "c", "a"].map(fetched), [false, false, true]);
        sandbox.run("cache prune --cache volume/cache --cache-min-free 70%").ok();
        assert!((14 * MIB..16 * MIB).contains(&free(&sandbox).0));

        sandbox.set_env("ONGGI_CACHE_MIN_FREE", "50%");
        assert!(!prefetches_all(&sandbox, "large") && free(&sandbox).0 >= 10 * MIB);
        sandbox.run("pull --cache volume/cache a volume/out").ok();
        assert!(free(&sandbox).0 >= 10 * MIB);
        sandbox.run("pull a without-a-cache").ok();
    });
    on_tmpfs(&sandbox, "size=200m,nr_inodes=80", || {
        assert!(!prefetches_all(&sandbox, "large") && free(&sandbox).1 >= 40);
    });
}

#[test]
#[ignore = "needs root"]
fn a_full_cache_makes_room_for_a_prefetch() {
    let sandbox = Sandbox::new();
    push_files(&sandbox, "old", 1, 1, 6 * MIB);
    push_files(&sandbox, "new", 2, 1, 6 * MIB);
    on_tmpfs(&sandbox, "size=8m", || {
        assert!(prefetches_all(&sandbox, "old") && prefetches_all(&sandbox, "new"));
    });
}
