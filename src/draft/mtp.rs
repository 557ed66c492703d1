//! The target's multi-token prediction head.
//!
//! The head's row at p pairs token p with the hidden state at p - 1 (zeros at 0), and predicts token p + 1. The
//! hidden state is the target's where that is known, and the head's own along a chain of drafts. The tokens of an image
//! are the tower's rows, as for the target.

use super::fusion::Fusion;
use super::head::Head;
use super::steps::{self, Step, Stepper};
use super::{Ask, Proposer, Tree, rehearsal};
use crate::Result;
use crate::backend::{Buffer, Devices, Op, Side};
use crate::model::{
    Batch, Embedding, Inputs, Loader, Model, Owner, Placing, Recorder, Ring, Scratch, Spans, Stack, Tapped, Tokens,
    floats,
};
use crate::weights::MtpWeights;

const SIDE: Side = Side::MAIN;
const PLACING: Placing = Placing::AfterPrevious;
/// In a list of target rows: this row goes nowhere.
const SKIP: u32 = u32::MAX;

pub(super) struct Mtp {
    name: String,
    /// The output of the target's last layer.
    ring: Ring,
    /// A hidden state for each state entry: that of the position before the head's, or in a slot's spare entry that
    /// of its last draft.
    last_hidden: Buffer,
    fusion: Fusion,
    stack: Stack,
    final_norm: Buffer,
    head: Head,
}

impl Mtp {
    pub fn load(
        loader: &mut Loader,
        model: &mut Model,
        weights: MtpWeights,
        embedding: Embedding,
        head: Head,
    ) -> Result<Self> {
        let norms = [loader.constant(SIDE, &weights.embedding_norm)?, loader.constant(SIDE, &weights.hidden_norm)?];
        Ok(Self {
            name: weights.name,
            ring: model.tap(loader, vec![weights.target_layers - 1], Tapped::EveryRow)?,
            last_hidden: loader.states(SIDE, 1, weights.fusion.rows)?,
            fusion: Fusion::load(loader, embedding, norms.map(Some), weights.fusion)?,
            stack: Stack::on_main(loader, vec![weights.layer], model.target.stack.hidden, weights.norm_eps)?,
            final_norm: weights.final_norm.map_or(Ok(model.target.final_norm), |norm| loader.constant(SIDE, &norm))?,
            head,
        })
    }

    fn begin<'a>(&self, model: &'a mut Model, batch: Batch) -> (Recorder<'a>, Spans) {
        let batch = batch.finish(&mut model.program);
        (self.stack.begin(&mut model.program, &model.scratch, batch), batch)
    }

    /// Records one batch that caches the keys and values of these sequences' backlogs.
    fn record_context(&self, model: &mut Model, asks: &mut [Ask]) -> Result<()> {
        let (mut batch, mut tokens, mut ring_rows) = (Batch::placing(PLACING), Inputs::default(), Vec::new());
        // Each hidden state goes to the row after its own, and a sequence's last to its entry in `last_hidden`.
        let (mut next_rows, mut entries) = (Vec::new(), Vec::new());
        // The first row takes what that entry held before.
        let (mut slots, mut first_rows) = (Vec::new(), Vec::new());
        for ask in asks.iter_mut().filter(|ask| !ask.state.drafter_backlog().is_empty()) {
            let (backlog, slot, first_row) =
                (ask.state.drafter_backlog(), ask.state.slot() as u32, batch.rows() as u32);
            slots.push(slot);
            first_rows.push(if backlog.start == 0 { SKIP } else { first_row });
            tokens.add(&ask.state.images, Owner::Target, backlog.start, &ask.tokens[backlog.clone()]);
            ring_rows.extend(backlog.clone().map(|position| self.ring.row(ask.state, position)));
            batch.add(model, ask.state, backlog, 0)?;
            next_rows.extend((first_row + 1..batch.rows() as u32).chain([SKIP]));
            entries.resize(batch.rows() - 1, SKIP);
            entries.push(slot);
        }
        if batch.rows() == 0 {
            return Ok(());
        }
        let target_norm = model.target.final_norm;
        let (mut recorder, batch) = self.begin(model, batch);
        let Scratch { normed, update: before, .. } = *recorder.scratch();
        let (rows, width, gathered) = (recorder.rows as u32, recorder.hidden, floats(normed.values));
        if first_rows.contains(&SKIP) {
            recorder.push(Op::Fill { buffer: before, word: 0 });
        }
        recorder.gather(self.last_hidden, slots, None, width, gathered);
        recorder.scatter(gathered.values, width, first_rows, before);
        recorder.gather(self.ring.buffer, ring_rows, Some(target_norm), width, gathered);
        recorder.scatter(gathered.values, width, next_rows, before);
        recorder.scatter(gathered.values, width, entries, self.last_hidden);
        self.fusion.record(&mut recorder, Tokens::WithImages(tokens), before, (0..rows).collect());
        self.stack.remember(&mut recorder, batch, None);
        asks.iter_mut().for_each(|ask| model.drafter_caught_up(ask.state));
        Ok(())
    }
}

impl Stepper for Mtp {
    fn record_step(
        &self,
        model: &mut Model,
        asks: &mut [&mut Ask],
        Step { index, previous, head }: Step,
    ) -> Result<()> {
        let mut batch = Batch::placing(PLACING);
        for ask in asks.iter_mut() {
            // These keys lie past the context, where those from the target's own hidden states will replace them.
            let position = ask.state.position() + index;
            batch.add(model, ask.state, position..position + 1, 0)?;
        }
        let (before, spares) = steps::state_entries(model, asks, index);
        let logits = model.logits.buffer;
        let (mut recorder, batch) = self.begin(model, batch);
        self.fusion.record(&mut recorder, previous, self.last_hidden, before);
        self.stack.forward(&mut recorder, batch);
        let hidden = recorder.norm(self.final_norm, &[head.whole()]);
        recorder.scatter(hidden.values, recorder.hidden, spares, self.last_hidden);
        head.project_each(&mut recorder, hidden, asks, logits);
        Ok(())
    }
}

impl Proposer for Mtp {
    fn kind(&self) -> &'static str {
        "mtp"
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

    fn catch_up(&mut self, model: &mut Model, asks: &mut [Ask]) -> Result<()> {
        let batches = super::backlog_batches(asks, model.capacity.rows);
        batches.into_iter().try_for_each(|asks| self.record_context(model, asks))
    }

    fn rehearse(&mut self, model: &mut Model) -> Result<()> {
        rehearsal::with_backlog(model, model.capacity.ring_rows, |model, asks| self.catch_up(model, asks))?;
        rehearsal::in_steps(self, model, &self.head, 0)
    }
}
