//! Routing, the experts' products and their sum. The choices are private to a backend, and show in the other two.

use super::compare::{best, close, first_fault, pick, same_bits, sigmoid, softmax, widen, within};
use super::rig::Rig;
use super::table::Table;
use crate::Result;
use crate::backend::{Combine, ExpertMatMul, Formula, Op, Operand, Route, Routing, RowWise, SharedExpert};
use crate::weights::DType;

const ROWS: usize = 7;

/// The router's logits for [`ROWS`] rows.
struct Router {
    experts: usize,
    chosen: usize,
    logits: Vec<f32>,
}

impl Router {
    fn new(rig: &mut Rig, experts: usize, chosen: usize) -> Self {
        let mut logits = rig.random.values(ROWS * experts, 2.0);
        // Many ties, nothing but ties, and logits whose exponential overflows.
        logits[experts..2 * experts].iter_mut().for_each(|logit| *logit = (*logit + 8.0).round());
        logits[2 * experts..3 * experts].fill(-3.0);
        logits[3 * experts..4 * experts].iter_mut().for_each(|logit| *logit += 200.0);
        Self { experts, chosen, logits }
    }

    /// The reference: one row's experts, each with its weight.
    fn choices(&self, row: usize) -> Vec<(usize, f64)> {
        let logits = widen(&pick(&self.logits, self.experts, &[row]));
        let experts = best(&logits, self.chosen);
        let weights = softmax(&pick(&logits, 1, &experts));
        experts.into_iter().zip(weights).collect()
    }

    fn route(&self, rig: &mut Rig, rows: &[usize]) -> Result<Routing> {
        let Self { experts, chosen, .. } = *self;
        let logits = rig.input(&pick(&self.logits, experts, rows))?;
        let region = rig.output(Routing::words(rows.len(), experts, chosen))?;
        let routing = Routing { buffer: region.buffer, rows: rows.len(), experts, chosen };
        rig.pass.push(Op::Route(Route { logits, routing }));
        rig.read(region)?;
        Ok(routing)
    }

    /// `inputs` has one row, or one per choice, for each of the [`ROWS`].
    fn multiply(&self, rig: &mut Rig, table: &Table, inputs: &[f32], rows: &[usize]) -> Result<Vec<f32>> {
        let (weights, shape) = (table.weights, table.weights.shape);
        let input_per_choice = inputs.len() > ROWS * shape.cols;
        let routing = self.route(rig, rows)?;
        let input = rig.activations(&pick(inputs, inputs.len() / ROWS, rows), shape.cols, shape.dtype)?;
        let output = rig.output(rows.len() * self.chosen * shape.rows)?;
        rig.pass.push(Op::ExpertMatMul(ExpertMatMul {
            weights,
            input,
            input_per_choice,
            routing,
            output: output.buffer,
        }));
        rig.read(output)
    }

    fn check_products(&self, rig: &mut Rig, table: &Table, input_per_choice: bool, widths: &[usize]) -> Result<()> {
        let shape = table.weights.shape;
        let inputs = rig.random.activations(if input_per_choice { ROWS * self.chosen } else { ROWS }, shape.cols);
        let mut expected = Vec::new();
        for row in 0..ROWS {
            for (choice, (expert, _)) in self.choices(row).into_iter().enumerate() {
                let input = if input_per_choice { row * self.chosen + choice } else { row };
                expected.extend(table.product(expert, &pick(&inputs, shape.cols, &[input])));
            }
        }
        rig.step(if input_per_choice { "an input per choice" } else { "an input per row" }, |rig| {
            let got = self.multiply(rig, table, &inputs, &Vec::from_iter(0..ROWS))?;
            close(&rig.case, &got, &expected, shape.rows)?;
            rig.rows_are_independent(widths, ROWS, |rig, rows| self.multiply(rig, table, &inputs, rows))
        })
    }
}

pub fn products(rig: &mut Rig, dtypes: &[DType]) -> Result<()> {
    for &dtype in rig.depth.take(1, dtypes) {
        for (outputs, cols, input_per_choice) in [(20, 2048, false), (136, 96, true)] {
            let cols = usize::next_multiple_of(cols, dtype.block().0);
            rig.begin(format!("ExpertMatMul {dtype:?} [{outputs}, {cols}], 2 of 5 experts"));
            let table = rig.table(dtype, 5, outputs, cols)?;
            let widths = if input_per_choice { rig.depth.take(1, &[ROWS, 65]) } else { rig.depth.widths() };
            Router::new(rig, 5, 2).check_products(rig, &table, input_per_choice, widths)?;
        }
    }
    Ok(())
}

pub fn routing(rig: &mut Rig) -> Result<()> {
    for &(experts, chosen, width) in rig.depth.take(1, &[(256, 8, 160), (512, 16, 32), (3, 3, 2048), (60, 1, 96)]) {
        rig.begin(format!("Route to {chosen} of {experts} experts"));
        let (router, table) = (Router::new(rig, experts, chosen), rig.table(DType::Q8_0, experts, 6, 32)?);
        rig.step("ExpertMatMul", |rig| router.check_products(rig, &table, false, rig.depth.take(1, &[ROWS, 130])))?;
        rig.step(&format!("Combine of width {width}"), |rig| combine(rig, &router, width, true, true))?;
        rig.step("Combine with no shared expert", |rig| combine(rig, &router, width, false, true))?;
        rig.step("Combine into an empty buffer", |rig| combine(rig, &router, width, false, false))?;
        rig.step("RowWise with a bias for each expert", |rig| biases(rig, &router, width))?;
        rig.step("logits that are not finite", |rig| choices_stay_valid(rig, router, &table))?;
    }
    Ok(())
}

fn combine(rig: &mut Rig, router: &Router, width: usize, has_shared: bool, accumulate: bool) -> Result<()> {
    let [bases, shareds] = [(); 2].map(|()| rig.random.values(ROWS * width, 1.0));
    let routeds = rig.random.values(ROWS * router.chosen * width, 1.0);
    let mut gates = rig.random.values(ROWS, 2.0);
    gates[..2].copy_from_slice(&[-100.0, 100.0]);
    let run = |rig: &mut Rig, rows: &[usize]| {
        let (routing, routed) = (router.route(rig, rows)?, rig.input(&pick(&routeds, router.chosen * width, rows))?);
        let (values, gate) = (rig.input(&pick(&shareds, width, rows))?, rig.input(&pick(&gates, 1, rows))?);
        let output = rig.filled(&pick(&bases, width, rows))?;
        let shared = has_shared.then_some(SharedExpert { values, gate });
        rig.pass.push(Op::Combine(Combine { routed, routing, shared, width, accumulate, output: output.buffer }));
        rig.read(output)
    };
    let mut expected = if accumulate { widen(&bases) } else { vec![0.0; bases.len()] };
    for (row, sums) in expected.chunks_mut(width).enumerate() {
        let mut add = |weight: f64, terms: &[f32]| {
            sums.iter_mut().zip(terms).for_each(|(sum, &term)| *sum += weight * f64::from(term));
        };
        for (choice, (_, weight)) in router.choices(row).into_iter().enumerate() {
            add(weight, &routeds[(row * router.chosen + choice) * width..]);
        }
        if has_shared {
            add(sigmoid(gates[row].into()), &shareds[row * width..]);
        }
    }
    let got = run(rig, &Vec::from_iter(0..ROWS))?;
    close(&rig.case, &got, &within(1e-5, &expected, width), width)?;
    rig.rows_are_independent(rig.depth.widths(), ROWS, run)
}

fn biases(rig: &mut Rig, router: &Router, width: usize) -> Result<()> {
    let rows = ROWS * router.chosen;
    let (inputs, biases) = (rig.random.values(rows * width, 1.0), rig.random.values(router.experts * width, 1.0));
    let by_expert = Some(router.route(rig, &Vec::from_iter(0..ROWS))?);
    let (values, operand) =
        (rig.filled(&inputs)?, Some(Operand { by_expert, ..Operand::rows(rig.input(&biases)?, width) }));
    rig.pass.push(Op::RowWise(RowWise { values: values.buffer, rows, width, formula: Formula::ADD, operand }));
    let experts: Vec<usize> = (0..ROWS).flat_map(|row| router.choices(row)).map(|(expert, _)| expert).collect();
    let expected: Vec<f32> = inputs.iter().zip(pick(&biases, width, &experts)).map(|(x, bias)| x + bias).collect();
    let got = rig.read(values)?;
    same_bits(&rig.case, &got, &expected, width)
}

fn choices_stay_valid(rig: &mut Rig, mut router: Router, table: &Table) -> Result<()> {
    let (experts, shape) = (router.experts, table.weights.shape);
    router.logits[..experts].fill(f32::NAN);
    router.logits[experts..2 * experts].fill(f32::NEG_INFINITY);
    router.logits[2 * experts + 1] = f32::NAN;
    router.logits[3 * experts + 1] = f32::INFINITY;
    let input = rig.random.values(shape.cols, 1.0);
    let got = router.multiply(rig, table, &input.repeat(ROWS), &Vec::from_iter(0..ROWS))?;
    let products: Vec<_> = (0..experts).map(|expert| table.product(expert, &input)).collect();
    let rows: Vec<&[f32]> = got.chunks(shape.rows).collect();
    let holds = |row: usize| products.iter().any(|product| close("", rows[row], product, shape.rows).is_ok());
    first_fault(&rig.case, rows.len(), 1, holds, |row| format!("{:?} is no expert's product", rows[row]))
}
