//! AVX2 with FMA and F16C: registers of 8 lanes. AVX-VNNI differs only in its integer products.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Floats, Simd, Table, Words, array, operator};

#[derive(Clone, Copy)]
pub(crate) struct Avx2<const VNNI: bool = false>(());

pub(crate) type AvxVnni = Avx2<true>;

#[derive(Clone, Copy)]
pub(crate) struct F(__m256);

#[derive(Clone, Copy)]
pub(crate) struct W(__m256i);

/// Runs instructions that touch no memory.
macro_rules! detected {
    ($body:expr) => {
        // SAFETY: every use has a value of this file's types at hand, and those exist only once `detect` has passed.
        // The one instruction of AVX-VNNI is used only under `VNNI`.
        unsafe { $body }
    };
}

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

/// Keeps the compiler from moving work across this point. Left to itself it finishes one sum before it starts the next,
/// which spills registers and leaves the processor waiting on each result.
#[inline]
#[target_feature(enable = "avx2")]
fn pin(mut value: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) value, options(nostack, preserves_flags)) };
    value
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

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F = F;
    type W = W;
    const BYTE_OFFSET: u8 = if VNNI { 128 } else { 0 };
    const SUMS_IN_16_BITS: bool = !VNNI;
    const PAIRS: bool = true;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enter<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn enter_with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` exists only once `detect` has found these features.
        unsafe { if VNNI { enter_with_vnni(kernel) } else { enter(kernel) } }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> F {
        F(detected!(_mm256_set1_ps(value)))
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> W {
        W(detected!(_mm256_set1_epi32(word as i32)))
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> F {
        F(cast(*array::<_, 8>(values, 0)))
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> W {
        W(cast(*array::<_, 32>(bytes, 0)))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> F {
        F(detected!(_mm256_cvtph_ps(cast(*array::<_, 16>(bytes, 0)))))
    }

    #[inline(always)]
    fn load_fp8(self, bytes: &[u8]) -> F {
        let bytes = i64::from_le_bytes(*array(bytes, 0));
        F(detected!(_mm256_cvtph_ps(_mm256_castsi256_si128(fp8_as_f16(_mm_cvtsi64_si128(bytes))))))
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8]) -> W {
        W(detected!(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(*array(bytes, 0))))))
    }

    #[inline(always)]
    fn dot<const N: usize>(self, mut sums: [W; N], W(codes): W, bits: u32, x: [u32; N]) -> [W; N] {
        for row in 0..N {
            let (W(sum), W(x)) = (sums[row], self.splat_word(x[row]));
            sums[row] = W(detected!(if VNNI {
                _mm256_dpbusd_avx_epi32(sum, codes, x)
            } else if bits < 7 {
                _mm256_add_epi16(sum, _mm256_maddubs_epi16(codes, x))
            } else if bits == 7 {
                _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_maddubs_epi16(codes, x), _mm256_set1_epi16(1)))
            } else {
                // Two products fit 16 bits only if the unsigned factor is a magnitude, so the signs move to `x`.
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes));
                _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
            }));
        }
        for sum in &mut sums {
            sum.0 = detected!(pin(sum.0));
        }
        sums
    }

    #[inline(always)]
    fn total(self, sums: W, bits: u32) -> W {
        if VNNI || bits >= 7 { sums } else { W(detected!(_mm256_madd_epi16(sums.0, _mm256_set1_epi16(1)))) }
    }

    #[inline(always)]
    fn pin(self, value: F) -> F {
        F(cast(detected!(pin(cast(value.0)))))
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        detected!(_mm_prefetch::<_MM_HINT_T0>(address.cast()));
    }
}

operator!(F, Add<F>, add, |a, b| F(detected!(_mm256_add_ps(a.0, b.0))));
operator!(F, Sub<F>, sub, |a, b| F(detected!(_mm256_sub_ps(a.0, b.0))));
operator!(F, Mul<F>, mul, |a, b| F(detected!(_mm256_mul_ps(a.0, b.0))));
operator!(F, Div<F>, div, |a, b| F(detected!(_mm256_div_ps(a.0, b.0))));

impl Floats for F {
    type Words = W;
    const LANES: usize = 8;

    #[inline(always)]
    fn mul_add(self, factor: F, addend: F) -> F {
        F(detected!(_mm256_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn max(self, other: F) -> F {
        F(detected!(_mm256_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn min(self, other: F) -> F {
        F(detected!(_mm256_min_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn any_above(self, other: F) -> bool {
        detected!(_mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(self.0, other.0))) != 0
    }

    #[inline(always)]
    fn round(self) -> W {
        W(detected!(_mm256_cvtps_epi32(self.0)))
    }

    #[inline(always)]
    fn to_bits(self) -> W {
        W(cast(self.0))
    }

    #[inline(always)]
    fn store(self, values: &mut [f32]) {
        values[..8].copy_from_slice(&cast::<_, [f32; 8]>(self.0));
    }
}

operator!(W, Add<W>, add, |a, b| W(detected!(_mm256_add_epi32(a.0, b.0))));
operator!(W, BitAnd<u32>, bitand, |a, b| W(detected!(_mm256_and_si256(a.0, _mm256_set1_epi32(b as i32)))));
operator!(W, BitXor<u32>, bitxor, |a, b| W(detected!(_mm256_xor_si256(a.0, _mm256_set1_epi32(b as i32)))));
operator!(W, BitXor<W>, bitxor, |a, b| W(detected!(_mm256_xor_si256(a.0, b.0))));
operator!(W, BitOr<W>, bitor, |a, b| W(detected!(_mm256_or_si256(a.0, b.0))));
operator!(W, Shl<u32>, shl, |a, b| W(detected!(_mm256_sllv_epi32(a.0, shift_count(b)))));
operator!(W, Shr<u32>, shr, |a, b| W(detected!(_mm256_srlv_epi32(a.0, shift_count(b)))));

/// No count is above 31. Saying so spares a test wherever the count is not a constant.
#[inline(always)]
fn shift_count(count: u32) -> __m256i {
    detected!(_mm256_set1_epi32(count as i32 & 31))
}

impl Words for W {
    type Floats = F;

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> W {
        W(detected!(_mm256_shuffle_epi8(cast([table; 2]), self.0)))
    }

    #[inline(always)]
    fn gather(self, table: &Table) -> W {
        let W(indices) = self & table.last();
        // SAFETY: no index is past the table's last, and a vector exists only where its instructions do.
        W(unsafe { _mm256_i32gather_epi32::<4>(table.entries.as_ptr().cast(), indices) })
    }

    #[inline(always)]
    fn convert(self) -> F {
        F(detected!(_mm256_cvtepi32_ps(self.0)))
    }

    #[inline(always)]
    fn as_floats(self) -> F {
        F(cast(self.0))
    }
}
