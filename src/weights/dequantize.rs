//! Blocks into values: the plain reading of every tensor type.

use half::f16;

use super::DType;
use super::codebook::{Codebook, iq1_m_factor};

/// What the 4-bit codes of IQ4_NL and IQ4_XS stand for.
pub(crate) const IQ4_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the values of the 4-bit floats (E2M1) of MXFP4 and NVFP4.
pub(crate) const FP4_VALUES: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Decodes whole blocks. FP8 values come out unscaled.
pub(super) fn values(dtype: DType, bytes: &[u8], out: &mut [f32]) {
    match dtype {
        DType::F32 => blocks::<4, 1>(bytes, out, |b, _| f32::from_le_bytes(*b)),
        DType::F16 => blocks::<2, 1>(bytes, out, |b, _| half(b)),
        DType::BF16 => blocks::<2, 1>(bytes, out, |b, _| f32::from_bits(u32::from(u16::from_le_bytes(*b)) << 16)),
        DType::FP8 => blocks::<1, 1>(bytes, out, |b, _| fp8(b[0])),
        DType::Q4_0 => blocks::<18, 32>(bytes, out, |b, i| half(b) * (code4(&b[2..], i) - 8) as f32),
        DType::Q4_1 => blocks::<20, 32>(bytes, out, |b, i| half(b) * code4(&b[4..], i) as f32 + half(&b[2..])),
        DType::Q5_0 => blocks::<22, 32>(bytes, out, |b, i| half(b) * (code5(&b[2..], i) - 16) as f32),
        DType::Q5_1 => blocks::<24, 32>(bytes, out, |b, i| half(b) * code5(&b[4..], i) as f32 + half(&b[2..])),
        DType::Q8_0 => blocks::<34, 32>(bytes, out, |b, i| half(b) * f32::from(b[2 + i] as i8)),
        DType::IQ4_NL => blocks::<18, 32>(bytes, out, |b, i| half(b) * iq4(&b[2..], i)),
        DType::Q2_K => blocks::<84, 256>(bytes, out, q2_k),
        DType::Q3_K => blocks::<110, 256>(bytes, out, q3_k),
        DType::Q4_K => blocks::<144, 256>(bytes, out, |b, i| k_affine(b, i, k_code4(&b[16..], i))),
        DType::Q5_K => blocks::<176, 256>(bytes, out, |b, i| {
            k_affine(b, i, k_code4(&b[48..], i) + 16 * bits(b[16 + i % 32], i / 32, 1))
        }),
        DType::Q6_K => blocks::<210, 256>(bytes, out, q6_k),
        DType::IQ4_XS => blocks::<136, 256>(bytes, out, iq4_xs),
        DType::IQ2_XXS => blocks::<66, 256>(bytes, out, iq2_xxs),
        DType::IQ2_XS => blocks::<74, 256>(bytes, out, iq2_xs),
        DType::IQ2_S => blocks::<82, 256>(bytes, out, iq2_s),
        DType::IQ3_XXS => blocks::<98, 256>(bytes, out, iq3_xxs),
        DType::IQ3_S => blocks::<110, 256>(bytes, out, iq3_s),
        DType::IQ1_S => blocks::<50, 256>(bytes, out, iq1_s),
        DType::IQ1_M => blocks::<56, 256>(bytes, out, iq1_m),
        DType::MXFP4 => blocks::<17, 32>(bytes, out, mxfp4),
        DType::NVFP4 => blocks::<36, 64>(bytes, out, nvfp4),
    }
}

/// Fills `out` with `element(block, index in the block)`.
fn blocks<const BYTES: usize, const LEN: usize>(
    bytes: &[u8],
    out: &mut [f32],
    element: impl Fn(&[u8; BYTES], usize) -> f32,
) {
    for (block, out) in bytes.as_chunks().0.iter().zip(out.as_chunks_mut::<LEN>().0) {
        for (i, value) in out.iter_mut().enumerate() {
            *value = element(block, i);
        }
    }
}

fn half(bytes: &[u8]) -> f32 {
    // The portable conversion is plain arithmetic, which the compiler hoists out of a block's loop.
    f16::from_le_bytes([bytes[0], bytes[1]]).to_f32_const()
}

/// Field `index` of a byte cut into fields of `width` bits, lowest first.
fn bits(byte: u8, index: usize, width: usize) -> i32 {
    i32::from(byte) >> (index * width) & ((1 << width) - 1)
}

/// An E4M3 number. It has NaN but no infinity.
pub(super) fn fp8(byte: u8) -> f32 {
    let magnitude = match byte & 0x7f {
        0x7f => f32::NAN,
        subnormal @ 0..8 => f32::from(subnormal) / 512.0,
        normal => f32::from_bits((u32::from(normal) << 20) + ((127 - 7) << 23)),
    };
    if byte < 0x80 { magnitude } else { -magnitude }
}

fn code4(codes: &[u8], i: usize) -> i32 {
    bits(codes[i % 16], i / 16, 4)
}

/// Four bytes of fifth bits, then the 4-bit codes.
fn code5(codes: &[u8], i: usize) -> i32 {
    code4(&codes[4..], i) + 16 * bits(codes[i / 8], i % 8, 1)
}

fn iq4(codes: &[u8], i: usize) -> f32 {
    f32::from(IQ4_VALUES[code4(codes, i) as usize])
}

fn k_code2(codes: &[u8], i: usize) -> i32 {
    bits(codes[i / 128 * 32 + i % 32], i % 128 / 32, 2)
}

fn k_code4(codes: &[u8], i: usize) -> i32 {
    bits(codes[i / 64 * 32 + i % 32], i / 32 % 2, 4)
}

/// Q4_K and Q5_K start alike: two f16 factors, then a 6-bit scale and minimum for every 32 elements.
fn k_affine(block: &[u8], i: usize, code: i32) -> f32 {
    let (packed, j) = (&block[4..16], i / 32);
    let six_bits = |side: usize| match j {
        0..4 => bits(packed[j + 4 * side], 0, 6),
        _ => bits(packed[j + 4], side, 4) + 16 * bits(packed[j - 4 + 4 * side], 3, 2),
    };
    half(block) * six_bits(0) as f32 * code as f32 - half(&block[2..]) * six_bits(1) as f32
}

fn q2_k(block: &[u8; 84], i: usize) -> f32 {
    let (scale, minimum) = (bits(block[i / 16], 0, 4), bits(block[i / 16], 1, 4));
    half(&block[80..]) * scale as f32 * k_code2(&block[16..], i) as f32 - half(&block[82..]) * minimum as f32
}

fn q3_k(block: &[u8; 110], i: usize) -> f32 {
    let j = i / 16;
    let scale = bits(block[96 + j % 8], j / 8, 4) + 16 * bits(block[104 + j % 4], j / 4, 2) - 32;
    let code = k_code2(&block[32..], i) + 4 * bits(block[i % 32], i / 32, 1) - 4;
    half(&block[108..]) * scale as f32 * code as f32
}

fn q6_k(block: &[u8; 210], i: usize) -> f32 {
    let code = bits(block[i / 128 * 64 + i % 64], i % 128 / 64, 4) + 16 * k_code2(&block[128..], i) - 32;
    half(&block[208..]) * f32::from(block[192 + i / 16] as i8) * code as f32
}

fn iq4_xs(block: &[u8; 136], i: usize) -> f32 {
    let j = i / 32;
    let scale = bits(block[4 + j / 2], j % 2, 4) + 16 * bits(block[2 + j / 4], j % 4, 2) - 32;
    half(block) * scale as f32 * iq4(&block[8 + 16 * j..], i % 32)
}

fn short(bytes: &[u8]) -> u16 {
    u16::from_le_bytes([bytes[0], bytes[1]])
}

fn word(bytes: &[u8]) -> u32 {
    u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
}

/// The block's factor times a 4-bit scale, which stands for an odd number.
fn odd_scale(block: &[u8], scale: i32) -> f32 {
    half(block) * (2 * scale + 1) as f32
}

/// Element `i`, from the codebook entry of its run and the signs of its eight neighbours.
fn signed_magnitude(dtype: DType, entry: usize, signs: u8, i: usize) -> f32 {
    let codebook = Codebook::of(dtype).expect("the type has a codebook");
    let magnitude = f32::from(codebook.magnitude(entry, i % codebook.run));
    if bits(signs, i % 8, 1) == 0 { magnitude } else { -magnitude }
}

/// Eight signs from the lowest seven bits: their count is always even.
fn even_signs(field: u32) -> u8 {
    let seven = field as u8 & 127;
    seven | (seven.count_ones() as u8) << 7
}

fn iq2_xxs(block: &[u8; 66], i: usize) -> f32 {
    let (part, run) = (&block[2 + i / 32 * 8..], i % 32 / 8);
    let (signs, scale) = (even_signs(word(&part[4..]) >> (7 * run)), bits(part[7], 1, 4));
    odd_scale(block, scale) / 8.0 * signed_magnitude(DType::IQ2_XXS, part[run].into(), signs, i)
}

fn iq2_xs(block: &[u8; 74], i: usize) -> f32 {
    let field = short(&block[2 + i / 8 * 2..]);
    let value = signed_magnitude(DType::IQ2_XS, usize::from(field & 511), even_signs(u32::from(field >> 9)), i);
    odd_scale(block, bits(block[66 + i / 32], i / 16 % 2, 4)) / 8.0 * value
}

fn iq2_s(block: &[u8; 82], i: usize) -> f32 {
    let entry = usize::from(block[2 + i / 8]) + 256 * bits(block[66 + i / 32], i / 8 % 4, 2) as usize;
    let value = signed_magnitude(DType::IQ2_S, entry, block[34 + i / 8], i);
    odd_scale(block, bits(block[74 + i / 32], i / 16 % 2, 4)) / 8.0 * value
}

fn iq3_xxs(block: &[u8; 98], i: usize) -> f32 {
    let rest = word(&block[66 + i / 32 * 4..]);
    let value = signed_magnitude(DType::IQ3_XXS, block[2 + i / 4].into(), even_signs(rest >> (i % 32 / 8 * 7)), i);
    odd_scale(block, (rest >> 28) as i32) / 4.0 * value
}

fn iq3_s(block: &[u8; 110], i: usize) -> f32 {
    let entry = usize::from(block[2 + i / 4]) + 256 * bits(block[66 + i / 32], i / 4 % 8, 1) as usize;
    let value = signed_magnitude(DType::IQ3_S, entry, block[74 + i / 8], i);
    odd_scale(block, bits(block[106 + i / 64], i / 32 % 2, 4)) * value
}

/// Element `i` in eighths, from the two parts of its run's index.
fn iq1_eighths(index: u8, high_bits: i32, is_lowered: bool, i: usize) -> f32 {
    let codebook = Codebook::of(DType::IQ1_S).expect("the type has a codebook");
    let above_lowest = codebook.magnitude(usize::from(index) + 256 * (high_bits & 7) as usize, i % 8);
    f32::from(above_lowest) - if is_lowered { 9.0 } else { 7.0 }
}

fn iq1_s(block: &[u8; 50], i: usize) -> f32 {
    let rest = i32::from(short(&block[34 + i / 32 * 2..]));
    odd_scale(block, rest >> 12 & 7) / 8.0 * iq1_eighths(block[2 + i / 8], rest >> (i / 8 % 4 * 3), rest >> 15 == 1, i)
}

fn iq1_m(block: &[u8; 56], i: usize) -> f32 {
    let scales = std::array::from_fn(|index| short(&block[48 + 2 * index..]));
    let (factor, scale) = (iq1_m_factor(scales).to_le_bytes(), scales[i / 64] >> (i / 16 % 4 * 3) & 7);
    let rest = bits(block[32 + i / 16], i / 8 % 2, 4);
    odd_scale(&factor, scale.into()) / 8.0 * iq1_eighths(block[i / 8], rest, rest >> 3 == 1, i)
}

fn mxfp4(block: &[u8; 17], i: usize) -> f32 {
    let half_scale = 2f64.powi(i32::from(block[0]) - 128) as f32;
    half_scale * f32::from(FP4_VALUES[code4(&block[1..], i) as usize])
}

/// NVFP4's scale as an E4M3 number. It has no sign, and the code for NaN means zero.
pub(crate) fn nvfp4_scale_code(byte: u8) -> u8 {
    if byte & 0x7f == 0x7f { 0 } else { byte & 0x7f }
}

fn nvfp4(block: &[u8; 36], i: usize) -> f32 {
    let code = bits(block[4 + i / 16 * 8 + i % 8], i / 8 % 2, 4);
    fp8(nvfp4_scale_code(block[i / 16])) / 2.0 * f32::from(FP4_VALUES[code as usize])
}
