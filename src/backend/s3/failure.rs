//! Turning what the network and the SDK report into one sentence with a way out.

use std::error::Error as StdError;
use std::io;

use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_types::error::ErrorMetadata;
use rustls::CertificateError;

use super::environment::profile_name;
use super::refusal::is_throttling;
use crate::error::{Error, Kind, Setting};
use crate::text::escaped;

type Cause = dyn StdError + 'static;

pub const CHECK_NETWORK: &str = "check the server and the network, then try again";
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
pub fn quoted(text: &str) -> String {
    let line = text.trim().lines().next().unwrap_or_default();
    let line = line.split(" (os error").next().unwrap_or_default().trim_end_matches('.');
    escaped(line.chars().take(500).collect::<String>())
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
        Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            let cause = failed("its certificate is signed by an unknown authority");
            return Error::new(Kind::Unavailable, cause).adjust(
                Setting::Store,
                "name a file with that authority's certificate, or the server's own, in \
                 AWS_CA_BUNDLE",
            );
        }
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

/// `status` is that of the last answer from a source, which the SDK's errors do not carry.
pub fn no_credentials(error: &CredentialsError, status: Option<u16>) -> Error {
    if matches!(error, CredentialsError::CredentialsNotLoaded(_)) {
        let profile = profile_name().map(|name| format!(" for the profile {name}"));
        let cause =
            format!("no AWS credentials were found{}", escaped(profile.unwrap_or_default()));
        return Error::new(Kind::Denied, cause).adjust(
            Setting::Credentials,
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, or use \
             --no-sign-request for a public bucket",
        );
    }
    let code = find::<ErrorMetadata>(error).and_then(ErrorMetadata::code).unwrap_or_default();
    let is_busy = |status: &u16| {
        matches!(status, 429 | 500..) || is_throttling(code) || code == "IDPCommunicationError"
    };
    let timed_out = matches!(error, CredentialsError::ProviderTimedOut(_))
        || find::<tokio::time::error::Elapsed>(error).is_some();
    let reason = match (ours(error), status.filter(is_busy)) {
        (Some(network), _) => network,
        _ if timed_out => Error::new(Kind::Unavailable, "their source does not answer"),
        (_, Some(status)) => passing(format!("their source is busy or in trouble ({status})")),
        _ => Error::new(Kind::Denied, source_failure(error)),
    };
    reason.about("cannot get AWS credentials").adjust(
        Setting::Credentials,
        "check the profile, token file or endpoint that the AWS_* variables name",
    )
}

fn source_failure(error: &Cause) -> String {
    if let Some(answer) = find::<ErrorMetadata>(error) {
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
        .adjust(Setting::Store, "check the store's address and the AWS_* variables")
}
