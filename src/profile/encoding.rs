//! From the bytes that editors and shells save to plain text.

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

use super::document::line_at;
use crate::error::{Error, Result};

/// Reads UTF-8 or UTF-16, with or without a byte order mark. Lines come out ending in `\n`.
pub fn decode(bytes: &[u8]) -> Result<String> {
    // A profile starts with an ASCII character, so a zero byte there means UTF-16.
    let without_bom = match bytes {
        [_, 0, ..] => UTF_16LE,
        [0, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let (text, encoding, is_malformed) = without_bom.decode(bytes);
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    if is_malformed {
        let line = text.find('\u{fffd}').and_then(|at| line_at(&text, at)).unwrap_or(1);
        return Err(Error::invalid(format!("line {line} is not {}", encoding.name()))
            .hint("save the profile as UTF-8"));
    }
    Ok(text)
}
