//! The primitives of the binary formats, and a reader that never trusts a length.

use crate::digest::Checksum;
use crate::error::{Error, Result};

/// The version in every binary object that this release writes.
pub const VERSION: u32 = 1;

pub type Magic = &'static [u8; 8];

pub fn malformed(what: &str) -> Error {
    Error::corrupt(format!("malformed {what}"))
}

pub struct Reader<'a> {
    rest: &'a [u8],
    what: &'static str,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8], what: &'static str) -> Self {
        Self { rest: bytes, what }
    }

    /// A reader over `bytes` less the checksum that ends them, once that has been checked.
    pub fn checked(bytes: &'a [u8], what: &'static str) -> Result<Self> {
        match bytes.split_last_chunk() {
            Some((body, &sum)) if Checksum::of(body) == Checksum(sum) => Ok(Self::new(body, what)),
            _ => Err(Error::corrupt(format!("the {what} fails its checksum"))),
        }
    }

    pub fn ensure(&self, holds: bool) -> Result<()> {
        if holds { Ok(()) } else { Err(malformed(self.what)) }
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }

    pub fn rest(self) -> &'a [u8] {
        self.rest
    }

    pub fn end(self) -> Result<()> {
        self.ensure(self.is_empty())
    }

    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| malformed(self.what))
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let bytes = self.bytes(N)?;
        Ok(std::array::from_fn(|i| bytes[i]))
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    /// Reads an object's magic and version. Only bytes that passed a checksum should get here, or
    /// damage would pass for a later release.
    pub fn preamble(&mut self, magic: Magic) -> Result<()> {
        let found = self.array()?;
        self.ensure(&found == magic)?;
        match self.u32()? {
            VERSION => Ok(()),
            version => Err(Error::too_new(format!("{} version {version}", self.what))),
        }
    }

    /// An unsigned LEB128 number of at most `limit`.
    pub fn varint(&mut self, limit: u64) -> Result<u64> {
        let mut value = 0;
        for shift in (0..63).step_by(7) {
            let [byte] = self.array()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return self.ensure(value <= limit).map(|()| value);
            }
        }
        Err(malformed(self.what))
    }

    pub fn varint32(&mut self, limit: u32) -> Result<u32> {
        self.varint(limit.into()).map(|value| value as u32)
    }

    /// A count of items that take at least `item_bytes` each, and so are safe to allocate for.
    pub fn count(&mut self, item_bytes: usize) -> Result<usize> {
        self.varint((self.rest.len() / item_bytes) as u64).map(|count| count as usize)
    }
}

pub trait Writer {
    fn put_u32(&mut self, value: u32);
    fn put_varint(&mut self, value: u64);
    fn put_preamble(&mut self, magic: Magic);
    /// Appends the checksum of everything so far.
    fn put_checksum(&mut self);
}

impl Writer for Vec<u8> {
    fn put_u32(&mut self, value: u32) {
        self.extend(value.to_le_bytes());
    }

    fn put_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.push(value as u8);
    }

    fn put_preamble(&mut self, magic: Magic) {
        self.extend(magic);
        self.put_u32(VERSION);
    }

    fn put_checksum(&mut self) {
        let sum = Checksum::of(self);
        self.extend(sum.0);
    }
}
