//! Decoding frames into the output, with neighbours joined into aligned writes.
//!
//! Frames begin anywhere in a file. The kernel gives an aligned block one large page where it gives
//! a frame many small ones, and such a block is one subtree to hash, with nothing to read back.

use super::read_plan::Piece;
use crate::diff::FilePosition;
use crate::error::{Error, Result};
use crate::format::codec::{DecodedFrame, MAX_FRAME_BYTES, with_decoded};
use crate::format::pack::Frame;

pub const BLOCK_BYTES: u64 = 256 << 10;
pub const BUFFER_BYTES: usize = BLOCK_BYTES as usize;
const _: () = assert!(MAX_FRAME_BYTES <= BUFFER_BYTES, "any piece of a frame has to fit");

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
        let written = with_decoded(stored, frame.len as usize, |content| match pieces {
            [only] if only.len == frame.len => self.append(content, only),
            _ => {
                self.flush()?;
                pieces.iter().try_for_each(|piece| {
                    let room = &mut self.buffer[..piece.len as usize];
                    content.copy_to((piece.offset - frame.offset) as usize, room);
                    (self.output)(piece.to, room)
                })
            }
        });
        written.map_or_else(|error| Ok(Decoded::Damaged(error)), |it| it.map(|()| Decoded::Whole))
    }

    fn append(&mut self, content: &DecodedFrame, whole: &Piece) -> Result<()> {
        if whole.to != self.to.ahead(self.held as u64) {
            self.flush()?;
            self.to = whole.to;
        }
        let mut done = 0;
        while done < whole.len as usize {
            let in_block =
                (BLOCK_BYTES - (self.to.offset + self.held as u64) % BLOCK_BYTES) as usize;
            let len = in_block.min(whole.len as usize - done);
            content.copy_to(done, &mut self.buffer[self.held..][..len]);
            (done, self.held) = (done + len, self.held + len);
            if len == in_block {
                self.flush()?;
            }
        }
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        if self.held > 0 {
            (self.output)(self.to, &self.buffer[..self.held])?;
            (self.to, self.held) = (self.to.ahead(self.held as u64), 0);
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
