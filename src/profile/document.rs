//! A profile as it was written, in either syntax: keys in order, with their lines.

use std::borrow::Cow;
use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, Visitor};

pub struct Item {
    pub key: String,
    pub line: Option<usize>,
    pub value: Written,
}

pub enum Written {
    /// Exactly as written: YAML's `2.10` and `no` are not a number and a truth value.
    Text(String),
    /// A JSON number or truth value, whose spelling other tools do not keep.
    Bare(String),
    Null,
    Map(Vec<Item>),
    /// A list, or anything under a key that is not ours.
    Other,
}

/// A key, which points into the source unless it was written with escapes.
pub struct Key<'a>(Cow<'a, str>);

impl Key<'_> {
    pub fn text(&self) -> &str {
        self.0.trim()
    }

    /// The parsers give no positions but for errors, so the line is told from where the key lies.
    pub fn item(&self, source: &str, value: Written) -> Item {
        let offset = self.0.as_ptr().addr().checked_sub(source.as_ptr().addr());
        let before = offset.filter(|&at| at < source.len()).and_then(|at| source.get(..at));
        let line = before.map(|before| 1 + before.matches('\n').count());
        Item { key: self.text().into(), line, value }
    }
}

impl<'de> Deserialize<'de> for Key<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Keys;

        impl<'de> Visitor<'de> for Keys {
            type Value = Key<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a key")
            }

            fn visit_borrowed_str<E: Error>(self, key: &'de str) -> Result<Key<'de>, E> {
                Ok(Key(key.into()))
            }

            fn visit_str<E: Error>(self, key: &str) -> Result<Key<'de>, E> {
                Ok(Key(key.to_owned().into()))
            }
        }

        deserializer.deserialize_str(Keys)
    }
}
