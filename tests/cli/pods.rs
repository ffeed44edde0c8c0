//! Deliveries as a pod makes them: on volumes, as other users, as PID 1 and within a memory limit.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, chown};

use rustix::process::Signal;

use crate::support::{
    ALWAYS, Fault, MemoryLimit, Outcome, Request, Sandbox, Scene, as_pid_1, profile, random,
    with_failing_calls, with_mounts,
};

const USER: u32 = 54_321;
const OTHER_USER: u32 = 54_322;

/// Plans the delivery of `a`, pushed with a profile.
fn plan(scene: &Scene, dest: &str, uid: u32) -> Outcome {
    let with_profile = |line: &str| scene.command(line).stdin(profile().to_string());
    with_profile("push --ref planned --profile - a").run().ok();
    with_profile(&format!("prepare --plan-only --request - --dir {dest} planned")).user(uid).run()
}

/// The two byte counts that a `no_space` error gives.
#[track_caller]
fn needed_and_free(outcome: Outcome) -> (u64, u64) {
    let error = outcome.fails("no_space").json()["error"].to_string();
    let counts = error.split(" bytes").filter_map(|part| part.rsplit(' ').next()?.parse().ok());
    let [needed, free] = counts.collect::<Vec<u64>>()[..] else { panic!("{error}") };
    (needed, free)
}

#[test]
#[ignore = "needs root"]
fn a_mount_point_is_refused_at_once_suggesting_a_folder_inside() {
    let scene = Scene::with_variants();
    for folder in ["volume", "host", "bound"] {
        scene.mkdir(folder, 0o755);
    }
    with_mounts(&scene, |mount| {
        mount("-t tmpfs tmpfs volume");
        mount("--bind host bound");
        for dest in ["volume", "bound"] {
            let inside = scene.path(dest).join("ready");
            let pull = || scene.run(&format!("pull --json --replace a {dest}/"));
            scene.proxy.reset();
            pull().fails("invalid_input").says(inside.to_str().unwrap());
            with_failing_calls(&[libc::SYS_statx], libc::ENOSYS, pull).fails("invalid_input");
            assert_eq!(scene.proxy.requests().len(), 0);
            plan(&scene, dest, 0).fails("invalid_input");
            scene.run(&format!("pull a {dest}/ready")).ok();
            scene.assert_same("a", &format!("{dest}/ready"));
        }
    });
}

#[test]
#[ignore = "needs root"]
fn replacing_a_tree_never_empties_a_mount_inside_it() {
    let scene = Scene::with_variants();
    scene.run("pull a out").ok();
    scene.write("host/precious", "data");
    with_mounts(&scene, |mount| {
        mount("--bind host out/conf");
        scene.run("pull --replace b out").ok().says("mounted");
        scene.assert_same("b", "out");
        scene.run("pull --replace a out").ok();
    });
    assert_eq!(scene.read("host/precious"), b"data");
}

#[test]
#[ignore = "needs root"]
fn too_little_space_is_reported_before_the_download() {
    let scene = Scene::with_variants();
    scene.mkdir("volume", 0o755);
    with_mounts(&scene, |mount| {
        mount("-t tmpfs -o size=3m tmpfs volume");
        scene.run("pull a volume/ready").ok();
        scene.proxy.reset();
        let (needed, free) = needed_and_free(scene.run("pull --json --replace b volume/ready"));
        assert!(needed > 2 << 20 && free < 1 << 20 && free > 0);
        scene.assert_no_payload_read();
        plan(&scene, "volume/second", 0).fails("no_space");
        scene.assert_same("a", "volume/ready");

        // A full volume is no reason to fail over a finished tree.
        fs::write(scene.path("volume/filler"), vec![1; 3 << 20]).unwrap_err();
        scene.run("pull a volume/ready").ok();
    });
}

#[test]
#[ignore = "needs root"]
fn a_disk_that_fills_during_the_download_leaves_the_old_tree_whole() {
    let scene = Scene::with_variants();
    scene.mkdir("volume", 0o755);
    with_mounts(&scene, |mount| {
        mount("-t tmpfs -o size=8m tmpfs volume");
        scene.run("pull a volume/ready").ok();
        let (pull, gate) = scene.paused(scene.command("pull --json --replace b volume/ready"));
        fs::write(scene.path("volume/filler"), vec![1; 8 << 20]).unwrap_err();
        gate.release();
        let (needed, free) = needed_and_free(pull.wait());
        assert!(needed > free);
        scene.assert_same("a", "volume/ready");
        assert_eq!(scene.names_in("volume"), ["filler", "ready"]);
    });
}

#[test]
#[ignore = "needs root"]
fn a_finished_destination_on_a_read_only_volume_is_a_success() {
    let scene = Scene::with_variants();
    scene.run("pull a volume/ready").ok();
    with_mounts(&scene, |mount| {
        mount("--bind -o ro volume volume");
        scene.run("pull a volume/ready").ok();
        scene.run("pull --json --replace b volume/ready").fails("denied").says("read-only");
    });
}

#[test]
#[ignore = "needs root"]
fn any_uid_works_without_a_home_a_writable_root_or_tmp() {
    const CONFINE: &str = r#"set -e
        mount --bind "$1" onggi; mount --bind volume volume; shift
        for path in / /tmp .; do mount -o remount,bind,ro "$(findmnt -fno TARGET -T $path)"; done
        if touch /tmp/.onggi-probe 2>/dev/null; then rm /tmp/.onggi-probe; exit 99; fi
        exec setpriv --reuid 54321 --regid 54321 --clear-groups ./onggi "$@""#;
    let scene = Scene::with_variants();
    scene.run("push --store store --ref a a").ok();
    scene.mkdir("volume", 0o777);
    scene.write("onggi", "");
    for (flags, dest) in [("--cache volume/cache", "volume/s3"), ("--store store", "volume/folder")]
    {
        let pull = scene.command(&format!("pull {flags} a {dest}"));
        pull.under(&["unshare", "--mount", "sh", "-c", CONFINE, "sh"]).run().ok();
        scene.assert_same("a", dest);
        assert_eq!(scene.metadata(dest).uid(), USER);
    }
}

#[test]
#[ignore = "needs root"]
fn read_only_folders_are_restored_replaced_and_cleaned_up_without_root() {
    let scene = Scene::with_variants();
    scene.write("a/sealed/inner/file", "x");
    for (path, mode) in
        [("conf/a.json", 0o444), ("conf", 0o555), ("sealed/inner", 0o555), ("sealed", 0o555)]
    {
        scene.chmod(format!("a/{path}"), mode);
    }
    scene.run("push --ref a a").ok();
    scene.mkdir("volume", 0o777);
    let pull =
        |name| scene.command(&format!("pull --json --replace {name} volume/ready")).user(USER);

    // Once before the modes are set, and once after.
    scene.proxy.inject(ALWAYS, Request::is_pack_read, Fault::Refuse(403, "AccessDenied"));
    pull("a").run().fails("denied");
    scene.proxy.heal();
    assert!(scene.names_in("volume").is_empty());
    with_failing_calls(&[libc::SYS_fsync], libc::EIO, || pull("a").run()).says("cannot flush");
    assert!(scene.names_in("volume").is_empty());

    for name in ["a", "b"] {
        pull(name).run().ok();
        scene.assert_same(name, "volume/ready");
        assert_eq!(scene.names_in("volume"), ["ready"]);
    }
}

#[test]
#[ignore = "needs root"]
fn an_unwritable_parent_is_explained() {
    let scene = Scene::with_variants();
    scene.mkdir("volume", 0o755);
    let pull = scene.command("pull --json a volume/models/ready").user(USER).run();
    scene.assert_no_payload_read();
    for outcome in [pull, plan(&scene, "volume/models/ready", USER)] {
        outcome.fails("denied").says("owner 0:0, mode 0755").says(&format!("our UID is {USER}"));
    }
}

#[test]
#[ignore = "needs root"]
fn users_share_a_volume() {
    let scene = Scene::with_variants();
    scene.mkdir("volume", 0o777);
    let pull =
        |line: &str, uid| scene.command(&format!("pull --json {line}")).user(uid).umask(0o077);

    let (mut killed, _gate) = scene.paused(pull("a volume/ready", USER));
    pull("--lock-timeout 0s a volume/ready", OTHER_USER).run().fails("busy");
    killed.signal(Signal::KILL);
    killed.wait();
    pull("a volume/ready", OTHER_USER).run().ok().says(".ready.onggi-left-");

    assert_eq!(pull("a volume/ready", USER).run().ok().stat("read_bytes"), 0);
    assert!(pull("--base-dir volume/ready b volume/next", USER).run().ok().stat("base_bytes") > 0);
    scene.proxy.reset();
    pull("--replace b volume/ready", USER).run().fails("denied");
    scene.assert_no_payload_read();
    scene.assert_same("a", "volume/ready");
}

#[test]
#[ignore = "needs root"]
fn a_strangers_receipt_does_not_license_replace() {
    let scene = Scene::with_variants();
    scene.run("pull a out").ok();
    chown(scene.path(".out.onggi-receipt"), Some(USER), None).unwrap();
    scene.run("pull --json --replace b out").fails("exists");
}

#[test]
#[ignore = "needs root"]
fn pid_1_stops_on_a_signal() {
    let scene = Scene::with_variants();
    for (signal, code) in [(Signal::TERM, 143), (Signal::INT, 130)] {
        let (mut pull, _gate) = as_pid_1(|| scene.paused(scene.command("pull a models/ready")));
        let status = fs::read_to_string(format!("/proc/{}/status", pull.id())).unwrap();
        assert!(status.lines().any(|line| line.starts_with("NSpid") && line.ends_with("\t1")));
        pull.signal(signal);
        pull.wait().exits(code);
        assert!(scene.names_in("models").is_empty());
    }
}

#[test]
#[ignore = "needs root"]
fn pid_1_of_one_container_holds_the_lock_against_pid_1_of_another() {
    let scene = Scene::with_variants();
    let (holder, gate) = as_pid_1(|| scene.paused(scene.command("pull a models/ready")));
    as_pid_1(|| scene.run("pull --json --lock-timeout 200ms a models/ready")).fails("busy");
    gate.release();
    holder.wait().ok();
}

#[test]
#[ignore = "needs root"]
fn a_file_many_times_the_memory_limit_is_delivered_and_verified() {
    const LIMIT: usize = 64 << 20;
    let sandbox = Sandbox::new();
    let mut model = File::create(sandbox.mkdir("src", 0o755).join("model.bin")).unwrap();
    for seed in 0..6 {
        model.write_all(&random(seed, LIMIT)).unwrap();
    }
    sandbox.run("push --ref large src").ok();
    let limit = MemoryLimit::new(LIMIT as u64);
    for _ in 0..2 {
        sandbox.command("pull large out").under(&limit.wrapper()).run().ok();
    }
    sandbox.assert_same("src", "out");
}
