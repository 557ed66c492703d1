//! DFlash2's selector, which chooses among each row's leading tokens in view of the draft before it.

use super::SIDE;
use crate::Result;
use crate::backend::{Activations, Buffer, Embed, Op, Segment, Select, Ticket, Weights};
use crate::draft::Ask;
use crate::model::{Batch, Loader, Logits, Query, Recorder, TopK, Use};
use crate::weights::SelectorWeights;

pub(super) struct Selector {
    pub gate: Weights,
    predecessor: Weights,
    successor: Weights,
    candidates: TopK,
    gates: Buffer,
    anchors: Buffer,
    predecessors: Buffer,
    successors: Buffer,
    chosen: Buffer,
}

impl Selector {
    pub fn load(loader: &mut Loader, weights: SelectorWeights) -> Result<Self> {
        let (slots, rows, rank) = (loader.capacity.slots, loader.capacity.logit_rows, weights.gate.rows);
        let mut words = |words: usize| loader.buffer(SIDE, Use::Scratch, 1, words);
        Ok(Self {
            gates: words(rows * rank)?,
            anchors: words(slots * rank)?,
            predecessors: words(rows * weights.candidates * rank)?,
            successors: words(rows * weights.candidates * rank)?,
            chosen: words(2 * rows)?,
            candidates: TopK::new(loader, rows, weights.candidates)?,
            gate: loader.matrix(SIDE, weights.gate)?,
            predecessor: loader.matrix(SIDE, weights.predecessor)?,
            successor: loader.matrix(SIDE, weights.successor)?,
        })
    }

    /// Chooses a draft for each row of the recorder, and reads back two words for each: the id and its probability.
    pub fn walk(&self, recorder: &mut Recorder, normed: Activations, logits: Logits, asks: &[Ask]) -> Ticket {
        let Self { gates, anchors, predecessors, successors, chosen, .. } = *self;
        let (rows, TopK { keep: candidates, ids, values, .. }) = (recorder.rows, self.candidates);
        recorder.project(self.gate, normed, gates);
        let queries: Vec<_> = (0..rows).map(Query::greedy).collect();
        logits.rank(recorder.program, self.candidates, &queries);

        let anchor_ids = recorder.scratch().ids;
        recorder.program.write(anchor_ids, asks.iter().map(Ask::anchor));
        recorder.push(Op::Embed(Embed { table: self.predecessor, ids: anchor_ids, rows: asks.len(), output: anchors }));
        for (table, output) in [(self.predecessor, predecessors), (self.successor, successors)] {
            recorder.push(Op::Embed(Embed { table, ids, rows: rows * candidates, output }));
        }

        let mut batch = Batch::default();
        for ask in asks {
            batch.add(recorder.program, &[], Segment { rows: ask.depth as u32, ..Segment::default() });
        }
        let (batch, rank) = (batch.finish(recorder.program), self.gate.shape.rows);
        let select = Select {
            ids,
            values,
            candidates,
            rank,
            gate: gates,
            anchors,
            predecessors,
            successors,
            batch,
            output: chosen,
        };
        recorder.push(Op::Select(select));
        recorder.program.read(chosen, 0, 0, 2 * rows)
    }
}
