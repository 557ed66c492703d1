//! Finds a mask by trying skeletons in place of tokens.
//!
//! A token's skeleton has each letter and digit replaced by its kind, so that ` Ada` and ` Ben` share one. Where a
//! pattern treats all characters of a kind alike, as most do, one step of the lexer settles thousands of tokens.
//! `llguidance` has such a shortcut only for the contents of JSON strings.

mod alphabet;
#[cfg(test)]
mod tests;
mod walk;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use llguidance::earley::{BiasComputer, ParserRecognizer, SlicedBiasComputer};
use llguidance::toktrie::{SimpleVob, TokTrie};

use alphabet::{Alphabet, Symbol, keeps_wide_kinds};

/// Among `llguidance`'s slices of the vocabulary: the short contents of JSON strings, and the fuel to compare them.
const STRING_SLICE: usize = 1;
const SLICE_FUEL: u64 = 1000;

#[derive(Clone, Copy, Default)]
struct Node {
    symbol: u16,
    /// The symbols before this one.
    depth: u16,
    /// The first node after this one's descendants.
    after: u32,
    /// Where the tokens start that have this skeleton, or a longer one.
    first_token: u32,
}

/// A vocabulary's skeletons as a trie.
pub(super) struct Skeletons {
    symbols: Vec<Symbol>,
    /// In preorder, without the root, and with one more at the end.
    nodes: Vec<Node>,
    /// In the order of their skeletons.
    tokens: Vec<u32>,
}

impl Skeletons {
    pub fn new(vocabulary: &TokTrie) -> Self {
        let (mut alphabet, mut groups) = (Alphabet::new(), BTreeMap::<_, Vec<u32>>::new());
        for id in (0..vocabulary.vocab_size() as u32).filter(|&id| !vocabulary.token(id).is_empty()) {
            groups.entry(alphabet.skeleton(vocabulary.token(id))).or_default().push(id);
        }
        let (mut nodes, mut tokens, mut path) = (Vec::<Node>::new(), Vec::new(), Vec::<usize>::new());
        for (skeleton, group) in groups.into_iter().chain([Default::default()]) {
            let shared =
                path.iter().zip(&skeleton).take_while(|&(&node, &symbol)| nodes[node].symbol == symbol).count();
            let (after, first_token) = (nodes.len() as u32, tokens.len() as u32);
            path.drain(shared..).for_each(|node| nodes[node].after = after);
            for &symbol in &skeleton[shared..] {
                nodes.push(Node { symbol, depth: path.len() as u16, after: 0, first_token });
                path.push(nodes.len() - 1);
            }
            tokens.extend(group);
        }
        nodes.push(Node { first_token: tokens.len() as u32, ..Node::default() });
        Self { symbols: alphabet.symbols, nodes, tokens }
    }

    fn tokens_of(&self, nodes: Range<usize>) -> &[u32] {
        &self.tokens[self.nodes[nodes.start].first_token as usize..self.nodes[nodes.end].first_token as usize]
    }
}

/// Finds one grammar's masks: by skeletons where that is quicker, and otherwise as `llguidance` does.
pub(super) struct SkeletonMasks {
    skeletons: Arc<Skeletons>,
    by_tokens: Arc<SlicedBiasComputer>,
    keeps_wide_kinds: bool,
}

impl SkeletonMasks {
    pub fn new(skeletons: Arc<Skeletons>, by_tokens: Arc<SlicedBiasComputer>, source: &str) -> Self {
        Self { skeletons, by_tokens, keeps_wide_kinds: keeps_wide_kinds(source) }
    }
}

impl BiasComputer for SkeletonMasks {
    fn compute_bias(&self, recognizer: &mut ParserRecognizer, prefix: &[u8]) -> SimpleVob {
        let (state, lexer) = (recognizer.lexer_state(), recognizer.lexer_mut());
        let is_worthwhile = prefix.is_empty()
            && lexer.subsume_possible(state)
            && !lexer.check_subsume(state, STRING_SLICE, SLICE_FUEL, None).unwrap_or(false);
        let mask = is_worthwhile.then(|| walk::allowed(self, recognizer)).flatten();
        mask.unwrap_or_else(|| self.by_tokens.compute_bias(recognizer, prefix))
    }

    fn trie(&self) -> &TokTrie {
        self.by_tokens.trie()
    }
}
