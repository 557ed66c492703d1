//! Logits and drafts against results computed with transformers and z-lab's package. See `fixtures/README.md`.

use std::path::{Path, PathBuf};

use redraft::{Backend, DrafterType, Engine, KvType, Quantization, Request};
use safetensors::SafeTensors;
use serde_json::Value;

use crate::support::*;

on_both_backends!(
    quantised_targets,
    the_random_hybrid,
    dflash2_drafts;
    the_trained_target,
    the_target_in_q8_0,
    qwen3_and_llama,
    qwen3_moe_and_qwen3_next,
    fp8_experts,
    rows_deep_in_a_long_prompt,
    an_8_bit_kv_cache_stays_close,
    dflash_drafts,
    drafts_with_a_causal_sliding_layer,
    a_drafter_drafts_alike_from_gguf,
    mtp_drafts,
);

pub const UNQUANTISED: f32 = 0.005;
/// Rounding activations to 8 bits hits some rows much harder than others.
const WORST_OVER_MEDIAN: f32 = 4.0;

pub fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

fn cases(folder: &Path, name: &str) -> Vec<Value> {
    serde_json::from_slice(&std::fs::read(folder.join(format!("expected/{name}.json"))).unwrap()).unwrap()
}

/// RMS(actual - expected) / deviation(expected).
pub fn row_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let mean = expected.iter().sum::<f32>() / expected.len() as f32;
    let squares: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
    (squares / expected.iter().map(|e| (e - mean).powi(2)).sum::<f32>()).sqrt()
}

pub fn median(mut values: Vec<f32>) -> f32 {
    values.sort_by(f32::total_cmp);
    values[values.len() / 2]
}

/// The error of each expected row, computed after the expected tokens.
fn errors(engine: &Engine, folder: &Path, expected: &str) -> Vec<f32> {
    let bytes = std::fs::read(folder.join(format!("expected/{expected}.safetensors"))).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    let mut errors = Vec::new();
    for (number, case) in cases(folder, expected).iter().enumerate() {
        let (prompt, tokens) = (ids(&case["prompt_ids"]), ids(&case["tokens"]));
        let question = engine.stream(ask(case["question"].as_str().unwrap()).max_tokens(1)).unwrap();
        assert_eq!(question.prompt_ids(), prompt);
        let rows: Vec<f32> = bytemuck::pod_collect_to_vec(tensors.tensor(&format!("{number}.logits")).unwrap().data());
        for (row, at) in rows.chunks(engine.info().vocabulary).zip((0..).step_by(16)) {
            let actual = run(engine, Request::tokens([&prompt[..], &tokens[..at]].concat()).max_tokens(1));
            errors.push(row_error(&actual.logits[0], row));
        }
    }
    errors
}

pub fn assert_within(backend: Backend, folder: &Path, model: &str, expected: &str, limit: f32) {
    let path = fixture(folder.join(model).to_str().unwrap());
    // With the prefix cache, each row costs 16 more tokens and not the whole text again.
    let engine = on(backend, Engine::builder(path)).prefix_cache_bytes(1 << 26).build().unwrap();
    let errors = errors(&engine, folder, expected);
    let (worst, error) = (errors.iter().copied().max_by(f32::total_cmp).unwrap(), median(errors));
    println!("{model} on {backend}: median {error:.5}, worst {worst:.5} (limit {limit})");
    assert!(error <= limit, "{model}: the error is {error}, and the limit {limit}");
    let worst_limit = if limit == UNQUANTISED { limit } else { WORST_OVER_MEDIAN * limit };
    assert!(worst <= worst_limit, "{model}: the worst row's error is {worst}, and the limit {worst_limit}");
}

fn the_trained_target(backend: Backend) {
    assert_within(backend, &fixture(""), "pair/target", "target", UNQUANTISED);
}

fn quantised_targets(backend: Backend) {
    assert_within(backend, &fixture(""), "gguf/target-q4_k_m.gguf", "target-q4_k_m", 0.022);
    assert_within(backend, &fixture(""), "gguf/target-mixed.gguf", "target-mixed", 0.015);
    assert_within(backend, &fixture(""), "gguf/target-q2_k-00001-of-00002.gguf", "target-q2_k", 0.026);
}

/// Each row has its own limit, from what 8-bit activations cost that row in transformers: `fixtures/make/rounding.py`.
fn the_target_in_q8_0(backend: Backend) {
    let engine = target(backend, "pair/target").quantize(Quantization::Q8_0).prefix_cache_bytes(1 << 26);
    let errors = errors(&engine.build().unwrap(), &fixture(""), "target-q8_0");
    let limits_of = |case: &Value| serde_json::from_value::<Vec<f32>>(case["limits"].clone()).unwrap();
    let limits: Vec<f32> = cases(&fixture(""), "target-q8_0").iter().flat_map(limits_of).collect();
    assert_eq!(errors.len(), limits.len());
    let error = median(errors.clone());
    println!("Q8_0 on {backend}: median {error:.5}, rows {errors:.4?}");
    for (row, (error, limit)) in errors.into_iter().zip(limits).enumerate() {
        assert!(error <= limit, "row {row}: the error is {error}, and the limit {limit}");
    }
    assert!(error <= 0.012, "the median row's error is {error}");
}

fn the_random_hybrid(backend: Backend) {
    assert_within(backend, &fixture(""), "models/hybrid", "hybrid", UNQUANTISED);
}

fn qwen3_and_llama(backend: Backend) {
    for name in ["qwen3", "llama"] {
        assert_within(backend, &fixture(""), &format!("models/{name}"), name, UNQUANTISED);
        assert_within(backend, &fixture(""), &format!("gguf/{name}-bf16.gguf"), name, UNQUANTISED);
    }
}

fn qwen3_moe_and_qwen3_next(backend: Backend) {
    for name in ["qwen3-moe", "qwen3-next"] {
        for model in [&format!("models/{name}"), &format!("gguf/{name}-bf16.gguf")] {
            assert_within(backend, &fixture(""), model, name, UNQUANTISED);
        }
    }
}

fn fp8_experts(backend: Backend) {
    assert_within(backend, &fixture(""), "models/moe-fp8", "moe-fp8", UNQUANTISED);
}

fn rows_deep_in_a_long_prompt(backend: Backend) {
    for name in ["hybrid", "qwen3", "llama"] {
        let read = |extension| std::fs::read(fixture(&format!("expected/{name}-long.{extension}"))).unwrap();
        let (case, bytes): (Value, _) = (serde_json::from_slice(&read("json")).unwrap(), read("safetensors"));
        let tensors = SafeTensors::deserialize(&bytes).unwrap();
        let rows: Vec<f32> = bytemuck::pod_collect_to_vec(tensors.tensor("logits").unwrap().data());
        let engine = target(backend, &format!("models/{name}")).context(4096).prefix_cache_bytes(1 << 26);
        let (engine, prompt, lengths) = (engine.build().unwrap(), ids(&case["ids"]), ids(&case["lengths"]));
        assert_eq!(rows.len(), lengths.len() * engine.info().vocabulary);
        for (length, row) in lengths.into_iter().zip(rows.chunks(engine.info().vocabulary)) {
            let actual = run(&engine, Request::tokens(&prompt[..length as usize]).max_tokens(1));
            let error = row_error(&actual.logits[0], row);
            assert!(error <= UNQUANTISED, "{name} after {length} tokens: {error}");
        }
    }
}

fn an_8_bit_kv_cache_stays_close(backend: Backend) {
    let engine = target(backend, "models/hybrid").kv_type(KvType::Q8_0).build().unwrap();
    let error = median(errors(&engine, &fixture(""), "hybrid"));
    assert!(error <= 0.012, "{error}");
}

/// Whole replies: the tokens where the margin is clear, and the drafts at the expected anchors.
fn assert_drafts(backend: Backend, [model, expected]: [&str; 2], drafter: &Path, name: &str) {
    let engine = on(backend, Engine::builder(fixture(model))).drafter(drafter);
    let engine = engine.drafter_type(DrafterType::File).build().unwrap();
    let (mut equal, mut compared, mut wanted) = (0, 0, 0);
    for case in cases(&fixture(""), expected).iter().take(if backend == Backend::Cpu { usize::MAX } else { 2 }) {
        let tokens = ids(&case["tokens"]);
        let length = ids(&case["rounds"][name][0]["draft"]).len();
        let request = exactly(Request::tokens(ids(&case["prompt_ids"])), tokens.len()).speculation(drafts(length));
        let reply = engine.generate(request).unwrap();
        let agreed = reply.tokens.iter().zip(&tokens).take_while(|(a, b)| a == b).count();
        assert!(agreed == tokens.len() || case["margins"][agreed].as_f64().unwrap() < 0.02, "token {agreed} differs");
        for round in case["rounds"][name].as_array().unwrap() {
            let (anchor, draft) = (round["anchor"].as_u64().unwrap() as usize, ids(&round["draft"]));
            wanted += draft.len();
            let reached = anchor < reply.prompt_ids.len() + agreed;
            if let Some(ours) = reply.stats.rounds.iter().find(|ours| reached && ours.anchor == anchor) {
                compared += ours.draft.len();
                equal += ours.draft.iter().zip(&draft).filter(|(a, b)| a == b).count();
            }
        }
    }
    println!("{name} on {backend}: {equal} of {compared} drafts equal, of {wanted} expected");
    assert!(compared * 10 >= wanted * 8 && equal * 100 >= compared * 95, "{equal} of {compared} of {wanted}");
}

fn dflash_drafts(backend: Backend) {
    assert_drafts(backend, ["pair/target", "target"], &fixture("pair/dflash"), "dflash");
}

fn dflash2_drafts(backend: Backend) {
    assert_drafts(backend, ["pair/target", "target"], &fixture("pair/dflash2"), "dflash2");
}

fn drafts_with_a_causal_sliding_layer(backend: Backend) {
    assert_drafts(backend, ["models/hybrid", "hybrid"], &fixture("models/hybrid-dflash"), "hybrid-dflash");
}

fn mtp_drafts(backend: Backend) {
    assert_drafts(backend, [with_mtp_head().path().to_str().unwrap(), "target-mtp"], Path::new("mtp"), "mtp");
}

fn a_drafter_drafts_alike_from_gguf(backend: Backend) {
    let rounds = |drafter: &str| {
        let engine = pair(backend).drafter(fixture(drafter)).build().unwrap();
        engine.generate(exactly(ask(STORY), 100).speculation(drafts(15))).unwrap().stats
    };
    let expected = rounds("pair/dflash");
    assert!(expected.tokens_per_round() > 6.0, "{expected:?}");
    assert_eq!(rounds("gguf/dflash.llamacpp.gguf").rounds, expected.rounds);
}

fn larger_files() -> PathBuf {
    std::env::var_os("REDRAFT_REFERENCE").expect("REDRAFT_REFERENCE is not set").into()
}

#[test]
#[ignore = "needs the larger reference files, in the folder that REDRAFT_REFERENCE names"]
fn the_files_that_are_not_fixtures() {
    let folder = larger_files();
    for backend in [Backend::Cpu, Backend::Vulkan] {
        assert_within(backend, &folder, "gguf/target-bf16.gguf", "target", UNQUANTISED);
        assert_within(backend, &folder, "gguf/target-iq.gguf", "target-iq", 0.03);
        assert_within(backend, &folder, "models/moe", "moe", UNQUANTISED);
        assert_within(backend, &folder, "gguf/moe-q4_k_m.gguf", "moe-q4_k_m", 0.15);
        assert_drafts(backend, ["pair/target", "target"], &folder.join("gguf/dflash2.llamacpp.gguf"), "dflash2");
        let whole = folder.join("gguf/target-mtp-bf16.gguf");
        assert_drafts(backend, [whole.to_str().unwrap(), "target-mtp"], Path::new("mtp"), "mtp");
        assert_drafts(backend, ["pair/target", "target-mtp"], &folder.join("gguf/mtp-target-bf16.gguf"), "mtp");
        for name in ["qwen3-moe", "qwen3-next"] {
            assert_within(backend, &folder, &format!("models/{name}"), name, UNQUANTISED);
            assert_within(backend, &folder, &format!("gguf/{name}-bf16.gguf"), name, UNQUANTISED);
        }
        for model in
            ["models/moe", "gguf/moe-q4_k_m.gguf", "gguf/target-iq.gguf", "models/qwen3-moe", "models/qwen3-next"]
        {
            crate::exactness::assert_exact_with_a_script(|| on(backend, Engine::builder(folder.join(model))), 60);
        }
    }
}
