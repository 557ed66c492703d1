//! Two vectors side by side, as one of twice the lanes.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use super::{Floats, Simd, Table, Words};

#[derive(Clone, Copy)]
pub(crate) struct Pair<S>(pub S);

#[derive(Clone, Copy)]
pub(crate) struct Two<V>(V, V);

impl<S: Simd> Simd for Pair<S> {
    type F = Two<S::F>;
    type W = Two<S::W>;
    const BYTE_OFFSET: u8 = S::BYTE_OFFSET;
    const SUMS_IN_16_BITS: bool = S::SUMS_IN_16_BITS;
    const PAIRS: bool = S::PAIRS;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        self.0.enter(kernel)
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::F {
        Two(self.0.splat(value), self.0.splat(value))
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> Self::W {
        Two(self.0.splat_word(word), self.0.splat_word(word))
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> Self::F {
        Two(self.0.load(values), self.0.load(&values[S::LANES..]))
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> Self::W {
        Two(self.0.load_words(bytes), self.0.load_words(&bytes[4 * S::LANES..]))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> Self::F {
        Two(self.0.load_f16(bytes), self.0.load_f16(&bytes[2 * S::LANES..]))
    }

    #[inline(always)]
    fn load_fp8(self, bytes: &[u8]) -> Self::F {
        Two(self.0.load_fp8(bytes), self.0.load_fp8(&bytes[S::LANES..]))
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8]) -> Self::W {
        Two(self.0.load_i8(bytes), self.0.load_i8(&bytes[S::LANES..]))
    }

    #[inline(always)]
    fn dot<const N: usize>(self, mut sums: [Self::W; N], codes: Self::W, bits: u32, x: [u32; N]) -> [Self::W; N] {
        let (mut low, mut high) = ([sums[0].0; N], [sums[0].1; N]);
        for row in 1..N {
            Two(low[row], high[row]) = sums[row];
        }
        (low, high) = (self.0.dot(low, codes.0, bits, x), self.0.dot(high, codes.1, bits, x));
        for row in 0..N {
            sums[row] = Two(low[row], high[row]);
        }
        sums
    }

    #[inline(always)]
    fn total(self, sums: Self::W, bits: u32) -> Self::W {
        Two(self.0.total(sums.0, bits), self.0.total(sums.1, bits))
    }

    #[inline(always)]
    fn pin(self, value: Self::F) -> Self::F {
        Two(self.0.pin(value.0), self.0.pin(value.1))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }

    #[inline(always)]
    fn prefetch_from_memory(self, address: *const u8) {
        self.0.prefetch_from_memory(address);
    }
}

/// Implements operators of two vectors, and of a vector and a word.
macro_rules! operators {
    ($($trait:ident $method:ident),*; $($with_word:ident $word_method:ident),*) => {
        $(impl<V: $trait<Output = V>> $trait for Two<V> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Two(self.0.$method(other.0), self.1.$method(other.1))
            }
        })*
        $(impl<V: $with_word<u32, Output = V>> $with_word<u32> for Two<V> {
            type Output = Self;

            #[inline(always)]
            fn $word_method(self, word: u32) -> Self {
                Two(self.0.$word_method(word), self.1.$word_method(word))
            }
        })*
    };
}
operators!(Add add, Sub sub, Mul mul, Div div, BitOr bitor, BitXor bitxor; BitAnd bitand, BitXor bitxor, Shl shl, Shr shr);

impl<V: Floats> Floats for Two<V> {
    type Words = Two<V::Words>;
    const LANES: usize = 2 * V::LANES;

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Two(self.0.mul_add(factor.0, addend.0), self.1.mul_add(factor.1, addend.1))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Two(self.0.max(other.0), self.1.max(other.1))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Two(self.0.min(other.0), self.1.min(other.1))
    }

    #[inline(always)]
    fn any_above(self, other: Self) -> bool {
        self.0.any_above(other.0) | self.1.any_above(other.1)
    }

    #[inline(always)]
    fn round(self) -> Self::Words {
        Two(self.0.round(), self.1.round())
    }

    #[inline(always)]
    fn to_bits(self) -> Self::Words {
        Two(self.0.to_bits(), self.1.to_bits())
    }

    #[inline(always)]
    fn store(self, values: &mut [f32]) {
        self.0.store(values);
        self.1.store(&mut values[V::LANES..]);
    }
}

impl<V: Words> Words for Two<V> {
    type Floats = Two<V::Floats>;

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        Two(self.0.look_up(table), self.1.look_up(table))
    }

    #[inline(always)]
    fn gather(self, table: &Table) -> Self {
        let [first, second] = self.0.gather_both(self.1, table);
        Two(first, second)
    }

    #[inline(always)]
    fn convert(self) -> Self::Floats {
        Two(self.0.convert(), self.1.convert())
    }

    #[inline(always)]
    fn as_floats(self) -> Self::Floats {
        Two(self.0.as_floats(), self.1.as_floats())
    }
}
