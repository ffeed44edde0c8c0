//! What `--consume-base` must leave alone, and what a kill may leave behind.

use std::io::Read;
use std::process::{Command, Stdio};

use super::*;
use crate::support::{ALWAYS, Fault, Request, Scene, snapshot};

const MODEL: &str = "disk/old/graphs/model.bin";

#[track_caller]
fn assert_base_stays(sandbox: &Sandbox, reason: &str) {
    let switched = sandbox.run(CONSUME).ok().says("not consuming").says(reason);
    assert_eq!(switched.json()["base_consumed"], false);
    sandbox.assert_same("b", "disk/new");
    fs::remove_dir_all(sandbox.path("disk/new")).unwrap();
}

#[test]
fn mistakes_are_refused_before_anything_is_taken() {
    let sandbox = with_old_tree();
    sandbox.run("pull --consume-base b disk/new").exits(2).says("--base-dir");
    let consume = "pull --json --base-dir disk/old --consume-base";
    sandbox.run(&format!("{consume} b disk/old/new")).fails("invalid_input").says("is inside");
    sandbox.run(&format!("{consume} --cache disk/old/cache b new")).fails("invalid_input");
    sandbox.run(&format!("{consume} absent new")).fails("not_found");
    sandbox.run(&format!("{consume} b a")).fails("exists");
    sandbox.assert_same("a", "disk/old");
}

#[test]
fn a_folder_that_onggi_did_not_publish_or_filled_in_place_stays() {
    let sandbox = with_old_tree();
    let before = snapshot(&sandbox.path("a"));
    let switched = sandbox.run("pull --json --base-dir a --consume-base b new").ok();
    assert_eq!(switched.says("did not publish it").json()["base_consumed"], false);
    assert_eq!(snapshot(&sandbox.path("a")), before);

    fs::remove_dir_all(sandbox.path("disk")).unwrap();
    sandbox.run("pull --into a disk/old").ok();
    assert_base_stays(&sandbox, "filled in place");
    sandbox.run("verify --dir disk/old a").ok();
}

#[test]
fn a_base_stays_while_another_process_has_it_or_the_store_gives_no_payload() {
    let scene = Scene::empty();
    push_variants(&scene, 2 * MIB, 64 * KIB);
    scene.run("pull a disk/old").ok();
    scene.proxy.inject(ALWAYS, Request::is_pack_read, Fault::Refuse(403, "AccessDenied"));
    scene.run(CONSUME).fails("denied");
    scene.assert_same("a", "disk/old");
    scene.proxy.heal();

    let (_replacing, _gate) = scene.paused(scene.command("pull --replace b disk/old"));
    assert_base_stays(&scene, "another process is preparing it");
    scene.assert_same("a", "disk/old");
}

#[test]
#[ignore = "needs root and mkfs"]
fn a_file_that_is_linked_open_or_outside_the_tree_is_copied_and_not_edited() {
    for kind in ["ext4", "xfs"] {
        on_disk(kind, |sandbox, _, _| {
            push_variants(sandbox, 2 * MIB, 64 * KIB);
            let model = sandbox.read("a/graphs/model.bin");
            let switch_after = |keep: &mut dyn FnMut()| {
                sandbox.run("pull a disk/old").ok();
                keep();
                let switched = assert_consumed(sandbox, sandbox.run(CONSUME));
                assert!(switched.stat("read_bytes") < MIB as u64);
                assert_eq!(sandbox.metadata("disk/new/graphs/model.bin").gid(), 0);
                fs::remove_dir_all(sandbox.path("disk/new")).unwrap();
            };
            switch_after(&mut || {
                fs::hard_link(sandbox.path(MODEL), sandbox.path("disk/link")).unwrap()
            });
            assert!(sandbox.read("disk/link") == model);

            switch_after(&mut || {
                std::os::unix::fs::chown(sandbox.path(MODEL), None, Some(77)).unwrap()
            });

            let (mut open, mut seen) = (None, Vec::new());
            switch_after(&mut || open = Some(fs::File::open(sandbox.path(MODEL)).unwrap()));
            open.unwrap().read_to_end(&mut seen).unwrap();
            assert!(seen == model);

            switch_after(&mut || {
                fs::rename(sandbox.path("disk/old/graphs"), sandbox.path("disk/mine")).unwrap();
                sandbox.link("disk/old/graphs", sandbox.path("disk/mine").to_str().unwrap());
            });
            sandbox.assert_same("a/graphs", "disk/mine");
        });
    }
}

#[test]
#[ignore = "needs root and mkfs"]
fn a_base_that_is_mounted_or_on_another_filesystem_stays() {
    on_disk("ext4", |sandbox, _, mount| {
        push_variants(sandbox, 2 * MIB, 64 * KIB);
        sandbox.run("pull a disk/old").ok();
        ["pod", "empty"].iter().for_each(|name| drop(sandbox.mkdir(name, 0o755)));
        let unmount = |path| {
            rustix::mount::unmount(sandbox.path(path), rustix::mount::UnmountFlags::empty())
                .unwrap()
        };
        let layers = format!("lowerdir={0}/disk/old:{0}/empty", sandbox.root().display());
        for (how, at) in [
            ("--bind disk/old", "pod"),
            ("--bind disk/old/graphs", "pod"),
            (&format!("-t overlay -o {layers} none"), "pod"),
            ("--bind a/graphs", "disk/old/graphs"),
        ] {
            mount(&format!("{how} {at}"));
            assert_base_stays(sandbox, "the mount at");
            unmount(at);
        }

        // As in a container. It ends when its input does.
        for how in ["--bind disk/old", &format!("-t overlay -o {layers} none")] {
            let mut pod = Command::new("unshare");
            pod.args(["--mount", "sh", "-c", &format!("mount {how} pod && echo && exec cat")]);
            let pod = pod.current_dir(sandbox.root()).stdin(Stdio::piped()).stdout(Stdio::piped());
            let mut pod = pod.spawn().unwrap();
            pod.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
            assert_base_stays(sandbox, "the mount at");
            pod.wait().unwrap();
        }

        let elsewhere = sandbox.run("pull --json --base-dir disk/old --consume-base b new").ok();
        assert_eq!(elsewhere.says("not consuming").json()["base_consumed"], false);
        sandbox.assert_same("b", "new");
        sandbox.assert_same("a", "disk/old");
        assert_consumed(sandbox, sandbox.run(CONSUME));
    });
}

#[test]
#[ignore = "needs root and mkfs"]
fn a_read_only_tree_is_edited_by_its_owner() {
    on_disk("ext4", |sandbox, _, _| {
        push_variants(sandbox, 2 * MIB, 64 * KIB);
        for name in ["a", "b"] {
            sandbox.chmod(format!("{name}/graphs/model.bin"), 0o444);
            sandbox.chmod(format!("{name}/graphs"), 0o555);
            sandbox.run(&format!("push --ref {name} {name}")).ok();
        }
        sandbox.chmod("disk", 0o777);
        sandbox.command("pull a disk/old").user(1234).run().ok();
        let inode = sandbox.metadata(MODEL).ino();
        assert_consumed(sandbox, sandbox.command(CONSUME).user(1234).run());
        assert_eq!(sandbox.metadata("disk/new/graphs/model.bin").ino(), inode);
    });
}

#[test]
#[ignore = "needs root, mkfs and strace"]
fn a_failure_to_move_extents_costs_only_time() {
    for (kind, call) in [("ext4", "fallocate"), ("xfs", "ioctl")] {
        on_disk(kind, |sandbox, disk, _| {
            push_variants(sandbox, 4 * MIB, 64 * KIB);
            sandbox.run("pull a disk/old").ok();
            let staged = sandbox.path("disk/.new.onggi-staging/tree/graphs/model.bin");
            let inject = format!("--inject={call}:error=EIO");
            let strace =
                ["strace", "-f", "-o", "/dev/null", "-P", staged.to_str().unwrap(), &inject];
            let switch =
                || drop(assert_consumed(sandbox, sandbox.command(CONSUME).under(&strace).run()));
            assert!(disk.bytes_written_by(switch) > 3 * MIB as u64, "nothing failed on {kind}");
        });
    }
}
