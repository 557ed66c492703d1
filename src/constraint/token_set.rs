//! A set of token ids, one bit each.

/// The tokens that may come next. See [`Request::token_mask`](crate::Request::token_mask).
#[derive(Clone, PartialEq, Eq)]
pub struct TokenSet {
    /// The lowest bit of the first word is token 0. The bits past the vocabulary are clear.
    words: Vec<u32>,
}

impl TokenSet {
    pub(crate) fn all(vocabulary: usize) -> Self {
        Self::from_words(&vec![u32::MAX; vocabulary.div_ceil(32)], vocabulary)
    }

    #[cfg(feature = "grammar")]
    pub(super) fn none(vocabulary: usize) -> Self {
        Self { words: vec![0; vocabulary.div_ceil(32)] }
    }

    pub(crate) fn from_words(words: &[u32], vocabulary: usize) -> Self {
        let mut words = words[..vocabulary.div_ceil(32)].to_vec();
        if let Some(last) = words.last_mut() {
            *last &= u32::MAX >> (vocabulary.next_multiple_of(32) - vocabulary);
        }
        Self { words }
    }

    pub(crate) fn words(&self) -> &[u32] {
        &self.words
    }

    /// Whether the token is allowed.
    pub fn contains(&self, id: u32) -> bool {
        self.words.get(id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 1)
    }

    /// The allowed tokens, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        let words = (0_u32..).zip(&self.words).filter(|(_, word)| **word != 0);
        words.flat_map(|(at, word)| (0..32).filter(move |bit| word >> bit & 1 == 1).map(move |bit| at * 32 + bit))
    }

    /// Forbids one token.
    pub fn remove(&mut self, id: u32) {
        if let Some(word) = self.words.get_mut(id as usize / 32) {
            *word &= !(1 << (id % 32));
        }
    }

    /// Forbids every token but these.
    pub fn keep_only(&mut self, ids: impl IntoIterator<Item = u32>) {
        let empty = Self { words: vec![0; self.words.len()] };
        let before = std::mem::replace(self, empty);
        ids.into_iter().filter(|&id| before.contains(id)).for_each(|id| self.insert(id));
    }

    /// Forbids these tokens, unless no other would be left.
    pub(super) fn avoid(&mut self, ids: &[u32]) {
        if self.iter().any(|id| !ids.contains(&id)) {
            ids.iter().for_each(|&id| self.remove(id));
        }
    }

    pub(super) fn insert(&mut self, id: u32) {
        self.words[id as usize / 32] |= 1 << (id % 32);
    }

    /// The token that is forced, if one is.
    pub(crate) fn only(&self) -> Option<u32> {
        let mut ids = self.iter();
        ids.next().filter(|_| ids.next().is_none())
    }
}

impl std::fmt::Debug for TokenSet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("TokenSet").field("len", &self.iter().count()).finish_non_exhaustive()
    }
}
