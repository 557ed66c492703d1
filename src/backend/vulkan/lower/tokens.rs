//! The operations that turn logits into tokens.

use super::batch::Batch;
use super::{LANES, Lowering, arguments, per_item};
use crate::backend::vulkan::kernel::Kernel;
use crate::backend::vulkan::schedule::WORD_WORK;
use crate::backend::vulkan::workspace::Area;
use crate::backend::{Adjust, FORBIDDEN, Forbid, MAX_RANKED, Rank, Score, Select, Spread};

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
        let logits = self.buffer(op.logits);
        let (count, entries) = (entries.len() / 4, self.tabulate(entries));
        self.dispatch(Kernel::Adjust, arguments::Adjust { logits, entries, count }, per_item(count, 6));
    }

    pub(super) fn spread(&mut self, op: &Spread) {
        let (&Spread { width, vocabulary, .. }, rows) = (op, self.pass.words(op.rows));
        let (base, count) = (self.buffer(op.base), rows.len() * vocabulary);
        let arguments = arguments::Spread {
            logits: self.buffer(op.output),
            base,
            bias: op.bias.map_or(base, |bias| self.buffer(bias)),
            places: op.places.map_or(base, |places| self.buffer(places)),
            rows: self.tabulate(rows),
            count,
            width,
            vocabulary,
            has_bias: op.bias.is_some(),
            has_places: op.places.is_some(),
            forbidden: FORBIDDEN,
        };
        self.dispatch(Kernel::Spread, arguments, per_item(count, 4));
    }

    pub(super) fn score(&mut self, op: &Score) {
        let Score { first, count, first_row, rows, width, vocabulary, .. } = *op;
        let [logits, head, ids, hidden] = [op.output, op.table, op.ids, op.input].map(|buffer| self.buffer(buffer));
        let arguments =
            arguments::Score { logits, head, ids, hidden, first, count, first_row, rows, width, vocabulary };
        self.dispatch(Kernel::Score, arguments, per_item(rows * count, 2 * width));
    }

    pub(super) fn forbid(&mut self, op: &Forbid) {
        let (masks, vocabulary) = (self.pass.words(op.masks), op.vocabulary);
        let logits = self.buffer(op.logits);
        let (count, masks) = (masks.len() / op.mask_words() * vocabulary, self.tabulate(masks));
        let arguments = arguments::Mask { logits, masks, count, vocabulary, forbidden: FORBIDDEN };
        self.dispatch(Kernel::Mask, arguments, per_item(count, 4));
    }

    pub(super) fn rank(&mut self, op: &Rank) {
        let &Rank { vocabulary, keep, .. } = op;
        let (words, scratch) = (self.pass.words(op.queries), &self.workspace[Area::Scratch]);
        let (count, slices) = (words.len() / 4, vocabulary.div_ceil(SLICE));
        self.fits("vocabulary", vocabulary, SLICE * MAX_SLICES);
        self.fits("ranked tokens", keep, MAX_RANKED.min(vocabulary));
        self.fits("scratch", rank_query_words(op), scratch.words);
        let logits = self.buffer(op.logits);
        let [ids, values] = [op.ids, op.values].map(|buffer| self.buffer(buffer));
        let (log_sums, partials) = (self.buffer(op.log_sums), scratch.raw);
        let (queries, wave) = (self.tabulate(words), (scratch.words / rank_query_words(op)).max(1));
        let choosing = keep * LANES * LANES;
        for first_query in (0..count).step_by(wave) {
            let count = wave.min(count - first_query);
            let slicing = arguments::RankSlices { logits, partials, queries, first_query, vocabulary, slices, keep };
            self.dispatch(Kernel::RankSlices, slicing, (count * slices, SLICE * WORD_WORK + choosing));
            let merging = arguments::RankMerge {
                logits,
                partials,
                ids,
                values,
                log_sums,
                queries,
                first_query,
                vocabulary,
                slices,
                keep,
            };
            self.dispatch(Kernel::RankMerge, merging, (count, choosing));
        }
    }

    pub(super) fn select(&mut self, op: &Select) {
        let &Select { candidates, rank, batch, .. } = op;
        let (rows, sequences, longest) = (self.pass.rows(batch), batch.len as usize, self.longest_segment(batch));
        self.fits("candidates", candidates, LANES);
        self.loops("the candidate selector", rank.max(longest * 3 * LANES));
        let (scratch, pairs) = (&self.workspace[Area::Scratch], rows * candidates * candidates);
        self.fits("scratch", pairs, scratch.words);
        let (Batch { segments, row_map }, scores) = (self.batch(batch), scratch.raw);
        let scoring = arguments::SelectScores {
            scores,
            values: self.buffer(op.values),
            gate: self.buffer(op.gate),
            anchors: self.buffer(op.anchors),
            predecessors: self.buffer(op.predecessors),
            successors: self.buffer(op.successors),
            segments,
            row_map,
            rows,
            candidates,
            rank,
        };
        self.dispatch(Kernel::SelectScores, scoring, per_item(pairs, rank));
        let (choices, ids) = (self.buffer(op.output), self.buffer(op.ids));
        let walking = arguments::Select { choices, ids, scores, segments, candidates };
        self.dispatch(Kernel::Select, walking, (sequences, longest * LANES * LANES));
    }
}
