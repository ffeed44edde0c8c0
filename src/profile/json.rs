//! Reading a profile's JSON, keeping repeated keys and the spelling of numbers.

use std::fmt;

use serde::de::{Deserializer as _, Error as _, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::document::{Item, Key, Written};
use crate::error::{Error, Result};
use crate::text::shown;

pub fn read(source: &str) -> Result<Vec<Item>> {
    Object { source, is_top: true }.read(source).map_err(|error| {
        Error::invalid(format!("the JSON is malformed: {}", shown(error)))
            .hint("correct it, or start again from `onggi profile template`")
    })
}

#[derive(Clone, Copy)]
struct Object<'a> {
    source: &'a str,
    is_top: bool,
}

impl Object<'_> {
    fn read(self, text: &str) -> serde_json::Result<Vec<Item>> {
        let mut parser = serde_json::Deserializer::from_str(text);
        let items = parser.deserialize_map(self)?;
        parser.end().map(|()| items)
    }

    fn value(self, raw: &str) -> serde_json::Result<Written> {
        Ok(match raw.bytes().next() {
            Some(b'"') => Written::Text(serde_json::from_str(raw)?),
            Some(b'{') if self.is_top => Written::Map(Self { is_top: false, ..self }.read(raw)?),
            Some(b'{' | b'[') => Written::Other,
            Some(b'n') => Written::Null,
            _ => Written::Bare(raw.into()),
        })
    }
}

impl<'de> Visitor<'de> for Object<'_> {
    type Value = Vec<Item>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vec<Item>, A::Error> {
        let mut items = Vec::new();
        while let Some((key, raw)) = map.next_entry::<Key, &RawValue>()? {
            let broken = |_| A::Error::custom(format!("{} has a broken escape", key.text()));
            items.push(key.item(self.source, self.value(raw.get()).map_err(broken)?));
        }
        Ok(items)
    }
}
