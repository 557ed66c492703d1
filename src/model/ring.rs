//! The outputs of chosen target layers, kept by slot and position until a drafter has taken them in.

use super::loader::{Loader, Use};
use super::{Recorder, SequenceState};
use crate::Result;
use crate::backend::{Buffer, Op, Program, Scatter, Side, Span};

/// The rows that a drafter reads.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tapped {
    EveryRow,
    /// The ring's other rows may hold anything.
    RowsWithLogits,
}

#[derive(Clone)]
pub(crate) struct Ring {
    /// On the main side. A row holds the tapped layers' outputs side by side.
    pub buffer: Buffer,
    layers: Vec<usize>,
    tapped: Tapped,
    rows_per_slot: usize,
    pub(super) width: usize,
}

impl Ring {
    pub(super) fn new(loader: &mut Loader, layers: Vec<usize>, tapped: Tapped, hidden: usize) -> Result<Self> {
        let (slots, rows_per_slot, width) = (loader.capacity.slots, loader.capacity.ring_rows, layers.len() * hidden);
        loader.footprint.ring_width = width;
        let buffer = loader.buffer(Side::MAIN, Use::Ring, 1, slots * rows_per_slot * width)?;
        Ok(Self { buffer, layers, tapped, rows_per_slot, width })
    }

    /// The target's first layers that a pass without logits must run for it.
    pub(super) fn layers_needed(&self) -> usize {
        self.layers.iter().max().filter(|_| self.tapped == Tapped::EveryRow).map_or(0, |last| last + 1)
    }

    pub fn row(&self, state: &SequenceState, position: usize) -> u32 {
        (state.slot() * self.rows_per_slot + position % self.rows_per_slot) as u32
    }

    /// Moves these rows of a tree, which begins at the sequence's position, to their positions.
    pub(super) fn move_path(&self, program: &mut Program, state: &SequenceState, path: &[u32]) {
        for (depth, &row) in path.iter().enumerate().filter(|&(depth, &row)| depth != row as usize) {
            let [from, to] = [row as usize, depth].map(|at| self.row(state, state.position + at) as usize * self.width);
            program.push(Op::Copy { buffer: self.buffer, from, to, len: self.width });
        }
    }

    /// Copies the output of `layer` to the rows in `targets`, if that layer is tapped.
    pub(super) fn capture(&self, recorder: &mut Recorder, layer: usize, targets: Span) {
        let Some(index) = self.layers.iter().position(|&tapped| tapped == layer) else { return };
        let (side, width) = (recorder.program.side(), recorder.hidden);
        recorder.move_to(Side::MAIN);
        let (input, stride, offset) = (recorder.scratch().residual, self.layers.len() * width, index * width);
        recorder.push(Op::Scatter(Scatter { input, width, targets, stride, offset, output: self.buffer }));
        // A layer elsewhere still has its output there, so nothing comes back and nobody waits.
        recorder.program.switch(side, None);
    }
}
