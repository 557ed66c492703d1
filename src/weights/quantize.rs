//! Values into blocks.

use half::f16;

/// Appends the Q8_0 blocks of `values`.
pub(super) fn q8_0(values: &[f32], out: &mut Vec<u8>) {
    // Adding this leaves the nearest integer in a float's low bits, which vectorises on every CPU.
    const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
    for block in values.as_chunks::<32>().0 {
        // Compared as integers, a NaN is the largest, so it reaches the scale.
        let largest = block.iter().fold(0, |largest, value| largest.max(value.abs().to_bits() as i32));
        let scale = f32::from_bits(largest as u32) / 127.0;
        let inverse = if scale.is_normal() { 1.0 / scale } else { 0.0 };
        let mut codes = [0; 32];
        for (code, value) in codes.iter_mut().zip(block) {
            *code = (value * inverse + ROUNDER).to_bits() as u8;
        }
        out.extend_from_slice(&f16::from_f32(scale).to_le_bytes());
        out.extend_from_slice(&codes);
    }
}
