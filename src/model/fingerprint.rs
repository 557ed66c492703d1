//! Hashes a model's maths by what it records for sample rows. So the hash takes in the whole config, whatever the
//! family, and where each layer runs. The program is not meant to run.

use std::hash::{Hash, Hasher};

use super::pages::PageTable;
use super::{Input, MAX_BLOCK, Model, PlacedImage, SequenceState};
use crate::Result;
use crate::backend::{Op, PAGE};
use crate::weights::Grid;

/// So far in that every scaling by position applies.
const FAR_POSITION: usize = 1 << 20;
/// A drafter's row has the same place in every ring only within the first block.
const NEAR_POSITION: usize = MAX_BLOCK - 1;

impl Model {
    /// Records two rows of the target. Returns the sequence of the second, which a drafter has yet to take in.
    pub fn record_sample_rows(&mut self) -> Result<SequenceState> {
        let [mut far, mut near] = [(FAR_POSITION, false), (NEAR_POSITION, true)].map(|(position, with_drafter)| {
            let table = || PageTable::of(vec![0; position / PAGE + 1]);
            let mut state = SequenceState { pages: table(), window_pages: table(), ..self.open(0, with_drafter) };
            state.move_to(position);
            state
        });
        // The far row lies in an image, at a row and a column that differ.
        let grid = Grid { rows: 1 << 10, cols: 1 << 11 };
        far.images.all.push(PlacedImage { start: FAR_POSITION - grid.cols * 100 - 900, grid, embeddings: None });
        for state in [&mut far, &mut near] {
            self.record_forward(&mut [Input::certain(state, &[0], 1)])?;
        }
        Ok(SequenceState { position: NEAR_POSITION + 1, ..near })
    }

    /// Adds the layout of blocks and all that has been recorded to `hasher`, and forgets the program.
    pub fn hash_recorded(&mut self, hasher: &mut impl Hasher) {
        for (side, ops, _) in self.program.runs() {
            for mut op in ops.iter().copied() {
                // The length of the context changes no bits.
                match &mut op {
                    Op::StoreKv(store) => store.cache.max_positions = 0,
                    Op::Attention(attention) => attention.cache.max_positions = 0,
                    _ => {}
                }
                format!("{side:?} {op:?}").hash(hasher);
            }
        }
        (&self.program.words, self.block_layout()).hash(hasher);
        self.program.clear();
    }
}
