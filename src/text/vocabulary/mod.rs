//! A BPE tokenizer, from `tokenizer.json` or from GGUF metadata, and the bytes of each of its tokens.

mod gguf;
mod spelling;

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;

use tokenizers::{AddedToken, DecoderWrapper, Model, ModelWrapper, OffsetType, PreTokenizer, Token, Tokenizer};

use super::VocabularySpec;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use spelling::{SPACE, Spelling};

/// The largest published vocabularies have 2^18 tokens.
const MAX_TOKENS: usize = 1 << 22;

/// A noncharacter that keeps the text around it from being read as one added token, and is then dropped.
pub(super) const BREAK: char = '\u{fdd0}';

const HTML: &str = "a b blockquote body caption code div em footer h1 h2 h3 h4 h5 h6 html i iframe img li s span \
                    strong sub sup table tbody td tfoot th thead tr u ul";

pub(super) struct Vocabulary {
    tokenizer: Tokenizer,
    spelling: Spelling,
    /// Whether the tokenizer puts a space before a text.
    adds_space: bool,
    /// `tokenizers` numbers added tokens consecutively. This maps its ids to the model's, where those leave gaps.
    renumbered: HashMap<u32, u32>,
    bytes: Vec<Box<[u8]>>,
    /// The ids that have bytes, in the order of those.
    by_bytes: OnceLock<Vec<u32>>,
    special: HashSet<u32>,
    /// The token that opens every sequence, if the model wants one.
    bos: Option<u32>,
}

impl Vocabulary {
    pub fn new(spec: VocabularySpec) -> Result<Self> {
        let mut this = match spec {
            VocabularySpec::Json { json, added } => Self::from_json(&json, added)?,
            VocabularySpec::Gguf(spec) => gguf::build(spec)?,
        };
        if this.spelling == Spelling::Pieces {
            // A byte without a token would be left out of the prompt.
            let missing =
                (0..=u8::MAX).find(|byte| this.id(&format!("<{byte:#04X}>")).or(this.ascii_id(*byte)).is_none());
            ensure!(missing.is_none(), Unsupported, "SentencePiece without a token for every byte is not supported");
            let ids = this.encode("a")?;
            this.adds_space = ids.first().is_some_and(|&id| this.bytes(id).starts_with(b" "));
        }
        Ok(this)
    }

    fn ascii_id(&self, byte: u8) -> Option<u32> {
        self.id(str::from_utf8(&[byte]).ok()?)
    }

    fn empty(tokenizer: Tokenizer, spelling: Spelling) -> Self {
        let (renumbered, bytes, by_bytes, special) = Default::default();
        Self { tokenizer, spelling, adds_space: false, renumbered, bytes, by_bytes, special, bos: None }
    }

    fn from_json(json: &str, mut added: Vec<(u32, String, bool)>) -> Result<Self> {
        let mut tokenizer: Tokenizer = guarded(ErrorKind::Load, || json.trim_start_matches('\u{feff}').parse())?;
        let spelling = spelling_of(&tokenizer).ok_or_else(|| {
            let kinds = "byte-level BPE and SentencePiece's BPE with byte fallback";
            error!(Unsupported, "only {kinds} are supported, without dropout; tokenizer.json is of another kind")
        })?;
        guarded(ErrorKind::Load, || tokenizer.with_padding(None).with_truncation(None).map(drop))?;

        let mut this = Self::empty(tokenizer, spelling);
        for (token, id) in this.tokenizer.get_vocab(false) {
            this.define(id, spelling.bytes(&token), false)?;
        }
        for (id, token) in this.tokenizer.get_added_tokens_decoder() {
            this.define_added(id, &token.content, token.special)?;
        }

        added.retain(|(id, text, _)| this.bytes(*id).is_empty() && this.id(text).is_none());
        this.add_literals(added.iter().map(|(_, text, special)| literal(text, *special)).collect())?;
        for (id, text, special) in added {
            this.renumbered.extend(this.tokenizer.token_to_id(&text).map(|given| (given, id)));
            this.define_added(id, &text, special)?;
        }

        // Only the post-processor knows whether the model wants a BOS token.
        let framed = guarded(ErrorKind::Load, || this.tokenizer.encode_fast("a", true))?;
        let opens_with_special = framed.get_special_tokens_mask().first() == Some(&1);
        this.bos = framed.get_ids().first().copied().filter(|_| opens_with_special);
        Ok(this)
    }

    fn add_literals(&mut self, tokens: Vec<AddedToken>) -> Result<()> {
        guarded(ErrorKind::Load, || Ok(self.tokenizer.add_tokens(&tokens))).map(drop)
    }

    fn define_added(&mut self, id: u32, token: &str, special: bool) -> Result<()> {
        let is_piece = self.spelling == Spelling::Pieces && !special;
        self.define(id, if is_piece { self.spelling.bytes(token) } else { token.into() }, special)
    }

    fn define(&mut self, id: u32, bytes: Vec<u8>, special: bool) -> Result<()> {
        let index = id as usize;
        ensure!(index < MAX_TOKENS, Load, "token id {id} is beyond the limit of {MAX_TOKENS} tokens");
        if !bytes.is_empty() {
            self.bytes.resize_with(self.bytes.len().max(index + 1), Box::default);
            self.bytes[index] = bytes.into();
        }
        self.special.extend(special.then_some(id));
        Ok(())
    }

    fn model_id(&self, id: u32) -> u32 {
        self.renumbered.get(&id).copied().unwrap_or(id)
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let encoding = guarded(ErrorKind::InvalidInput, || self.tokenizer.encode_fast(text, false))
            .map_err(|error| error.context("the prompt cannot be tokenized"))?;
        Ok(encoding.get_ids().iter().map(|&id| self.model_id(id)).collect())
    }

    /// Encodes text that goes on from other text, so that no space is put before it.
    pub fn encode_sequel(&self, text: &str) -> Result<Vec<u32>> {
        if !self.adds_space {
            return self.encode(text);
        }
        let tokens =
            guarded(ErrorKind::InvalidInput, || self.tokenizer.get_model().tokenize(&text.replace(' ', SPACE)))?;
        Ok(tokens.iter().map(|token| token.id).collect())
    }

    /// Encodes a text that holds [`BREAK`]s.
    pub fn encode_broken(&self, text: &str) -> Result<Vec<u32>> {
        let tokenizer = &self.tokenizer;
        let encoding = guarded(ErrorKind::InvalidInput, || {
            let mut pieces = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
            pieces.normalize(|piece| {
                piece.filter(|c| c != BREAK);
                Ok(())
            })?;
            tokenizer.get_pre_tokenizer().map_or(Ok(()), |splitter| splitter.pre_tokenize(&mut pieces))?;
            pieces.tokenize(|piece| self.ordinary_tokens(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::None)
        });
        let encoding = encoding.map_err(|error| error.context("the prompt cannot be tokenized"))?;
        Ok(encoding.get_ids().iter().map(|&id| self.model_id(id)).collect())
    }

    /// Merges can lead to a special token, where the model's own vocabulary has it. Such a one is spelled out.
    fn ordinary_tokens(&self, text: &str) -> tokenizers::Result<Vec<Token>> {
        let (model, mut tokens) = (self.tokenizer.get_model(), Vec::new());
        let added = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        for token in model.tokenize(text)? {
            if !added.get(&token.id).is_some_and(|added| self.is_marker(added)) {
                tokens.push(token);
                continue;
            }
            for c in token.value.chars() {
                let parts = model.tokenize(c.encode_utf8(&mut [0; 4]))?;
                tokens.extend(parts.into_iter().map(|part| Token { offsets: token.offsets, ..part }));
            }
        }
        Ok(tokens)
    }

    fn is_marker(&self, token: &AddedToken) -> bool {
        let name = &token.content;
        // Gemma has HTML's tags as added tokens, and is used to seeing them so in any text.
        let tag = name.strip_prefix("</").or(name.strip_prefix('<')).and_then(|it| it.strip_suffix('>'));
        let is_html = self.spelling == Spelling::Pieces && tag.is_some_and(|tag| HTML.split(' ').any(|it| it == tag));
        token.special || name.starts_with(['<', '[']) && !is_html
    }

    /// The ids of the special tokens, and of added tags.
    pub fn markers(&self) -> impl Iterator<Item = u32> {
        let tokens = self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().iter();
        tokens.filter(|(_, token)| self.is_marker(token)).map(|(&id, _)| self.model_id(id))
    }

    pub fn adds_space(&self) -> bool {
        self.adds_space
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token).map(|id| self.model_id(id))
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        self.bytes.get(id as usize).map_or(&[], |bytes| bytes)
    }

    pub fn ids_starting_with(&self, start: &[u8]) -> &[u32] {
        let ids = self.by_bytes.get_or_init(|| {
            let mut ids: Vec<u32> = (0..self.size() as u32).filter(|&id| !self.bytes(id).is_empty()).collect();
            // SentencePiece has a byte's fallback token before its ordinary one, which is the one that texts get.
            ids.sort_unstable_by_key(|&id| (self.bytes(id), std::cmp::Reverse(id)));
            ids
        });
        let later = &ids[ids.partition_point(|&id| self.bytes(id) < start)..];
        &later[..later.partition_point(|&id| self.bytes(id).starts_with(start))]
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special.contains(&id)
    }

    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }
}

fn spelling_of(tokenizer: &Tokenizer) -> Option<Spelling> {
    let ModelWrapper::BPE(model) = tokenizer.get_model() else { return None };
    let decoders = match tokenizer.get_decoder().filter(|_| model.dropout.unwrap_or(0.0) == 0.0)? {
        DecoderWrapper::Sequence(sequence) => sequence.get_decoders(),
        decoder => std::slice::from_ref(decoder),
    };
    let has_fallback = model.byte_fallback && decoders.iter().any(|it| matches!(it, DecoderWrapper::ByteFallback(_)));
    match decoders {
        [DecoderWrapper::ByteLevel(_)] => Some(Spelling::Bytes),
        _ => has_fallback.then_some(Spelling::Pieces),
    }
}

/// A token that is matched as it stands, before the text is normalised or split.
fn literal(text: &str, special: bool) -> AddedToken {
    AddedToken::from(text, special).normalized(false)
}

/// `tokenizers` panics on some damaged files, and when a pattern backtracks too far.
fn guarded<T>(kind: ErrorKind, call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let result = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|_| Err("its rules are inconsistent".into()));
    result.map_err(|error| Error::new(kind, error.to_string()))
}
