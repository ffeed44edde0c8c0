//! Where a store is, as people write it.
//!
//! No message here repeats the whole text, which may hold a secret by mistake.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;
use url::Url;

use crate::error::{Error, Result};
use crate::text::escaped;

const FORMS: &str = "give a folder, file:///path or s3://bucket/prefix";
/// S3 keys hold 1,024 bytes, and ours need room after the prefix.
const LONGEST_PREFIX: usize = 512;
/// Servers that keep objects as files refuse longer path segments.
const LONGEST_SEGMENT: usize = 255;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Folder(PathBuf),
    S3(Bucket),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bucket {
    pub name: String,
    /// Empty, or ends with `/`.
    pub prefix: String,
    /// With its scheme, and no `/` at the end.
    pub endpoint: Option<String>,
    pub insecure: bool,
    pub region: Option<String>,
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().is_empty() {
            return Err(Error::invalid("the store is blank").hint(FORMS));
        }
        // A URL that was pasted with a space or a line end must not become a folder.
        let (scheme, rest) = text.trim().split_once(':').unwrap_or_default();
        let is_word = scheme.bytes().all(|b| b.is_ascii_alphanumeric() || b"+-".contains(&b));
        match (scheme.to_ascii_lowercase().as_str(), rest.strip_prefix("//")) {
            ("s3", Some(rest)) => Bucket::parse(rest).map(Self::S3),
            ("file", Some(rest)) => folder(rest.strip_prefix("localhost").unwrap_or(rest)),
            ("file", None) => folder(rest),
            ("s3", None) => Err(Error::invalid("the store lacks the // after s3:").hint(FORMS)),
            ("http" | "https", Some(_)) => Err(Error::invalid("a store is not an HTTP address")
                .hint("write s3://bucket/prefix?endpoint=host:port")),
            (_, Some(_)) if is_word => {
                Err(Error::invalid(format!("unknown kind of store {scheme}://")).hint(FORMS))
            }
            _ => Ok(Self::Folder(text.into())),
        }
    }
}

fn folder(path: &str) -> Result<Location> {
    let bytes: Vec<u8> = percent_decode_str(path).collect();
    if !path.starts_with('/') || path.contains('?') || bytes.contains(&0) {
        return Err(Error::invalid(
            "a file:// store is an absolute path, without host or parameters",
        )
        .hint("write file:///path, or just the folder"));
    }
    Ok(Location::Folder(OsString::from_vec(bytes).into()))
}

fn holds_credentials() -> Error {
    Error::invalid("the store's address holds credentials")
        .hint("put them in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
}

impl Bucket {
    fn parse(text: &str) -> Result<Self> {
        let (path, query) = text.split_once('?').unwrap_or((text, ""));
        let (name, prefix) = path.split_once('/').unwrap_or((path, ""));
        // A secret may hold a slash, which puts the `@` after what looks like the bucket.
        if name.contains('@') || (name.contains(':') && text.contains('@')) {
            return Err(holds_credentials());
        }
        let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if !(3..=255).contains(&name.len()) || !name.bytes().all(allowed) || name.starts_with('.') {
            return Err(Error::invalid("the store's bucket name is not valid").hint(
                "write s3://bucket/prefix, with 3 or more letters, digits, dots or hyphens for \
                 the bucket, and name the server with ?endpoint=host:port",
            ));
        }
        let mut bucket = Self { name: name.into(), prefix: prefix_of(prefix)?, ..Self::default() };
        let (mut endpoint, mut insecure) = (None, None);
        for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
            let (key, value) = parameter.split_once('=').unwrap_or((parameter, ""));
            let slot = match key {
                "endpoint" => &mut endpoint,
                "insecure" => &mut insecure,
                "region" => &mut bucket.region,
                _ => {
                    let is_word = key.len() < 20 && key.bytes().all(allowed);
                    let key = if is_word { format!(" `{key}`") } else { String::new() };
                    return Err(Error::invalid(format!("the store has an unknown parameter{key}"))
                        .hint("use endpoint, insecure or region"));
                }
            };
            let value = percent_decode_str(value).decode_utf8_lossy().into_owned();
            if value.is_empty() || slot.replace(value).is_some() {
                return Err(Error::invalid(format!("the store's `{key}` is empty or repeated"))
                    .hint("give it one value"));
            }
        }
        bucket.insecure = match insecure.as_deref() {
            Some("1" | "true") => true,
            Some("0" | "false") | None => false,
            Some(_) => {
                return Err(Error::invalid("the store's `insecure` is neither 0 nor 1")
                    .hint("write insecure=1 for plain HTTP"));
            }
        };
        if bucket.region.as_deref().is_some_and(|region| !is_region(region)) {
            return Err(Error::invalid("the store's `region` is not valid")
                .hint("write it like region=eu-west-1"));
        }
        bucket.endpoint = endpoint.map(|text| endpoint_of(&text, bucket.insecure)).transpose()?;
        Ok(bucket)
    }
}

pub fn is_region(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
    (1..64).contains(&text.len()) && text.bytes().all(allowed)
}

fn prefix_of(text: &str) -> Result<String> {
    let segments = || text.split('/').filter(|segment| !segment.is_empty());
    let unusable = |segment: &str| {
        matches!(segment, "." | "..")
            || segment.len() > LONGEST_SEGMENT
            || segment.contains(char::is_control)
    };
    if text.len() > LONGEST_PREFIX || segments().any(unusable) {
        return Err(Error::invalid("the store's prefix is not valid").hint(format!(
            "use up to {LONGEST_PREFIX} bytes, {LONGEST_SEGMENT} between slashes, without `.`, \
             `..` or control characters"
        )));
    }
    Ok(segments().flat_map(|segment| [segment, "/"]).collect())
}

/// A server's address as a URL. Without a scheme, `insecure` chooses one.
pub fn endpoint_of(text: &str, insecure: bool) -> Result<String> {
    if text.contains('@') {
        return Err(holds_credentials());
    }
    let scheme = match (text.contains("://"), insecure) {
        (true, _) => "",
        (false, true) => "http://",
        (false, false) => "https://",
    };
    let url = Url::parse(&format!("{scheme}{}", text.trim()))
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .filter(|url| url.query().is_none() && url.fragment().is_none())
        .ok_or_else(|| {
            Error::invalid("the store's endpoint is not valid")
                .hint("write host:port or https://host:port")
        })?;
    if insecure && url.scheme() == "https" {
        return Err(Error::invalid("insecure=1 means plain HTTP, but the endpoint says https://")
            .hint("drop one of them; to trust a private CA, set AWS_CA_BUNDLE"));
    }
    Ok(url.as_str().trim_end_matches('/').to_owned())
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => f.write_str(&escaped(path.display())),
            Self::S3(bucket) => bucket.fmt(f),
        }
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = format!("{}/{}", self.name, self.prefix);
        write!(f, "s3://{}", escaped(path.trim_end_matches('/')))?;
        let implied = if self.insecure { "http://" } else { "https://" };
        let parameters = [
            ("endpoint", self.endpoint.as_deref().map(|url| url.trim_start_matches(implied))),
            ("insecure", self.insecure.then_some("1")),
            ("region", self.region.as_deref()),
        ];
        let given = parameters.into_iter().filter_map(|(key, value)| Some((key, value?)));
        for (n, (key, value)) in given.enumerate() {
            write!(f, "{}{key}={value}", if n == 0 { '?' } else { '&' })?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::error::Kind;

    #[test]
    fn every_form_is_understood() {
        for (text, escaped) in [
            ("models", "models"),
            ("./a:b", "./a:b"),
            ("/srv/a://b", "/srv/a://b"),
            ("file:///srv/my%20store", "/srv/my store"),
            ("file://localhost/srv", "/srv"),
            ("file:/srv", "/srv"),
            ("s3://bucket", "s3://bucket"),
            (" S3://bucket//a/모델@1/\n", "s3://bucket/a/모델@1"),
            ("s3://bkt?insecure=true&endpoint=h:9000", "s3://bkt?endpoint=h:9000&insecure=1"),
            ("s3://bkt/p?endpoint=http%3A%2F%2Fh:1/", "s3://bkt/p?endpoint=http://h:1"),
            ("s3://bkt?endpoint=[::1]:9&region=r-1", "s3://bkt?endpoint=[::1]:9&region=r-1"),
        ] {
            let location: Location = text.parse().unwrap();
            assert_eq!(location.to_string(), escaped);
            assert_eq!(escaped.parse::<Location>().unwrap(), location);
        }
    }

    #[test]
    fn mistakes_are_named_and_secrets_never_repeated() {
        for (text, cause) in [
            ("", "blank"),
            ("gs://bucket", "gs://"),
            ("https://key:hunter2@host/bucket", "HTTP address"),
            ("s3:/bucket", "//"),
            ("s3://", "bucket name"),
            ("s3://host:9000/bucket", "bucket name"),
            ("file://host/path", "absolute"),
            ("s3://key:hunter2@bucket/p", "credentials"),
            ("s3://key:hunter2/x@bucket/p", "credentials"),
            ("s3://bucket?endpoint=key:hunter2@host", "credentials"),
            ("s3://bucket?secret_key=hunter2", "`secret_key`"),
            ("s3://bucket?region=a&region=b", "repeated"),
            ("s3://bucket?region=a/b", "`region`"),
            ("s3://bucket?insecure=yes", "neither"),
            ("s3://bucket?endpoint=host:port", "endpoint"),
            ("s3://bucket?endpoint=https://h&insecure=1", "plain HTTP"),
            ("s3://bucket/a/../b", "prefix"),
        ] {
            let error = text.parse::<Location>().unwrap_err();
            assert_eq!(error.kind, Kind::InvalidInput);
            assert!(error.cause.contains(cause), "{text}: {error}");
            assert!(!error.to_string().contains("hunter2"), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: proptest::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_is_a_location_or_invalid_input(
            text in "(s3://|file://|s3://bucket/|s3://bucket\\?endpoint=)?\\PC{0,20}"
        ) {
            match text.parse::<Location>() {
                Ok(location) => prop_assert!(!location.to_string().is_empty()),
                Err(error) => prop_assert_eq!(error.kind, Kind::InvalidInput),
            }
        }
    }
}
