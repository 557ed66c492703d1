//! The drafters' logits against their references. Equal output says nothing of a drafter, and equal drafts little.

use safetensors::SafeTensors;
use serde_json::Value;

use super::*;
use crate::DrafterType;
use crate::backend::FORBIDDEN;

const VOCABULARY: usize = 768;
const LIMIT: f32 = 0.005;

/// The cases of `expected/NAME.json`, and the bytes of their tensors.
fn expected(name: &str) -> (Vec<Value>, Vec<u8>) {
    let read = |extension| std::fs::read(fixture(&format!("expected/{name}.{extension}"))).unwrap();
    (serde_json::from_slice(&read("json")).unwrap(), read("safetensors"))
}

fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

/// Decodes from the case's prompt until the anchor is at `anchor`. Then it drafts to each depth in turn, and takes so
/// many of the rows of logits that the drafter's last pass has left.
fn drafter_logits(engine: &Engine, case: &Value, anchor: usize, depths: Vec<usize>, rows: usize) -> Vec<f32> {
    let (prompt, tokens) = (ids(&case["prompt_ids"]), ids(&case["tokens"]));
    let task = move |decoder: &mut Decoder| {
        decoder.model.poison_memory();
        let mut sequence = sequence(decoder, 0, &prompt, anchor + 1, drafts(4));
        while sequence.tokens.len() <= anchor {
            round(decoder, std::slice::from_mut(&mut sequence));
        }
        assert!(tokens.starts_with(&sequence.tokens[prompt.len()..]));
        let mut logits = Vec::new();
        for depth in depths {
            logits.extend(logits_of_drafts(decoder, &mut sequence, depth, rows)?);
        }
        decoder.close(sequence);
        Ok(logits)
    };
    engine.with_decoder(task).unwrap()
}

pub(super) fn logits_of_drafts(
    decoder: &mut Decoder,
    sequence: &mut Sequence,
    depth: usize,
    rows: usize,
) -> crate::Result<Vec<f32>> {
    let Decoder { model, devices, proposers, .. } = decoder;
    proposers.drafter.as_mut().unwrap().propose(model, devices, &mut [sequence.ask(depth)])?;
    let rows = model.logits.read(&mut model.program, 0, rows);
    Ok(bytemuck::cast_slice(&model.run(devices)?[rows]).to_vec())
}

/// The tensor with the expected logits of a drafter, in either format, for one case.
fn first_logits(case: usize, drafter: &str) -> String {
    format!("{case}.{}.first_logits", drafter.rsplit('/').next().unwrap().trim_end_matches("-bf16.gguf"))
}

pub(super) fn row_errors(actual: &[f32], tensors: &[u8], name: &str) -> Vec<f32> {
    let tensor = SafeTensors::deserialize(tensors).unwrap().tensor(name).unwrap();
    let (expected, width) = (bytemuck::pod_collect_to_vec::<u8, f32>(tensor.data()), tensor.shape()[1]);
    assert_eq!(actual.len(), expected.len());
    let error = |(actual, expected): (&[f32], &[f32])| {
        let mean = expected.iter().sum::<f32>() / width as f32;
        let squares: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
        (squares / expected.iter().map(|e| (e - mean).powi(2)).sum::<f32>()).sqrt()
    };
    actual.chunks(width).zip(expected.chunks(width)).map(error).collect()
}

#[track_caller]
pub(super) fn assert_worst_row_is_within_the_limit(errors: Vec<f32>, what: &str) {
    println!("{errors:.4?}");
    let worst = errors.into_iter().max_by(f32::total_cmp).unwrap();
    println!("{what}: {worst:.5}");
    assert!(worst <= LIMIT && worst.is_sign_positive(), "{what}: {worst}");
}

fn dflash_logits_are_within_the_limit(backend: Backend) {
    for (model, name, drafter) in [
        ("pair/target", "target", "pair/dflash"),
        ("pair/target", "target", "pair/dflash2"),
        ("models/hybrid", "hybrid", "models/hybrid-dflash"),
        ("models/gemma4", "gemma4", "models/gemma4-dflash"),
        ("models/gemma4", "gemma4", "gguf/gemma4-dflash-bf16.gguf"),
        ("models/gpt-oss-unquantized", "gpt-oss-unquantized", "models/gpt-oss-dflash"),
        ("models/gpt-oss-unquantized", "gpt-oss-unquantized", "gguf/gpt-oss-dflash-bf16.gguf"),
    ] {
        let engine = builder(backend, model).drafter(fixture(drafter)).drafter_type(DrafterType::File).build().unwrap();
        let ((cases, tensors), mut errors) = (expected(name), Vec::new());
        for (number, case) in cases.iter().enumerate() {
            let depth = engine.info().max_drafts;
            let logits = drafter_logits(&engine, case, ids(&case["prompt_ids"]).len(), vec![depth], depth);
            errors.extend(row_errors(&logits, &tensors, &first_logits(number, drafter)));
        }
        assert_worst_row_is_within_the_limit(errors, &format!("{drafter} on {backend}"));
    }
}

fn mtp_logits_are_within_the_limit(backend: Backend) {
    let folder = tempfile::tempdir().unwrap();
    for file in ["pair/target", "pair/mtp"].iter().flat_map(|name| fixture(name).read_dir().unwrap().flatten()) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    let builder = builder(backend, folder.path().to_str().unwrap()).drafter("mtp").drafter_type(DrafterType::File);
    let (engine, (cases, tensors), mut errors) = (builder.build().unwrap(), expected("target-mtp"), Vec::new());
    for (number, case) in cases.iter().enumerate() {
        let rounds = case["rounds"]["mtp"].as_array().unwrap();
        for (which, round) in [("first", &rounds[0]), ("last", &rounds[rounds.len() - 1])] {
            let logits = drafter_logits(&engine, case, round["anchor"].as_u64().unwrap() as usize, vec![1, 2, 3, 4], 1);
            errors.extend(row_errors(&logits, &tensors, &format!("{number}.mtp.{which}_logits")));
        }
    }
    assert_worst_row_is_within_the_limit(errors, &format!("mtp on {backend}"));
}

fn assistant_logits_are_within_the_limit(backend: Backend) {
    for (name, drafter, logits_name) in [
        ("gemma4", "models/gemma4-assistant", "gemma4-assistant"),
        ("gemma4", "gguf/gemma4-assistant-bf16.gguf", "gemma4-assistant"),
        ("gemma4-e", "models/gemma4-e-assistant", "gemma4-e-assistant-unclustered"),
        ("gemma4-e", "gguf/gemma4-e-assistant-bf16.gguf", "gemma4-e-assistant-unclustered"),
    ] {
        let builder = builder(backend, &format!("models/{name}")).drafter(fixture(drafter));
        let (engine, (cases, tensors)) = (builder.drafter_type(DrafterType::File).build().unwrap(), expected(name));
        for (number, case) in cases.iter().enumerate() {
            let logits = drafter_logits(&engine, case, ids(&case["prompt_ids"]).len(), vec![1, 2, 3, 4], 1);
            let errors = row_errors(&logits, &tensors, &format!("{number}.{logits_name}.first_logits"));
            assert_worst_row_is_within_the_limit(errors, &format!("{drafter} on {backend}"));
        }
    }
}

/// DSpark leaves only the logits of its last step, and each depends on the whole block's length.
fn gemma_dspark_logits_are_within_the_limit(backend: Backend) {
    for drafter in ["models/gemma4-dspark", "gguf/gemma4-dspark-uncapped-bf16.gguf"] {
        let builder = builder(backend, "models/gemma4").drafter(fixture(drafter));
        let (engine, (cases, tensors)) = (builder.drafter_type(DrafterType::File).build().unwrap(), expected("gemma4"));
        for (number, case) in cases.iter().enumerate() {
            let last_row = drafter_logits(&engine, case, ids(&case["prompt_ids"]).len(), vec![4], 1);
            let errors = row_errors(&last_row.repeat(4), &tensors, &first_logits(number, drafter));
            assert_worst_row_is_within_the_limit(errors[3..].to_vec(), &format!("{drafter} on {backend}"));
        }
    }
}

fn speculators_logits_are_within_the_limit(backend: Backend) {
    // DSpark leaves only the logits of its last step, which depend on all before them.
    for (model, drafter, kind, depth, rows) in [
        ("qwen3", "qwen3", "dflash", 5, 5),
        ("qwen3", "qwen3", "dflash2", 5, 5),
        ("qwen3", "qwen3", "dspark", 6, 1),
        ("gemma4", "gemma4-speculators", "dspark", 6, 1),
    ] {
        let (cases, tensors) = expected(&format!("{model}-speculators"));
        let builder =
            builder(backend, &format!("models/{model}")).drafter(fixture(&format!("models/{drafter}-{kind}")));
        let (engine, case) = (builder.drafter_type(DrafterType::File).build().unwrap(), cases[0].clone());
        let (prompt, own, tokens) = (ids(&case["prompt_ids"]), &case[kind], ids(&case[kind]["tokens"]));
        assert_eq!(engine.info().max_drafts, depth);
        let logits = drafter_logits(&engine, &case, prompt.len(), vec![depth], rows);
        assert_eq!(logits.iter().filter(|&&logit| logit > FORBIDDEN).count(), rows * tokens.len());
        let drafted = logits.chunks(VOCABULARY).flat_map(|row| tokens.iter().map(|&token| row[token as usize]));
        let drafted: Vec<f32> = std::iter::repeat_n(0.0, (depth - rows) * tokens.len()).chain(drafted).collect();
        let errors = row_errors(&drafted, &tensors, &format!("{kind}.logits")).split_off(depth - rows);
        assert_worst_row_is_within_the_limit(errors, &format!("{kind} on {backend}"));
        if kind == "dflash2" {
            continue;
        }
        // A penalty of nothing makes the host choose each draft.
        for presence_penalty in [0.0, 1e-9] {
            let prompt = prompt.clone();
            let propose = move |decoder: &mut Decoder| {
                let (sampling, rows) = (Sampling { presence_penalty, ..Sampling::default() }, prompt.len());
                let mut sequence =
                    decoder.open(0, (prompt, Default::default()), 200, (drafts(depth), sampling), &super::cached());
                sequence.prefill_rows = rows;
                round(decoder, std::slice::from_mut(&mut sequence));
                let Decoder { model, devices, proposers, .. } = decoder;
                let trees = proposers.drafter.as_mut().unwrap().propose(model, devices, &mut [sequence.ask(depth)]);
                decoder.close(sequence);
                trees
            };
            let chain = engine.with_decoder(propose).unwrap().remove(0);
            assert!(chain.tokens().eq(ids(&own["drafts"])), "{kind}: {chain:?}");
            for (node, expected) in chain.nodes.iter().zip(own["confidences"].as_array().into_iter().flatten()) {
                approx::assert_abs_diff_eq!(f64::from(node.estimate), expected.as_f64().unwrap(), epsilon = 1e-3);
            }
        }
    }
}

#[test]
fn on_the_cpu() {
    speculators_logits_are_within_the_limit(Backend::Cpu);
    dflash_logits_are_within_the_limit(Backend::Cpu);
    mtp_logits_are_within_the_limit(Backend::Cpu);
    assistant_logits_are_within_the_limit(Backend::Cpu);
    gemma_dspark_logits_are_within_the_limit(Backend::Cpu);
}

#[test]
#[ignore = "slow on lavapipe: run `scripts/test drivers` when kernels change"]
fn on_vulkan() {
    speculators_logits_are_within_the_limit(Backend::Vulkan);
    dflash_logits_are_within_the_limit(Backend::Vulkan);
    mtp_logits_are_within_the_limit(Backend::Vulkan);
    assistant_logits_are_within_the_limit(Backend::Vulkan);
    gemma_dspark_logits_are_within_the_limit(Backend::Vulkan);
}

#[test]
fn a_sample_on_vulkan() {
    mtp_logits_are_within_the_limit(Backend::Vulkan);
}
