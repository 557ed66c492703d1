//! One request's tokens and memory, from round to round.

use super::offer::Offer;
use super::proposers::{Guesser, Records};
use super::{DraftLen, Logprobs, SpeculativeConfig, Stats};
use crate::constraint::{Mask, Matcher};
use crate::draft::{Ask, Lesson};
use crate::model::{Capacity, MAX_BLOCK, SequenceState};
use crate::sampling::{Penalties, Sampling};

pub(crate) struct Sequence {
    pub state: SequenceState,
    /// The prompt and the reply so far. Once the prompt is in, the target has taken in all but the last: the anchor.
    /// The rows of an image have ids of their own, past the vocabulary.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The most tokens, prompt included.
    pub limit: usize,
    /// While the prompt is going in: how many of its tokens the next pass takes.
    pub prefill_rows: usize,
    pub wants_logits: bool,
    pub scores_prompt: bool,
    /// The scores of the prompt's tokens after the first, as far as they are in.
    pub prompt_logprobs: Vec<Logprobs>,
    pub matcher: Option<Matcher>,
    pub stats: Stats,
    /// What the look-ups learn from it, if that is to be saved.
    pub lesson: Option<Lesson>,
    pub(super) config: SpeculativeConfig,
    pub(super) sampling: Sampling,
    pub(super) penalties: Penalties,
    pub(super) records: Records,
    /// The rows of the round under way: part of the prompt, or the anchor and its drafts.
    pub(super) rows: Vec<u32>,
    /// Node n is row n + 1.
    pub(super) drafts: Offer,
    /// Under a constraint, one for each row that chooses a token.
    pub(super) masks: Vec<Mask>,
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
        records: Records,
    ) -> Self {
        let penalties = Penalties::new(&sampling, &state.images.tokens(&prompt));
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
            lesson: None,
            config,
            penalties,
            sampling,
            records,
            tokens: prompt,
            rows: Vec::new(),
            drafts: Offer::default(),
            masks: Vec::new(),
            rolling_back: false,
        }
    }

    /// For a reply that goes on after a pause, and whose prompt therefore ends with these tokens of its own.
    pub fn count_as_reply(&mut self, reply: &[u32]) {
        self.penalties =
            Penalties::new(&self.sampling, &self.state.images.tokens(&self.tokens[..self.prompt_len - reply.len()]));
        reply.iter().for_each(|&token| self.penalties.count(token));
    }

    pub fn is_decoding(&self) -> bool {
        self.tokens.len() > self.prompt_len
    }

    /// The rows of the next round before any drafts: the anchor, or a chunk of the prompt.
    pub fn certain_rows(&self) -> usize {
        if self.is_decoding() { 1 } else { self.prefill_rows }
    }

    /// The most positions that the next round may write to, the drafter's included.
    pub fn most_rows(&self, capacity: &Capacity) -> usize {
        let drafts = if self.is_decoding() { self.most_drafts(capacity) } else { 0 };
        self.certain_rows() + drafts.max(MAX_BLOCK - 1)
    }

    /// The sequence as a drafter sees it.
    pub fn ask(&mut self, depth: usize) -> Ask<'_> {
        let Self { state, tokens, sampling, penalties, .. } = self;
        Ask { state, tokens, sampling, penalties, depth, branches: 0, wants_more: None }
    }

    /// The most drafts on one path that are worth verifying: the target adds a token of its own to them.
    pub(super) fn room(&self) -> usize {
        self.limit.saturating_sub(self.tokens.len() + 1).min(self.penalties.most_drafts())
    }

    /// The most drafts that it has rows and pages for. Its pages reach a block past its limit.
    pub(super) fn most_drafts(&self, capacity: &Capacity) -> usize {
        if self.room() == 0 || self.config.draft_len.is_plain() {
            return 0;
        }
        let with_pages = (self.limit + MAX_BLOCK).min(capacity.positions) - self.tokens.len();
        // Each row of a constrained reply takes a mask on the host, which the policy does not price.
        let rows = if self.is_auto() && self.matcher.is_some() { MAX_BLOCK } else { capacity.tree_rows };
        with_pages.min(rows - 1).min(self.penalties.most_drafts())
    }

    pub(super) fn is_auto(&self) -> bool {
        self.config.draft_len == DraftLen::Auto
    }

    /// Whether all look-ups draft for it. A chain of a fixed length comes from one proposer.
    pub(super) fn uses_all_lookups(&self) -> bool {
        !matches!(self.config.draft_len, DraftLen::Fixed(_) | DraftLen::Tree(0))
    }

    /// Whether its reply can show a drafter to be poor. Above a temperature of 1, even a good one may seldom be right.
    pub(super) fn is_fair_test(&self) -> bool {
        self.sampling.is_greedy() || self.sampling.temperature <= 1.0
    }

    /// Makes these the rows after the anchor.
    pub(super) fn set_drafts(&mut self, drafts: Offer) {
        self.rows.splice(1.., drafts.tokens());
        self.drafts = drafts;
    }

    pub(super) fn guesser_of(&self, node: usize) -> Option<Guesser> {
        self.drafts.nodes[node].estimate.guesser
    }

    /// The drafts on the way to a row that chooses a token, its own included.
    pub(super) fn path_to(&self, row: usize) -> Vec<u32> {
        self.drafts.path(row.checked_sub(1))
    }

    /// The row of the draft that follows `row` with this token.
    pub(super) fn row_after(&self, row: usize, token: u32) -> Option<usize> {
        self.drafts.child(row.checked_sub(1), token).map(|node| node + 1)
    }

    /// The row that each row follows, or nothing if that is the one before.
    pub(super) fn parent_rows(&self) -> Vec<u32> {
        let parents = self.drafts.nodes.iter().map(|node| node.parent.map_or(0, |parent| parent as u32 + 1));
        if self.drafts.is_chain() { Vec::new() } else { [0].into_iter().chain(parents).collect() }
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
