//! A decoder-only network. Plain decoding, verification and prefill are all its one `forward`.

use super::attention::{Attention, Mask};
use super::delta::DeltaNet;
use super::ffn::{Dense, Experts};
use super::loader::Loader;
use super::recorder::Recorder;
use super::scratch::Scratch;
use super::{LayerSides, Placement};
use crate::Result;
use crate::backend::{Buffer, Op, Program, Side, Span, Weights};
use crate::error::error;
use crate::weights::{AttentionShape, DeltaShape, FfnWeights, LayerWeights, MixerWeights, TargetWeights};

pub(crate) struct Network {
    pub embedding: (Weights, Side),
    pub head: Weights,
    pub hidden: usize,
    eps: f32,
    rope_frequencies: Vec<f32>,
    pub final_norm: Buffer,
    layers: Vec<Layer>,
}

pub(crate) struct Layer {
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
    /// With a `window`, an attention layer slides.
    pub fn load(
        loader: &mut Loader,
        weights: LayerWeights,
        LayerSides { mixer: mixer_side, ffn: ffn_side }: LayerSides,
        (attention, delta): (&AttentionShape, Option<DeltaShape>),
        window: Option<usize>,
    ) -> Result<Self> {
        let mixer = match weights.mixer {
            MixerWeights::Attention(mixer) => Mixer::Attention(Attention::load(
                loader,
                mixer_side,
                mixer,
                attention,
                Mask { causal: true, window, anchored: false },
            )?),
            MixerWeights::Delta(mixer) => {
                let shape = delta.ok_or_else(|| error!(Internal, "a delta-net layer has no shape"))?;
                Mixer::Delta(DeltaNet::load(loader, mixer_side, mixer, shape)?)
            }
        };
        let ffn = match weights.ffn {
            FfnWeights::Dense(ffn) => Ffn::Dense(Dense::load(loader, ffn_side, ffn)?),
            FfnWeights::Experts(ffn) => Ffn::Experts(Box::new(Experts::load(loader, ffn_side, ffn)?)),
        };
        let mixer_norm = loader.constant(mixer_side, &weights.mixer_norm)?;
        let ffn_norm = loader.constant(ffn_side, &weights.ffn_norm)?;
        Ok(Self { mixer, mixer_norm, mixer_side, ffn, ffn_norm, ffn_side })
    }

    /// For an attention layer whose output nobody reads: caches the rows' keys and values, and does nothing else.
    pub fn remember(&self, recorder: &mut Recorder, batch: Span) {
        if let Mixer::Attention(attention) = &self.mixer {
            let normed = recorder.norm(self.mixer_norm, &attention.inputs);
            attention.remember(recorder, normed, batch);
        }
    }

    pub fn forward(&self, recorder: &mut Recorder, batch: Span) {
        recorder.move_to(self.mixer_side);
        let update = match &self.mixer {
            Mixer::Attention(attention) => {
                let normed = recorder.norm(self.mixer_norm, &attention.inputs);
                attention.forward(recorder, normed, batch)
            }
            Mixer::Delta(delta) => {
                let normed = recorder.norm(self.mixer_norm, &delta.inputs);
                delta.forward(recorder, normed, batch)
            }
        };
        recorder.add(update);

        recorder.move_to(self.ffn_side);
        match &self.ffn {
            Ffn::Dense(dense) => {
                let normed = recorder.norm(self.ffn_norm, &dense.inputs);
                let update = dense.forward(recorder, normed);
                recorder.add(update);
            }
            Ffn::Experts(experts) => {
                let normed = recorder.norm(self.ffn_norm, &experts.inputs());
                experts.add(recorder, normed);
            }
        }
    }
}

impl Network {
    /// With a `window`, every attention layer slides.
    pub fn load(
        loader: &mut Loader,
        weights: TargetWeights,
        placement: &Placement,
        window: Option<usize>,
    ) -> Result<Self> {
        loader.footprint.widths.hidden = loader.footprint.widths.hidden.max(weights.hidden);
        let embedding = loader.matrix(placement.embedding, weights.embedding)?;
        let head = weights.head.map_or(Ok(embedding), |head| loader.matrix(Side::MAIN, head))?;
        let mut layers = Vec::new();
        for (layer, &sides) in weights.layers.into_iter().zip(&placement.layers) {
            layers.push(Layer::load(loader, layer, sides, (&weights.attention, weights.delta), window)?);
        }
        Ok(Self {
            embedding: (embedding, placement.embedding),
            head,
            hidden: weights.hidden,
            eps: weights.norm_eps,
            rope_frequencies: weights.attention.rope_frequencies,
            final_norm: loader.constant(Side::MAIN, &weights.final_norm)?,
            layers,
        })
    }

    /// Starts a pass over `batch`. The caller embeds its tokens next.
    pub fn begin<'a>(&self, program: &'a mut Program, sides: &'a [Scratch], batch: Span) -> Recorder<'a> {
        let mut recorder = Recorder::new(program, sides, batch, self.hidden, self.eps);
        for side in (0..sides.len()).rev().map(Side) {
            let attends_there = |layer: &Layer| layer.mixer_side == side && matches!(layer.mixer, Mixer::Attention(_));
            if self.layers.iter().any(attends_there) {
                recorder.program.switch(side, None);
                recorder.rotate(batch, &self.rope_frequencies);
            }
        }
        recorder
    }

    /// Records every layer, and shows `tap` each layer's output.
    pub fn forward(&self, recorder: &mut Recorder, batch: Span, mut tap: impl FnMut(&mut Recorder, usize)) {
        for (index, layer) in self.layers.iter().enumerate() {
            layer.forward(recorder, batch);
            tap(recorder, index);
        }
    }

    /// Turns the listed rows of the last layer's output into logits.
    pub fn logits(&self, recorder: &mut Recorder, rows: Span, head: Weights, output: Buffer) {
        recorder.move_to(Side::MAIN);
        let normed = recorder.norm_rows(self.final_norm, Some(rows), &[head]);
        recorder.project(head, normed, output);
    }

    /// Advances the recurrent states over rows recorded by `forward`. It reads no weight matrix.
    pub(super) fn replay(&self, program: &mut Program, batch: Span) {
        for (layer, side) in self.delta_layers() {
            program.switch(side, None);
            program.push(Op::DeltaReplay { state: layer.state, batch });
        }
    }

    /// Moves the keys and values of the kept rows of trees to their positions.
    pub(super) fn move_kv(&self, program: &mut Program, batch: Span) {
        for layer in &self.layers {
            if let Mixer::Attention(attention) = &layer.mixer {
                program.switch(layer.mixer_side, None);
                program.push(Op::MoveKv { cache: attention.cache, batch });
            }
        }
    }

    pub fn is_recurrent(&self) -> bool {
        self.delta_layers().next().is_some()
    }

    pub(super) fn delta_layers(&self) -> impl Iterator<Item = (&DeltaNet, Side)> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Delta(delta) => Some((delta, layer.mixer_side)),
            Mixer::Attention(_) => None,
        })
    }
}
