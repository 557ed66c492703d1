//! AVX-512: registers of 16 lanes. With VNNI, only the integer products differ.

use std::arch::x86_64::*;

use super::{Floats, LANES, Lanes, Simd, Table, Words, array, operator};

#[derive(Clone, Copy)]
pub(crate) struct Avx512<const VNNI: bool = false>(());

pub(crate) type Avx512Vnni = Avx512<true>;

#[derive(Clone, Copy)]
pub(crate) struct F(__m512);

#[derive(Clone, Copy)]
pub(crate) struct W(__m512i);

/// Runs instructions that touch no memory.
macro_rules! detected {
    ($body:expr) => {
        // SAFETY: every use has a value of this file's types at hand, and those exist only once `detect` has passed.
        // The one instruction of VNNI is used only under `VNNI`.
        unsafe { $body }
    };
}

/// Reinterprets a register or an array of numbers as another of the same size.
#[inline(always)]
fn cast<A: Copy, B: Copy>(value: A) -> B {
    const { assert!(size_of::<A>() == size_of::<B>()) };
    // SAFETY: the sizes are equal, and this file casts only among types for which any bits are valid.
    unsafe { std::mem::transmute_copy(&value) }
}

impl<const VNNI: bool> Avx512<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        present.then_some(Self(()))
    }
}

/// The sum of each lane's two `i16`.
#[inline(always)]
fn add_halves(pairs: __m512i) -> __m512i {
    detected!(_mm512_madd_epi16(pairs, _mm512_set1_epi16(1)))
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type F = F;
    type W = W;
    const BYTE_OFFSET: u8 = if VNNI { 128 } else { 0 };
    const SUMS_IN_16_BITS: bool = !VNNI;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enter<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn enter_with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` exists only once `detect` has found these features.
        unsafe { if VNNI { enter_with_vnni(kernel) } else { enter(kernel) } }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> F {
        F(detected!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> W {
        W(detected!(_mm512_set1_epi32(word as i32)))
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> F {
        F(cast(*array::<_, LANES>(values, 0)))
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> W {
        W(cast(*array::<_, { 4 * LANES }>(bytes, 0)))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> F {
        F(detected!(_mm512_cvtph_ps(cast(*array::<_, { 2 * LANES }>(bytes, 0)))))
    }

    #[inline(always)]
    fn load_fp8(self, bytes: &[u8]) -> F {
        F(detected!(_mm512_cvtph_ps(super::avx2::fp8_as_f16(cast(*array::<_, LANES>(bytes, 0))))))
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8]) -> W {
        W(detected!(_mm512_cvtepi8_epi32(cast(*array::<_, LANES>(bytes, 0)))))
    }

    #[inline(always)]
    fn dot<const N: usize>(self, mut sums: [W; N], W(codes): W, bits: u32, x: [u32; N]) -> [W; N] {
        for row in 0..N {
            let (W(sum), W(x)) = (sums[row], self.splat_word(x[row]));
            sums[row] = W(detected!(if VNNI {
                _mm512_dpbusd_epi32(sum, codes, x)
            } else if bits < 7 {
                _mm512_add_epi16(sum, _mm512_maddubs_epi16(codes, x))
            } else if bits == 7 {
                _mm512_add_epi32(sum, add_halves(_mm512_maddubs_epi16(codes, x)))
            } else {
                // Two products fit 16 bits only if the unsigned factor is a magnitude, so the signs move to `x`.
                let x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), x);
                _mm512_add_epi32(sum, add_halves(_mm512_maddubs_epi16(_mm512_abs_epi8(codes), x)))
            }));
        }
        sums
    }

    #[inline(always)]
    fn total(self, sums: W, bits: u32) -> W {
        if VNNI || bits >= 7 { sums } else { W(add_halves(sums.0)) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        detected!(_mm_prefetch::<_MM_HINT_T0>(address.cast()));
    }

    /// On Zen 4, VNNI's kernels stream a third slower if they fetch into the first-level cache. AVX2's do not.
    #[inline(always)]
    fn prefetch_from_memory(self, address: *const u8) {
        if VNNI { detected!(_mm_prefetch::<_MM_HINT_T1>(address.cast())) } else { self.prefetch(address) }
    }
}

operator!(F, Add<F>, add, |a, b| F(detected!(_mm512_add_ps(a.0, b.0))));
operator!(F, Sub<F>, sub, |a, b| F(detected!(_mm512_sub_ps(a.0, b.0))));
operator!(F, Mul<F>, mul, |a, b| F(detected!(_mm512_mul_ps(a.0, b.0))));
operator!(F, Div<F>, div, |a, b| F(detected!(_mm512_div_ps(a.0, b.0))));

impl Floats for F {
    type Words = W;
    const LANES: usize = LANES;

    #[inline(always)]
    fn mul_add(self, factor: F, addend: F) -> F {
        F(detected!(_mm512_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn max(self, other: F) -> F {
        F(detected!(_mm512_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn min(self, other: F) -> F {
        F(detected!(_mm512_min_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn any_above(self, other: F) -> bool {
        detected!(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(self.0, other.0)) != 0
    }

    #[inline(always)]
    fn round(self) -> W {
        W(detected!(_mm512_cvtps_epi32(self.0)))
    }

    #[inline(always)]
    fn to_bits(self) -> W {
        W(cast(self.0))
    }

    #[inline(always)]
    fn store(self, values: &mut [f32]) {
        values[..LANES].copy_from_slice(&cast::<_, Lanes>(self.0));
    }
}

operator!(W, Add<W>, add, |a, b| W(detected!(_mm512_add_epi32(a.0, b.0))));
operator!(W, BitAnd<u32>, bitand, |a, b| W(detected!(_mm512_and_si512(a.0, _mm512_set1_epi32(b as i32)))));
operator!(W, BitXor<u32>, bitxor, |a, b| W(detected!(_mm512_xor_si512(a.0, _mm512_set1_epi32(b as i32)))));
operator!(W, BitXor<W>, bitxor, |a, b| W(detected!(_mm512_xor_si512(a.0, b.0))));
operator!(W, BitOr<W>, bitor, |a, b| W(detected!(_mm512_or_si512(a.0, b.0))));
operator!(W, Shl<u32>, shl, |a, b| W(detected!(_mm512_sllv_epi32(a.0, shift_count(b)))));
operator!(W, Shr<u32>, shr, |a, b| W(detected!(_mm512_srlv_epi32(a.0, shift_count(b)))));

/// No count is above 31. Saying so spares a test wherever the count is not a constant.
#[inline(always)]
fn shift_count(count: u32) -> __m512i {
    detected!(_mm512_set1_epi32(count as i32 & 31))
}

/// Replaces each 16 bits with the entry that their lower byte names.
#[inline(always)]
fn look_up_256(W(indices): W, entries: &[u16; 256]) -> __m512i {
    let [a, b, c, d, e, f, g, h]: [__m512i; 8] = cast(*entries);
    detected!({
        let is_odd_quarter = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(64));
        let (first, second) = (_mm512_permutex2var_epi16(a, indices, b), _mm512_permutex2var_epi16(c, indices, d));
        let (third, fourth) = (_mm512_permutex2var_epi16(e, indices, f), _mm512_permutex2var_epi16(g, indices, h));
        _mm512_mask_blend_epi16(
            _mm512_test_epi16_mask(indices, _mm512_set1_epi16(128)),
            _mm512_mask_blend_epi16(is_odd_quarter, first, second),
            _mm512_mask_blend_epi16(is_odd_quarter, third, fourth),
        )
    })
}

impl Words for W {
    type Floats = F;

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> W {
        W(detected!(_mm512_shuffle_epi8(cast([table; 4]), self.0)))
    }

    #[inline(always)]
    fn gather(self, table: &Table) -> W {
        let W(indices) = self & table.last();
        // SAFETY: no index is past the table's last, and a vector exists only where its instructions do.
        W(unsafe { _mm512_i32gather_epi32::<4>(indices, table.entries.as_ptr().cast()) })
    }

    /// By permutations of 32 folded entries at a time, which up to 512 entries beat the gather instruction on Zen 4.
    #[inline(always)]
    fn gather_both(self, other: W, table: &Table) -> [W; 2] {
        if table.entries.len() > 512 {
            return [self.gather(table), other.gather(table)];
        }
        let W(indices) = self & table.last() | (other & table.last()) << 16;
        let mut found = indices;
        for (page, entries) in table.folded[..table.entries.len()].as_chunks().0.iter().enumerate() {
            let entries = look_up_256(W(indices), entries);
            found = detected!({
                let is_here = _mm512_cmpeq_epi16_mask(_mm512_srli_epi16::<8>(indices), _mm512_set1_epi16(page as i16));
                if page == 0 { entries } else { _mm512_mask_blend_epi16(is_here, found, entries) }
            });
        }
        let (low, high) = (W(found) & 0xffff, W(found) >> 16);
        [(low | low << table.shift) & table.mask, (high | high << table.shift) & table.mask]
    }

    #[inline(always)]
    fn convert(self) -> F {
        F(detected!(_mm512_cvtepi32_ps(self.0)))
    }

    #[inline(always)]
    fn as_floats(self) -> F {
        F(cast(self.0))
    }
}
