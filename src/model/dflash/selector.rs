//! DFlash2's selector, which chooses among each row's leading tokens in view of the draft before it.

use super::{Block, SIDE};
use crate::Result;
use crate::backend::{Activations, Buffer, Embed, Op, Segment, Select, Weights};
use crate::model::flow::Flow;
use crate::model::loader::{Loader, Use};
use crate::model::logits::Logits;
use crate::model::pages::PageTable;
use crate::model::sequence::Batch;
use crate::model::{Capacity, Query, Ranking};
use crate::weights::SelectorWeights;

pub(super) struct Selector {
    pub gate: Weights,
    predecessor: Weights,
    successor: Weights,
    candidates: Ranking,
    gates: Buffer,
    anchors: Buffer,
    predecessors: Buffer,
    successors: Buffer,
    chosen: Buffer,
}

impl Selector {
    pub fn load(loader: &mut Loader, weights: SelectorWeights, capacity: &Capacity) -> Result<Self> {
        let (rows, rank) = (capacity.logit_rows, weights.gate.rows);
        let mut words = |words: usize| loader.buffer(SIDE, Use::Scratch, 1, words);
        Ok(Self {
            gates: words(rows * rank)?,
            anchors: words(capacity.slots * rank)?,
            predecessors: words(rows * weights.candidates * rank)?,
            successors: words(rows * weights.candidates * rank)?,
            chosen: words(2 * rows)?,
            candidates: Ranking::new(loader, rows, weights.candidates)?,
            gate: loader.matrix(SIDE, weights.gate)?,
            predecessor: loader.matrix(SIDE, weights.predecessor)?,
            successor: loader.matrix(SIDE, weights.successor)?,
        })
    }

    /// Chooses a draft for each row of the flow, and reads it back with its probability.
    pub fn walk(&self, flow: &mut Flow, normed: Activations, logits: &Logits, blocks: &[Block]) {
        let Self { gates, anchors, predecessors, successors, chosen, .. } = *self;
        let (rows, Ranking { keep: candidates, ids, values, .. }) = (flow.rows, self.candidates);
        flow.project(self.gate, normed, gates);
        let queries: Vec<_> = (0..rows).map(|row| Query { row, scale: 1.0, noise: None }).collect();
        logits.rank(flow.program, self.candidates, &queries);

        let anchor_ids = flow.scratch().ids;
        flow.program.write(anchor_ids, blocks.iter().map(|block| block.anchor));
        flow.push(Op::Embed(Embed { table: self.predecessor, ids: anchor_ids, rows: blocks.len(), output: anchors }));
        for (table, output) in [(self.predecessor, predecessors), (self.successor, successors)] {
            flow.push(Op::Embed(Embed { table, ids, rows: rows * candidates, output }));
        }

        let mut batch = Batch::default();
        for block in blocks {
            batch.add(
                flow.program,
                &PageTable::default(),
                Segment { rows: block.queries.len() as u32, ..Segment::default() },
            );
        }
        let (batch, rank) = (batch.finish(flow.program), self.gate.shape.rows);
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
        flow.push(Op::Select(select));
        flow.push(Op::Read { buffer: chosen, part: 0, offset: 0, len: 2 * rows });
    }
}
