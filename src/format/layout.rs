//! Choosing a frame's codec from a sample of its bytes, without knowing the file's format.

use std::sync::LazyLock;

use super::planes;

/// How to read bytes as words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WordLayout {
    pub width: usize,
    /// By how many bits those below the sign are rotated left.
    pub rotation: u32,
    /// Bytes before the first whole word.
    pub phase: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodecChoice {
    Raw,
    Zstd,
    Planes(WordLayout),
    /// The bytes repeat, which entropy does not show: try zstd and planes, and keep the smaller.
    Either(WordLayout),
}

const WINDOW: usize = 256;
const WINDOWS: usize = 16;
const SAMPLE: usize = WINDOW * WINDOWS;
const LANES: usize = 8;
/// Above this entropy, in bits per byte, entropy coding is not worth its time.
const NOISE_BITS: f32 = 7.9;
/// The penalty for the time that it takes to code a plane, in bits per byte.
const CODING_BITS: f32 = 0.3;

pub fn choose(content: &[u8]) -> CodecChoice {
    if content.len() < SAMPLE + LANES {
        return match content.len() {
            ..WINDOW => CodecChoice::Zstd,
            len => CodecChoice::Either(best_layout(&content[..len / LANES * LANES]).0),
        };
    }
    let (layout, cost) = best_layout(&sample(content));
    if repeats(content, layout.width) {
        CodecChoice::Either(layout)
    } else if cost >= 8.0 {
        CodecChoice::Raw
    } else {
        CodecChoice::Planes(layout)
    }
}

pub fn is_noise(plane: &[u8]) -> bool {
    plane.len() >= SAMPLE && entropy_of(&sample(plane)) > NOISE_BITS
}

/// Windows start at multiples of eight, so the sample keeps the phase of `content`.
fn sample(content: &[u8]) -> [u8; SAMPLE] {
    let stride = content.len() / WINDOWS / LANES * LANES;
    let mut sample = [0; SAMPLE];
    for (n, window) in sample.chunks_exact_mut(WINDOW).enumerate() {
        window.copy_from_slice(&content[n * stride..][..WINDOW]);
    }
    sample
}

/// The layout whose planes cost least, and that cost in bits for each byte.
fn best_layout(sample: &[u8]) -> (WordLayout, f32) {
    // Find the width first: it shows as different entropy at each byte position, rotated or not.
    let lanes = histograms(sample);
    let mut width = 1;
    let mut bits = plane_entropies(&lanes, 1)[0];
    for wider in [2, 4, 8] {
        let mean = plane_entropies(&lanes, wider)[..wider].iter().sum::<f32>() / wider as f32;
        // The margin allows for sampling noise.
        if mean < bits - 0.1 {
            (width, bits) = (wider, mean);
        }
    }
    let entropies = &plane_entropies(&lanes, width)[..width];
    let mut best = (WordLayout { width, rotation: 0, phase: 0 }, cost(entropies.iter().copied()));
    let exponent_bits: &[u32] = match width {
        1 => &[],
        2 => &[8, 5],
        4 => &[8],
        _ => &[11],
    };
    let mut split = [0; SAMPLE + LANES];
    let words = (sample.len() - width) / width;
    let split = &mut split[..words * width];
    // Only a byte that is skewed, and not constant, can hold a sign and the top of an exponent.
    let phases =
        (0..width).filter(|phase| (0.05..7.5).contains(&entropies[(phase + width - 1) % width]));
    for phase in phases {
        for &rotation in exponent_bits {
            planes::split(&sample[phase..][..split.len()], width, rotation, split);
            let cost = cost(split.chunks_exact(words).map(entropy_of));
            if cost < best.1 - 0.03 {
                best = (WordLayout { width, rotation, phase }, cost);
            }
        }
    }
    best
}

fn cost(plane_entropies: impl ExactSizeIterator<Item = f32>) -> f32 {
    let planes = plane_entropies.len() as f32;
    // A Huffman code spends at least one bit on a byte.
    let bits =
        |entropy: f32| if entropy < 1e-3 { 0.0 } else { (entropy.max(1.0) + CODING_BITS).min(8.0) };
    plane_entropies.map(bits).sum::<f32>() / planes
}

type Histogram = [u16; 256];

fn histograms(sample: &[u8]) -> [Histogram; LANES] {
    let mut lanes = [[0; 256]; LANES];
    for row in sample.as_chunks::<LANES>().0 {
        for (lane, &byte) in lanes.iter_mut().zip(row) {
            lane[usize::from(byte)] += 1;
        }
    }
    lanes
}

fn plane_entropies(lanes: &[Histogram; LANES], width: usize) -> [f32; LANES] {
    let mut entropies = [0.0; LANES];
    for (plane, bits) in entropies[..width].iter_mut().enumerate() {
        let mut merged = [0; 256];
        for lane in lanes.iter().skip(plane).step_by(width) {
            merged.iter_mut().zip(lane).for_each(|(sum, count)| *sum += count);
        }
        *bits = entropy(&merged);
    }
    entropies
}

fn entropy_of(plane: &[u8]) -> f32 {
    let mut counts = [0; 256];
    plane.iter().for_each(|&byte| counts[usize::from(byte)] += 1);
    entropy(&counts)
}

/// Bits per byte, with the Miller-Madow correction so that small samples do not look skewed.
fn entropy(counts: &Histogram) -> f32 {
    static N_LOG_N: LazyLock<Vec<f32>> = LazyLock::new(|| {
        (0..=SAMPLE + LANES).map(|n| n as f32 * (n.max(1) as f32).log2()).collect()
    });
    let n_log_n = &*N_LOG_N;
    let (mut total, mut seen, mut sum) = (0, 0u16, 0.0);
    for &count in counts {
        total += usize::from(count);
        seen += u16::from(count > 0);
        sum += n_log_n[usize::from(count)];
    }
    let correction = f32::from(seen.saturating_sub(1)) / (2.0 * std::f32::consts::LN_2);
    (n_log_n[total] - sum + correction) / total.max(1) as f32
}

/// Whether short runs of bytes recur in the frame, as they do in text, graphs and tables.
fn repeats(content: &[u8], width: usize) -> bool {
    const PROBES: usize = 1024;
    if width == 1 && content[..SAMPLE].is_ascii() {
        return true;
    }
    // An odd stride reaches every alignment, and probes from all over the frame find far repeats.
    let stride = ((content.len() - 8) / PROBES).max(1) | 1;
    // Gathered first, so that their cache misses overlap.
    let runs = content.array_windows().step_by(stride);
    let runs: Vec<_> = runs.copied().map(u64::from_le_bytes).collect();
    let mut seen = [0u32; 2 * PROBES];
    let mut hits = 0;
    for run in runs {
        let hash = (run ^ 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (slot, tag) = (&mut seen[(hash >> 53) as usize], (hash >> 20) as u32 | 1);
        hits += usize::from(*slot == tag);
        *slot = tag;
    }
    hits > PROBES / 256
}
