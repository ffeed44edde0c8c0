//! Finding the server and being let in.

use rcgen::{CertificateParams, DnType, date_time_ymd};

use super::{PREPARE, PUSH, Scene, names};
use crate::support::net::http::Authority;
use crate::support::net::s3::READ_ONLY_KEY;
use crate::support::{Proxy, Request, S3};

#[test]
fn each_mistake_is_named_without_waiting_for_it_to_pass() {
    let Scene { sandbox, proxy, server } = Scene::pushed();
    let store = proxy.store();
    let [no_bucket, https] = [store.replace("onggi", "typo"), store.replace("&insecure=1", "")];
    for (variable, value, kind, cause) in [
        ("AWS_SECRET_ACCESS_KEY", "hunter2", "denied", "secret key is wrong"),
        ("AWS_ACCESS_KEY_ID", "NOBODY", "denied", "does not know the access key"),
        ("AWS_SESSION_TOKEN", "hunter2\nx", "denied", "malformed"),
        ("AWS_ACCESS_KEY_ID", "", "denied", "no AWS credentials"),
        ("AWS_REGION", "eu-west-9", "denied", "add region=us-east-1"),
        ("AWS_REGION", "eu west", "invalid_input", "region"),
        ("ONGGI_STORE", &no_bucket, "not_found", "bucket typo does not exist"),
        (
            "ONGGI_STORE",
            &store.replace("s3://", "s3://key:hunter2@"),
            "invalid_input",
            "credentials",
        ),
    ] {
        for line in [PUSH, PREPARE] {
            proxy.reset();
            names(sandbox.command(line).env(variable, value).run(), kind, cause);
            assert!(proxy.requests().len() <= 4, "{:?}", proxy.requests());
        }
    }
    sandbox.write("ca.pem", Authority::new("any").pem());
    let plain = https.replace(&proxy.address().to_string(), &server.address().to_string());
    let command = sandbox.command(PREPARE).env("ONGGI_STORE", plain).env("AWS_CA_BUNDLE", "ca.pem");
    names(command.run(), "unavailable", "insecure=1");
    proxy.go_down();
    names(sandbox.run(PREPARE), "unavailable", "connection refused");
}

#[test]
fn without_a_region_the_servers_own_is_used() {
    let scene = Scene::new();
    scene.server.set_region("garage");
    scene.sandbox.unset_env("AWS_REGION");
    scene.sandbox.run(PUSH).ok();
    scene.prepares();
}

#[test]
fn the_endpoint_may_come_from_a_variable_or_a_profile_and_be_a_name() {
    let scene = Scene::pushed();
    let (sandbox, url) = (&scene.sandbox, scene.proxy.url().replace("127.0.0.1", "localhost"));
    sandbox.use_store("s3://onggi/store");
    // Should the endpoint be overlooked, requests still stay on this machine.
    sandbox.set_env("HTTPS_PROXY", scene.proxy.url());
    for variable in ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"] {
        scene.delivered(sandbox.command(PREPARE).env(variable, &url).run());
    }
    sandbox.write("aws-config", format!("[default]\nendpoint_url = {url}\n"));
    scene.prepares();
    assert_eq!(scene.proxy.count(|request| !request.target.starts_with("/onggi")), 0);
}

#[test]
fn plain_http_needs_no_root_certificates() {
    let scene = Scene::pushed();
    scene.sandbox.set_env("SSL_CERT_FILE", "absent");
    scene.sandbox.set_env("SSL_CERT_DIR", "absent");
    scene.prepares();
    scene.sandbox.use_store(&scene.server.store().replace("&insecure=1", ""));
    names(scene.sandbox.run(PREPARE), "unavailable", "no root certificates");
}

/// A store behind HTTPS. `ca.pem` holds another authority's certificate, then the right one.
pub fn private_https() -> Scene {
    let (Scene { sandbox, .. }, authority) = (Scene::new(), Authority::new("ours"));
    let server = S3::start_https(&authority);
    sandbox.use_store(&server.store().replace("&insecure=1", ""));
    let other = Authority::new("other").pem();
    sandbox.write("other.pem", &other);
    sandbox.write("ca.pem", format!("{other}# ours\n{}", authority.pem()));
    Scene { sandbox, proxy: Proxy::to(server.address()), server }
}

#[test]
fn a_private_authority_is_trusted_wherever_it_stands_in_the_bundle() {
    let scene = private_https();
    for (bundle, kind, cause) in [
        ("other.pem", "unavailable", "unknown authority"),
        ("absent.pem", "invalid_input", "cannot be read"),
        ("request.json", "invalid_input", "holds no certificate"),
    ] {
        names(scene.sandbox.command(PUSH).env("AWS_CA_BUNDLE", bundle).run(), kind, cause);
    }
    scene.sandbox.command(PUSH).env("AWS_CA_BUNDLE", "ca.pem").run().ok();
    scene.delivered(scene.sandbox.command(PREPARE).env("SSL_CERT_FILE", "ca.pem").run());

    let other_name = scene.server.store().replace("127.0.0.1", "localhost");
    scene.sandbox.use_store(&other_name.replace("&insecure=1", ""));
    let outcome = scene.sandbox.command(PREPARE).env("AWS_CA_BUNDLE", "ca.pem").run();
    names(outcome, "unavailable", "certificate is not valid");
}

#[test]
fn the_profiles_ca_bundle_applies_unless_the_variable_names_one() {
    let scene = private_https();
    scene.sandbox.write("aws-config", "[default]\nca_bundle = ca.pem\n");
    scene.sandbox.run(PUSH).ok();
    let overridden = scene.sandbox.command(PUSH).env("AWS_CA_BUNDLE", "other.pem");
    names(overridden.run(), "unavailable", "unknown authority");
}

#[test]
fn a_servers_own_certificate_is_trusted_if_listed_current_and_for_its_name() {
    let sandbox = Scene::new().sandbox;
    let certificate = |common_name, alternative: Option<&str>, years: std::ops::Range<i32>| {
        let mut params =
            CertificateParams::new(Vec::from_iter(alternative.map(Into::into))).unwrap();
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.not_before = date_time_ymd(years.start, 1, 1);
        params.not_after = date_time_ymd(years.end, 1, 1);
        Authority::serving_its_own(params)
    };
    let push = |served: &Authority, listed: &Authority| {
        let server = S3::start_https(served);
        sandbox.use_store(&server.store().replace("&insecure=1", ""));
        sandbox.write("own.pem", listed.pem());
        sandbox.command(PUSH).env("AWS_CA_BUNDLE", "own.pem").run()
    };
    let (ours, now) = ("127.0.0.1", 2020..2200);
    for own in [certificate("s3", Some(ours), now.clone()), certificate(ours, None, now.clone())] {
        push(&own, &own).ok();
        push(&own, &certificate(ours, Some(ours), now.clone()))
            .fails("unavailable")
            .says("AWS_CA_BUNDLE");
    }
    for (own, fault) in [
        (certificate("other", None, now.clone()), "not valid for name"),
        (certificate(ours, Some("other"), now), "not valid for name"),
        (certificate(ours, Some(ours), 2020..2021), "expired"),
        (certificate(ours, Some(ours), 2199..2200), "not valid yet"),
    ] {
        names(push(&own, &own), "unavailable", fault);
    }
}

fn goes_through_the_proxy_unless_exempt(scene: &Scene, variable: &str) -> Vec<Request> {
    scene.sandbox.set_env(variable, format!("http://user:hunter2@{}", scene.proxy.address()));
    let with_port = format!("example.org {}", scene.server.address());
    for exempt in ["example.org,127.0.0.0/8", "*", &with_port] {
        scene.sandbox.command(PUSH).env("NO_PROXY", exempt).run().ok();
        assert_eq!(scene.proxy.requests().len(), 0, "{exempt}");
    }
    scene.prepares();
    let requests = scene.proxy.requests();
    assert!(!requests.is_empty());
    assert!(
        requests.iter().all(|it| it.headers["proxy-authorization"] == "Basic dXNlcjpodW50ZXIy")
    );
    scene.proxy.go_down();
    names(scene.sandbox.run(PREPARE), "unavailable", "through the proxy");
    requests
}

#[test]
fn http_proxy_and_no_proxy_are_honoured() {
    let scene = Scene::new();
    scene.sandbox.use_store(&scene.server.store());
    let requests = goes_through_the_proxy_unless_exempt(&scene, "HTTP_PROXY");
    assert!(requests.iter().any(Request::is_pack_read));
}

#[test]
fn https_goes_through_a_tunnel() {
    let scene = private_https();
    scene.sandbox.set_env("AWS_CA_BUNDLE", "ca.pem");
    let requests = goes_through_the_proxy_unless_exempt(&scene, "https_proxy");
    assert!(requests.iter().all(|request| request.method == "CONNECT"));
}

#[test]
fn peers_are_reached_directly_in_spite_of_a_proxy() {
    let scene = Scene::pushed();
    scene.sandbox.run("prefetch --cache warm model").ok();
    let mut peer = scene.sandbox.spawn("peer serve --cache warm --listen 127.0.0.1:0");
    let line = peer.wait_for_line("127.0.0.1:");
    let port = line.split_once("127.0.0.1:").unwrap().1.split(|c: char| !c.is_ascii_digit()).next();
    scene.sandbox.use_store(&scene.server.store());
    scene.sandbox.set_env("HTTP_PROXY", scene.proxy.url());
    scene.sandbox.set_env("ONGGI_PEERS", format!("http://127.0.0.1:{}", port.unwrap()));
    scene.proxy.reset();
    let outcome = scene.prepares();
    assert!(outcome.stat("peer_bytes") > 0 && outcome.stat("read_bytes") == 0, "{outcome}");
    let hosts: Vec<_> =
        scene.proxy.requests().iter().map(|it| it.headers["host"].clone()).collect();
    assert!(!hosts.is_empty() && hosts.iter().all(|it| *it == scene.server.address().to_string()));
}

#[test]
fn read_only_credentials_prepare_and_cannot_push() {
    let scene = Scene::pushed();
    let before = scene.server.keys();
    scene.sandbox.set_env("AWS_ACCESS_KEY_ID", READ_ONLY_KEY);
    scene.prepares();
    scene.sandbox.write("src/more", "more");
    names(scene.sandbox.run(PUSH), "denied", "access is denied");
    assert_eq!(scene.server.keys(), before);
}

#[test]
fn a_public_bucket_needs_no_credentials() {
    let scene = Scene::pushed();
    for variable in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"] {
        scene.sandbox.unset_env(variable);
    }
    let unsigned = || scene.sandbox.command(PREPARE).arg("--no-sign-request").run();
    names(scene.sandbox.run(PREPARE), "denied", "--no-sign-request");
    names(unsigned(), "denied", "public and listable");
    scene.server.make_public();
    scene.delivered(unsigned());
    assert_eq!(scene.proxy.count(|request| request.headers.contains_key("authorization")), 0);
}
