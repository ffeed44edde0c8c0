//! Buckets that archive old objects, or keep deleted ones.

use super::*;

#[test]
fn archived_packs_are_uploaded_afresh_and_the_new_copy_is_the_one_kept() {
    let ways = [
        "push --ref model model",
        "push --repair --ref model model",
        "copy model --store backup --to",
    ];
    for archive in [S3::archive, S3::archive_unlisted] {
        for way in ways {
            let (sandbox, s3, _) = on_s3();
            push_new(&sandbox, "model", 1, 300 * KIB);
            sandbox.run("copy --to backup model").ok();
            let old_packs = keys_in(&s3, "packs/");
            archive(&s3, "packs/");
            sandbox.run("pull model out").exits(1).says("archive");

            let target = if way.starts_with("copy") { s3.store() } else { String::new() };
            sandbox.run(&format!("{way} {target}")).ok().says("archived");
            assert_pulls(&sandbox, "model", "model");
            assert_eq!(sandbox.run("push --json --ref model model").ok().stat("written_bytes"), 0);
            collect(&sandbox, "--grace 0s");
            assert!(old_packs.iter().all(|pack| s3.get(pack).is_none()), "{way}");
            assert_pulls(&sandbox, "model", "model");
        }
    }
}

#[test]
fn a_variant_does_not_lean_on_archived_packs() {
    let (sandbox, s3, _) = on_s3();
    push_new(&sandbox, "model", 1, 300 * KIB);
    s3.archive("packs/");
    push_bytes(&sandbox, "variant", [weights(1, 300 * KIB), random(2, 9000)].concat());
    assert_pulls(&sandbox, "variant", "variant");
}

#[test]
fn archived_packs_are_not_repacked_and_do_not_stop_gc() {
    for archive in [S3::archive, S3::archive_unlisted] {
        let (sandbox, s3, _) = on_s3();
        leave_half_dead_packs(&sandbox);
        let needed = keys_in(&s3, "packs/");
        push_new(&sandbox, "garbage", 2, 20 * KIB);
        sandbox.run("rm-ref garbage").ok();
        archive(&s3, "packs/");
        let report = sandbox.run("gc --json --grace 0s").ok().never_says("--repair").json();
        assert_eq!((removed(&report).len(), &report["repacked_packs"]), (2, &json!(0)));
        assert_eq!(keys_in(&s3, "packs/"), needed);
    }
}

#[test]
fn in_a_versioned_bucket_no_space_is_claimed() {
    let (sandbox, s3, _) = on_s3();
    s3.keep_versions();
    push_new(&sandbox, "model", 1, 300 * KIB);
    sandbox.run("rm-ref model").ok();
    let report =
        sandbox.run("gc --json --grace 0s").ok().says("NoncurrentVersionExpiration").json();
    assert_eq!((removed(&report).len(), &report["freed_bytes"]), (1, &json!(0)));
    assert!(report["noncurrent_bytes"].as_u64().unwrap() > 150 * KIB as u64);
}
