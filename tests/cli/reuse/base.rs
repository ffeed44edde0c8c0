//! Base folders.

use std::fs;

use super::*;
use crate::support::snapshot;

/// `first` and its variant `second`, with `first` published at `old`.
fn site() -> Site {
    let (site, first) = (Site::new(), model(1, 12 * MIB));
    site.push("first", &first);
    site.push("second", &variant_of(&first));
    site.run("pull --no-sync first old").ok();
    site
}

#[test]
fn a_base_folder_leaves_only_the_difference_to_fetch_and_is_not_changed() {
    let site = site();
    let before = snapshot(&site.path("old"));
    let pulled = site.pull("second", "--base-dir old");
    assert_within(site.payload(), 8 * KIB..=100 * KIB);
    assert_within(pulled.stat("base_bytes"), 12 * MIB - 100 * KIB..=12 * MIB);
    assert!(site.proxy.requests().len() <= 20);
    assert_eq!(snapshot(&site.path("old")), before);
}

#[test]
fn replacing_reuses_the_old_tree_in_both_directions() {
    let site = site();
    for name in ["second", "first"] {
        site.proxy.reset();
        site.run(&format!("pull --no-sync --replace {name} old")).ok();
        site.assert_holds("old", name);
        assert_within(site.payload(), 1..=3 * FRAME);
    }
}

#[test]
fn a_flipped_byte_in_a_base_folder_costs_a_span_from_the_store() {
    let site = site();
    flip_a_byte(&site.path("old/model.bin"));
    site.pull("second", "--base-dir old");
    assert_within(site.payload(), 100 * KIB..=4 * MIB + 3 * FRAME);
}

#[test]
fn a_flipped_byte_in_a_base_folder_is_repaired_from_the_cache_first() {
    let site = site();
    site.run("prefetch --cache cache second").ok();
    flip_a_byte(&site.path("old/model.bin"));
    let pulled = site.pull("second", "--base-dir old --cache cache");
    assert_eq!(site.payload(), 0);
    assert!(pulled.stat("base_bytes") > 0 && pulled.stat("cache_bytes") > 0);
}

#[test]
fn a_base_file_that_is_cut_short_or_gone_is_fetched() {
    let site = site();
    let file = site.path("old/model.bin");
    fs::File::options().write(true).open(&file).unwrap().set_len(9 * MIB).unwrap();
    site.pull("second", "--base-dir old");
    assert_within(site.payload(), 3 * MIB..=5 * MIB);
    fs::remove_file(file).unwrap();
    assert_eq!(site.pull("second", "--base-dir old").stat("base_bytes"), 0);
}
