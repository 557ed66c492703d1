//! Two convolutions along a drafter's block, around a sublayer.

use super::{Loader, Recorder, Scratch, floats, input_for};
use crate::Result;
use crate::backend::{self, Activations, Buffer, Op, Side, Span, Weights};
use crate::weights::BlockConvWeights;

#[derive(Clone, Copy)]
pub(super) struct BlockConv {
    taps: usize,
    group_size: usize,
    base: Buffer,
    projection: Weights,
}

impl BlockConv {
    pub fn load(loader: &mut Loader, side: Side, weights: BlockConvWeights) -> Result<Self> {
        let BlockConvWeights { taps, group_size, base, projection } = weights;
        loader.footprint.widths.fit([0, 0, 0, projection.rows], projection.cols);
        Ok(Self { taps, group_size, base: loader.constant(side, &base)?, projection: loader.matrix(side, projection)? })
    }

    /// Norms the residual stream, and convolves it for `readers`. Both convolutions take their taps from the normed rows.
    pub fn before(&self, recorder: &mut Recorder, norm: Buffer, readers: &[Weights], batch: Span) -> Activations {
        let Scratch { projected: [.., delta], inner, .. } = *recorder.scratch();
        let (normed, convolved) = (recorder.norm(norm, &[self.projection]), input_for(inner, readers));
        recorder.project(self.projection, normed, delta);
        self.record(recorder, 0, normed.values, convolved, batch);
        convolved
    }

    /// Convolves the sublayer's `update`, and adds it to the residual stream.
    pub fn after(&self, recorder: &mut Recorder, update: Buffer, batch: Span) {
        self.record(recorder, 1, update, floats(recorder.scratch().residual), batch);
    }

    fn record(&self, recorder: &mut Recorder, side: usize, input: Buffer, output: Activations, batch: Span) {
        let (Self { taps, group_size, base, .. }, width) = (*self, recorder.hidden);
        let (delta, accumulate) = (recorder.scratch().projected[3], side == 1);
        let conv = backend::BlockConv { input, base, delta, side, taps, group_size, width, batch, accumulate, output };
        recorder.push(Op::BlockConv(conv));
    }
}
