//! The buffers that every layer reuses.

use super::loader::{Loader, Use};
use crate::Result;
use crate::backend::{Activations, Buffer, Routing, Side};

/// The widest row that each scratch buffer must hold. Layers widen it as they load.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Widths {
    pub(super) hidden: usize,
    projected: [usize; 4],
    inner: usize,
    pub(super) rotation: usize,
    /// How many tables of rotations there are.
    pub(super) rotations: usize,
    pub(super) layer_inputs: usize,
    pub(super) experts: usize,
    pub(super) chosen_experts: usize,
}

impl Widths {
    /// Makes room for rows of these widths in [`Scratch::projected`] and [`Scratch::inner`].
    pub fn fit(&mut self, projected: [usize; 4], inner: usize) {
        self.projected = std::array::from_fn(|index| self.projected[index].max(projected[index]));
        self.inner = self.inner.max(inner);
    }

    pub(super) fn widest(&self) -> usize {
        self.projected.into_iter().fold(self.hidden.max(self.inner), usize::max)
    }
}

/// One side's scratch.
pub(crate) struct Scratch {
    pub ids: Buffer,
    pub residual: Buffer,
    /// A sublayer's input.
    pub normed: Activations,
    /// The outputs of its input projections.
    pub projected: [Buffer; 4],
    /// The input of its output projection.
    pub inner: Activations,
    /// A sublayer's output, where that is not added to the residual stream at once.
    pub update: Buffer,
    pub(super) rotations: Vec<Buffer>,
    /// The inputs that layers have of their own, side by side.
    pub(super) layer_inputs: Buffer,
    pub routing: Buffer,
}

impl Scratch {
    pub(super) fn new(loader: &mut Loader, side: Side) -> Result<Self> {
        let (widths, rows) = (loader.capacity.widths, loader.capacity.rows);
        let mut words = |words: usize| loader.buffer(side, Use::Scratch, 1, words);
        let [a, b, c, d] = widths.projected.map(|width| words(rows * width));
        Ok(Self {
            ids: words(rows)?,
            residual: words(rows * widths.hidden)?,
            projected: [a?, b?, c?, d?],
            update: words(rows * widths.hidden)?,
            rotations: (0..widths.rotations).map(|_| words(rows * widths.rotation)).collect::<Result<_>>()?,
            layer_inputs: words(rows * widths.layer_inputs)?,
            routing: words(Routing::words(rows, widths.experts, widths.chosen_experts))?,
            normed: activations(loader, side, rows, widths.hidden)?,
            inner: activations(loader, side, rows, widths.inner)?,
        })
    }
}

fn activations(loader: &mut Loader, side: Side, rows: usize, width: usize) -> Result<Activations> {
    let quantized = loader.buffer(side, Use::Scratch, 1, Activations::quantized_bytes(rows, width) / 4)?;
    Ok(Activations { values: loader.buffer(side, Use::Scratch, 1, rows * width)?, quantized: Some(quantized) })
}
