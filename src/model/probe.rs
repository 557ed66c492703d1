//! Lets tests read a sequence's memory, and fill with NaN what no result may depend on.

use super::{Model, Sequence};
use crate::backend::{Buffer, DeltaState, Op, PAGE};

/// NaN as an f32, and twice as an f16.
const NAN: u32 = 0x7fff_7fff;

impl Model {
    /// Reads back the sequence's recurrent states, conv windows and whole KV pages.
    pub fn read_state(&mut self, sequence: &Sequence) {
        let mut read = |buffer, parts, entry: u32, len| {
            (0..parts).for_each(|part| self.program.push(Op::Read { buffer, part, offset: entry as usize * len, len }));
        };
        for (layer, _) in self.target.delta_layers() {
            let DeltaState { shape, matrices, windows, .. } = layer.state;
            read(matrices, shape.value_heads, sequence.slot, DeltaState::matrix_words(shape));
            read(windows, 1, sequence.slot, DeltaState::window_words(shape));
        }
        for cache in self.target.attention_layers().map(|(layer, _)| layer.cache) {
            for &page in &sequence.pages.pages[..sequence.position / PAGE] {
                for buffer in [cache.keys, cache.values] {
                    read(buffer, cache.kv_heads, page, cache.format.page_words(cache.head_dim));
                }
            }
        }
    }

    /// Scratch and rollback records. What has been recorded so far still runs first.
    pub fn poison_scratch(&mut self) {
        let scratch = &self.scratch[0];
        let activations = [scratch.normed, scratch.inner]
            .into_iter()
            .flat_map(|rows| rows.quantized.into_iter().chain([rows.values]));
        let others = [scratch.residual, scratch.update, scratch.rotation, scratch.routing, self.logits.buffer];
        let records = self.target.delta_layers().map(|(layer, _)| layer.state.record);
        self.poison(activations.chain(others).chain(scratch.projected).chain(records).collect());
    }

    /// Scratch, states and caches, while no sequence is open.
    pub fn poison_memory(&mut self) {
        self.poison_scratch();
        let drafter = self.drafter.iter().flat_map(|drafter| drafter.attention_layers());
        let attention = self.target.attention_layers().map(|(layer, _)| layer).chain(drafter);
        let states = self.target.delta_layers().flat_map(|(layer, _)| [layer.state.matrices, layer.state.windows]);
        self.poison(attention.flat_map(|layer| [layer.cache.keys, layer.cache.values]).chain(states).collect());
    }

    fn poison(&mut self, buffers: Vec<Buffer>) {
        buffers.into_iter().for_each(|buffer| self.program.push(Op::Fill { buffer, word: NAN }));
    }
}
