//! From the text that a drafter writes to a tree of the target's tokens.
//!
//! Each step of the drafter splits the chance of its text so far among the ways to go on. Every way is tokenised as the
//! target would, and a node's chance is the sum over the ways that pass through it. So it does not matter where the
//! drafter's tokens end.

use crate::draft::Tree;
use crate::draft::tree::probability;
use crate::text::Text;

/// A way with less of a chance than this is not worth tokenising.
const LEAST_CHANCE: f32 = 0.01;

pub(super) struct Guess {
    /// What the first choices have written.
    text: Vec<u8>,
    /// The chance of that text, and its tokens.
    chance: f32,
    pub tokens: Vec<u32>,
    /// The ways that the drafter has left, with their chances.
    left: Vec<(Vec<u32>, f32)>,
}

impl Guess {
    pub fn new() -> Self {
        Self { text: Vec::new(), chance: 1.0, tokens: Vec::new(), left: Vec::new() }
    }

    /// Goes on with the first of these pieces of text. Each has its chance, and the others are left as leaves.
    pub fn extend<'a>(&mut self, target: &Text, pieces: impl IntoIterator<Item = (&'a [u8], f32)>) {
        let mut pieces = pieces.into_iter().map(|(bytes, share)| (bytes, self.chance * probability(share)));
        let Some((first, chance)) = pieces.next() else { return };
        let mut rest = self.chance - chance;
        for (bytes, chance) in pieces.filter(|&(_, chance)| chance >= LEAST_CHANCE) {
            self.left.push((whole_characters(target, &[&self.text, bytes].concat()), chance));
            rest -= chance;
        }
        self.text.extend(first);
        let before = std::mem::replace(&mut self.tokens, whole_characters(target, &self.text));
        self.left.push((before, rest.max(0.0)));
        self.chance = chance;
    }

    /// The likeliest path, down to `depth`, and the likeliest `branches` other nodes.
    pub fn tree(&self, depth: usize, branches: usize) -> Tree {
        let mut sums = Tree::<f32>::default();
        let left = self.left.iter().map(|(tokens, chance)| (tokens, *chance));
        for (tokens, chance) in [(&self.tokens, self.chance)].into_iter().chain(left) {
            let mut parent = None;
            for &token in tokens.iter().take(depth) {
                let node = sums.child(parent, token).unwrap_or_else(|| sums.add(parent, token, 0.0));
                sums.nodes[node].estimate += chance;
                parent = Some(node);
            }
        }
        let sum = |node: Option<usize>| node.map_or(1.0, |node| sums.nodes[node].estimate);
        let likelier_first = |a: &usize, b: &usize| sum(Some(*b)).total_cmp(&sum(Some(*a)));
        let best_child = |parent| sums.children(parent).min_by(likelier_first);
        let mut kept: Vec<usize> = std::iter::successors(best_child(None), |&node| best_child(Some(node))).collect();
        let mut others: Vec<usize> = (0..sums.len()).filter(|node| !kept.contains(node)).collect();
        // A parent is at least as likely as its child, and the sort keeps it first among equals.
        others.sort_by(likelier_first);
        kept.extend(others.into_iter().take(branches));

        let mut tree = Tree::default();
        for &index in &kept {
            let node = sums.nodes[index];
            let parent = node.parent.and_then(|parent| kept.iter().position(|&it| it == parent));
            tree.add(parent, node.token, probability(node.estimate / sum(node.parent)));
        }
        tree
    }
}

/// The target's tokens for `bytes`, less a last character that is not whole yet.
fn whole_characters(target: &Text, bytes: &[u8]) -> Vec<u32> {
    let last = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
    target.encode_bytes(&bytes[..bytes.len() - if is_unfinished { last.len() } else { 0 }])
}
