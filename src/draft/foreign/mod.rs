//! A smaller model that drafts through text, and so may have another vocabulary.
//!
//! It keeps a `transcript` of each request in its own template and tokens, which its `memory` reads. Each step gives
//! `pieces` of text, and a `guess` turns those into the target's tokens.

mod guess;
mod memory;
mod pieces;
#[cfg(test)]
mod tests;
mod transcript;

use std::sync::Arc;

use self::guess::Guess;
use self::memory::{Memory, Reading};
use self::pieces::{Healer, MOST_OPEN, Open};
use self::transcript::{Texts, Transcript};
use super::{Ask, Brief, Proposer, Tree, WIDTH, choice};
use crate::Result;
use crate::backend::Devices;
use crate::constraint::TokenSet;
use crate::model::{Candidates, Loader, Logits, MAX_BLOCK, Model, Network, Placement, SequenceState, TopK};
use crate::text::Text;
use crate::weights::TargetWeights;

/// The most tokens that the drafter sees. That bounds its memory, and what it must read after a cache hit.
const MOST_POSITIONS: usize = 2048;
/// The most steps in a round. One of the target's tokens may take several.
const MOST_STEPS: usize = 32;
/// Under `auto`, a long text is read so many tokens a round, so that it stalls nobody and costs a short reply little.
const READ_TOKENS: usize = 64;
/// A sequence's first step has logits after its last token, and before its open ones.
const FIRST_LOGIT_ROWS: usize = 2;

pub(super) struct ForeignModel {
    name: String,
    own: Arc<Text>,
    target: Arc<Text>,
    healer: Healer,
    memory: Memory,
    /// The most tokens in a transcript.
    window: usize,
    slots: Vec<SlotText>,
}

/// What the drafter knows of the request in one slot.
#[derive(Clone, Default)]
struct SlotText {
    brief: Brief,
    prompt_len: usize,
    /// With its place in the memory. Nothing is read until drafts are wanted, so the first token does not wait.
    transcript: Option<(Transcript, usize)>,
    /// Its last round only read a part of the transcript.
    is_behind: bool,
}

/// One sequence's drafts in the making.
struct Drafting<'a, 'b> {
    ask: &'a Ask<'b>,
    place: usize,
    /// The transcript, and the drafter's first choices after it.
    tokens: Vec<u32>,
    /// After the first step, no tokens are open.
    open: Open,
    guess: Guess,
    is_done: bool,
}

impl ForeignModel {
    pub fn load(loader: &mut Loader, weights: TargetWeights, [own, target]: [Arc<Text>; 2]) -> Result<Self> {
        let positions = weights.max_context.clamp(4 * MOST_STEPS, MOST_POSITIONS);
        let (name, slots) = (weights.name.clone(), loader.capacity.slots);
        let ((logits, network), annex) = loader.annex(positions, |loader| {
            let logits = Logits::new(loader, FIRST_LOGIT_ROWS * slots, weights.embedding.rows)?;
            let placement = Placement::on_main(weights.layers.len());
            Ok((logits, Network::load(loader, weights, &placement)?))
        })?;
        let (memory, slots) = (Memory::new(network, logits, annex), vec![SlotText::default(); slots]);
        let healer = Healer::new(Texts { own: &own, target: &target });
        Ok(Self { name, own, target, healer, memory, window: positions - MOST_STEPS, slots })
    }

    /// Brings a sequence's transcript up to its anchor.
    fn start<'a, 'b>(
        &mut self,
        model: &mut Model,
        devices: &mut Devices,
        ask: &'a Ask<'b>,
    ) -> Result<Drafting<'a, 'b>> {
        let (texts, slot) = (Texts { own: &self.own, target: &self.target }, &mut self.slots[ask.state.slot()]);
        let (transcript, place) = slot.transcript.get_or_insert_with(|| {
            let chat = slot.brief.chat.as_ref().map(|(chat, is_reasoning)| (&**chat, *is_reasoning));
            let transcript = Transcript::open(texts, &ask.tokens[..slot.prompt_len], chat, self.window);
            let place = self.memory.take(slot.brief.scope, &transcript.tokens);
            (transcript, place)
        });
        transcript.read(texts, ask.tokens);
        let (place, tokens, settled) = (*place, transcript.tokens.clone(), transcript.settled);
        // The last settled token may be needed for its logits.
        let (readable, ration) = (settled.saturating_sub(1), self.memory.held(place, &tokens) + READ_TOKENS);
        slot.is_behind = slot.brief.is_auto && readable > ration;
        if slot.is_behind {
            self.memory.read(model, devices, place, &tokens[..ration])?;
        } else if self.memory.should_save(place, &tokens[..readable]) {
            self.memory.read(model, devices, place, &tokens[..readable])?;
        }
        let is_done = slot.is_behind || tokens.is_empty();
        let open = self.healer.open(texts, &tokens[settled.max(1).min(tokens.len())..], ask.tokens);
        Ok(Drafting { ask, place, tokens, open, guess: Guess::new(), is_done })
    }

    /// One pass, which gives each of these one more of the drafter's tokens.
    fn step(&mut self, model: &mut Model, devices: &mut Devices, open: &mut [&mut Drafting]) -> Result<()> {
        self.memory.record(model, devices, &open.iter().map(|it| it.reading()).collect::<Vec<_>>())?;
        let (logits, mut masks, mut queries) = (self.memory.logits, Vec::new(), Vec::new());
        for drafting in &*open {
            if drafting.open.count > 0 {
                masks.push(queries.len() as u32);
                masks.extend(drafting.allowed_instead(&self.own, logits.vocabulary).words());
            }
            let rows = queries.len()..queries.len() + if drafting.open.count > 0 { FIRST_LOGIT_ROWS } else { 1 };
            queries.extend(rows.map(|row| drafting.ask.sampling.leading_query(row)));
        }
        let is_plain = |it: &&mut Drafting| it.ask.sampling.is_greedy() && choice::device_can_choose(it.ask);
        let keep = if open.iter().all(is_plain) { WIDTH.min(logits.leading.keep) } else { logits.leading.keep };
        logits.forbid(&mut model.program, masks);
        let ticket = logits.rank_and_read(&mut model.program, TopK { keep, ..logits.leading }, &queries);
        let mut rows = ticket.candidates(model.run(devices)?);
        for drafting in open {
            let instead = (drafting.open.count > 0).then(|| rows.next()).flatten();
            let after = rows.next().expect("each has a row after its last token");
            drafting.go_on(Texts { own: &self.own, target: &self.target }, instead, after);
        }
        Ok(())
    }

    fn draft(&mut self, model: &mut Model, devices: &mut Devices, asks: &[Ask]) -> Result<Vec<Tree>> {
        let mut trees = Vec::new();
        for asks in asks.chunks(model.capacity.rows / (MOST_OPEN + 1)) {
            let mut all = asks.iter().map(|ask| self.start(model, devices, ask)).collect::<Result<Vec<_>>>()?;
            for _ in 0..MOST_STEPS {
                let mut open: Vec<_> = all.iter_mut().filter(|it| !it.is_done).collect();
                if open.is_empty() {
                    break;
                }
                self.step(model, devices, &mut open)?;
            }
            trees.extend(all.iter().map(|it| it.guess.tree(it.ask.depth, it.ask.branches)));
        }
        Ok(trees)
    }
}

impl Drafting<'_, '_> {
    fn reading(&self) -> Reading<'_> {
        Reading { place: self.place, tokens: &self.tokens, tail: self.open.count + 1 }
    }

    fn open_tokens(&self) -> &[u32] {
        &self.tokens[self.tokens.len() - self.open.count..]
    }

    /// The tokens that may stand where the open ones begin.
    fn allowed_instead(&self, own: &Text, vocabulary: usize) -> TokenSet {
        let (mut allowed, open) = (TokenSet::all(vocabulary), self.open_tokens());
        allowed
            .keep_only(self.open.longer.iter().copied().chain(own.id_of_bytes(&own.bytes_of(open))).chain([open[0]]));
        allowed
    }

    fn go_on(&mut self, texts: Texts, instead: Option<Candidates>, after: Candidates) {
        let instead = instead.map(|candidates| (self.open_tokens(), candidates));
        let pieces = pieces::rank(texts, (self.ask, &self.guess.tokens), instead, after);
        // An end token needs no row after it, so it is no use as a draft.
        let is_text = |token| !texts.own.end_ids().contains(&token);
        let Some(&(first, _)) = pieces.first().filter(|(first, _)| is_text(first.token)) else {
            self.is_done = true;
            return;
        };
        let offered = pieces.iter().filter(|(piece, _)| is_text(piece.token));
        self.guess.extend(texts.target, offered.map(|&(piece, chance)| (piece.bytes, chance)));
        let open = std::mem::take(&mut self.open).count;
        self.tokens.splice(self.tokens.len() - if first.replaces { open } else { 0 }.., [first.token]);
        let chain = self.guess.tree(self.ask.depth, 0);
        self.is_done =
            chain.len() >= self.ask.depth || self.ask.wants_more.as_ref().is_some_and(|wants| !wants(&chain));
    }
}

impl Proposer for ForeignModel {
    fn kind(&self) -> &'static str {
        "model"
    }

    fn name(&self) -> &str {
        &self.name
    }

    fn is_stepwise(&self) -> bool {
        true
    }

    fn has_backlog(&self, state: &SequenceState) -> bool {
        let SlotText { transcript, is_behind, .. } = &self.slots[state.slot()];
        *is_behind || transcript.as_ref().is_none_or(|(transcript, _)| state.position() > transcript.read + MAX_BLOCK)
    }

    fn propose(&mut self, model: &mut Model, devices: &mut Devices, asks: &mut [Ask]) -> Result<Vec<Tree>> {
        self.draft(model, devices, asks).inspect_err(|_| self.memory.forget())
    }

    fn rehearse(&mut self, model: &mut Model) -> Result<()> {
        self.memory.rehearse(model);
        self.memory.logits.rehearse(&mut model.program, FIRST_LOGIT_ROWS * self.slots.len());
        Ok(())
    }

    fn begin(&mut self, slot: usize, prompt: &[u32], brief: &Brief) {
        self.slots[slot] =
            SlotText { brief: brief.clone(), prompt_len: prompt.len() - brief.written, ..SlotText::default() };
    }

    fn end(&mut self, slot: usize, _: &[u32], _: usize) {
        if let Some((_, place)) = std::mem::take(&mut self.slots[slot]).transcript {
            self.memory.release(place);
        }
    }
}
