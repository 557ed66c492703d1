//! A gated-delta-net sublayer.

use super::loader::{Loader, Use};
use super::recorder::{Destination, Recorder, input_for};
use super::store::Owner;
use crate::Result;
use crate::backend::{self, Activations, Buffer, DeltaState, Op, Side, Span, Weights};
use crate::weights::DeltaWeights;

pub(super) struct DeltaNet {
    /// Queries with keys and values, the gate, alpha and beta.
    pub inputs: Vec<Weights>,
    output: Weights,
    conv: Buffer,
    decay: Buffer,
    dt_bias: Buffer,
    norm: Buffer,
    pub state: DeltaState,
}

impl DeltaNet {
    pub fn load(loader: &mut Loader, side: Side, weights: DeltaWeights) -> Result<Self> {
        let shape = weights.shape;
        // Only the target rolls back, and no pass verifies more rows than it has logits for.
        let recorded_rows = if loader.owner == Owner::Target { loader.capacity.logit_rows } else { 0 };
        let state = DeltaState {
            shape,
            matrices: loader.states(side, shape.value_heads, DeltaState::matrix_words(shape))?,
            windows: loader.states(side, 1, DeltaState::window_words(shape))?,
            record: loader.buffer(side, Use::RollbackRecord, 1, recorded_rows * DeltaState::record_words(shape))?,
        };
        let projected = [weights.qkv.rows, weights.gate.rows, weights.alpha.rows, weights.beta.rows];
        loader.footprint.widths.fit(projected, weights.output.cols);
        Ok(Self {
            inputs: loader.together(side, vec![weights.qkv, weights.gate, weights.alpha, weights.beta])?,
            output: loader.matrix(side, weights.output)?,
            conv: loader.constant(side, &weights.conv)?,
            decay: loader.constant(side, &weights.decay)?,
            dt_bias: loader.constant(side, &weights.dt_bias)?,
            norm: loader.constant(side, &weights.norm)?,
            state,
        })
    }

    pub fn forward(&self, recorder: &mut Recorder, input: Activations, batch: Span, destination: Destination) {
        let projected @ [qkv, gate, alpha, beta] = recorder.scratch().projected;
        recorder.project_each(self.inputs.iter().copied(), input, &projected);
        let output = input_for(recorder.scratch().inner, &[self.output]);
        let Self { conv, decay, dt_bias, norm, state, .. } = *self;
        let eps = recorder.eps;
        let net = backend::DeltaNet { qkv, gate, alpha, beta, conv, decay, dt_bias, norm, eps, state, batch, output };
        recorder.push(Op::DeltaNet(net));
        recorder.project_into(self.output, output, destination);
    }
}
