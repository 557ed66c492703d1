//! GGUF's metadata for a `tokenizer.json`. GGUF can only name rules, so the name is found by trying each on a text.

use serde_json::Value;
use tokenizers::{
    ModelWrapper, NormalizedString, Normalizer, NormalizerWrapper, OffsetReferential, OffsetType, PreTokenizedString,
    PreTokenizer,
};

use super::{CONTROL, NORMAL, PRE_TOKENIZERS, SPACE, Spelling, UNKNOWN, UNUSED, USER_DEFINED, Vocabulary};
use super::{Family, build, guarded};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::text::{GgufVocabulary, Text};

const BYTE: i32 = 6;
const PLAIN_TEXT: &str = "The fox that has 12 cats, and eats the best peaches.";
/// Each pair of the known pre-tokenizers cuts this differently.
const AWKWARD_TEXT: &str = "I'm HelloWorld's USA'S camelCase don't\n\n\n 1234567 12 3.14159\t\tx  y     z \r\n\
                            a/b;\n/c !!!\n\n  ... नमस्ते สวัสดี cafe\u{301} \
                            東京 🦊 Привет <b>\n        end  ";
/// llama.cpp's chat parser must see these tokens of Gemma 4 in the text, so they may not be control tokens.
const VISIBLE: [&str; 7] =
    ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>"];

impl GgufVocabulary {
    /// The vocabulary of `text`, which was built from `json`, with `size` tokens. `is_gemma4` chooses the kind of
    /// tokenizer that llama.cpp has for that family.
    pub fn of_json(json: &str, text: &Text, size: usize, is_gemma4: bool) -> Result<Self> {
        let (source, needed) = (&text.vocabulary, text.needed_size());
        ensure!(needed <= size, Load, "the tokenizer has {needed} tokens, and the embedding only {size} rows");
        let merges = merges(json)?;
        let mut this = Self { bos_id: source.bos, add_bos: Some(source.bos.is_some()), ..Self::default() };
        match source.spelling {
            Spelling::Bytes => (this.model, this.pre) = ("gpt2".into(), pre_tokenizer_name(source)?.into()),
            Spelling::Pieces => {
                (this.model, this.pre) = (if is_gemma4 { "gemma4" } else { "llama" }.into(), "default".into());
                this.add_space = Some(source.adds_space);
                this.add_bos = this.add_bos.map(|adds| adds || is_gemma4);
            }
        }
        (this.tokens, this.token_types) = tokens(source, size);
        if this.model == "llama" {
            this.scores = scores(source, &merges, size);
        } else {
            let spaced = merges.iter().find(|(left, right)| left.contains(' ') || right.contains(' '));
            ensure!(spaced.is_none(), Unsupported, "its tokenizer merges pieces with spaces, which GGUF cannot list");
            this.merges = merges.iter().map(|(left, right)| format!("{left} {right}")).collect();
        }

        let written = build(Self { add_bos: Some(false), bos_id: Some(0), ..this.clone() })?;
        let agree = |text| Ok(written.encode(text)? == source.encode(text)?);
        ensure!(agree(PLAIN_TEXT)?, Unsupported, "its tokenizer has rules that GGUF has no name for");
        if !agree(AWKWARD_TEXT)? {
            tracing::warn!("GGUF cannot state all rules of this tokenizer, so some unusual texts get other tokens");
        }
        Ok(this)
    }

    /// Whether texts are brought into Unicode's composed form, which llama.cpp does only when a file says so.
    pub fn composes_accents(&self) -> bool {
        let normalizer = Family::named(&self.model, &self.pre).ok().and_then(|family| family.normalizer(None).ok()?);
        matches!(normalizer, Some(NormalizerWrapper::NFC(_)))
    }
}

/// A file has each merge as a pair, or as one string with a space.
fn merges(json: &str) -> Result<Vec<(String, String)>> {
    #[derive(serde::Deserialize)]
    struct File {
        model: Model,
    }
    #[derive(serde::Deserialize)]
    struct Model {
        merges: Vec<Value>,
    }
    let pair = |merge: &Value| {
        let (left, right) = merge[0].as_str().zip(merge[1].as_str()).or_else(|| merge.as_str()?.split_once(' '))?;
        Some((left.into(), right.into()))
    };
    let file = serde_json::from_str::<File>(json.trim_start_matches('\u{feff}')).ok();
    let merges = file.and_then(|file| file.model.merges.iter().map(pair).collect());
    merges.ok_or_else(|| error!(Load, "the merges in tokenizer.json are not a list of pairs"))
}

/// Of the names whose rules cut a text as `source` does, the one that is most like it in the rest.
fn pre_tokenizer_name(source: &Vocabulary) -> Result<&'static str> {
    fn cuts(rules: Option<&impl PreTokenizer>) -> tokenizers::Result<Vec<String>> {
        let mut text = PreTokenizedString::from(AWKWARD_TEXT);
        rules.map_or(Ok(()), |rules| rules.pre_tokenize(&mut text))?;
        let splits = text.get_splits(OffsetReferential::Normalized, OffsetType::Byte);
        Ok(splits.into_iter().map(|(piece, ..)| piece.into()).collect())
    }
    fn normalized(rules: Option<&impl Normalizer>) -> tokenizers::Result<String> {
        let mut text = NormalizedString::from(AWKWARD_TEXT);
        rules.map_or(Ok(()), |rules| rules.normalize(&mut text))?;
        Ok(text.get().into())
    }
    let tokenizer = &source.tokenizer;
    let ignores_merges = matches!(tokenizer.get_model(), ModelWrapper::BPE(model) if model.ignore_merges);
    let best = guarded(ErrorKind::Load, || {
        let (own_cuts, own_text) = (cuts(tokenizer.get_pre_tokenizer())?, normalized(tokenizer.get_normalizer())?);
        let mut alike = Vec::new();
        for (name, family) in PRE_TOKENIZERS {
            if cuts(family.pre_tokenizer()?.as_ref())? == own_cuts {
                let text = normalized(family.normalizer(None)?.as_ref())?;
                alike.push((name, (text != own_text, family.ignores_merges() != ignores_merges)));
            }
        }
        Ok(alike.into_iter().min_by_key(|&(_, differences)| differences))
    })?;
    let unknown =
        || error!(Unsupported, "the pre-tokenizer in its tokenizer.json is none that Redraft knows GGUF's name of");
    best.map(|(name, _)| name).ok_or_else(unknown)
}

/// Each id's text and type. Ids without a token get a stand-in, as in llama.cpp's files.
fn tokens(source: &Vocabulary, size: usize) -> (Vec<String>, Vec<i32>) {
    let mut all: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
    let (has_pieces, pieces) = (source.spelling == Spelling::Pieces, source.tokenizer.get_vocab(false));
    let mut define = |id: u32, token: String, kind| all.get_mut(id as usize).map(|own| *own = (token, kind));
    for (token, &id) in &pieces {
        let is_byte = has_pieces && token.starts_with("<0x") && source.bytes(id).len() == 1;
        define(id, token.clone(), if is_byte { BYTE } else { NORMAL });
    }
    for (id, added) in source.tokenizer.get_added_tokens_decoder() {
        let (id, token) = (source.model_id(id), added.content);
        let is_between = |start, end| token.starts_with(start) && token.ends_with(end);
        let looks_special = is_between("<|", "|>") || is_between("<｜", "｜>") || is_between("<unused", ">");
        match &*token {
            text if VISIBLE.contains(&text) => define(id, token, USER_DEFINED),
            "<unk>" if has_pieces => define(id, token, UNKNOWN),
            _ if added.special || looks_special => define(id, token, CONTROL),
            // A text has spaces in place of this sign, so only the merges lead to such a piece.
            text if has_pieces && text.contains(SPACE) && pieces.contains_key(text) => continue,
            text if has_pieces => define(id, text.replace(SPACE, " "), USER_DEFINED),
            _ => define(id, token, USER_DEFINED),
        };
    }
    all.into_iter().unzip()
}

/// SentencePiece first makes the piece with the best score, so a piece scores by the first merge that makes it.
fn scores(source: &Vocabulary, merges: &[(String, String)], size: usize) -> Vec<f32> {
    let mut scores = vec![-(merges.len() as f32); size];
    for (rank, (left, right)) in merges.iter().enumerate().rev() {
        if let Some(score) = source.id(&format!("{left}{right}")).and_then(|id| scores.get_mut(id as usize)) {
            *score = -(rank as f32);
        }
    }
    scores
}
