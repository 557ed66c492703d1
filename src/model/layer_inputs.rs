//! Inputs that each layer gets from the token itself, beside the residual stream.

use super::ffn::activate;
use super::loader::Loader;
use super::recorder::{Recorder, Tokens, floats};
use super::scratch::Scratch;
use super::{Placement, input_for};
use crate::Result;
use crate::backend::{Buffer, Carry, Embed, Formula, Norm, Op, Operand, Side, Weights};
use crate::weights::{InputGateWeights, LayerInputWeights};

/// See [`LayerInputWeights`].
pub(super) struct LayerInputs {
    table: (Weights, Side),
    projection: Weights,
    norm: Buffer,
    width: usize,
    /// The sides that have an [`InputGate`].
    readers: Vec<Side>,
}

impl LayerInputs {
    pub fn load(loader: &mut Loader, weights: LayerInputWeights, placement: &Placement) -> Result<Self> {
        let (all, widths) = (weights.table.cols, &mut loader.footprint.widths);
        widths.fit([all, all, 0, 0], 0);
        widths.layer_inputs = widths.layer_inputs.max(all);
        let has_gate = |side: &Side| placement.layers.iter().any(|layer| layer.ffn == *side);
        Ok(Self {
            table: (loader.matrix(placement.layer_inputs, weights.table)?, placement.layer_inputs),
            projection: loader.matrix(Side::MAIN, weights.projection)?,
            norm: loader.constant(Side::MAIN, &weights.norm)?,
            width: weights.norm.len(),
            readers: loader.sides().filter(has_gate).collect(),
        })
    }

    /// Makes all layers' inputs from the `tokens` and from their embeddings, which are the residual stream.
    pub fn record(&self, recorder: &mut Recorder, tokens: Tokens) {
        let ((table, table_side), all, rows) = (self.table, self.projection.shape.rows, recorder.rows);
        let (sides, width) = (recorder.sides, self.width);
        let carry = |from: Side, to: Side| {
            Some(Carry { from: sides[from.0].layer_inputs, to: sides[to.0].layer_inputs, len: rows * all })
        };
        recorder.move_to(Side::MAIN);
        recorder.program.switch(table_side, None);
        let ids = recorder.ids(tokens);
        recorder.push(Op::Embed(Embed { table, ids, rows, output: recorder.scratch().layer_inputs }));
        recorder.program.switch(Side::MAIN, carry(table_side, Side::MAIN));

        let Scratch { residual, normed, projected: [projected, by_layer, ..], layer_inputs, .. } = *recorder.scratch();
        let embeddings = recorder.copy(residual, rows, recorder.hidden, input_for(normed, &[self.projection]));
        recorder.project(self.projection, embeddings, projected);
        // The norm undoes the division by sqrt(hidden), but for what it does to epsilon.
        let (eps, weight, output) = (recorder.eps * recorder.hidden as f32, Some(self.norm), floats(by_layer));
        recorder.push(Op::Norm(Norm {
            input: projected,
            gather: None,
            weight,
            eps,
            rows: rows * all / width,
            width,
            output,
        }));
        let mean = Formula::Sum { of_x: (width as f32 / 2.0).sqrt(), of_y: std::f32::consts::FRAC_1_SQRT_2 };
        recorder.apply(layer_inputs, all, mean, Some(Operand::rows(by_layer, all)));
        for &side in &self.readers {
            recorder.program.switch(side, carry(Side::MAIN, side));
            recorder.program.switch(Side::MAIN, None);
        }
    }
}

/// See [`InputGateWeights`].
pub(super) struct InputGate {
    gate: Weights,
    output: Weights,
    post_norm: Buffer,
}

impl InputGate {
    pub fn load(loader: &mut Loader, side: Side, weights: InputGateWeights) -> Result<Self> {
        loader.footprint.widths.fit([weights.gate.rows, 0, 0, 0], weights.output.cols);
        Ok(Self {
            gate: loader.matrix(side, weights.gate)?,
            output: loader.matrix(side, weights.output)?,
            post_norm: loader.constant(side, &weights.post_norm)?,
        })
    }

    pub fn forward(&self, recorder: &mut Recorder, (index, layers): (usize, usize)) {
        let Scratch { residual, normed, projected: [gate, ..], layer_inputs, update, .. } = *recorder.scratch();
        let input = recorder.copy(residual, recorder.rows, recorder.hidden, input_for(normed, &[self.gate]));
        recorder.project(self.gate, input, gate);
        let width = self.gate.shape.rows;
        let own_input = Operand { offset: index * width, ..Operand::rows(layer_inputs, layers * width) };
        let gated = activate(recorder, Formula::GeGlu, (gate, Some(own_input)), recorder.rows, self.output);
        recorder.project(self.output, gated, update);
        let update = recorder.norm_floats(update, self.post_norm);
        recorder.add(residual, 1.0, update);
    }
}
