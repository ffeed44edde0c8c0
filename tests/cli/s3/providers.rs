//! Providers, bucket policies and gateways that need a setting or refuse in their own words.

use super::{PREPARE, PUSH, Scene, names};
use crate::support::{ALWAYS, Fault, Request, random};

impl Scene {
    fn add_parameters(&self, parameters: &str) {
        self.sandbox.use_store(&format!("{}&{parameters}", self.proxy.store()));
    }

    fn refuse(
        &self,
        applies: impl FnMut(&Request) -> bool + Send + 'static,
        status: u16,
        code: &'static str,
        message: &'static str,
    ) {
        self.proxy.inject(ALWAYS, applies, Fault::RefuseWith(status, code, message));
    }
}

#[test]
fn a_provider_that_refuses_path_style_is_named_and_reached_by_virtual_addressing() {
    let scene = Scene::new();
    let store = scene.use_virtual_hosts();
    for (status, code, message) in [
        (403, "SecondLevelDomainForbidden", ""),
        (400, "PathStyleRequestNotAllowed", ""),
        (403, "Unheard", "Use virtual hosted style"),
    ] {
        scene.proxy.heal();
        scene.refuse(|request| request.target.starts_with("/onggi"), status, code, message);
        names(scene.sandbox.run(PUSH), "denied", "add addressing=virtual");
    }
    scene.sandbox.use_store(&format!("{store}&addressing=virtual"));
    scene.sandbox.run(PUSH).ok();
    scene.prepares();
    scene.proxy.go_down();
    names(scene.sandbox.run(PREPARE), "unavailable", "addressing=path");
}

#[test]
fn the_profiles_addressing_style_applies_unless_the_address_has_one() {
    let scene = Scene::pushed();
    let store = scene.use_virtual_hosts();
    let is_by_path = |request: &Request| request.target.starts_with("/onggi");
    let set_style = |style| {
        let s3 = format!("s3 =\n  max_concurrent_requests = 4\n  addressing_style = {style}\n");
        scene.sandbox.write("aws-config", format!("[profile work]\n{s3}"));
    };
    scene.sandbox.set_env("AWS_PROFILE", "work");
    set_style("virtual");
    scene.prepares();
    assert_eq!(scene.proxy.count(is_by_path), 0);

    scene.proxy.reset();
    scene.sandbox.use_store(&format!("{store}&addressing=path"));
    scene.prepares();
    assert_eq!(scene.proxy.count(|request| !is_by_path(request)), 0);
    set_style("sideways");
    names(scene.sandbox.run(PREPARE), "invalid_input", "addressing_style");
}

#[test]
fn a_policy_that_demands_encryption_is_quoted_and_met() {
    let scene = Scene::new();
    let is_unfit = |request: &Request| {
        let header = |name: &str| request.headers.get(name).map(String::as_str);
        let sent = header("x-amz-server-side-encryption")
            .zip(header("x-amz-server-side-encryption-aws-kms-key-id"));
        // AWS refuses these headers on anything but an upload.
        sent != (request.method == "PUT").then_some(("aws:kms", "alias/models"))
    };
    scene.refuse(is_unfit, 403, "AccessDenied", "an explicit deny in a resource-based policy");
    names(scene.sandbox.run(PUSH).says("explicit deny"), "denied", "add sse=AES256 or sse=aws:kms");
    scene.add_parameters("sse=AES256");
    names(scene.sandbox.run(PUSH), "denied", "another sse= or kms-key=");

    scene.proxy.reset();
    scene.add_parameters("sse=aws:kms&kms-key=alias/models");
    scene.sandbox.run(PUSH).ok();
    scene.prepares();
    assert_eq!(scene.proxy.count(|request| request.faulted), 0);
}

#[test]
fn a_missing_kms_grant_is_quoted_in_full() {
    let scene = Scene::pushed();
    let message = "User: arn:aws:sts::000000000000:assumed-role/inference-quota-team-model-reader/\
                   aws-sdk-rust-1700000000000 is not authorized to perform: kms:Decrypt on \
                   resource: arn:aws:kms:us-east-1:000000000000:key/00000000-0000-0000-0000-0000";
    scene.refuse(Request::is_pack_read, 403, "AccessDenied", message);
    names(scene.sandbox.run(PREPARE).says(message), "denied", "kms-key=ID");
}

#[test]
fn requester_pays_is_suggested_and_sent_with_every_request() {
    let scene = Scene::new();
    let is_unpaid = |request: &Request| !request.headers.contains_key("x-amz-request-payer");
    scene.refuse(is_unpaid, 403, "AccessDenied", "Access Denied");
    names(scene.sandbox.run(PUSH), "denied", "add requester-pays=1");
    scene.proxy.reset();
    scene.add_parameters("requester-pays=1");
    for line in [PUSH, PUSH, PREPARE, "gc"] {
        scene.sandbox.run(line).ok();
    }
    assert_eq!(scene.proxy.count(is_unpaid), 0);
}

#[test]
fn throttling_is_retried_whatever_it_is_called_and_a_full_bucket_is_not() {
    let scene = Scene::new();
    for (status, code, message) in [
        (429, "QuotaExceeded", "Quota exceeded for requests per minute"),
        (503, "ServiceUnavailable", "Request quota exceeded"),
        (400, "ThrottlingException", ""),
        (400, "KMS.ThrottlingException", ""),
        (403, "RequestLimitExceeded", ""),
    ] {
        scene.proxy.inject(1, Request::is_pack_write, Fault::RefuseWith(status, code, message));
    }
    scene.sandbox.run(PUSH).ok();
    assert_eq!(scene.proxy.count(|request| request.faulted), 5);

    scene.sandbox.write("src/more", "more");
    for (code, message) in [("QuotaExceeded", ""), ("AccessDenied", "Bucket size quota is reached")]
    {
        scene.proxy.heal();
        scene.refuse(Request::is_pack_write, 403, code, message);
        names(scene.sandbox.run(PUSH), "no_space", "the store is full");
    }
}

#[test]
fn a_gateways_limit_on_bodies_is_named_with_the_size_that_is_needed() {
    let scene = Scene::new();
    scene.sandbox.write("src/model.bin", random(1, 26 << 20));
    let is_over = |limit: u64| move |request: &Request| request.body_size() > limit;
    for fault in [Fault::RefuseUnread(413), Fault::Refuse(400, "EntityTooLarge")] {
        scene.proxy.inject(ALWAYS, is_over(1_000_000), fault);
        names(scene.sandbox.run(PUSH).says("too large"), "unavailable", "accept 16 MiB");
        scene.proxy.heal();
    }
    scene.proxy.inject(ALWAYS, is_over(16 << 20), Fault::RefuseUnread(413));
    scene.sandbox.run(PUSH).ok();
}

#[test]
fn a_reader_is_told_that_packs_are_archived() {
    let scene = Scene::pushed();
    scene.server.archive("packs/");
    names(scene.sandbox.run(PREPARE), "denied", "archive storage class");
}

#[test]
fn an_opt_in_region_is_discovered() {
    let scene = Scene::pushed();
    scene.server.set_region("af-south-1");
    scene.refuse(
        |request| request.headers["authorization"].contains("/us-east-1/"),
        400,
        "IllegalLocationConstraintException",
        "The af-south-1 location constraint is incompatible with this endpoint",
    );
    names(scene.sandbox.run(PREPARE), "denied", "add region=af-south-1");
    scene.sandbox.unset_env("AWS_REGION");
    scene.prepares();
}

#[test]
fn directory_buckets_and_arns_are_refused_before_any_request() {
    let scene = Scene::new();
    for (bucket, reason) in [
        ("models--use1-az4--x-s3", "directory bucket"),
        ("arn:aws:s3:us-east-1:000000000000:accesspoint/models", "alias"),
    ] {
        scene.sandbox.use_store(&scene.proxy.store().replace("onggi", bucket));
        names(scene.sandbox.run(PUSH), "invalid_input", reason);
    }
    assert_eq!(scene.proxy.requests().len(), 0);
}

#[test]
fn a_reader_goes_on_without_its_lease_when_writes_fail() {
    for fault in
        [Fault::Refuse(503, "ServiceUnavailable"), Fault::NeverAnswer, Fault::Refuse(400, "Odd")]
    {
        let scene = Scene::pushed();
        scene.proxy.inject(ALWAYS, Request::is_write, fault);
        scene.prepares().says("reading without a lease").never_says("gave up");
    }
}
