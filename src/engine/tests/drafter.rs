//! The drafters' logits against z-lab's. Equal output says nothing of a drafter, and equal drafts little.

use safetensors::SafeTensors;

use super::*;
use crate::DrafterType;

fn median_error(backend: Backend, model: &str, expected: &str, drafter: &str) -> f32 {
    let engine = builder(backend, model).drafter(fixture(drafter)).drafter_type(DrafterType::File).build().unwrap();
    let read = |extension| std::fs::read(fixture(&format!("expected/{expected}.{extension}"))).unwrap();
    let (cases, bytes): (Vec<serde_json::Value>, _) =
        (serde_json::from_slice(&read("json")).unwrap(), read("safetensors"));
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    let mut errors = Vec::new();
    for (number, case) in cases.iter().enumerate() {
        let prompt: Vec<u32> = serde_json::from_value(case["prompt_ids"].clone()).unwrap();
        let anchor = case["tokens"][0].as_u64().unwrap() as u32;
        let logits = engine.with_decoder(move |decoder| {
            decoder.model.poison_memory();
            let mut sequence = sequence(decoder, 0, &prompt, usize::MAX, drafts(15));
            round(decoder, std::slice::from_mut(&mut sequence));
            assert_eq!(sequence.tokens.last(), Some(&anchor));
            let Decoder { model, devices, drafter, .. } = decoder;
            drafter.as_mut().unwrap().propose(model, devices, &mut [sequence.ask(15)])?;
            let rows = model.logits.read(&mut model.program, 0, 15);
            let logits = bytemuck::cast_slice::<u32, f32>(&model.run(devices)?[rows]).to_vec();
            decoder.close(sequence);
            Ok(logits)
        });
        let name = format!("{number}.{}.first_logits", drafter.rsplit('/').next().unwrap());
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(tensors.tensor(&name).unwrap().data());
        for (actual, expected) in logits.unwrap().chunks(768).zip(expected.chunks(768)) {
            let mean = expected.iter().sum::<f32>() / 768.0;
            let squares: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
            errors.push((squares / expected.iter().map(|e| (e - mean).powi(2)).sum::<f32>()).sqrt());
        }
    }
    errors.sort_by(f32::total_cmp);
    errors[errors.len() / 2]
}

fn first_logits_are_within_the_limit(backend: Backend) {
    for (model, expected, drafter) in [
        ("pair/target", "target", "pair/dflash"),
        ("pair/target", "target", "pair/dflash2"),
        ("models/hybrid", "hybrid", "models/hybrid-dflash"),
    ] {
        let error = median_error(backend, model, expected, drafter);
        println!("{drafter} on {backend}: {error:.5}");
        assert!(error <= 0.005, "{drafter}: {error}");
    }
}

#[test]
fn on_the_cpu() {
    first_logits_are_within_the_limit(Backend::Cpu);
}

#[test]
fn on_vulkan() {
    first_logits_are_within_the_limit(Backend::Vulkan);
}
