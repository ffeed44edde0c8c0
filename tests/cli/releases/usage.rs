//! `du` and `rm-ref --dry-run`, against what `gc` then frees.

use super::*;
use crate::support::store::*;
use crate::support::*;

#[track_caller]
fn assert_near(estimate: &Value, actual: u64) {
    let estimate = estimate.as_u64().unwrap();
    assert!(estimate.abs_diff(actual) <= actual / 20 + 2000, "{estimate} for {actual}");
}

#[test]
fn the_forecast_is_what_gc_frees_and_no_payload_is_read() {
    let whole = weights(1, 3 * MIB);
    let others = [
        ("nothing", random(2, MIB)),
        ("scattered", every_other_slice(&whole)),
        ("a third", whole[..MIB].into()),
        ("most", whole[..3 * MIB * 9 / 10].into()),
    ];
    for (shares, other) in others {
        let scene = Scene::empty();
        push_bytes(&scene, "old/whole", whole.clone());
        push_bytes(&scene, "other", other);
        scene.run("tag old/whole old/alias").ok();
        let before = scene.s3.stored_bytes();
        assert_near(&json(&scene, "du")["stored_bytes"], before * 995 / 1000);

        scene.proxy.reset();
        let (usage, planned) = (json(&scene, "du old/*"), scene.run("rm-ref --dry-run old/*").ok());
        let pack_reads = scene.proxy.requests().into_iter().filter(Request::is_pack_read);
        assert!(pack_reads.map(|read| read.down).sum::<u64>() < 10_000);
        assert_eq!(scene.proxy.count(Request::is_write), 0);
        assert_eq!(usage["logical_bytes"], 6 * MIB);
        assert_eq!(column(&usage["refs"], "exclusive_bytes"), serde_json::json!([0, 0]));
        assert_eq!(
            json(&scene, "rm-ref --dry-run old/*")["freeable_bytes"],
            usage["freeable_bytes"]
        );

        scene.run("rm-ref old/alias").ok();
        assert_near(
            &json(&scene, "du")["refs"][0]["exclusive_bytes"],
            usage["exclusive_bytes"].as_u64().unwrap(),
        );
        scene.run("rm-ref old/whole").ok();
        scene.run("gc --grace 0s").ok();
        let freed = before.saturating_sub(scene.s3.stored_bytes());
        assert_near(&usage["freeable_bytes"], freed);
        if shares == "most" {
            assert!(usage["exclusive_bytes"].as_u64().unwrap() > 150 * KIB as u64);
            planned.says("would keep");
        } else {
            assert_near(&usage["exclusive_bytes"], freed);
        }
    }
}

#[test]
fn a_damaged_artifact_is_left_out_with_a_warning() {
    let sandbox = Sandbox::new();
    push_new(&sandbox, "damaged", 1, 20 * KIB);
    flip_middle_byte(&objects(&sandbox, "records")[0]);
    push_new(&sandbox, "whole", 2, 30 * KIB);
    assert_eq!(
        sandbox.run("du --json").ok().says("not counting").json()["logical_bytes"],
        30 * KIB
    );
}
