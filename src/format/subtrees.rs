//! Hashing a span whose bytes come in any order.
//!
//! A long part holds whole subtrees of the BLAKE3 tree, which are hashed at once, while they are in
//! the processor's cache. Only what lies between them has to be read again when the span is full.

use std::ops::Range;

use blake3::Hasher;
use blake3::hazmat::{self, ChainingValue, HasherExt, Mode};

use super::span::{SpanHash, span_count, span_range};
use crate::error::Result;

/// Sixteen leaves, which BLAKE3 hashes side by side.
const SMALLEST_SUBTREE: u64 = 16 << 10;
/// Shorter parts would leave so many gaps that it is quicker to read all of them again.
const SHORTEST_PART: usize = 96 << 10;
/// Small enough to stay in the processor's cache between the read and the hash.
pub const LONGEST_READ: usize = 256 << 10;

pub struct Subtree {
    /// In the file.
    range: Range<u64>,
    hash: ChainingValue,
}

/// The bytes of a part at `offset` that its subtrees cover, and that so are never read again.
pub fn covered_by_subtrees(offset: u64, len: usize) -> Range<usize> {
    if len < SHORTEST_PART {
        return 0..0;
    }
    let beyond = (offset + len as u64) % SMALLEST_SUBTREE;
    (offset.next_multiple_of(SMALLEST_SUBTREE) - offset) as usize..len - beyond as usize
}

/// The subtrees that are worth hashing in `part`, which is at `offset` in its file and is less than
/// a whole span.
pub fn hash_subtrees(offset: u64, part: &[u8]) -> Vec<Subtree> {
    let mut subtrees = Vec::new();
    let covered = covered_by_subtrees(offset, part.len());
    let (mut start, end) = (offset + covered.start as u64, offset + covered.end as u64);
    while start < end {
        let len = 1 << (end - start).ilog2().min(start.trailing_zeros());
        let bytes = &part[(start - offset) as usize..][..len as usize];
        subtrees.push(Subtree { range: start..start + len, hash: hash_at(start, bytes) });
        start += len;
    }
    subtrees
}

/// The hash of a span, from subtrees that do not overlap and from what `read` gives for the offsets
/// between them. `buffer` is [`LONGEST_READ`] long.
pub fn finish_span(
    file_size: u64,
    span: usize,
    mut known: Vec<Subtree>,
    buffer: &mut [u8],
    read: impl FnMut(u64, &mut [u8]) -> Result<()>,
) -> Result<SpanHash> {
    known.sort_unstable_by_key(|subtree| subtree.range.start);
    Gaps { buffer, read }.node(span_range(file_size, span), &known, span_count(file_size) == 1)
}

fn hash_at(offset: u64, bytes: &[u8]) -> ChainingValue {
    Hasher::new().set_input_offset(offset).update(bytes).finalize_non_root()
}

struct Gaps<'a, R> {
    buffer: &'a mut [u8],
    read: R,
}

impl<R: FnMut(u64, &mut [u8]) -> Result<()>> Gaps<'_, R> {
    /// `known` are the subtrees within `range`.
    fn node(&mut self, range: Range<u64>, known: &[Subtree], is_root: bool) -> Result<SpanHash> {
        let len = range.end - range.start;
        match known {
            [only] if only.range == range => return Ok(only.hash),
            [] if len <= LONGEST_READ as u64 => {
                let bytes = &mut self.buffer[..len as usize];
                if !bytes.is_empty() {
                    (self.read)(range.start, bytes)?;
                }
                let root = is_root.then(|| blake3::hash(bytes).into());
                return Ok(root.unwrap_or_else(|| hash_at(range.start, bytes)));
            }
            _ => {}
        }
        let middle = range.start + hazmat::left_subtree_len(len);
        let (left, right) = known.split_at(known.partition_point(|it| it.range.start < middle));
        let left = self.node(range.start..middle, left, false)?;
        let right = self.node(middle..range.end, right, false)?;
        Ok(if is_root {
            hazmat::merge_subtrees_root(&left, &right, Mode::Hash).into()
        } else {
            hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash)
        })
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::SliceRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::format::span::{SPAN_BYTES, hash_span};

    const SPAN: usize = SPAN_BYTES as usize;

    fn noise(len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        bytes
    }

    /// The hash of the file's last span, given as `parts`, and how many bytes were read again.
    fn hash_last_span(file: &[u8], parts: &[Range<usize>]) -> (SpanHash, usize) {
        let hashed = |part: &Range<usize>| hash_subtrees(part.start as u64, &file[part.clone()]);
        let (known, mut reread) = (parts.iter().flat_map(hashed).collect(), 0);
        let read = |offset, bytes: &mut [u8]| {
            assert!(!bytes.is_empty(), "an empty file must not be opened again");
            bytes.copy_from_slice(&file[offset as usize..][..bytes.len()]);
            reread += bytes.len();
            Ok(())
        };
        let size = file.len() as u64;
        let hash = finish_span(size, span_count(size) - 1, known, &mut vec![0; LONGEST_READ], read);
        (hash.unwrap(), reread)
    }

    #[test]
    fn parts_of_any_length_in_any_order_give_the_hash_of_the_span() {
        let (bytes, mut rng) = (noise(2 * SPAN), StdRng::seed_from_u64(1));
        let lengths = [0, 1, 1024, 1025, 128 << 10, LONGEST_READ, LONGEST_READ + 1, 900_001, SPAN];
        for size in lengths.into_iter().flat_map(|len| [len, SPAN + len]) {
            let span = span_count(size as u64) - 1;
            let expected = hash_span(size as u64, span, &bytes[span * SPAN..size]);
            // With a step of 16 KiB, parts end exactly where subtrees do.
            for step in [1, 1, 16 << 10, 16 << 10] {
                let (mut parts, mut start) = (Vec::new(), span * SPAN);
                while start < size {
                    let end = size.min(start + rng.random_range(1..400_000 / step) * step);
                    parts.push(std::mem::replace(&mut start, end)..end);
                }
                parts.retain(|part| part.len() < size - span * SPAN);
                parts.shuffle(&mut rng);
                assert_eq!(hash_last_span(&bytes[..size], &parts).0, expected, "{parts:?}");
            }
        }
    }

    #[test]
    fn only_the_joints_between_long_parts_are_read_again() {
        let parts = [0..200_000, 200_000..3_000_000, 3_000_000..SPAN];
        assert_eq!(hash_last_span(&noise(SPAN), &parts).1 as u64, 2 * SMALLEST_SUBTREE);
    }
}
