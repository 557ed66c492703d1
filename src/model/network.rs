//! A decoder-only network. Plain decoding, verification and prefill all run its one stack of layers.

use super::layer_inputs::LayerInputs;
use super::loader::Loader;
use super::recorder::{Embedding, Recorder, Tokens};
use super::scratch::Scratch;
use super::{Placement, Spans, Stack};
use crate::Result;
use crate::backend::{Buffer, Program, Side, Span, Weights};
use crate::weights::TargetWeights;

pub(crate) struct Network {
    pub embedding: Embedding,
    layer_inputs: Option<LayerInputs>,
    pub stack: Stack,
    pub final_norm: Buffer,
    pub head: Weights,
    pub logit_cap: Option<f32>,
}

impl Network {
    pub fn load(loader: &mut Loader, weights: TargetWeights, placement: &Placement) -> Result<Self> {
        let table = loader.matrix(placement.embedding, weights.embedding)?;
        let head = weights.head.map_or(Ok(table), |head| loader.matrix(Side::MAIN, head))?;
        let mut stack = Stack::new(loader, weights.hidden, weights.norm_eps);
        for (layer, &sides) in weights.layers.into_iter().zip(&placement.layers) {
            stack.push(loader, layer, sides, None)?;
        }
        Ok(Self {
            embedding: Embedding { table, side: placement.embedding, scale: weights.embedding_scale },
            layer_inputs: weights
                .layer_inputs
                .map(|inputs| LayerInputs::load(loader, inputs, placement))
                .transpose()?,
            stack,
            final_norm: loader.constant(Side::MAIN, &weights.final_norm)?,
            head,
            logit_cap: weights.logit_cap,
        })
    }

    /// Starts a pass over `batch`, and embeds its tokens. The caller runs the stack next.
    pub fn begin<'a>(
        &self,
        program: &'a mut Program,
        sides: &'a [Scratch],
        batch: Spans,
        tokens: Tokens,
    ) -> Recorder<'a> {
        let mut recorder = self.stack.begin(program, sides, batch);
        let layer_inputs = self.layer_inputs.as_ref().map(|inputs| (inputs, tokens.clone()));
        recorder.embed(self.embedding, tokens);
        if let Some((inputs, tokens)) = layer_inputs {
            inputs.record(&mut recorder, tokens);
        }
        recorder
    }

    /// Turns the listed rows of the last layer's output into logits.
    pub fn logits(&self, recorder: &mut Recorder, rows: Span, output: Buffer) {
        recorder.move_to(Side::MAIN);
        let normed = recorder.norm_rows(self.final_norm, Some(rows), &[self.head]);
        recorder.project(self.head, normed, output);
        recorder.cap(output, self.head.shape.rows, self.logit_cap);
    }
}
