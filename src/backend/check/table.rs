//! A matrix on the backend, and the reference for its products.

use super::compare::{Expected, dot, root_mean_square, widen};
use crate::backend::Weights;
use crate::weights::Matrix;

/// Of the size that a sum of random terms has. It covers adding 25600 terms one by one in f32; rounding the
/// activations to 8 bits costs a hundred times as much.
const TOLERANCE: f64 = 3e-5;
/// A code this close to halfway may round either way: dividing and multiplying by a reciprocal differ.
const NEAR_TIE: f64 = 1e-4;

/// Weights on the backend, and their values on the host.
pub struct Table {
    pub weights: Weights,
    pub values: Vec<f64>,
    typical: Vec<f64>,
}

impl Table {
    pub fn new(weights: Weights, stack: &[Matrix]) -> Self {
        let mut row = vec![0.0; weights.shape.cols];
        let (mut values, mut typical) = (Vec::new(), Vec::new());
        for matrix in stack {
            for index in 0..matrix.rows {
                matrix.dequantize_row(index, &mut row);
                values.extend(widen(&row));
                typical.push(root_mean_square(&values[values.len() - row.len()..]));
            }
        }
        Self { weights, values, typical }
    }

    /// The reference for one expert's matrix times each row of `inputs`.
    pub fn product(&self, expert: usize, inputs: &[f32]) -> Vec<Expected> {
        let shape = self.weights.shape;
        let mut expected = Vec::new();
        for input in inputs.chunks(shape.cols) {
            let mut input = widen(input);
            let doubts = if shape.dtype.is_integer() { round_to_8_bits(&mut input) } else { Vec::new() };
            let length = dot(&input, &input).sqrt();
            expected.extend((expert * shape.rows..(expert + 1) * shape.rows).map(|row| {
                let weights = &self.values[row * shape.cols..][..shape.cols];
                let value = dot(weights, &input);
                let doubt: f64 = doubts.iter().map(|&(column, step)| weights[column].abs() * step).sum();
                Expected { value, slack: TOLERANCE * (self.typical[row] * length + value.abs()) + doubt }
            }));
        }
        expected
    }
}

/// Rounds each block to its codes, and returns the column and the step of those that may round the other way.
fn round_to_8_bits(row: &mut [f64]) -> Vec<(usize, f64)> {
    let mut doubts = Vec::new();
    for (index, block) in row.chunks_mut(32).enumerate() {
        let step = block.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
        for (column, value) in block.iter_mut().enumerate().filter(|_| step > 0.0) {
            let code = *value / step;
            if (code.abs().fract() - 0.5).abs() < NEAR_TIE {
                doubts.push((index * 32 + column, step));
            }
            *value = code.round_ties_even() * step;
        }
    }
    doubts
}
