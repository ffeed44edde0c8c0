//! `cache ls`.

use super::*;
use crate::support::snapshot;

#[test]
fn the_listing_says_how_much_of_each_artifact_is_held_and_changes_nothing() {
    let site = Site::new();
    let list = || site.run("cache ls --json --cache cache").ok().json()["artifacts"].clone();
    assert_eq!(list(), serde_json::json!([]));
    assert!(!site.exists("cache"));

    let whole = site.push("whole", &model(1, MIB));
    site.write("half/other.bin", model(2, 2 * MIB));
    let half = site.push("half", &model(3, 2 * MIB));
    site.run("prefetch --cache cache whole").ok();
    site.run("prefetch --cache cache --include model.bin half").ok();
    site.proxy.reset();
    let before = (snapshot(&site.path("cache")), list());
    let of = |digest: &str| {
        let all = before.1.as_array().unwrap();
        all.iter().find(|it| it["manifest"] == digest).unwrap().clone()
    };
    let number = |digest, key: &str| of(digest)[key].as_u64().unwrap();
    assert_eq!(
        (of(&whole)["complete"].as_bool(), of(&half)["complete"].as_bool()),
        (Some(true), Some(false))
    );
    assert_eq!((number(&whole, "percent"), number(&half, "logical_bytes")), (100, 4 * MIB));
    assert_within(number(&half, "percent"), 50..=57);
    let cached = number(&whole, "cached_bytes") + number(&half, "cached_bytes");
    assert_eq!(cached, site.size_of("cache/v1/streams"));
    site.run("cache ls --cache cache").ok().says(&whole[..19]).says("100%");
    assert_eq!((snapshot(&site.path("cache")), list()), before);
    assert!(site.proxy.requests().is_empty());
}
