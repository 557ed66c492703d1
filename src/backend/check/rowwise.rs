//! The norms, the gated activation and the formulas.

use std::f64::consts::PI;

use super::Depth;
use super::compare::{EPS, close, pick, rms_norm, same_bits, sigmoid, silu, widen, within};
use super::rig::{Produced, Rig};
use crate::Result;
use crate::backend::{Formula, LayerNorm, Norm, Op, Operand, RowWise, SwiGlu};
use crate::weights::DType;

const TOLERANCE: f64 = 1e-5;
const WIDTHS: [usize; 6] = [160, 17408, 32, 576, 5120, 25600];
const ROWS: usize = 5;

pub fn norm(rig: &mut Rig) -> Result<()> {
    for &width in rig.depth.take(2, &WIDTHS) {
        rig.begin(format!("Norm of width {width}"));
        let (values, weights) = (rig.random.activations(ROWS, width), rig.random.norm_weights(width));
        let run = |rig: &mut Rig, gather: Option<&[usize]>, normed: bool, quantized: bool| -> Result<Produced> {
            let rows = gather.map_or(ROWS, <[usize]>::len);
            let (input, weight) = (rig.input(&values)?, normed.then(|| rig.input(&weights)).transpose()?);
            let gather = gather.map(|rows| rig.pass.add_words(rows.iter().map(|&row| row as u32)));
            let destination = rig.destination(rows, width, quantized)?;
            let output = destination.activations();
            rig.pass.push(Op::Norm(Norm { input, gather, weight, eps: EPS, rows, width, output }));
            rig.produced(destination)
        };
        let expected: Vec<f64> = values.chunks(width).flat_map(|row| rms_norm(&widen(row), &weights)).collect();
        let expected = within(TOLERANCE, &expected, width);
        let order = [4, 0, 4, 1];
        for quantized in [false, true] {
            rig.step(if quantized { "with 8-bit rows" } else { "without 8-bit rows" }, |rig| {
                let (all, gathered) = (run(rig, None, true, quantized)?, run(rig, Some(&order), true, quantized)?);
                close(&rig.case, &all.values, &expected, width)?;
                close(&format!("{}, gathered", rig.case), &gathered.values, &pick(&expected, width, &order), width)?;
                let copied = run(rig, Some(&order), false, quantized)?.values;
                same_bits(&format!("{}, only copied", rig.case), &copied, &pick(&values, width, &order), width)
            })?;
        }
        if width <= 5120 {
            rig.rows_are_independent(rig.depth.widths(), ROWS, |rig, rows| {
                Ok(run(rig, Some(rows), true, true)?.observed)
            })?;
        }
    }
    // A GPU's division may miss the scale of exactly 1 that this needs, and harmlessly so.
    if rig.depth == Depth::Full { codes_round_to_even(rig) } else { Ok(()) }
}

fn codes_round_to_even(rig: &mut Rig) -> Result<()> {
    rig.begin("Norm, 8-bit codes halfway between integers".into());
    let halves: Vec<f32> = (0..32).map(|index| if index == 0 { 127.0 } else { index as f32 - 16.5 }).collect();
    let rounded: Vec<f32> = halves.iter().map(|value| value.round_ties_even()).collect();
    let table = rig.table(DType::Q8_0, 1, 8, 32)?;
    let got = rig.multiply(&table, &halves, None)?;
    close(&rig.case, &got, &table.product(0, &rounded), 8)
}

pub fn layer_norm(rig: &mut Rig) -> Result<()> {
    for &(width, counted) in rig.depth.take(2, &[(160, 141), (1152, 1152), (32, 32), (4608, 4600)]) {
        rig.begin(format!("LayerNorm of {counted} in {width}"));
        let values: Vec<f32> = rig.random.activations(ROWS, width).iter().map(|value| value + 3.0).collect();
        let (weights, biases) = (rig.random.norm_weights(width), rig.random.values(width, 1.0));
        let run = |rig: &mut Rig, rows: &[usize], quantized: bool| -> Result<Produced> {
            let input = rig.input(&pick(&values, width, rows))?;
            let (weight, bias, rows) = (rig.input(&weights)?, rig.input(&biases)?, rows.len());
            let destination = rig.destination(rows, width, quantized)?;
            let output = destination.activations();
            rig.pass.push(Op::LayerNorm(LayerNorm { input, weight, bias, eps: EPS, rows, width, counted, output }));
            rig.produced(destination)
        };
        let normed = |row: &[f32]| {
            let row = widen(&row[..counted]);
            let mean = row.iter().sum::<f64>() / counted as f64;
            let mut normed = rms_norm(&row.iter().map(|value| value - mean).collect::<Vec<_>>(), &weights[..counted]);
            normed.resize(width, 0.0);
            normed.into_iter().zip(widen(&biases)).map(|(value, bias)| value + bias)
        };
        let expected: Vec<f64> = values.chunks(width).flat_map(normed).collect();
        for quantized in [false, true] {
            let got = run(rig, &Vec::from_iter(0..ROWS), quantized)?.values;
            close(&rig.case, &got, &within(TOLERANCE, &expected, width), width)?;
        }
        rig.rows_are_independent(rig.depth.take(1, &[3, 70]), ROWS, |rig, rows| Ok(run(rig, rows, true)?.observed))?;
    }
    Ok(())
}

pub fn swiglu(rig: &mut Rig) -> Result<()> {
    for &width in rig.depth.take(2, &WIDTHS) {
        rig.begin(format!("SwiGlu of width {width}"));
        let (mut gates, ups) = (rig.random.values(ROWS * width, 3.0), rig.random.activations(ROWS, width));
        // The exponential of these overflows.
        gates[..4].copy_from_slice(&[-100.0, 100.0, -1e5, 0.0]);
        gates[width + 1] = 1e5;
        let run = |rig: &mut Rig, rows: &[usize], quantized: bool| -> Result<Produced> {
            let (gate, up) = (rig.input(&pick(&gates, width, rows))?, rig.input(&pick(&ups, width, rows))?);
            let destination = rig.destination(rows.len(), width, quantized)?;
            rig.pass.push(Op::SwiGlu(SwiGlu { gate, up, rows: rows.len(), width, output: destination.activations() }));
            rig.produced(destination)
        };
        let expected: Vec<f64> = widen(&gates).iter().zip(widen(&ups)).map(|(&gate, up)| silu(gate) * up).collect();
        for quantized in [false, true] {
            let got = run(rig, &Vec::from_iter(0..ROWS), quantized)?.values;
            close(&rig.case, &got, &within(TOLERANCE, &expected, width), width)?;
        }
        if width <= 576 {
            rig.rows_are_independent(rig.depth.widths(), ROWS, |rig, rows| Ok(run(rig, rows, true)?.observed))?;
        }
    }
    Ok(())
}

/// The reference for a formula.
fn apply(formula: Formula, x: f64, y: f64) -> f64 {
    match formula {
        Formula::Sum { of_x, of_y } => f64::from(of_x) * x + f64::from(of_y) * y,
        Formula::Product => x * y,
        Formula::SoftCap { cap } => f64::from(cap) * (x / f64::from(cap)).tanh(),
        Formula::GeGlu => apply(Formula::Gelu, x, 0.0) * y,
        Formula::Gelu => 0.5 * x * (1.0 + ((2.0 / PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()),
        Formula::ExactGelu => x * normal_distribution(x.clamp(-8.0, 8.0)),
        Formula::ClampedSwiGlu { steepness, limit } => {
            let (gate, up) = (x.min(limit.into()), y.clamp((-limit).into(), limit.into()));
            gate * sigmoid(f64::from(steepness) * gate) * (up + 1.0)
        }
    }
}

/// By the series `1/2 + density(x) * (x + x^3 / 3 + x^5 / 15 + ...)`.
fn normal_distribution(x: f64) -> f64 {
    let terms = (1..200).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
    0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / (2.0 * PI).sqrt()
}

pub fn formulas(rig: &mut Rig) -> Result<()> {
    // Each with its operand's offset and what its stride has beyond the width. Without that, all rows have the same.
    let cases = [
        (Formula::ADD, Some((0, None))),
        (Formula::Sum { of_x: 0.3, of_y: -1.7 }, Some((0, Some(0)))),
        (Formula::Sum { of_x: 12.0, of_y: 0.0 }, None),
        (Formula::Product, Some((3, Some(5)))),
        (Formula::SoftCap { cap: 4.0 }, None),
        (Formula::GeGlu, Some((64, Some(96)))),
        (Formula::ClampedSwiGlu { steepness: 1.702, limit: 3.0 }, Some((0, Some(0)))),
        (Formula::Gelu, None),
        (Formula::ExactGelu, None),
    ];
    for &width in rig.depth.take(1, &[171, 5, 32, 17408]) {
        for (formula, place) in cases {
            rig.begin(format!("RowWise {formula:?} of width {width}"));
            let (offset, stride) = place.map_or((0, 0), |(offset, gap)| (offset, gap.map_or(0, |gap| width + gap)));
            let (mut inputs, table) =
                (rig.random.values(ROWS * width, 3.0), rig.random.values(ROWS * stride + offset + width, 3.0));
            // The exponential of these overflows.
            inputs[..4].copy_from_slice(&[-100.0, 100.0, -1e5, 0.0]);
            let run = |rig: &mut Rig, rows: &[usize]| {
                let own_rows = [pick(&table, stride, rows), table[..offset + width].to_vec()].concat();
                let (values, buffer) = (rig.filled(&pick(&inputs, width, rows))?, rig.input(&own_rows)?);
                let operand = place.map(|_| Operand { offset, ..Operand::rows(buffer, stride) });
                rig.pass.push(Op::RowWise(RowWise {
                    values: values.buffer,
                    rows: rows.len(),
                    width,
                    formula,
                    operand,
                }));
                rig.read(values)
            };
            let operand = |at: usize| place.map_or(0.0, |_| table[offset + at / width * stride + at % width]);
            let expected: Vec<f64> =
                inputs.iter().enumerate().map(|(at, &x)| apply(formula, x.into(), operand(at).into())).collect();
            let got = run(rig, &Vec::from_iter(0..ROWS))?;
            close(&rig.case, &got, &within(TOLERANCE, &expected, width), width)?;
            if width < 1000 {
                rig.rows_are_independent(rig.depth.take(1, &[3, 70]), ROWS, run)?;
            }
        }
    }
    Ok(())
}
