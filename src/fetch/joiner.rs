//! Decoding frames into the output, with neighbours joined into aligned writes.
//!
//! Frames begin anywhere in a file. The kernel gives an aligned block one large page where it gives
//! a frame many small ones, and such a block is one subtree to hash, with nothing to read back.

use super::read_plan::Piece;
use crate::diff::FilePosition;
use crate::error::{Error, Result};
use crate::format::codec::{MAX_FRAME_BYTES, decode_frame};
use crate::format::pack::Frame;

pub const BLOCK_BYTES: u64 = 256 << 10;
pub const BUFFER_BYTES: usize = BLOCK_BYTES as usize + MAX_FRAME_BYTES;

type Write<'a> = &'a dyn Fn(FilePosition, &[u8]) -> Result<()>;

/// Whether frames could be decoded. A failure to write them is an error instead.
#[must_use]
pub enum Decoded {
    Whole,
    Damaged(Error),
}

impl Decoded {
    pub fn damage(self) -> Option<Error> {
        match self {
            Self::Whole => None,
            Self::Damaged(error) => Some(error),
        }
    }
}

pub struct Joiner<'a> {
    output: Write<'a>,
    buffer: &'a mut [u8],
    /// The buffer starts with this many unwritten bytes, less than a block, that belong at `to`.
    held: usize,
    to: FilePosition,
}

impl<'a> Joiner<'a> {
    /// `buffer` is [`BUFFER_BYTES`] long.
    pub fn new(output: Write<'a>, buffer: &'a mut [u8]) -> Self {
        Self { output, buffer, held: 0, to: FilePosition { file: 0, offset: 0 } }
    }

    /// Writes the frame's pieces, now or by [`Self::flush`].
    pub fn put(&mut self, frame: &Frame, stored: &[u8], pieces: &[Piece]) -> Result<Decoded> {
        let place_of_whole = match pieces {
            [only] if only.len == frame.len => Some(only.to),
            _ => None,
        };
        if place_of_whole != Some(self.to.ahead(self.held as u64)) {
            self.flush()?;
            self.to = place_of_whole.unwrap_or(self.to);
        }
        let content = &mut self.buffer[self.held..][..frame.len as usize];
        if let Err(error) = decode_frame(stored, content) {
            return Ok(Decoded::Damaged(error));
        }
        if place_of_whole.is_some() {
            self.held += content.len();
            let beyond_block = (self.to.offset + self.held as u64) % BLOCK_BYTES;
            self.write(self.held.saturating_sub(beyond_block as usize))?;
            return Ok(Decoded::Whole);
        }
        for piece in pieces {
            let start = (piece.offset - frame.offset) as usize;
            (self.output)(piece.to, &content[start..][..piece.len as usize])?;
        }
        Ok(Decoded::Whole)
    }

    pub fn flush(&mut self) -> Result<()> {
        self.write(self.held)
    }

    fn write(&mut self, len: usize) -> Result<()> {
        if len > 0 {
            (self.output)(self.to, &self.buffer[..len])?;
            self.buffer.copy_within(len..self.held, 0);
            (self.held, self.to) = (self.held - len, self.to.ahead(len as u64));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::format::codec::encode_frame;

    /// The writes for frames of 100 KiB, each with pieces given as a file, an offset there and a
    /// length. A write is given in the same way, and all sizes are in KiB.
    fn writes(frames: &[&[(u32, u64, u32)]]) -> Vec<(u32, u64, usize)> {
        let byte_at = |to: FilePosition| (u64::from(to.file) + to.offset % 251) as u8;
        let bytes_at = |to: FilePosition, len| (0..len).map(move |n| byte_at(to.ahead(n)));
        let writes = RefCell::new(Vec::new());
        let record = |to: FilePosition, bytes: &[u8]| {
            assert!(bytes_at(to, bytes.len() as u64).eq(bytes.iter().copied()), "at {to:?}");
            writes.borrow_mut().push((to.file, to.offset >> 10, bytes.len() >> 10));
            Ok(())
        };
        let mut buffer = vec![0; BUFFER_BYTES];
        let mut joiner = Joiner::new(&record, &mut buffer);
        for places in frames {
            let piece = |&(file, offset, len): &(u32, u64, u32)| Piece {
                offset: 0,
                len: len << 10,
                to: FilePosition { file, offset: offset << 10 },
            };
            let pieces: Vec<_> = places.iter().map(piece).collect();
            let content: Vec<_> = bytes_at(pieces[0].to, 100 << 10).collect();
            let stored = encode_frame(&content);
            let decoded = joiner.put(&Frame::of(0, 100 << 10, &stored), &stored, &pieces);
            assert!(decoded.unwrap().damage().is_none());
        }
        joiner.flush().unwrap();
        writes.into_inner()
    }

    #[test]
    fn neighbours_are_written_in_aligned_blocks() {
        let frames = [200, 300, 400, 500].map(|offset| [(1, offset, 100)]);
        let frames = frames.each_ref().map(|pieces| &pieces[..]);
        assert_eq!(writes(&frames), [(1, 200, 56), (1, 256, 256), (1, 512, 88)]);
    }

    #[test]
    fn only_whole_frames_that_go_on_in_the_same_file_are_joined() {
        let after_first = |pieces| writes(&[&[(0, 0, 100)], pieces]);
        assert_eq!(after_first(&[(0, 100, 100)]), [(0, 0, 200)]);
        assert_eq!(after_first(&[(0, 101, 100)]), [(0, 0, 100), (0, 101, 100)]);
        assert_eq!(after_first(&[(1, 100, 100)]), [(0, 0, 100), (1, 100, 100)]);
        assert_eq!(after_first(&[(0, 100, 99)]), [(0, 0, 100), (0, 100, 99)]);
        let twice = after_first(&[(0, 100, 100), (0, 351, 100)]);
        assert_eq!(twice, [(0, 0, 100), (0, 100, 100), (0, 351, 100)]);
    }
}
