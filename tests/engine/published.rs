//! Published models against transformers and llama.cpp.

use std::path::PathBuf;

use redraft::testing::assert_drafted_equals_plain;
use redraft::{Backend, Engine, EngineBuilder, Message, Quantization, Request};
use serde_json::Value;

use crate::reference::{UNQUANTISED, ids, median, row_error};
use crate::support::*;

fn expected() -> (PathBuf, Value) {
    let folder = PathBuf::from(std::env::var_os("REDRAFT_SMOLLM2").expect("REDRAFT_SMOLLM2 is not set"));
    let expected = serde_json::from_slice(&std::fs::read(folder.join("expected.json")).unwrap()).unwrap();
    (folder, expected)
}

/// The prompts' ids, the greedy tokens with drafts on, and the logits of every eighth token.
fn assert_answers_as_in_transformers(repository: &str, backends: &[Backend]) {
    let folder = PathBuf::from(std::env::var_os("REDRAFT_CHAT_MODELS").expect("REDRAFT_CHAT_MODELS is not set"));
    let name = repository.rsplit('/').next().unwrap();
    let read = |extension| std::fs::read(folder.join(format!("{name}.{extension}"))).unwrap();
    let cases: Vec<Value> = serde_json::from_slice(&read("json")).unwrap();
    let logits: Vec<f32> = bytemuck::pod_collect_to_vec(&read("logits"));
    for &backend in backends {
        let engine = on(backend, Engine::builder(format!("hf:{repository}"))).drafter("copy").build().unwrap();
        let mut rows = Vec::new();
        for case in &cases {
            let (system, tokens) = (case["system"].as_str().map(Message::system), ids(&case["tokens"]));
            let request = Request::chat(system.into_iter().chain([Message::user(case["question"].as_str().unwrap())]));
            let Run { reply, logits } = run(&engine, request.max_tokens(tokens.len()).speculation(drafts(3)));
            assert_eq!((reply.prompt_ids, reply.tokens), (ids(&case["prompt_ids"]), tokens), "{backend}");
            rows.extend(logits.into_iter().step_by(8));
        }
        let expected = logits.chunks(engine.info().vocabulary);
        assert_eq!(rows.len(), expected.len());
        let errors = rows.iter().zip(expected).map(|(row, expected)| row_error(row, expected));
        let worst = errors.max_by(f32::total_cmp).unwrap();
        println!("{name} on {backend}: the worst row's error is {worst:.5}");
        assert!(worst <= UNQUANTISED);
    }
}

#[test]
#[ignore = "downloads the model, and needs the output of fixtures/make/chat_models.py in REDRAFT_CHAT_MODELS"]
fn smollm2_answers_as_in_transformers() {
    assert_answers_as_in_transformers("HuggingFaceTB/SmolLM2-135M-Instruct", &[Backend::Cpu, Backend::Vulkan]);
}

#[test]
#[ignore = "downloads the model, and needs the output of fixtures/make/chat_models.py in REDRAFT_CHAT_MODELS"]
fn granite_answers_as_in_transformers() {
    assert_answers_as_in_transformers("ibm-granite/granite-4.0-350m", &[Backend::Cpu]);
}

#[test]
#[ignore = "downloads 6 GB, and needs the output of fixtures/make/chat_models.py in REDRAFT_CHAT_MODELS"]
fn smollm3_answers_as_in_transformers() {
    assert_answers_as_in_transformers("HuggingFaceTB/SmolLM3-3B", &[Backend::Cpu]);
}

#[test]
#[ignore = "needs the output of fixtures/make/smollm2.py in REDRAFT_SMOLLM2"]
fn eight_bit_activations_meet_real_outliers() {
    let (folder, expected) = expected();
    let logits: Vec<f32> = bytemuck::pod_collect_to_vec(&std::fs::read(folder.join("q8_0.logits")).unwrap());
    for backend in [Backend::Cpu, Backend::Vulkan] {
        let engine = on(backend, Engine::builder(folder.join("q8_0.gguf"))).drafter("copy").prefix_cache_bytes(1 << 28);
        let engine = engine.build().unwrap();
        let (mut rows, mut errors) = (logits.chunks(engine.info().vocabulary), Vec::new());
        for case in expected["cases"].as_array().unwrap() {
            let (prompt, tokens) = (ids(&case["prompt_ids"]), ids(&case["tokens"]));
            assert_eq!(engine.stream(ask(case["question"].as_str().unwrap())).unwrap().prompt_ids(), prompt);
            for (at, row) in (0..tokens.len()).zip(&mut rows) {
                let actual = run(&engine, Request::tokens([&prompt[..], &tokens[..at]].concat()).max_tokens(1));
                errors.push(row_error(&actual.logits[0], row));
            }
        }
        let (error, peer_error) = (median(errors), expected["peer_error"].as_f64().unwrap() as f32);
        println!("{backend}: {error:.5}, llama.cpp: {peer_error:.5}");
        assert!(error <= 1.25 * peer_error);
        assert_drafted_equals_plain(&engine, exactly(ask("Count from 1 to 30."), 32));
    }
}

/// Both quantised models are compared with the unquantised model, on its own replies.
#[test]
#[ignore = "downloads the models, and needs the output of benches/real_models.py in REDRAFT_SMOLLM2_GGUF"]
fn quantising_at_load_is_as_good_as_llama_quantize() {
    let folder = PathBuf::from(std::env::var_os("REDRAFT_SMOLLM2_GGUF").expect("REDRAFT_SMOLLM2_GGUF is not set"));
    for (size, quantization) in [("135M", Quantization::Q8_0), ("1.7B", Quantization::Q4_K_M)] {
        let published = || Engine::builder(format!("hf:HuggingFaceTB/SmolLM2-{size}-Instruct"));
        let build = |builder| on(Backend::Cpu, builder).prefix_cache_bytes(1 << 29).build().unwrap();
        let exact = build(published());
        let replies = QUESTIONS.map(|question| run(&exact, exactly(ask(question), 32)));
        let error = |builder: EngineBuilder| {
            let (engine, mut errors) = (build(builder), Vec::new());
            for Run { reply, logits } in &replies {
                for (at, row) in logits.iter().enumerate() {
                    let request = Request::tokens([&reply.prompt_ids[..], &reply.tokens[..at]].concat());
                    errors.push(row_error(&run(&engine, request.max_tokens(1)).logits[0], row));
                }
            }
            median(errors)
        };
        let ours = error(published().quantize(quantization));
        let theirs = error(Engine::builder(folder.join(format!("SmolLM2-{size}-{quantization:?}.gguf"))));
        println!("{size} in {quantization:?}: {ours:.4}, llama.cpp's file: {theirs:.4}");
        assert!(ours <= 1.1 * theirs);
    }
}
