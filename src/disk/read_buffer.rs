//! Memory for the kernel to copy a file's bytes into.

use std::ops::{Deref, DerefMut, Range};

const CACHE_LINE: usize = 64;

/// Bytes that start on a cache line.
///
/// A large `Vec` starts 16 bytes into a page. AMD's Zen 3 copies four times slower when the target
/// lies 1 to 31 bytes further into its page than the source, as it then does in every aligned read.
#[derive(Default)]
pub struct ReadBuffer {
    allocation: Vec<u8>,
    used: Range<usize>,
}

impl ReadBuffer {
    pub fn zeroed(len: usize) -> Self {
        let allocation = vec![0; len + CACHE_LINE];
        let start = allocation.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        Self { allocation, used: start..start + len }
    }

    /// Makes it `len` bytes long, of any content.
    pub fn set_len(&mut self, len: usize) {
        self.used.end = self.used.start + len;
        if self.used.end > self.allocation.len() {
            *self = Self::zeroed(len);
        }
    }
}

impl Deref for ReadBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.allocation[self.used.clone()]
    }
}

impl DerefMut for ReadBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.allocation[self.used.clone()]
    }
}

impl AsRef<[u8]> for ReadBuffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_starts_on_a_cache_line_at_every_length() {
        let mut buffer = ReadBuffer::default();
        for len in [1, 63, 64, 65, 5, 256 << 10, 0, 40 << 20, 4096] {
            buffer.set_len(len);
            assert_eq!((buffer.len(), buffer.as_ptr().addr() % CACHE_LINE), (len, 0));
        }
    }
}
