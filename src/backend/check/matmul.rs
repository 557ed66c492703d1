//! Products with, and lookups in, a matrix of each type.

use super::Depth;
use super::compare::{Expected, close, dot, first_fault, pick, root_mean_square, same_bits, widen, within};
use super::rig::Rig;
use crate::Result;
use crate::backend::{Embed, MatMul, Op, Weights};
use crate::weights::{DType, Matrix};

/// Of the size that a sum of random terms has. It covers adding 25600 terms one by one in f32; rounding the
/// activations to 8 bits costs a hundred times as much.
const TOLERANCE: f64 = 3e-5;
/// A code this close to halfway may round either way: dividing and multiplying by a reciprocal differ.
const NEAR_TIE: f64 = 1e-4;

/// Weights on the backend, and their values on the host.
pub struct Table {
    pub weights: Weights,
    values: Vec<f64>,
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

    /// The backend's product with `inputs`, added to `base` if there is one.
    pub fn multiply(&self, rig: &mut Rig, inputs: &[f32], base: Option<&[f32]>) -> Result<Vec<f32>> {
        let (weights, shape) = (self.weights, self.weights.shape);
        let (input, rows) = (rig.activations(inputs, shape.cols, shape.dtype)?, inputs.len() / shape.cols);
        let output = match base {
            Some(base) => rig.filled(base)?,
            None => rig.output(rows * shape.rows)?,
        };
        rig.pass.push(Op::MatMul(MatMul { weights, input, rows, accumulate: base.is_some(), output: output.buffer }));
        rig.read(output)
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

pub fn weights(rig: &mut Rig, dtype: DType) -> Result<()> {
    const SOURCES: usize = 7;
    // Outputs, inputs, and whether to try every batch size.
    let shapes = [
        (70, 2560, true),
        (6, 17408, false),
        (1, 96, false),
        (6, 160, false),
        (48, 576, false),
        (1000, 256, false),
        (192, 32, true),
        (3, 25600, false),
    ];
    for &(outputs, cols, all_widths) in rig.depth.take(2, &shapes) {
        let cols = usize::next_multiple_of(cols, dtype.block().0);
        rig.begin(format!("{dtype:?} [{outputs}, {cols}]"));
        let table = rig.table(dtype, 1, outputs, cols)?;
        let inputs = rig.random.activations(SOURCES, cols);
        rig.step("Embed", |rig| embed(rig, &table))?;
        rig.step("MatMul", |rig| {
            let products = table.multiply(rig, &inputs, None)?;
            close(&rig.case, &products, &table.product(0, &inputs), outputs)?;
            rig.step("accumulating", |rig| accumulate(rig, &table, &inputs, &products))?;
            rig.step("inputs that are not finite", |rig| faults_spread(rig, &table, &inputs, &products))?;
            let widths = if all_widths { rig.depth.widths() } else { rig.depth.take(1, &[SOURCES, 16, 33]) };
            rig.rows_are_independent(widths, SOURCES, |rig, rows| table.multiply(rig, &pick(&inputs, cols, rows), None))
        })?;
    }
    // Each variant has to be compiled. They share their decoders, so for a user who waits a few types stand for all.
    if rig.depth == Depth::Full || matches!(dtype, DType::BF16 | DType::Q4_K | DType::Q6_K | DType::Q8_0) {
        rig.check_variants(dtype)?;
    }
    Ok(())
}

fn embed(rig: &mut Rig, table: &Table) -> Result<()> {
    let shape = table.weights.shape;
    let last = shape.rows as u32 - 1;
    let ids = [last, 0, last / 2, last + 1, u32::MAX, last / 3];
    let (buffer, output) = (rig.ids(&ids)?, rig.output(ids.len() * shape.cols)?);
    rig.pass.push(Op::Embed(Embed { table: table.weights, ids: buffer, rows: ids.len(), output: output.buffer }));
    let got = rig.read(output)?;
    let expected = pick(&table.values, shape.cols, &ids.map(|id| id.min(last) as usize));
    close(&rig.case, &got, &within(1e-6, &expected, shape.cols), shape.cols)
}

/// The product is finished before it is added, so the sum's bits are known.
fn accumulate(rig: &mut Rig, table: &Table, inputs: &[f32], products: &[f32]) -> Result<()> {
    let shape = table.weights.shape;
    for &count in rig.depth.take(1, &[inputs.len() / shape.cols, 1, 35]) {
        let rows: Vec<usize> = (0..inputs.len() / shape.cols).cycle().take(count).collect();
        let base = rig.random.values(count * shape.rows, 1.0);
        let got = table.multiply(rig, &pick(inputs, shape.cols, &rows), Some(&base))?;
        let expected: Vec<f32> = base.iter().zip(pick(products, shape.rows, &rows)).map(|(a, b)| a + b).collect();
        same_bits(&rig.case, &got, &expected, shape.rows)?;
    }
    Ok(())
}

/// A NaN or an infinity reaches every output of its row, and no other row.
fn faults_spread(rig: &mut Rig, table: &Table, inputs: &[f32], products: &[f32]) -> Result<()> {
    let shape = table.weights.shape;
    let mut inputs = inputs.to_vec();
    let faults = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    for (row, fault) in faults.into_iter().enumerate() {
        inputs[row * shape.cols + rig.random.below(shape.cols)] = fault;
    }
    let got = table.multiply(rig, &inputs, None)?;
    let (spoiled, healthy) = got.split_at(faults.len() * shape.rows);
    let holds = |index: usize| !spoiled[index].is_finite();
    first_fault(&rig.case, spoiled.len(), shape.rows, holds, |index| format!("got the finite {:e}", spoiled[index]))?;
    same_bits(&format!("{}, the rows after them", rig.case), healthy, &products[spoiled.len()..], shape.rows)
}
