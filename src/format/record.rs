//! A record: a manifest followed by its recipe, each readable and checked without the other.

use std::sync::Arc;

use super::codec::{compress_plain, decompress_plain};
use super::manifest::{MAX_MANIFEST_BYTES, Manifest};
use super::recipe::Recipe;
use super::wire::{Magic, Reader, Writer, malformed};
use crate::digest::Digest;
use crate::error::{Error, Result};

pub const MAX_RECORD_BYTES: u64 = 2 * MAX_SECTION_BYTES as u64 + 128;
const MAX_SECTION_BYTES: usize = MAX_MANIFEST_BYTES;

pub struct Section {
    magic: Magic,
    what: &'static str,
    /// The highest compression ratio accepted, so that a small object cannot exhaust memory.
    max_expansion: usize,
}

const MANIFEST: Section = Section { magic: b"ONGGIMAN", what: "manifest", max_expansion: 32 };
/// Its ratio is lower than a manifest's, because a few bytes of a recipe become many in a read plan.
pub const RECIPE: Section = Section { magic: b"ONGGIRCP", what: "recipe", max_expansion: 4 };

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub manifest: Arc<Manifest>,
    pub recipe: Recipe,
}

pub struct EncodedRecord {
    pub bytes: Vec<u8>,
    /// How many of the bytes [`decode_manifest`] needs.
    pub manifest_len: u32,
}

impl Record {
    pub fn digest(&self) -> Digest {
        self.manifest.digest()
    }

    pub fn encode(&self) -> Result<EncodedRecord> {
        let recipe = self.recipe.encode();
        if recipe.len() > MAX_SECTION_BYTES {
            return Err(Error::invalid("the artifact's recipe is larger than 256 MiB")
                .hint("push it as several artifacts"));
        }
        let mut bytes = encode_manifest(&self.manifest);
        let manifest_len = bytes.len() as u32;
        bytes.extend(encode_section(RECIPE, &recipe));
        Ok(EncodedRecord { bytes, manifest_len })
    }

    /// Reads a record of `digest` from untrusted bytes.
    pub fn decode(bytes: &[u8], digest: Digest) -> Result<Self> {
        let (json, rest) = decode_section(bytes, MANIFEST)?;
        let manifest = Arc::new(Manifest::decode(json, digest)?);
        let (recipe, rest) = decode_section(rest, RECIPE)?;
        if !rest.is_empty() {
            return Err(malformed("record"));
        }
        Ok(Self { recipe: Recipe::decode(&recipe, &manifest)?, manifest })
    }
}

/// The first section of a record.
pub fn encode_manifest(manifest: &Manifest) -> Vec<u8> {
    encode_section(MANIFEST, manifest.json())
}

/// Reads the manifest from the start of a record.
pub fn decode_manifest(start: &[u8], digest: Digest) -> Result<Manifest> {
    Manifest::decode(decode_section(start, MANIFEST)?.0, digest)
}

pub fn encode_section(Section { magic, max_expansion, .. }: Section, content: &[u8]) -> Vec<u8> {
    let compressed = compress_plain(content);
    let pays =
        compressed.len() < content.len() && content.len() <= compressed.len() * max_expansion;
    let stored = if pays { &compressed } else { content };
    let mut out = Vec::new();
    out.put_preamble(magic);
    out.put_u32(stored.len() as u32);
    out.put_u32(content.len() as u32);
    out.extend(stored);
    out.put_checksum();
    out
}

/// Returns the section's content and what follows it.
fn decode_section(
    bytes: &[u8],
    Section { magic, what, max_expansion }: Section,
) -> Result<(Vec<u8>, &[u8])> {
    let mut prefix = Reader::new(bytes, what);
    prefix.bytes(12)?;
    let stored_len = prefix.u32()? as usize;
    let (section, rest) = bytes
        .split_at_checked(20 + stored_len + 16)
        .ok_or_else(|| Error::corrupt(format!("the {what} is cut short")))?;

    let mut reader = Reader::checked(section, what)?;
    reader.preamble(magic)?;
    reader.u32()?;
    let len = reader.u32()? as usize;
    reader.ensure(len <= MAX_SECTION_BYTES.min(stored_len * max_expansion))?;
    let stored = reader.bytes(stored_len)?;
    if len == stored_len {
        return Ok((stored.to_vec(), rest));
    }
    let mut content = vec![0; len];
    decompress_plain(stored, &mut content)?;
    Ok((content, rest))
}
