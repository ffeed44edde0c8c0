//! Shortened digests, `ls` by profile, and `inspect`.

use std::fs;

use serde_json::json;
use sha2::{Digest, Sha256};

use super::*;
use crate::support::store::*;
use crate::support::*;

#[test]
fn the_digest_that_ls_prints_works_in_every_command() {
    let sandbox = Sandbox::new();
    write_keys(&sandbox, "ci");
    let digest = push_build(&sandbox, "build", "--ref model");
    let it = short(&digest);
    sandbox.run("ls").ok().says(it);
    for line in [
        format!("pull {it} pulled"),
        format!("prepare --request profile.json --dir ready {it}"),
        format!("inspect {}", it.to_uppercase()),
        format!("tag {} other", &digest[..70]),
        format!("verify {it}"),
        format!("diff {it} model"),
        format!("copy --to mirror {it}"),
        format!("prefetch --cache cache {it}"),
        format!("sign --key ci.key {it}"),
    ] {
        sandbox.run(&format!("{line} --json")).ok().says(&digest);
    }
    sandbox.run("pull --json sha256:000000000000 out").fails("not_found");
    sandbox.run(&format!("pull --json {} out", &digest[..18])).fails("invalid_input");

    let record =
        objects(&sandbox, "records").into_iter().find(|it| it.extension().unwrap() != "sig");
    let record = record.unwrap().display().to_string();
    fs::copy(&record, record.replace(&digest[19..], &"0".repeat(52))).unwrap();
    sandbox.run(&format!("pull --json {it} out")).fails("ambiguous").says(&digest);
    sandbox.run(&format!("pull {} out", &digest[..40])).ok();
}

#[test]
fn a_reader_of_a_shortened_digest_is_protected_by_its_lease() {
    let scene = Scene::with_variants();
    let digest = named(&scene)["a"].clone();
    scene.run("rm-ref a").ok();
    scene.s3.advance_clock(std::time::Duration::from_secs(60));
    let (pull, gate) = scene.paused(scene.command(&format!("pull {} out", short(&digest))));
    assert_eq!(json(&scene, "gc --grace 0s")["removed"], json!([]));
    gate.release();
    pull.wait().ok();
    scene.assert_same("a", "out");
}

#[test]
fn ls_filters_by_profile_and_finds_the_builds_that_a_firmware_lacks() {
    let sandbox = Sandbox::new();
    for (firmware, batch) in [("1.0", 1), ("1.0", 4), ("1.1", 1)] {
        let flags =
            format!("--ref m/{firmware}/b{batch} --set firmware={firmware} --set batch={batch}");
        push_build(&sandbox, "build", &flags);
    }
    sandbox.run("push --ref m/bare build").ok();
    for (flags, expected) in [
        ("--where firmware=1.0", json!(["m/1.0/b1", "m/1.0/b4"])),
        ("--where firmware=1.0 --where batch=4", json!(["m/1.0/b4"])),
        ("--where extra.driver=1", json!([])),
        ("--missing firmware=1.1", json!(["m/1.0/b4"])),
        ("--missing firmware=1.1 --where firmware=1.0", json!(["m/1.0/b4"])),
        ("--missing firmware=1.1 m/1.0/*", json!(["m/1.0/b1", "m/1.0/b4"])),
        ("--missing batch=4", json!(["m/1.1/b1"])),
    ] {
        assert_eq!(
            column(&json(&sandbox, &format!("ls {flags}"))["refs"], "name"),
            expected,
            "{flags}"
        );
    }
    sandbox.run("ls --json --where firmwre=1.0").fails("invalid_input").says("firmware");
}

#[test]
fn inspect_prints_the_bytes_that_the_digest_is_of_and_reads_a_receipt() {
    let sandbox = Sandbox::new();
    let digest = push_build(&sandbox, "build", "--ref model");
    let manifest = sandbox.run("inspect --manifest model").ok().stdout;
    assert_eq!(format!("sha256:{}", hex::encode(Sha256::digest(&manifest))), digest);
    assert_eq!(json(&sandbox, "inspect --manifest model")["canonical"], manifest);

    sandbox.run("pull model ready").ok();
    sandbox.write("build/other.bin", "other");
    let larger = sandbox.run("push --ref larger build").digest();
    sandbox.run("pull --include other.bin larger part").ok();
    let part = json(&sandbox, "inspect --dir part");
    assert_eq!([&part["manifest"], &part["include"]], [&json!(larger), &json!(["other.bin"])]);
    assert_eq!(column(&part["entries"], "path"), json!(["other.bin"]));

    fs::remove_dir_all(sandbox.path("store")).unwrap();
    let found = json(&sandbox, "inspect --dir ready");
    assert_eq!([&found["manifest"], &found["profile"]], [&json!(digest), &profile()]);
    assert_eq!(sandbox.run("inspect --dir ready --manifest").ok().stdout, manifest);
    sandbox.run("inspect --json --dir build").fails("not_found").says("receipt");
    sandbox.run("inspect --json").fails("invalid_input");
}
