//! Damaged, unsupported and oversized files, and what is said of each.

use std::fs;

use serde_json::json;

use super::edit::{Gguf, Scratch, floats, gguf_entry, gguf_start, gguf_string};
use super::*;
use crate::weights::tensors::Tensor;

#[test]
fn configs() {
    let mut report = Report::default();
    for patch in [
        json!({"model_type": "mamba"}),
        json!({"architectures": ["Qwen3_5ForSequenceClassification"]}),
        json!({"hidden_size": null}),
        json!({"hidden_size": "256"}),
        json!({"hidden_size": 128}),
        json!({"hidden_act": "gelu"}),
        json!({"attention_bias": true}),
        json!({"output_gate_type": "sigmoid"}),
        json!({"num_hidden_layers": 4_000_000_000u64}),
        json!({"num_hidden_layers": 4, "layer_types": null}),
        json!({"num_hidden_layers": 3, "layer_types": null}),
        json!({"layer_types": ["mamba"]}),
        json!({"num_key_value_heads": 3}),
        json!({"head_dim": 80}),
        json!({"rms_norm_eps": 0}),
        json!({"linear_conv_kernel_dim": 3}),
        json!({"linear_value_head_dim": 128}),
        json!({"linear_num_value_heads": 5}),
        json!({"rope_parameters": {"partial_rotary_factor": 2}}),
        json!({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}),
        json!({"quantization_config": {"quant_method": "awq"}}),
        json!({"quantization_config": {"quant_method": "compressed-tensors", "format": "float-quantized"}}),
        json!({"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, 32]}}),
        json!({"tie_word_embeddings": false}),
        json!({"prism": {"hadamard": {"block_size": 128}}}),
    ] {
        report.add(&patch, refusal(Scratch::copy("pair/target").config(&patch)));
    }
    let oversized = " ".repeat(limits::CONFIG_BYTES + 1);
    for (case, text) in [("cut", "{\"a\": "), ("a list", "[]"), ("deep", &"[".repeat(100_000)), ("large", &oversized)] {
        let folder = Scratch::copy("models/llama");
        folder.write("config.json", text);
        report.add(case, refusal(folder));
    }
    insta::assert_snapshot!(report.0);
}

#[test]
fn gguf_settings_and_tensors() {
    let (plain, mut report) = (Gguf::read("gguf/target-q4_k_m.gguf"), Report::default());
    for patch in [
        json!({"general.architecture": "mamba"}),
        json!({"general.type": "adapter"}),
        json!({"general.alignment": 12}),
        json!({"general.quantization_version": 3}),
        json!({".block_count": 9}),
        json!({".block_count": -1}),
        json!({".nextn_predict_layers": 8}),
        json!({".attention.head_count": 0}),
        json!({".attention.head_count_kv": [0, 0, 0, 0, 0, 0, 0, 0]}),
        json!({".attention.value_length": 32}),
        json!({".rope.scaling.type": "longrope"}),
        json!({".expert_count": 8}),
        json!({"tokenizer.ggml.model": "bert"}),
        json!({"tokenizer.ggml.model": "llama"}),
        json!({"tokenizer.ggml.token_type": [1]}),
        json!({"tokenizer.ggml.merges": [1]}),
        json!({"split.count": 2}),
        json!({"prism.hadamard.block_size": 128}),
    ] {
        report.add(&patch, refusal(plain.clone().set(&patch).file()));
    }
    let of_type = |kind: &str| Tensor { shape: vec![256, 256], content: Err(kind.into()) };
    for (case, name, tensor) in [
        ("a known type", "blk.2.ffn_up.weight", of_type("TQ1_0")),
        ("an unknown type", "blk.2.ffn_up.weight", of_type("new")),
        ("a bias", "blk.3.attn_q.bias", floats(&[512], 0.0)),
        ("NaN", "output_norm.weight", floats(&[256], f32::NAN)),
        ("growth", "blk.0.ssm_a", floats(&[4], 0.5)),
        ("few embeddings", "token_embd.weight", floats(&[700, 256], 0.0)),
        ("control characters", "a\x1b[2J\nb\u{202e}\\é", floats(&[1], 0.0)),
    ] {
        report.add(case, refusal(plain.clone().with(name, tensor).file()));
    }
    let head_only = plain.set(&json!({".block_count": 9, ".nextn_predict_layers": 1}));
    let head_only = head_only.tensors(|table| table.retain(|name, _| !name.starts_with("blk.")));
    report.add("only a multi-token block", refusal(head_only.file()));
    insta::assert_snapshot!(report.0);
}

#[test]
fn gguf_containers() {
    let whole = fs::read(fixture("gguf/qwen3-bf16.gguf")).unwrap();
    let key = |value: &[u8]| [&gguf_start(0, 1)[..], &gguf_string("key"), value].concat();
    let list = |kind: u8, len: u64| [&[kind, 0, 0, 0][..], &len.to_le_bytes()].concat();
    let table = |entries: &[Vec<u8>]| [gguf_start(entries.len() as u64, 0), entries.concat(), vec![0; 1024]].concat();
    let flag = [&gguf_string("key")[..], b"\x07\0\0\0\x01"].concat();
    let mut report = Report::default();
    for (case, bytes) in [
        ("cut in the data", whole[..500_000].to_vec()),
        ("cut in the header", whole[..5000].to_vec()),
        ("empty", vec![]),
        ("zeros", vec![0; 4096]),
        ("LFS", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n".to_vec()),
        ("HTML", b"\r\n<!DOCTYPE html><html></html>".to_vec()),
        ("PyTorch", b"PK\x03\x04....".to_vec()),
        ("GGML", b"tjgg\x03\0\0\0".to_vec()),
        ("text", b"Entry not found".to_vec()),
        ("version 1", b"GGUF\x01\0\0\0".to_vec()),
        ("big-endian", b"GGUF\0\0\0\x03".to_vec()),
        ("many tensors", gguf_start(u64::MAX, 0)),
        ("many keys", gguf_start(0, 1 << 40)),
        ("a long key", [gguf_start(0, 1), vec![0xff; 8]].concat()),
        ("a key twice", [gguf_start(0, 2), flag.repeat(2)].concat()),
        ("a long string", key(b"\x08\0\0\0\0\0\0\0\x01\0\0\0")),
        ("a long list", key(&[&b"\x09\0\0\0"[..], &list(8, 1 << 60)].concat())),
        ("many long lists", key(&[&b"\x09\0\0\0"[..], &list(9, 1 << 24), &list(0, 1 << 24)].concat())),
        ("deep lists", key(&[&b"\x09\0\0\0"[..], &list(9, 1).repeat(100_000)].concat())),
        ("an unknown value", key(b"\x0d\0\0\0")),
        ("a truth of 2", key(b"\x07\0\0\0\x02")),
        ("many dimensions", table(&[gguf_entry("a", &[1; 9], 0, 0)])),
        ("a size that overflows", table(&[gguf_entry("a", &[1 << 30; 3], 0, 0)])),
        ("part of a block", table(&[gguf_entry("a", &[128, 2], 12, 0)])),
        ("unaligned", table(&[gguf_entry("a", &[8], 0, 4)])),
        ("overlap", table(&[gguf_entry("a", &[16], 0, 0), gguf_entry("b", &[16], 0, 32)])),
        ("a tensor twice", table(&[gguf_entry("a", &[8], 0, 0), gguf_entry("a", &[8], 0, 32)])),
    ] {
        report.add(case, refusal(Scratch::file(bytes)));
    }
    insta::assert_snapshot!(report.0);
}

#[test]
fn safetensors_containers() {
    let whole = fs::read(fixture("models/llama/model.safetensors")).unwrap();
    let entry =
        |shape: &str, offsets: &str| format!(r#""a":{{"dtype":"F32","shape":{shape},"data_offsets":{offsets}}}"#);
    let file = |entries: &str| [gguf_string(&format!("{{{entries}}}")), vec![0; 8]].concat();
    let mut report = Report::default();
    for (case, bytes) in [
        ("cut in the data", whole[..500_000].to_vec()),
        ("cut in the header", whole[..100].to_vec()),
        ("bytes after the data", [&whole[..], b"\n"].concat()),
        ("LFS", b"version https://git-lfs.github.com/spec/v1\n".to_vec()),
        ("GGUF", gguf_start(0, 0)),
        ("a long header", [&[0xff; 8][..], b"{}"].concat()),
        ("a gap", file(&entry("[1]", "[4,8]"))),
        ("the wrong size", file(&entry("[3]", "[0,8]"))),
        ("a size that overflows", file(&entry("[4294967295,4294967295,4294967295]", "[0,8]"))),
        ("many dimensions", file(&entry("[2,1,1,1,1,1,1,1,1]", "[0,8]"))),
        ("a tensor twice", file(&[entry("[1]", "[0,4]"), entry("[1]", "[4,8]")].join(","))),
    ] {
        let folder = Scratch::copy("models/llama");
        folder.write("model.safetensors", bytes);
        report.add(case, refusal(folder));
    }
    let expert = "model.language_model.layers.0.mlp.experts.1.up_proj.weight";
    let unscaled = Scratch::copy("models/moe-fp8").tensors(|table| drop(table.remove(&format!("{expert}_scale_inv"))));
    report.add("FP8 without scales", refusal(unscaled));
    let mixed =
        Scratch::copy("models/moe-fp8").tensors(|table| drop(table.insert(expert.into(), floats(&[128, 256], 0.0))));
    report.add("experts of two types", refusal(mixed));
    insta::assert_snapshot!(report.0);
}

#[test]
fn a_message_stays_short_whatever_the_file_holds() {
    let long = json!({"general.architecture": "\n".repeat(100_000)});
    let message = refusal(Gguf::read("gguf/qwen3-bf16.gguf").set(&long).file());
    assert!(message.len() < 10_000 && !message.contains('\n'));
}
