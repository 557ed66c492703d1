//! A dense feed-forward sublayer.

use super::loader::Loader;
use super::recorder::{Destination, Recorder, input_for};
use crate::Result;
use crate::backend::{Activations, Buffer, Formula, Op, Operand, RowWise, Side, SwiGlu, Weights};
use crate::weights::{Activation, DenseWeights};

/// The matrices may be stacks of experts.
pub(super) struct GatedFfn {
    /// Gate and up.
    pub inputs: [Weights; 2],
    pub activation: Activation,
    pub down: Weights,
}

impl GatedFfn {
    pub fn load(loader: &mut Loader, side: Side, weights: DenseWeights) -> Result<Self> {
        loader.footprint.widths.fit([weights.gate.rows, weights.up.rows, 0, 0], weights.down.cols);
        let inputs = loader.together(side, vec![weights.gate, weights.up])?;
        Ok(Self {
            inputs: [inputs[0], inputs[1]],
            activation: weights.activation,
            down: loader.matrix(side, weights.down)?,
        })
    }

    pub fn forward(&self, recorder: &mut Recorder, input: Activations, destination: Destination) {
        let inner = self.inner(recorder, input);
        recorder.project_into(self.down, inner, destination);
    }

    /// The input of the down matrix.
    pub fn inner(&self, recorder: &mut Recorder, input: Activations) -> Activations {
        recorder.project_each(self.inputs.into_iter(), input, &recorder.scratch().projected);
        self.activate(recorder, recorder.rows)
    }

    /// Joins so many rows of the two products, which lie in the first projection buffers.
    pub fn activate(&self, recorder: &mut Recorder, rows: usize) -> Activations {
        let ([gate, up, ..], width) = (recorder.scratch().projected, self.down.shape.cols);
        let formula = match self.activation {
            Activation::Silu => {
                let output = input_for(recorder.scratch().inner, &[self.down]);
                recorder.push(Op::SwiGlu(SwiGlu { gate, up, rows, width, output }));
                return output;
            }
            Activation::Gelu => Formula::GeGlu,
            Activation::ClampedSilu { steepness, limit } => Formula::ClampedSwiGlu { steepness, limit },
        };
        activate(recorder, formula, (gate, Some(Operand::rows(up, width))), rows, self.down)
    }
}

/// Joins so many rows of a gate and any operand by `formula`, as the input of `reader`.
pub(super) fn activate(
    recorder: &mut Recorder,
    formula: Formula,
    (gate, operand): (Buffer, Option<Operand>),
    rows: usize,
    reader: Weights,
) -> Activations {
    let width = reader.shape.cols;
    recorder.push(Op::RowWise(RowWise { values: gate, rows, width, formula, operand }));
    recorder.copy(gate, rows, width, input_for(recorder.scratch().inner, &[reader]))
}
