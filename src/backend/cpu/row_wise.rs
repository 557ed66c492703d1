//! Formulas of each element and its operand.

use super::context::Context;
use super::experts::read_choices;
use super::simd::{Floats, LANES, Path, Simd, vectorized};
use crate::Result;
use crate::backend::{Formula, RowWise};
use crate::error::ensure;

pub(super) fn row_wise(cx: &Context, op: &RowWise) -> Result<()> {
    let (path, RowWise { rows, width, formula, operand, .. }) = (cx.path, *op);
    ensure!(width > 0, Internal, "the rows are empty");
    let routing = operand.and_then(|operand| operand.by_expert);
    let choices = routing.map(|routing| read_choices(cx, routing)).transpose()?;
    let choices = choices.as_deref();
    ensure!(choices.is_none_or(|choices| choices.len() == rows), Internal, "the rows are not the routing's choices");
    let table = operand.map(|it| cx.read::<f32>(it.buffer)).transpose()?;
    let table = table.as_deref().zip(operand);
    let values = &mut *cx.write::<f32>(op.values)?;
    cx.pool.run_chunks(values, width, 2 * rows * width, &|row, values, _| {
        let index = choices.map_or(row, |choices| choices[row].expert as usize);
        let others = table.map_or(&[][..], |(table, it)| &table[it.offset + index * it.stride..][..width]);
        let ((values, last_values), (others, last_others)) = (values.as_chunks_mut(), others.as_chunks());
        let padded = |last: &[f32]| std::array::from_fn(|lane| last.get(lane).copied().unwrap_or(0.0));
        let mut last = padded(last_values);
        let pairs = values.iter_mut().zip(others.iter().copied().chain(std::iter::repeat([0.0; LANES])));
        let pairs = pairs.chain((!last_values.is_empty()).then_some((&mut last, padded(last_others))));
        vectorized!(path, |s| for (x, y) in pairs {
            *x = apply(s, formula, s.load(x), s.load(&y)).to_array();
        });
        last_values.copy_from_slice(&last[..last_values.len()]);
    })
}

#[inline(always)]
fn apply<S: Simd>(s: S, formula: Formula, x: S::F, y: S::F) -> S::F {
    match formula {
        Formula::Sum { of_x, of_y } => y.mul_add(s.splat(of_y), x * s.splat(of_x)),
        Formula::Product => x * y,
        Formula::SoftCap { cap } => s.times_sigmoid(s.splat(2.0 * cap), x * s.splat(2.0 / cap)) - s.splat(cap),
        Formula::GeGlu => gelu(s, x) * y,
        Formula::Gelu => gelu(s, x),
        Formula::ExactGelu => exact_gelu(s, x),
        Formula::ClampedSwiGlu { steepness, limit } => {
            let (gate, up) = (s.splat(limit).min(x), s.splat(limit).min(s.splat(-limit).max(y)));
            s.times_sigmoid(gate, gate * s.splat(steepness)) * (up + s.splat(1.0))
        }
    }
}

#[inline(always)]
fn gelu<S: Simd>(s: S, x: S::F) -> S::F {
    let [linear, cubic] = Formula::GELU_TERMS;
    s.times_sigmoid(x, x * (x * x).mul_add(s.splat(cubic), s.splat(linear)))
}

#[inline(always)]
fn exact_gelu<S: Simd>(s: S, x: S::F) -> S::F {
    let ((factor, terms), zero, one) = (Formula::NORMAL_TAIL_TERMS, s.splat(0.0), s.splat(1.0));
    let magnitude = (zero - x).max(x);
    let (t, mut series) = (one / magnitude.mul_add(s.splat(factor), one), zero);
    for term in terms {
        series = (series + s.splat(term)) * t;
    }
    zero.max(x) - magnitude * series * s.exp(x * x * s.splat(-0.5))
}
