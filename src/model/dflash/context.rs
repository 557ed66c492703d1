//! The drafter's context: hidden states go from the target into the ring, and from there into the drafter's KV cache.

use super::{Batches, DFlash, SIDE};
use crate::Result;
use crate::backend::{Norm, Op, Scatter, Span};
use crate::model::flow::{Flow, input_for};
use crate::model::sequence::Batch;
use crate::model::{Capacity, Model, Sequence};

impl Capacity {
    pub(in crate::model) fn ring_row(&self, slot: u32, position: usize) -> u32 {
        (slot as usize * self.ring_rows + position % self.ring_rows) as u32
    }
}

impl DFlash {
    /// Copies the output of target layer `layer` to the ring rows in `targets`, if that layer is tapped.
    pub fn capture(&self, flow: &mut Flow, layer: usize, targets: Span) {
        for (index, _) in self.taps.iter().enumerate().filter(|(_, tap)| **tap == layer) {
            flow.move_to(SIDE);
            let (input, width, stride) = (flow.scratch().residual, self.hidden, self.fusion.shape.cols);
            flow.push(Op::Scatter(Scatter { input, width, targets, stride, offset: index * width, output: self.ring }));
        }
    }
}

impl Model {
    /// Records the move of these sequences' waiting ring rows into the drafter's KV cache, in as few batches as fit.
    pub(in crate::model) fn ingest<'a>(&mut self, sequences: impl Iterator<Item = &'a mut Sequence>) -> Result<()> {
        let Some(window) = self.drafter.as_ref().map(|drafter| drafter.window) else { return Ok(()) };
        let (mut batches, mut ring_rows, mut moved) = (Batches::<Batch>::default(), Vec::new(), Vec::new());
        for sequence in sequences {
            let Some(start) = sequence.ingested.filter(|&done| done < sequence.position) else { continue };
            let rows = sequence.position - start;
            if ring_rows.len() + rows > self.capacity.rows {
                self.ingest_batch(std::mem::take(&mut batches), std::mem::take(&mut ring_rows));
            }
            if window.is_some() {
                self.window_pages.reserve(&mut sequence.window_pages, sequence.position)?;
            }
            batches.add(&mut self.program, sequence, start, rows);
            ring_rows.extend((start..sequence.position).map(|at| self.capacity.ring_row(sequence.slot, at)));
            sequence.ingested = Some(sequence.position);
            moved.push(sequence);
        }
        self.ingest_batch(batches, ring_rows);
        // Only now, so that no page is written by two sequences of one batch.
        for (sequence, window) in moved.into_iter().zip(std::iter::from_fn(|| window)) {
            self.window_pages.release_before(&mut sequence.window_pages, sequence.position.saturating_sub(window));
        }
        Ok(())
    }

    fn ingest_batch(&mut self, batches: Batches<Batch>, ring_rows: Vec<u32>) {
        let rows = ring_rows.len();
        let Some(drafter) = self.drafter.as_ref().filter(|_| rows > 0) else { return };
        let batches = batches.finish(&mut self.program);
        let gather = Some(self.program.add_words(ring_rows));
        let positions = self.program.positions(batches.full);
        let (program, sides, eps) = (&mut self.program, &self.scratch[..], drafter.eps);
        let mut flow = Flow { program, sides, rows, hidden: drafter.hidden, eps };

        let (output, width) = (input_for(flow.scratch().inner, &[drafter.fusion]), drafter.fusion.shape.cols);
        flow.push(Op::Norm(Norm { input: drafter.ring, gather, weight: None, eps, rows, width, output }));
        flow.rotate(positions.into_iter(), &drafter.rope_frequencies);
        flow.project(drafter.fusion, output, flow.scratch().residual);
        let readers: Vec<_> = drafter.attention_layers().flat_map(|layer| layer.inputs).collect();
        let context = flow.norm(drafter.fusion_norm, &readers);
        for layer in drafter.attention_layers() {
            layer.remember(&mut flow, context, batches.of(layer));
        }
    }
}
