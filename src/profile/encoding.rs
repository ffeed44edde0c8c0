//! From the bytes that editors and shells save to plain text.

use crate::error::{Error, Result};

const SAVE_AS: &str = "save the profile as UTF-8";

/// Reads UTF-8 or UTF-16, with or without a byte order mark. Lines come out ending in `\n`.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let text = match bytes {
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => {
            return Err(Error::invalid("the profile is in UTF-32").hint(SAVE_AS));
        }
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.into()).map_err(|error| {
            let before = &bytes[..error.utf8_error().valid_up_to()];
            let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
            Error::invalid(format!("line {line} is not UTF-8")).hint(SAVE_AS)
        })?,
    };
    // Ctrl-Z is what some Windows tools end a text file with.
    let text = text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}');
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String> {
    let (pairs, rest) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
    text.ok()
        .filter(|_| rest.is_empty())
        .ok_or_else(|| Error::invalid("the profile is neither UTF-8 nor UTF-16").hint(SAVE_AS))
}
