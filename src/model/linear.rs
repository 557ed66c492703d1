//! A matrix and its bias.

use super::loader::Loader;
use super::recorder::{Destination, Recorder};
use crate::Result;
use crate::backend::{Activations, Buffer, Formula, Operand, Side, Weights};
use crate::weights::Projection;

#[derive(Clone, Copy)]
pub(super) struct Linear {
    pub weights: Weights,
    bias: Option<Buffer>,
}

impl Linear {
    pub fn load(loader: &mut Loader, side: Side, projection: Projection) -> Result<Self> {
        let weights = loader.matrix(side, projection.matrix)?;
        Ok(Self { weights, bias: loader.optional_constant(side, projection.bias.as_deref())? })
    }

    /// Projections of the same input.
    pub fn load_together(loader: &mut Loader, side: Side, projections: Vec<Projection>) -> Result<Vec<Self>> {
        let (matrices, biases): (_, Vec<_>) = projections.into_iter().map(|it| (it.matrix, it.bias)).unzip();
        let pairs = loader.together(side, matrices)?.into_iter().zip(biases);
        pairs
            .map(|(weights, bias)| Ok(Self { weights, bias: loader.optional_constant(side, bias.as_deref())? }))
            .collect()
    }

    pub fn forward(&self, recorder: &mut Recorder, input: Activations, output: Destination) {
        recorder.project_into(self.weights, input, output);
        self.add_bias(recorder, output.buffer());
    }

    /// Projects `input` by each, into these `outputs`.
    pub fn forward_all(all: &[Self], recorder: &mut Recorder, input: Activations, outputs: &[Buffer]) {
        recorder.project_each(all.iter().map(|linear| linear.weights), input, outputs);
        all.iter().zip(outputs).for_each(|(linear, &output)| linear.add_bias(recorder, output));
    }

    fn add_bias(&self, recorder: &mut Recorder, product: Buffer) {
        if let Some(bias) = self.bias {
            recorder.apply(product, self.weights.shape.rows, Formula::ADD, Some(Operand::rows(bias, 0)));
        }
    }
}
