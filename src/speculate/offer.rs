//! Drafts that could be verified, each with its chance, and the choice among them.

use super::proposers::{Guesser, Records};
use crate::draft::Tree;

#[derive(Clone, Copy, Debug)]
pub(super) struct Estimate {
    /// The chance that the draft is accepted if its parent is.
    pub rate: f32,
    /// `None` if a constraint forces it.
    pub guesser: Option<Guesser>,
    /// The drafter has proposed it, whoever gets the credit.
    is_drafters: bool,
}

impl Estimate {
    pub fn new(rate: f32, guesser: Option<Guesser>) -> Self {
        Self { rate, guesser, is_drafters: guesser == Some(Guesser::Drafter) }
    }

    pub fn is_from(&self, guesser: Guesser) -> bool {
        self.guesser == Some(guesser) || self.is_drafters && guesser == Guesser::Drafter
    }
}

pub(super) type Offer = Tree<Estimate>;

impl Offer {
    pub(super) fn of(tree: &Tree, rates: Vec<f32>, guesser: Guesser) -> Self {
        let mut offer = Self::default();
        for (node, rate) in tree.nodes.iter().zip(rates) {
            offer.add(node.parent, node.token, Estimate::new(rate, Some(guesser)));
        }
        offer
    }

    /// For each draft, the chance that it is accepted.
    pub(super) fn chances(&self) -> Vec<f32> {
        let mut chances: Vec<f32> = Vec::new();
        for node in &self.nodes {
            chances.push(node.parent.map_or(1.0, |parent| chances[parent]) * node.estimate.rate);
        }
        chances
    }

    /// The accepted drafts to expect from its first choices alone.
    fn worth(&self) -> f32 {
        let chances = self.chances();
        self.trunk().map(|node| chances[node]).sum()
    }

    /// Lowers the rate of each draft in whose place the drafter has `drafted` another, by its guesser's record there.
    pub(super) fn discount_dissent(&mut self, drafted: &Tree, records: &mut Records) {
        let mut places: Vec<Option<usize>> = Vec::new();
        for node in &mut self.nodes {
            let parent = node.parent.map_or(Some(None), |parent| places[parent].map(Some));
            places.push(parent.and_then(|parent| drafted.child(parent, node.token)));
            let first_choice = parent.and_then(|parent| drafted.children(parent).next());
            if let Some(guesser) = node.estimate.guesser
                && first_choice.is_some_and(|first| drafted.nodes[first].token != node.token)
            {
                let record = records.of(guesser);
                if node.parent.is_none() {
                    record.dissented(node.token, node.estimate.rate);
                }
                node.estimate.rate *= record.trust_in_dissent();
            }
        }
    }

    /// This and an `earlier` offer as one tree, or the better of them where no branches are wanted.
    pub(super) fn merged(mut self, earlier: Self, may_branch: bool) -> Self {
        if may_branch {
            self.graft(&earlier);
        } else if self.is_empty() || earlier.worth() > self.worth() {
            return earlier;
        }
        self
    }

    /// Adds another's drafts as more branches. Drafts that both have go to the credit of the better.
    fn graft(&mut self, other: &Self) {
        let (is_better, own_len, mut places) = (other.worth() > self.worth(), self.len(), Vec::new());
        for node in &other.nodes {
            let (Estimate { mut rate, guesser, .. }, parent) =
                (node.estimate, node.parent.map(|parent| places[parent]));
            if let Some(known) = self.child(parent, node.token) {
                // Proposers err together. In replays, any higher chance for a draft that two have made cost speed.
                let own = &mut self.nodes[known].estimate;
                *own = Estimate {
                    rate: own.rate.max(rate),
                    guesser: if is_better { guesser } else { own.guesser },
                    ..*own
                };
                places.push(known);
                continue;
            }
            // Siblings cannot both be right, so the less likely gives way. Those of one offer allow for that already.
            for sibling in self.children(parent).filter(|&sibling| sibling < own_len).collect::<Vec<_>>() {
                let other = &mut self.nodes[sibling].estimate.rate;
                let (low, high) = if rate < *other { (&mut rate, *other) } else { (other, rate) };
                *low *= (1.0 - high) / (1.0 - *low * high).max(f32::EPSILON);
            }
            places.push(self.add(parent, node.token, Estimate::new(rate, guesser)));
        }
    }

    /// The drafts down to this depth with their chances, likeliest first. Every start of the list is a tree, in which
    /// the drafter's first choices go as deep as its other drafts.
    pub(super) fn ranked(&self, deepest: usize) -> Vec<(usize, f32)> {
        let trunk: Vec<usize> = self.trunk().collect();
        let (mut chances, mut depths): (Vec<f32>, Vec<usize>) = (Vec::new(), Vec::new());
        for (index, node) in self.nodes.iter().enumerate() {
            let (reached, depth) = node.parent.map_or((1.0, 0), |parent| (chances[parent], depths[parent] + 1));
            let is_drafted = node.estimate.guesser == Some(Guesser::Drafter);
            let first_choice = trunk.get(depth).filter(|&&first| first < index && is_drafted);
            chances.push((reached * node.estimate.rate).min(first_choice.map_or(1.0, |&first| chances[first])));
            depths.push(depth);
        }
        let mut ranked: Vec<_> = chances.into_iter().enumerate().filter(|&(node, _)| depths[node] < deepest).collect();
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        // However good a look-up seems, the drafter's first choice is verified beside it.
        if let Some(place) =
            ranked.iter().position(|&(node, _)| Some(&node) == trunk.first()).filter(|&place| place > 1)
        {
            ranked[1..=place].rotate_right(1);
        }
        ranked
    }

    /// Of the `ranked` drafts, the likeliest, its likeliest child, and so on.
    pub(super) fn likeliest_path(&self, ranked: &[(usize, f32)]) -> Vec<(usize, f32)> {
        let mut end = None;
        let goes_on = |&(node, _): &(usize, f32)| (self.nodes[node].parent == end).then(|| end = Some(node)).is_some();
        ranked.iter().copied().filter(goes_on).collect()
    }

    /// The `ranked` drafts, depth first and in this order among siblings. So the likeliest path is the first rows, which
    /// need no moving once they are accepted.
    pub(super) fn only(&self, ranked: &[(usize, f32)]) -> Self {
        let children = |of: Option<usize>, parent: Option<usize>| {
            ranked
                .iter()
                .rev()
                .filter(move |(node, _)| self.nodes[*node].parent == of)
                .map(move |(node, _)| (*node, parent))
        };
        let (mut kept, mut due) = (Self::default(), children(None, None).collect::<Vec<_>>());
        while let Some((node, parent)) = due.pop() {
            let added = kept.add(parent, self.nodes[node].token, self.nodes[node].estimate);
            due.extend(children(Some(node), Some(added)));
        }
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::draft::{Copier, Proposer};
    use crate::speculate::proposers::Proposers;

    const COPY: Guesser = Guesser::Lookup(0);

    fn offer(nodes: &[(Option<usize>, u32, f32)], guesser: Guesser) -> Offer {
        let mut offer = Offer::default();
        for &(parent, token, rate) in nodes {
            offer.add(parent, token, Estimate::new(rate, Some(guesser)));
        }
        offer
    }

    fn paths(offer: &Offer) -> Vec<Vec<u32>> {
        (0..offer.len()).map(|node| offer.path(Some(node))).collect()
    }

    #[test]
    fn the_first_choices_go_as_deep_as_any_other_path() {
        let tree = offer(&[(None, 1, 0.5), (Some(0), 2, 0.1), (None, 3, 0.4), (Some(2), 4, 0.9)], Guesser::Drafter);
        assert_eq!(paths(&tree.only(&tree.ranked(9)[..3])), [&[1][..], &[1, 2], &[3]]);
        assert_eq!(paths(&tree.only(&tree.ranked(1))), [[1], [3]]);
    }

    #[test]
    fn a_copy_shares_its_start_and_may_become_the_likeliest_path() {
        let mut tree = offer(&[(None, 1, 0.9), (Some(0), 2, 0.5)], Guesser::Drafter);
        tree.graft(&offer(&[(None, 1, 0.9), (Some(0), 7, 0.9), (Some(1), 8, 0.9)], COPY));
        let tree = tree.only(&tree.ranked(9));
        assert_eq!(paths(&tree), [&[1][..], &[1, 7], &[1, 7, 8], &[1, 2]]);
        let guessers = tree.nodes.iter().flat_map(|node| node.estimate.guesser);
        assert!(guessers.eq([COPY, COPY, COPY, Guesser::Drafter]));
        assert!(tree.nodes[1].estimate.rate + tree.nodes[3].estimate.rate <= 1.0);
    }

    #[test]
    fn a_look_up_that_contradicts_the_drafter_keeps_the_trust_that_it_has_earned_there() {
        let rates_once_the_token_was = |token: u32| {
            let lookups: Vec<Box<dyn Proposer>> = vec![Box::new(Copier::new(1, None))];
            let (mut records, mut drafted) = (Records::blank(&Proposers { lookups, drafter: None }), Tree::default());
            [1, 2].into_iter().for_each(|token| drafted.push(token, 0.9));
            let round = |_| {
                let nodes = [(None, 5, 0.5), (Some(0), 6, 0.5), (None, 1, 0.4), (Some(2), 7, 0.5)];
                let mut looked_up = offer(&nodes, COPY);
                looked_up.discount_dissent(&drafted, &mut records);
                records.observe(token);
                looked_up.nodes.iter().map(|node| (node.estimate.rate * 10.0).round() / 10.0).collect::<Vec<_>>()
            };
            (0..50).map(round).collect::<Vec<_>>().pop().unwrap()
        };
        assert_eq!(rates_once_the_token_was(1), [0.0, 0.5, 0.4, 0.0]);
        assert_eq!(rates_once_the_token_was(5), [0.5, 0.5, 0.4, 0.5]);
    }

    #[test]
    fn a_tree_keeps_its_shape_and_its_own_siblings_their_chances_when_it_is_merged() {
        let earlier = offer(&[(None, 5, 0.5), (None, 1, 0.25), (Some(0), 6, 0.5), (Some(1), 7, 0.5)], COPY);
        let tree = offer(&[(None, 1, 0.2)], Guesser::Drafter).merged(earlier.clone(), true);
        assert_eq!(paths(&tree), [&[1][..], &[5], &[5, 6], &[1, 7]]);
        assert_eq!(Offer::default().merged(earlier.clone(), true).chances(), earlier.chances());
    }
}
