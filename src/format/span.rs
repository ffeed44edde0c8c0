//! Checking a file in independent 4 MiB spans, as subtrees of its BLAKE3 hash.

use std::ops::Range;

use blake3::Hasher;
use blake3::hazmat::{self, HasherExt, Mode};

use crate::digest::FileHash;

pub const SPAN_BYTES: u64 = 4 << 20;

/// A span's chaining value, or the file's own hash if it has only one span.
pub type SpanHash = [u8; 32];

/// An empty file has one empty span.
pub fn span_count(file_size: u64) -> usize {
    file_size.div_ceil(SPAN_BYTES).max(1) as usize
}

pub fn span_range(file_size: u64, span: usize) -> Range<u64> {
    let start = span as u64 * SPAN_BYTES;
    start..file_size.min(start + SPAN_BYTES)
}

/// Hashes one span, fed in order.
pub struct SpanHasher {
    hasher: Hasher,
    is_whole_file: bool,
}

impl SpanHasher {
    pub fn new(file_size: u64, span: usize) -> Self {
        let mut hasher = Hasher::new();
        hasher.set_input_offset(span as u64 * SPAN_BYTES);
        Self { hasher, is_whole_file: file_size <= SPAN_BYTES }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.hasher.update(bytes);
    }

    pub fn finish(&self) -> SpanHash {
        if self.is_whole_file {
            self.hasher.finalize().into()
        } else {
            self.hasher.finalize_non_root()
        }
    }
}

pub fn hash_span(file_size: u64, span: usize, bytes: &[u8]) -> SpanHash {
    let mut hasher = SpanHasher::new(file_size, span);
    hasher.update(bytes);
    hasher.finish()
}

/// The hash of the file with these spans, of which there is at least one.
pub fn merge_spans(spans: &[SpanHash]) -> FileHash {
    if let [whole] = spans {
        return FileHash(*whole);
    }
    let (left, right) = halves(spans);
    FileHash(hazmat::merge_subtrees_root(&left, &right, Mode::Hash).into())
}

fn halves(spans: &[SpanHash]) -> (SpanHash, SpanHash) {
    let subtree = |spans: &[SpanHash]| match spans {
        [only] => *only,
        _ => {
            let (left, right) = halves(spans);
            hazmat::merge_subtrees_non_root(&left, &right, Mode::Hash)
        }
    };
    let (left, right) = spans.split_at(spans.len().next_power_of_two() / 2);
    (subtree(left), subtree(right))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_merge_to_the_plain_blake3_hash() {
        let span = SPAN_BYTES as usize;
        let mut bytes = vec![0; 5 * span + 7];
        blake3::Hasher::new().finalize_xof().fill(&mut bytes);
        for size in [0, 1, span, span + 1, 2 * span, 3 * span - 1, 4 * span, 5 * span + 7] {
            let spans: Vec<_> = (0..span_count(size as u64))
                .map(|n| {
                    let Range { start, end } = span_range(size as u64, n);
                    hash_span(size as u64, n, &bytes[start as usize..end as usize])
                })
                .collect();
            assert_eq!(merge_spans(&spans), FileHash::of(&bytes[..size]), "{size} bytes");
        }
    }
}
