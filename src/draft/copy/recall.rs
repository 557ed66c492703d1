//! The texts of earlier requests, with an index to find the context's end in them.
//!
//! All texts lie end to end, and the oldest are dropped. Each position links to the last one before it whose scope and
//! preceding tokens have the same hash.

use std::collections::VecDeque;
use std::sync::Arc;

use super::passage::{LONGEST_MATCH, Passage, Source, shared_end};
use crate::draft::Scope;

/// The tokens that are kept, of all scopes together. Each takes 12 bytes.
const MOST_TOKENS: usize = 1 << 19;
const BUCKETS: usize = 1 << 17;
/// A shorter match in another request says too little.
const SHORTEST_MATCH: usize = 3;
/// The most links that a search follows.
const MOST_LINKS: usize = 64;

struct Text {
    scope: Scope,
    /// The position of its first token.
    start: u64,
    tokens: Arc<[u32]>,
    /// For each token, the position that it links to. Nothing links to a first token, so 0 ends the chain.
    links: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Recall {
    /// Oldest first.
    texts: VecDeque<Text>,
    /// For each bucket, its latest position.
    latest: Vec<u64>,
    end: u64,
}

fn bucket(scope: Scope, before: &[u32]) -> Option<usize> {
    Some(scope.hash(before.last_chunk::<SHORTEST_MATCH>()?) as usize % BUCKETS)
}

impl Recall {
    /// Keeps a request's tokens, less the first `known`, which an earlier request has had.
    pub fn add(&mut self, scope: Scope, tokens: &[u32], known: usize) {
        let tokens = &tokens[known.saturating_sub(LONGEST_MATCH).max(tokens.len().saturating_sub(MOST_TOKENS))..];
        let start = self.end;
        self.end += tokens.len() as u64;
        while self.texts.front().is_some_and(|oldest| self.end - oldest.start > MOST_TOKENS as u64) {
            self.texts.pop_front();
        }
        self.latest.resize(BUCKETS, 0);
        let link = |at: usize| {
            bucket(scope, &tokens[..at]).map_or(0, |it| std::mem::replace(&mut self.latest[it], start + at as u64))
        };
        let links = (0..tokens.len()).map(link).collect();
        self.texts.push_back(Text { scope, start, tokens: tokens.into(), links });
    }

    /// After the longest match in the texts of `scope`, and of several the latest.
    pub fn find(&self, scope: Scope, context: &[u32]) -> Option<Passage> {
        let place = |position: u64| {
            let text = &self.texts[self.texts.partition_point(|text| text.start < position).checked_sub(1)?];
            Some((text, (position - text.start) as usize))
        };
        let first = place(*self.latest.get(bucket(scope, context)?)?);
        let places = std::iter::successors(first, |&(text, at)| place(text.links[at])).take(MOST_LINKS);
        let own = places.filter(|(text, _)| text.scope == scope);
        let runs = own.map(|(text, next)| (shared_end(&text.tokens[..next], context), text, next));
        let (run, text, next) = runs.max_by_key(|&(run, text, next)| (run, text.start + next as u64))?;
        (run >= SHORTEST_MATCH).then(|| Passage { source: Source::Other(text.tokens.clone()), next, run })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_texts_give_way() {
        let (mut recall, scope, length) = (Recall::default(), Scope::of(None), MOST_TOKENS as u32 / 4);
        for text in 0..6 {
            recall.add(scope, &(text * length..(text + 1) * length).collect::<Vec<_>>(), 0);
        }
        let is_kept = |text: u32| recall.find(scope, &[5, 6, 7].map(|at| text * length + at)).is_some();
        assert_eq!([0, 1, 2, 3, 4, 5].map(is_kept), [false, false, true, true, true, true]);
        assert_eq!(recall.texts.iter().map(|text| text.tokens.len()).sum::<usize>(), MOST_TOKENS);
    }
}
