//! Fits a round's drafts to each reply's constraint, and finds the allowed tokens for every row.

use std::time::Instant;

use super::offer::{Estimate, Offer};
use super::{DraftLen, Sequence};
use crate::constraint::Matcher;
use crate::model::{Capacity, MAX_BLOCK};

/// The name, in a [`Round`](super::Round), of drafts that only the constraint made.
pub(super) const FORCED: &str = "forced";

/// The pass has room for `spare_rows` more.
pub(super) fn constrain(sequences: &mut [Sequence], capacity: &Capacity, mut spare_rows: usize) {
    for sequence in sequences.iter_mut().filter(|sequence| sequence.logit_rows() > 0) {
        let (began, is_decoding, offered) = (Instant::now(), sequence.is_decoding(), sequence.drafts.len());
        let wanted = match sequence.config.draft_len {
            _ if !is_decoding => 0,
            DraftLen::Auto => offered.max(MAX_BLOCK - 1),
            DraftLen::Fixed(length) => length.min(MAX_BLOCK - 1),
            DraftLen::Tree(size) => size,
        };
        let (most, deepest) = (wanted.min(sequence.most_drafts(capacity)).min(offered + spare_rows), sequence.room());
        let Some(matcher) = &mut sequence.matcher else { continue };
        let mut fitting = Fitting { matcher, offer: &sequence.drafts, most, deepest, kept: Offer::default() };
        fitting.go_on(&[], None, sequence.drafts.children(None).collect());
        if is_decoding {
            let kept = fitting.kept;
            spare_rows = spare_rows + offered - kept.len();
            sequence.set_drafts(kept);
            sequence.stats.mask_time += began.elapsed();
        }
    }
}

/// Keeps each path of an offer up to its first forbidden token, and adds the tokens that are forced, which cannot fail.
struct Fitting<'a> {
    matcher: &'a mut Matcher,
    offer: &'a Offer,
    most: usize,
    deepest: usize,
    kept: Offer,
}

impl Fitting<'_> {
    /// `path` leads to the kept node `parent`, after which the offer has the nodes `offered`.
    fn go_on(&mut self, path: &[u32], parent: Option<usize>, offered: Vec<usize>) {
        let Ok(allowed) = self.matcher.explore(path) else { return };
        let offered = offered.into_iter().map(|node| (self.offer.nodes[node].token, Some(node)));
        let mut next: Vec<_> = offered.filter(|&(token, _)| allowed.is_none_or(|it| it.contains(token))).collect();
        if next.is_empty() {
            next.extend(allowed.and_then(|allowed| allowed.only()).map(|forced| (forced, None)));
        }
        for (token, node) in next {
            let path = [path, &[token]].concat();
            // An end token needs no row after it, and a row without its mask could give another token than plain decoding.
            let has_room = self.kept.len() < self.most && path.len() <= self.deepest;
            if !has_room || self.matcher.is_end(token) || self.matcher.explore(&path).is_err() {
                continue;
            }
            let estimate = node.map_or(Estimate::new(1.0, None), |node| self.offer.nodes[node].estimate);
            let added = self.kept.add(parent, token, estimate);
            self.go_on(&path, Some(added), node.iter().flat_map(|&node| self.offer.children(Some(node))).collect());
        }
    }
}
