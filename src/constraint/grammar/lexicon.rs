//! A model's vocabulary, indexed for grammars.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use super::skeleton::Skeletons;
use crate::Result;
use crate::error::error;
use crate::text::{ReasoningTokens, Text};

pub(super) struct Lexicon {
    pub text: Arc<Text>,
    pub vocabulary: usize,
    pub factory: ParserFactory,
    pub skeletons: Arc<Skeletons>,
    pub reasoning: Option<ReasoningTokens>,
    /// The tokens that are one or two newlines.
    pub newlines: Vec<u32>,
    /// The tokens that could end a trigger: each trigger ends with a mark, or with one of [`TRIGGER_ENDS`].
    pub trigger_enders: Vec<u32>,
}

const TRIGGER_ENDS: [u8; 3] = *b">=\"";

struct Tokens {
    text: Arc<Text>,
    trie: TokTrie,
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that a grammar forces gets the tokens that the model knows it by, unless those spell something else: a
    /// tokenizer normalises, and takes the names of special tokens for those tokens.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let ids = self.text.encode_sequel(text).ok().filter(|ids| self.trie.decode_raw(ids) == text.as_bytes());
            ids.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}

impl Lexicon {
    pub fn new(text: Arc<Text>, vocabulary: usize) -> Result<Self> {
        let ids = || 0..vocabulary as u32;
        let ends: Vec<u32> = text.end_ids().iter().copied().filter(|&id| (id as usize) < vocabulary).collect();
        let first_end =
            ends.first().ok_or_else(|| error!(InvalidInput, "a constraint needs a model with an end token"))?;
        let is_marked = |id: u32| text.is_special(id) || ends.contains(&id) || text.marks().is_exclusive(id);
        let word = |id: u32| {
            let marker = is_marked(id).then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            marker.into_iter().chain(text.token_bytes(id).iter().copied()).collect()
        };
        let words: Vec<Vec<u8>> = ids().map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, *first_end), &words).with_eos_tokens(&ends);

        let tokens: TokEnv = Arc::new(Tokens { text: text.clone(), trie });
        let mut factory = ParserFactory::new_simple(&tokens)
            .map_err(|cause| error!(Internal, "the vocabulary could not be indexed: {cause}"))?;
        *factory.quiet().limits_mut() = super::parser::limits(vocabulary);

        let those =
            |holds: fn(&[u8]) -> bool| ids().filter(|&id| !is_marked(id) && holds(&words[id as usize])).collect();
        let newlines = those(|word| matches!(word, b"\n" | b"\n\n"));
        let mut trigger_enders: Vec<u32> = those(|word| word.iter().any(|byte| TRIGGER_ENDS.contains(byte)));
        trigger_enders.extend(text.marks().exclusive().iter().map(|mark| mark.id));
        let reasoning = ReasoningTokens::of(&text)?;
        let skeletons = Arc::new(Skeletons::new(tokens.tok_trie()));
        Ok(Self { reasoning, text, vocabulary, factory, skeletons, newlines, trigger_enders })
    }

    /// Any tokens that spell these bytes.
    pub fn spell(&self, bytes: &[u8]) -> Vec<u32> {
        self.factory.tok_env().tok_trie().greedy_tokenize(bytes)
    }
}
