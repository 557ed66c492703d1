//! Gemma 4's assistant. It asks its queries of the target's KV cache, so it has no cache and nothing to roll back.
//!
//! Every draft of a round has the anchor's position, and sees the keys before the anchor. Drafts differ only in their
//! token and their hidden state, which is the target's for the first and the assistant's own after that.

use super::fusion::Fusion;
use super::head::Head;
use super::steps::{self, Step, Stepper};
use super::{Ask, Proposer, Tree, rehearsal};
use crate::Result;
use crate::backend::{Buffer, Devices, Segment, Side, Weights};
use crate::model::{Batch, Embedding, LayerSides, Loader, Model, Ring, Stack, Tapped, Use, floats};
use crate::weights::AssistantWeights;

const SIDE: Side = Side::MAIN;

pub(super) struct Assistant {
    name: String,
    /// The output of the target's last layer.
    ring: Ring,
    /// A hidden state for each state entry: that of the position before the anchor, or in a slot's spare entry that
    /// of its last draft. Checkpoints leave it out, since a prompt's last token is always run again.
    last_hidden: Buffer,
    fusion: Fusion,
    stack: Stack,
    final_norm: Buffer,
    state_projection: Weights,
    head: Head,
}

impl Assistant {
    pub fn load(
        loader: &mut Loader,
        model: &mut Model,
        weights: AssistantWeights,
        embedding: Embedding,
        head: Head,
    ) -> Result<Self> {
        let mut stack = Stack::new(loader, weights.fusion.rows, weights.norm_eps);
        for layer in weights.layers {
            stack.push(loader, layer, LayerSides::both(SIDE), Some(&model.target.stack))?;
        }
        let entries = loader.capacity.spare_state(loader.capacity.slots) as usize;
        Ok(Self {
            name: weights.name,
            ring: model.tap(loader, vec![model.target.stack.len() - 1], Tapped::RowsWithLogits)?,
            last_hidden: loader.buffer(SIDE, Use::State, 1, entries * model.target.stack.hidden)?,
            fusion: Fusion::load(loader, embedding, [None; 2], weights.fusion)?,
            stack,
            final_norm: loader.constant(SIDE, &weights.final_norm)?,
            state_projection: loader.matrix(SIDE, weights.state_projection)?,
            head,
        })
    }
}

impl Stepper for Assistant {
    fn record_step(
        &self,
        model: &mut Model,
        asks: &mut [&mut Ask],
        Step { index, previous, head }: Step,
    ) -> Result<()> {
        // A query turns as the anchor's would, and sees what the row before the anchor saw.
        let (mut anchors, mut batch) = (Batch::default(), Batch::default());
        for ask in asks.iter_mut() {
            let position = ask.state.position();
            let anchor = Segment { rows: 1, position: position as u32, ..Segment::default() };
            anchors.add_segment(&mut model.program, None, anchor);
            batch.add(model, ask.state, position - 1..position, 0)?;
        }
        let (before, spares) = steps::state_entries(model, asks, index);
        let (anchors, batch) = (anchors.finish(&mut model.program), batch.finish(&mut model.program));
        let mut recorder = self.stack.begin(&mut model.program, &model.scratch, anchors);
        self.fusion.record(&mut recorder, previous, self.last_hidden, before);
        self.stack.forward(&mut recorder, batch);
        let (hidden, state) =
            (recorder.norm(self.final_norm, &[head.whole(), self.state_projection]), recorder.scratch().update);
        recorder.project(self.state_projection, hidden, state);
        recorder.scatter(state, self.state_projection.shape.rows, spares, self.last_hidden);
        head.project_each(&mut recorder, hidden, asks, model.logits.buffer);
        Ok(())
    }
}

impl Proposer for Assistant {
    fn kind(&self) -> &'static str {
        "assistant"
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn is_stepwise(&self) -> bool {
        true
    }

    fn propose(&mut self, model: &mut Model, devices: &mut Devices, asks: &mut [Ask]) -> Result<Vec<Tree>> {
        self.catch_up(model, asks)?;
        let head = self.head.shortlist(&mut model.program, asks);
        steps::draft(self, model, devices, asks, &head)
    }

    /// Keeps the target's hidden state at each sequence's last position.
    fn catch_up(&mut self, model: &mut Model, asks: &mut [Ask]) -> Result<()> {
        let behind = asks.iter().filter(|ask| !ask.state.drafter_backlog().is_empty());
        let last_row = |ask: &Ask| (self.ring.row(ask.state, ask.state.position() - 1), ask.state.slot() as u32);
        let (ring_rows, slots): (Vec<_>, Vec<_>) = behind.map(last_row).unzip();
        if !slots.is_empty() {
            let mut recorder = model.target.stack.recorder(&mut model.program, &model.scratch, slots.len());
            let (normed, width) = (floats(recorder.scratch().normed.values), recorder.hidden);
            recorder.gather(self.ring.buffer, ring_rows, Some(model.target.final_norm), width, normed);
            recorder.scatter(normed.values, width, slots, self.last_hidden);
        }
        asks.iter_mut().for_each(|ask| model.drafter_caught_up(ask.state));
        Ok(())
    }

    fn rehearse(&mut self, model: &mut Model) -> Result<()> {
        rehearsal::with_backlog(model, model.capacity.ring_rows, |model, asks| self.catch_up(model, asks))?;
        rehearsal::in_steps(self, model, &self.head, 0)
    }
}
