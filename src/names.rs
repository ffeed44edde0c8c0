//! How users name artifacts: refs, digests and patterns over refs.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::text::escaped;

pub const MAX_REF_BYTES: usize = 512;

/// A valid ref name, in NFC.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct RefName(String);

/// A ref name in which `*` matches any text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern(String);

/// One artifact, as named on the command line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Artifact {
    Ref(RefName),
    Digest(Digest),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Candidate {
    Named(Artifact),
    Pattern(Pattern),
}

fn looks_like_digest(text: &str) -> bool {
    text.get(..7).is_some_and(|start| start.eq_ignore_ascii_case("sha256:"))
}

fn normalized(text: &str, allow_wildcard: bool) -> Result<String> {
    let name: String = text.nfc().collect();
    let fault = if name.is_empty() {
        "is empty"
    } else if name.len() > MAX_REF_BYTES {
        "is longer than 512 bytes"
    } else if name.contains(|c: char| c.is_whitespace() || c.is_control()) {
        "holds white space or a control character"
    } else if name.contains('*') && !allow_wildcard {
        "holds a *, which only a pattern may"
    } else if looks_like_digest(&name) {
        "starts with sha256:, as only a digest may"
    } else {
        return Ok(name);
    };
    let start: String = name.chars().take(80).collect();
    Err(Error::invalid(format!("the ref '{}' {fault}", escaped(start)))
        .hint("use a name such as llama/rngd/b4-s256"))
}

impl RefName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Pattern {
    pub fn everything() -> Self {
        Self("*".into())
    }

    /// The text before the first `*`, with which every match starts.
    pub fn prefix(&self) -> &str {
        self.0.split('*').next().unwrap_or_default()
    }

    pub fn matches(&self, name: &RefName) -> bool {
        let Some((wild, last)) = self.0.rsplit_once('*') else {
            return self.0 == name.0;
        };
        let middle = name.0.strip_prefix(self.prefix()).and_then(|rest| rest.strip_suffix(last));
        let mut parts = wild.split('*').skip(1);
        middle
            .and_then(|middle| parts.try_fold(middle, |rest, part| Some(rest.split_once(part)?.1)))
            .is_some()
    }
}

impl FromStr for RefName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        normalized(text, false).map(Self)
    }
}

impl TryFrom<String> for RefName {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        normalized(text, true).map(Self)
    }
}

impl FromStr for Artifact {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if looks_like_digest(text) {
            text.parse().map(Self::Digest)
        } else {
            text.parse().map(Self::Ref)
        }
    }
}

impl FromStr for Candidate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.contains('*') {
            text.parse().map(Self::Pattern)
        } else {
            text.parse().map(Self::Named)
        }
    }
}

impl TryFrom<String> for Candidate {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Candidate> for String {
    fn from(candidate: Candidate) -> Self {
        match candidate {
            Candidate::Named(Artifact::Digest(digest)) => digest.to_string(),
            Candidate::Named(Artifact::Ref(RefName(text))) | Candidate::Pattern(Pattern(text)) => {
                text
            }
        }
    }
}

impl From<Artifact> for Candidate {
    fn from(artifact: Artifact) -> Self {
        Self::Named(artifact)
    }
}

impl fmt::Display for RefName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&escaped(&self.0))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&escaped(&self.0))
    }
}

impl fmt::Display for Artifact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ref(name) => name.fmt(f),
            Self::Digest(digest) => digest.fmt(f),
        }
    }
}

impl fmt::Display for Candidate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(artifact) => artifact.fmt(f),
            Self::Pattern(pattern) => pattern.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decomposed_and_composed_names_are_one_ref() {
        let decomposed: RefName = "\u{1112}\u{1161}\u{11ab}/e\u{301}".parse().unwrap();
        assert_eq!(decomposed.as_str(), "한/é");
    }

    #[test]
    fn bad_names_are_refused() {
        for name in ["", "a b", "a\u{a0}b", "a\u{7}", "a*", "sha256:abc", &"x".repeat(513)] {
            assert!(name.parse::<RefName>().is_err(), "{name:?}");
        }
        assert!("x".repeat(512).parse::<RefName>().is_ok());
    }

    #[test]
    fn a_star_matches_any_text_and_nothing_else_is_special() {
        for (pattern, name, expected) in [
            ("llama/*", "llama/rngd/b4", true),
            ("llama/*", "llama", false),
            ("*", "x", true),
            ("a*a", "a", false),
            ("a*b*c", "a-c-b-c", true),
            ("a*b*c", "acb", false),
            ("a**b", "ab", true),
            ("a?[b]", "a?[b]", true),
            ("a?", "ab", false),
        ] {
            let found = pattern.parse::<Pattern>().unwrap().matches(&name.parse().unwrap());
            assert_eq!(found, expected, "{pattern} on {name}");
        }
    }
}
