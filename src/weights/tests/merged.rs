//! GGUF files in which the converter has merged two pairs of each delta net's projections.

use super::edit::{Gguf, join};
use super::*;

const APART: &str = "gguf/target-q4_k_m.gguf";

/// Layer 1 has one type throughout, which merging needs.
fn merged(name: &str, parts: [&str; 2], rows: usize, file: Gguf) -> Gguf {
    file.tensors(|table| {
        let tensor = join(table, parts.map(|part| format!("blk.1.{part}.weight")), &[rows, 256]);
        table.insert(format!("blk.1.{name}.weight"), tensor);
    })
}

#[test]
fn either_pair_or_both_may_be_merged() {
    let qkv_gate = |file| merged("attn_qkv_gate", ["attn_qkv", "attn_gate"], 768, file);
    let beta_alpha = |file| merged("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], 8, file);
    let (apart, expected) = (Gguf::read(APART), digest(&target(fixture(APART))));
    for file in [qkv_gate(apart.clone()), beta_alpha(apart.clone()), qkv_gate(beta_alpha(apart))] {
        assert_eq!(digest(&target(file.file())), expected);
    }
}

#[test]
fn a_merged_tensor_of_another_height_or_beside_its_parts_is_refused() {
    let apart = Gguf::read(APART);
    let short = apart.clone().with("blk.1.attn_qkv_gate.weight", apart.tensors["blk.1.attn_qkv.weight"].clone());
    assert_eq!(
        refusal(short.file()),
        "the tensor blk.1.attn_qkv_gate.weight has the shape [512, 256], but the settings call for [768, 256]"
    );
    let beta = apart.tensors["blk.1.ssm_beta.weight"].clone();
    let twice = merged("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"], 8, apart).with("blk.1.ssm_beta.weight", beta);
    assert_eq!(refusal(twice.file()), "it has tensors that are not supported: blk.1.ssm_beta.weight");
}
