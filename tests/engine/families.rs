//! The families with windows, biases and scalars: right against transformers, and exact across each window's edge.

use redraft::testing::assert_drafted_equals_plain;
use redraft::{Backend, Engine, EngineBuilder, ErrorKind, KvType, Quantization, Request};

use crate::reference::{UNQUANTISED, assert_within};
use crate::split::{assert_same_as_local, start_worker, with_shares};
use crate::support::*;

on_both_backends!(
    gemma_4_with_shared_caches_and_gpt_oss_match_transformers;
    the_other_families_match_transformers,
    drafts_cache_hits_and_chunks_are_exact_across_windows,
    trained_drafters_are_exact,
    remote_layers_equal_local_ones,
);

/// Between them these have every kind of operation that the others have.
const RICHEST: [&str; 2] = ["gemma4-e", "gpt-oss"];
const OTHERS: [&str; 7] = ["smollm3", "granite", "qwen2", "ministral3", "gemma3", "gemma4", "gemma4-moe"];
/// llama.cpp's converter cannot state all of their settings.
const ONLY_FOLDERS: [&str; 3] = ["mistral", "gemma3-text", "gpt-oss-unquantized"];

fn folder(name: &str) -> String {
    format!("models/{name}")
}

fn every_folder() -> impl Iterator<Item = String> {
    RICHEST.into_iter().chain(OTHERS).chain(ONLY_FOLDERS).map(folder)
}

fn assert_both_formats_match(backend: Backend, name: &str) {
    // MXFP4 experts take 8-bit activations, like every quantised matrix.
    let limit = if name == "gpt-oss" { 0.012 } else { UNQUANTISED };
    for model in [folder(name), format!("gguf/{name}-bf16.gguf")] {
        assert_within(backend, &fixture(""), &model, name, limit);
    }
}

fn gemma_4_with_shared_caches_and_gpt_oss_match_transformers(backend: Backend) {
    RICHEST.into_iter().for_each(|name| assert_both_formats_match(backend, name));
}

fn the_other_families_match_transformers(backend: Backend) {
    OTHERS.into_iter().for_each(|name| assert_both_formats_match(backend, name));
    for name in ONLY_FOLDERS {
        assert_within(backend, &fixture(""), &folder(name), name, UNQUANTISED);
    }
}

/// Two requests at once, with a tree and with a chain, whose prompts end just inside a window of 40 and past a page.
/// Then one that resumes after several pages have left the window. Returns the drafts that were accepted.
fn assert_exact(plain_engine: EngineBuilder, drafting: EngineBuilder, case: &str) -> usize {
    let plain_engine = plain_engine.build().unwrap();
    let engine = drafting.slots(2).prefill_chunk(23).prefix_cache_bytes(1 << 25).copy_drafts(false).build().unwrap();
    let tokens = thorough_or(engine.info().backend, 100, 14);
    let request = |prompt: Vec<u32>| exactly(Request::tokens(prompt), tokens).seed(3).temperature(1.0).logits(true);
    let requests =
        [request(Rng(1).tokens(35)).speculation(tree(30)), request(Rng(2).tokens(160)).speculation(drafts(15))];
    let mut runs: Vec<Run> = engine.stream_batch(requests.clone(), 1).unwrap().into_iter().map(collect).collect();
    let resumed = request([whole(&runs[1].reply), Rng(3).tokens(5)].concat()).speculation(tree(63));
    runs.push(run(&engine, resumed.clone()));
    assert!(runs[2].reply.stats.cached_tokens > 160, "{case}");
    for (actual, request) in runs.iter().zip(requests.into_iter().chain([resumed])) {
        assert_same(actual, &plain(&plain_engine, request), case);
        assert!(actual.reply.stats.rollbacks() > 0, "{case}");
    }
    runs.iter().map(|run| run.reply.stats.accepted()).sum()
}

/// Each model drafts for itself through a narrow window, so it is often right and often wrong.
fn drafts_cache_hits_and_chunks_are_exact_across_windows(backend: Backend) {
    for (index, model) in every_folder().enumerate() {
        let builder = || match index % 3 {
            0 => target(backend, &model),
            1 => target(backend, &model).quantize(Quantization::Q4_K_M),
            _ => target(backend, &model).kv_type(KvType::Q8_0),
        };
        assert!(assert_exact(builder(), builder().drafter(fixture(&model)).draft_window(12), &model) > 0, "{model}");
    }
}

fn trained_drafters_are_exact(backend: Backend) {
    for (model, drafter) in [
        ("gemma4", "models/gemma4-assistant"),
        ("gemma4-e", "gguf/gemma4-e-assistant-bf16.gguf"),
        ("gemma4", "models/gemma4-dflash"),
        ("gemma4", "models/gemma4-dspark"),
        ("gemma4", "gguf/gemma4-dspark-uncapped-bf16.gguf"),
        ("gpt-oss", "models/gpt-oss-dflash"),
    ] {
        let builder = || target(backend, &folder(model));
        assert_exact(builder(), builder().drafter(fixture(drafter)), drafter);
    }
}

fn remote_layers_equal_local_ones(backend: Backend) {
    let shared_caches = [("gemma4-e", &["layers:0-1", "ffn:3"][..]), ("gemma4-e", &["layers:2-4"])]
        .map(|(name, shares)| (folder(name), shares));
    for (model, shares) in
        shared_caches.into_iter().chain(every_folder().map(|model| (model, &["layers:0", "ffn:1"][..])))
    {
        let builder = || target(backend, &model).drafter("copy");
        assert_same_as_local(builder(), with_shares(builder(), shares, &start_worker(builder())), &model);
    }
}

#[test]
fn an_assistant_is_refused_where_a_worker_has_the_caches_that_it_reads() {
    let builder = || target(Backend::Cpu, "models/gemma4-e");
    let drafted = builder().drafter(fixture("models/gemma4-e-assistant"));
    let error = with_shares(drafted, &["layers:1-2"], &start_worker(builder())).build().unwrap_err().to_string();
    assert!(error.contains("reads the KV caches of the layers {"), "{error}");
}

#[test]
fn a_constrained_reply_is_exact_in_every_family() {
    for model in every_folder() {
        let engine = target(Backend::Cpu, &model).drafter(fixture(&model)).draft_window(4).build().unwrap();
        let request =
            ask(STORY).max_tokens(50).seed(1).temperature(1.0).regex("([a-z]{2,6} ){60}").speculation(tree(15));
        let text = assert_drafted_equals_plain(&engine, request).plain.text;
        assert!(
            text.len() >= 50 && text.bytes().all(|byte| byte == b' ' || byte.is_ascii_lowercase()),
            "{model}: {text}"
        );
    }
}

#[test]
fn the_memory_of_sliding_layers_does_not_grow_with_the_context() {
    let kv_bytes = |model: &str, context| {
        let plan = target(Backend::Cpu, model).context(context).plan().unwrap();
        plan.items.iter().find(|item| item.label == "target KV cache").unwrap().bytes
    };
    assert_eq!(kv_bytes("models/mistral", 1024), kv_bytes("models/mistral", 4096));
    // One of its seven layers is global, with one head of 32 for keys and one for values, in 16 bits.
    assert_eq!(kv_bytes("models/gemma3", 4096) - kv_bytes("models/gemma3", 1024), 3072 * 2 * 32 * 2);

    let engine = target(Backend::Cpu, "models/mistral").context(4096).prefill_chunk(50).build().unwrap();
    let reply = engine.generate(exactly(Request::tokens(Rng(1).tokens(3000)), 1000)).unwrap();
    assert_eq!(reply.tokens.len(), 1000);
}

#[test]
fn an_assistant_is_refused_for_another_target() {
    let refusal = |model| {
        let error = target(Backend::Cpu, model).drafter(fixture("models/gemma4-assistant")).build().err().unwrap();
        assert_eq!(error.kind(), ErrorKind::Load);
        error.to_string()
    };
    assert!(refusal("models/gemma4-e").ends_with("the target has no KV cache of the shape that it reads"));
    assert!(refusal("models/gemma3").ends_with("hidden size 64 and a vocabulary of 768; the target has 32 and 768"));
    let error = Engine::builder(fixture("models/gemma4-assistant")).plan().unwrap_err();
    assert!(error.to_string().contains("it is a drafter, not a model"), "{error}");
}
