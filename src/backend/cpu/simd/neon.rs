//! NEON with dot products: registers of 4 lanes.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{Floats, Simd, Table, Words, array, operator};

#[derive(Clone, Copy)]
pub(crate) struct Neon(());

#[derive(Clone, Copy)]
pub(crate) struct F(float32x4_t);

#[derive(Clone, Copy)]
pub(crate) struct W(uint32x4_t);

/// Runs instructions that touch no memory.
macro_rules! detected {
    ($body:expr) => {
        // SAFETY: every use has a value of this file's types at hand, and those exist only once `detect` has passed.
        unsafe { $body }
    };
}

impl Neon {
    pub fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("neon") && is_aarch64_feature_detected!("dotprod")).then_some(Self(()))
    }
}

/// Adds to each lane the product of its four signed bytes with those of `x`. The intrinsic is unstable.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn sdot(mut sum: uint32x4_t, codes: uint32x4_t, x: uint32x4_t) -> uint32x4_t {
    // SAFETY: the instruction uses these registers alone.
    unsafe {
        asm!(
            "sdot {sum:v}.4s, {codes:v}.16b, {x:v}.16b",
            sum = inout(vreg) sum, codes = in(vreg) codes, x = in(vreg) x,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// The four bytes in the low half of a register, each with its sign extended to 16 bits.
#[inline]
#[target_feature(enable = "neon")]
fn widen_bytes(bytes: &[u8]) -> int16x4_t {
    vget_low_s16(vmovl_s8(vcreate_s8(u32::from_le_bytes(*array(bytes, 0)).into())))
}

/// The instruction is plain NEON, but its intrinsic takes a type that only the `fp16` extension can make.
#[inline]
#[target_feature(enable = "neon")]
fn widen_f16(halves: uint16x4_t) -> F {
    let floats;
    // SAFETY: the instruction uses these registers alone.
    unsafe {
        asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack));
    }
    F(floats)
}

/// Moves E4M3's fields to their places in an f16, which divides by 256.
#[inline]
#[target_feature(enable = "neon")]
fn fp8_as_f16(bytes: int16x4_t) -> uint16x4_t {
    let top_of_exponent = vdup_n_u16(0x4000);
    let halves = vbic_u16(vshl_n_u16::<7>(vreinterpret_u16_s16(bytes)), top_of_exponent);
    // Only the code for NaN, all ones, carries that far.
    vorr_u16(halves, vand_u16(vadd_u16(halves, vdup_n_u16(0x80)), top_of_exponent))
}

impl Simd for Neon {
    type F = F;
    type W = W;
    const BYTE_OFFSET: u8 = 0;
    const PAIRS: bool = true;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "neon,dotprod")]
        fn enter<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `self` exists only once `detect` has found these features.
        unsafe { enter(kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> F {
        F(detected!(vdupq_n_f32(value)))
    }

    #[inline(always)]
    fn splat_word(self, word: u32) -> W {
        W(detected!(vdupq_n_u32(word)))
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> F {
        F(cast(*array::<_, 4>(values, 0)))
    }

    #[inline(always)]
    fn load_words(self, bytes: &[u8]) -> W {
        W(cast(*array::<_, 16>(bytes, 0)))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> F {
        detected!(widen_f16(cast(*array::<_, 8>(bytes, 0))))
    }

    #[inline(always)]
    fn load_fp8(self, bytes: &[u8]) -> F {
        detected!(widen_f16(fp8_as_f16(widen_bytes(bytes))))
    }

    #[inline(always)]
    fn load_i8(self, bytes: &[u8]) -> W {
        W(cast(detected!(vmovl_s16(widen_bytes(bytes)))))
    }

    /// Codes of fewer than 8 bits read the same as signed.
    #[inline(always)]
    fn dot<const N: usize>(self, mut sums: [W; N], codes: W, _bits: u32, x: [u32; N]) -> [W; N] {
        for row in 0..N {
            sums[row] = W(detected!(sdot(sums[row].0, codes.0, self.splat_word(x[row]).0)));
        }
        sums
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch changes no memory, and never faults.
        unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags)) }
    }
}

operator!(F, Add<F>, add, |a, b| F(detected!(vaddq_f32(a.0, b.0))));
operator!(F, Sub<F>, sub, |a, b| F(detected!(vsubq_f32(a.0, b.0))));
operator!(F, Mul<F>, mul, |a, b| F(detected!(vmulq_f32(a.0, b.0))));
operator!(F, Div<F>, div, |a, b| F(detected!(vdivq_f32(a.0, b.0))));

impl Floats for F {
    type Words = W;
    const LANES: usize = 4;

    #[inline(always)]
    fn mul_add(self, factor: F, addend: F) -> F {
        F(detected!(vfmaq_f32(addend.0, self.0, factor.0)))
    }

    // NEON's own maximum and minimum treat NaN and zero's sign otherwise.
    #[inline(always)]
    fn max(self, other: F) -> F {
        F(detected!(vbslq_f32(vcgtq_f32(self.0, other.0), self.0, other.0)))
    }

    #[inline(always)]
    fn min(self, other: F) -> F {
        F(detected!(vbslq_f32(vcltq_f32(self.0, other.0), self.0, other.0)))
    }

    #[inline(always)]
    fn any_above(self, other: F) -> bool {
        detected!(vmaxvq_u32(vcgtq_f32(self.0, other.0))) != 0
    }

    #[inline(always)]
    fn round(self) -> W {
        W(cast(detected!(vcvtnq_s32_f32(self.0))))
    }

    #[inline(always)]
    fn to_bits(self) -> W {
        W(cast(self.0))
    }

    #[inline(always)]
    fn store(self, values: &mut [f32]) {
        values[..4].copy_from_slice(&cast::<_, [f32; 4]>(self.0));
    }
}

operator!(W, Add<W>, add, |a, b| W(detected!(vaddq_u32(a.0, b.0))));
operator!(W, BitAnd<u32>, bitand, |a, b| W(detected!(vandq_u32(a.0, vdupq_n_u32(b)))));
operator!(W, BitXor<u32>, bitxor, |a, b| W(detected!(veorq_u32(a.0, vdupq_n_u32(b)))));
operator!(W, BitXor<W>, bitxor, |a, b| W(detected!(veorq_u32(a.0, b.0))));
operator!(W, BitOr<W>, bitor, |a, b| W(detected!(vorrq_u32(a.0, b.0))));
operator!(W, Shl<u32>, shl, |a, b| W(detected!(vshlq_u32(a.0, vdupq_n_s32(b as i32)))));
operator!(W, Shr<u32>, shr, |a, b| W(detected!(vshlq_u32(a.0, vdupq_n_s32(-(b as i32))))));

impl Words for W {
    type Floats = F;

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> W {
        W(cast(detected!(vqtbl1q_u8(cast(table), cast(self.0)))))
    }

    #[inline(always)]
    fn gather(self, table: &Table) -> W {
        W(cast(cast::<_, [u32; 4]>(self.0).map(|index| table.entry(index))))
    }

    #[inline(always)]
    fn convert(self) -> F {
        F(detected!(vcvtq_f32_s32(cast(self.0))))
    }

    #[inline(always)]
    fn as_floats(self) -> F {
        F(cast(self.0))
    }
}
