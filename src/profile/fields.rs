//! From keys and values, in a file or on the command line, to a valid profile.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::document::{Item, Written};
use super::{MAX_PROFILE_BYTES, Profile, Schema, encoding, json, yaml};
use crate::digest::Digest;
use crate::error::{Error, Result, Setting};
use crate::text::escaped;

const SCHEMA: &str = "onggi.profile.v1";
const EXTRA_PREFIX: &str = "extra.";
pub const EXTRA: &str = "extra";
/// The keys that every profile has.
pub const KEYS: [&str; 14] = [
    "schema",
    "model_source",
    "options",
    "device",
    "runtime",
    "sdk",
    "compiler",
    "firmware",
    "format",
    "layout",
    "topology",
    "tp",
    "batch",
    "sequence",
];

/// `FIELD=VALUE` or `extra.KEY=VALUE`, checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Assignment {
    field: String,
    value: String,
}

/// Items by their field: one of [`KEYS`], or `extra.KEY`.
type Fields = BTreeMap<String, Item>;

/// Reads a profile in JSON or YAML. `sets` come first, so they may supply what the file lacks.
pub fn parse(bytes: &[u8], sets: &[Assignment]) -> Result<Profile> {
    if bytes.len() > MAX_PROFILE_BYTES {
        return Err(Error::invalid("the profile is larger than 64 KiB")
            .hint("check that this is the right file"));
    }
    let text = encoding::decode(bytes)?;
    if text.trim_start().starts_with("```") {
        return Err(Error::invalid("the profile is inside a Markdown code fence")
            .hint("remove the lines with ```"));
    }
    let items = if text.trim_start().starts_with(['{', '/']) {
        // YAML may open with a brace too.
        json::read(&text).or_else(|error| yaml::read(&text).map_err(|_| error))?
    } else {
        yaml::read(&text)?
    };
    let mut fields = collect(items)?;
    fields.extend(sets.iter().map(|set| (set.field.clone(), set.item())));
    build(&fields)
}

impl Assignment {
    fn item(&self) -> Item {
        Item { key: self.field.clone(), line: None, value: Written::Text(self.value.clone()) }
    }
}

impl FromStr for Assignment {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (field, value) = text.split_once('=').ok_or_else(|| {
            Error::invalid(format!("{} has no value", quoted(text)))
                .hint("write FIELD=VALUE, such as firmware=2026.4.0 or extra.driver=2026.4.1")
        })?;
        let field = match field.trim().strip_prefix(EXTRA_PREFIX) {
            Some(key) => format!("{EXTRA_PREFIX}{}", key.trim()),
            None => field.trim().into(),
        };
        let set = Self { field, value: value.into() };
        let item = set.item();
        match set.field.as_str() {
            EXTRA => return Err(item.refused("has keys of its own", "write extra.KEY=VALUE")),
            "schema" => item.schema().map(drop)?,
            "model_source" | "options" => item.digest().map(drop)?,
            "tp" | "batch" | "sequence" => item.number().map(drop)?,
            key if KEYS.contains(&key) => item.text().map(drop)?,
            key if key.starts_with(EXTRA_PREFIX) => item.extra().map(drop)?,
            _ => return Err(item.unknown()),
        }
        Ok(set)
    }
}

fn collect(items: Vec<Item>) -> Result<Fields> {
    // Under another schema, that is the news, and not the keys that came with it.
    if let Some(schema) = items.iter().find(|item| item.key == "schema")
        && schema.text().is_ok_and(|text| text.starts_with("onggi.profile."))
    {
        schema.schema()?;
    }
    let mut fields = Fields::new();
    for mut item in items {
        if item.key == EXTRA {
            let inner = match std::mem::replace(&mut item.value, Written::Null) {
                Written::Map(inner) => inner,
                Written::Null => Vec::new(),
                _ => {
                    let hint = "write it as extra: {\"driver\": \"2026.4.1\"}";
                    return Err(item.refused("is not a mapping of keys to text", hint));
                }
            };
            insert(&mut fields, item)?;
            for item in inner {
                insert(&mut fields, Item { key: format!("{EXTRA_PREFIX}{}", item.key), ..item })?;
            }
        } else if KEYS.contains(&item.key.as_str()) {
            insert(&mut fields, item)?;
        } else {
            return Err(item.unknown());
        }
    }
    Ok(fields)
}

fn insert(fields: &mut Fields, item: Item) -> Result<()> {
    if let Some(first) = fields.get(&item.key) {
        let first = first.line.map(|line| format!(", first on line {line}")).unwrap_or_default();
        return Err(item.refused(&format!("is given twice{first}"), "keep one of them"));
    }
    fields.insert(item.key.clone(), item);
    Ok(())
}

fn build(fields: &Fields) -> Result<Profile> {
    let missing: Vec<_> = KEYS.into_iter().filter(|&key| !fields.contains_key(key)).collect();
    if !missing.is_empty() {
        let cause = match missing[..] {
            _ if fields.is_empty() => "the profile is empty".into(),
            [key] => format!("{key} is missing"),
            _ => format!("{} are missing", missing.join(", ")),
        };
        return Err(Error::invalid(cause)
            .adjust(Setting::Profile, "give every key that `onggi profile template` shows"));
    }
    let extra = fields.values().filter(|item| item.key.starts_with(EXTRA_PREFIX));
    Ok(Profile {
        schema: fields["schema"].schema()?,
        model_source: fields["model_source"].digest()?,
        options: fields["options"].digest()?,
        device: fields["device"].text()?,
        runtime: fields["runtime"].text()?,
        sdk: fields["sdk"].text()?,
        compiler: fields["compiler"].text()?,
        firmware: fields["firmware"].text()?,
        format: fields["format"].text()?,
        layout: fields["layout"].text()?,
        topology: fields["topology"].text()?,
        tp: fields["tp"].number()?,
        batch: fields["batch"].number()?,
        sequence: fields["sequence"].number()?,
        extra: extra.map(Item::extra).collect::<Result<_>>()?,
    })
}

impl Item {
    fn schema(&self) -> Result<Schema> {
        match self.text()?.as_str() {
            SCHEMA => Ok(Schema::V1),
            other => Err(self.refused(
                &format!("is {}", quoted(other)),
                &format!("write {SCHEMA}, or upgrade onggi if that is a later schema"),
            )),
        }
    }

    fn text(&self) -> Result<String> {
        match &self.value {
            Written::Bare(bare) => Err(self.refused(
                &format!("is {}, which JSON does not read as text", quoted(bare)),
                &format!("quote it: \"{}\"", clipped(bare)),
            )),
            _ => self.scalar().map(str::to_owned),
        }
    }

    fn digest(&self) -> Result<Digest> {
        let hint = "write sha256: and 64 hex digits, as `onggi digest PATH` prints them";
        let text = self.scalar()?;
        match text.parse() {
            Ok(Digest(bytes)) if bytes == [0; 32] => Err(self.refused("is all zeros", hint)),
            Ok(digest) => Ok(digest),
            Err(_) => Err(self.refused(&format!("is {}, not a digest", quoted(text)), hint)),
        }
    }

    fn number(&self) -> Result<u32> {
        let text = self.scalar()?;
        // Tools that keep every number as a float write 4.0. More zeros could be thousands.
        let number = text.strip_suffix(".0").unwrap_or(text).parse();
        number.ok().filter(|&number| number > 0).ok_or_else(|| {
            let hint = format!("write a whole number from 1 to {}, in plain digits", u32::MAX);
            self.refused(&format!("is {}", quoted(text)), &hint)
        })
    }

    fn extra(&self) -> Result<(String, String)> {
        let key = &self.key[EXTRA_PREFIX.len()..];
        // `<<` is YAML's merge key, which would otherwise pass for a name.
        if key.is_empty() || key == "<<" || is_placeholder(key) || key.contains(is_invisible) {
            return Err(self.refused("is not a usable key", "name it in plain text"));
        }
        Ok((key.into(), self.text()?))
    }

    /// The value without the space around it, unless it says nothing about the build.
    fn scalar(&self) -> Result<&str> {
        let text = match &self.value {
            Written::Text(text) | Written::Bare(text) => text.trim(),
            Written::Null => "",
            Written::Map(_) | Written::Other => {
                return Err(self.refused("is a list or a mapping", "give it a single value"));
            }
        };
        let (fault, hint) = if text.is_empty() {
            ("is blank".into(), "give it its exact value")
        } else if text == "*" || text.eq_ignore_ascii_case("unknown") {
            (format!("is '{text}'"), "give it its exact value, since nothing matches by wildcard")
        } else if is_placeholder(text) {
            (format!("is still the placeholder {}", quoted(text)), "give it its exact value")
        } else if let Some(found) = text.chars().find(|&c| is_invisible(c)) {
            let code = u32::from(found);
            (format!("holds the control character U+{code:04X}"), "type the value again")
        } else {
            return Ok(text);
        };
        Err(self.refused(&fault, hint))
    }

    fn unknown(&self) -> Error {
        let typed = clipped(&self.key).to_lowercase();
        let likeness = |key: &&str| strsim::jaro_winkler(&typed, key);
        let keys = KEYS.into_iter().chain([EXTRA]);
        let nearest = keys.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).unwrap_or(EXTRA);
        let hint = match likeness(&nearest) {
            0.8.. if !typed.starts_with(EXTRA_PREFIX) => format!("did you mean '{nearest}'?"),
            _ => format!("the nearest is '{nearest}', and keys of your own go under extra"),
        };
        self.located(Error::invalid(format!("unknown key {}", quoted(&self.key))).hint(hint))
    }

    fn refused(&self, fault: &str, hint: &str) -> Error {
        self.located(Error::invalid(format!("{} {fault}", clipped(&self.key))).hint(hint))
    }

    fn located(&self, error: Error) -> Error {
        match self.line {
            Some(line) => error.about(format!("line {line}")),
            None => error,
        }
    }
}

fn is_placeholder(text: &str) -> bool {
    text.strip_prefix("sha256:").unwrap_or(text).starts_with('<') && text.ends_with('>')
}

/// Characters that make two values differ although they look the same.
fn is_invisible(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{ad}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(c, '\u{2060}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
}

fn clipped(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((end, _)) => format!("{}…", escaped(&text[..end])),
        None => escaped(text),
    }
}

fn quoted(text: &str) -> String {
    format!("'{}'", clipped(text))
}
