//! Fingerprinting many chunks at once.
//!
//! BLAKE3 is fast when it has sixteen 1 KiB leaves to hash side by side, and one chunk has about
//! four. So the leaves of different chunks are hashed together, each chunk padded with zeros to whole
//! leaves. The result is plain BLAKE3, but it needs the crate's unstable interface, which is
//! why Cargo.toml pins its version.

use blake3::hazmat::ChainingValue;
use blake3::platform::Platform;
use blake3::{BLOCK_LEN, CHUNK_LEN as LEAF, IncrementCounter};

use crate::digest::Checksum;

// From the BLAKE3 specification.
const IV: [u32; 8] = [
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
];
const LEAF_START: u8 = 1;
const LEAF_END: u8 = 2;
const PARENT: u8 = 4;
const ROOT: u8 = 8;

/// The fingerprint of each of `chunks`, none of which is empty.
pub fn fingerprints(chunks: &[&[u8]]) -> Vec<Checksum> {
    let padded = |chunk: &&[u8]| {
        let (mut leaf, tail) = ([0; LEAF], chunk.as_chunks::<LEAF>().1);
        leaf[..tail.len()].copy_from_slice(tail);
        leaf
    };
    let tails: Vec<_> = chunks.iter().map(padded).collect();
    // A row for each chunk, with its leaves' hashes at first and fewer nodes at each level above.
    let mut counts: Vec<_> = chunks.iter().map(|chunk| chunk.len().div_ceil(LEAF)).collect();
    let width = counts.iter().copied().max().unwrap_or(0);
    let mut nodes = vec![ChainingValue::default(); width * chunks.len()];

    for (depth, is_root) in (0..width).map(|depth| (depth, false)).chain([(0, true)]) {
        let rows = (0..chunks.len()).filter(|&n| counts[n] > depth && (counts[n] == 1) == is_root);
        let leaf = |n: usize| chunks[n].as_chunks().0.get(depth).unwrap_or(&tails[n]);
        let leaves: Vec<_> = rows.clone().map(leaf).collect();
        let end = if is_root { LEAF_END | ROOT } else { LEAF_END };
        for (n, hash) in rows.zip(hash_each(&leaves, depth, LEAF_START, end)) {
            nodes[n * width + depth] = hash;
        }
    }

    while counts.iter().any(|&count| count > 1) {
        for is_root in [true, false] {
            let rows = (0..chunks.len()).filter(|&n| (counts[n] == 2) == is_root);
            let places = rows.flat_map(|n| (0..counts[n] / 2).map(move |pair| (n * width, pair)));
            let children = |(row, pair): (usize, usize)| {
                &nodes[row..].as_flattened().as_chunks::<BLOCK_LEN>().0[pair]
            };
            let pairs: Vec<_> = places.clone().map(children).collect();
            let flags = if is_root { PARENT | ROOT } else { PARENT };
            for ((row, pair), hash) in places.zip(hash_each(&pairs, 0, flags, 0)) {
                nodes[row + pair] = hash;
            }
        }
        for (row, count) in nodes.chunks_exact_mut(width).zip(&mut counts) {
            if *count % 2 == 1 {
                row[*count / 2] = row[*count - 1];
            }
            *count = count.div_ceil(2);
        }
    }
    nodes.iter().step_by(width.max(1)).map(Checksum::truncate).collect()
}

/// `first` and `last` are the flags of each input's first and last block.
fn hash_each<const N: usize>(
    inputs: &[&[u8; N]],
    counter: usize,
    first: u8,
    last: u8,
) -> Vec<ChainingValue> {
    let mut hashes = vec![ChainingValue::default(); inputs.len()];
    let (counter, out) = (counter as u64, hashes.as_flattened_mut());
    Platform::detect().hash_many(inputs, &IV, counter, IncrementCounter::No, 0, first, last, out);
    hashes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashing_side_by_side_gives_each_padded_chunk_its_plain_hash() {
        let mut bytes = vec![0; 20 * LEAF];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        let near_edges = (0..=17)
            .flat_map(|leaves| [1, 64, 700, LEAF - 1, LEAF].map(|more| leaves * LEAF + more));
        let chunks: Vec<_> =
            near_edges.enumerate().map(|(start, len)| &bytes[start..][..len]).collect();
        let plain = |chunk: &&[u8]| {
            let mut padded = chunk.to_vec();
            padded.resize(chunk.len().next_multiple_of(LEAF), 0);
            Checksum::of(&padded)
        };
        assert_eq!(fingerprints(&chunks), chunks.iter().map(plain).collect::<Vec<_>>());
        assert_eq!(fingerprints(&chunks[7..8]), [plain(&chunks[7])]);
        assert_eq!(fingerprints(&[]), []);
    }
}
