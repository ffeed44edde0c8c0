//! `verify` of several artifacts, and `--trust` on the commands that only read.

use serde_json::{Value, json};

use super::*;
use crate::support::store::{flip_middle_byte, objects, push_new};

fn column(report: &Value, key: &str) -> Value {
    report["artifacts"].as_array().unwrap().iter().map(|it| it[key].clone()).collect()
}

#[test]
fn one_damaged_artifact_among_several_is_named_and_the_others_are_checked() {
    let sandbox = Sandbox::new();
    push_new(&sandbox, "prod/a", 1, MIB);
    let packs = objects(&sandbox, "packs");
    let digest = push_new(&sandbox, "prod/b", 2, MIB);
    sandbox.run("tag prod/b prod/c").ok();
    let report = sandbox.run("verify --json prod/*").ok().json();
    assert_eq!(report["verified"], true);
    assert_eq!(column(&report, "refs"), json!([["prod/a"], ["prod/b", "prod/c"]]));

    flip_middle_byte(&packs[0]);
    let report = sandbox.run("verify --json prod/a prod/b").fails("corrupt").says("1 of 2").json();
    assert_eq!(column(&report, "verified"), json!([false, true]));
    assert_eq!(column(&report, "damaged"), json!([["model.bin"], []]));
    sandbox.run("verify prod/*").exits(1).says("failed: prod/a").says("of prod/b");
    assert_eq!(
        sandbox.run("verify --json prod/b").ok().json(),
        json!({"verified": true, "manifest": digest, "damaged": [], "missing": [], "extra": []})
    );
    sandbox.run("verify --json staging/*").fails("not_found");
    sandbox.run("verify --json prod/b* prdo/*").fails("not_found").says("prdo/*");
    sandbox.run("verify --json prod/* --dir prod/b").fails("invalid_input");
}

#[test]
fn what_no_trusted_key_signed_is_refused_however_warm_the_cache() {
    let sandbox = Sandbox::new();
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    sandbox.write("key.pem", key.serialize_pem());
    sandbox.write("key.pub", key.public_key_pem());
    push_new(&sandbox, "signed", 1, 1000);
    push_new(&sandbox, "unsigned", 2, 1000);
    sandbox.run("sign --key key.pem signed").ok();
    sandbox.run("prefetch --cache cache *").ok();
    sandbox.set_env("ONGGI_TRUST", "key.pub");
    for line in [
        "verify NAME",
        "verify NAME --dir NAME",
        "prefetch --cache cache NAME",
        "cat --cache cache NAME model.bin",
        "kserve onggi://NAME out",
    ] {
        sandbox.run(&line.replace("NAME", "signed")).ok();
        assert_eq!(
            sandbox.run(&line.replace("NAME", "unsigned")).exits(1).says("not signed").stdout,
            ""
        );
    }
    let prefetched = sandbox.run("prefetch --json --cache cache *").ok().says("skipping unsigned");
    assert_eq!(prefetched.json()["manifests"].as_array().unwrap().len(), 1);
    sandbox.run("prefetch --json --cache cache un*").fails("untrusted");
    let report = sandbox.run("verify --json *").fails("untrusted").json();
    assert_eq!(column(&report, "error_kind"), json!([null, "untrusted"]));
}
