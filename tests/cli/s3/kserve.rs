//! The variables by which KServe describes a store to its storage initializer.

use super::access::private_https;
use super::{PUSH, Scene, names};
use crate::support::{Command, Outcome};

fn initializer(scene: &Scene) -> Command {
    let _ = std::fs::remove_dir_all(scene.sandbox.path("out"));
    scene.sandbox.command("kserve --json onggi://model out")
}

#[track_caller]
fn delivers(scene: &Scene, command: Command) -> Outcome {
    let outcome = command.run().ok();
    assert!(scene.sandbox.read("out/model.bin") == scene.sandbox.read("src/model.bin"));
    outcome
}

#[test]
fn the_endpoint_addressing_and_anonymous_access() {
    let scene = Scene::pushed();
    scene.use_virtual_hosts();
    scene.server.make_public();
    scene.sandbox.use_store("s3://onggi/store");
    // Should the endpoint be overlooked, requests still stay on this machine.
    scene.sandbox.set_env("HTTPS_PROXY", scene.proxy.url());
    scene.sandbox.set_env("S3_ENDPOINT", scene.virtual_endpoint());
    scene.sandbox.set_env("S3_USE_HTTPS", "0");
    scene.sandbox.set_env("S3_USER_VIRTUAL_BUCKET", "True");
    delivers(&scene, initializer(&scene).env("awsAnonymousCredential", "true"));
    for request in scene.proxy.requests() {
        assert!(request.headers["host"].starts_with("onggi."), "{request:?}");
        assert!(!request.headers.contains_key("authorization"), "{request:?}");
    }
    let unclear = initializer(&scene).env("awsAnonymousCredential", "maybe");
    names(unclear.run(), "invalid_input", "awsAnonymousCredential");
}

#[test]
fn a_mounted_bundle_or_no_verification() {
    let scene = private_https();
    scene.sandbox.command(PUSH).env("AWS_CA_BUNDLE", "ca.pem").run().ok();
    names(initializer(&scene).run(), "unavailable", "unknown authority");
    delivers(&scene, initializer(&scene).env("S3_VERIFY_SSL", "0")).says("is not checked");
    let other_command = scene.sandbox.command(PUSH).env("S3_VERIFY_SSL", "0");
    names(other_command.run(), "unavailable", "unknown authority");

    scene.sandbox.write("certs/cabundle.crt", scene.sandbox.read("ca.pem"));
    scene.sandbox.set_env("CA_BUNDLE_CONFIGMAP_NAME", "global-ca-bundle");
    scene.sandbox.set_env("CA_BUNDLE_VOLUME_MOUNT_POINT", "certs");
    delivers(&scene, initializer(&scene));
}
