//! Reading a profile's JSON, keeping repeated keys and the spelling of numbers.

use std::fmt;

use serde::de::{Deserializer as _, Error as _, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::document::{Item, Key, Written};
use crate::error::{Error, Result, Setting};
use crate::text::escaped;

pub fn read(source: &str) -> Result<Vec<Item>> {
    let source = &relax(source);
    Object { source, is_top: true }.read(source).map_err(|error| {
        Error::invalid(format!("the JSON is malformed: {}", escaped(error)))
            .adjust(Setting::Profile, "correct it, or start again from `onggi profile template`")
    })
}

/// Blanks the comments and trailing commas that editors allow, and the no-break spaces that web
/// pages add. Everything keeps its line.
fn relax(source: &str) -> String {
    let mut plain = String::new();
    let mut open_comma = None;
    let mut rest = source;
    while let Some(first) = rest.chars().next() {
        let comment = if rest.starts_with("//") {
            rest.lines().next()
        } else {
            rest.strip_prefix("/*").and_then(|text| text.find("*/")).map(|end| &rest[..end + 4])
        };
        let len = match (comment, first) {
            (Some(comment), _) => comment.len(),
            (None, '"') => string_len(rest),
            (None, _) => first.len_utf8(),
        };
        let (token, after) = rest.split_at(len);
        rest = after;
        if comment.is_some() || first.is_whitespace() {
            plain.extend(token.chars().map(|c| if c == '\n' { c } else { ' ' }));
            continue;
        }
        if let (Some(at), '}') = (open_comma, first) {
            plain.replace_range(at..=at, " ");
        }
        open_comma = (first == ',').then_some(plain.len());
        plain.push_str(token);
    }
    plain
}

/// The length of the quoted string that `text` starts with.
fn string_len(text: &str) -> usize {
    let mut escaped = true;
    let closes = |c| {
        let closes = c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        closes
    };
    text.find(closes).map_or(text.len(), |at| at + 1)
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
