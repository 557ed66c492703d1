//! Plain loops, for the compiler to vectorise. The longer ones stay out of line to keep the kernels small.

use bytemuck::cast;
use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Floats, LANES, Lanes, Simd, Table, Words, array, operator};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

#[derive(Clone, Copy)]
pub(crate) struct F(Lanes);

#[derive(Clone, Copy)]
pub(crate) struct W([u32; LANES]);

/// Without the instruction, a fused multiply-add is a slow library call. Unit tests pay for it, so that they can
/// hold every other path to this one's bits.
const FUSED: bool = cfg!(any(test, target_feature = "fma", target_arch = "aarch64"));

#[inline]
fn each<T: Copy + Default>(lane: impl Fn(usize) -> T) -> [T; LANES] {
    let mut lanes = [T::default(); LANES];
    for (index, value) in lanes.iter_mut().enumerate() {
        *value = lane(index);
    }
    lanes
}

/// [`Simd::dot`] for one row.
#[inline(never)]
fn dot(mut sum: W, codes: W, x: u32) -> W {
    // Each product fits 16 bits, for which every processor has a quick multiplication.
    let [a, b, c, d] = x.to_le_bytes().map(|byte| byte as i8 as u16);
    let pairs: [u16; 2 * LANES] = cast(codes.0);
    let factors: [[u16; 2 * LANES]; 2] = cast([[[a, c]; LANES], [[b, d]; LANES]]);
    let mut products = [[0; 2 * LANES]; 2];
    for i in 0..2 * LANES {
        products[0][i] = (pairs[i] & 0xff).wrapping_mul(factors[0][i]);
        products[1][i] = (pairs[i] >> 8).wrapping_mul(factors[1][i]);
    }
    for products in cast::<_, [[i32; LANES]; 2]>(products) {
        sum = W(each(|i| sum.0[i].wrapping_add_signed((products[i] << 16 >> 16) + (products[i] >> 16))));
    }
    sum
}

impl Simd for Portable {
    type F = F;
    type W = W;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    #[inline]
    fn splat(self, value: f32) -> F {
        F([value; LANES])
    }

    #[inline]
    fn splat_word(self, word: u32) -> W {
        W([word; LANES])
    }

    #[inline]
    fn load(self, values: &[f32]) -> F {
        F(*array(values, 0))
    }

    #[inline]
    fn load_words(self, bytes: &[u8]) -> W {
        W(cast(*array::<_, { 4 * LANES }>(bytes, 0)))
    }

    #[inline(never)]
    fn load_f16(self, bytes: &[u8]) -> F {
        let mut values = [0.0; LANES];
        cast::<_, [f16; LANES]>(*array::<_, { 2 * LANES }>(bytes, 0)).convert_to_f32_slice(&mut values);
        F(values)
    }

    #[inline(never)]
    fn load_fp8(self, bytes: &[u8]) -> F {
        let as_f16 = |byte: u8| if byte & 0x7f == 0x7f { 0x7e00 } else { (byte as i8 as u16) << 7 & 0xbfff };
        self.load_f16(bytemuck::cast_slice::<u16, u8>(&each(|i| as_f16(bytes[i]))))
    }

    #[inline(never)]
    fn load_i8(self, bytes: &[u8]) -> W {
        W(array(bytes, 0).map(|byte| byte as i8 as u32))
    }

    #[inline]
    fn dot<const N: usize>(self, sums: [W; N], codes: W, _bits: u32, x: [u32; N]) -> [W; N] {
        std::array::from_fn(|row| dot(sums[row], codes, x[row]))
    }
}

operator!(F, Add<F>, add, |a, b| F(each(|i| a.0[i] + b.0[i])));
operator!(F, Sub<F>, sub, |a, b| F(each(|i| a.0[i] - b.0[i])));
operator!(F, Mul<F>, mul, |a, b| F(each(|i| a.0[i] * b.0[i])));
operator!(F, Div<F>, div, |a, b| F(each(|i| a.0[i] / b.0[i])));

impl Floats for F {
    type Words = W;
    const LANES: usize = LANES;

    #[inline]
    fn mul_add(self, factor: F, addend: F) -> F {
        if FUSED { F(each(|i| self.0[i].mul_add(factor.0[i], addend.0[i]))) } else { self * factor + addend }
    }

    #[inline]
    fn max(self, other: F) -> F {
        F(each(|i| if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] }))
    }

    #[inline]
    fn min(self, other: F) -> F {
        F(each(|i| if self.0[i] < other.0[i] { self.0[i] } else { other.0[i] }))
    }

    #[inline]
    fn any_above(self, other: F) -> bool {
        (0..LANES).fold(false, |any, i| any | (self.0[i] > other.0[i]))
    }

    #[inline]
    fn round(self) -> W {
        const ROUNDER: f32 = (3 << 22) as f32;
        W(each(|i| (self.0[i] + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits())))
    }

    #[inline]
    fn to_bits(self) -> W {
        W(cast(self.0))
    }

    #[inline]
    fn store(self, values: &mut [f32]) {
        values[..LANES].copy_from_slice(&self.0);
    }
}

operator!(W, Add<W>, add, |a, b| W(each(|i| a.0[i].wrapping_add(b.0[i]))));
operator!(W, BitAnd<u32>, bitand, |a, b| W(each(|i| a.0[i] & b)));
operator!(W, BitXor<u32>, bitxor, |a, b| W(each(|i| a.0[i] ^ b)));
operator!(W, BitXor<W>, bitxor, |a, b| W(each(|i| a.0[i] ^ b.0[i])));
operator!(W, BitOr<W>, bitor, |a, b| W(each(|i| a.0[i] | b.0[i])));
operator!(W, Shl<u32>, shl, |a, b| W(each(|i| a.0[i].wrapping_shl(b))));
operator!(W, Shr<u32>, shr, |a, b| W(each(|i| a.0[i].wrapping_shr(b))));

impl Words for W {
    type Floats = F;

    #[inline(never)]
    fn look_up(self, table: [u8; 16]) -> W {
        W(cast(cast::<_, [u8; 4 * LANES]>(self.0).map(|byte| table[usize::from(byte & 15)])))
    }

    #[inline(never)]
    fn gather(self, table: &Table) -> W {
        W(self.0.map(|index| table.entry(index)))
    }

    #[inline]
    fn convert(self) -> F {
        F(each(|i| self.0[i] as i32 as f32))
    }

    #[inline]
    fn as_floats(self) -> F {
        F(cast(self.0))
    }
}
