//! A smaller model of another vocabulary, which drafts through text.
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
/// A sequence's first step has logits after its last token, and for that token's place.
const FIRST_LOGIT_ROWS: usize = 2;

pub(super) struct ForeignModel {
    name: String,
    own: Arc<Text>,
    target: Arc<Text>,
    memory: Memory,
    /// The most tokens in a transcript.
    window: usize,
    slots: Vec<Follower>,
}

/// One request, as the drafter follows it.
#[derive(Clone, Default)]
struct Follower {
    brief: Brief,
    prompt_len: usize,
    /// With its place in the memory. Nothing is read until drafts are wanted, so the first token does not wait.
    transcript: Option<(Transcript, usize)>,
}

/// One sequence's drafts in the making.
struct Drafting<'a, 'b> {
    ask: &'a Ask<'b>,
    place: usize,
    /// The transcript, and the drafter's first choices after it.
    tokens: Vec<u32>,
    /// The last token, while a longer one may replace it.
    open_token: Option<u32>,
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
        let (memory, slots) = (Memory::new(network, logits, annex), vec![Follower::default(); slots]);
        Ok(Self { name, own, target, memory, window: positions - MOST_STEPS, slots })
    }

    /// Brings a sequence's transcript up to its anchor.
    fn start<'a, 'b>(
        &mut self,
        model: &mut Model,
        devices: &mut Devices,
        ask: &'a Ask<'b>,
    ) -> Result<Drafting<'a, 'b>> {
        let (texts, follower) = (Texts { own: &self.own, target: &self.target }, &mut self.slots[ask.state.slot()]);
        let (transcript, place) = follower.transcript.get_or_insert_with(|| {
            let chat = follower.brief.chat.as_ref().map(|(chat, is_reasoning)| (&**chat, *is_reasoning));
            let transcript = Transcript::open(texts, &ask.tokens[..follower.prompt_len], chat, self.window);
            let place = self.memory.take(follower.brief.scope, &transcript.tokens);
            (transcript, place)
        });
        transcript.read(texts, ask.tokens);
        let (tokens, settled) = (transcript.tokens.clone(), transcript.settled);
        self.memory.save(
            model,
            devices,
            *place,
            &tokens[..settled.min(tokens.len().saturating_sub(FIRST_LOGIT_ROWS))],
        )?;
        let may_grow = |&last: &u32| self.own.ids_starting_with(self.own.token_bytes(last)).len() > 1;
        let open_token = tokens.last().copied().filter(|_| tokens.len() > settled.max(1)).filter(may_grow);
        Ok(Drafting { ask, place: *place, is_done: tokens.is_empty(), tokens, open_token, guess: Guess::new() })
    }

    /// One pass, which gives each of these one more of the drafter's tokens.
    fn step(&mut self, model: &mut Model, devices: &mut Devices, open: &mut [&mut Drafting]) -> Result<()> {
        self.memory.record(model, devices, &open.iter().map(|it| it.reading()).collect::<Vec<_>>())?;
        let (logits, mut masks, mut queries) = (self.memory.logits, Vec::new(), Vec::new());
        for drafting in &*open {
            if let Some(last) = drafting.open_token {
                let mut allowed = TokenSet::all(logits.vocabulary);
                allowed.keep_only(self.own.ids_starting_with(self.own.token_bytes(last)).iter().copied());
                masks.push(queries.len() as u32);
                masks.extend(allowed.words());
            }
            let rows = queries.len()..queries.len() + drafting.reading().logit_rows;
            queries.extend(rows.map(|row| drafting.ask.sampling.leading_query(row)));
        }
        let is_plain = |it: &&mut Drafting| it.ask.sampling.is_greedy() && choice::device_can_choose(it.ask);
        let keep = if open.iter().all(is_plain) { WIDTH.min(logits.leading.keep) } else { logits.leading.keep };
        logits.forbid(&mut model.program, masks);
        let ticket = logits.rank_and_read(&mut model.program, TopK { keep, ..logits.leading }, &queries);
        let mut rows = ticket.candidates(model.run(devices)?);
        for drafting in open {
            let instead = drafting.open_token.take().and_then(|last| Some((last, rows.next()?)));
            let after = rows.next().expect("each has a row after its last token");
            drafting.go_on(Texts { own: &self.own, target: &self.target }, instead, after);
        }
        Ok(())
    }

    fn draft(&mut self, model: &mut Model, devices: &mut Devices, asks: &[Ask]) -> Result<Vec<Tree>> {
        let mut trees = Vec::new();
        for asks in asks.chunks(model.capacity.rows / FIRST_LOGIT_ROWS) {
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
        let logit_rows = if self.open_token.is_some() { FIRST_LOGIT_ROWS } else { 1 };
        Reading { place: self.place, tokens: &self.tokens, logit_rows }
    }

    fn go_on(&mut self, texts: Texts, instead: Option<(u32, Candidates)>, after: Candidates) {
        let pieces = pieces::rank(texts, (self.ask, &self.guess.tokens), instead, after);
        // An end token needs no row after it, so it is no use as a draft.
        let is_text = |token| !texts.own.end_ids().contains(&token);
        let Some(&(first, _)) = pieces.first().filter(|(first, _)| is_text(first.token)) else {
            self.is_done = true;
            return;
        };
        let offered = pieces.iter().filter(|(piece, _)| is_text(piece.token));
        self.guess.extend(texts.target, offered.map(|&(piece, chance)| (piece.bytes, chance)));
        self.tokens.splice(self.tokens.len() - usize::from(first.replaces).., [first.token]);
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
        let transcript = self.slots[state.slot()].transcript.as_ref();
        transcript.is_none_or(|(transcript, _)| state.position() > transcript.read + MAX_BLOCK)
    }

    fn propose(&mut self, model: &mut Model, devices: &mut Devices, asks: &mut [Ask]) -> Result<Vec<Tree>> {
        self.draft(model, devices, asks).inspect_err(|_| self.memory.forget())
    }

    fn rehearse(&mut self, model: &mut Model) -> Result<()> {
        self.memory.rehearse(model, FIRST_LOGIT_ROWS);
        self.memory.logits.rehearse(&mut model.program, FIRST_LOGIT_ROWS * self.slots.len());
        Ok(())
    }

    fn begin(&mut self, slot: usize, prompt: &[u32], brief: &Brief) {
        self.slots[slot] =
            Follower { brief: brief.clone(), prompt_len: prompt.len() - brief.written, transcript: None };
    }

    fn end(&mut self, slot: usize, _: &[u32], _: usize) {
        if let Some((_, place)) = std::mem::take(&mut self.slots[slot]).transcript {
            self.memory.release(place);
        }
    }
}
