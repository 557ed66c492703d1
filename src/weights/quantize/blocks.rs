//! Values into blocks, in the layouts that `dequantize` reads.
//!
//! A block with a value that is not finite, or too large for the type, gets a scale that is not finite. So a damaged
//! weight is reported as it would be unquantised, and not hidden.

use std::ops::RangeInclusive;

use half::f16;

use super::fit::{Best, Groups, LANES, Levels, each, nearest, ratio};
use crate::weights::DType;

/// Writes the blocks of `values` to `out`. Both hold whole blocks of Q8_0, Q5_0, Q4_K or Q6_K.
pub(in crate::weights) fn encode(dtype: DType, values: &[f32], out: &mut [u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        // Wider registers give the same bytes: the compiler neither reorders nor fuses float operations.
        #[target_feature(enable = "avx2")]
        fn with_avx2(dtype: DType, values: &[f32], out: &mut [u8]) {
            encode_inline(dtype, values, out);
        }
        // SAFETY: the processor has AVX2.
        return unsafe { with_avx2(dtype, values, out) };
    }
    encode_inline(dtype, values, out);
}

#[inline(always)]
fn encode_inline(dtype: DType, values: &[f32], out: &mut [u8]) {
    assert_eq!(out.len(), dtype.row_bytes(values.len()));
    for (values, out) in values.chunks(256).zip(out.chunks_mut(dtype.row_bytes(256))) {
        match dtype {
            DType::Q8_0 => q8_0(values, out),
            DType::Q5_0 => q5_0(values, out),
            DType::Q4_K => q4_k(values, out),
            DType::Q6_K => q6_k(values, out),
            _ => unreachable!("no recipe has {dtype}"),
        }
    }
}

/// The largest magnitude, or NaN: compared as integers, NaN is above all others.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits() as i32)) as u32)
}

/// The bytes of a block's scale. Beyond this magnitude the fit's own sums would overflow.
#[inline(always)]
fn scale_bytes(scale: f16, values: &[f32]) -> [u8; 2] {
    if largest(values) < 1e15 { scale } else { f16::NAN }.to_le_bytes()
}

/// A whole number's lowest byte.
#[inline(always)]
fn byte(whole: f32) -> u8 {
    (whole + 1.5 * (1 << 23) as f32).to_bits() as u8
}

#[inline(always)]
fn q8_0(values: &[f32], out: &mut [u8]) {
    for (values, out) in values.as_chunks::<32>().0.iter().zip(out.as_chunks_mut::<34>().0) {
        let scale = largest(values) / 127.0;
        let per_step = if scale.is_normal() { 1.0 / scale } else { 0.0 };
        out[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
        for (code, value) in out[2..].iter_mut().zip(values) {
            *code = byte(value * per_step);
        }
    }
}

/// Up to eight blocks.
#[inline(always)]
fn q5_0(values: &[f32], out: &mut [u8]) {
    let groups = Groups::<32>::new(values, -16.0..=15.0);
    let scales = groups.fit_centred().step.map(f16::from_f32);
    let codes = groups.codes(Levels { step: scales.map(f16::to_f32), ..Levels::default() });
    for (block, (values, out)) in values.chunks(32).zip(out.as_chunks_mut::<22>().0).enumerate() {
        let code = |at: usize| byte(codes[at][block] + 16.0);
        let fifth_bits: u32 = (0..32).map(|at| u32::from(code(at) >> 4) << at).sum();
        out[..2].copy_from_slice(&scale_bytes(scales[block], values));
        out[2..6].copy_from_slice(&fifth_bits.to_le_bytes());
        for at in 0..16 {
            out[6 + at] = code(at) & 15 | code(at + 16) << 4;
        }
    }
}

/// The f16 of which a block's groups store small whole multiples.
struct Unit {
    stored: f16,
    value: f32,
    multiples: RangeInclusive<f32>,
}

impl Unit {
    #[inline(always)]
    fn new(exact: f32, multiples: RangeInclusive<f32>) -> Self {
        // Rounding away from zero keeps the largest multiple within reach, where f16 has few bits left.
        let rounded = f16::from_f32(exact);
        let stored = f16::from_bits(rounded.to_bits() + u16::from(rounded.to_f32().abs() < exact.abs()));
        Self { stored, value: stored.to_f32(), multiples }
    }

    /// The multiple that is nearest to `value`, and `shift` further.
    #[inline(always)]
    fn multiple(&self, value: f32, shift: f32) -> f32 {
        nearest(ratio(value, self.value) + shift, &self.multiples)
    }

    #[inline(always)]
    fn round(&self, value: f32, shift: f32) -> f32 {
        self.value * self.multiple(value, shift)
    }
}

/// The multiples on either side of a value. The nearer one is not always the better.
const DOWN_AND_UP: [f32; 2] = [-0.5, 0.5];

#[inline(always)]
fn q4_k(values: &[f32], out: &mut [u8]) {
    let groups = Groups::<32>::new(values, 0.0..=15.0);
    let ideal = groups.fit_affine();
    let step_unit = Unit::new(largest(&ideal.step) / 63.0, 0.0..=63.0);
    let depth_unit = Unit::new(largest(&ideal.origin) / 63.0, 0.0..=63.0);
    let mut best = Best::default();
    for step_shift in DOWN_AND_UP {
        for depth_shift in DOWN_AND_UP {
            let step = each(|i| step_unit.round(ideal.step[i], step_shift));
            let levels = Levels { origin: each(|i| -depth_unit.round(-ideal.origin[i], depth_shift)), step };
            best.offer(levels, groups.judge(levels));
        }
    }
    let scales = each(|i| step_unit.multiple(best.levels.step[i], 0.0)).map(byte);
    let minimums = each(|i| depth_unit.multiple(-best.levels.origin[i], 0.0)).map(byte);

    out[..2].copy_from_slice(&scale_bytes(step_unit.stored, values));
    out[2..4].copy_from_slice(&depth_unit.stored.to_le_bytes());
    for group in 0..4 {
        out[4 + group] = scales[group] | scales[group + 4] >> 4 << 6;
        out[8 + group] = minimums[group] | minimums[group + 4] >> 4 << 6;
        out[12 + group] = scales[group + 4] & 15 | minimums[group + 4] << 4;
    }
    for (at, codes) in groups.codes(best.levels).iter().enumerate() {
        for pair in 0..4 {
            out[16 + 32 * pair + at] = byte(codes[2 * pair] + 16.0 * codes[2 * pair + 1]);
        }
    }
}

#[inline(always)]
fn q6_k(values: &[f32], out: &mut [u8]) {
    let halves = [Groups::<16>::new(&values[..128], -32.0..=31.0), Groups::new(&values[128..], -32.0..=31.0)];
    let ideal = [halves[0].fit_centred().step, halves[1].fit_centred().step];
    let unit = Unit::new(largest(ideal.as_flattened()) / 127.0, -127.0..=127.0);
    for (half, (groups, ideal)) in halves.iter().zip(ideal).enumerate() {
        let mut best = Best::default();
        for shift in DOWN_AND_UP {
            let levels = Levels { step: each(|i| unit.round(ideal[i], shift)), ..Levels::default() };
            best.offer(levels, groups.judge(levels));
        }
        let mut codes = [0; 128];
        for (at, lanes) in groups.codes(best.levels).iter().enumerate() {
            for group in 0..LANES {
                codes[16 * group + at] = byte(lanes[group] + 32.0);
            }
        }
        for at in 0..64 {
            out[64 * half + at] = codes[at] & 15 | codes[at + 64] << 4;
        }
        for at in 0..32 {
            out[128 + 32 * half + at] = (0..4).map(|pair| codes[32 * pair + at] >> 4 << (2 * pair)).sum();
        }
        for (group, step) in best.levels.step.into_iter().enumerate() {
            out[192 + LANES * half + group] = byte(unit.multiple(step, 0.0));
        }
    }
    out[208..].copy_from_slice(&scale_bytes(unit.stored, values));
}
