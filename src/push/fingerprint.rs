//! Fingerprinting many chunks at once.
//!
//! BLAKE3 is fast when it has sixteen 1 KiB leaves to hash side by side, and one chunk has about
//! four. So the leaves of different chunks are hashed together. The result is plain BLAKE3, but the
//! way to it is the crate's unstable interface, which is why Cargo.toml pins its version.

use blake3::hazmat::{ChainingValue, HasherExt};
use blake3::platform::Platform;
use blake3::{CHUNK_LEN as LEAF, Hasher, IncrementCounter};

use crate::digest::Checksum;
use crate::format::span::merge_spans;

// From the BLAKE3 specification.
const IV: [u32; 8] = [
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
];
const LEAF_START: u8 = 1;
const LEAF_END: u8 = 2;

/// `Checksum::of` each of `chunks`.
pub fn fingerprints(chunks: &[&[u8]]) -> Vec<Checksum> {
    let platform = Platform::detect();
    // For each depth, the hashes of the full leaves there, in the order of the chunks.
    let mut rows = Vec::new();
    loop {
        let depth = rows.len();
        let leaves: Vec<&[u8; LEAF]> = chunks
            .iter()
            .filter(|chunk| chunk.len() > LEAF)
            .filter_map(|chunk| chunk.as_chunks().0.get(depth))
            .collect();
        if leaves.is_empty() {
            break;
        }
        let mut row = vec![ChainingValue::default(); leaves.len()];
        let (counter, out) = (depth as u64, row.as_flattened_mut());
        platform.hash_many(
            &leaves,
            &IV,
            counter,
            IncrementCounter::No,
            0,
            LEAF_START,
            LEAF_END,
            out,
        );
        rows.push(row.into_iter());
    }

    let mut leaves = Vec::new();
    let mut fingerprint = |chunk: &[u8]| {
        if chunk.len() <= LEAF {
            return Checksum::of(chunk);
        }
        let (full, tail) = chunk.as_chunks::<LEAF>();
        leaves.clear();
        leaves.extend(rows[..full.len()].iter_mut().filter_map(Iterator::next));
        if !tail.is_empty() {
            let offset = (full.len() * LEAF) as u64;
            leaves.push(Hasher::new().set_input_offset(offset).update(tail).finalize_non_root());
        }
        Checksum::truncate(&merge_spans(&leaves).0)
    };
    chunks.iter().map(|chunk| fingerprint(chunk)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashing_side_by_side_gives_each_chunk_its_plain_hash() {
        let mut bytes = vec![0; 20 * LEAF];
        Hasher::new().finalize_xof().fill(&mut bytes);
        let near_edges =
            (0..=17).flat_map(|leaves| [0, 1, 64, 700, LEAF - 1].map(|more| leaves * LEAF + more));
        let chunks: Vec<_> =
            near_edges.enumerate().map(|(start, len)| &bytes[start..][..len]).collect();
        let expected: Vec<_> = chunks.iter().map(|chunk| Checksum::of(chunk)).collect();
        assert_eq!(fingerprints(&chunks), expected);
    }
}
