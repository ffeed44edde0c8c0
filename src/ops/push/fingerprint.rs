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
    // In order of length, the tests for which chunks reach a depth are easy for the processor to predict.
    let mut order: Vec<_> =
        (0u32..).zip(chunks).map(|(n, it)| (it.len() as u64) << 32 | u64::from(n)).collect();
    order.sort_unstable();
    let places = order.iter().map(|&key| key as u32 as usize);
    let sorted: Vec<_> = places.clone().map(|n| chunks[n]).collect();
    let mut fingerprints = vec![Checksum([0; 16]); chunks.len()];
    places.zip(hash_padded(&sorted)).for_each(|(n, sum)| fingerprints[n] = sum);
    fingerprints
}

fn hash_padded(chunks: &[&[u8]]) -> Vec<Checksum> {
    let mut tails = vec![[0; LEAF]; chunks.len()];
    for (leaf, chunk) in tails.iter_mut().zip(chunks) {
        let tail = chunk.as_chunks::<LEAF>().1;
        leaf[..tail.len()].copy_from_slice(tail);
    }
    // A row for each chunk, with its leaves' hashes at first and fewer nodes at each level above.
    let mut counts: Vec<_> = chunks.iter().map(|chunk| chunk.len().div_ceil(LEAF)).collect();
    let width = counts.iter().copied().max().unwrap_or(0);
    let mut nodes = vec![ChainingValue::default(); width * chunks.len()];

    for (depth, is_root) in (0..width).map(|depth| (depth, false)).chain([(0, true)]) {
        let rows = (0..chunks.len()).filter(|&n| counts[n] > depth && (counts[n] == 1) == is_root);
        let leaf = |n: usize| chunks[n].as_chunks().0.get(depth).unwrap_or(&tails[n]);
        let leaves = rows.clone().map(leaf);
        let end = if is_root { LEAF_END | ROOT } else { LEAF_END };
        for (n, hash) in rows.zip(hash_each(leaves, depth, LEAF_START, end)) {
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
            let pairs = places.clone().map(children);
            let flags = if is_root { PARENT | ROOT } else { PARENT };
            let hashes = hash_each(pairs, 0, flags, 0);
            for ((row, pair), hash) in places.zip(hashes) {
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
fn hash_each<'a, const N: usize>(
    each: impl Iterator<Item = &'a [u8; N]>,
    counter: usize,
    first: u8,
    last: u8,
) -> Vec<ChainingValue> {
    let (platform, mut inputs) = (Platform::detect(), Vec::with_capacity(256));
    each.for_each(|input| inputs.push(input));
    // Inputs that do not fill the lanes take a pass for each power of two in their number. Repeating
    // one of them makes that a single pass.
    let (count, left_over) = (inputs.len(), inputs.len() % platform.simd_degree());
    if left_over > 0 {
        inputs.resize(count - left_over + left_over.next_power_of_two(), inputs[0]);
    }
    let mut hashes = vec![ChainingValue::default(); inputs.len()];
    let (counter, out) = (counter as u64, hashes.as_flattened_mut());
    platform.hash_many(&inputs, &IV, counter, IncrementCounter::No, 0, first, last, out);
    hashes.truncate(count);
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
