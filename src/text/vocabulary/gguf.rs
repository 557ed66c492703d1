//! Tokenizers from GGUF metadata, which names its rules and does not hold them.

mod from_json;

use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{self, NFC, Prepend, Replace};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, SplitDelimiterBehavior, Tokenizer};

use super::spelling::{SPACE, Spelling};
use super::{Vocabulary, guarded, literal};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::text::GgufVocabulary;

// GGUF's token types.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
/// Finding a piece's merges takes time in the square of its length. Published pieces have under 100 bytes.
const MAX_PIECE_BYTES: usize = 1024;

/// What `tokenizer.ggml.model` and `tokenizer.ggml.pre` stand for.
#[derive(Clone, Copy, PartialEq)]
enum Family {
    Qwen35,
    Qwen2,
    Llama,
    /// Splits as Llama 3 does, but always merges, and adds no BOS token unless told to.
    Smaug,
    SmolLm,
    Tekken,
    /// Takes digits in threes from the right.
    TekkenThrees,
    Gpt4o,
    /// Has scores in place of merges.
    SentencePiece,
    Gemma4,
}
use Family::*;

const PRE_TOKENIZERS: [(&str, Family); 13] = [
    ("qwen35", Qwen35),
    ("qwen2", Qwen2),
    ("deepseek-r1-qwen", Qwen2),
    ("llama-bpe", Llama),
    ("llama3", Llama),
    ("llama-v3", Llama),
    ("smaug-bpe", Smaug),
    ("dbrx", Smaug),
    ("smollm", SmolLm),
    ("tekken", Tekken),
    ("pixtral", Tekken),
    ("tekken-num3", TekkenThrees),
    ("gpt-4o", Gpt4o),
];

impl Family {
    fn named(model: &str, pre: &str) -> Result<Self> {
        match model {
            "llama" => Ok(SentencePiece),
            "gemma4" => Ok(Gemma4),
            _ => PRE_TOKENIZERS.iter().find(|(name, _)| *name == pre).map(|&(_, family)| family).ok_or_else(|| {
                let supported = PRE_TOKENIZERS.map(|(name, _)| name).join(", ");
                error!(Unsupported, "pre-tokenizer {pre:?} is not supported ({supported} are)")
            }),
        }
    }

    fn spelling(self) -> Spelling {
        if matches!(self, SentencePiece | Gemma4) { Spelling::Pieces } else { Spelling::Bytes }
    }

    /// Whether a word that is a token is taken as it is, whatever the merges would make of it.
    fn ignores_merges(self) -> bool {
        matches!(self, Llama | Tekken | TekkenThrees)
    }

    fn wants_bos(self, add_bos: Option<bool>) -> bool {
        // Early files of Gemma 4 wrongly say that it wants none.
        self == Gemma4 || add_bos.unwrap_or(matches!(self, Llama | Tekken | TekkenThrees | SentencePiece))
    }

    fn normalizer(self, add_space: Option<bool>) -> tokenizers::Result<Option<NormalizerWrapper>> {
        Ok(match self {
            Qwen35 | Qwen2 => Some(NFC.into()),
            SentencePiece | Gemma4 => {
                let prefix = add_space.unwrap_or(self == SentencePiece).then(|| Prepend::new(SPACE.into()).into());
                Some(
                    normalizers::Sequence::new(prefix.into_iter().chain([Replace::new(" ", SPACE)?.into()]).collect())
                        .into(),
                )
            }
            _ => None,
        })
    }

    fn pre_tokenizer(self) -> tokenizers::Result<Option<Sequence>> {
        const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
        const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
        let split = |words: String, digits: &str, symbols: String| -> tokenizers::Result<PreTokenizerWrapper> {
            let pattern = format!(r"{words}|{digits}|{symbols}|\s*[\r\n]+|\s+(?!\S)|\s+");
            Ok(Split::new(SplitPattern::Regex(pattern), SplitDelimiterBehavior::Isolated, false)?.into())
        };
        let by_letters = |letters: &str, digits| {
            split(format!("{CONTRACTION}|{LEAD}[{letters}]+"), digits, format!(r" ?[^\s{letters}\p{{N}}]+[\r\n]*"))
        };
        let by_case = |ending: &str, digits| {
            let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
            let words = format!("{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}");
            split(words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*".into())
        };
        let first = match self {
            Qwen35 => by_letters(r"\p{L}\p{M}", r"\p{N}")?,
            Qwen2 => by_letters(r"\p{L}", r"\p{N}")?,
            Llama | Smaug => by_letters(r"\p{L}", r"\p{N}{1,3}")?,
            SmolLm => Digits::new(true).into(),
            Tekken => by_case("", r"\p{N}")?,
            TekkenThrees => by_case("", r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}")?,
            Gpt4o => by_case(&format!("{CONTRACTION}?"), r"\p{N}{1,3}")?,
            SentencePiece | Gemma4 => return Ok(None),
        };
        let uses_gpt2_pattern = self == SmolLm;
        Ok(Some(Sequence::new(vec![first, ByteLevel::new(false, false, uses_gpt2_pattern).into()])))
    }
}

pub(super) fn build(spec: GgufVocabulary) -> Result<Vocabulary> {
    let family = Family::named(&spec.model, &spec.pre)?;
    let (count, typed, spelling) = (spec.tokens.len(), spec.token_types.len(), family.spelling());
    ensure!(count == typed, Load, "there are {count} tokens but {typed} token types");
    let merges = if family == SentencePiece { merges_by_score(&spec)? } else { listed_merges(spec.merges)? };

    let mut this = Vocabulary::empty(Tokenizer::new(BPE::default()), spelling);
    let (mut vocab, mut literals) = (Vocab::with_capacity(count), Vec::new());
    for ((id, token), kind) in (0..).zip(spec.tokens).zip(spec.token_types) {
        match kind {
            UNUSED => continue,
            UNKNOWN | CONTROL | USER_DEFINED => {
                literals.push(literal(&token, kind != USER_DEFINED));
                this.define_added(id, &token, kind != USER_DEFINED)?;
            }
            _ => this.define(id, spelling.bytes(&token), false)?,
        }
        vocab.entry(token).or_insert(id);
    }
    let model = BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(family.ignores_merges());
    this.tokenizer.with_model(guarded(ErrorKind::Load, || model.byte_fallback(spelling == Spelling::Pieces).build())?);
    this.tokenizer.with_pre_tokenizer(guarded(ErrorKind::Load, || family.pre_tokenizer())?);
    this.tokenizer.with_normalizer(guarded(ErrorKind::Load, || family.normalizer(spec.add_space))?);
    this.add_literals(literals)?;
    if family.wants_bos(spec.add_bos) {
        this.bos = spec.bos_id.filter(|&id| !this.bytes(id).is_empty());
        ensure!(this.bos.is_some(), Load, "a BOS token is wanted, but `bos_token_id` names none");
    }
    Ok(this)
}

fn listed_merges(merges: Vec<String>) -> Result<Merges> {
    let pair = |merge: String| match merge.split_once(' ') {
        Some((left, right)) => Ok((left.to_owned(), right.to_owned())),
        None => Err(error!(Load, "the merge {merge:?} is not two pieces joined by a space")),
    };
    merges.into_iter().map(pair).collect()
}

/// SentencePiece joins the neighbours that make the piece with the best score. As merges, that is every way to cut
/// each piece in two, in the order of the scores.
fn merges_by_score(GgufVocabulary { tokens, token_types, scores, .. }: &GgufVocabulary) -> Result<Merges> {
    let (count, scored) = (tokens.len(), scores.len());
    ensure!(count == scored, Load, "there are {count} tokens but {scored} scores");
    let ids = || (0..count).filter(|&id| token_types[id] == NORMAL);
    let is_short = ids().all(|id| tokens[id].len() <= MAX_PIECE_BYTES);
    ensure!(is_short, Load, "a token has more than {MAX_PIECE_BYTES} bytes");
    let pieces: std::collections::HashSet<&str> = ids().map(|id| &*tokens[id]).collect();
    // A file made from `tokenizer.json` has one score for all. Its ids are in the order of the true ones.
    let has_scores = ids().zip(ids().skip(1)).any(|(a, b)| scores[a] != scores[b]);
    let mut merges = Vec::new();
    for id in ids() {
        let (piece, score) = (&tokens[id], if has_scores { scores[id] } else { -(id as f32) });
        let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
        merges
            .extend(cuts.filter(|(left, right)| pieces.contains(left) && pieces.contains(right)).map(|it| (score, it)));
    }
    // Among equal scores the longer left part goes first, so that a run of spaces grows from its start.
    let lengths = |(left, right): (&str, &str)| (left.len(), right.len());
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(lengths(b.1).cmp(&lengths(a.1))));
    Ok(merges.into_iter().map(|(_, (left, right))| (left.into(), right.into())).collect())
}
