//! The drafter's context: the target's hidden states go from the ring into the drafter's KV cache.

use super::DFlash;
use crate::Result;
use crate::draft::Ask;
use crate::model::{Batch, Model, input_for};

impl DFlash {
    /// Records one batch with the backlogs of these sequences.
    pub(super) fn record_context(&self, model: &mut Model, asks: &mut [Ask]) -> Result<()> {
        let (mut batch, mut ring_rows) = (Batch::default(), Vec::new());
        for Ask { state, .. } in asks.iter_mut().filter(|ask| !ask.state.drafter_backlog().is_empty()) {
            let backlog = state.drafter_backlog();
            ring_rows.extend(backlog.clone().map(|position| self.ring.row(state, position)));
            batch.add(model, state, backlog, 0)?;
        }
        if ring_rows.is_empty() {
            return Ok(());
        }
        let batch = batch.finish(&mut model.program);
        let mut recorder = self.stack.begin(&mut model.program, &model.scratch, batch);

        let output = input_for(recorder.scratch().inner, &[self.fusion]);
        recorder.gather(self.ring.buffer, ring_rows, None, self.fusion.shape.cols, output);
        recorder.project(self.fusion, output, recorder.scratch().residual);
        self.stack.remember(&mut recorder, batch, Some(self.fusion_norm));
        asks.iter_mut().for_each(|ask| model.drafter_caught_up(ask.state));
        Ok(())
    }
}
