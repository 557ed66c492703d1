//! What a round produces: tokens, and figures about how they came.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize};

use crate::backend::FORBIDDEN;
use crate::model::Candidates;

/// One generated token. See [`Event`](crate::Event) for an example.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Token {
    /// The token's id in the vocabulary.
    pub id: u32,
    /// Whether a draft had it.
    pub origin: Origin,
    /// If the request asked for [`logprobs`](crate::Request::logprobs).
    pub logprobs: Option<Logprobs>,
    /// The row that it was chosen from, before any penalty, if the request asked for [`logits`](crate::Request::logits).
    pub logits: Option<Vec<f32>>,
}

/// How a [`Token`] came about. It is the same token either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// The target chose it where there was no draft.
    Target,
    /// The token was drafted, and the target agreed.
    Drafted,
    /// The target chose it in place of a wrong draft.
    Corrected,
}

/// Natural logarithms of probabilities, after penalties, bias and a constraint, and before temperature and truncation.
///
/// ```
/// # use redraft::{Engine, Request};
/// let engine = Engine::demo().build()?;
/// let reply = engine.generate(Request::text("Ada the fox").max_tokens(1).logprobs(3))?;
/// assert_eq!(reply.logprobs[0].top[0], (reply.tokens[0], reply.logprobs[0].logprob));
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Logprobs {
    /// Of the chosen token.
    pub logprob: f32,
    /// The most likely ids, best first.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(super) fn new(Candidates { tokens, log_sum }: &Candidates, chosen_logit: f32, count: usize) -> Self {
        let logprob = |logit: f32| (logit - log_sum).clamp(f32::MIN, 0.0);
        let possible = tokens.iter().take(count).filter(|(_, logit)| *logit > FORBIDDEN);
        Self { logprob: logprob(chosen_logit), top: possible.map(|&(id, logit)| (id, logprob(logit))).collect() }
    }
}

/// One pass of the target over an anchor and its drafts. A plain step has no drafts. See [`Stats`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Round {
    /// The position of the first row.
    pub anchor: usize,
    /// The drafts that were verified, up to the end of the reply. Of a tree: the kept path, and the likeliest drafts
    /// that followed it.
    pub draft: Vec<u32>,
    /// How many of them were kept.
    pub accepted: usize,
    /// Whose they were: `dflash`, `dspark`, `mtp`, `assistant`, `model`, `copy`, `successors`, `custom`, or `forced` by a
    /// constraint. `None` without drafts. If a path has drafts of two, it is the maker of the last that was kept.
    pub drafter: Option<&'static str>,
    /// All the drafts of a tree, parents first. It is empty for a chain, unless a tree was asked for.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<Node>,
}

impl Round {
    /// The drafts on its longest path.
    fn depth(&self) -> usize {
        let mut depths = Vec::new();
        for node in &self.nodes {
            depths.push(1 + node.parent.and_then(|parent| depths.get(parent)).unwrap_or(&0));
        }
        depths.into_iter().fold(self.draft.len(), usize::max)
    }
}

/// One draft of a tree. See [`Round`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Node {
    /// The token's id in the vocabulary.
    pub token: u32,
    /// The index of the draft that it follows. `None` if it follows the anchor.
    pub parent: Option<usize>,
}

/// Derived, it could read only text that lives for ever.
impl<'de> Deserialize<'de> for Round {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        const DRAFTERS: [&str; 9] = [
            "dflash",
            "dspark",
            "mtp",
            "assistant",
            "model",
            "copy",
            "successors",
            "custom",
            super::constraining::FORCED,
        ];
        #[derive(Deserialize)]
        struct Stored {
            anchor: usize,
            draft: Vec<u32>,
            accepted: usize,
            drafter: Option<String>,
            #[serde(default)]
            nodes: Vec<Node>,
        }
        let Stored { anchor, draft, accepted, drafter, nodes } = Stored::deserialize(deserializer)?;
        let known = |name: String| {
            let known = DRAFTERS.into_iter().find(|known| *known == name);
            known.ok_or_else(|| serde::de::Error::unknown_variant(&name, &DRAFTERS))
        };
        Ok(Self { anchor, draft, accepted, drafter: drafter.map(known).transpose()?, nodes })
    }
}

/// How one reply was produced. A pass that serves several requests counts in full for each.
///
/// ```
/// # use redraft::{DraftLen, Engine, Message, Request, SpeculativeConfig};
/// let engine = Engine::demo().build()?;
/// let request = Request::chat([Message::user("Write the 7 times table up to 9.")])
///     .speculation(SpeculativeConfig { draft_len: DraftLen::Fixed(7), ..Default::default() });
/// let stats = engine.generate(request)?.stats;
/// assert!(stats.tokens_per_round() > 2.0 && stats.accepted() <= stats.drafted());
/// assert_eq!(stats.acceptance_by_position().len(), 7);
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Stats {
    /// Every round after the prompt, in order.
    pub rounds: Vec<Round>,
    /// The prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
    /// Waiting for a slot.
    pub queue_time: Duration,
    /// From getting a slot to the first token.
    pub prefill_time: Duration,
    /// From the first token to the last.
    pub decode_time: Duration,
    /// The part of `decode_time` spent drafting.
    pub draft_time: Duration,
    /// The part of `decode_time` spent verifying.
    pub verify_time: Duration,
    /// The part of `decode_time` spent bringing the recurrent state to the last accepted token.
    pub rollback_time: Duration,
    /// Finding the tokens that a constraint allows, on the reply's own thread.
    pub mask_time: Duration,
    /// The images that the tower encoded for this reply. The prompt's others were in a cache.
    #[serde(default)]
    pub encoded_images: usize,
    /// From the start of each of those to its end. It is mostly a part of `prefill_time`.
    #[serde(default)]
    pub image_time: Duration,
}

impl Stats {
    /// The drafts that were verified.
    pub fn drafted(&self) -> usize {
        self.rounds.iter().map(|round| round.draft.len().max(round.nodes.len())).sum()
    }

    /// The drafts that were kept.
    pub fn accepted(&self) -> usize {
        self.rounds.iter().map(|round| round.accepted).sum()
    }

    /// The rounds that rejected a draft.
    pub fn rollbacks(&self) -> usize {
        self.rounds.iter().filter(|round| round.accepted < round.draft.len().max(round.nodes.len())).count()
    }

    /// The accepted drafts and the target's own token, on average. 1 is plain decoding.
    pub fn tokens_per_round(&self) -> f64 {
        1.0 + self.accepted() as f64 / self.rounds.len().max(1) as f64
    }

    /// For the first draft of a round, the second and so on: the share that was kept, among rounds that had one.
    pub fn acceptance_by_position(&self) -> Vec<f64> {
        let depths: Vec<usize> = self.rounds.iter().map(Round::depth).collect();
        let share = |position: usize| {
            let kept = self.rounds.iter().filter(|round| round.accepted > position).count();
            kept as f64 / depths.iter().filter(|&&depth| depth > position).count() as f64
        };
        (0..depths.iter().copied().max().unwrap_or(0)).map(share).collect()
    }
}
