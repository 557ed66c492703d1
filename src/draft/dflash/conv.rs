//! DFlash2's two convolutions along the block, around a sublayer.

use super::SIDE;
use crate::Result;
use crate::backend::{self, Activations, Buffer, Op, Span, Weights};
use crate::model::{Loader, Recorder, Scratch, Update, input_for};
use crate::weights::BlockConvWeights;

#[derive(Clone, Copy)]
pub(super) struct BlockConv {
    taps: usize,
    group_size: usize,
    base: Buffer,
    projection: Weights,
}

impl BlockConv {
    pub fn load(loader: &mut Loader, weights: BlockConvWeights) -> Result<Self> {
        let BlockConvWeights { taps, group_size, base, projection } = weights;
        loader.footprint.widths.fit([0, 0, 0, projection.rows], projection.cols);
        Ok(Self { taps, group_size, base: loader.constant(SIDE, &base)?, projection: loader.matrix(SIDE, projection)? })
    }

    /// `x += conv(inner(conv(norm(x))))`. Both convolutions take their taps from the unconvolved input.
    pub fn around(
        &self,
        recorder: &mut Recorder,
        norm: Buffer,
        inputs: &[Weights],
        batch: Span,
        inner: impl FnOnce(&mut Recorder, Activations) -> Update,
    ) {
        let Scratch { projected: [.., delta], inner: spare, update, residual, .. } = *recorder.scratch();
        let (Self { taps, group_size, base, .. }, width) = (*self, recorder.hidden);
        let conv = |input, side, output| {
            let accumulate = side == 1;
            Op::BlockConv(backend::BlockConv {
                input,
                base,
                delta,
                side,
                taps,
                group_size,
                width,
                batch,
                accumulate,
                output,
            })
        };
        let normed = recorder.norm(norm, &[self.projection]);
        recorder.project(self.projection, normed, delta);
        let convolved = input_for(spare, inputs);
        recorder.push(conv(normed.values, 0, convolved));
        let Update { weights, input } = inner(recorder, convolved);
        recorder.project(weights, input, update);
        recorder.push(conv(update, 1, Activations { values: residual, quantized: None }));
    }
}
