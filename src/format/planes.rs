//! Splitting little-endian words into byte planes, and joining them again.
//!
//! The bits below a float's sign are first rotated by the width of its exponent. That puts the
//! exponent into the lowest byte, for an entropy coder, and the sign beside the top of the mantissa,
//! where they make a byte of noise that needs no coding.
//!
//! The loops are plain so that the compiler vectorises them, once for each instruction set; the
//! processor's is chosen at run time.

use multiversion::multiversion;

/// Rotates a word's bits to the left, leaving the sign bit in place. `$by` is less than its width.
macro_rules! rotate_below_sign {
    ($type:ty, $word:expr, $by:expr) => {{
        const BELOW: $type = <$type>::MAX >> 1;
        let (word, by) = ($word, $by);
        word & !BELOW | word << by & BELOW | (word & BELOW) >> (<$type>::BITS - 1 - by)
    }};
}

/// The loops for one word width. They are inlined to take on their caller's instruction set.
macro_rules! word_kernels {
    ($split:ident, $join:ident, $word:ty, $width:literal, $($plane:ident $byte:literal),+) => {
        #[inline(always)]
        fn $split(words: &[u8], rotation: u32, mut planes: &mut [u8]) {
            let words = words.as_chunks::<$width>().0;
            $(let $plane = &mut planes.split_off_mut(..words.len()).expect("as long as words")[..words.len()];)+
            for (i, word) in words.iter().enumerate() {
                let word = rotate_below_sign!($word, <$word>::from_le_bytes(*word), rotation);
                $($plane[i] = (word >> (8 * $byte)) as u8;)+
            }
        }

        #[inline(always)]
        fn $join(planes: &[&[u8]], rotation: u32, words: &mut [u8]) {
            let words = words.as_chunks_mut::<$width>().0;
            $(let $plane = &planes[$byte][..words.len()];)+
            for (i, word) in words.iter_mut().enumerate() {
                let joined = $((<$word>::from($plane[i]) << (8 * $byte)))|+;
                *word = rotate_below_sign!($word, joined, <$word>::BITS - 1 - rotation).to_le_bytes();
            }
        }
    };
}

word_kernels!(split1, join1, u8, 1, a 0);
word_kernels!(split2, join2, u16, 2, a 0, b 1);
word_kernels!(split4, join4, u32, 4, a 0, b 1, c 2, d 3);
word_kernels!(split8, join8, u64, 8, a 0, b 1, c 2, d 3, e 4, f 5, g 6, h 7);

/// Writes the planes of `words` one after another, the least significant first.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn split(words: &[u8], width: usize, rotation: u32, planes: &mut [u8]) {
    match width {
        1 => split1(words, rotation, planes),
        2 => split2(words, rotation, planes),
        4 => split4(words, rotation, planes),
        _ => split8(words, rotation, planes),
    }
}

/// Undoes [`split`]. There are 1, 2, 4 or 8 planes, each with a byte for every word.
#[multiversion(targets("x86_64+avx512f+avx512bw+avx512vl", "x86_64+avx2"))]
pub fn join(planes: &[&[u8]], rotation: u32, words: &mut [u8]) {
    match planes.len() {
        1 => join1(planes, rotation, words),
        2 => join2(planes, rotation, words),
        4 => join4(planes, rotation, words),
        _ => join8(planes, rotation, words),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotation_parts_the_exponent_from_the_sign_and_the_mantissa() {
        // 1.0 and -2.5 as bf16, then as f16.
        let mut planes = [0; 4];
        split(&[0x80, 0x3f, 0x20, 0xc0], 2, 8, &mut planes);
        assert_eq!(planes, [127, 128, 0x00, 0xa0]);
        split(&[0x00, 0x3c, 0x00, 0xc1], 2, 5, &mut planes);
        assert_eq!(planes, [15, 16, 0x00, 0xa0]);
    }
}
