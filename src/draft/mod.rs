//! Who guesses the next tokens. A guess can change the speed of a reply, and nothing else.

mod assistant;
mod brief;
mod choice;
mod copy;
mod custom;
mod dflash;
mod foreign;
mod fusion;
mod head;
mod lesson;
mod load;
mod mtp;
mod rehearsal;
mod small_model;
mod steps;
mod successors;
mod tree;

pub(crate) use brief::{Brief, Scope};
pub(crate) use choice::WIDTH;
pub(crate) use copy::Copier;
pub(crate) use custom::Custom;
pub use custom::{Draft, Drafter};
pub(crate) use lesson::Lesson;
pub(crate) use load::DraftNetwork;
pub(crate) use rehearsal::record_catch_up;
pub(crate) use successors::Successors;
pub(crate) use tree::Tree;

use crate::Result;
use crate::backend::{Devices, MAX_TREE_ROWS};
use crate::model::{MAX_BLOCK, Model, SequenceState};
use crate::sampling::{Penalties, Sampling};

/// A verified block also holds the anchor.
const MAX_DRAFTS: usize = MAX_BLOCK - 1;
const MAX_TREE_DRAFTS: usize = MAX_TREE_ROWS - 1;

/// A drafter, as the round sees it. One that has a network keeps its memory in the target's `Model`.
pub(crate) trait Proposer: Send {
    /// The drafter's name in a [`Round`](crate::Round).
    fn kind(&self) -> &'static str;

    /// What a user knows it by: its file's or folder's name, if it has one.
    fn name(&self) -> &str {
        self.kind()
    }

    /// In a chain.
    fn max_drafts(&self) -> usize {
        MAX_DRAFTS
    }

    /// How deep it can go in a tree.
    fn max_depth(&self) -> usize {
        self.max_drafts()
    }

    /// Whether it takes a pass for each draft, and not one for them all.
    fn is_stepwise(&self) -> bool {
        false
    }

    /// Whether it has far more than a round's tokens to take in before it can draft for this sequence.
    fn has_backlog(&self, state: &SequenceState) -> bool {
        state.drafter_backlog().len() > MAX_BLOCK
    }

    /// For each sequence, a trunk of at most its `depth`, which is at least 1, and at most its `branches` other nodes.
    fn propose(&mut self, model: &mut Model, devices: &mut Devices, asks: &mut [Ask]) -> Result<Vec<Tree>>;

    /// Records what brings its memory to each sequence's position: before a checkpoint, or before the target would
    /// outrun it.
    fn catch_up(&mut self, _model: &mut Model, _asks: &mut [Ask]) -> Result<()> {
        Ok(())
    }

    /// Records its largest work, so that the backends can get ready for it.
    fn rehearse(&mut self, _model: &mut Model) -> Result<()> {
        Ok(())
    }

    /// A request has taken `slot`.
    fn begin(&mut self, _slot: usize, _prompt: &[u32], _brief: &Brief) {}

    /// Whether it wants to [`learn`](Self::learn).
    fn learns(&self) -> bool {
        false
    }

    /// Shows it the target's `leading` tokens, with their chances, after the slot's `tokens` and the drafts of `path`.
    fn learn(&mut self, _slot: usize, _tokens: &[u32], _path: &[u32], _leading: &[(u32, f32)]) {}

    /// Shows it what a request of an earlier process has taught.
    fn study(&mut self, _scope: Scope, _lesson: &Lesson) {}

    /// The slot's reply has grown by `tokens`, of which the first `accepted` were this drafter's.
    fn commit(&mut self, _slot: usize, _tokens: &[u32], _accepted: usize) {}

    /// A request has left `slot` with these tokens, of which the first `cached` came from the prefix cache.
    fn end(&mut self, _slot: usize, _tokens: &[u32], _cached: usize) {}
}

/// One sequence, as a drafter sees it.
pub(crate) struct Ask<'a> {
    pub state: &'a mut SequenceState,
    /// The prompt and the reply so far.
    pub tokens: &'a [u32],
    pub sampling: &'a Sampling,
    pub penalties: &'a Penalties,
    /// The most first choices wanted.
    pub depth: usize,
    /// The most drafts wanted beside those.
    pub branches: usize,
    /// Lets a stepwise drafter stop short of `depth`. The host then waits for each draft, to ask this.
    pub wants_more: Option<WantsMore<'a>>,
}

/// Whether a chain is worth another draft.
pub(crate) type WantsMore<'a> = Box<dyn Fn(&Tree) -> bool + 'a>;

impl Ask<'_> {
    /// The last token of the reply, which the target has not taken in yet.
    fn anchor(&self) -> u32 {
        self.tokens[self.state.position()]
    }
}

/// How many tokens two texts start with alike.
pub(crate) fn shared_start(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// The end of `tokens` that lies within a window.
fn last(tokens: &[u32], window: Option<usize>) -> &[u32] {
    &tokens[window.map_or(0, |window| tokens.len().saturating_sub(window))..]
}

/// Cuts `asks` into the fewest runs whose backlogs fit a pass of `most_rows`.
fn backlog_batches<'a, 'b>(mut asks: &'a mut [Ask<'b>], most_rows: usize) -> Vec<&'a mut [Ask<'b>]> {
    let mut batches = Vec::new();
    while !asks.is_empty() {
        let mut rows = 0;
        let fits = |ask: &&Ask| {
            rows += ask.state.drafter_backlog().len();
            rows <= most_rows
        };
        let count = asks.iter().take_while(fits).count().max(1);
        batches.extend(asks.split_off_mut(..count));
    }
    batches
}
