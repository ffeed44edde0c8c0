//! `gc` beside the restore of a backup.

use std::path::Path;
use std::process::Command;
use std::time::SystemTime;

use super::*;
use crate::support::net::{ACCESS_KEY, BUCKET, PREFIX, REGION, SECRET_KEY};

/// A sandbox without a store, and a month-old backup of one in `backup`.
fn with_backup() -> Sandbox {
    let sandbox = Sandbox::new();
    let whole = weights(1, 200 * KIB);
    push_bytes(&sandbox, "part", every_other_slice(&whole));
    push_bytes(&sandbox, "whole", whole);
    push_new(&sandbox, "old", 2, 20 * KIB);
    for line in ["tag old prod", "tag part prod", "tag old prod", "rm-ref old"] {
        sandbox.run(line).ok();
    }
    fs::rename(sandbox.path("store"), sandbox.path("backup")).unwrap();
    for file in files_under(&sandbox.path("backup")) {
        fs::File::open(file).unwrap().set_modified(SystemTime::now() - 720 * HOUR).unwrap();
    }
    sandbox
}

fn backed_up(sandbox: &Sandbox) -> Vec<String> {
    let backup = sandbox.path("backup");
    let key = |file: &Path| file.strip_prefix(&backup).unwrap().display().to_string();
    files_under(&backup).iter().map(|file| key(file)).collect()
}

/// Copies those of the backup's objects that are `wanted` and still lacking, with their times.
fn restore(sandbox: &Sandbox, wanted: impl Fn(&str) -> bool) {
    for key in backed_up(sandbox).iter().filter(|key| wanted(key)) {
        let (from, to) = (format!("backup/{key}"), format!("store/{key}"));
        if !sandbox.exists(&to) {
            let file = fs::File::open(sandbox.write(to, sandbox.read(&from))).unwrap();
            file.set_modified(sandbox.metadata(&from).modified().unwrap()).unwrap();
        }
    }
}

#[track_caller]
fn assert_restored(sandbox: &Sandbox) {
    for (name, source) in [("part", "part"), ("whole", "whole"), ("prod", "old")] {
        assert_pulls(sandbox, name, source);
    }
}

#[test]
fn a_half_restored_folder_is_left_alone() {
    for lacking in ["refs/", ".seal", ".entry", "records/", "packs/", "refs/whole"] {
        let sandbox = with_backup();
        restore(&sandbox, |key| !key.contains(lacking));
        let before = snapshot(&sandbox.path("store"));
        for flags in ["", "--grace 0s", "--dry-run"] {
            sandbox
                .run(&format!("gc --json {flags}"))
                .fails("busy")
                .says("restore")
                .says("--force");
        }
        assert_eq!(snapshot(&sandbox.path("store")), before, "{lacking}");
        restore(&sandbox, |_| true);
        assert_restored(&sandbox);
    }
}

#[test]
fn a_store_that_only_looks_whole_is_not_collected_yet() {
    let sandbox = with_backup();
    restore(&sandbox, |key| !key.starts_with("refs/prod.000000000003"));
    let report = sandbox.run("gc --json --grace 0s").ok().says("--force").json();
    assert_eq!((&report["postponed"], removed(&report).len()), (&json!(true), 0));
    restore(&sandbox, |_| true);
    assert_restored(&sandbox);
}

#[test]
fn once_a_restored_store_is_in_use_ages_count_from_arrival() {
    let sandbox = with_backup();
    let old = sandbox.run("tag --store backup --dry-run prod prod").digest();
    restore(&sandbox, |_| true);
    sandbox.run("tag part alias").ok();
    let report = collect(&sandbox, "");
    assert_eq!(report["postponed"], false);
    let history = sandbox.run("log --json prod").ok().json();
    assert_eq!(history["changes"].as_array().unwrap().len(), 3);
    sandbox.run("rm-ref prod").ok();
    assert_eq!(removed(&collect(&sandbox, "--grace 0s")), [&old]);
}

#[test]
fn force_collects_whatever_the_store_looks_like() {
    let sandbox = with_backup();
    restore(&sandbox, |key| !key.starts_with("refs/"));
    assert_eq!(removed(&collect(&sandbox, "--force")).len(), 3);
}

#[test]
fn a_bucket_that_cannot_tell_copies_is_judged_by_its_refs() {
    let (sandbox, s3) = (with_backup(), S3::start());
    sandbox.use_store(&s3.store());
    let land = |wanted: fn(&str) -> bool| {
        let keys = backed_up(&sandbox).into_iter().filter(|key| wanted(key));
        keys.for_each(|key| s3.put(&key, sandbox.read(format!("backup/{key}"))));
    };
    land(|key| !key.starts_with("refs/"));
    s3.advance_clock(48 * HOUR);
    sandbox.run("gc --json").fails("busy").says("--force");
    land(|key| key.ends_with(".seal"));
    assert_eq!(removed(&collect(&sandbox, "")), [""; 0]);
    land(|key| key.ends_with(".entry"));
    assert_restored(&sandbox);
}

#[test]
fn a_store_that_never_had_a_ref_is_still_collected() {
    let sandbox = Sandbox::new();
    sandbox.write("src/file", "content");
    let digest = sandbox.run("push src").digest();
    assert_eq!(removed(&collect(&sandbox, "--grace 0s")), [&digest]);
}

/// Restores a few objects at a time in a seeded order, with gc running during and after each step.
fn restore_with_rclone(sandbox: &Sandbox, target: &str, seed: u64) {
    let mut keys = backed_up(sandbox);
    keys.sort_by_key(|key| {
        (key != "store.json", *blake3::hash(format!("{seed}{key}").as_bytes()).as_bytes())
    });
    for step in keys.chunks(3) {
        sandbox.write("step", step.join("\n"));
        let mut rclone = Command::new("rclone");
        rclone
            .env_clear()
            .env("PATH", std::env::var_os("PATH").unwrap())
            .current_dir(sandbox.root());
        rclone.args(["copy", "--config", "rclone.conf", "--files-from", "step", "backup", target]);
        let mut rclone = rclone.env("AWS_EC2_METADATA_DISABLED", "true").spawn().unwrap();
        let mut is_done = false;
        while !is_done {
            is_done = rclone.try_wait().unwrap().is_some();
            for line in ["gc --json", "gc --json --grace 0s"] {
                let kind = sandbox.run(line).json()["error_kind"].clone();
                assert!(kind.is_null() || kind == "busy" || kind == "not_found", "{kind}");
            }
        }
        assert!(rclone.wait().unwrap().success());
    }
    assert_restored(sandbox);
    let log = sandbox.run("log --json").ok().json();
    assert_eq!(log["changes"].as_array().unwrap().len(), 7);
}

#[test]
#[ignore = "needs rclone"]
fn nothing_is_lost_beside_rclone_in_a_folder() {
    for seed in 0..3 {
        let sandbox = with_backup();
        sandbox.write("rclone.conf", "");
        restore_with_rclone(&sandbox, "store", seed);
    }
}

#[test]
#[ignore = "needs rclone and minio"]
fn nothing_is_lost_beside_rclone_on_minio() {
    let server = RealS3::start("minio");
    for seed in 0..2 {
        let (sandbox, prefix) = (with_backup(), format!("restored-{seed}/"));
        sandbox.use_store(&server.store().replace(PREFIX, &prefix));
        let remote = format!(
            "[minio]\ntype = s3\nprovider = Minio\nendpoint = http://{}\nregion = {REGION}\n\
             access_key_id = {ACCESS_KEY}\nsecret_access_key = {SECRET_KEY}\n",
            server.address()
        );
        sandbox.write("rclone.conf", remote);
        restore_with_rclone(&sandbox, &format!("minio:{BUCKET}/{prefix}"), seed);
    }
}
