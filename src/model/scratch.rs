//! The buffers that every layer reuses.

use super::loader::{Loader, Use};
use crate::Result;
use crate::backend::{Activations, Buffer, Routing, Side};
use crate::weights::{AttentionWeights, DenseWeights, DrafterWeights, FfnWeights, MixerWeights, TargetWeights};

/// The widest row that each scratch buffer must hold.
#[derive(Default)]
pub(super) struct Widths {
    hidden: usize,
    projected: [usize; 4],
    inner: usize,
    rotation: usize,
    /// The most experts, and the most chosen.
    routing: (usize, usize),
}

impl Widths {
    pub fn of(target: &TargetWeights, drafter: Option<&DrafterWeights>) -> Self {
        let rotation = 2 * target.attention.rope_frequencies.len();
        let mut widths = Self { hidden: target.hidden, rotation, ..Self::default() };
        for layer in &target.layers {
            match &layer.mixer {
                MixerWeights::Attention(mixer) => widths.fit_attention(mixer),
                MixerWeights::Delta(mixer) => {
                    widths.fit([mixer.qkv.rows, mixer.gate.rows, mixer.alpha.rows, mixer.beta.rows], mixer.output.cols);
                }
            }
            match &layer.ffn {
                FfnWeights::Dense(ffn) => widths.fit_dense(ffn),
                FfnWeights::Experts(ffn) => {
                    let inner = ffn.chosen * ffn.gate[0].rows;
                    widths.fit([inner, inner, ffn.chosen * target.hidden, ffn.router.rows], inner);
                    widths.fit_dense(&ffn.shared);
                    widths.routing = (widths.routing.0.max(ffn.router.rows), widths.routing.1.max(ffn.chosen));
                }
            }
        }
        if let Some(drafter) = drafter {
            widths.rotation = rotation.max(2 * drafter.attention.rope_frequencies.len());
            widths.fit([0; 4], drafter.fusion.cols);
            for layer in &drafter.layers {
                widths.fit_attention(&layer.attention);
                widths.fit_dense(&layer.ffn);
                for conv in layer.convs.iter().flatten() {
                    widths.fit([0, 0, 0, conv.projection.rows], drafter.hidden);
                }
            }
        }
        widths
    }

    fn fit(&mut self, projected: [usize; 4], inner: usize) {
        self.projected = std::array::from_fn(|index| self.projected[index].max(projected[index]));
        self.inner = self.inner.max(inner);
    }

    fn fit_attention(&mut self, mixer: &AttentionWeights) {
        self.fit([mixer.query.rows, mixer.key.rows, mixer.value.rows, 0], mixer.output.cols);
    }

    fn fit_dense(&mut self, ffn: &DenseWeights) {
        self.fit([ffn.gate.rows, ffn.up.rows, 0, 0], ffn.down.cols);
    }

    pub fn widest(&self) -> usize {
        self.projected.into_iter().fold(self.hidden.max(self.inner), usize::max)
    }
}

/// One side's scratch.
pub(super) struct Scratch {
    pub ids: Buffer,
    pub residual: Buffer,
    /// A sublayer's input.
    pub normed: Activations,
    /// The outputs of its input projections.
    pub projected: [Buffer; 4],
    /// The input of its output projection.
    pub inner: Activations,
    /// Its output, where that is not added to the residual stream at once.
    pub update: Buffer,
    pub rotation: Buffer,
    pub routing: Buffer,
}

impl Scratch {
    pub fn new(loader: &mut Loader, side: Side, widths: &Widths, rows: usize) -> Result<Self> {
        let mut words = |words: usize| loader.buffer(side, Use::Scratch, 1, words);
        let [a, b, c, d] = widths.projected.map(|width| words(rows * width));
        Ok(Self {
            ids: words(rows)?,
            residual: words(rows * widths.hidden)?,
            projected: [a?, b?, c?, d?],
            update: words(rows * widths.hidden)?,
            rotation: words(rows * widths.rotation)?,
            routing: words(Routing::words(rows, widths.routing.0, widths.routing.1))?,
            normed: activations(loader, side, rows, widths.hidden)?,
            inner: activations(loader, side, rows, widths.inner)?,
        })
    }
}

fn activations(loader: &mut Loader, side: Side, rows: usize, width: usize) -> Result<Activations> {
    let quantized = loader.buffer(side, Use::Scratch, 1, Activations::quantized_bytes(rows, width) / 4)?;
    Ok(Activations { values: loader.buffer(side, Use::Scratch, 1, rows * width)?, quantized: Some(quantized) })
}
