//! A smaller model of the target's vocabulary, which drafts by decoding.
//!
//! Attention layers need no rollback: keys past the position are overwritten. Recurrent layers cannot take a
//! draft back, so they draft in a copy of their state, and take in the accepted tokens with the next anchor.

use std::ops::Range;

use super::head::Head;
use super::steps::{self, Step, Stepper};
use super::{Ask, Brief, Proposer, Tree, rehearsal};
use crate::Result;
use crate::backend::Devices;
use crate::model::{Batch, Inputs, Loader, MAX_BLOCK, Model, Network, Owner, Placement, Placing, Recorder, Tokens};
use crate::weights::TargetWeights;

pub(super) struct SmallModel {
    name: String,
    network: Network,
    head: Head,
    placing: Placing,
    /// For each slot, the tokens past the drafter's position that its memory has taken in while drafting.
    ahead: Vec<Vec<u32>>,
}

impl SmallModel {
    pub fn load(loader: &mut Loader, model: &Model, mut weights: TargetWeights) -> Result<Self> {
        // Rows past the target's are padding, and must never be drafted.
        let vocabulary = weights.embedding.rows.min(model.logits.vocabulary);
        weights.embedding = weights.embedding.first_rows(vocabulary);
        weights.head = weights.head.map(|head| head.first_rows(vocabulary));
        let placement = Placement::on_main(weights.layers.len());
        let name = weights.name.clone();
        let placing = if weights.takes_images() { Placing::ByPlace } else { Placing::ByPosition };
        let network = Network::load(loader, weights, &placement)?;
        // Its head is a small part of its work, so a shortlist gains nothing.
        let head = Head::whole(network.head);
        Ok(Self { name, network, head, placing, ahead: vec![Vec::new(); loader.capacity.slots] })
    }

    /// The positions that it still has to take in: the backlog, less the drafts that have come true.
    fn unseen(&self, ask: &Ask) -> Range<usize> {
        let backlog = ask.state.drafter_backlog();
        let pairs = self.ahead[ask.state.slot()].iter().zip(&ask.tokens[backlog.clone()]);
        backlog.start + pairs.take_while(|(ahead, token)| ahead == token).count()..backlog.end
    }

    fn record_layers<'a>(&self, model: &'a mut Model, batch: Batch, tokens: Tokens) -> Recorder<'a> {
        let batch = batch.finish(&mut model.program);
        let mut recorder = self.network.begin(&mut model.program, &model.scratch, batch, tokens);
        self.network.stack.forward(&mut recorder, batch);
        recorder
    }

    /// Adds the unseen tokens of each sequence to `batch`, and then so many more. Returns the tokens and the last rows.
    fn add_unseen<'a, 'b: 'a>(
        &self,
        model: &mut Model,
        batch: &mut Batch,
        asks: impl Iterator<Item = &'a mut Ask<'b>>,
        more: usize,
    ) -> Result<(Tokens, Vec<u32>)> {
        let (mut tokens, mut last_rows) = (Inputs::default(), Vec::new());
        for ask in asks {
            let (unseen, slot) = (self.unseen(ask), ask.state.slot() as u32);
            let positions = unseen.start..unseen.end + more;
            if !positions.is_empty() {
                tokens.add(&ask.state.images, Owner::Drafter, positions.start, &ask.tokens[positions.clone()]);
                batch.add(model, ask.state, positions, slot)?;
                last_rows.push(batch.rows() as u32 - 1);
            }
        }
        Ok((Tokens::WithImages(tokens), last_rows))
    }
}

impl Stepper for SmallModel {
    fn record_step(&self, model: &mut Model, asks: &mut [&mut Ask], Step { index, previous, .. }: Step) -> Result<()> {
        let mut batch = Batch::placing(self.placing);
        let (tokens, last_rows) = if index == 0 {
            // The anchor is certain, so the slot's own state may take it in.
            self.add_unseen(model, &mut batch, asks.iter_mut().map(|ask| &mut **ask), 1)?
        } else {
            for Ask { state, .. } in asks.iter_mut().map(|ask| &mut **ask) {
                if index == 1 {
                    model.fork_drafter_state(state);
                }
                let (position, entry) = (state.position() + index, model.capacity.spare_state(state.slot()));
                batch.add(model, state, position..position + 1, entry)?;
            }
            (previous, (0..asks.len() as u32).collect())
        };
        let (last_rows, logits) = (model.program.add_words(last_rows), model.logits.buffer);
        self.network.logits(&mut self.record_layers(model, batch, tokens), last_rows, logits);
        Ok(())
    }
}

impl Proposer for SmallModel {
    fn kind(&self) -> &'static str {
        "model"
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn is_stepwise(&self) -> bool {
        true
    }

    fn propose(&mut self, model: &mut Model, devices: &mut Devices, asks: &mut [Ask]) -> Result<Vec<Tree>> {
        // A short backlog goes in with the anchors, which spares a pass.
        let rows: usize = asks.iter().map(|ask| self.unseen(ask).len() + 1).sum();
        if rows > model.capacity.logit_rows {
            self.catch_up(model, asks)?;
        }
        let head = self.head.shortlist(&mut model.program, asks);
        let trees = steps::draft(self, model, devices, asks, &head)?;
        for (ask, tree) in asks.iter_mut().zip(&trees) {
            model.drafter_caught_up(ask.state);
            // The last draft is never an input.
            let drafts_seen = if self.network.stack.is_recurrent() { 0 } else { tree.trunk().count() - 1 };
            self.ahead[ask.state.slot()] = [ask.anchor()].into_iter().chain(tree.tokens().take(drafts_seen)).collect();
        }
        Ok(trees)
    }

    fn catch_up(&mut self, model: &mut Model, asks: &mut [Ask]) -> Result<()> {
        for asks in super::backlog_batches(asks, model.capacity.rows) {
            let mut batch = Batch::placing(self.placing);
            let (tokens, _) = self.add_unseen(model, &mut batch, asks.iter_mut(), 0)?;
            if batch.rows() > 0 {
                self.record_layers(model, batch, tokens);
            }
            // Without a backlog this round's anchor may be ahead, and a recurrent state cannot take it twice.
            for ask in asks.iter_mut().filter(|ask| !ask.state.drafter_backlog().is_empty()) {
                model.drafter_caught_up(ask.state);
                self.ahead[ask.state.slot()].clear();
            }
        }
        Ok(())
    }

    fn rehearse(&mut self, model: &mut Model) -> Result<()> {
        let (slots, logit_rows) = (model.capacity.slots, model.capacity.logit_rows);
        rehearsal::with_backlog(model, model.capacity.ring_rows, |model, asks| self.catch_up(model, asks))?;
        rehearsal::in_steps(self, model, &self.head, (logit_rows / slots).min(MAX_BLOCK) - 1)
    }

    fn begin(&mut self, slot: usize, _: &[u32], _: &Brief) {
        self.ahead[slot].clear();
    }
}
