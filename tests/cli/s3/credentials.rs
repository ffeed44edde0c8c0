//! The credential chain, against mocks of its sources.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{PREPARE, Scene};
use crate::support::net::http::Server;
use crate::support::net::{ACCESS_KEY, SECRET_KEY};
use crate::support::{ALWAYS, Fault, Proxy, Request};

const HOUR: Duration = Duration::from_secs(3600);
const IDENTITY: &str = "the-pods-identity";

/// Hands out the key `TEMP<n>`, where the test sets `n`. While that is 0, it is out of order.
struct Source {
    server: Server,
    generation: Arc<AtomicUsize>,
}

type Reply = fn(&http::Request<Bytes>, key: &str, expiry: &str) -> Option<String>;

impl Source {
    fn start(life: Duration, reply: Reply) -> Self {
        let generation = Arc::new(AtomicUsize::new(1));
        let current = generation.clone();
        let server = Server::start(None, move |request| {
            let expiry = humantime::format_rfc3339_seconds(SystemTime::now() + life).to_string();
            let (status, body) = match current.load(SeqCst) {
                0 => (500, String::new()),
                n => reply(&request, &format!("TEMP{n}"), &expiry)
                    .map_or((403, String::new()), |body| (200, body)),
            };
            async move { http::Response::builder().status(status).body(body.into()).unwrap() }
        });
        Self { server, generation }
    }

    fn url(&self) -> String {
        format!("http://{}", self.server.address)
    }
}

fn container(request: &http::Request<Bytes>, key: &str, expiry: &str) -> Option<String> {
    let keys = json!({
        "AccessKeyId": key,
        "SecretAccessKey": SECRET_KEY,
        "Token": format!("token-of-{key}"),
        "Expiration": expiry,
    });
    (request.headers().get("authorization")? == IDENTITY).then(|| keys.to_string())
}

fn sts(request: &http::Request<Bytes>, key: &str, expiry: &str) -> Option<String> {
    let form = String::from_utf8_lossy(request.body());
    form.contains(&format!("WebIdentityToken={IDENTITY}")).then(|| {
        format!(
            "<AssumeRoleWithWebIdentityResponse><AssumeRoleWithWebIdentityResult><Credentials>\
             <AccessKeyId>{key}</AccessKeyId><SecretAccessKey>{SECRET_KEY}</SecretAccessKey>\
             <SessionToken>token-of-{key}</SessionToken><Expiration>{expiry}</Expiration>\
             </Credentials></AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>"
        )
    })
}

fn without_keys() -> Scene {
    let scene = Scene::pushed();
    scene.sandbox.unset_env("AWS_ACCESS_KEY_ID");
    scene.sandbox.unset_env("AWS_SECRET_ACCESS_KEY");
    scene.sandbox.write("token", IDENTITY);
    scene.server.start_session("TEMP1");
    scene
}

fn in_a_container(life: Duration) -> (Scene, Source) {
    let (scene, source) = (without_keys(), Source::start(life, container));
    scene.sandbox.set_env("AWS_CONTAINER_CREDENTIALS_FULL_URI", source.url());
    scene.sandbox.set_env("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "token");
    (scene, source)
}

fn with_web_identity() -> (Scene, Source) {
    let (scene, source) = (without_keys(), Source::start(HOUR, sts));
    scene.sandbox.set_env("AWS_ENDPOINT_URL", source.url());
    scene.sandbox.set_env("AWS_ENDPOINT_URL_STS", source.url());
    scene.sandbox.set_env("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/reader");
    scene.sandbox.set_env("AWS_WEB_IDENTITY_TOKEN_FILE", "token");
    (scene, source)
}

fn signed_by(key: &'static str) -> impl Fn(&Request) -> bool {
    move |request| request.is_pack_read() && request.headers["authorization"].contains(key)
}

fn survives_expiry_during_the_download(scene: &Scene, source: &Source, outage: bool) {
    let gate = scene.proxy.hold(Request::is_pack_read);
    let mut child = scene.sandbox.command(PREPARE).arg("-v").spawn();
    gate.wait();
    scene.server.expire_sessions();
    scene.server.start_session("TEMP2");
    source.generation.store(if outage { 0 } else { 2 }, SeqCst);
    gate.release();
    if outage {
        // The second refusal shows that a renewal was tried in between, and failed.
        let refused = || scene.proxy.count(|request| request.status == Some(400));
        crate::support::wait_until("a renewal fails", || refused() > 1 || !child.is_running());
        source.generation.store(2, SeqCst);
    }
    scene
        .delivered(child.wait())
        .never_says(SECRET_KEY)
        .never_says("token-of")
        .never_says(IDENTITY);
    assert!(scene.proxy.count(signed_by("TEMP1")) > 0 && scene.proxy.count(signed_by("TEMP2")) > 0);
}

#[test]
fn web_identity_credentials_are_renewed_during_a_transfer() {
    let (scene, source) = with_web_identity();
    survives_expiry_during_the_download(&scene, &source, false);
}

#[test]
fn container_credentials_are_renewed_during_a_transfer_even_after_an_outage() {
    let (scene, source) = in_a_container(HOUR);
    survives_expiry_during_the_download(&scene, &source, true);
}

#[test]
fn credentials_are_renewed_before_the_server_complains() {
    let (scene, source) = in_a_container(Duration::from_secs(2));
    scene.server.start_session("TEMP2");
    let first_read =
        move |request: &Request| request.is_pack_read() && source.generation.swap(2, SeqCst) == 1;
    scene.proxy.inject(2, first_read, Fault::Delay(Duration::from_millis(1500)));
    scene.prepares();
    assert!(scene.proxy.count(signed_by("TEMP2")) > 0);
    assert_eq!(scene.proxy.count(|request| request.status == Some(400)), 0);
}

#[test]
fn a_credential_endpoint_on_the_node_is_not_shown_to_the_proxy() {
    let (scene, source) = in_a_container(HOUR);
    let outgoing = Proxy::to(scene.server.address());
    scene.sandbox.set_env("HTTP_PROXY", outgoing.url());
    scene.prepares();
    assert!(outgoing.count(Request::is_pack_read) > 0);
    assert_eq!(outgoing.count(|it| it.headers["host"] == source.server.address.to_string()), 0);
}

#[test]
fn a_source_that_refuses_is_named() {
    for (scene, _source) in [in_a_container(HOUR), with_web_identity()] {
        scene.sandbox.write("token", "hunter2");
        let outcome = scene.sandbox.run(PREPARE).fails("denied");
        outcome.says("cannot get AWS credentials").never_says("hunter2");
    }
}

#[test]
fn an_expired_token_that_cannot_be_renewed_fails_at_once() {
    let scene = Scene::pushed();
    scene.server.start_session("TEMP1");
    scene.server.expire_sessions();
    scene.sandbox.set_env("AWS_ACCESS_KEY_ID", "TEMP1");
    scene.sandbox.set_env("AWS_SESSION_TOKEN", "token-of-TEMP1");
    scene.sandbox.run(PREPARE).fails("denied").says("expired").never_says("gave up");
}

#[test]
fn a_temporary_key_is_renewed_if_the_server_forgot_it_but_not_if_it_never_knew_it() {
    let (scene, source) = in_a_container(HOUR);
    scene.proxy.inject(1, Request::is_pack_read, Fault::Refuse(403, "InvalidAccessKeyId"));
    scene.prepares();
    source.generation.store(2, SeqCst);
    scene.sandbox.run(PREPARE).fails("denied").says("access key").never_says("gave up");
}

#[test]
fn profiles_give_keys_from_a_file_or_a_program() {
    let scene = without_keys();
    let keys = json!({"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY});
    scene.sandbox.write("keys.json", keys.to_string());
    scene.sandbox.write("broken.json", keys.to_string().replace('}', ",]"));
    let profiles = format!(
        "[file]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n\
         [program]\ncredential_process = /bin/cat keys.json\n\
         [garbled]\ncredential_process = /bin/cat broken.json\n\
         [failing]\ncredential_process = /bin/cat keys.json absent >&2\n"
    );
    scene.sandbox.write("aws-credentials", profiles);
    let with = |profile| scene.sandbox.command(PREPARE).env("AWS_PROFILE", profile).run();
    scene.delivered(with("file"));
    scene.delivered(with("program"));
    with("absent").fails("denied").says("for the profile absent");
    for profile in ["garbled", "failing"] {
        with(profile).fails("denied").says("AWS credentials").never_says(SECRET_KEY);
    }
}

#[test]
fn a_source_that_is_throttled_at_the_start_is_asked_again() {
    let throttled = Fault::Refuse(429, "TooManyRequests");
    let (container, sts) = (in_a_container(HOUR), with_web_identity());
    for ((scene, source), variable) in
        [(container, "AWS_CONTAINER_CREDENTIALS_FULL_URI"), (sts, "AWS_ENDPOINT_URL_STS")]
    {
        let busy = Proxy::to(source.server.address);
        busy.inject(4, |_| true, throttled.clone());
        scene.sandbox.set_env(variable, busy.url());
        scene.prepares();
        assert_eq!(busy.count(|request| request.faulted), 4);
    }
}

/// Asked through a role, because a web identity's request is unsigned and so names no region.
#[test]
fn sts_keeps_its_own_region_whatever_the_buckets_is() {
    let scene = without_keys();
    let sts = Proxy::to(scene.server.address());
    sts.inject(ALWAYS, |_| true, Fault::Refuse(403, "AccessDenied"));
    scene.sandbox.set_env("AWS_ENDPOINT_URL_STS", sts.url());
    scene.sandbox.write(
        "aws-credentials",
        format!(
            "[default]\nrole_arn = arn:aws:iam::000000000000:role/reader\nsource_profile = keys\n\
             [keys]\naws_access_key_id = {ACCESS_KEY}\naws_secret_access_key = {SECRET_KEY}\n"
        ),
    );
    for (own, of_bucket, expected) in [
        ("us-west-2", "eu-west-1", "us-west-2"),
        ("", "eu-west-1", "eu-west-1"),
        ("", "auto", "us-east-1"),
    ] {
        sts.reset();
        scene.sandbox.use_store(&format!("{}&region={of_bucket}", scene.proxy.store()));
        scene.sandbox.command(PREPARE).env("AWS_REGION", own).run().fails("denied");
        let signature = &sts.requests()[0].headers["authorization"];
        assert!(signature.contains(&format!("/{expected}/sts/")), "{signature}");
    }
}

#[test]
fn a_profile_from_aws_login_works() {
    let (scene, session) = (without_keys(), "arn:aws:iam::000000000000:user/someone");
    scene.sandbox.write("aws-config", format!("[default]\nlogin_session = {session}\n"));
    let expiry = humantime::format_rfc3339_seconds(SystemTime::now() + HOUR).to_string();
    let cached = json!({
        "accessToken": {
            "accessKeyId": "TEMP1",
            "secretAccessKey": SECRET_KEY,
            "sessionToken": "token-of-TEMP1",
            "accountId": "000000000000",
            "expiresAt": expiry,
        },
        "refreshToken": "unused",
        "clientId": "unused",
        "dpopKey": "unused",
    });
    let name = hex::encode(Sha256::digest(session));
    scene.sandbox.write(format!("login/{name}.json"), cached.to_string());
    scene.sandbox.set_env("AWS_LOGIN_CACHE_DIRECTORY", "login");
    scene.sandbox.set_env("AWS_ENDPOINT_URL", scene.proxy.url());
    scene.prepares();
    assert!(scene.proxy.count(signed_by("TEMP1")) > 0);
}
