//! Decoder layers in a row. The target and every drafter that has layers are one of these, with something at each end.

use super::LayerSides;
use super::attention::Attention;
use super::batch::Spans;
use super::delta::DeltaNet;
use super::layer::Layer;
use super::loader::Loader;
use super::recorder::Recorder;
use super::rotations::Rotations;
use super::scratch::Scratch;
use crate::Result;
use crate::backend::{Buffer, Op, Program, Side, Span};
use crate::weights::{KvWeights, LayerWeights};

pub(crate) struct Stack {
    pub hidden: usize,
    eps: f32,
    layers: Vec<Layer>,
    rotations: Rotations,
}

impl Stack {
    pub fn new(loader: &mut Loader, hidden: usize, eps: f32) -> Self {
        loader.footprint.widths.hidden = loader.footprint.widths.hidden.max(hidden);
        Self { hidden, eps, layers: Vec::new(), rotations: Rotations::default() }
    }

    /// A drafter's layers, on the main side.
    pub fn on_main(loader: &mut Loader, layers: Vec<LayerWeights>, hidden: usize, eps: f32) -> Result<Self> {
        let mut stack = Self::new(loader, hidden, eps);
        layers.into_iter().try_for_each(|layer| stack.push(loader, layer, LayerSides::both(Side::MAIN), None))?;
        Ok(stack)
    }

    /// Loads one more layer. If it has no keys of its own, it reads those of a layer of `lender`, or else of this stack.
    pub fn push(
        &mut self,
        loader: &mut Loader,
        weights: LayerWeights,
        sides: LayerSides,
        lender: Option<&Self>,
    ) -> Result<()> {
        let owners = lender.map_or(&self.layers, |lender| &lender.layers);
        let kv_owner = match weights.attention().map(|attention| &attention.kv) {
            Some(&KvWeights::Of(layer)) => owners.get(layer).and_then(Layer::attention),
            _ => None,
        };
        let layer = Layer::load(loader, weights, sides, &mut self.rotations, kv_owner)?;
        self.layers.push(layer);
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.layers.len()
    }

    /// The first layers, up to the last that keeps something of its rows. Only logits need the others.
    pub fn remembering_layers(&self) -> usize {
        let remembers = |layer: &Layer| layer.attention().is_none_or(|attention| attention.own_cache().is_some());
        self.layers.iter().rposition(remembers).map_or(0, |last| last + 1)
    }

    /// Starts a pass over rows at the positions of `batch`. The caller starts the residual stream next.
    pub fn begin<'a>(&self, program: &'a mut Program, sides: &'a [Scratch], batch: Spans) -> Recorder<'a> {
        self.rotations.write(program, sides, batch);
        let rows = program.rows(batch.full);
        self.recorder(program, sides, rows)
    }

    /// For work on so many rows that runs no layer.
    pub fn recorder<'a>(&self, program: &'a mut Program, sides: &'a [Scratch], rows: usize) -> Recorder<'a> {
        Recorder { program, sides, rows, hidden: self.hidden, eps: self.eps }
    }

    pub fn forward(&self, recorder: &mut Recorder, spans: Spans) {
        self.forward_first(recorder, spans, self.len(), |_, _| {});
    }

    /// Records so many `layers`, and shows `tap` each one's output.
    pub(super) fn forward_first(
        &self,
        recorder: &mut Recorder,
        spans: Spans,
        layers: usize,
        mut tap: impl FnMut(&mut Recorder, usize),
    ) {
        for (index, layer) in self.layers[..layers].iter().enumerate() {
            layer.forward(recorder, spans, (index, self.len()));
            tap(recorder, index);
        }
    }

    /// Caches the keys and values that the residual stream gives each layer, and does nothing else. With a `norm`, all
    /// layers take that in place of their own.
    pub fn remember(&self, recorder: &mut Recorder, spans: Spans, norm: Option<Buffer>) {
        let Some(norm) = norm else { return self.layers.iter().for_each(|layer| layer.remember(recorder, spans)) };
        let normed = recorder.norm(norm, &self.attention_layers().flat_map(Attention::inputs).collect::<Vec<_>>());
        self.attention_layers().for_each(|attention| attention.remember(recorder, normed, spans));
    }

    /// Advances the recurrent states over rows recorded by `forward`. It reads no weight matrix.
    pub(super) fn replay(&self, program: &mut Program, batch: Span) {
        for (layer, side) in self.delta_layers() {
            program.switch(side, None);
            program.push(Op::DeltaReplay { state: layer.state, batch });
        }
    }

    /// Moves the keys and values of the kept rows of trees to their positions.
    pub(super) fn move_kv(&self, program: &mut Program, spans: Spans) {
        for attention in self.attention_layers() {
            if let Some(cache) = attention.own_cache() {
                program.switch(attention.side, None);
                program.push(Op::MoveKv { cache, batch: attention.batch(spans) });
            }
        }
    }

    pub fn is_recurrent(&self) -> bool {
        self.delta_layers().next().is_some()
    }

    fn attention_layers(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(Layer::attention)
    }

    pub(super) fn delta_layers(&self) -> impl Iterator<Item = (&DeltaNet, Side)> {
        self.layers.iter().filter_map(Layer::delta_net)
    }
}
