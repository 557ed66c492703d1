//! The drafters' logits against their references. Equal output says nothing of a drafter, and equal drafts little.

use safetensors::SafeTensors;
use serde_json::Value;

use super::*;
use crate::DrafterType;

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
            let Decoder { model, devices, drafters, .. } = decoder;
            drafters.drafter.as_mut().unwrap().propose(model, devices, &mut [sequence.ask(depth)])?;
            let rows = model.logits.read(&mut model.program, 0, rows);
            logits.extend(bytemuck::cast_slice::<u32, f32>(&model.run(devices)?[rows]));
        }
        decoder.close(sequence);
        Ok(logits)
    };
    engine.with_decoder(task).unwrap()
}

fn row_errors(actual: &[f32], tensors: &[u8], name: &str) -> Vec<f32> {
    let tensors = SafeTensors::deserialize(tensors).unwrap();
    let expected: Vec<f32> = bytemuck::pod_collect_to_vec(tensors.tensor(name).unwrap().data());
    assert_eq!(actual.len(), expected.len());
    let error = |(actual, expected): (&[f32], &[f32])| {
        let mean = expected.iter().sum::<f32>() / VOCABULARY as f32;
        let squares: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
        (squares / expected.iter().map(|e| (e - mean).powi(2)).sum::<f32>()).sqrt()
    };
    actual.chunks(VOCABULARY).zip(expected.chunks(VOCABULARY)).map(error).collect()
}

#[track_caller]
fn assert_worst_row_is_within_the_limit(errors: Vec<f32>, what: &str) {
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
    ] {
        let engine = builder(backend, model).drafter(fixture(drafter)).drafter_type(DrafterType::File).build().unwrap();
        let ((cases, tensors), mut errors) = (expected(name), Vec::new());
        for (number, case) in cases.iter().enumerate() {
            let logits = drafter_logits(&engine, case, ids(&case["prompt_ids"]).len(), vec![15], 15);
            let name = format!("{number}.{}.first_logits", drafter.rsplit('/').next().unwrap());
            errors.extend(row_errors(&logits, &tensors, &name));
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

#[test]
fn on_the_cpu() {
    dflash_logits_are_within_the_limit(Backend::Cpu);
    mtp_logits_are_within_the_limit(Backend::Cpu);
}

#[test]
fn on_vulkan() {
    dflash_logits_are_within_the_limit(Backend::Vulkan);
    mtp_logits_are_within_the_limit(Backend::Vulkan);
}
