//! The layout of weights on the device, which `shaders/include/weights.glsl` reads.
//!
//! A matrix is cut into tiles of 64 rows, padded with zeros. A tile has three planes, and in each the rows take turns,
//! so that neighbouring lanes read neighbouring words:
//! 1. the codes' low bits (or the floats), 16 bytes at a time, or 8 for 2-bit codes and 4 for IQ1;
//! 2. the codes' high bits, a block of 32 at a time;
//! 3. a header of scales for every 256 columns, a word at a time. FP8 has one header for the whole tile, and
//!    NVFP4's headers are followed by the matrix's multiplier.
//!
//! Four consecutive codes are the bytes of one word after a shift and a mask. Only headers are larger than in the file.
//! A type with a codebook has its indices and signs in the place of the codes' bits; IQ1's header has what its
//! indices have beyond a byte.

use std::ops::Range;
use std::sync::LazyLock;

use crate::backend::WeightShape;
use crate::weights::codebook::{Codebook, iq1_m_factor, regroup_iq2_xs, regroup_seven_signs, regroup_signs};
use crate::weights::{DType, FP8_BLOCK, Matrix, for_each_chunk, nvfp4_scale_code, threads_or_all};

pub const TILE: usize = 64;
/// The columns that share a header.
const GROUP: usize = 256;
pub const MAX_SEGMENTS: usize = 16;
/// The least work that is worth a thread.
const THREAD_WORDS: usize = 1 << 17;
const BYTES: u32 = 0x0101_0101;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    dtype: DType,
    cols: usize,
    low_bits: usize,
    high_bits: usize,
    header_words: usize,
}

impl Layout {
    pub fn new(dtype: DType, cols: usize) -> Self {
        use DType::*;
        let (low_bits, high_bits, header_words) = match dtype {
            F32 => (32, 0, 0),
            F16 | BF16 => (16, 0, 0),
            FP8 => (8, 0, 0),
            Q4_0 | IQ4_NL | Q4_K => (4, 0, 4),
            Q4_1 => (4, 0, 8),
            Q5_0 | Q5_K => (4, 1, 4),
            Q5_1 => (4, 1, 8),
            Q8_0 => (8, 0, 4),
            Q2_K => (2, 0, 5),
            Q3_K => (2, 1, 4),
            Q6_K => (4, 2, 5),
            IQ4_XS | MXFP4 => (4, 0, 2),
            NVFP4 => (4, 0, 4),
            IQ2_XXS => (2, 0, 1),
            IQ2_XS => (2, 0, 3),
            IQ2_S => (2, 0, 5),
            IQ3_XXS => (2, 1, 1),
            IQ3_S => (2, 1, 4),
            IQ1_S => (1, 0, 5),
            IQ1_M => (1, 0, 7),
        };
        Self { dtype, cols, low_bits, high_bits, header_words }
    }

    /// The first specialisation constants of a kernel that reads weights.
    pub fn constants(&self) -> [usize; 4] {
        [self.dtype as usize, self.low_bits, self.high_bits, self.header_words]
    }

    /// The parts in which a row is summed. They follow from the shape alone, on every device.
    pub fn segments(&self) -> usize {
        self.groups().div_ceil(self.segment_groups())
    }

    /// The steps of every segment but the last, which may be shorter.
    pub fn segment_steps(&self) -> usize {
        self.segment_groups() * GROUP / self.step_cols()
    }

    /// The columns that a kernel decodes at a time.
    pub fn step_cols(&self) -> usize {
        if self.dtype.is_integer() { 32 } else { 16 }
    }

    /// The vectors of 16 bytes that hold the low bits of a step.
    pub fn step_vectors(&self) -> usize {
        (self.step_cols() * self.low_bits).div_ceil(128)
    }

    /// The largest power of two, up to `most`, that divides the steps of a row and of a group.
    pub fn even_steps(&self, most: usize) -> usize {
        most.min(GROUP / self.step_cols()).min(1 << (self.cols / self.step_cols()).trailing_zeros())
    }

    /// The parts of a block of 32 that have a scale of their own.
    pub fn scaled_parts(&self) -> usize {
        use DType::*;
        if matches!(self.dtype, Q2_K | Q3_K | Q6_K | IQ2_XS | IQ2_S | IQ1_M | NVFP4) { 2 } else { 1 }
    }

    fn segment_groups(&self) -> usize {
        self.groups().div_ceil(MAX_SEGMENTS)
    }

    pub fn tile_words(&self) -> usize {
        let shared_header = match self.dtype {
            DType::FP8 => (2 * self.groups()).next_multiple_of(4),
            DType::NVFP4 => 4,
            _ => 0,
        };
        self.cols / 32 * (self.low_bits + self.high_bits) * TILE
            + self.groups() * self.header_words * TILE
            + shared_header
    }

    fn groups(&self) -> usize {
        self.cols.div_ceil(GROUP)
    }

    /// Writes a run of tiles, counted through all of `stack`, and releases the mapped pages that they came from.
    pub fn repack(&self, stack: &[Matrix], first_tile: usize, out: &mut [u32]) {
        let (tile_words, per_matrix) = (self.tile_words(), stack[0].rows.div_ceil(TILE));
        let (tiles, share) = (out.len() / tile_words, THREAD_WORDS.div_ceil(tile_words));
        for_each_chunk(out, share * tile_words, threads_or_all(None), |task, out| {
            for (tile, out) in (first_tile + task * share..).zip(out.chunks_mut(tile_words)) {
                let (matrix, first_row) = (&stack[tile / per_matrix], tile % per_matrix * TILE);
                self.repack_tile(matrix, first_row..matrix.rows.min(first_row + TILE), out);
            }
        });
        let end_tile = first_tile + tiles;
        for (index, matrix) in
            stack.iter().enumerate().take(end_tile.div_ceil(per_matrix)).skip(first_tile / per_matrix)
        {
            let byte = |tile: usize| {
                (tile.saturating_sub(index * per_matrix) * TILE).min(matrix.rows) * self.dtype.row_bytes(self.cols)
            };
            matrix.data.slice(byte(first_tile)..byte(end_tile)).release();
        }
    }

    fn repack_tile(&self, matrix: &Matrix, rows: Range<usize>, out: &mut [u32]) {
        let blocks = self.cols / 32;
        if rows.len() < TILE {
            out.fill(0);
        }
        let (low, rest) = out.split_at_mut(blocks * self.low_bits * TILE);
        let (high, headers) = rest.split_at_mut(blocks * self.high_bits * TILE);
        if self.dtype == DType::FP8 {
            fp8_header(matrix, rows.clone(), headers);
        } else if self.dtype == DType::NVFP4 {
            headers[self.groups() * self.header_words * TILE..].fill(matrix.scales[0].to_bits());
        }
        let sources: Vec<&[u8]> = rows.map(|row| matrix.row(row)).collect();
        let group_bytes = self.dtype.row_bytes(GROUP);
        for group in 0..self.groups() {
            for (lane, source) in sources.iter().enumerate() {
                let source = &source[group * group_bytes..source.len().min((group + 1) * group_bytes)];
                if !self.dtype.is_integer() {
                    for (index, quad) in source.as_chunks::<16>().0.iter().enumerate() {
                        put(low, group * group_bytes / 16 + index, lane, words::<4>(quad, 0));
                    }
                    continue;
                }
                for (index, &word) in header(self.dtype, source)[..self.header_words].iter().enumerate() {
                    put(headers, group * self.header_words + index, lane, [word]);
                }
                for block in group * 8..blocks.min(group * 8 + 8) {
                    let Some([first, second, third]) = indices_and_signs(self.dtype, source, block % 8) else {
                        self.put_codes(codes(self.dtype, source, block % 8), block, lane, low, high);
                        continue;
                    };
                    match self.low_bits {
                        1 => put(low, block, lane, [first]),
                        _ => put(low, block, lane, [first, second]),
                    }
                    if self.high_bits > 0 {
                        put(high, block, lane, [third]);
                    }
                }
            }
        }
    }

    fn put_codes(&self, codes: [u32; 8], block: usize, lane: usize, low: &mut [u32], high: &mut [u32]) {
        let two_bits = |shift: usize| -> [u32; 2] {
            std::array::from_fn(|half| (0..4).fold(0, |word, i| word | field(codes[4 * half + i], shift, 2) << (2 * i)))
        };
        match self.low_bits {
            2 => put(low, block, lane, two_bits(0)),
            4 => put::<4>(
                low,
                block,
                lane,
                std::array::from_fn(|i| field(codes[i], 0, 4) | field(codes[i + 4], 0, 4) << 4),
            ),
            _ => (0..2).for_each(|half| put(low, 2 * block + half, lane, codes.as_chunks::<4>().0[half])),
        }
        match self.high_bits {
            1 => put(high, block, lane, [(0..8).fold(0, |word, i| word | field(codes[i], self.low_bits, 1) << i)]),
            2 => put(high, block, lane, two_bits(self.low_bits)),
            _ => {}
        }
    }
}

/// The tiles of all experts together.
pub fn tiles(shape: WeightShape) -> usize {
    shape.experts * shape.rows.div_ceil(TILE)
}

fn put<const N: usize>(plane: &mut [u32], index: usize, lane: usize, unit: [u32; N]) {
    plane.as_chunks_mut().0[index * TILE + lane] = unit;
}

fn words<const N: usize>(bytes: &[u8], at: usize) -> [u32; N] {
    let chunks = bytes[at..at + 4 * N].as_chunks().0;
    std::array::from_fn(|i| u32::from_le_bytes(chunks[i]))
}

fn half(bytes: &[u8], at: usize) -> u32 {
    u16::from_le_bytes([bytes[at], bytes[at + 1]]).into()
}

/// The same bit field of each of four bytes.
fn field(word: u32, shift: usize, bits: usize) -> u32 {
    word >> shift & (((1 << bits) - 1) * BYTES)
}

/// The 32 codes of one block of a group, a byte each.
fn codes(dtype: DType, group: &[u8], block: usize) -> [u32; 8] {
    use DType::*;
    let fields = |at: usize, shift: usize, bits: usize| words::<8>(group, at).map(|word| field(word, shift, bits));
    let nibbles = |at: usize| {
        let packed = words::<4>(group, at);
        std::array::from_fn(|i| field(packed[i % 4], i / 4 * 4, 4))
    };
    let join = |low: [u32; 8], high: [u32; 8], shift: usize| std::array::from_fn(|i| low[i] | high[i] << shift);
    let two_bits = |at: usize| fields(at + block / 4 * 32, block % 4 * 2, 2);
    // A small block ends with its codes.
    let end = (block + 1) * dtype.block().1;
    match dtype {
        Q4_0 | Q4_1 | IQ4_NL | MXFP4 => nibbles(end - 16),
        Q5_0 | Q5_1 => {
            let [bits] = words(group, end - 20);
            // The product moves four neighbouring bits to the bottom of four bytes.
            join(nibbles(end - 16), std::array::from_fn(|i| ((bits >> (4 * i) & 15) * 0x0020_4081) & BYTES), 4)
        }
        Q8_0 => words(group, end - 32),
        Q2_K => two_bits(16),
        Q3_K => join(two_bits(32), fields(0, block, 1), 2),
        Q4_K => fields(16 + block / 2 * 32, block % 2 * 4, 4),
        Q5_K => join(fields(48 + block / 2 * 32, block % 2 * 4, 4), fields(16, block, 1), 4),
        Q6_K => join(fields(block / 4 * 64 + block % 2 * 32, block % 4 / 2 * 4, 4), two_bits(128), 4),
        IQ4_XS => nibbles(8 + block * 16),
        NVFP4 => {
            let packed = words::<4>(group, block / 2 * 36 + 4 + block % 2 * 16);
            std::array::from_fn(|i| field(packed[i / 4 * 2 + i % 2], i / 2 % 2 * 4, 4))
        }
        F32 | F16 | BF16 | FP8 | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ1_S | IQ1_M => {
            unreachable!("{dtype} has no codes")
        }
    }
}

/// One block of a group of a type with a codebook: one or two words of indices, and then any signs.
fn indices_and_signs(dtype: DType, group: &[u8], block: usize) -> Option<[u32; 3]> {
    let word = |at: usize| words::<1>(group, at)[0];
    let eight_bytes = || words::<2>(group, 2 + 8 * block);
    let ([first, second], third) = match dtype {
        DType::IQ2_XXS => ([eight_bytes()[0], regroup_seven_signs(eight_bytes()[1])], 0),
        DType::IQ2_XS => (regroup_iq2_xs(eight_bytes()), 0),
        DType::IQ2_S => ([word(2 + 4 * block), regroup_signs(word(34 + 4 * block))], 0),
        DType::IQ3_XXS => (eight_bytes(), regroup_seven_signs(word(66 + 4 * block))),
        DType::IQ3_S => (eight_bytes(), regroup_signs(word(74 + 4 * block))),
        DType::IQ1_S => ([word(2 + 4 * block), 0], 0),
        DType::IQ1_M => ([word(4 * block), 0], 0),
        _ => return None,
    };
    Some([first, second, third])
}

/// What a kernel looks a type's indices up in: each entry's magnitudes, a byte each. It is empty for most types.
pub fn codebook(dtype: DType) -> &'static [u32] {
    static TABLES: LazyLock<[Vec<u32>; DType::ALL.len()]> = LazyLock::new(|| {
        let table = |book: Codebook| {
            let word = |at: usize| std::array::from_fn(|byte| book.magnitude(at / book.run, at % book.run + byte));
            (0..book.entries.len() * book.run).step_by(4).map(word).map(u32::from_le_bytes).collect()
        };
        DType::ALL.map(|dtype| Codebook::of(dtype).map(table).unwrap_or_default())
    });
    &TABLES[dtype as usize]
}

/// The scales of one group: as the file has them, or for small blocks eight f16 scales and then eight f16 offsets.
fn header(dtype: DType, group: &[u8]) -> [u32; 8] {
    let mut header = [0; 8];
    let mut take = |first: usize, at: usize, bytes: usize| {
        (0..bytes / 2).for_each(|i| header[(first + i) / 2] |= half(group, at + 2 * i) << ((first + i) % 2 * 16));
    };
    match dtype {
        DType::Q2_K => {
            take(0, 0, 16);
            take(8, 80, 4);
        }
        DType::Q3_K => take(0, 96, 14),
        DType::Q4_K | DType::Q5_K => take(0, 0, 16),
        DType::Q6_K => take(0, 192, 18),
        DType::IQ4_XS => take(0, 0, 8),
        DType::IQ2_XXS | DType::IQ3_XXS => take(0, 0, 2),
        DType::IQ2_XS => {
            take(0, 66, 8);
            take(4, 0, 2);
        }
        DType::IQ2_S => {
            take(0, 66, 16);
            take(8, 0, 2);
        }
        DType::IQ3_S => {
            take(0, 66, 8);
            take(4, 106, 4);
            take(6, 0, 2);
        }
        DType::IQ1_S => {
            take(0, 34, 16);
            take(8, 0, 2);
        }
        DType::IQ1_M => {
            take(0, 32, 24);
            header[6] = iq1_m_factor(std::array::from_fn(|i| half(group, 48 + 2 * i) as u16)).into();
        }
        DType::MXFP4 => {
            let exponents = group.iter().step_by(dtype.block().1).enumerate();
            exponents.for_each(|(block, &exponent)| header[block / 4] |= u32::from(exponent) << (block % 4 * 8));
        }
        DType::NVFP4 => {
            for (word, block) in header.iter_mut().zip(group.chunks(dtype.block().1)) {
                *word = u32::from_le_bytes(std::array::from_fn(|i| nvfp4_scale_code(block[i])));
            }
        }
        _ => {
            for (block, at) in (0..group.len()).step_by(dtype.block().1).enumerate() {
                take(block, at, 2);
                take(8 + block, at + 2, 2);
            }
        }
    }
    header
}

/// The kernel would read the code for NaN as 480, so such a code makes its scale NaN.
fn fp8_header(matrix: &Matrix, rows: Range<usize>, header: &mut [u32]) {
    header.fill(0);
    for (word, col) in header.iter_mut().zip((0..matrix.cols).step_by(FP8_BLOCK)) {
        let codes = |row| &matrix.row(row)[col..matrix.cols.min(col + FP8_BLOCK)];
        let largest = rows.clone().map(|row| codes(row).iter().fold(0, |top, code| top.max(code & 0x7f))).max();
        *word = if largest == Some(0x7f) { f32::NAN } else { matrix.fp8_scale(rows.start, col) }.to_bits();
    }
}
