//! Lets tests read a sequence's memory, and fill with NaN what no result may depend on.

use super::store::{Entry, Region};
use super::{Model, SequenceState};
use crate::backend::{Buffer, Op, PAGE, Side};

/// NaN as an f32, and twice as an f16.
const NAN: u32 = 0x7fff_7fff;

impl Model {
    /// Reads back the sequence's recurrent states, conv windows and whole KV pages.
    pub fn read_state(&mut self, state: &SequenceState) {
        let whole_pages = &state.pages.pages[..state.position / PAGE];
        for (kind, entries) in [(Entry::State, &[state.slot][..]), (Entry::Page, whole_pages)] {
            for &Region { buffer, side, parts, words, .. } in self.store.regions_of(kind) {
                self.program.switch(side, None);
                for (&entry, part) in entries.iter().flat_map(|entry| (0..parts).map(move |part| (entry, part))) {
                    self.program.read(buffer, part, entry as usize * words, words);
                }
            }
        }
        self.program.switch(Side::MAIN, None);
    }

    /// Reads back the ring's rows that a drafter has yet to take in.
    pub fn read_ring(&mut self, state: &SequenceState) {
        let Some(ring) = &self.ring else { return };
        for position in state.drafter_backlog() {
            self.program.read(ring.buffer, 0, ring.row(state, position) as usize * ring.width, ring.width);
        }
    }

    /// Scratch and rollback records. What has been recorded so far still runs first.
    pub fn poison_scratch(&mut self) {
        let mut buffers = vec![(Side::MAIN, self.logits.buffer)];
        for (side, scratch) in self.scratch.iter().enumerate() {
            let activations = [scratch.normed, scratch.inner]
                .into_iter()
                .flat_map(|rows| rows.quantized.into_iter().chain([rows.values]));
            let others = [scratch.residual, scratch.update, scratch.layer_inputs, scratch.routing];
            let others = others.into_iter().chain(scratch.rotations.iter().copied());
            buffers.extend(activations.chain(others).chain(scratch.projected).map(|buffer| (Side(side), buffer)));
        }
        buffers.extend(self.target.stack.delta_layers().map(|(layer, side)| (side, layer.state.record)));
        self.poison(buffers);
    }

    /// Scratch, states and caches, while no sequence is open.
    pub fn poison_memory(&mut self) {
        self.poison_scratch();
        let ring = self.ring.iter().map(|ring| (Side::MAIN, ring.buffer));
        self.poison(self.store.regions.iter().map(|region| (region.side, region.buffer)).chain(ring).collect());
    }

    fn poison(&mut self, buffers: Vec<(Side, Buffer)>) {
        for (side, buffer) in buffers {
            self.program.switch(side, None);
            self.program.push(Op::Fill { buffer, word: NAN });
        }
        self.program.switch(Side::MAIN, None);
    }
}
