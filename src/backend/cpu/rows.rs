//! Operations in which a task is one row.

use super::activations::{Output, blocks};
use super::context::Context;
use super::simd::{Floats, Path, Simd, lanes, lanes_mut, vectorized};
use crate::Result;
use crate::backend::{Activations, BlockConv, LayerNorm, Norm, Scatter, SwiGlu};
use crate::error::ensure;

/// Lets `fill(row, values)` compute each row of `output`.
fn fill_rows(
    cx: &Context,
    output: Activations,
    (rows, width): (usize, usize),
    fill: &(dyn Fn(usize, &mut [f32]) + Sync),
) -> Result<()> {
    let mut output = Output::new(cx, output, width)?;
    let writer = output.writer(cx.path);
    // SAFETY: each task has its own row.
    cx.pool.run(rows, 2 * rows * width, &|row, _| unsafe { writer.write(row, 0..width, &mut |y| fill(row, y)) })
}

pub(super) fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

#[inline(always)]
pub(super) fn sum_of_squares<S: Simd>(s: S, values: &[f32]) -> f32 {
    let mut sums = [s.splat(0.0); 2];
    for [first, second] in blocks(values) {
        let (first, second) = (s.load(first), s.load(second));
        sums = [first.mul_add(first, sums[0]), second.mul_add(second, sums[1])];
    }
    (sums[0] + sums[1]).sum()
}

pub(super) fn rms_norm(path: Path, input: &[f32], weight: &[f32], eps: f32, output: &mut [f32]) {
    vectorized!(path, |s| {
        let factor = s.splat(1.0 / (sum_of_squares(s, input) / input.len() as f32 + eps).sqrt());
        for ((y, x), weight) in lanes_mut(output).iter_mut().zip(lanes(input)).zip(lanes(weight)) {
            *y = (s.load(x) * factor * s.load(weight)).to_array();
        }
    });
}

pub(super) fn norm(cx: &Context, op: &Norm) -> Result<()> {
    let (path, width) = (cx.path, op.width);
    let gather = op.gather.map(|rows| cx.words(rows)).transpose()?;
    ensure!(gather.is_none_or(|rows| rows.len() >= op.rows), Internal, "a norm gathers too few rows");
    let source = |row: usize| gather.map_or(row, |rows| rows[row] as usize);
    let input = &*cx.read::<f32>(op.input)?;
    let weight = cx.read_optional(op.weight)?;
    let weight = weight.as_deref();
    fill_rows(cx, op.output, (op.rows, width), &|row, output| {
        let input = &input[source(row) * width..][..width];
        match weight {
            Some(weight) => rms_norm(path, input, weight, op.eps, output),
            None => output.copy_from_slice(input),
        }
    })
}

pub(super) fn layer_norm(cx: &Context, op: &LayerNorm) -> Result<()> {
    let (path, LayerNorm { width, counted, eps, .. }) = (cx.path, *op);
    ensure!((1..=width).contains(&counted), Internal, "a layer norm counts {counted} of {width} elements");
    let input = &*cx.read::<f32>(op.input)?;
    let (weight, bias) = (&*cx.read::<f32>(op.weight)?, &*cx.read::<f32>(op.bias)?);
    fill_rows(cx, op.output, (op.rows, width), &|row, output| {
        // Counted from the first element, the mean keeps its digits even where it is far larger than the deviation.
        let input = &input[row * width..][..counted];
        output.iter_mut().zip(input).for_each(|(shifted, x)| *shifted = x - input[0]);
        output[counted..].fill(0.0);
        vectorized!(path, |s| {
            let mut sums = s.splat(0.0);
            for x in lanes(output) {
                sums = sums + s.load(x);
            }
            let mean = sums.sum() / counted as f32;
            output[..counted].iter_mut().for_each(|x| *x -= mean);
            let factor = s.splat(1.0 / (sum_of_squares(s, output) / counted as f32 + eps).sqrt());
            for ((x, weight), bias) in lanes_mut(output).iter_mut().zip(lanes(weight)).zip(lanes(bias)) {
                *x = (s.load(x) * factor).mul_add(s.load(weight), s.load(bias)).to_array();
            }
        });
    })
}

pub(super) fn swiglu(cx: &Context, op: &SwiGlu) -> Result<()> {
    let (path, width) = (cx.path, op.width);
    let gate = &*cx.read::<f32>(op.gate)?;
    let up = &*cx.read::<f32>(op.up)?;
    fill_rows(cx, op.output, (op.rows, width), &|row, output| {
        let inputs = lanes(&gate[row * width..]).iter().zip(lanes(&up[row * width..]));
        vectorized!(path, |s| for (y, (gate, up)) in lanes_mut(output).iter_mut().zip(inputs) {
            *y = (s.silu(s.load(gate)) * s.load(up)).to_array();
        });
    })
}

pub(super) fn scatter(cx: &Context, op: &Scatter) -> Result<()> {
    let (targets, input, mut output) = (cx.words(op.targets)?, cx.read::<f32>(op.input)?, cx.write(op.output)?);
    for (row, &target) in targets.iter().enumerate().filter(|(_, target)| **target != u32::MAX) {
        let (from, to) = (row * op.width, target as usize * op.stride + op.offset);
        output[to..][..op.width].copy_from_slice(&input[from..][..op.width]);
    }
    Ok(())
}

pub(super) fn block_conv(cx: &Context, op: &BlockConv) -> Result<()> {
    let BlockConv { side, taps, group_size, width, .. } = *op;
    ensure!(side < 2 && group_size > 0 && width.is_multiple_of(group_size), Internal, "a convolution has a bad shape");
    let ((segments, rows), groups) = (cx.batch(op.batch)?, width / group_size);
    let input = &*cx.read::<f32>(op.input)?;
    let base = &*cx.read::<f32>(op.base)?;
    let delta = &*cx.read::<f32>(op.delta)?;
    fill_rows(cx, op.output, (rows, width), &|row, output| {
        let segment = &segments[segments.partition_point(|segment| segment.first_row as usize <= row) - 1];
        if !op.accumulate {
            output.fill(0.0);
        }
        for tap in 0..taps.min(row - segment.first_row as usize + 1) {
            let base = base[(side * taps + tap) * width..].chunks(group_size);
            let delta = &delta[((row * 2 + side) * taps + tap) * groups..];
            let input = input[(row - tap) * width..].chunks(group_size);
            for (((output, input), base), delta) in output.chunks_mut(group_size).zip(input).zip(base).zip(delta) {
                output.iter_mut().zip(input).zip(base).for_each(|((y, x), base)| *y += (base + delta) * x);
            }
        }
    })
}
