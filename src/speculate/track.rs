//! One request's state from round to round.

use super::acceptance::Acceptance;
use super::sampling::Penalties;
use super::{Sampling, SpeculativeConfig, Stats};
use crate::model::Sequence;

pub(crate) struct Track {
    pub sequence: Sequence,
    /// The prompt and the reply so far. Once the prompt is in, only the last token, the anchor, is yet to be fed.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The most tokens, prompt included.
    pub limit: usize,
    /// While the prompt is going in: how many of its tokens the next pass takes.
    pub prefill_rows: usize,
    pub wants_logits: bool,
    pub stats: Stats,
    pub(super) config: SpeculativeConfig,
    pub(super) sampling: Sampling,
    pub(super) penalties: Penalties,
    pub(super) acceptance: Acceptance,
    /// The rows of the pass under way: part of the prompt, or the anchor and its drafts.
    pub(super) rows: Vec<u32>,
    /// Whether its recurrent state is moved at the start of the next submission.
    pub(super) rolling_back: bool,
}

impl Track {
    pub fn new(
        sequence: Sequence,
        prompt: Vec<u32>,
        limit: usize,
        config: SpeculativeConfig,
        sampling: Sampling,
    ) -> Self {
        Self {
            sequence,
            prompt_len: prompt.len(),
            limit,
            prefill_rows: 0,
            wants_logits: false,
            stats: Stats::default(),
            config,
            penalties: Penalties::new(&sampling, &prompt),
            sampling,
            acceptance: Acceptance::default(),
            tokens: prompt,
            rows: Vec::new(),
            rolling_back: false,
        }
    }

    pub fn is_decoding(&self) -> bool {
        self.tokens.len() > self.prompt_len
    }

    /// The most drafts worth verifying: the target adds a token of its own to them.
    pub(super) fn room(&self) -> usize {
        self.limit.saturating_sub(self.tokens.len() + 1).min(self.penalties.most_drafts())
    }

    pub(super) fn drafts(&self) -> &[u32] {
        if self.is_decoding() { &self.rows[1..] } else { &[] }
    }

    /// The rows of the pass under way that choose a token.
    pub(super) fn logit_rows(&self) -> usize {
        match self.is_decoding() {
            true => self.rows.len(),
            false => usize::from(self.sequence.position() + self.rows.len() == self.prompt_len),
        }
    }
}
