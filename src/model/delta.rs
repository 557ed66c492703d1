//! A gated-delta-net sublayer.

use super::Capacity;
use super::flow::{Flow, Update, input_for};
use super::loader::{Loader, Use};
use crate::Result;
use crate::backend::{self, Activations, Buffer, DeltaState, Op, Pass, Side, Span, Weights};
use crate::weights::{DeltaShape, DeltaWeights};

pub(super) struct DeltaNet {
    /// Queries with keys and values, the gate, alpha and beta.
    pub inputs: [Weights; 4],
    output: Weights,
    conv: Buffer,
    decay: Buffer,
    dt_bias: Buffer,
    norm: Buffer,
    pub state: DeltaState,
}

impl DeltaNet {
    pub fn load(
        loader: &mut Loader,
        side: Side,
        weights: DeltaWeights,
        shape: DeltaShape,
        capacity: &Capacity,
    ) -> Result<Self> {
        let states = capacity.states();
        // No pass verifies more rows than it has logits for.
        let recorded = capacity.logit_rows;
        let state = DeltaState {
            shape,
            matrices: loader.buffer(
                side,
                Use::RecurrentState,
                shape.value_heads,
                states * DeltaState::matrix_words(shape),
            )?,
            windows: loader.buffer(side, Use::RecurrentState, 1, states * DeltaState::window_words(shape))?,
            record: loader.buffer(side, Use::RollbackRecord, 1, recorded * DeltaState::record_words(shape))?,
        };
        Ok(Self {
            inputs: [
                loader.matrix(side, weights.qkv)?,
                loader.matrix(side, weights.gate)?,
                loader.matrix(side, weights.alpha)?,
                loader.matrix(side, weights.beta)?,
            ],
            output: loader.matrix(side, weights.output)?,
            conv: loader.constant(side, &weights.conv)?,
            decay: loader.constant(side, &weights.decay)?,
            dt_bias: loader.constant(side, &weights.dt_bias)?,
            norm: loader.constant(side, &weights.norm)?,
            state,
        })
    }

    pub fn forward(&self, flow: &mut Flow, input: Activations, batch: Span) -> Update {
        let [qkv, gate, alpha, beta] = flow.project_all(self.inputs, input);
        let output = input_for(flow.scratch().inner, &[self.output]);
        let Self { conv, decay, dt_bias, norm, state, .. } = *self;
        let eps = flow.eps;
        let net = backend::DeltaNet { qkv, gate, alpha, beta, conv, decay, dt_bias, norm, eps, state, batch, output };
        flow.push(Op::DeltaNet(net));
        Update { weights: self.output, input: output }
    }

    pub fn copy_state(&self, pass: &mut Pass, from: u32, to: u32) {
        let DeltaState { shape, matrices, windows, .. } = self.state;
        for (buffer, len) in [(matrices, DeltaState::matrix_words(shape)), (windows, DeltaState::window_words(shape))] {
            pass.push(Op::Copy { buffer, from: from as usize * len, to: to as usize * len, len });
        }
    }
}
