//! Decoding frames into the output, with neighbours joined into aligned writes.
//!
//! Frames begin anywhere in a file. The kernel gives an aligned block one large page where it gives
//! a frame many small ones, and such a block is one subtree to hash, with nothing to read back.

use super::Output;
use super::wants::Piece;
use crate::diff::Place;
use crate::error::Result;
use crate::format::codec::{MAX_FRAME_BYTES, decode_frame};
use crate::format::pack::Frame;

pub const BLOCK_BYTES: u64 = 256 << 10;
pub const BUFFER_BYTES: usize = BLOCK_BYTES as usize + MAX_FRAME_BYTES;

pub struct Joiner<'a> {
    output: &'a Output,
    buffer: &'a mut [u8],
    /// The buffer starts with this many unwritten bytes, less than a block, that belong at `to`.
    held: usize,
    to: Place,
}

impl<'a> Joiner<'a> {
    /// `buffer` is [`BUFFER_BYTES`] long.
    pub fn new(output: &'a Output, buffer: &'a mut [u8]) -> Self {
        Self { output, buffer, held: 0, to: Place { file: 0, offset: 0 } }
    }

    /// Writes the frame's pieces, now or by [`Self::flush`]. The inner error says why the frame
    /// does not decode.
    pub fn put(&mut self, frame: &Frame, stored: &[u8], pieces: &[Piece]) -> Result<Result<()>> {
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
            return Ok(Err(error));
        }
        if place_of_whole.is_some() {
            self.held += content.len();
            let beyond_block = (self.to.offset + self.held as u64) % BLOCK_BYTES;
            self.write(self.held.saturating_sub(beyond_block as usize))?;
            return Ok(Ok(()));
        }
        for piece in pieces {
            let start = (piece.offset - frame.offset) as usize;
            self.output.write(piece.to, &content[start..][..piece.len as usize])?;
        }
        Ok(Ok(()))
    }

    pub fn flush(&mut self) -> Result<()> {
        self.write(self.held)
    }

    fn write(&mut self, len: usize) -> Result<()> {
        if len > 0 {
            self.output.write(self.to, &self.buffer[..len])?;
            self.buffer.copy_within(len..self.held, 0);
            (self.held, self.to) = (self.held - len, self.to.ahead(len as u64));
        }
        Ok(())
    }
}
