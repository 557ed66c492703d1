//! Seeded inputs and weights.

use half::{bf16, f16};

use crate::backend::mix;
use crate::weights::{DType, FP8_BLOCK, Matrix};

#[derive(Default)]
pub struct Random {
    counter: u32,
}

/// Each row's parent, as a segment lists them.
pub struct RandomTree {
    pub parents: Vec<u32>,
}

impl RandomTree {
    /// The rows from the first to each leaf.
    pub fn paths(&self) -> impl Iterator<Item = Vec<usize>> {
        let leaves = (0..self.parents.len()).filter(|&row| !self.parents[1..].contains(&(row as u32)));
        leaves.map(|leaf| {
            let back = std::iter::successors(Some(leaf), |&row| (row > 0).then(|| self.parents[row] as usize));
            back.collect::<Vec<_>>().into_iter().rev().collect()
        })
    }
}

impl Random {
    pub fn word(&mut self) -> u32 {
        self.counter = self.counter.wrapping_add(0x9e37_79b9);
        mix(self.counter)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.word() as usize % bound
    }

    pub fn between(&mut self, low: f32, high: f32) -> f32 {
        low + (high - low) * (self.word() >> 8) as f32 / (1 << 24) as f32
    }

    /// Values around 0 with the standard deviation `spread`.
    pub fn values(&mut self, len: usize, spread: f32) -> Vec<f32> {
        (0..len).map(|_| (self.between(-1.0, 1.0) + self.between(-1.0, 1.0)) * 1.22 * spread).collect()
    }

    pub fn norm_weights(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.between(0.5, 1.5)).collect()
    }

    /// Rows as models have them: with outliers, a block of zeros, and some far above the range of f16.
    pub fn activations(&mut self, rows: usize, width: usize) -> Vec<f32> {
        let mut values = self.values(rows * width, 1.0);
        for (index, row) in values.chunks_mut(width).enumerate() {
            row[self.below(width)] *= 30.0;
            match index % 4 {
                1 => row.iter_mut().for_each(|value| *value *= 1e5),
                2 => row[self.below(width / 32) * 32..][..32].fill(0.0),
                3 => row.iter_mut().for_each(|value| *value *= 1e-3),
                _ => {}
            }
        }
        values
    }

    /// `0..len` in some order.
    pub fn permutation(&mut self, len: usize) -> Vec<u32> {
        let mut order: Vec<u32> = (0..len as u32).collect();
        for last in (1..len).rev() {
            order.swap(last, self.below(last + 1));
        }
        order
    }

    /// A chain in which `forks` rows follow some earlier row instead.
    pub fn tree(&mut self, rows: usize, forks: usize) -> RandomTree {
        let mut parents: Vec<u32> = (0..rows as u32).map(|row| row.saturating_sub(1)).collect();
        for row in self.permutation(rows - 2).into_iter().take(forks).map(|row| row as usize + 2) {
            parents[row] = self.below(row - 1) as u32;
        }
        RandomTree { parents }
    }

    /// Any codes at all, under scales of the size that real files have.
    pub fn matrix(&mut self, dtype: DType, rows: usize, cols: usize) -> Matrix {
        let len = rows * cols;
        let mut scales = Vec::new();
        let data: Vec<u8> = match dtype {
            DType::F32 => self.values(len, 0.05).into_iter().flat_map(f32::to_le_bytes).collect(),
            DType::F16 => self.values(len, 0.05).into_iter().flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
            DType::BF16 => self.values(len, 0.05).into_iter().flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
            DType::FP8 => {
                let blocks = rows.div_ceil(FP8_BLOCK) * cols.div_ceil(FP8_BLOCK);
                scales = (0..blocks).map(|_| self.between(1e-4, 1e-3)).collect();
                // The code 0x7f is NaN under either sign.
                (0..len).map(|_| self.below(0x7f) as u8 | self.word() as u8 & 0x80).collect()
            }
            DType::NVFP4 => {
                scales.push(self.between(0.3, 1.7));
                self.blocks(dtype, len)
            }
            _ => self.blocks(dtype, len),
        };
        Matrix { name: "check".into(), dtype, rows, cols, data: data.into(), scales }
    }

    fn blocks(&mut self, dtype: DType, len: usize) -> Vec<u8> {
        let (elements, block_bytes) = dtype.block();
        let scale_offsets: &[usize] = match dtype {
            DType::Q4_1 | DType::Q5_1 | DType::Q4_K | DType::Q5_K => &[0, 2],
            DType::Q2_K => &[80, 82],
            DType::Q3_K => &[108],
            DType::Q6_K => &[208],
            DType::IQ1_M | DType::MXFP4 | DType::NVFP4 => &[],
            _ => &[0],
        };
        // The scales of large blocks are often subnormal in f16.
        let typical = if elements == 32 { 4e-3 } else { 6e-5 };
        let mut data: Vec<u8> = (0..dtype.row_bytes(len)).map(|_| self.word() as u8).collect();
        for block in data.chunks_mut(block_bytes) {
            match dtype {
                // The factor's top nibble is this one. Only its sign stays, so the factor is below 2^-11.
                DType::IQ1_M => block[55] &= 0x8f,
                DType::MXFP4 => block[0] = 118 + block[0] % 4,
                // Small and subnormal numbers, and the code that stands for zero.
                DType::NVFP4 => {
                    block[..4].iter_mut().for_each(|code| *code = if *code < 8 { 0x7f } else { *code % 24 })
                }
                _ => {}
            }
            for &offset in scale_offsets {
                let sign = if self.below(4) == 0 { -1.0 } else { 1.0 };
                let scale = f16::from_f32(sign * typical * self.between(0.5, 1.5));
                block[offset..offset + 2].copy_from_slice(&scale.to_le_bytes());
            }
        }
        data
    }
}
