//! A finished destination while the store is down, with no cache.

use crate::support::{Scene, profile};

#[test]
fn the_receipt_stands_in_for_the_store() {
    let scene = Scene::with_variants();
    scene.write("request.json", profile().to_string());
    let digest = scene.run("push --ref a --profile request.json a").digest();
    let lines = [
        format!("pull {digest} whole"),
        format!("pull --into {digest} filled"),
        format!("pull --include conf {digest} part"),
        format!("prepare --request request.json --include conf --dir chosen {digest}"),
    ];
    for line in &lines {
        scene.run(line).ok();
    }
    scene.proxy.go_down();
    for line in &lines {
        assert_eq!(scene.run(&format!("{line} --json")).ok().stat("requests"), 0);
    }
    scene.write("whole/conf/a.json", "b");
    scene.run(&format!("{} --json", lines[0])).fails("exists").says("a.json differs");
}

#[test]
fn the_receipt_follows_an_artifact_that_differs_only_in_its_profile() {
    let scene = Scene::with_variants();
    scene.run("pull a models/ready").ok();
    let certified = scene.command("push --profile - a").stdin(profile().to_string()).run().digest();
    let pull = || scene.run(&format!("pull --json {certified} models/ready")).ok();
    assert_eq!(pull().stat("read_bytes"), 0);
    assert_eq!(pull().stat("requests"), 0);
    assert!(scene.run("pull --json --replace b models/ready").ok().stat("base_bytes") > 0);
    assert_eq!(scene.names_in("models"), ["ready"]);
}
