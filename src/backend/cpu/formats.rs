//! The integer weight types: each decodes 32 elements of 16 rows into unsigned bytes and float factors.
//!
//! Offsets are those of the block in the file.

use super::activations::CENTRE;
use super::packed::field;
use super::simd::{Simd, Words};
use crate::weights::DType;

const LOW_NIBBLES: u32 = 0x0f0f_0f0f;
const LOW_PAIRS: u32 = 0x0303_0303;
const FIFTH_BITS: u32 = 0x1010_1010;

/// How a code becomes a weight.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scaling {
    /// `scales[0] * code + biases[0]`.
    Whole,
    /// `scales[half] * (code - CENTRE)`.
    CentredHalves,
    /// `scales[half] * code + biases[half]`.
    Halves,
}

#[derive(Clone, Copy)]
pub(super) struct Decoded<S: Simd> {
    /// Four codes to a word, in halves of 16.
    pub codes: [[S::W; 4]; 2],
    pub scales: [S::F; 2],
    pub biases: [S::F; 2],
}

pub(super) trait Format {
    const DTYPE: DType;
    /// Codes are below `1 << BITS`.
    const BITS: u32;
    const SCALING: Scaling = Scaling::Whole;

    /// Decodes the elements from `32 * part` of a block.
    fn decode<S: Simd>(tile: Tile<S>, part: usize) -> Decoded<S>;
}

/// One block of 16 rows.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a, S> {
    pub s: S,
    pub block: &'a [u8],
    pub index: usize,
}

/// The codes of 32 elements, from an expression for those of word `$word`.
macro_rules! codes {
    (|$word:ident| $code:expr) => {
        codes!($word, $code, [0, 1, 2, 3], [4, 5, 6, 7])
    };
    ($word:ident, $code:expr, $([$($index:literal),*]),*) => {
        [$([$({ let $word: usize = $index; $code }),*]),*]
    };
}

impl<S: Simd> Tile<'_, S> {
    #[inline(always)]
    fn word(self, offset: usize) -> S::W {
        self.s.load_words(field(self.block, offset, self.index))
    }

    #[inline(always)]
    fn half(self, offset: usize) -> S::F {
        self.s.load_f16(field(self.block, offset, self.index))
    }

    /// With its sign extended.
    #[inline(always)]
    fn byte(self, offset: usize) -> S::W {
        self.s.load_i8(field(self.block, offset, self.index))
    }

    /// Moves the bits at `from` of a word to `to`.
    #[inline(always)]
    fn moved(self, offset: usize, from: usize, to: usize) -> S::W {
        self.word(offset).rotate_right(from.wrapping_sub(to) as u32)
    }

    /// A word of codes from 16 bytes that hold the first half in their low nibbles and the second in their high ones.
    #[inline(always)]
    fn nibbles(self, offset: usize, word: usize) -> S::W {
        self.word(offset + 4 * (word % 4)) >> (4 * (word / 4) as u32) & LOW_NIBBLES
    }

    /// The same, after a word of fifth bits.
    #[inline(always)]
    fn five_bits(self, offset: usize, word: usize) -> S::W {
        self.nibbles(offset + 4, word) | self.moved(offset, word, 4) & FIFTH_BITS
    }

    /// The nibbles' levels on IQ4's uneven scale, plus 128.
    #[inline(always)]
    fn levels(self, offset: usize, word: usize) -> S::W {
        self.nibbles(offset, word).look_up([1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241])
    }

    /// The nibbles of Q4_K and Q5_K, where 32 bytes hold two parts.
    #[inline(always)]
    fn paired_nibbles(self, offset: usize, part: usize, word: usize) -> S::W {
        self.word(offset + 32 * (part / 2) + 4 * word) >> (4 * (part % 2) as u32) & LOW_NIBBLES
    }

    /// A signed scale from its low four and high two bits, each at a byte and a bit within it.
    #[inline(always)]
    fn six_bit_scale(self, low: (usize, usize), high: (usize, usize)) -> S::F {
        let scale = self.byte(low.0) >> low.1 as u32 & 15 | (self.byte(high.0) >> high.1 as u32 & 3) << 4;
        scale.convert() - self.s.splat(32.0)
    }

    #[inline(always)]
    fn affine(self, codes: [[S::W; 4]; 2], scale: S::F, bias: S::F) -> Decoded<S> {
        Decoded { codes, scales: [scale; 2], biases: [bias; 2] }
    }

    #[inline(always)]
    fn centred(self, codes: [[S::W; 4]; 2], scale: S::F, centre: f32) -> Decoded<S> {
        self.affine(codes, scale, scale * self.s.splat(-centre))
    }

    /// With the 6-bit scales and minimums of Q4_K and Q5_K.
    #[inline(always)]
    fn with_minimums(self, codes: [[S::W; 4]; 2], part: usize) -> Decoded<S> {
        let (own, shared) = (self.byte(4 + part), self.byte(12 + part % 4));
        let (scale, minimum) = (own & 63, own >> 2 & 48 | shared >> (part / 4 * 4) as u32 & 15);
        self.affine(codes, self.half(0) * scale.convert(), (self.s.splat(0.0) - self.half(2)) * minimum.convert())
    }

    #[inline(always)]
    fn centred_halves(self, codes: [[S::W; 4]; 2], scales: [S::F; 2]) -> Decoded<S> {
        let centre = self.s.splat(-CENTRE as f32);
        Decoded { codes, scales, biases: [scales[0] * centre, scales[1] * centre] }
    }
}

/// Defines each [`Format`], and `with_format!(dtype, function(arguments), otherwise)` to call a function for one.
macro_rules! formats {
    ($($name:ident, $bits:literal $(, $scaling:ident)?: |$tile:ident, $part:pat_param| $decode:expr;)*) => {
        $(
            #[allow(non_camel_case_types)]
            pub(super) struct $name;

            impl Format for $name {
                const DTYPE: DType = DType::$name;
                const BITS: u32 = $bits;
                $(const SCALING: Scaling = Scaling::$scaling;)?

                #[inline(always)]
                fn decode<S: Simd>($tile: Tile<S>, $part: usize) -> Decoded<S> {
                    $decode
                }
            }
        )*

        macro_rules! with_format {
            ($dtype:expr, $function:ident $arguments:tt) => {
                match $dtype {
                    $(DType::$name => $function::<super::formats::$name> $arguments,)*
                    dtype => unreachable!("{dtype:?} is not an integer type"),
                }
            };
        }
        pub(super) use with_format;
    };
}

formats! {
    Q4_0, 4: |t, _| t.centred(codes!(|word| t.nibbles(2, word)), t.half(0), 8.0);
    Q4_1, 4: |t, _| t.affine(codes!(|word| t.nibbles(4, word)), t.half(0), t.half(2));
    Q5_0, 5: |t, _| t.centred(codes!(|word| t.five_bits(2, word)), t.half(0), 16.0);
    Q5_1, 5: |t, _| t.affine(codes!(|word| t.five_bits(4, word)), t.half(0), t.half(2));
    Q8_0, 8: |t, _| t.centred(codes!(|word| t.word(2 + 4 * word) ^ 0x8080_8080), t.half(0), 128.0);
    IQ4_NL, 8: |t, _| t.centred(codes!(|word| t.levels(2, word)), t.half(0), 128.0);
    IQ4_XS, 8: |t, part| {
        let scale = t.six_bit_scale((4 + part / 2, 4 * (part % 2)), (2 + part / 4, 2 * (part % 4)));
        t.centred(codes!(|word| t.levels(8 + 16 * part, word)), t.half(0) * scale, 128.0)
    };
    Q2_K, 2, Halves: |t, part| {
        let (first, second) = (t.byte(2 * part), t.byte(2 * part + 1));
        let (scale, bias) = (t.half(80), t.s.splat(0.0) - t.half(82));
        Decoded {
            codes: codes!(|word| t.word(16 + 32 * (part / 4) + 4 * word) >> (2 * (part % 4) as u32) & LOW_PAIRS),
            scales: [scale * (first & 15).convert(), scale * (second & 15).convert()],
            biases: [bias * (first >> 4 & 15).convert(), bias * (second >> 4 & 15).convert()],
        }
    };
    // The codes are multiplied by 8, which gives them the centre of Q6_K's.
    Q3_K, 6, CentredHalves: |t, part| {
        let codes = codes!(|word| {
            t.moved(32 + 32 * (part / 4) + 4 * word, 2 * (part % 4), 3) & LOW_PAIRS << 3
                | t.moved(4 * word, part, 5) & FIFTH_BITS << 1
        });
        let (low, low_bit, high, high_bit) = (96 + 2 * part % 8, part / 4 * 4, 104 + 2 * part % 4, part / 2 * 2);
        let scale = t.half(108) * t.s.splat(0.125);
        let first = t.six_bit_scale((low, low_bit), (high, high_bit));
        t.centred_halves(codes, [scale * first, scale * t.six_bit_scale((low + 1, low_bit), (high + 1, high_bit))])
    };
    Q4_K, 4: |t, part| t.with_minimums(codes!(|word| t.paired_nibbles(16, part, word)), part);
    Q5_K, 5: |t, part| {
        let codes = codes!(|word| t.paired_nibbles(48, part, word) | t.moved(16 + 4 * word, part, 4) & FIFTH_BITS);
        t.with_minimums(codes, part)
    };
    Q6_K, 6, CentredHalves: |t, part| {
        let codes = codes!(|word| {
            t.word(64 * (part / 4) + 32 * (part % 2) + 4 * word) >> (4 * (part / 2 % 2) as u32) & LOW_NIBBLES
                | t.moved(128 + 32 * (part / 4) + 4 * word, 2 * (part % 4), 4) & LOW_PAIRS << 4
        });
        let scale = t.half(208);
        t.centred_halves(codes, [scale * t.byte(192 + 2 * part).convert(), scale * t.byte(193 + 2 * part).convert()])
    };
}
