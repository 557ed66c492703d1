use std::collections::BTreeSet;

use serde_json::{Value, json};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Tokenizer};

use super::*;
use crate::ErrorKind;

const SAMPLE: &str = "<|im_start|>Ada's fox camelCase;\n/ I'LL 1234567 q\u{301} cafe\u{301} नमस्ते 東京🦊!!\r\n\n\t \
                      if (a) {\n  b;\n}\u{a0}\u{ad} \
                      <think>hm</think> <|im_end|>  ";

/// What a converter writes to GGUF for this `tokenizer.json`.
fn to_gguf(json: &Value, pre: &str, bos_id: Option<u32>, add_bos: Option<bool>) -> VocabularySpec {
    let plain = json["model"]["vocab"].as_object().unwrap().iter().map(|(token, id)| (id, token.as_str(), 1));
    let added = json["added_tokens"].as_array().unwrap().iter();
    let added = added.map(|t| (&t["id"], t["content"].as_str().unwrap(), if t["special"] == true { 3 } else { 4 }));
    let mut entries = Vec::new();
    for (id, token, kind) in plain.chain(added) {
        let id = id.as_u64().unwrap() as usize;
        entries.resize(entries.len().max(id + 3), ("[PAD]".to_owned(), 5));
        entries[id] = (token.to_owned(), kind);
    }
    let (tokens, token_types) = entries.into_iter().unzip();
    let merges = json["model"]["merges"].as_array().unwrap().iter().map(|merge| match merge.as_str() {
        Some(joined) => joined.to_owned(),
        None => format!("{} {}", merge[0].as_str().unwrap(), merge[1].as_str().unwrap()),
    });
    let (pre, merges) = (pre.into(), merges.collect());
    VocabularySpec::Gguf(GgufVocabulary { pre, tokens, token_types, merges, bos_id, add_bos, ..Default::default() })
}

/// Every two neighbouring bytes of the sample merge, so that a split in the wrong place changes the ids.
fn tokenizer_json(pre: &str) -> Value {
    let mut mapped = PreTokenizedString::from(SAMPLE);
    ByteLevel::new(false, false, false).pre_tokenize(&mut mapped).unwrap();
    let mapped: Vec<char> = mapped.get_splits(OffsetReferential::Original, OffsetType::Byte)[0].0.chars().collect();
    let merges: BTreeSet<_> = mapped.windows(2).map(|pair| (pair[0], pair[1])).collect();
    let mut tokens: BTreeSet<String> = ByteLevel::alphabet().into_iter().map(String::from).collect();
    tokens.extend(merges.iter().map(|(left, right)| format!("{left}{right}")));
    tokens.insert("Ġfox".into());

    let mut json: Value = serde_json::from_str(FIXTURE).unwrap();
    let added = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"].into_iter().zip(tokens.len()..);
    json["added_tokens"] = Value::from_iter(added.map(|(content, id)| {
        json!({"id": id, "content": content, "special": content.starts_with("<|"),
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    }));
    json["model"]["vocab"] = tokens.into_iter().zip(0..).collect();
    json["model"]["merges"] = json!(merges);
    // The fixture has Qwen3.5's rules.
    let steps = &mut json["pre_tokenizer"]["pretokenizers"];
    let without_marks = steps[0]["pattern"]["Regex"].as_str().unwrap().replace(r"\p{M}", "");
    match pre {
        "qwen2" => steps[0]["pattern"]["Regex"] = json!(without_marks),
        "llama-bpe" => {
            steps[0]["pattern"]["Regex"] = json!(without_marks.replace(r"|\p{N}|", r"|\p{N}{1,3}|"));
            json["model"]["ignore_merges"] = json!(true);
            json["normalizer"] = json!(null);
        }
        "tekken" | "tekken-num3" | "gpt-4o" => {
            let ending = if pre == "gpt-4o" { "(?i:'s|'t|'re|'ve|'m|'ll|'d)?" } else { "" };
            let word = |upper, lower| {
                format!(
                    r"[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}\p{{M}}&&\P{{Ll}}]{upper}[\p{{L}}\p{{M}}&&\P{{Lu}}&&\P{{Lt}}]{lower}{ending}"
                )
            };
            let digits = match pre {
                "tekken" => r"\d",
                "tekken-num3" => r"\d{1,3}(?=(\d\d\d)*(?!\d))",
                _ => r"\d{1,3}",
            };
            let rest = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
            steps[0]["pattern"]["Regex"] = json!([&word("*", "+"), &word("+", "*"), digits, rest].join("|"));
            json["model"]["ignore_merges"] = json!(pre != "gpt-4o");
            json["normalizer"] = json!(null);
        }
        "smollm" => {
            steps[0] = json!({"type": "Digits", "individual_digits": true});
            steps[1]["use_regex"] = json!(true);
            json["normalizer"] = json!(null);
        }
        _ => {}
    }
    json
}

/// Both ways of loading agree with `tokenizers` itself. Returns the ids of `sample`.
fn check_against(json: &Value, pre: &str, sample: &str) -> Vec<u32> {
    let reference: Tokenizer = json.to_string().parse().unwrap();
    let expected = reference.encode_fast(sample, false).unwrap().get_ids().to_vec();
    for spec in [json_spec(json), spec(to_gguf(json, pre, None, Some(false)))] {
        let text = Text::new(spec).unwrap();
        assert_eq!(text.encode(sample, true).unwrap(), expected, "{pre}");
        assert_eq!(text.decode(&expected), reference.decode(&expected, false).unwrap());
        assert_eq!(text.size(), reference.get_vocab_size(true));
        for id in 0..text.size() as u32 + 4 {
            assert_eq!(text.decode(&[id]), reference.decode(&[id], false).unwrap());
            let is_skipped = reference.decode(&[id], true).unwrap().is_empty();
            assert_eq!(text.is_special(id), is_skipped && (id as usize) < text.size());
        }
    }
    expected
}

#[test]
fn gguf_metadata_gives_the_ids_of_tokenizer_json() {
    let kinds = ["qwen35", "qwen2", "llama-bpe", "smollm", "tekken", "tekken-num3", "gpt-4o"];
    let ids = kinds.map(|pre| check_against(&tokenizer_json(pre), pre, SAMPLE));
    assert_eq!(BTreeSet::from(ids).len(), kinds.len(), "the sample must tell the pre-tokenizers apart");
    check_against(&serde_json::from_str(FIXTURE).unwrap(), "qwen35", SAMPLE);
    check_against(&tokenizer_json("qwen2"), "deepseek-r1-qwen", SAMPLE);
    let mut merging = tokenizer_json("llama-bpe");
    merging["model"]["ignore_merges"] = false.into();
    check_against(&merging, "smaug-bpe", SAMPLE);
    check_against(&merging, "dbrx", SAMPLE);
}

#[test]
#[ignore = "needs REDRAFT_TEST_TOKENIZERS: a folder of published tokenizer.json files, each named PRE_TOKENIZER.json"]
fn metadata_gives_the_published_ids() {
    let files: Vec<_> = std::fs::read_dir(folder_from("REDRAFT_TEST_TOKENIZERS")).unwrap().flatten().collect();
    assert!(!files.is_empty());
    let sample = [SAMPLE, include_str!("vocabulary.rs"), include_str!("../../../LICENSE-APACHE")].concat();
    for path in files.iter().map(|file| file.path()) {
        let json = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        check_against(&json, path.file_stem().unwrap().to_str().unwrap(), &sample);
    }
}

#[test]
fn every_byte_has_its_token() {
    let text = Text::new(json_spec(FIXTURE)).unwrap();
    let singles = (0..text.size() as u32).map(|id| text.token_bytes(id)).filter(|bytes| bytes.len() == 1);
    assert_eq!(singles.collect::<BTreeSet<_>>().len(), 256);
    let latin: String = ('\0'..='\u{ff}').collect();
    assert_eq!(text.decode(&text.encode(&latin, false).unwrap()), latin);
}

#[test]
fn bos_is_added_once_and_only_if_wanted() {
    let mut json: Value = serde_json::from_str(FIXTURE).unwrap();
    let gguf = |pre, add_bos| spec(to_gguf(&json, pre, Some(764), add_bos));
    let mut cases = vec![
        (gguf("llama-bpe", None), true),
        (gguf("llama-bpe", Some(false)), false),
        (gguf("smaug-bpe", None), false),
        (gguf("qwen2", None), false),
        (gguf("qwen2", Some(true)), true),
        (json_spec(&json), false),
    ];
    let processor = &mut json["post_processor"];
    processor["single"].as_array_mut().unwrap().insert(0, json!({"SpecialToken": {"id": "bos", "type_id": 0}}));
    processor["special_tokens"] = json!({"bos": {"id": "bos", "ids": [764], "tokens": ["<|endoftext|>"]}});
    cases.push((json_spec(&json), true));
    for (spec, wanted) in cases {
        let text = Text::new(spec).unwrap();
        let count = |prompt, add_bos| text.encode(prompt, add_bos).unwrap().iter().filter(|&&id| id == 764).count();
        assert_eq!([count("a", true), count("a", false), count("<|endoftext|>a", true)], [wanted.into(), 0, 1]);
    }
}

#[test]
fn tokens_known_only_to_the_config_keep_their_ids() {
    let added = vec![(765, "<|im_start|>".into(), true), (772, "<think>".into(), false), (770, "<e>".into(), true)];
    let vocabulary = VocabularySpec::Json { json: FIXTURE.into(), added };
    let text =
        Text::new(TextSpec { eos_token: Some("<e>".into()), end_ids: vec![766, 9], ..spec(vocabulary) }).unwrap();
    assert_eq!(text.encode("<think><e><|im_start|>", false).unwrap(), [772, 770, 765]);
    assert_eq!(text.decode(&[772, 771, 770]), "<think><e>");
    assert_eq!((text.size(), text.is_special(770), text.is_special(772)), (773, true, false));
    assert_eq!((text.end_ids(), text.checkpoint_ids()), (&[9, 764, 766, 770][..], &[765][..]));
}

#[test]
fn damaged_vocabularies_are_refused_by_name() {
    let gguf = |pre: &str, types: &[i32], merge: &str| {
        let (tokens, merges) = (["a", "b", "ab"].map(String::from).into(), vec![merge.into()]);
        spec(VocabularySpec::Gguf(GgufVocabulary {
            pre: pre.into(),
            tokens,
            token_types: types.into(),
            merges,
            bos_id: Some(7),
            ..Default::default()
        }))
    };
    let edited = |pointer, value| {
        let mut json: Value = serde_json::from_str(FIXTURE).unwrap();
        *json.pointer_mut(pointer).unwrap() = value;
        json_spec(json)
    };
    for (spec, cause) in [
        (gguf("falcon", &[1; 3], "a b"), "\"falcon\" is not supported"),
        (gguf("qwen2", &[1; 2], "a b"), "3 tokens but 2 token types"),
        (gguf("qwen2", &[1; 3], "ab"), "not two pieces"),
        (gguf("qwen2", &[1; 3], "a c"), "`c` out of vocabulary"),
        (gguf("llama3", &[1; 3], "a b"), "bos_token_id"),
        (json_spec(&FIXTURE[..900]), "EOF"),
        (edited("/decoder", json!({"type": "ByteFallback"})), "byte-level BPE"),
        (edited("/model/vocab/!", json!(u32::MAX)), "beyond the limit"),
        (edited("/model/continuing_subword_prefix", json!("######")), "inconsistent"),
    ] {
        let error = Text::new(spec).err().expect(cause);
        let kind = if error.to_string().contains("supported") { ErrorKind::Unsupported } else { ErrorKind::Load };
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn an_oversized_prompt_is_refused() {
    let error = Text::new(json_spec(FIXTURE)).unwrap().encode(&" ".repeat(MAX_PROMPT_BYTES + 1), false).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TooLong);
}
