//! Weights in the order that the kernels stream them.
//!
//! A matrix is cut into panels of 32 rows. A panel holds the file's blocks in order, with each field of a block
//! followed by the same field of the other 31 rows. So one load gives a field of many rows, one in each lane; a lane
//! never meets another in a sum; and the weights keep the size that they have in the file.

use super::memory::{Arena, Place};
use super::pool::Pool;
use super::simd::{LANES, Lanes, Simd};
use crate::Result;
use crate::backend::{WeightShape, Weights};
use crate::error::{ensure, error};
use crate::weights::codebook::{iq1_m_factor, regroup_iq2_xs, regroup_seven_signs, regroup_signs};
use crate::weights::{DType, FP8_BLOCK, Matrix, nvfp4_scale_code};

pub(super) const PANEL: usize = 2 * LANES;
/// How far ahead of the kernels the weights are fetched, in bytes.
pub(super) const PREFETCH: usize = 3584;
/// How much of a file is resident at a time while it is repacked.
const SLAB_BYTES: usize = 32 << 20;

/// One row's results for a panel.
pub(super) type Sums = [Lanes; 2];

/// All weights that have been loaded.
#[derive(Default)]
pub(super) struct WeightStore {
    arena: Arena,
    entries: Vec<(WeightShape, Place, Vec<f32>)>,
}

/// A matrix, or one for each expert.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a> {
    pub shape: WeightShape,
    bytes: &'a [u8],
    /// The [multipliers](Matrix::scales) of each matrix in turn.
    scales: &'a [f32],
}

/// The width and count of each run of fields in a block, or in 32 floats.
fn fields(dtype: DType) -> &'static [(usize, usize)] {
    match dtype {
        DType::F32 => &[(4, 32)],
        DType::BF16 => &[(4, 16)],
        DType::F16 => &[(2, 32)],
        DType::FP8 => &[(1, 32)],
        DType::Q4_0 | DType::IQ4_NL => &[(2, 1), (4, 4)],
        DType::Q4_1 => &[(2, 2), (4, 4)],
        DType::Q5_0 => &[(2, 1), (4, 5)],
        DType::Q5_1 => &[(2, 2), (4, 5)],
        DType::Q8_0 => &[(2, 1), (4, 8)],
        DType::Q2_K => &[(1, 16), (4, 16), (2, 2)],
        DType::Q3_K => &[(4, 24), (1, 12), (2, 1)],
        DType::Q4_K => &[(2, 2), (1, 12), (4, 32)],
        DType::Q5_K => &[(2, 2), (1, 12), (4, 40)],
        DType::Q6_K => &[(4, 48), (1, 16), (2, 1)],
        DType::IQ4_XS => &[(2, 1), (1, 6), (4, 32)],
        DType::IQ2_XXS => &[(2, 1), (4, 16)],
        DType::IQ2_XS => &[(2, 1), (4, 16), (1, 8)],
        DType::IQ2_S => &[(2, 1), (4, 16), (1, 16)],
        DType::IQ3_XXS => &[(2, 1), (4, 24)],
        DType::IQ3_S => &[(2, 1), (4, 16), (1, 8), (4, 8), (1, 4)],
        DType::IQ1_S => &[(2, 1), (4, 12)],
        DType::IQ1_M => &[(4, 12), (2, 4)],
        DType::MXFP4 => &[(1, 1), (4, 4)],
        DType::NVFP4 => &[(1, 4), (4, 8)],
    }
}

/// From row `first` of a panel on, the field of `width` bytes at byte `offset` of a block.
#[inline(always)]
pub(super) fn field<S: Simd>(block: &[u8], offset: usize, width: usize, first: usize) -> &[u8] {
    let (start, len) = (PANEL * offset + width * first, width * S::LANES);
    // The limit never binds. It takes the place of a bounds check, whose branch makes the compiler spill registers.
    &block[start.min(block.len() - len)..][..len]
}

impl WeightStore {
    pub fn bytes(shape: WeightShape) -> u64 {
        let WeightShape { dtype, rows, cols, experts } = shape;
        let matrix = rows.next_multiple_of(PANEL) as u64 * dtype.row_bytes(cols) as u64;
        experts as u64 * (matrix + 4 * scale_count(shape) as u64)
    }

    pub fn add(&mut self, pool: &Pool, stack: &[Matrix]) -> Result<Weights> {
        ensure!(!stack.is_empty(), Internal, "there are no matrices to load");
        let shape @ WeightShape { dtype, rows, cols, experts } = WeightShape::of(stack);
        let row_bytes = dtype.row_bytes(cols);
        for matrix in stack {
            let fits = (matrix.dtype, matrix.rows, matrix.cols) == (dtype, rows, cols)
                && rows > 0
                && cols > 0
                && cols.is_multiple_of(dtype.block().0.max(PANEL))
                && Some(matrix.data.len()) == rows.checked_mul(row_bytes)
                && matrix.scales.len() == scale_count(shape);
            ensure!(fits, Load, "{} is not a {rows} x {cols} matrix of {dtype:?} in whole blocks", matrix.name);
        }
        let panel_bytes = PANEL * row_bytes;
        let matrix_bytes = rows.div_ceil(PANEL) * panel_bytes;
        let slab_bytes = SLAB_BYTES.next_multiple_of(panel_bytes);
        let place = self.arena.take(&stack[0].name, experts * matrix_bytes)?;
        for (matrix, packed) in stack.iter().zip(self.arena.view_mut(&place).chunks_exact_mut(matrix_bytes)) {
            for (index, slab) in packed.chunks_mut(slab_bytes).enumerate() {
                let source = matrix.data.slice(index * slab_bytes..matrix.data.len().min((index + 1) * slab_bytes));
                pool.run_chunks(slab, panel_bytes, source.len(), &|panel, packed, _| {
                    let rows = &source[panel * panel_bytes..];
                    interleave(dtype, &rows[..panel_bytes.min(rows.len())], packed);
                })?;
                source.release();
            }
        }
        self.entries.push((shape, place, stack.iter().flat_map(|matrix| &matrix.scales).copied().collect()));
        Ok(Weights { id: self.entries.len() as u32 - 1, shape })
    }

    pub fn get(&self, weights: Weights) -> Result<Packed<'_>> {
        let holds = |whole: WeightShape| match whole.experts {
            1 => Weights { shape: whole, ..weights }.first_rows(weights.shape.rows) == weights,
            _ => whole == weights.shape,
        };
        let entry = self.entries.get(weights.id as usize).filter(|entry| holds(entry.0));
        let (_, place, scales) = entry.ok_or_else(|| error!(Internal, "{weights:?} were not loaded"))?;
        Ok(Packed { shape: weights.shape, bytes: self.arena.view(place), scales })
    }
}

impl Packed<'_> {
    /// The panels of one matrix.
    pub fn panels(&self) -> usize {
        self.shape.rows.div_ceil(PANEL)
    }

    pub fn panel_bytes(&self) -> usize {
        PANEL * self.shape.dtype.row_bytes(self.shape.cols)
    }

    pub fn panel(&self, expert: usize, panel: usize) -> &[u8] {
        &self.bytes[(expert * self.panels() + panel) * self.panel_bytes()..][..self.panel_bytes()]
    }

    /// Applies the multiplier of a whole matrix, for the type that has one.
    pub fn rescale(&self, expert: usize, values: &mut [f32]) {
        if self.shape.dtype == DType::NVFP4 {
            values.iter_mut().for_each(|value| *value *= self.scales[expert]);
        }
    }

    /// FP8's multipliers along a panel.
    pub fn scales(&self, expert: usize, panel: usize) -> &[f32] {
        let across = self.shape.cols.div_ceil(FP8_BLOCK);
        &self.scales[expert * scale_count(self.shape) + panel * PANEL / FP8_BLOCK * across..][..across]
    }
}

fn scale_count(shape: WeightShape) -> usize {
    Matrix::scale_count(shape.dtype, shape.rows, shape.cols)
}

/// Fills a panel from up to 32 rows. Missing rows stay zero.
fn interleave(dtype: DType, rows: &[u8], panel: &mut [u8]) {
    let (fields, row_bytes) = (fields(dtype), panel.len() / PANEL);
    let block_bytes: usize = fields.iter().map(|(width, count)| width * count).sum();
    for (index, block) in panel.chunks_exact_mut(PANEL * block_bytes).enumerate() {
        let mut offset = 0;
        for &(width, count) in fields {
            let source = &rows[index * block_bytes + offset..];
            let packed = &mut block[PANEL * offset..][..PANEL * width * count];
            match width {
                1 => transpose::<1>(source, row_bytes, packed),
                2 => transpose::<2>(source, row_bytes, packed),
                _ => transpose::<4>(source, row_bytes, packed),
            }
            offset += width * count;
        }
        match dtype {
            DType::Q5_0 | DType::Q5_1 => spread_fifth_bits(&mut block[PANEL * (block_bytes - 20)..]),
            DType::Q2_K => regroup_by_part(words(&mut block[PANEL * 16..PANEL * 80]), 2),
            DType::Q3_K => {
                regroup_by_part(words(&mut block[..PANEL * 32]), 1);
                regroup_by_part(words(&mut block[PANEL * 32..PANEL * 96]), 2);
            }
            DType::Q4_K | DType::Q5_K => {
                regroup_scales(&mut block[PANEL * 4..]);
                let (fifth_bits, nibbles) = block[PANEL * 16..].split_at_mut(PANEL * (block_bytes - 16 - 128));
                regroup_by_part(words(fifth_bits), 1);
                regroup_nibbles(words(nibbles));
            }
            DType::Q6_K => regroup_six_bits(words(block)),
            DType::IQ2_XXS => {
                map_words(words(&mut block[PANEL * 2..]).iter_mut().skip(1).step_by(2), regroup_seven_signs)
            }
            DType::IQ2_XS => regroup_indices(words(&mut block[PANEL * 2..PANEL * 66])),
            DType::IQ2_S => map_words(words(&mut block[PANEL * 34..PANEL * 66]), regroup_signs),
            DType::IQ3_XXS => map_words(words(&mut block[PANEL * 66..]), regroup_seven_signs),
            DType::IQ3_S => map_words(words(&mut block[PANEL * 74..PANEL * 106]), regroup_signs),
            DType::IQ1_M => collect_factor(&mut block[PANEL * 48..]),
            DType::NVFP4 => block[..PANEL * 4].iter_mut().for_each(|scale| *scale = nvfp4_scale_code(*scale)),
            _ => {}
        }
    }
}

fn transpose<const WIDTH: usize>(rows: &[u8], row_bytes: usize, packed: &mut [u8]) {
    let packed = packed.as_chunks_mut::<WIDTH>().0.as_chunks_mut::<PANEL>().0;
    for (lane, row) in (0..PANEL).zip(rows.chunks(row_bytes)) {
        for (lanes, field) in packed.iter_mut().zip(row.as_chunks().0) {
            lanes[lane] = *field;
        }
    }
}

/// Moves bit `4 * word + byte` to bit `word` of that byte, from where a shift and a mask put it in its place.
fn spread_fifth_bits(fields: &mut [u8]) {
    for field in &mut fields.as_chunks_mut().0[..PANEL] {
        let bits = u32::from_le_bytes(*field);
        let spread = |word: u32| (((bits >> (4 * word) & 15) * 0x0020_4081) & 0x0101_0101) << word;
        *field = (0..8).map(spread).sum::<u32>().to_le_bytes();
    }
}

/// Gives all eight parts of Q4_K and Q5_K one form: byte `part` holds the scale under the top two bits of the minimum,
/// and nibble `part / 4` of byte `8 + part % 4` holds the rest of the minimum.
fn regroup_scales(fields: &mut [u8]) {
    let [first, second, third] = &mut fields.as_chunks_mut::<{ 4 * PANEL }>().0[..3] else { unreachable!() };
    for ((first, second), third) in first.iter_mut().zip(second).zip(third) {
        let (a, b, c) = (*first, *second, *third);
        (*first, *second, *third) = (a & 63 | b << 2 & 0xc0, c & 15 | a >> 2 & 48 | b & 0xc0, b & 15 | c & 0xf0);
    }
}

/// Turns IQ1_M's four fields of scales into an f16 factor, each field's low byte, and a nibble for the rest of each.
fn collect_factor(fields: &mut [u8]) {
    let file: [[u16; PANEL]; 4] = bytemuck::pod_read_unaligned(fields);
    for row in 0..PANEL {
        let scales = file.each_ref().map(|field| field[row]);
        fields[2 * row..][..2].copy_from_slice(&iq1_m_factor(scales).to_le_bytes());
        let [a, b, c, d] = scales.map(u16::to_le_bytes);
        let bytes = [a[0], b[0], c[0], d[0], a[1] & 15 | b[1] << 4, c[1] & 15 | d[1] << 4];
        (2..).zip(bytes).for_each(|(offset, byte)| fields[PANEL * offset + row] = byte);
    }
}

/// One word of each row of a panel.
type Words = [u32; PANEL];

fn words(fields: &mut [u8]) -> &mut [Words] {
    bytemuck::cast_slice_mut(fields.as_chunks_mut::<{ 4 * PANEL }>().0)
}

fn map_words<'a>(words: impl IntoIterator<Item = &'a mut Words>, regroup: impl Fn(u32) -> u32) {
    words.into_iter().flatten().for_each(|word| *word = regroup(*word));
}

fn regroup_indices(words: &mut [Words]) {
    for [first, second] in words.as_chunks_mut().0 {
        for (first, second) in first.iter_mut().zip(second) {
            [*first, *second] = regroup_iq2_xs([*first, *second]);
        }
    }
}

/// In the file, a byte has `bits` bits for each of several parts. This transposes each set of `8 / bits` words, so that
/// a word serves one part. The decoders then shift by constants, which takes fewer instructions.
fn regroup_by_part(words: &mut [Words], bits: usize) {
    for (shift, mask) in [(4, 0x0f0f_0f0f), (2, 0x3333_3333), (1, 0x5555_5555)] {
        if shift >= bits {
            exchange_bits(words, shift / bits, shift, mask);
        }
    }
}

/// Swaps the bits of each word under `mask << shift` with those under `mask` of the word that is `distance` later.
fn exchange_bits(words: &mut [Words], distance: usize, shift: usize, mask: u32) {
    for both in words.chunks_exact_mut(2 * distance) {
        let (first, second) = both.split_at_mut(distance);
        for (first, second) in first.as_flattened_mut().iter_mut().zip(second.as_flattened_mut()) {
            let exchanged = (*first >> shift ^ *second) & mask;
            (*first, *second) = (*first ^ exchanged << shift, *second ^ exchanged);
        }
    }
}

/// Gives each part of Q4_K and Q5_K four words of its own, laid out as in Q4_0. The file has two parts in eight words.
fn regroup_nibbles(words: &mut [Words]) {
    exchange_bits(words, 4, 4, 0x0f0f_0f0f);
}

/// Gives each part of Q6_K six words of its own, which one mask turns into its first six words of codes. The top two
/// bits of the first three, and of the last three, hold the other two words of codes, lowest bits first.
fn regroup_six_bits(words: &mut [Words]) {
    let file: [Words; 48] = *words.first_chunk().expect("a block has 48 words of codes");
    for (part, packed) in words.chunks_exact_mut(6).take(8).enumerate() {
        let (low, high) = (&file[16 * (part / 4) + 8 * (part % 2)..][..8], &file[32 + 8 * (part / 4)..][..8]);
        let (low_bit, high_bit) = (4 * (part / 2 % 2), 2 * (part % 4));
        let code = |word: usize, row: usize| {
            low[word][row] >> low_bit & 0x0f0f_0f0f | (high[word][row] >> high_bit & 0x0303_0303) << 4
        };
        for (word, packed) in packed.iter_mut().enumerate() {
            for (row, packed) in packed.iter_mut().enumerate() {
                *packed = code(word, row) | (code(6 + word / 3, row) >> (2 * (word % 3)) & 0x0303_0303) << 6;
            }
        }
    }
}
