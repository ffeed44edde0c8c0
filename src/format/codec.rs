//! Frames: up to 256 KiB of a stream, compressed so that each decodes alone.

use std::cell::RefCell;

use zstd_safe::{CCtx, CParameter, DCtx, ParamSwitch, Strategy};

use super::layout::{self, CodecChoice, WordLayout};
use super::planes;
use super::wire::{Reader, Writer, malformed};
use crate::error::{Error, Result};

pub const MAX_FRAME_BYTES: usize = 256 << 10;
/// A frame that would grow is stored raw, behind the one byte that names the codec.
pub const MAX_STORED_FRAME_BYTES: usize = MAX_FRAME_BYTES + 1;
/// The widest word, in bytes, that the plane codec splits.
pub const WIDEST_WORD: usize = 8;

const RAW: u8 = 0;
const ZSTD: u8 = 1;
const PLANES: u8 = 2;

const PLANE_RAW: u8 = 0;
const PLANE_ZSTD: u8 = 1;
const PLANE_CONSTANT: u8 = 2;

pub(super) const ZSTD_LEVEL: i32 = 3;

struct Encoder {
    plain: CCtx<'static>,
    entropy_only: CCtx<'static>,
    planes: Vec<u8>,
    compressed: Vec<u8>,
}

struct Decoder {
    zstd: DCtx<'static>,
    planes: Vec<u8>,
}

thread_local! {
    static ENCODER: RefCell<Encoder> = RefCell::new(Encoder::new());
    static DECODER: RefCell<Decoder> =
        RefCell::new(Decoder { zstd: DCtx::create(), planes: Vec::new() });
}

/// The stored form of `content`, which is 1 to [`MAX_FRAME_BYTES`] long.
pub fn encode_frame(content: &[u8]) -> Vec<u8> {
    let mut stored = ENCODER.with_borrow_mut(|encoder| match layout::choose(content) {
        CodecChoice::Raw => None,
        CodecChoice::Zstd => Some(encoder.zstd_frame(content)),
        CodecChoice::Planes(layout) => Some(encoder.planes_frame(content, layout)),
        CodecChoice::Either(layout) => {
            let both = [encoder.zstd_frame(content), encoder.planes_frame(content, layout)];
            both.into_iter().min_by_key(Vec::len)
        }
    });
    stored
        .take_if(|stored| stored.len() <= content.len())
        .unwrap_or_else(|| [&[RAW], content].concat())
}

/// Decodes a frame of untrusted bytes into `content`, whose length it must have.
pub fn decode_frame(stored: &[u8], content: &mut [u8]) -> Result<()> {
    with_decoded(stored, content.len(), |frame| frame.copy_to(0, content))
}

/// The same for a frame of `len` bytes that are wanted in several places. `take` must not decode.
pub fn with_decoded<T>(
    stored: &[u8],
    len: usize,
    take: impl FnOnce(&DecodedFrame) -> T,
) -> Result<T> {
    DECODER.with_borrow_mut(|decoder| Ok(take(&decoder.frame(stored, len)?)))
}

/// A frame whose planes are not joined yet, so that this can put each byte straight into its place.
#[derive(Default)]
pub struct DecodedFrame<'a> {
    /// The bytes before the first word: all, unless the frame has planes.
    lead: &'a [u8],
    planes: [&'a [u8]; WIDEST_WORD],
    width: usize,
    rotation: u32,
    tail: &'a [u8],
}

impl DecodedFrame<'_> {
    /// Fills `room` with the content from `offset` on.
    pub fn copy_to(&self, mut offset: usize, mut room: &mut [u8]) {
        let (width, words_end) = (self.width, self.lead.len() + self.planes[0].len() * self.width);
        let copy = |from: &[u8], room: &mut [u8]| {
            let len = from.len().min(room.len());
            room[..len].copy_from_slice(&from[..len]);
            len
        };
        while !room.is_empty() {
            assert!(offset < words_end + self.tail.len(), "the frame is shorter than that");
            let filled = match offset.checked_sub(self.lead.len()) {
                None => copy(&self.lead[offset..], room),
                Some(_) if offset >= words_end => copy(&self.tail[offset - words_end..], room),
                Some(at) if at % width == 0 && room.len() >= width => {
                    let len = (words_end - offset).min(room.len() - room.len() % width);
                    self.join(at / width, &mut room[..len]);
                    len
                }
                Some(at) => {
                    let mut word = [0; WIDEST_WORD];
                    self.join(at / width, &mut word[..width]);
                    copy(&word[at % width..width], room)
                }
            };
            (offset, room) = (offset + filled, &mut room[filled..]);
        }
    }

    fn join(&self, first_word: usize, words: &mut [u8]) {
        let from_there = self.planes.map(|plane| plane.get(first_word..).unwrap_or_default());
        planes::join(&from_there[..self.width], self.rotation, words);
    }
}

pub(super) fn compress_plain(content: &[u8]) -> Vec<u8> {
    let mut compressed = Vec::new();
    ENCODER.with_borrow_mut(|encoder| compress(&mut encoder.plain, content, &mut compressed));
    compressed
}

pub(super) fn decompress_plain(stored: &[u8], content: &mut [u8]) -> Result<()> {
    DECODER.with_borrow_mut(|decoder| decompress(&mut decoder.zstd, stored, content))
}

fn compress(zstd: &mut CCtx, content: &[u8], out: &mut Vec<u8>) {
    out.clear();
    out.reserve(zstd_safe::compress_bound(content.len()));
    zstd.compress2(out, content).expect("the buffer holds zstd's worst case");
}

fn decompress(zstd: &mut DCtx, stored: &[u8], content: &mut [u8]) -> Result<()> {
    match zstd.decompress(content, stored) {
        Ok(len) if len == content.len() => Ok(()),
        _ => Err(Error::corrupt("compressed bytes do not decode")),
    }
}

impl Encoder {
    fn new() -> Self {
        let configured = |parameters: &[CParameter]| {
            let mut zstd = CCtx::create();
            for &parameter in parameters {
                zstd.set_parameter(parameter).expect("the parameter is in zstd's range");
            }
            zstd
        };
        Self {
            plain: configured(&[CParameter::CompressionLevel(ZSTD_LEVEL)]),
            // Weights hold no repeats, and the short ones that a search finds by chance cost more
            // than they save. These settings all but skip the search and leave Huffman coding.
            entropy_only: configured(&[
                CParameter::CompressionLevel(1),
                CParameter::Strategy(Strategy::ZSTD_fast),
                CParameter::TargetLength(128 << 10),
                CParameter::MinMatch(7),
                CParameter::HashLog(6),
                CParameter::LiteralCompressionMode(ParamSwitch::Enable),
            ]),
            planes: Vec::new(),
            compressed: Vec::new(),
        }
    }

    fn zstd_frame(&mut self, content: &[u8]) -> Vec<u8> {
        compress(&mut self.plain, content, &mut self.compressed);
        [&[ZSTD], &self.compressed[..]].concat()
    }

    fn planes_frame(&mut self, content: &[u8], layout: WordLayout) -> Vec<u8> {
        let WordLayout { width, rotation, phase } = layout;
        let (lead, rest) = content.split_at(phase);
        let count = rest.len() / width;
        let (words, tail) = rest.split_at(count * width);
        self.planes.resize(words.len(), 0);
        planes::split(words, width, rotation, &mut self.planes);

        let mut out = Vec::with_capacity(content.len() + 64);
        out.extend([PLANES, width as u8, rotation as u8, phase as u8]);
        out.extend(lead);
        out.extend(tail);
        for plane in self.planes.chunks_exact(count) {
            if plane[1..] == plane[..count - 1] {
                out.extend([PLANE_CONSTANT, plane[0]]);
                continue;
            }
            let is_noise = layout::is_noise(plane);
            if !is_noise {
                compress(&mut self.entropy_only, plane, &mut self.compressed);
            }
            // A gain below 1/128 is not worth the time to decode.
            if !is_noise && self.compressed.len() + count / 128 + 3 < count {
                out.push(PLANE_ZSTD);
                out.put_varint(self.compressed.len() as u64);
                out.extend_from_slice(&self.compressed);
            } else {
                out.push(PLANE_RAW);
                out.extend_from_slice(plane);
            }
        }
        out.shrink_to_fit();
        out
    }
}

impl Decoder {
    fn frame<'a>(&'a mut self, stored: &'a [u8], len: usize) -> Result<DecodedFrame<'a>> {
        if self.planes.len() < len {
            self.planes.resize(len, 0);
        }
        let lead = match stored.split_first() {
            Some((&RAW, rest)) if rest.len() == len => rest,
            Some((&ZSTD, rest)) => {
                decompress(&mut self.zstd, rest, &mut self.planes[..len])?;
                &self.planes[..len]
            }
            Some((&PLANES, rest)) => return self.planes(rest, len),
            Some((&codec, _)) if codec != RAW => {
                return Err(Error::too_new(format!("frame codec {codec}")));
            }
            _ => return Err(malformed("frame")),
        };
        Ok(DecodedFrame { lead, ..DecodedFrame::default() })
    }

    fn planes<'a>(&'a mut self, stored: &'a [u8], len: usize) -> Result<DecodedFrame<'a>> {
        let mut reader = Reader::new(stored, "frame");
        let [width, rotation, phase] = reader.array()?.map(usize::from);
        reader.ensure(matches!(width, 1 | 2 | 4 | 8) && rotation < 8 * width && phase < width)?;
        reader.ensure(len >= phase + width)?;
        let count = (len - phase) / width;
        let (lead, tail) = (reader.bytes(phase)?, reader.bytes((len - phase) % width)?);

        let mut planes: [&[u8]; WIDEST_WORD] = Default::default();
        for (plane, room) in planes[..width].iter_mut().zip(self.planes.chunks_exact_mut(count)) {
            *plane = match reader.array()? {
                [PLANE_RAW] => reader.bytes(count)?,
                [PLANE_ZSTD] => {
                    let len = reader.count(1)?;
                    decompress(&mut self.zstd, reader.bytes(len)?, room)?;
                    room
                }
                [PLANE_CONSTANT] => {
                    room.fill(reader.bytes(1)?[0]);
                    room
                }
                _ => return Err(malformed("frame")),
            };
        }
        reader.end()?;
        Ok(DecodedFrame { lead, planes, width, rotation: rotation as u32, tail })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::Kind;

    fn decoded<const N: usize>(stored: &[u8]) -> Result<[u8; N]> {
        let mut content = [0; N];
        decode_frame(stored, &mut content).map(|()| content)
    }

    /// Written out from docs/format.md, so that the encoder and the decoder cannot drift together.
    #[test]
    fn released_plane_frames_decode() {
        let bf16 = [2, 2, 8, 1, 0xaa, 0xbb, 0, 127, 128, 0, 0x00, 0xa0];
        assert_eq!(decoded(&bf16).unwrap(), [0xaa, 0x80, 0x3f, 0x20, 0xc0, 0xbb]);
        let f32 = [2, 4, 8, 2, 7, 8, 0, 127, 128, 2, 0, 2, 0, 0, 0x00, 0xa0];
        assert_eq!(decoded(&f32).unwrap(), [7, 8, 0, 0, 0x80, 0x3f, 0, 0, 0x20, 0xc0]);
        assert_eq!(decoded(&[2, 1, 4, 0, 2, 0x92]).unwrap(), [0x91; 3]);
    }

    #[test]
    fn any_part_of_a_frame_can_be_taken_alone() {
        let f32 = [2, 4, 8, 2, 7, 8, 9, 0, 127, 128, 0, 1, 2, 0, 3, 4, 0, 0x05, 0xa6];
        for (stored, whole) in
            [(&f32[..], decoded::<11>(&f32).unwrap()), (b"\0hello world", *b"hello world")]
        {
            for (start, end) in (0..=11).flat_map(|end| (0..=end).map(move |start| (start, end))) {
                let mut part = vec![0xff; end - start];
                with_decoded(stored, 11, |frame| frame.copy_to(start, &mut part)).unwrap();
                assert_eq!(part, whole[start..end]);
            }
        }
    }

    #[test]
    fn an_unknown_codec_asks_for_an_upgrade() {
        assert_eq!(decoded::<1>(&[3, 0]).unwrap_err().kind, Kind::TooNew);
    }

    #[test]
    fn floats_of_each_kind_and_phase_need_one_coded_plane() {
        let mut noise = vec![0; 2 * 20_000];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        for (width, exponent_bits) in [(2, 8), (2, 5), (4, 8), (8, 11)] {
            let float = |&[sign_and_mantissa, spread]: &[u8; 2]| {
                let exponent = (1 << (exponent_bits - 1)) - 2 - u64::from(spread.trailing_zeros());
                let (sign, mantissa) =
                    (u64::from(sign_and_mantissa >> 7), u64::from(sign_and_mantissa & 0x7f));
                let bits = sign << 63
                    | exponent << (63 - exponent_bits)
                    | mantissa << (56 - exponent_bits);
                bits.to_le_bytes().into_iter().skip(8 - width)
            };
            for phase in 0..width {
                let floats = noise.as_chunks().0.iter().flat_map(float);
                let content: Vec<u8> = std::iter::repeat_n(7, phase).chain(floats).collect();
                let stored = encode_frame(&content);
                assert_eq!(stored[..4], [PLANES, width as u8, exponent_bits as u8, phase as u8]);
                assert!(stored.len() < 20_000 * 41 / 32, "{} bytes", stored.len());
            }
        }
    }
}
