//! The operations that turn logits into tokens.

use super::{LANES, Lowering, extent, per_item, reads, writes};
use crate::backend::vulkan::kernel::Kernel;
use crate::backend::vulkan::schedule::WORD_WORK;
use crate::backend::vulkan::workspace::Area;
use crate::backend::{Adjust, MAX_RANKED, Rank, Select};

/// As in `rank.glsl`.
const SLICE: usize = 2048;
const MAX_SLICES: usize = 1024;

/// The partial results of one query.
pub fn rank_query_words(op: &Rank) -> usize {
    op.vocabulary.div_ceil(SLICE) * 2 * (op.keep + 1)
}

impl Lowering<'_> {
    pub(super) fn adjust(&mut self, op: &Adjust) {
        let entries = self.pass.words(op.entries);
        let logits = self.output(op.logits, extent(entries.iter().step_by(4).copied()));
        let parameters = [self.tabulate(entries), entries.len() / 4];
        self.dispatch(Kernel::Adjust, &[logits], &parameters, per_item(entries.len() / 4, 6));
    }

    pub(super) fn rank(&mut self, op: &Rank) {
        let (words, scratch) = (self.pass.words(op.queries), &self.workspace[Area::Scratch]);
        let (count, slices) = (words.len() / 4, op.vocabulary.div_ceil(SLICE));
        self.fits("vocabulary", op.vocabulary, SLICE * MAX_SLICES);
        self.fits("ranked tokens", op.keep, MAX_RANKED.min(op.vocabulary));
        self.fits("scratch", rank_query_words(op), scratch.words);
        let logits = self.input(op.logits, extent(words.iter().step_by(4).copied()) * op.vocabulary);
        let merged = [
            logits.clone(),
            reads(scratch),
            self.output(op.ids, count * op.keep),
            self.output(op.values, count * op.keep),
            self.output(op.log_sums, count),
        ];
        let (queries, wave) = (self.tabulate(words), (scratch.words / rank_query_words(op)).max(1));
        let choosing = op.keep * LANES * LANES;
        for first_query in (0..count).step_by(wave) {
            let (count, parameters) =
                (wave.min(count - first_query), [queries, first_query, op.vocabulary, slices, op.keep]);
            let slicing = (count * slices, SLICE * WORD_WORK + choosing);
            self.dispatch(Kernel::RankSlices, &[logits.clone(), writes(scratch)], &parameters, slicing);
            self.dispatch(Kernel::RankMerge, &merged, &parameters, (count, choosing));
        }
    }

    pub(super) fn select(&mut self, op: &Select) {
        let (rows, sequences, longest) =
            (self.pass.rows(op.batch), op.batch.len as usize, self.longest_segment(op.batch));
        self.fits("candidates", op.candidates, LANES);
        self.loops("the candidate selector", longest * (op.rank + 3 * LANES));
        let buffers = [
            self.output(op.output, 2 * rows),
            self.input(op.ids, rows * op.candidates),
            self.input(op.values, rows * op.candidates),
            self.input(op.gate, rows * op.rank),
            self.input(op.anchors, sequences * op.rank),
            self.input(op.predecessors, rows * op.candidates * op.rank),
            self.input(op.successors, rows * op.candidates * op.rank),
        ];
        let parameters = [self.batch(op.batch).segments, op.candidates, op.rank];
        self.dispatch(Kernel::Select, &buffers, &parameters, (sequences, longest * LANES * op.rank * WORD_WORK));
    }
}
