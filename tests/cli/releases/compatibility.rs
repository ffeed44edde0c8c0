//! A store with labels and signatures, as this release wrote it and as the first release uses it.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::*;
use crate::support::store::*;
use crate::support::*;

/// Runs the binary that `ONGGI_RELEASED` names.
#[track_caller]
pub fn first_release(sandbox: &Sandbox, line: &str) -> Outcome {
    let binary = std::env::var("ONGGI_RELEASED").expect("ONGGI_RELEASED names a binary");
    // The script drops the path of this build, which comes before the arguments.
    sandbox.command(line).under(&["sh", "-c", r#"shift; exec "$0" "$@""#, &binary]).run()
}

#[test]
fn a_store_with_labels_and_signatures_opens_whole() {
    let sandbox = Sandbox::new();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/store-v1-releases");
    for file in files_under(&fixture) {
        sandbox.write(file.strip_prefix(&fixture).unwrap(), fs::read(&file).unwrap());
    }
    sandbox.run("gc --grace 0s --keep-last 2").ok();
    let log = &json(&sandbox, "log prod")["changes"];
    assert_eq!(column(log, "labels"), json!([{"build": "2"}, {"build": "1"}]));
    assert_eq!(column(log, "actor"), json!(["ci", "ci"]));
    for content in ["second\n", "first\n"] {
        assert_signed(&sandbox, "prod", "release");
        sandbox.run("pull --replace prod out").ok();
        assert_eq!(sandbox.read("out/model.bin"), content.as_bytes());
        sandbox.run("rollback prod").ok();
    }
}

#[test]
#[ignore = "needs ONGGI_RELEASED"]
fn the_first_release_pushes_to_prepares_from_and_collects_a_store_that_uses_everything() {
    let sandbox = Sandbox::new();
    write_keys(&sandbox, "ci");
    first_release(&sandbox, "log").exits(2);
    let long = "긴".repeat(100);
    let label = format!("--label notes={}", "x".repeat(32_000));
    let old = push_build(&sandbox, "old", "--ref prod/a --sign-key ci.key");
    push_build(&sandbox, "new", &format!("--ref staging/a --ref {long} {label}"));
    sandbox.run("tag --sign-key ci.key --label ticket=7 staging/* prod/*").ok();
    sandbox.run("tag --set firmware=2 --sign-key ci.key prod/a prod/fw2").ok();
    let bare = push_build(&sandbox, "bare", "--sign-key ci.key");

    assert_eq!(first_release(&sandbox, "ls --json").ok().json(), json(&sandbox, "ls"));
    first_release(&sandbox, &format!("pull {bare} pulled")).ok();
    first_release(&sandbox, "prepare --request profile.json --set firmware=2 --dir out prod/*")
        .ok();
    sandbox.assert_same("new", "out");
    sandbox.write("later/model.bin", "later");
    first_release(&sandbox, "push --ref prod/fw2 later").ok();
    assert_eq!(json(&sandbox, "log prod/fw2")["changes"][0]["actor"], json!(null));
    sandbox.run("rollback prod/fw2").ok();

    let collected =
        first_release(&sandbox, "gc --json --grace 0s").ok().never_says("warning").json();
    let removed = column(&collected["removed"], "manifest");
    let removed = removed.as_array().unwrap();
    assert!(removed.len() == 3 && removed.contains(&json!(old)) && removed.contains(&json!(bare)));
    let left_by_it = objects(&sandbox, "records").len();
    sandbox.run("gc --grace 0s").ok();
    assert_eq!([left_by_it, objects(&sandbox, "records").len()], [6, 4]);
    for name in ["prod/a", "prod/fw2"] {
        assert_signed(&sandbox, name, "ci");
        assert_pulls(&sandbox, name, "new");
    }
}

#[test]
#[ignore = "needs ONGGI_RELEASED"]
fn the_first_release_reads_the_lease_of_a_shortened_digest() {
    let scene = Scene::with_variants();
    let digests = named(&scene);
    scene.run("rm-ref a b").ok();
    scene.s3.advance_clock(std::time::Duration::from_secs(60));
    let (pull, gate) = scene.paused(scene.command(&format!("pull {} out", short(&digests["a"]))));
    let collected = first_release(&scene, "gc --json --grace 0s").ok().json();
    assert_eq!(column(&collected["removed"], "manifest"), json!([digests["b"]]));
    gate.release();
    pull.wait().ok();
}
