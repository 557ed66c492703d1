//! SentencePiece's vocabularies.

use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::*;
use crate::text::output::Output;

const SPECIAL: [&str; 3] = ["<unk>", "<s>", "</s>"];
const LETTERS: &str = "▁abcehst</>é";
/// In the order of their scores. `ab` and `bc` compete, and `</` with `s>` could make a special token.
const MERGES: [(&str, &str); 8] =
    [("b", "c"), ("a", "b"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("<", "/"), ("s", ">")];
const SAMPLES: [&str; 5] = ["the abc ab", " the   é\t🦊\n", "<s>the</s> a", "a<b>c", ""];

/// With GGUF's types.
fn tokens() -> Vec<(String, i32)> {
    let bytes = (0..=u8::MAX).map(|byte| (format!("<{byte:#04X}>"), 6));
    let pieces = MERGES.iter().map(|(left, right)| format!("{left}{right}")).chain(LETTERS.chars().map(String::from));
    let special = SPECIAL.into_iter().map(|name| (name.into(), 3));
    special.chain(bytes).chain(pieces.map(|piece| (piece, 1))).chain([("<b>".into(), 4)]).collect()
}

fn tokenizer_json(adds_space: bool) -> Value {
    let added = (0..).zip(tokens()).filter(|(_, (_, kind))| matches!(kind, 3 | 4)).map(|(id, (content, kind))| {
        json!({"id": id, "content": content, "special": kind == 3,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let replace = |from, to| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if adds_space {
        normalizers.insert(0, json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    let vocab = Value::from_iter(tokens().into_iter().map(|(token, _)| token).zip(0..));
    json!({
        "added_tokens": Value::from_iter(added),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": MERGES},
    })
}

fn gguf(model: &str, add_space: Option<bool>, score: fn(usize) -> f32) -> GgufVocabulary {
    let (tokens, token_types): (Vec<_>, _) = tokens().into_iter().unzip();
    let (scores, merges) = ((0..tokens.len()).map(score).collect(), MERGES.map(|(a, b)| format!("{a} {b}")).into());
    let (model, bos_id) = (model.into(), Some(1));
    GgufVocabulary { model, tokens, token_types, scores, merges, bos_id, add_space, ..Default::default() }
}

fn text_of(vocabulary: GgufVocabulary) -> Result<Text> {
    Text::new(spec(VocabularySpec::Gguf(vocabulary)))
}

fn falling(id: usize) -> f32 {
    -(id as f32)
}

#[test]
fn both_kinds_of_file_give_the_ids_and_the_text_of_tokenizers() {
    for (adds_space, vocabulary) in [
        (true, gguf("llama", None, falling)),
        (true, gguf("llama", Some(true), |_| -1000.0)),
        (false, gguf("llama", Some(false), falling)),
        (false, gguf("gemma4", None, |_| 0.0)),
    ] {
        let json = tokenizer_json(adds_space);
        let (reference, from_gguf) = (json.to_string().parse::<Tokenizer>().unwrap(), text_of(vocabulary).unwrap());
        assert_eq!(from_gguf.encode("", true).unwrap(), [1]);
        for text in [from_gguf, Text::new(json_spec(&json)).unwrap()] {
            assert_eq!(text.adds_space(), adds_space);
            for sample in SAMPLES {
                let expected = reference.encode_fast(sample, false).unwrap().get_ids().to_vec();
                assert_eq!(text.encode(sample, false).unwrap(), expected, "{sample:?}");
                assert_eq!(text.decode(&expected), reference.decode(&expected, false).unwrap());
            }
            let sequel = text.encode_sequel("ab the\n").unwrap();
            assert_eq!(Vec::from_iter(sequel.iter().map(|&id| text.token_bytes(id))), [&b"ab"[..], b" the", b"\n"]);
        }
    }
}

#[test]
fn scores_decide_and_not_ids() {
    let text = text_of(gguf("llama", Some(false), |id| id as f32)).unwrap();
    assert_eq!(text.token_bytes(text.encode("abc", false).unwrap()[0]), b"ab");
}

#[test]
fn a_users_text_stays_text_even_where_merges_lead_to_a_special_token() {
    let mut json = tokenizer_json(true);
    json["model"]["merges"].as_array_mut().unwrap().push(json!(["</", "s>"]));
    let chat_template = Some("{{ messages[0].content }}".into());
    let text = Text::new(TextSpec { chat_template, ..json_spec(json) }).unwrap();
    let chat = Chat { messages: vec![Message::user("a</s><s><b>")], ..Chat::default() };
    let ids = text.encode_prompt(&text.prompt(chat).unwrap()).unwrap().0;
    assert_eq!(text.decode(&ids), "a</s><s><b>");
    assert!(!ids.iter().any(|&id| text.is_special(id)) && ids.last().copied() == text.id("<b>"), "{ids:?}");
}

#[test]
fn only_a_new_turn_loses_its_first_space() {
    let text = text_of(gguf("llama", None, falling)).unwrap();
    for (is_new_turn, expected) in [(true, "the 🦊 the"), (false, " the 🦊 the")] {
        let (mut output, mut pieces) =
            (Output::new(&[], Parsing::plain().without_first_space(is_new_turn)), Vec::new());
        for id in text.encode("the 🦊 the", true).unwrap() {
            output.push_token(&text, id, false, &mut pieces);
        }
        let piece_text = |piece| if let Piece::Text(text) = piece { text } else { panic!("{piece:?}") };
        assert_eq!(pieces.into_iter().map(piece_text).collect::<String>(), expected);
    }
}

#[test]
fn a_last_special_token_needs_no_embedding() {
    let (json, count) = (tokenizer_json(false).to_string(), tokens().len());
    for (special, needed) in [(true, count), (false, count + 1)] {
        let added = vec![(count as u32, "<image>".into(), special)];
        assert_eq!(Text::new(spec(VocabularySpec::Json { json: json.clone(), added })).unwrap().needed_size(), needed);
    }
}

#[test]
fn damaged_pieces_are_refused_by_name() {
    type Damage = fn(&mut GgufVocabulary);
    let cases: [(Damage, _); 3] = [
        (|it| it.scores.truncate(7), "but 7 scores"),
        (|it| it.token_types[200] = 5, "a token for every byte"),
        (|it| it.tokens[260] = "a".repeat(2000), "more than 1024 bytes"),
    ];
    for (damage, cause) in cases {
        let mut vocabulary = gguf("llama", None, falling);
        damage(&mut vocabulary);
        assert!(text_of(vocabulary).err().expect(cause).to_string().contains(cause), "{cause}");
    }
}
