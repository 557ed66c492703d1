//! Quick Q4_K and Q6_K quantisers for grown models. Scales are rounded up, so that no value is clipped.

use std::array::from_fn;

use half::f16;

fn ratio(a: f32, b: f32) -> f32 {
    if b == 0.0 { 0.0 } else { a / b }
}

fn largest(values: impl IntoIterator<Item = f32>) -> f32 {
    values.into_iter().fold(0.0, f32::max)
}

/// A shared f16 factor, and for each value the least multiple of it, up to `most`, that reaches the value.
fn shared_factor<const N: usize>(values: [f32; N], most: f32) -> (f16, [u8; N]) {
    let exact = largest(values) / most;
    let nearest = f16::from_f32(exact);
    let factor = f16::from_bits(nearest.to_bits() + u16::from(nearest.to_f32() < exact));
    (factor, values.map(|value| ratio(value, factor.to_f32()).ceil().min(most) as u8))
}

pub(super) fn q4_k(values: &[f32; 256], out: &mut Vec<u8>) {
    let groups = values.as_chunks::<32>().0;
    let (min_factor, mins) = shared_factor::<8>(from_fn(|j| largest(groups[j].map(|value| -value))), 63.0);
    let lifts = mins.map(|min| f32::from(min) * min_factor.to_f32());
    let (factor, scales) = shared_factor::<8>(from_fn(|j| largest(groups[j].map(|it| it + lifts[j])) / 15.0), 63.0);
    let steps = scales.map(|scale| f32::from(scale) * factor.to_f32());
    let code = |j: usize, i: usize| ratio(groups[j][i] + lifts[j], steps[j]).round_ties_even().min(15.0) as u8;

    out.extend([factor, min_factor].iter().flat_map(|half| half.to_le_bytes()));
    for six_bits in [scales, mins] {
        out.extend((0..4).map(|j| six_bits[j] | six_bits[j + 4] >> 4 << 6));
    }
    out.extend((4..8).map(|j| scales[j] & 15 | mins[j] << 4));
    out.extend((0..128).map(|at| code(at / 32 * 2, at % 32) | code(at / 32 * 2 + 1, at % 32) << 4));
}

pub(super) fn q6_k(values: &[f32; 256], out: &mut Vec<u8>) {
    let groups = values.as_chunks::<16>().0;
    let (factor, scales) = shared_factor::<16>(from_fn(|j| largest(groups[j].map(f32::abs)) / 31.0), 127.0);
    let steps = scales.map(|scale| f32::from(scale) * factor.to_f32());
    let codes: [u8; 256] = from_fn(|i| (ratio(values[i], steps[i / 16]).round_ties_even() + 32.0) as u8);

    for half in codes.chunks(128) {
        out.extend((0..64).map(|i| half[i] & 15 | half[i + 64] << 4));
    }
    for half in codes.chunks(128) {
        out.extend((0..32).map(|i| (0..4).map(|u| half[32 * u + i] >> 4 << (2 * u)).sum::<u8>()));
    }
    out.extend(scales);
    out.extend(factor.to_le_bytes());
}
