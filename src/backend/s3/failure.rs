//! Turning what the network, the SDK and the server report into one sentence with a way out.

use std::error::Error as StdError;
use std::io;

use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_runtime_api::client::orchestrator::HttpResponse;
use rustls::CertificateError;

use crate::backend::location::is_region;
use crate::error::{Error, Kind};
use crate::text::escaped;

type Cause = dyn StdError + 'static;

const CHECK_NETWORK: &str = "check the server and the network, then try again";
const CHECK_ENDPOINT: &str = "check the endpoint, and that the server is running";

/// `error` and everything under it, including what an `io::Error` wraps.
fn causes(error: &Cause) -> impl Iterator<Item = &Cause> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(error) => error.get_ref().map(|inner| inner as &Cause),
        None => error.source(),
    })
}

fn find<T: StdError + 'static>(error: &Cause) -> Option<&T> {
    causes(error).find_map(Cause::downcast_ref)
}

/// Text from elsewhere, made fit for the middle of a sentence.
fn quoted(text: &str) -> String {
    let line = text.trim().lines().next().unwrap_or_default();
    let line = line.split(" (os error").next().unwrap_or_default().trim_end_matches('.');
    escaped(line.chars().take(200).collect::<String>())
}

fn root_cause(error: &Cause) -> String {
    quoted(&causes(error).last().unwrap_or(error).to_string()).to_lowercase()
}

pub fn passing(cause: String) -> Error {
    Error::new(Kind::Unavailable, cause).hint(CHECK_NETWORK).transient()
}

pub fn stalled(server: &str, seconds: u32) -> Error {
    passing(format!("a request to {server} stalled for {seconds} s"))
}

pub fn broken(server: &str, error: &Cause) -> Error {
    if find::<hyper::Error>(error).is_some_and(hyper::Error::is_parse) {
        return Error::new(Kind::Unavailable, format!("{server} does not answer in plain HTTP"))
            .hint("check the endpoint, and drop insecure=1 if it speaks HTTPS");
    }
    passing(format!("the connection to {server} broke: {}", root_cause(error)))
}

pub fn not_connecting(server: &str, seconds: u32) -> Error {
    passing(format!("cannot connect to {server}: timed out after {seconds} s")).hint(CHECK_ENDPOINT)
}

pub fn connecting(server: &str, error: &Cause) -> Error {
    if let Some(ours) = find::<Error>(error) {
        return ours.clone();
    }
    let failed = |reason: &str| format!("cannot connect to {server}: {reason}");
    let (reason, hint) = match find::<rustls::Error>(error) {
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => (
            "its certificate is signed by an unknown authority".into(),
            "name a file with that authority's certificate in AWS_CA_BUNDLE",
        ),
        Some(rustls::Error::InvalidCertificate(problem)) => (
            format!("its certificate is not valid: {}", quoted(&problem.to_string())),
            "check the endpoint's name, the certificate and this machine's clock",
        ),
        Some(rustls::Error::InvalidMessage(_)) => {
            ("it does not speak TLS".into(), "add insecure=1 to the store for plain HTTP")
        }
        _ => return passing(failed(&root_cause(error))).hint(CHECK_ENDPOINT),
    };
    Error::new(Kind::Unavailable, failed(&reason)).hint(hint)
}

pub fn no_credentials(error: &CredentialsError) -> Error {
    if matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
        let profile = std::env::var("AWS_PROFILE").map(|name| format!(" for the profile {name}"));
        let cause =
            format!("no AWS credentials were found{}", escaped(profile.unwrap_or_default()));
        return Error::new(Kind::Denied, cause).hint(
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or use \
             --no-sign-request for a public bucket",
        );
    }
    let (kind, reason) = match find::<Error>(error) {
        Some(network) => (network.kind, network.cause.clone()),
        None => (Kind::Denied, source_failure(error)),
    };
    Error::new(kind, format!("cannot get AWS credentials: {reason}"))
        .hint("check the profile, token file or endpoint that the AWS_* variables name")
}

fn source_failure(error: &Cause) -> String {
    if let Some(answer) = find::<aws_smithy_types::error::ErrorMetadata>(error) {
        return quoted(answer.code().unwrap_or("the request was refused"));
    }
    // Providers append the raw output of their source, which may hold keys.
    let reason = root_cause(error);
    let end = reason.find(['{', '"', '<']).into_iter().chain(reason.find("stderr")).min();
    reason[..end.unwrap_or(reason.len())].trim_end_matches([':', '.', ' ']).to_owned()
}

/// The failure that the transport or the credentials already put into words, if it is one.
pub fn ours(error: &Cause) -> Option<Error> {
    find::<Error>(error).cloned()
}

pub fn unsent(location: &str, error: &Cause) -> Error {
    Error::invalid(format!("cannot make a request to {location}: {}", root_cause(error)))
        .hint("check the store's address and the AWS_* variables")
}

/// What a server said when it turned a request down.
pub struct Refusal {
    pub status: u16,
    pub code: String,
    message: String,
    /// Where the server says the bucket is.
    pub region: Option<String>,
}

/// What was asked, for the message.
pub struct Asked<'a> {
    /// Completes "cannot …".
    pub action: String,
    pub bucket: &'a str,
    pub region: &'a str,
    pub anonymous: bool,
}

impl Refusal {
    pub fn new(response: &HttpResponse, code: Option<&str>, message: Option<&str>) -> Self {
        let body = String::from_utf8_lossy(response.body().bytes().unwrap_or_default());
        let in_body = || Some(body.split_once("<Region>")?.1.split_once('<')?.0);
        let region = response.headers().get("x-amz-bucket-region").or_else(in_body);
        Self {
            status: response.status().as_u16(),
            code: quoted(code.unwrap_or_default()),
            message: quoted(message.unwrap_or_default()),
            region: region.filter(|region| is_region(region)).map(str::to_owned),
        }
    }

    pub fn is_wrong_checksum(&self) -> bool {
        matches!(&*self.code, "BadDigest" | "InvalidDigest" | "XAmzContentChecksumMismatch")
    }

    pub fn is_missing_key(&self) -> bool {
        self.status == 404 && self.code == "NoSuchKey"
    }

    pub fn is_expired(&self) -> bool {
        matches!(&*self.code, "ExpiredToken" | "TokenRefreshRequired")
    }

    pub fn is_unknown_key(&self) -> bool {
        matches!(&*self.code, "InvalidToken" | "InvalidTokenId" | "InvalidAccessKeyId")
    }

    pub fn is_wrong_region(&self, ours: &str) -> bool {
        let elsewhere = self.region.as_deref().is_some_and(|region| region != ours);
        matches!(&*self.code, "PermanentRedirect" | "InvalidRegion")
            || (self.code == "AuthorizationHeaderMalformed" && self.region.is_none())
            || (elsewhere && matches!(self.status, 301 | 307 | 400))
    }

    pub fn explain(&self, asked: &Asked) -> Error {
        let Asked { action, bucket, region, anonymous } = asked;
        let said = format!("{} {}", self.status, self.code).trim_end().to_owned();
        let failed = |kind, reason: &str, hint: &str| {
            Error::new(kind, format!("cannot {action}: {reason} ({said})")).hint(hint)
        };
        let message = self.message.to_lowercase();
        let secret = "check AWS_SECRET_ACCESS_KEY, also for a space or a line end";
        let space = "free some space or raise the bucket's quota";
        match (self.status, &*self.code) {
            (_, "NoSuchBucket") => failed(
                Kind::NotFound,
                &format!("the bucket {bucket} does not exist"),
                "create it, or check its name and the endpoint",
            ),
            (_, "InvalidObjectState") => failed(
                Kind::Archived,
                "it was moved to an archive storage class",
                "restore it or push the same files again, and keep lifecycle rules from archiving \
                 the store",
            ),
            _ if self.is_wrong_region(region) => failed(
                Kind::Denied,
                &format!("{region} is the wrong region"),
                &format!(
                    "add region={} to the store, or set AWS_REGION",
                    self.region.as_deref().unwrap_or("NAME")
                ),
            ),
            (_, "SignatureDoesNotMatch") => failed(Kind::Denied, "the secret key is wrong", secret),
            // Garage has one code for every refusal.
            (403, _) if message.contains("invalid signature") => {
                failed(Kind::Denied, "the secret key is wrong", secret)
            }
            (_, code) if code == "InvalidAccessKeyId" || message.contains("no such key:") => {
                failed(
                    Kind::Denied,
                    "the server does not know the access key",
                    "check AWS_ACCESS_KEY_ID and the endpoint",
                )
            }
            _ if self.is_expired() || self.is_unknown_key() => failed(
                Kind::Denied,
                "the session token has expired or is not valid",
                "renew the credentials",
            ),
            (_, "RequestTimeTooSkewed") => failed(
                Kind::Denied,
                "this machine's clock is too far from the server's",
                "set the clock",
            ),
            (407, _) => failed(
                Kind::Denied,
                "the proxy wants a login",
                "put user:password@ into HTTP_PROXY, or list the store in NO_PROXY",
            ),
            (405 | 501, _) => failed(
                Kind::Denied,
                "the server does not allow that",
                "check that the endpoint is an S3 server, and not a read-only one",
            ),
            (507, _) => failed(Kind::NoSpace, "the store is full", space),
            (_, code) if code.contains("Quota") || message.contains("quota") => {
                failed(Kind::NoSpace, "the store is full", space)
            }
            (401 | 403, _) if *anonymous => failed(
                Kind::Denied,
                "access is denied without credentials",
                "drop --no-sign-request, or make the bucket public and listable",
            ),
            (401 | 403, _) => failed(
                Kind::Denied,
                "access is denied",
                "check the credentials and what the bucket's policy allows them",
            ),
            (_, code) if self.is_wrong_checksum() || code == "IncompleteBody" => {
                failed(Kind::Unavailable, "the upload was damaged on its way", CHECK_NETWORK)
                    .transient()
            }
            (429, _) | (_, "SlowDown") => failed(
                Kind::Unavailable,
                "the server asks for fewer requests",
                "try again later, or with fewer --workers",
            )
            .transient(),
            (408 | 500 | 502..=599, _) | (_, "RequestTimeout" | "OperationAborted") => {
                failed(Kind::Unavailable, "the server is in trouble", CHECK_NETWORK).transient()
            }
            (_, "") => failed(
                Kind::Unavailable,
                "the answer is not from an S3 server",
                "check the endpoint's port, and whether it needs insecure=1",
            ),
            _ => failed(
                Kind::Unavailable,
                &format!("the server says \"{}\"", self.message),
                "check the store's address and the server's log",
            ),
        }
    }
}
