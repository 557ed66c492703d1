//! Seeded mutations of real files: none may panic, or load as weights that cannot be read.

use std::fs;

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::edit::{BEELLAMA, Gguf, LLAMA_CPP, Table, floats, safetensors};
use super::*;

const GGUFS: [&str; 4] = ["gguf/target-mixed.gguf", "gguf/llama-bf16.gguf", LLAMA_CPP, BEELLAMA];

/// Places, and the bytes to put there.
fn edits() -> impl Strategy<Value = Vec<(Index, u8)>> {
    prop::collection::vec((any::<Index>(), prop_oneof![any::<u8>(), 0..16u8, b'0'..=b'9']), 1..4)
}

fn mutate(mut bytes: Vec<u8>, edits: &[(Index, u8)]) -> Vec<u8> {
    for (place, byte) in edits {
        *place.get_mut(&mut bytes) = *byte;
    }
    bytes
}

fn odd_value() -> impl Strategy<Value = Value> {
    let numbers = json!([0, 1, 2, 3, 31, 32, 256, 1024, 4_294_967_295u64, -1, 0.5, 1e-30, 1e300]);
    let others = json!([null, true, "", [], [0], [0, 0, 0], [true, false], [4_000_000_000u64]]);
    select([numbers, others].iter().flat_map(|list| list.as_array().unwrap().clone()).collect::<Vec<_>>())
}

/// The start of a file, with so short a vocabulary that most bytes are settings and the tensor table.
fn short_header(name: &str) -> Vec<u8> {
    let file = Gguf::read(name).set(&json!({
        "tokenizer.ggml.tokens": ["a"], "tokenizer.ggml.token_type": [1], "tokenizer.ggml.merges": []
    }));
    let data: usize = file.tensors.values().map(|tensor| tensor.content.as_ref().unwrap().1.len()).sum();
    let mut bytes = file.bytes();
    bytes.truncate(bytes.len() - data + 64);
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn gguf_with_changed_bytes(name in select(&GGUFS), edits in edits()) {
        fuzz::gguf(&mutate(short_header(name), &edits));
    }

    #[test]
    fn gguf_with_a_changed_setting(name in select(&GGUFS), key: Index, value in odd_value()) {
        let file = Gguf::read(name);
        let keys: Vec<_> = file.metadata.keys().filter(|key| *key != "general.architecture").cloned().collect();
        let key = key.get(&keys);
        fuzz::gguf(&file.set(&json!({key: value})).bytes());
    }

    #[test]
    fn safetensors_with_changed_bytes(edits in edits()) {
        let table = Table::from([("a".into(), floats(&[2, 3], 1.0)), ("b".into(), floats(&[], 1.0))]);
        fuzz::safetensors(&mutate(safetensors(&table), &edits));
    }

    #[test]
    fn config_with_changed_settings(
        name in select(&["pair/target", "pair/dflash", "pair/dflash2", "models/llama"]),
        changes in prop::collection::vec((any::<Index>(), odd_value()), 1..3),
    ) {
        let mut config: Value = serde_json::from_slice(&fs::read(fixture(name).join("config.json")).unwrap()).unwrap();
        for (place, value) in changes {
            let mut places: Vec<&mut Value> = Vec::new();
            for setting in config.as_object_mut().unwrap().values_mut() {
                match setting {
                    Value::Object(nested) => places.extend(nested.values_mut()),
                    flat => places.push(flat),
                }
            }
            **place.get_mut(&mut places) = value;
        }
        fuzz::config(config.to_string().as_bytes());
    }

    #[test]
    fn a_cut_file_is_called_truncated(at: Index, in_header: bool) {
        let [gguf, safetensors] = ["gguf/llama-bf16.gguf", "models/llama/model.safetensors"].map(|name| {
            let bytes = Bytes::from(fs::read(fixture(name)).unwrap());
            bytes.slice(0..at.index(if in_header { 20_000 } else { bytes.len() }))
        });
        let gguf = gguf::header::parse(&gguf, &mut Default::default());
        for error in [gguf.err(), huggingface::shards::parse(&safetensors).err()] {
            prop_assert!(error.is_some_and(|error| error.to_string().contains("truncated")));
        }
    }
}
