//! The main job, end to end, on each server.

use super::PREPARE;
use crate::support::{RealS3, S3, Sandbox, assert_same_tree, profile, random, weights};

fn pushes_two_builds_and_prepares_the_match(store: &str) {
    let sandbox = Sandbox::new();
    sandbox.use_store(store);
    let shared = weights(1, 6 << 20);
    let mut pushes = Vec::new();
    for (name, firmware, graph) in [("old", "2026.2.0", 70_001), ("new", "2026.4.0", 90_002)] {
        let mut profile = profile();
        profile["firmware"] = firmware.into();
        sandbox.write("request.json", profile.to_string());
        let blob = [&random(graph as u64, graph)[..], &shared].concat();
        sandbox.write(format!("{name}/model.blob"), blob);
        sandbox.write(format!("{name}/설정/done"), "");
        let push = format!("push --json --profile request.json --ref model/{name} {name}");
        pushes.push(sandbox.run(&push).ok());
    }
    assert!(pushes[0].stat("written_bytes") > 3 << 20 && pushes[1].stat("written_bytes") < 300_000);

    let report = sandbox.run(&format!("{PREPARE}/*")).ok().json();
    assert_eq!(report["selection"]["manifest"], pushes[1].json()["manifest"]);
    assert_eq!(report["selection"]["rejected"][0]["reasons"][0], "firmware differs");
    assert_same_tree(&sandbox.path("new"), &sandbox.path("out"));
    sandbox.run("pull model/old older").ok();
    assert_same_tree(&sandbox.path("old"), &sandbox.path("older"));
}

fn on_a_real_server(kind: &'static str) {
    let server = RealS3::start(kind);
    pushes_two_builds_and_prepares_the_match(&server.store());
}

#[test]
fn the_in_process_server() {
    let server = S3::start();
    pushes_two_builds_and_prepares_the_match(&server.store());
}

#[test]
#[ignore = "needs weed on PATH"]
fn seaweedfs() {
    on_a_real_server("seaweedfs");
}

#[test]
#[ignore = "needs minio on PATH"]
fn minio() {
    on_a_real_server("minio");
}

#[test]
#[ignore = "needs garage on PATH"]
fn garage() {
    on_a_real_server("garage");
}
