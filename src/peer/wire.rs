//! The bodies of the frames route: pure, and bounded against whatever bytes they are given.

use crate::digest::{Checksum, Nonce, StreamId};
use crate::error::Result;
use crate::format::pack::{Frame, PackId, PackedFrame};
use crate::format::wire::{Reader, Writer, malformed};

pub const ROUTE: &str = "/v1/frames";
pub const MAX_FRAMES: usize = 1024;
pub const MAX_REQUEST_BYTES: usize = 36 + 32 * MAX_FRAMES;

/// The answer is a series of these tags. Each but `WAIT` settles the next frame that was asked for.
pub const WAIT: u8 = 0;
/// The frame's stored bytes follow.
pub const PRESENT: u8 = 1;
pub const ABSENT: u8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    pub pack: PackId,
    /// From 1 to [`MAX_FRAMES`], in pack order, without overlaps.
    pub frames: Vec<PackedFrame>,
}

impl Request {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = [self.pack.stream.0, self.pack.nonce.0].concat();
        out.put_u32(self.frames.len() as u32);
        for &PackedFrame { frame, position } in &self.frames {
            for number in [position, frame.offset, frame.len, frame.stored_len] {
                out.put_u32(number);
            }
            out.extend(frame.sum.0);
        }
        out
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader::new(bytes, "request");
        let pack = PackId { stream: StreamId(reader.array()?), nonce: Nonce(reader.array()?) };
        let count = reader.u32()? as usize;
        reader.ensure((1..=MAX_FRAMES).contains(&count))?;
        let mut frames = Vec::new();
        let mut end = 0;
        for _ in 0..count {
            let position = reader.u32()?;
            let frame = Frame {
                offset: reader.u32()?,
                len: reader.u32()?,
                stored_len: reader.u32()?,
                sum: Checksum(reader.array()?),
            };
            let packed = PackedFrame { frame, position };
            let range = packed.stored_range();
            reader.ensure(frame.is_plausible() && end <= range.start)?;
            reader.ensure(range.end <= u32::MAX.into())?;
            end = range.end;
            frames.push(packed);
        }
        reader.end().map(|()| Self { pack, frames })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Wait,
    /// With stored bytes that match the frame's checksum.
    Present(PackedFrame, Vec<u8>),
    Absent,
}

/// Reads an answer as it arrives, holding one frame at most.
pub struct AnswerReader<'a> {
    unsettled: &'a [PackedFrame],
    partial: Option<Vec<u8>>,
}

impl<'a> AnswerReader<'a> {
    pub fn new(request: &'a Request) -> Self {
        Self { unsettled: &request.frames, partial: None }
    }

    pub fn is_done(&self) -> bool {
        self.unsettled.is_empty()
    }

    /// Takes the next item off the front of `input`, or else all of `input`.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<Item>> {
        if input.is_empty() {
            return Ok(None);
        }
        let (&packed, later) = self.unsettled.split_first().ok_or_else(|| malformed("answer"))?;
        let len = packed.frame.stored_len as usize;
        let mut stored = match self.partial.take() {
            Some(stored) => stored,
            None => match input.split_off_first() {
                Some(&WAIT) => return Ok(Some(Item::Wait)),
                Some(&PRESENT) => Vec::with_capacity(len),
                Some(&ABSENT) => {
                    self.unsettled = later;
                    return Ok(Some(Item::Absent));
                }
                _ => return Err(malformed("answer")),
            },
        };
        let (taken, rest) = input.split_at(input.len().min(len - stored.len()));
        stored.extend_from_slice(taken);
        *input = rest;
        if stored.len() < len {
            self.partial = Some(stored);
            return Ok(None);
        }
        if !packed.frame.matches(&stored) {
            return Err(malformed("frame"));
        }
        self.unsettled = later;
        Ok(Some(Item::Present(packed, stored)))
    }
}
