//! The public interface for drafters that see tokens only, and its adapter.

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::tree::probability;
use super::{Ask, Brief, MAX_DRAFTS, MAX_TREE_DRAFTS, Proposer, Tree, last};
use crate::Result;
use crate::backend::Devices;
use crate::model::{MAX_SLOTS, Model};

/// A source of guesses at the next tokens. A wrong guess costs time and never changes the output.
///
/// One drafter serves all slots, and is called on the engine's own thread. If it panics, it is dropped with a warning,
/// and requests go on without it. If its first guess is almost never right, a warning names its type.
///
/// ```
/// use redraft::{Draft, Drafter, Engine, Request};
///
/// /// Guesses that the last token repeats.
/// struct Stutter;
///
/// impl Drafter for Stutter {
///     fn propose(&mut self, context: &[u32], draft: &mut Draft) {
///         while draft.room() > 0 {
///             draft.push(context[context.len() - 1], 0.5);
///         }
///     }
/// }
///
/// let mut draft = Draft::new(2, 768);
/// Stutter.propose(&[4, 5], &mut draft);
/// assert!(draft.tokens().eq([5, 5]));
///
/// let engine = Engine::demo().custom_drafter(Stutter).build()?;
/// let reply = engine.generate(Request::text("Ada the fox").max_tokens(8).ignore_eos(true))?;
/// assert!(reply.stats.drafted() > 0);
/// # Ok::<(), redraft::Error>(())
/// ```
pub trait Drafter: Send + 'static {
    /// Guesses what follows `context`, which is the prompt and the reply so far, and is never empty.
    /// A [`draft_window`](crate::EngineBuilder::draft_window) cuts it to its end.
    fn propose(&mut self, context: &[u32], draft: &mut Draft);

    /// A request has got a slot. No other request of this engine has its number, which [`Draft::request`] gives too.
    fn begin(&mut self, request: u64, prompt: &[u32]) {
        let _ = (request, prompt);
    }

    /// A request's reply has grown by `tokens`, of which the first `accepted` were this drafter's guesses.
    /// Every token of the reply comes through here, whether or not the drafter was asked in that round.
    fn accept(&mut self, request: u64, tokens: &[u32], accepted: usize) {
        let _ = (request, tokens, accepted);
    }

    /// A request has finished, failed or been cancelled.
    fn end(&mut self, request: u64) {
        let _ = request;
    }
}

/// The guesses of one round. See [`Drafter`].
#[derive(Clone, Debug)]
pub struct Draft {
    tree: Tree,
    /// The last guess of the chain.
    end: Option<usize>,
    request: u64,
    room: usize,
    branch_room: usize,
    vocabulary: usize,
}

impl Draft {
    /// An empty draft for `room` tokens, and as many in branches, of a vocabulary of this size, to test a drafter with.
    pub fn new(room: usize, vocabulary: usize) -> Self {
        Self { tree: Tree::default(), end: None, request: 0, room, branch_room: room, vocabulary }
    }

    /// The request that these guesses are for. See [`Drafter::begin`].
    pub fn request(&self) -> u64 {
        self.request
    }

    /// The chain of guesses so far, without any branches.
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.tree.path(self.end).into_iter()
    }

    /// How many more tokens are wanted in the chain.
    pub fn room(&self) -> usize {
        self.room
    }

    /// Adds a guess to the chain. `confidence`, from 0 to 1, is its chance of being right if those before it are; the engine
    /// corrects it from experience. A token outside the vocabulary ends the draft, and tokens past the end are ignored.
    pub fn push(&mut self, token: u32, confidence: f32) {
        if self.room == 0 || token as usize >= self.vocabulary {
            self.room = 0;
            return;
        }
        self.room -= 1;
        let known = self.tree.child(self.end, token);
        self.end = known.or_else(|| Some(self.tree.add(self.end, token, probability(confidence))));
    }

    /// How many more tokens are wanted in branches. It is 0 in a round that verifies a chain.
    pub fn branch_room(&self) -> usize {
        self.branch_room
    }

    /// Offers another continuation of the context: its tokens, each with its confidence. Those that it shares with the
    /// chain or an earlier branch take no room. The engine verifies the likeliest paths, so push the chain first.
    ///
    /// ```
    /// let mut draft = redraft::Draft::new(3, 768);
    /// draft.push(5, 0.9);
    /// draft.push(6, 0.5);
    /// draft.branch([(5, 0.9), (7, 0.4), (8, 0.9)]);
    /// assert!(draft.tokens().eq([5, 6]) && draft.branch_room() == 1);
    /// assert!(draft.paths().eq([vec![5, 6], vec![5, 7, 8]]));
    /// ```
    pub fn branch(&mut self, guesses: impl IntoIterator<Item = (u32, f32)>) {
        let mut parent = None;
        for (token, confidence) in guesses {
            parent = match self.tree.child(parent, token) {
                Some(known) => Some(known),
                None if self.branch_room == 0 || token as usize >= self.vocabulary => return,
                None => {
                    self.branch_room -= 1;
                    Some(self.tree.add(parent, token, probability(confidence)))
                }
            };
        }
    }

    /// The tokens of each whole path through the guesses so far.
    pub fn paths(&self) -> impl Iterator<Item = Vec<u32>> {
        let leaves = (0..self.tree.len()).filter(|&node| self.tree.children(Some(node)).next().is_none());
        leaves.map(|leaf| self.tree.path(Some(leaf)))
    }
}

/// Runs a user's [`Drafter`], until it panics.
pub(crate) struct Custom {
    drafter: Option<Box<dyn Drafter>>,
    name: &'static str,
    window: Option<usize>,
    /// The number of each slot's request.
    requests: [u64; MAX_SLOTS],
    requests_begun: u64,
}

impl Custom {
    pub fn new(drafter: Box<dyn Drafter>, name: &'static str, window: Option<usize>) -> Self {
        Self { drafter: Some(drafter), name, window, requests: [0; MAX_SLOTS], requests_begun: 0 }
    }

    /// Returns whether the drafter is still sound.
    fn call(&mut self, hook: impl FnOnce(&mut dyn Drafter)) -> bool {
        let Some(drafter) = &mut self.drafter else { return false };
        let Err(panic) = catch_unwind(AssertUnwindSafe(|| hook(drafter.as_mut()))) else { return true };
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let message = message.unwrap_or("no message");
        tracing::warn!("the custom drafter failed ({message}); requests go on without it, with the same output");
        // Half-changed, it may panic again as it is dropped.
        let _ = catch_unwind(AssertUnwindSafe(|| self.drafter = None));
        false
    }
}

impl Proposer for Custom {
    fn kind(&self) -> &'static str {
        "custom"
    }

    fn name(&self) -> &str {
        self.name
    }

    fn max_drafts(&self) -> usize {
        if self.drafter.is_some() { MAX_DRAFTS } else { 0 }
    }

    fn max_depth(&self) -> usize {
        if self.drafter.is_some() { MAX_TREE_DRAFTS } else { 0 }
    }

    fn propose(&mut self, model: &mut Model, _: &mut Devices, asks: &mut [Ask]) -> Result<Vec<Tree>> {
        let propose = |ask: &Ask| {
            let (request, context) = (self.requests[ask.state.slot()], last(ask.tokens, self.window));
            let images = &ask.state.images;
            let context = &*if images.all.is_empty() { Cow::Borrowed(context) } else { images.tokens(context).into() };
            let mut draft =
                Draft { request, branch_room: ask.branches, ..Draft::new(ask.depth, model.logits.vocabulary) };
            if self.call(|drafter| drafter.propose(context, &mut draft)) { draft.tree } else { Tree::default() }
        };
        Ok(asks.iter().map(propose).collect())
    }

    fn begin(&mut self, slot: usize, prompt: &[u32], _: &Brief) {
        self.requests_begun += 1;
        let request = self.requests_begun;
        self.requests[slot] = request;
        self.call(|drafter| drafter.begin(request, prompt));
    }

    fn commit(&mut self, slot: usize, tokens: &[u32], accepted: usize) {
        let request = self.requests[slot];
        self.call(|drafter| drafter.accept(request, tokens, accepted));
    }

    fn end(&mut self, slot: usize, _: &[u32], _: usize) {
        let request = self.requests[slot];
        self.call(|drafter| drafter.end(request));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_outside_the_vocabulary_ends_the_draft() {
        let mut draft = Draft::new(3, 10);
        for token in [1, 10, 2] {
            draft.push(token, f32::NAN);
        }
        draft.branch([(3, 2.0), (10, 1.0), (4, 1.0)]);
        assert!(draft.tree.nodes.iter().map(|node| (node.token, node.estimate)).eq([(1, 0.0), (3, 1.0)]));
    }
}
