//! The operations that read weights. A task is one panel, for all rows.

use std::cell::{Ref, RefMut};

use super::activations::{BLOCK, Block, blocks_mut};
use super::context::Context;
use super::experts::Groups;
use super::float::{self, Bf16, F16, F32, Fp8, STEP, STEPS};
use super::integer;
use super::packed::{PANEL, Packed, Sums};
use super::pool::{Disjoint, span};
use super::simd::Path;
use crate::Result;
use crate::backend::{Activations, Embed, ExpertMatMul, MatMul};
use crate::error::{ensure, error};
use crate::weights::DType;

/// The rows that share one decoding of a panel. Their sums stay in the first-level cache.
const BATCH: usize = 64;
/// Fewer for float rows that lie apart, and so compete for the same cache sets.
const FLOAT_BATCH: usize = 16;
/// The first-level cache holds so many lines that lie a multiple of `CACHE_PERIOD` floats apart.
const CACHE_WAYS: usize = 8;
const CACHE_PERIOD: usize = 1024;

/// Evaluates `$float` with the [`float::Element`] of a panel of float weights, and `$integer` for other weights.
macro_rules! with_element {
    ($weights:expr, $expert:expr, $panel:expr, |$element:ident| $float:expr, $integer:expr) => {
        with_element!($weights.shape.dtype, $element, $float, $integer,
            [F32 => F32, F16 => F16, BF16 => Bf16, FP8 => Fp8($weights.scales($expert, $panel))])
    };
    ($dtype:expr, $element:ident, $float:expr, $integer:expr, [$($name:ident => $value:expr),*]) => {
        match $dtype {
            $(DType::$name => {
                let $element = $value;
                $float
            })*
            _ => $integer,
        }
    };
}

/// What the tasks of one product share.
struct Product<'a> {
    path: Path,
    weights: Packed<'a>,
    /// Blocks for integer weights, and floats for the others.
    input: &'a [u32],
    /// How many float rows take turns block by block. It is 1 for rows that lie one after another.
    interleaved: usize,
    output: Disjoint<'a, f32>,
    accumulate: bool,
}

impl Product<'_> {
    /// Multiplies one panel by `count` rows. `rows(i)` is a row of the input, and the row of the output that it gives.
    ///
    /// # Safety
    /// No other task may have this panel with any of these output rows.
    unsafe fn run(
        &self,
        (expert, panel): (usize, usize),
        count: usize,
        rows: impl Fn(usize) -> (usize, usize),
        scratch: &mut [f32],
    ) {
        let shape = self.weights.shape;
        let (is_integer, width) = (shape.dtype.is_integer(), PANEL.min(shape.rows - panel * PANEL));
        let batch = if is_integer || self.interleaved > 1 { BATCH } else { FLOAT_BATCH };
        let mut starts = [0; BATCH];
        for first in (0..count).step_by(batch) {
            let len = batch.min(count - first);
            for (index, start) in starts[..len].iter_mut().enumerate() {
                let row = rows(first + index).0;
                *start = if is_integer { Block::first_of(row, shape.cols) } else { self.first_step(row) } as u32;
            }
            scratch[..len * PANEL].fill(0.0);
            self.multiply(expert, panel, &starts[..len], blocks_mut(scratch));
            self.weights.rescale(expert, &mut scratch[..len * PANEL]);
            for (index, sums) in scratch.as_chunks::<PANEL>().0[..len].iter().enumerate() {
                // SAFETY: the caller has this panel's columns of the row to itself.
                let output =
                    unsafe { self.output.part(span(rows(first + index).1 * shape.rows + panel * PANEL, width)) };
                if self.accumulate {
                    output.iter_mut().zip(sums).for_each(|(output, sum)| *output += sum);
                } else {
                    output.copy_from_slice(&sums[..width]);
                }
            }
        }
    }

    fn first_step(&self, row: usize) -> usize {
        let within = row % self.interleaved;
        (row - within) * self.weights.shape.cols / STEP + within * STEPS
    }

    fn multiply(&self, expert: usize, panel: usize, starts: &[u32], sums: &mut [Sums]) {
        let (path, shape, bytes) = (self.path, self.weights.shape, self.weights.panel(expert, panel));
        let block_stride = self.interleaved * STEPS;
        let floats = || float::Rows { steps: bytemuck::cast_slice(self.input), starts, block_stride };
        with_element!(
            self.weights,
            expert,
            panel,
            |element| float::multiply(path, element, bytes, 0..shape.cols, floats(), sums),
            integer::multiply(path, shape.dtype, bytes, bytemuck::cast_slice(self.input), starts, sums)
        );
    }
}

/// The form of the rows that these weights take.
fn input<'a>(cx: &'a Context, weights: Packed, input: Activations) -> Result<Ref<'a, [u32]>> {
    let dtype = weights.shape.dtype;
    if !dtype.is_integer() {
        return cx.read(input.values);
    }
    let quantized = input.quantized.ok_or_else(|| error!(Internal, "{dtype:?} weights need quantised rows"))?;
    cx.read(quantized)
}

/// The rough cost of reading `matrices` of the weights, and of applying one to each of `rows`.
fn cycles(weights: Packed, matrices: usize, rows: usize) -> usize {
    let per_row = weights.shape.cols / BLOCK * if weights.shape.dtype.is_integer() { 12 } else { 32 };
    weights.panels() * (matrices * weights.panel_bytes() / 16 + rows * per_row)
}

/// Float rows are interleaved where the copy pays: if it allows larger batches, or if they would evict each other.
fn interleaved_rows(op: &MatMul) -> usize {
    let most_apart = if op.weights.shape.cols.is_multiple_of(CACHE_PERIOD) { CACHE_WAYS } else { FLOAT_BATCH };
    if op.weights.shape.dtype.is_integer() || op.rows <= most_apart { 1 } else { op.rows.min(BATCH) }
}

/// The room for the interleaved rows.
pub(super) fn workspace_words(op: &MatMul) -> usize {
    match interleaved_rows(op) {
        1 => 0,
        together => op.rows.next_multiple_of(together) * op.weights.shape.cols,
    }
}

/// Copies the rows, of which each `together` then lie as `[block][row][32]`.
fn interleave<'a>(cx: &'a Context, op: &MatMul, input: &[u32], together: usize) -> Result<RefMut<'a, [u32]>> {
    let (mut copy, rows) = (cx.workspace(workspace_words(op))?, op.rows);
    let (blocks, input) = (op.weights.shape.cols / BLOCK, input.as_chunks::<BLOCK>().0);
    cx.pool.run_chunks(copy.as_chunks_mut().0, together, rows * blocks * BLOCK / 4, &|index, copies, _| {
        for (row, copy) in (index / blocks * together..rows).zip(copies) {
            *copy = input[row * blocks + index % blocks];
        }
    })?;
    Ok(copy)
}

pub(super) fn matmul(cx: &Context, op: &MatMul) -> Result<()> {
    let (weights, interleaved) = (cx.weights.get(op.weights)?, interleaved_rows(op));
    let input = &*input(cx, weights, op.input)?;
    let copy = (interleaved > 1).then(|| interleave(cx, op, input, interleaved)).transpose()?;
    let input = copy.as_deref().unwrap_or(input);
    let output = &mut *cx.write(op.output)?;
    let product = Product {
        path: cx.path,
        weights,
        input,
        interleaved,
        output: Disjoint::new(output),
        accumulate: op.accumulate,
    };
    cx.pool.run(weights.panels(), cycles(weights, 1, op.rows), &|panel, scratch| {
        // SAFETY: each task has its own panel.
        unsafe { product.run((0, panel), op.rows, |row| (row, row), scratch) }
    })
}

pub(super) fn expert_matmul(cx: &Context, op: &ExpertMatMul) -> Result<()> {
    let (weights, routing) = (cx.weights.get(op.weights)?, op.routing);
    ensure!(routing.experts == weights.shape.experts, Internal, "the router and the weights differ in their experts");
    let workspace = &mut *cx.workspace(Groups::words(routing))?;
    let groups = Groups::new(cx, routing, workspace)?;
    let (choices, per_row) = (routing.rows * routing.chosen, if op.input_per_choice { 1 } else { routing.chosen });
    let input = &*input(cx, weights, op.input)?;
    let output = &mut *cx.write(op.output)?;
    let product =
        Product { path: cx.path, weights, input, interleaved: 1, output: Disjoint::new(output), accumulate: false };
    let panels = weights.panels();
    cx.pool.run(groups.len() * panels, cycles(weights, groups.len(), choices), &|task, scratch| {
        let (expert, choices) = groups.get(task / panels);
        let rows = |index: usize| (choices[index] as usize / per_row, choices[index] as usize);
        // SAFETY: each choice is in one group, and each task of a group has its own panel.
        unsafe { product.run((expert, task % panels), choices.len(), rows, scratch) }
    })
}

pub(super) fn embed(cx: &Context, op: &Embed) -> Result<()> {
    let table = cx.weights.get(op.table)?;
    let ids = &*cx.read::<u32>(op.ids)?;
    let output = &mut *cx.write::<f32>(op.output)?;
    cx.pool.run_chunks(output, table.shape.cols, 4 * output.len(), &|row, output, _| {
        let id = (ids[row] as usize).min(table.shape.rows - 1);
        let panel = table.panel(0, id / PANEL);
        with_element!(
            table,
            0,
            id / PANEL,
            |element| float::extract(element, panel, id % PANEL, output),
            integer::extract(table.shape.dtype, panel, id % PANEL, output)
        );
        table.rescale(0, output);
    })
}
