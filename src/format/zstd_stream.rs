//! One zstd frame whose content is too large to hold, written and read in parts.

use std::io::{self, Read};

use zstd_safe::zstd_sys::ZSTD_EndDirective::{self, ZSTD_e_continue, ZSTD_e_end, ZSTD_e_flush};
use zstd_safe::{CCtx, CParameter, DCtx, InBuffer, OutBuffer};

use super::codec::ZSTD_LEVEL;

/// The header of a raw block that has no content and is not the frame's last.
const EMPTY_BLOCK: [u8; 3] = [0; 3];

/// Appends a frame to a buffer.
pub struct FrameEncoder<'a> {
    zstd: CCtx<'static>,
    out: &'a mut Vec<u8>,
    start: usize,
}

impl<'a> FrameEncoder<'a> {
    pub fn new(content_len: usize, out: &'a mut Vec<u8>) -> Self {
        let mut zstd = CCtx::create();
        zstd.set_parameter(CParameter::CompressionLevel(ZSTD_LEVEL)).expect("it is a level");
        zstd.set_pledged_src_size(Some(content_len as u64)).expect("nothing is written yet");
        Self { zstd, start: out.len(), out }
    }

    pub fn write(&mut self, part: &[u8]) {
        self.compress(part, ZSTD_e_continue);
    }

    /// Ends the frame, after filling it with empty blocks up to `least_len`.
    pub fn finish(mut self, least_len: usize) {
        self.compress(&[], ZSTD_e_flush);
        while self.out.len() - self.start < least_len {
            self.out.extend(EMPTY_BLOCK);
        }
        self.compress(&[], ZSTD_e_end);
    }

    fn compress(&mut self, part: &[u8], directive: ZSTD_EndDirective) {
        let mut input = InBuffer::around(part);
        loop {
            self.out.reserve(CCtx::out_size());
            let len = self.out.len();
            let mut output = OutBuffer::around_pos(self.out, len);
            let pending = self.zstd.compress_stream2(&mut output, &mut input, directive);
            let pending = pending.expect("the content has the length that was pledged");
            if input.pos() == part.len() && (pending == 0 || directive == ZSTD_e_continue) {
                return;
            }
        }
    }
}

/// Reads the content of an untrusted frame. It fails unless that is all that `stored` holds.
pub struct FrameDecoder<'a> {
    zstd: DCtx<'static>,
    input: InBuffer<'a>,
    is_finished: bool,
}

impl<'a> FrameDecoder<'a> {
    pub fn new(stored: &'a [u8]) -> Self {
        Self { zstd: DCtx::create(), input: InBuffer::around(stored), is_finished: false }
    }
}

impl Read for FrameDecoder<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut output = OutBuffer::around(buffer);
        while !self.is_finished && output.pos() == 0 && output.capacity() > 0 {
            let pending = self.zstd.decompress_stream(&mut output, &mut self.input);
            self.is_finished = pending.map_err(|_| io::ErrorKind::InvalidData)? == 0;
            let is_used_up = self.input.pos() == self.input.src.len();
            let is_cut_short = !self.is_finished && is_used_up && output.pos() == 0;
            if is_cut_short || self.is_finished && !is_used_up {
                return Err(io::ErrorKind::InvalidData.into());
            }
        }
        Ok(output.pos())
    }
}
