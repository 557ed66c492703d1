//! Whole models as drafters.

use serde_json::{Value, json};

use super::edit::{Gguf, Scratch};
use super::*;
use crate::weights::tensors::Tensor;
use crate::{Backend, DraftLen, Engine, Request, SpeculativeConfig, testing};

const SMALL: &str = "gguf/llama-bf16.gguf";

fn with_token(id: usize, text: &str) -> Scratch {
    let file = Gguf::read(SMALL);
    let mut tokens = file.metadata["tokenizer.ggml.tokens"].clone();
    tokens[id] = text.into();
    file.set(&json!({"tokenizer.ggml.tokens": tokens})).file()
}

#[test]
fn one_token_makes_another_vocabulary_and_padding_does_not() {
    let shares = |other: &Path| shares_vocabulary(&target(other), &target(fixture("pair/target"))).unwrap();
    assert!(shares(&fixture(SMALL)) && shares(padded().as_ref()));
    assert!(!shares(with_token(765, "<|start|>").as_ref()));
}

/// The same model with 64 unused tokens, whose logits are twice those of the first 64.
fn padded() -> Scratch {
    let mut file = Gguf::read(SMALL);
    for (key, filler) in [("tokens", json!("[PAD]")), ("token_type", json!(5))] {
        let Value::Array(list) = &mut file.metadata[&format!("tokenizer.ggml.{key}")] else { panic!("{key}") };
        list.resize(768 + 64, filler);
    }
    let pad = |table: &mut edit::Table| {
        for Tensor { shape, content } in table.values_mut().filter(|tensor| tensor.shape[0] == 768) {
            let ((dtype, bytes), mut values) = (content.as_ref().unwrap(), vec![0.0_f32; 768 * shape[1]]);
            dequantize::values(*dtype, bytes, &mut values);
            let padding: Vec<f32> = values[..64 * shape[1]].iter().map(|value| 2.0 * value).collect();
            shape[0] += 64;
            *content = Ok((DType::F32, bytemuck::cast_slice(&[values, padding].concat()).to_vec().into()));
        }
    };
    file.set(&json!({".vocab_size": null})).tensors(pad).file()
}

#[test]
fn either_model_may_have_more_padding() {
    let (padded, plain) = (padded(), fixture(SMALL));
    let [padded_target, padded_drafter] = [(padded.as_ref(), &*plain), (&*plain, padded.as_ref())].map(|pair| {
        let (model, drafter) = pair;
        let engine = Engine::builder(model).drafter(drafter).backend(Backend::Cpu).context(256).build().unwrap();
        let config = SpeculativeConfig { draft_len: DraftLen::Fixed(3), ..Default::default() };
        let request = Request::tokens([5, 6, 7]).max_tokens(60).ignore_eos(true).speculation(config);
        let comparison = testing::compare(&engine, request.presence_penalty(2.0), |_, _| {}).unwrap();
        assert!(comparison.difference.is_none());
        assert!(comparison.drafted.stats.rounds.iter().flat_map(|round| &round.draft).all(|&token| token < 768));
        comparison.drafted
    });
    assert!(padded_target.tokens.iter().any(|&token| token >= 768), "the drafter meets ids that it lacks");
    assert!(padded_drafter.stats.accepted() > 20, "{:?}", padded_drafter.stats);
}
