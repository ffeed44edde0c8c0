//! A command's result, gathered as it goes so that a failure still shows what was found, and the
//! one place where it becomes output and an exit code.

use std::io::{ErrorKind, Write, stdout};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::{RawValue, to_raw_value};

use super::console::Console;
use crate::error::{Kind, Result};
use crate::text::escaped;

pub struct Output {
    is_json: bool,
    console: Console,
    content: Mutex<Content>,
}

#[derive(Default)]
struct Content {
    fields: Vec<(String, Box<RawValue>)>,
    text: String,
    summary: String,
    /// Set once it has been written.
    exit_code: Option<u8>,
}

impl Content {
    fn set(&mut self, key: &str, value: Box<RawValue>) {
        match self.fields.iter_mut().find(|(known, _)| known == key) {
            Some((_, old)) => *old = value,
            None => self.fields.push((key.into(), value)),
        }
    }
}

impl<'de> Visitor<'de> for &mut Content {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        while let Some((key, value)) = fields.next_entry::<String, _>()? {
            self.set(&key, value);
        }
        Ok(())
    }
}

fn raw(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("reports are plain data")
}

impl Output {
    pub fn new(is_json: bool, console: Console) -> Self {
        Self { is_json, console, content: Mutex::default() }
    }

    /// Sets a key of the JSON object.
    pub fn set(&self, key: &str, value: &impl Serialize) {
        if self.is_json {
            self.content.lock().set(key, raw(value));
        }
    }

    /// Sets a key for each field of a report, in the order in which it declares them.
    pub fn record(&self, report: &impl Serialize) {
        if self.is_json {
            let mut content = self.content.lock();
            let report = raw(report);
            let mut parser = serde_json::Deserializer::from_str(report.get());
            parser.deserialize_map(&mut *content).expect("a report is an object");
        }
    }

    /// Adds lines to what standard output has in place of the JSON.
    pub fn print(&self, lines: impl AsRef<str>) {
        append(&mut self.content.lock().text, lines.as_ref());
    }

    /// The same for text that must come out byte for byte, with no line end added.
    pub fn print_exact(&self, text: &str) {
        self.content.lock().text.push_str(text);
    }

    /// Adds lines for people to standard error. `--quiet` hides them unless the command fails.
    pub fn sum_up(&self, lines: impl AsRef<str>) {
        append(&mut self.content.lock().summary, lines.as_ref());
    }

    /// Writes the result, unless that has been done, and returns the exit code.
    pub fn emit(&self, outcome: Result<()>, signal: Option<u8>) -> u8 {
        let mut content = self.content.lock();
        if let Some(code) = content.exit_code {
            return code;
        }
        self.console.clear_progress();
        if let Err(error) = &outcome {
            content.set("error", raw(&error.to_string()));
            content.set("error_kind", raw(&error.kind.name()));
        }
        let written = self.write_result(&content);
        // The error comes last, where the tail of a container's log has it.
        if !content.summary.is_empty() && (outcome.is_err() || !self.console.is_quiet()) {
            self.console.say(&content.summary);
        }
        let code = match (outcome, written) {
            (Err(error), _) => {
                let prefix = if error.kind == Kind::Cancelled { "" } else { "error: " };
                self.console.say(&format!("{prefix}{}", escaped(&error)));
                signal.map_or(if error.kind == Kind::InvalidInput { 2 } else { 1 }, |n| 128 + n)
            }
            // Whoever closed the pipe, such as `head`, has read what it wanted.
            (Ok(()), Err(cause)) if cause.kind() != ErrorKind::BrokenPipe => {
                self.console.say(&format!(
                    "error: cannot write the result: {cause}; check where the output goes"
                ));
                1
            }
            (Ok(()), _) => 0,
        };
        *content.exit_code.insert(code)
    }

    fn write_result(&self, content: &Content) -> std::io::Result<()> {
        let mut out = std::io::BufWriter::new(stdout().lock());
        if self.is_json {
            let fields = content.fields.iter().map(|(key, value)| (key, value));
            serde::Serializer::collect_map(&mut serde_json::Serializer::new(&mut out), fields)?;
            out.write_all(b"\n")?;
        } else {
            out.write_all(content.text.as_bytes())?;
        }
        out.flush()
    }
}

fn append(text: &mut String, lines: &str) {
    text.push_str(lines);
    if !lines.ends_with('\n') {
        text.push('\n');
    }
}
