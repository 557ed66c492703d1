//! One request's tokens and memory, from round to round.

use super::acceptance::Acceptance;
use super::drafting::{BySource, Source};
use super::{Logprobs, SpeculativeConfig, Stats};
use crate::constraint::Matcher;
use crate::draft::Ask;
use crate::model::SequenceState;
use crate::sampling::{Penalties, Sampling};

pub(crate) struct Sequence {
    pub state: SequenceState,
    /// The prompt and the reply so far. Once the prompt is in, the target has taken in all but the last: the anchor.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The most tokens, prompt included.
    pub limit: usize,
    /// While the prompt is going in: how many of its tokens the next pass takes.
    pub prefill_rows: usize,
    pub wants_logits: bool,
    pub scores_prompt: bool,
    /// Those of its tokens after the first, as far as they are in.
    pub prompt_logprobs: Vec<Logprobs>,
    pub matcher: Option<Matcher>,
    pub stats: Stats,
    pub(super) config: SpeculativeConfig,
    pub(super) sampling: Sampling,
    pub(super) penalties: Penalties,
    pub(super) acceptance: BySource<Acceptance>,
    /// The rows of the round under way: part of the prompt, or the anchor and its drafts.
    pub(super) rows: Vec<u32>,
    /// Whose drafts those are.
    pub(super) source: Option<Source>,
    /// How many of them that source made. The others are forced by the constraint.
    pub(super) proposed: usize,
    /// Whether its recurrent state is moved at the start of the next submission.
    pub(super) rolling_back: bool,
}

impl Sequence {
    pub(super) fn new(
        state: SequenceState,
        prompt: Vec<u32>,
        limit: usize,
        config: SpeculativeConfig,
        sampling: Sampling,
        acceptance: BySource<Acceptance>,
    ) -> Self {
        Self {
            state,
            prompt_len: prompt.len(),
            limit,
            prefill_rows: 0,
            wants_logits: false,
            scores_prompt: false,
            prompt_logprobs: Vec::new(),
            matcher: None,
            stats: Stats::default(),
            config,
            penalties: Penalties::new(&sampling, &prompt),
            sampling,
            acceptance,
            tokens: prompt,
            rows: Vec::new(),
            source: None,
            proposed: 0,
            rolling_back: false,
        }
    }

    pub fn is_decoding(&self) -> bool {
        self.tokens.len() > self.prompt_len
    }

    /// The rows of the next round before any drafts: the anchor, or a chunk of the prompt.
    pub fn certain_rows(&self) -> usize {
        if self.is_decoding() { 1 } else { self.prefill_rows }
    }

    /// The sequence as a drafter sees it.
    pub fn ask(&mut self, depth: usize) -> Ask<'_> {
        let Self { state, tokens, sampling, penalties, .. } = self;
        Ask { state, tokens, sampling, penalties, depth, wants_more: None }
    }

    /// The most drafts worth verifying: the target adds a token of its own to them.
    pub(super) fn room(&self) -> usize {
        self.limit.saturating_sub(self.tokens.len() + 1).min(self.penalties.most_drafts())
    }

    pub(super) fn drafts(&self) -> &[u32] {
        if self.is_decoding() { &self.rows[1..] } else { &[] }
    }

    /// How many of its drafts are at the start of `tokens`.
    pub(super) fn accepted_among(&self, tokens: &[u32]) -> usize {
        self.drafts().iter().zip(tokens).take_while(|(draft, token)| draft == token).count()
    }

    /// The same, of those that its source made.
    pub(super) fn proposed_among(&self, tokens: &[u32]) -> usize {
        self.accepted_among(tokens).min(self.proposed)
    }

    /// The rows of the round under way that have logits only to score the prompt. They come before those that choose.
    pub(super) fn scored_rows(&self) -> usize {
        if self.scores_prompt && !self.is_decoding() { self.rows.len() - self.logit_rows() } else { 0 }
    }

    /// The rows of the round under way that choose a token.
    pub(super) fn logit_rows(&self) -> usize {
        match self.is_decoding() {
            true => self.rows.len(),
            false => usize::from(self.state.position() + self.rows.len() == self.prompt_len),
        }
    }
}
