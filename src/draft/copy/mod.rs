//! Drafts that are copied: from the context, from the client's prediction, or from an earlier request of the same scope.

mod passage;
mod recall;

use std::sync::Arc;

pub(super) use self::passage::LONGEST_MATCH;
use self::passage::{Passage, Source, Trail};
use self::recall::Recall;
use super::{Ask, Brief, Lesson, MAX_TREE_DRAFTS, Proposer, Scope, Tree};
use crate::Result;
use crate::backend::Devices;
use crate::model::Model;

/// The most passages that are offered beside the best, and the most tokens of each.
const OTHER_PASSAGES: usize = 2;
const OTHER_DEPTH: usize = 7;

/// Copies what followed the longest earlier occurrence of the context's end.
pub(crate) struct Copier {
    /// Only so many of the context's last tokens are searched.
    window: Option<usize>,
    slots: Vec<Copying>,
    recall: Recall,
}

/// What one request may copy from, and where it has been copying.
#[derive(Clone, Default)]
struct Copying {
    scope: Option<Scope>,
    prediction: Option<Arc<[u32]>>,
    trail: Trail,
    /// The tokens that were kept for recall when it was paused.
    recalled: usize,
}

impl Copier {
    pub fn new(slots: usize, window: Option<usize>) -> Self {
        Self { window, slots: vec![Copying::default(); slots], recall: Recall::default() }
    }

    /// A chain of `depth`, and at most `branches` more drafts.
    fn draft(&mut self, slot: usize, context: &[u32], depth: usize, branches: usize) -> Tree {
        let Copying { scope, prediction, trail, .. } = &mut self.slots[slot];
        let start = self.window.map_or(0, |window| context.len().saturating_sub(window));
        let mut passages = trail.follow(context);
        passages.extend(prediction.clone().and_then(|text| Passage::search(Source::Other(text), 0, context)));
        passages.extend(Passage::search(Source::Context, start, context));
        passages.extend(scope.and_then(|scope| self.recall.find(scope, context)));
        passages.sort_by_key(|passage| std::cmp::Reverse(passage.run));
        trail.lead(passages.first().cloned(), context.len());

        let mut tree = Tree::default();
        for passage in passages.iter().take(1 + OTHER_PASSAGES) {
            let room = if tree.is_empty() { depth } else { depth.min(OTHER_DEPTH) };
            let most = if tree.is_empty() { depth } else { tree.trunk().count() + branches };
            let mut parent = None;
            for (token, confidence) in passage.guesses(context).take(room) {
                parent = match tree.child(parent, token) {
                    None if tree.len() >= most => break,
                    known => known.or_else(|| Some(tree.add(parent, token, confidence))),
                };
            }
        }
        tree
    }
}

impl Proposer for Copier {
    fn kind(&self) -> &'static str {
        "copy"
    }

    fn max_depth(&self) -> usize {
        MAX_TREE_DRAFTS
    }

    fn propose(&mut self, _: &mut Model, _: &mut Devices, asks: &mut [Ask]) -> Result<Vec<Tree>> {
        Ok(asks.iter().map(|ask| self.draft(ask.state.slot(), ask.tokens, ask.depth, ask.branches)).collect())
    }

    fn begin(&mut self, slot: usize, prompt: &[u32], brief: &Brief) {
        let prediction = brief.prediction.clone();
        let trail = prediction.clone().map(|text| Trail::at_start_of(text, prompt.len() - brief.written));
        let recalled = if brief.written > 0 { prompt.len() } else { 0 };
        self.slots[slot] =
            Copying { scope: brief.learning_scope(), prediction, trail: trail.unwrap_or_default(), recalled };
    }

    fn study(&mut self, scope: Scope, lesson: &Lesson) {
        self.recall.add(scope, &lesson.tokens, 0);
    }

    fn end(&mut self, slot: usize, tokens: &[u32], cached: usize) {
        if let Copying { scope: Some(scope), recalled, .. } = std::mem::take(&mut self.slots[slot]) {
            self.recall.add(scope, tokens, cached.max(recalled));
        }
    }
}

#[cfg(test)]
mod tests;
