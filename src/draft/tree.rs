//! Drafts, and how they descend from each other. A chain is a tree.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

/// Parents come first. A node's first child is its drafter's first choice, and the first choices make the *trunk*.
///
/// A drafter's `estimate` is its confidence, from 0 to 1, that a node is right if its parent is.
#[derive(Clone, Debug)]
pub(crate) struct Tree<E = f32> {
    pub nodes: Vec<Node<E>>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Node<E = f32> {
    pub token: u32,
    /// `None` is the anchor.
    pub parent: Option<usize>,
    pub estimate: E,
}

impl<E> Default for Tree<E> {
    fn default() -> Self {
        Self { nodes: Vec::new() }
    }
}

impl<E> Tree<E> {
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    pub fn is_chain(&self) -> bool {
        self.nodes.iter().enumerate().all(|(index, node)| node.parent == index.checked_sub(1))
    }

    pub fn add(&mut self, parent: Option<usize>, token: u32, estimate: E) -> usize {
        self.nodes.push(Node { token, parent, estimate });
        self.len() - 1
    }

    pub fn children(&self, parent: Option<usize>) -> impl Iterator<Item = usize> {
        (parent.map_or(0, |parent| parent + 1)..self.len()).filter(move |&node| self.nodes[node].parent == parent)
    }

    pub fn child(&self, parent: Option<usize>, token: u32) -> Option<usize> {
        self.children(parent).find(|&node| self.nodes[node].token == token)
    }

    /// The first child, its first child, and so on.
    pub fn first_choices(&self, after: Option<usize>) -> impl Iterator<Item = usize> {
        std::iter::successors(self.children(after).next(), |&node| self.children(Some(node)).next())
    }

    pub fn trunk(&self) -> impl Iterator<Item = usize> {
        self.first_choices(None)
    }

    /// The tokens after the anchor, up to this node's.
    pub fn path(&self, node: Option<usize>) -> Vec<u32> {
        let back = std::iter::successors(node, |&node| self.nodes[node].parent);
        let mut path: Vec<u32> = back.map(|node| self.nodes[node].token).collect();
        path.reverse();
        path
    }

    /// The nodes that hold the start of `tokens`.
    pub fn follow(&self, tokens: &[u32]) -> Vec<usize> {
        let step = |parent: &mut Option<usize>, &token: &u32| {
            *parent = self.child(*parent, token);
            *parent
        };
        tokens.iter().scan(None, step).collect()
    }

    /// In the order of the nodes.
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        self.nodes.iter().map(|node| node.token)
    }
}

/// Tokens that may come next, with their probabilities.
pub(super) type Options = Vec<(u32, f32)>;

/// A node that could be added, ordered by the probability of its path.
struct Bud(f32, Node);

impl Ord for Bud {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0)
    }
}

impl PartialOrd for Bud {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Bud {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Bud {}

/// NaN counts as 0.
pub(super) fn probability(value: f32) -> f32 {
    if value > 0.0 { value.min(1.0) } else { 0.0 }
}

impl Tree {
    /// Lengthens a chain.
    pub fn push(&mut self, token: u32, confidence: f32) {
        self.add(self.len().checked_sub(1), token, probability(confidence));
    }

    /// Adds at most `count` nodes beside a chain, best first by the probability of their paths.
    pub(super) fn branch_out(&mut self, count: usize, mut options_after: impl FnMut(&[u32]) -> Options) {
        if count == 0 {
            return;
        }
        let (chain, mut buds, mut reached): (Vec<u32>, _, _) = (self.tokens().collect(), BinaryHeap::new(), 1.0);
        let bud = |reached: f32, parent, token, confidence| {
            let estimate = probability(confidence);
            Bud(reached * estimate, Node { token, parent, estimate })
        };
        for (depth, first) in self.nodes.iter().enumerate() {
            let options = options_after(&chain[..depth]);
            // The others share what the first choice leaves. With noise, its confidence is on another scale than theirs.
            let own: f32 = options.iter().filter(|(token, _)| *token == first.token).map(|(_, share)| share).sum();
            let others = options.into_iter().filter(|(token, _)| *token != first.token);
            let confidence = |share: f32| (1.0 - first.estimate) * probability(share / (1.0 - own));
            buds.extend(others.map(|(token, share)| bud(reached, first.parent, token, confidence(share))));
            reached *= first.estimate;
        }
        for _ in 0..count {
            let Some(Bud(reached, node)) = buds.pop() else { return };
            let parent = Some(self.add(node.parent, node.token, node.estimate));
            let options = options_after(&self.path(parent));
            buds.extend(options.into_iter().map(|(token, confidence)| bud(reached, parent, token, confidence)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_come_best_first_by_their_paths() {
        let by_depth = [vec![(1, 0.5), (2, 0.4), (3, 0.05)], vec![(4, 0.7), (5, 0.3)]];
        let mut tree = Tree::default();
        by_depth.iter().for_each(|options| tree.push(options[0].0, options[0].1));
        tree.branch_out(5, |path| by_depth.get(path.len()).cloned().unwrap_or_default());
        let paths: Vec<_> = (0..tree.len()).map(|node| tree.path(Some(node))).collect();
        assert_eq!(paths, [&[1][..], &[1, 4], &[2], &[2, 4], &[1, 5], &[2, 5], &[3]]);
        assert!(tree.trunk().eq([0, 1]) && !tree.is_chain());
        assert_eq!(tree.follow(&[2, 5, 9]), [2, 5]);
    }
}
