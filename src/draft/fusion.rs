//! The input of a drafter that goes on from a hidden state: one matrix over a token's embedding and the state before it.

use crate::Result;
use crate::backend::{Buffer, Side, Weights};
use crate::model::{Embedding, Loader, Recorder, Scratch, Tokens, floats, input_for};
use crate::weights::Matrix;

pub(super) struct Fusion {
    embedding: Embedding,
    /// For the embedding, and for the state.
    norms: [Option<Buffer>; 2],
    matrix: Weights,
}

impl Fusion {
    pub fn load(loader: &mut Loader, embedding: Embedding, norms: [Option<Buffer>; 2], matrix: Matrix) -> Result<Self> {
        loader.footprint.widths.fit([matrix.cols, 0, 0, 0], matrix.cols);
        Ok(Self { embedding, norms, matrix: loader.matrix(Side::MAIN, matrix)? })
    }

    /// Starts the residual stream from each row's token, and from the listed rows of `states`.
    pub fn record(&self, recorder: &mut Recorder, tokens: Tokens, states: Buffer, state_rows: Vec<u32>) {
        let Scratch { residual, normed, projected: [pairs, ..], inner, .. } = *recorder.scratch();
        let (rows, width, normed) = (recorder.rows as u32, self.matrix.shape.cols / 2, floats(normed.values));
        // A pair is two rows of the target's width: the token's, then the state's.
        recorder.embed(self.embedding, tokens);
        recorder.gather(residual, (0..rows).collect(), self.norms[0], width, normed);
        recorder.scatter(normed.values, width, (0..rows).map(|row| 2 * row).collect(), pairs);
        recorder.gather(states, state_rows, self.norms[1], width, normed);
        recorder.scatter(normed.values, width, (0..rows).map(|row| 2 * row + 1).collect(), pairs);
        let input = input_for(inner, &[self.matrix]);
        recorder.gather(pairs, (0..rows).collect(), None, 2 * width, input);
        recorder.project(self.matrix, input, residual);
    }
}
