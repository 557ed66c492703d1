//! The integer weight types: each decodes 32 elements of a panel's rows into bytes and float factors.
//!
//! Offsets are those of the block in the file, but `packed` regroups the bits of some fields.

use super::activations::CENTRE;
use super::packed::field;
use super::simd::{Floats, Simd, Table, Words};
use crate::weights::codebook::Codebook;
use crate::weights::{DType, FP4_VALUES, IQ4_VALUES};

const LOW_NIBBLES: u32 = 0x0f0f_0f0f;
const LOW_PAIRS: u32 = 0x0303_0303;
const FIFTH_BITS: u32 = 0x1010_1010;

/// How a code becomes a weight.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scaling {
    /// `scales[0] * code + biases[0]`.
    Whole,
    /// `scales[0] * (code - Simd::BYTE_OFFSET)`, for codes of 8 bits.
    Signed,
    /// `scales[half] * (code - CENTRE)`.
    CentredHalves,
    /// `scales[half] * code + biases[half]`.
    Halves,
}

impl Scaling {
    pub const fn has_halves(self) -> bool {
        matches!(self, Self::CentredHalves | Self::Halves)
    }
}

/// For each half of 32 elements.
#[derive(Clone, Copy)]
pub(super) struct Factors<S: Simd> {
    pub scales: [S::F; 2],
    pub biases: [S::F; 2],
}

pub(super) trait Format {
    const DTYPE: DType;
    /// Codes are below `1 << BITS`, unless they are signed.
    const BITS: u32;
    const SCALING: Scaling = Scaling::Whole;
    const HAS_CODEBOOK: bool = Codebook::of(Self::DTYPE).is_some();

    /// The four codes from element `32 * part + 4 * word` of a block.
    fn codes<S: Simd>(tile: Tile<S>, part: usize, word: usize) -> S::W;

    /// The factors of the elements from `32 * part`.
    fn factors<S: Simd>(tile: Tile<S>, part: usize) -> Factors<S>;
}

/// One block of the rows of a panel that a vector holds, from row `first` on.
#[derive(Clone, Copy)]
pub(super) struct Tile<'a, S> {
    pub s: S,
    pub block: &'a [u8],
    pub first: usize,
}

const fn shifted(values: [i8; 16], offset: u8) -> [u8; 16] {
    let (mut levels, mut code) = ([0; 16], 0);
    while code < 16 {
        levels[code] = offset.wrapping_add_signed(values[code]);
        code += 1;
    }
    levels
}

/// A codebook's entries, and the code of each level under each sign.
struct Book {
    table: Table,
    codes: [u8; 16],
}

impl Book {
    /// A code is `(value + offset) / divisor`, which is whole.
    const fn new(dtype: DType, offset: u8, divisor: u8) -> Self {
        let Codebook { entries, run, magnitudes } = Codebook::of(dtype).expect("the type has a codebook");
        let (mut codes, mut level) = ([0; 16], 0);
        while level < 8 {
            codes[level] = (offset + magnitudes[level]) / divisor;
            codes[8 + level] = (offset - magnitudes[level]) / divisor;
            level += 1;
        }
        Self { table: Table::new(entries, run), codes }
    }
}

/// The largest magnitude of the IQ2 types.
const IQ2_CENTRE: u8 = 43;

/// An IQ1 code is four times its level, and one more unless its run is lowered.
const IQ1_CENTRE: f32 = 4.5;
static IQ1_TABLE: Table = Table::new(Codebook::of(DType::IQ1_S).expect("the type has a codebook").entries, 8);

impl<S: Simd> Tile<'_, S> {
    #[inline(always)]
    fn word(self, offset: usize) -> S::W {
        self.s.load_words(field::<S>(self.block, offset, 4, self.first))
    }

    #[inline(always)]
    fn half(self, offset: usize) -> S::F {
        self.s.load_f16(field::<S>(self.block, offset, 2, self.first))
    }

    /// With its sign extended.
    #[inline(always)]
    fn byte(self, offset: usize) -> S::W {
        self.s.load_i8(field::<S>(self.block, offset, 1, self.first))
    }

    /// Four signed codes, in the form that this path multiplies.
    #[inline(always)]
    fn bytes(self, offset: usize) -> S::W {
        self.word(offset) ^ u32::from_le_bytes([S::BYTE_OFFSET; 4])
    }

    /// Moves the bits at `from` of a word to `to`.
    #[inline(always)]
    fn moved(self, offset: usize, from: usize, to: usize) -> S::W {
        if from >= to { self.word(offset) >> (from - to) as u32 } else { self.word(offset) << (to - from) as u32 }
    }

    /// Two bits of each of a word's codes, at bit `to`, from 16 words that `regroup_by_part` has filled.
    #[inline(always)]
    fn pairs(self, offset: usize, part: usize, word: usize, to: usize) -> S::W {
        self.moved(offset + 32 * (part / 4) + 16 * (word / 4) + 4 * (part % 4), 2 * (word % 4), to) & LOW_PAIRS << to
    }

    /// A word of codes from 16 bytes that hold the first half in their low nibbles and the second in their high ones.
    #[inline(always)]
    fn nibbles(self, offset: usize, word: usize) -> S::W {
        self.word(offset + 4 * (word % 4)) >> (4 * (word / 4) as u32) & LOW_NIBBLES
    }

    /// A word of codes from such nibbles, which follow a word of fifth bits.
    #[inline(always)]
    fn five_bits(self, offset: usize, word: usize) -> S::W {
        self.nibbles(offset + 4, word) | self.moved(offset, word, 4) & FIFTH_BITS
    }

    /// The nibbles' levels on IQ4's uneven scale.
    #[inline(always)]
    fn levels(self, offset: usize, word: usize) -> S::W {
        self.nibbles(offset, word).look_up(const { shifted(IQ4_VALUES, S::BYTE_OFFSET) })
    }

    /// A word of codes, from its run of eight weights in the form of an IQ2 entry, and the signs of all 32.
    #[inline(always)]
    fn signed_levels(self, book: &Book, levels: S::W, signs: S::W, word: usize) -> S::W {
        let nibbles = levels | signs << (3 - word as u32 / 2) & 0x8888_8888;
        (nibbles >> (4 * (word % 2) as u32) & LOW_NIBBLES).look_up(book.codes)
    }

    /// A word of an IQ2 type's codes. `high` is what its index has beyond the byte in `indices`.
    #[inline(always)]
    fn iq2(self, book: &Book, indices: usize, high: S::W, signs: S::W, word: usize) -> S::W {
        let index = self.word(indices) >> (8 * (word / 2) as u32) & 0xff | high;
        self.signed_levels(book, index.gather(&book.table), signs, word)
    }

    /// A word of an IQ3 type's codes. `ninth_bits` has a bit for each of the eight bytes in `indices`.
    #[inline(always)]
    fn iq3(self, book: &Book, indices: usize, ninth_bits: S::W, signs: S::W, word: usize) -> S::W {
        let (bytes, even) = (self.word(indices + 4 * (word / 4)), word as u32 / 2 * 2);
        let first = bytes >> (8 * (even % 4)) & 0xff | ninth_bits << (8 - even) & 0x100;
        let second = bytes >> (8 * (even % 4) + 8) & 0xff | ninth_bits << (7 - even) & 0x100;
        self.signed_levels(book, first.gather(&book.table) | second.gather(&book.table) << 4, signs, word)
    }

    /// The 16 bits that a part has in four words.
    #[inline(always)]
    fn short(self, offset: usize, part: usize) -> S::W {
        self.word(offset + 4 * (part / 2)) >> (16 * (part % 2) as u32)
    }

    /// A word of an IQ1 type's codes, from the lowest three bits of `high` and the lowest bit of `is_lowered`.
    #[inline(always)]
    fn iq1(self, indices: usize, high: S::W, is_lowered: S::W, word: usize) -> S::W {
        let index = self.word(indices) >> (8 * (word / 2) as u32) & 0xff | (high & 7) << 8;
        let levels = index.gather(&IQ1_TABLE) >> (4 * (word % 2) as u32) & LOW_PAIRS;
        let is_raised = is_lowered & 1 ^ 1;
        let twice = is_raised | is_raised << 8;
        levels << 2 | twice | twice << 16
    }

    /// All signs, from a word of `regroup_seven_signs`.
    #[inline(always)]
    fn even_signs(self, offset: usize) -> S::W {
        let stored = self.word(offset);
        let parity = stored ^ stored << 16;
        let parity = parity ^ parity << 8;
        stored ^ (parity ^ parity << 4) & 0xf000_0000
    }

    /// `unit` times the odd number that the lowest four bits of `scale` stand for.
    #[inline(always)]
    fn odd(self, scale: S::W, unit: f32) -> S::F {
        (scale & 15).convert().mul_add(self.s.splat(2.0 * unit), self.s.splat(unit))
    }

    /// The block's factor times [`Self::odd`].
    #[inline(always)]
    fn odd_scale(self, scale: S::W, unit: f32) -> S::F {
        self.half(0) * self.odd(scale, unit)
    }

    /// With the two scales of IQ2_XS and IQ2_S in the byte at `offset`.
    #[inline(always)]
    fn iq2_halves(self, offset: usize) -> Factors<S> {
        let scales = [self.odd_scale(self.byte(offset), 0.125), self.odd_scale(self.byte(offset) >> 4, 0.125)];
        self.halves(scales, IQ2_CENTRE.into())
    }

    #[inline(always)]
    fn nvfp4_scale(self, offset: usize) -> S::F {
        self.s.load_fp8(field::<S>(self.block, offset, 1, self.first)) * self.s.splat(128.0)
    }

    /// A word of codes from six words that `regroup_six_bits` has filled.
    #[inline(always)]
    fn six_bits(self, offset: usize, word: usize) -> S::W {
        let Some(extra) = word.checked_sub(6) else { return self.word(offset + 4 * word) & 0x3f3f_3f3f };
        let offset = offset + 12 * extra;
        self.word(offset) >> 6 & LOW_PAIRS
            | self.word(offset + 4) >> 4 & LOW_PAIRS << 2
            | self.word(offset + 8) >> 2 & LOW_PAIRS << 4
    }

    /// A signed scale from its low four and high two bits, each at a byte and a bit within it.
    #[inline(always)]
    fn six_bit_scale(self, low: (usize, usize), high: (usize, usize)) -> S::F {
        let scale = self.byte(low.0) >> low.1 as u32 & 15 | (self.byte(high.0) >> high.1 as u32 & 3) << 4;
        scale.convert() - self.s.splat(32.0)
    }

    #[inline(always)]
    fn affine(self, scale: S::F, bias: S::F) -> Factors<S> {
        Factors { scales: [scale; 2], biases: [bias; 2] }
    }

    #[inline(always)]
    fn centred(self, scale: S::F, centre: f32) -> Factors<S> {
        self.affine(scale, scale * self.s.splat(-centre))
    }

    #[inline(always)]
    fn signed(self, scale: S::F) -> Factors<S> {
        self.centred(scale, S::BYTE_OFFSET.into())
    }

    /// With the 6-bit scales and minimums of Q4_K and Q5_K.
    #[inline(always)]
    fn with_minimums(self, part: usize) -> Factors<S> {
        let (own, shared) = (self.byte(4 + part), self.byte(12 + part % 4));
        let (scale, minimum) = (own & 63, own >> 2 & 48 | shared >> (part / 4 * 4) as u32 & 15);
        self.affine(self.half(0) * scale.convert(), (self.s.splat(0.0) - self.half(2)) * minimum.convert())
    }

    #[inline(always)]
    fn halves(self, scales: [S::F; 2], centre: f32) -> Factors<S> {
        let centre = self.s.splat(-centre);
        Factors { scales, biases: [scales[0] * centre, scales[1] * centre] }
    }

    #[inline(always)]
    fn centred_halves(self, scales: [S::F; 2]) -> Factors<S> {
        self.halves(scales, CENTRE as f32)
    }
}

/// Defines each [`Format`], and `with_format!(dtype, function(arguments), otherwise)` to call a function for one.
macro_rules! formats {
    (|$tile:ident, $part:ident, $word:ident|
        $($name:ident, $bits:literal $(, $scaling:ident)?: $codes:expr, $factors:expr;)*) => {
        $(
            #[allow(non_camel_case_types)]
            pub(super) struct $name;

            impl Format for $name {
                const DTYPE: DType = DType::$name;
                const BITS: u32 = $bits;
                $(const SCALING: Scaling = Scaling::$scaling;)?

                #[inline(always)]
                #[allow(unused_variables)]
                fn codes<S: Simd>($tile: Tile<S>, $part: usize, $word: usize) -> S::W {
                    $codes
                }

                #[inline(always)]
                #[allow(unused_variables)]
                fn factors<S: Simd>($tile: Tile<S>, $part: usize) -> Factors<S> {
                    $factors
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

// Each type's bits, scaling, codes and factors.
formats! {
    |t, part, word|
    Q4_0, 4: t.nibbles(2, word), t.centred(t.half(0), 8.0);
    Q4_1, 4: t.nibbles(4, word), t.affine(t.half(0), t.half(2));
    Q5_0, 5: t.five_bits(2, word), t.centred(t.half(0), 16.0);
    Q5_1, 5: t.five_bits(4, word), t.affine(t.half(0), t.half(2));
    Q8_0, 8, Signed: t.bytes(2 + 4 * word), t.signed(t.half(0));
    IQ4_NL, 8, Signed: t.levels(2, word), t.signed(t.half(0));
    IQ4_XS, 8, Signed: t.levels(8 + 16 * part, word), {
        t.signed(t.half(0) * t.six_bit_scale((4 + part / 2, 4 * (part % 2)), (2 + part / 4, 2 * (part % 4))))
    };
    Q2_K, 2, Halves: t.pairs(16, part, word, 0), {
        let (first, second) = (t.byte(2 * part), t.byte(2 * part + 1));
        let (scale, bias) = (t.half(80), t.s.splat(0.0) - t.half(82));
        Factors {
            scales: [scale * (first & 15).convert(), scale * (second & 15).convert()],
            biases: [bias * (first >> 4 & 15).convert(), bias * (second >> 4 & 15).convert()],
        }
    };
    // The codes are multiplied by 8, which gives them the centre of Q6_K's.
    Q3_K, 6, CentredHalves: t.pairs(32, part, word, 3) | t.moved(4 * part, word, 5) & FIFTH_BITS << 1, {
        let (low, low_bit, high, high_bit) = (96 + 2 * part % 8, part / 4 * 4, 104 + 2 * part % 4, part / 2 * 2);
        let scale = t.half(108) * t.s.splat(0.125);
        let first = t.six_bit_scale((low, low_bit), (high, high_bit));
        t.centred_halves([scale * first, scale * t.six_bit_scale((low + 1, low_bit), (high + 1, high_bit))])
    };
    Q4_K, 4: t.nibbles(16 + 16 * part, word), t.with_minimums(part);
    Q5_K, 5: t.nibbles(48 + 16 * part, word) | t.moved(16 + 4 * part, word, 4) & FIFTH_BITS, t.with_minimums(part);
    Q6_K, 6, CentredHalves: t.six_bits(24 * part, word), {
        let scale = t.half(208);
        t.centred_halves([scale * t.byte(192 + 2 * part).convert(), scale * t.byte(193 + 2 * part).convert()])
    };
    IQ2_XXS, 7: {
        let book = const { &Book::new(DType::IQ2_XXS, IQ2_CENTRE, 1) };
        t.iq2(book, 2 + 8 * part, t.s.splat_word(0), t.even_signs(6 + 8 * part), word)
    }, t.centred(t.odd_scale(t.word(6 + 8 * part) >> 28, 0.125), IQ2_CENTRE.into());
    IQ2_XS, 7, Halves: {
        let book = const { &Book::new(DType::IQ2_XS, IQ2_CENTRE, 1) };
        let ninth_bit = t.word(6 + 8 * part) >> (20 + word as u32 / 2) & 0x100;
        t.iq2(book, 2 + 8 * part, ninth_bit, t.even_signs(6 + 8 * part), word)
    }, t.iq2_halves(66 + part);
    IQ2_S, 7, Halves: {
        let book = const { &Book::new(DType::IQ2_S, IQ2_CENTRE, 1) };
        let high = t.byte(66 + part) << (8 - word as u32 / 2 * 2) & 0x300;
        t.iq2(book, 2 + 4 * part, high, t.word(34 + 4 * part), word)
    }, t.iq2_halves(74 + part);
    // The magnitudes are even, and halved they fit around the centre of Q6_K's codes.
    IQ3_XXS, 6, CentredHalves: {
        let book = const { &Book::new(DType::IQ3_XXS, 2 * CENTRE as u8, 2) };
        t.iq3(book, 2 + 8 * part, t.s.splat_word(0), t.even_signs(66 + 4 * part), word)
    }, t.centred_halves([t.odd_scale(t.word(66 + 4 * part) >> 28, 0.5); 2]);
    // The values are the odd numbers from -15 to 15, so they fit four bits.
    IQ3_S, 4: {
        t.iq3(const { &Book::new(DType::IQ3_S, 15, 2) }, 2 + 8 * part, t.byte(66 + part), t.word(74 + 4 * part), word)
    }, t.centred(t.odd_scale(t.byte(106 + part / 2) >> (4 * (part % 2) as u32), 2.0), 7.5);
    IQ1_S, 4: t.iq1(2 + 4 * part, t.short(34, part) >> (word as u32 / 2 * 3), t.short(34, part) >> 15, word), {
        t.centred(t.odd_scale(t.short(34, part) >> 12 & 7, 0.25), IQ1_CENTRE)
    };
    IQ1_M, 4, Halves: {
        let rest = t.short(32, part) >> (word as u32 / 2 * 4);
        t.iq1(4 * part, rest, rest >> 3, word)
    }, {
        let field = t.byte(50 + part / 2) & 0xff | (t.byte(54 + part / 4) >> (part / 2 % 2 * 4) as u32) << 8;
        let (factor, both) = (t.half(48), field >> (part % 2 * 6) as u32);
        t.halves([factor * t.odd(both & 7, 0.25), factor * t.odd(both >> 3 & 7, 0.25)], IQ1_CENTRE)
    };
    MXFP4, 5: t.nibbles(1, word).look_up(const { shifted(FP4_VALUES, 12) }), {
        t.centred(((t.byte(0) & 0xff) << 23).as_floats() * t.s.splat(0.5), 12.0)
    };
    NVFP4, 6, CentredHalves: {
        let nibbles = t.word(4 + 16 * part + 8 * (word / 4) + 4 * (word % 2)) >> (4 * (word / 2 % 2) as u32);
        (nibbles & LOW_NIBBLES).look_up(const { shifted(FP4_VALUES, CENTRE as u8) })
    }, t.centred_halves([t.nvfp4_scale(2 * part), t.nvfp4_scale(2 * part + 1)]);
}
