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
    match stored.split_first() {
        Some((&RAW, rest)) if rest.len() == content.len() => {
            content.copy_from_slice(rest);
            Ok(())
        }
        Some((&ZSTD, rest)) => decompress_plain(rest, content),
        Some((&PLANES, rest)) => DECODER.with_borrow_mut(|decoder| decoder.planes(rest, content)),
        Some((&codec, _)) if codec != RAW => Err(Error::too_new(format!("frame codec {codec}"))),
        _ => Err(malformed("frame")),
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
    fn planes(&mut self, stored: &[u8], content: &mut [u8]) -> Result<()> {
        let mut reader = Reader::new(stored, "frame");
        let [width, rotation, phase] = reader.array()?.map(usize::from);
        reader.ensure(matches!(width, 1 | 2 | 4 | 8) && rotation < 8 * width && phase < width)?;
        reader.ensure(content.len() >= phase + width)?;
        let (lead, rest) = content.split_at_mut(phase);
        let count = rest.len() / width;
        let (words, tail) = rest.split_at_mut(count * width);
        lead.copy_from_slice(reader.bytes(lead.len())?);
        tail.copy_from_slice(reader.bytes(tail.len())?);

        if self.planes.len() < words.len() {
            self.planes.resize(words.len(), 0);
        }
        let mut decoded: [&[u8]; 8] = [&[]; 8];
        for (plane, room) in decoded[..width].iter_mut().zip(self.planes.chunks_exact_mut(count)) {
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
        planes::join(&decoded[..width], rotation as u32, words);
        reader.end()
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
