//! `rollback`, and the history that `gc --keep-last` keeps for it.

use serde_json::json;

use super::*;
use crate::support::store::*;
use crate::support::*;

#[test]
fn each_ref_gets_what_it_named_before() {
    let sandbox = Sandbox::new();
    let old = push_build(&sandbox, "old", "--ref prod/moved --ref prod/removed");
    let new = push_build(&sandbox, "new", "--ref prod/moved --ref prod/new");
    push_build(&sandbox, "new", "--ref prod/moved");
    sandbox.run("rm-ref prod/removed").ok();

    let before = snapshot(&sandbox.path("store"));
    let planned = json(&sandbox, "rollback --dry-run prod/*");
    assert_eq!(snapshot(&sandbox.path("store")), before);
    let done = sandbox.run("rollback --json prod/*").ok().says("prod/new has no earlier").json();
    let changes = json!([
        {"name": "prod/moved", "previous": new, "manifest": old},
        {"name": "prod/removed", "previous": null, "manifest": old},
    ]);
    assert_eq!([&planned["changes"], &done["changes"]], [&changes; 2]);
    assert_eq!(named(&sandbox).into_values().collect::<Vec<_>>(), [&*old, &new, &old]);

    sandbox.run("rollback prod/moved").ok();
    assert_eq!(named(&sandbox)["prod/moved"], new);
    sandbox.run("rollback --json prod/new").fails("not_found").says("no earlier version");
    sandbox.run("rollback --json prod/mved").fails("not_found").says("did you mean prod/moved");
}

#[test]
fn keep_last_counts_the_current_version_and_not_repeats() {
    let sandbox = Sandbox::new();
    let digests = ["v1", "v2", "v3", "v3", "v3"].map(|it| push_build(&sandbox, it, "--ref prod"));
    let removed = |flags: &str| {
        column(&json(&sandbox, &format!("gc --grace 0s {flags}"))["removed"], "manifest")
    };
    assert_eq!(removed("--keep-last 3"), json!([]));
    assert_eq!(removed("--keep-last 2"), json!([digests[0]]));
    let log = json(&sandbox, "log");
    assert_eq!(column(&log["changes"], "manifest"), json!([digests[2], digests[1]]));
    sandbox.run("rollback prod").ok();
    assert_pulls(&sandbox, "prod", "v2");

    // A removal is a version too.
    sandbox.run("rm-ref prod").ok();
    assert_eq!(removed("--keep-last 2"), json!([digests[2]]));
    assert_eq!(removed("--keep-last 1"), json!([digests[1]]));
}

#[test]
fn only_a_named_ref_goes_back_beyond_the_history_that_gc_has_kept() {
    let sandbox = Sandbox::new();
    let held = push_build(&sandbox, "held", "--ref prod/a --ref builds/1");
    let lost = push_build(&sandbox, "lost", "--ref prod/b");
    let new = push_build(&sandbox, "new", "--ref prod/a --ref prod/b --ref prod/c");
    sandbox.run("gc --grace 0s").ok();
    push_build(&sandbox, "bad", "--ref prod/c");
    assert_eq!(json(&sandbox, "rollback prod/*")["skipped"], json!(["prod/a", "prod/b"]));
    assert!(named(&sandbox).iter().all(|(name, digest)| name == "builds/1" || *digest == new));

    sandbox.run("rollback --json prod/b").fails("not_found").says(&lost).says("--keep-last");
    sandbox.run("rollback prod/a").ok();
    assert_eq!(named(&sandbox)["prod/a"], held);
}

#[test]
fn since_limits_a_rollback_to_the_last_release() {
    let scene = Scene::empty();
    push_build(&scene, "v1", "--ref prod/a --ref prod/b");
    push_build(&scene, "v2", "--ref prod/a");
    scene.s3.advance_clock(std::time::Duration::from_secs(5 * 3600));
    scene.run("rollback --json --since 2h prod/*").fails("not_found");
    push_build(&scene, "v3", "--ref prod/b");
    scene.run("rollback --dry-run prod/*").ok().says("more than one release");
    assert_eq!(
        column(&json(&scene, "rollback --since 2h prod/*")["changes"], "name"),
        json!(["prod/b"])
    );
}
