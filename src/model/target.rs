//! The target network. Plain decoding, verification and prefill are all its one `forward`.

use super::attention::{Attention, Mask};
use super::delta::DeltaNet;
use super::ffn::{Dense, Experts};
use super::flow::Flow;
use super::loader::Loader;
use super::scratch::Scratch;
use super::{Capacity, Placement};
use crate::Result;
use crate::backend::{Buffer, Op, Program, Side, Span, Weights};
use crate::error::error;
use crate::weights::{FfnWeights, MixerWeights, TargetWeights};

pub(super) struct Target {
    pub embedding: (Weights, Side),
    pub head: Weights,
    hidden: usize,
    eps: f32,
    rope_frequencies: Vec<f32>,
    final_norm: Buffer,
    layers: Vec<Layer>,
}

struct Layer {
    mixer: Mixer,
    mixer_norm: Buffer,
    mixer_side: Side,
    ffn: Ffn,
    ffn_norm: Buffer,
    ffn_side: Side,
}

enum Mixer {
    Attention(Attention),
    Delta(DeltaNet),
}

enum Ffn {
    Dense(Dense),
    Experts(Box<Experts>),
}

impl Layer {
    fn forward(&self, flow: &mut Flow, batch: Span) {
        flow.move_to(self.mixer_side);
        let update = match &self.mixer {
            Mixer::Attention(attention) => {
                let normed = flow.norm(self.mixer_norm, &attention.inputs);
                attention.forward(flow, normed, batch)
            }
            Mixer::Delta(delta) => {
                let normed = flow.norm(self.mixer_norm, &delta.inputs);
                delta.forward(flow, normed, batch)
            }
        };
        flow.add(update);

        flow.move_to(self.ffn_side);
        match &self.ffn {
            Ffn::Dense(dense) => {
                let normed = flow.norm(self.ffn_norm, &dense.inputs);
                let update = dense.forward(flow, normed);
                flow.add(update);
            }
            Ffn::Experts(experts) => {
                let normed = flow.norm(self.ffn_norm, &experts.inputs());
                experts.add(flow, normed);
            }
        }
    }
}

impl Target {
    pub fn load(
        loader: &mut Loader,
        weights: TargetWeights,
        placement: &Placement,
        capacity: &Capacity,
    ) -> Result<Self> {
        let embedding = loader.matrix(placement.embedding, weights.embedding)?;
        let head = weights.head.map_or(Ok(embedding), |head| loader.matrix(Side::Device, head))?;
        let mut layers = Vec::new();
        for (index, layer) in weights.layers.into_iter().enumerate() {
            let (mixer_side, ffn_side) = (placement.mixer(index), placement.ffn(index));
            let mixer = match layer.mixer {
                MixerWeights::Attention(mixer) => {
                    let mask = Mask { causal: true, window: None };
                    Mixer::Attention(Attention::load(loader, mixer_side, mixer, &weights.attention, mask, capacity)?)
                }
                MixerWeights::Delta(mixer) => {
                    let shape = weights.delta.ok_or_else(|| error!(Internal, "a delta-net layer has no shape"))?;
                    Mixer::Delta(DeltaNet::load(loader, mixer_side, mixer, shape, capacity)?)
                }
            };
            let ffn = match layer.ffn {
                FfnWeights::Dense(ffn) => Ffn::Dense(Dense::load(loader, ffn_side, ffn)?),
                FfnWeights::Experts(ffn) => Ffn::Experts(Box::new(Experts::load(loader, ffn_side, ffn)?)),
            };
            let mixer_norm = loader.constant(mixer_side, &layer.mixer_norm)?;
            let ffn_norm = loader.constant(ffn_side, &layer.ffn_norm)?;
            layers.push(Layer { mixer, mixer_norm, mixer_side, ffn, ffn_norm, ffn_side });
        }
        Ok(Self {
            embedding: (embedding, placement.embedding),
            head,
            hidden: weights.hidden,
            eps: weights.norm_eps,
            rope_frequencies: weights.attention.rope_frequencies,
            final_norm: loader.constant(Side::Device, &weights.final_norm)?,
            layers,
        })
    }

    /// Records every layer for the rows of `batch`, and shows `tap` each layer's output.
    pub fn forward<'a>(
        &self,
        program: &'a mut Program,
        sides: &'a [Scratch],
        batch: Span,
        tokens: impl IntoIterator<Item = u32>,
        mut tap: impl FnMut(&mut Flow, usize),
    ) -> Flow<'a> {
        let positions = program.positions(batch);
        let mut flow = Flow { program, sides, rows: positions.len(), hidden: self.hidden, eps: self.eps };
        for side in [Side::Host, Side::Device] {
            if self.attention_layers().any(|(_, at)| at == side) {
                flow.program.switch(side, None);
                flow.rotate(positions.iter().copied(), &self.rope_frequencies);
            }
        }
        flow.embed(self.embedding, tokens);
        for (index, layer) in self.layers.iter().enumerate() {
            layer.forward(&mut flow, batch);
            tap(&mut flow, index);
        }
        flow
    }

    /// Turns the listed rows of a finished flow into logits.
    pub fn logits(&self, mut flow: Flow, rows: Span, output: Buffer) {
        flow.move_to(Side::Device);
        let normed = flow.norm_rows(self.final_norm, Some(rows), &[self.head]);
        flow.project(self.head, normed, output);
    }

    /// Advances the recurrent states over rows recorded by `forward`. It reads no weight matrix.
    pub fn replay(&self, program: &mut Program, batch: Span) {
        for (layer, side) in self.delta_layers() {
            program.switch(side, None);
            program.push(Op::DeltaReplay { state: layer.state, batch });
        }
    }

    pub fn attention_layers(&self) -> impl Iterator<Item = (&Attention, Side)> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => Some((attention, layer.mixer_side)),
            Mixer::Delta(_) => None,
        })
    }

    pub fn delta_layers(&self) -> impl Iterator<Item = (&DeltaNet, Side)> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Delta(delta) => Some((delta, layer.mixer_side)),
            Mixer::Attention(_) => None,
        })
    }
}
