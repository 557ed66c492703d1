//! AVX2 with FMA and F16C: a vector is two registers, and every result has the bits of the AVX-512 path.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Floats, LANES, Lanes, Simd, Words, operator};

#[derive(Clone, Copy)]
pub(crate) struct Avx2(());

#[derive(Clone, Copy)]
pub(crate) struct F([__m256; 2]);

#[derive(Clone, Copy)]
pub(crate) struct W([__m256i; 2]);

/// Runs instructions that touch no memory.
macro_rules! detected {
    ($body:expr) => {
        // SAFETY: every use has a value of this file's types at hand, and those exist only once `detect` has passed.
        unsafe { $body }
    };
}

/// Computes both registers of a vector.
macro_rules! both {
    (|$half:ident| $body:expr) => {
        [
            {
                let $half = 0;
                detected!($body)
            },
            {
                let $half = 1;
                detected!($body)
            },
        ]
    };
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

/// Moves E4M3's fields to their places in an f16, which divides by 256.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn fp8_as_f16(bytes: __m128i) -> __m256i {
    let top_of_exponent = _mm256_set1_epi16(0x4000);
    let halves = _mm256_andnot_si256(top_of_exponent, _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(bytes)));
    // Only the code for NaN, all ones, carries that far.
    _mm256_or_si256(halves, _mm256_and_si256(_mm256_add_epi16(halves, _mm256_set1_epi16(0x80)), top_of_exponent))
}

/// [`Simd::dot`] for one register. Products are added in 16 bits for as long as they cannot overflow.
#[inline(always)]
fn dot_half(s: Avx2, sum: __m256i, codes: &[W; 4], half: usize, bits: u32, x: &[u32; 4]) -> __m256i {
    detected!({
        let (zero, ones, nibbles) = (_mm256_setzero_si256(), _mm256_set1_epi16(1), _mm256_set1_epi8(15));
        let mut narrow = [zero; 2];
        for word in 0..4 {
            let (codes, x) = (codes[word].0[half], s.splat_word(x[word]).0[0]);
            if bits > 6 {
                let high = _mm256_and_si256(_mm256_srli_epi16::<4>(codes), nibbles);
                narrow[0] = _mm256_add_epi16(narrow[0], _mm256_maddubs_epi16(_mm256_and_si256(codes, nibbles), x));
                narrow[1] = _mm256_add_epi16(narrow[1], _mm256_maddubs_epi16(high, x));
            } else {
                let part = if bits == 6 { word / 2 } else { 0 };
                narrow[part] = _mm256_add_epi16(narrow[part], _mm256_maddubs_epi16(codes, x));
            }
        }
        let sum = _mm256_add_epi32(sum, _mm256_madd_epi16(narrow[0], ones));
        match bits {
            ..6 => sum,
            6 => _mm256_add_epi32(sum, _mm256_madd_epi16(narrow[1], ones)),
            _ => _mm256_add_epi32(sum, _mm256_madd_epi16(narrow[1], _mm256_set1_epi16(16))),
        }
    })
}

impl Simd for Avx2 {
    type F = F;
    type W = W;
    const PAIRS: bool = true;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enter<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` exists only once `detect` has found these features.
        unsafe { enter(kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> F {
        F([detected!(_mm256_set1_ps(value)); 2])
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> W {
        W([detected!(_mm256_set1_epi32(word as i32)); 2])
    }

    #[inline(always)]
    fn load(self, values: &Lanes) -> F {
        F(cast(*values))
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8; 4 * LANES]) -> W {
        W(cast(*bytes))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> F {
        let halves: [__m128i; 2] = cast(*bytes);
        F(both!(|h| _mm256_cvtph_ps(halves[h])))
    }

    #[inline(always)]
    fn load_fp8(self, bytes: &[u8; LANES]) -> F {
        self.load_f16(&cast(detected!(fp8_as_f16(cast(*bytes)))))
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8; LANES]) -> W {
        let halves: [i64; 2] = cast(*bytes);
        W(both!(|h| _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(halves[h]))))
    }

    #[inline(always)]
    fn dot(self, sum: W, codes: &[W; 4], bits: u32, x: &[u32; 4]) -> W {
        W([dot_half(self, sum.0[0], codes, 0, bits, x), dot_half(self, sum.0[1], codes, 1, bits, x)])
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        detected!(_mm_prefetch::<_MM_HINT_T0>(address.cast()));
    }
}

operator!(F, Add<F>, add, |a, b| F(both!(|h| _mm256_add_ps(a.0[h], b.0[h]))));
operator!(F, Sub<F>, sub, |a, b| F(both!(|h| _mm256_sub_ps(a.0[h], b.0[h]))));
operator!(F, Mul<F>, mul, |a, b| F(both!(|h| _mm256_mul_ps(a.0[h], b.0[h]))));
operator!(F, Div<F>, div, |a, b| F(both!(|h| _mm256_div_ps(a.0[h], b.0[h]))));

impl Floats for F {
    type Words = W;

    #[inline(always)]
    fn mul_add(self, factor: F, addend: F) -> F {
        F(both!(|h| _mm256_fmadd_ps(self.0[h], factor.0[h], addend.0[h])))
    }

    #[inline(always)]
    fn max(self, other: F) -> F {
        F(both!(|h| _mm256_max_ps(self.0[h], other.0[h])))
    }

    #[inline(always)]
    fn min(self, other: F) -> F {
        F(both!(|h| _mm256_min_ps(self.0[h], other.0[h])))
    }

    #[inline(always)]
    fn any_above(self, other: F) -> bool {
        let [low, high] = both!(|h| _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(self.0[h], other.0[h])));
        low | high != 0
    }

    #[inline(always)]
    fn round(self) -> W {
        W(both!(|h| _mm256_cvtps_epi32(self.0[h])))
    }

    #[inline(always)]
    fn to_bits(self) -> W {
        W(cast(self.0))
    }

    #[inline(always)]
    fn to_array(self) -> Lanes {
        cast(self.0)
    }
}

operator!(W, BitAnd<u32>, bitand, |a, b| W(both!(|h| _mm256_and_si256(a.0[h], _mm256_set1_epi32(b as i32)))));
operator!(W, BitXor<u32>, bitxor, |a, b| W(both!(|h| _mm256_xor_si256(a.0[h], _mm256_set1_epi32(b as i32)))));
operator!(W, BitOr<W>, bitor, |a, b| W(both!(|h| _mm256_or_si256(a.0[h], b.0[h]))));
operator!(W, Shl<u32>, shl, |a, b| W(both!(|h| _mm256_sllv_epi32(a.0[h], _mm256_set1_epi32(b as i32)))));
operator!(W, Shr<u32>, shr, |a, b| W(both!(|h| _mm256_srlv_epi32(a.0[h], _mm256_set1_epi32(b as i32)))));

impl Words for W {
    type Floats = F;

    #[inline(always)]
    fn rotate_right(self, count: u32) -> W {
        self >> (count % 32) | self << (count.wrapping_neg() % 32)
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> W {
        W(both!(|h| _mm256_shuffle_epi8(cast([table; 2]), self.0[h])))
    }

    #[inline(always)]
    fn convert(self) -> F {
        F(both!(|h| _mm256_cvtepi32_ps(self.0[h])))
    }

    #[inline(always)]
    fn as_floats(self) -> F {
        F(cast(self.0))
    }

    #[inline(always)]
    fn to_array(self) -> [u32; LANES] {
        cast(self.0)
    }
}
