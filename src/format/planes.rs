//! Splitting little-endian words into byte planes, and joining them again.
//!
//! Rotating a float left by one bit puts its whole exponent in the top byte, where an entropy coder
//! can see it. The loops are plain so that the compiler vectorises them, once for each instruction
//! set; the processor's is chosen at run time.

macro_rules! word_kernels {
    ($split:ident, $join:ident, $word:ty, $width:literal, $($plane:ident $byte:literal),+) => {
        #[inline(always)]
        fn $split(words: &[u8], rotation: u32, mut planes: &mut [u8]) {
            let words = words.as_chunks::<$width>().0;
            $(let $plane = &mut planes.split_off_mut(..words.len()).expect("as long as words")[..words.len()];)+
            for (i, word) in words.iter().enumerate() {
                let word = <$word>::from_le_bytes(*word).rotate_left(rotation);
                $($plane[i] = (word >> (8 * $byte)) as u8;)+
            }
        }

        #[inline(always)]
        fn $join(planes: &[&[u8]], rotation: u32, words: &mut [u8]) {
            let words = words.as_chunks_mut::<$width>().0;
            $(let $plane = &planes[$byte][..words.len()];)+
            for (i, word) in words.iter_mut().enumerate() {
                let joined = $((<$word>::from($plane[i]) << (8 * $byte)))|+;
                *word = joined.rotate_right(rotation).to_le_bytes();
            }
        }
    };
}

word_kernels!(split1, join1, u8, 1, a 0);
word_kernels!(split2, join2, u16, 2, a 0, b 1);
word_kernels!(split4, join4, u32, 4, a 0, b 1, c 2, d 3);
word_kernels!(split8, join8, u64, 8, a 0, b 1, c 2, d 3, e 4, f 5, g 6, h 7);

macro_rules! multiversioned {
    ($(#[$doc:meta])* pub fn $name:ident($($arg:ident: $type:ty),*) $body:block) => {
        $(#[$doc])*
        pub fn $name($($arg: $type),*) {
            #[cfg(target_arch = "x86_64")]
            {
                #[target_feature(enable = "avx2")]
                fn avx2($($arg: $type),*) $body

                if is_x86_feature_detected!("avx2") {
                    // SAFETY: the processor has just been found to support AVX2.
                    return unsafe { avx2($($arg),*) };
                }
            }
            $body
        }
    };
}

multiversioned! {
    /// Writes the planes of `words` one after another, the least significant first.
    pub fn split(words: &[u8], width: usize, rotation: u32, planes: &mut [u8]) {
        match width {
            1 => split1(words, rotation, planes),
            2 => split2(words, rotation, planes),
            4 => split4(words, rotation, planes),
            _ => split8(words, rotation, planes),
        }
    }
}

multiversioned! {
    /// Undoes [`split`]. There are 1, 2, 4 or 8 planes, each with a byte for every word.
    pub fn join(planes: &[&[u8]], rotation: u32, words: &mut [u8]) {
        match planes.len() {
            1 => join1(planes, rotation, words),
            2 => join2(planes, rotation, words),
            4 => join4(planes, rotation, words),
            _ => join8(planes, rotation, words),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotation_moves_the_bf16_exponent_into_the_top_plane() {
        // 1.0 and -2.5, whose exponents are 127 and 128.
        let mut planes = [0; 4];
        split(&[0x80, 0x3f, 0x20, 0xc0], 2, 1, &mut planes);
        assert_eq!(planes, [0x00, 0x41, 127, 128]);
    }
}
