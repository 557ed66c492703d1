//! DFlash2's selector, which chooses among each row's leading tokens in view of the draft before it.

use super::SIDE;
use crate::Result;
use crate::backend::{Activations, Buffer, Embed, Op, Results, Segment, Select, Ticket, Weights};
use crate::draft::tree::Options;
use crate::draft::{Ask, Tree, choice};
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

    /// Chooses a draft for each row of the recorder.
    pub fn walk(&self, recorder: &mut Recorder, normed: Activations, logits: Logits, asks: &[Ask]) -> Selection {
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
            batch.add_segment(recorder.program, None, Segment { rows: ask.depth as u32, ..Segment::default() });
        }
        let (batch, rank) = (batch.finish(recorder.program).full, self.gate.shape.rows);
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
        let (listed, mut read) = (rows * candidates, |(buffer, len)| recorder.program.read(buffer, 0, 0, len));
        let inputs = [
            (ids, listed),
            (values, listed),
            (gates, rows * rank),
            (anchors, asks.len() * rank),
            (predecessors, listed * rank),
            (successors, listed * rank),
        ];
        let inputs = asks.iter().any(|ask| ask.branches > 0).then(|| inputs.map(&mut read));
        Selection { chosen: read((chosen, 2 * rows)), inputs, candidates, rank }
    }
}

/// What [`Selector::walk`] reads back.
pub(super) struct Selection {
    /// Two words for each row: the id and its probability.
    chosen: Ticket,
    /// The inputs of [`Select`], with which the host scores branches.
    inputs: Option<[Ticket; 6]>,
    candidates: usize,
    rank: usize,
}

impl Selection {
    pub fn trees(&self, results: &Results, asks: &[Ask]) -> Vec<Tree> {
        let mut first_row = 0;
        let tree = |(index, ask): (usize, &Ask)| {
            let mut tree = Tree::default();
            for &[token, probability] in &results[self.chosen].as_chunks().0[first_row..][..ask.depth] {
                tree.push(token, f32::from_bits(probability));
            }
            tree.branch_out(ask.branches, |path| match path.len() < ask.depth {
                true => self.options(results, index, first_row + path.len(), path.last()).unwrap_or_default(),
                false => Vec::new(),
            });
            first_row += ask.depth;
            tree
        };
        asks.iter().enumerate().map(tree).collect()
    }

    /// The candidates of a row of this sequence, after `previous` or else the anchor.
    fn options(&self, results: &Results, sequence: usize, row: usize, previous: Option<&u32>) -> Option<Options> {
        let Self { candidates, rank, .. } = *self;
        let inputs = self.inputs?.map(|ticket| &results[ticket]);
        let (ids, [_, values, gates, anchors, predecessors, successors]) =
            (inputs[0], inputs.map(bytemuck::cast_slice::<u32, f32>));
        let before = match previous {
            Some(token) => {
                &predecessors[((row - 1) * candidates..row * candidates).find(|&at| ids[at] == *token)? * rank..]
            }
            None => &anchors[sequence * rank..],
        };
        let gated: Vec<f32> = before.iter().zip(&gates[row * rank..][..rank]).map(|(a, b)| a * b).collect();
        let score =
            |at: usize| values[at] + gated.iter().zip(&successors[at * rank..]).map(|(a, b)| a * b).sum::<f32>();
        Some(choice::softmax((row * candidates..(row + 1) * candidates).map(|at| (ids[at], score(at))).collect()))
    }
}
