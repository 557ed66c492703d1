//! FP8 with one scale for a whole matrix, as GGUF files and Mistral's checkpoints have it.

use serde_json::json;

use super::edit::{Gguf, Scratch, Table, floats};
use super::*;
use crate::weights::tensors::Tensor;

/// 1, -1.5, 2 and 0.5 in E4M3.
const CODES: [u8; 4] = [0x38, 0xbc, 0x40, 0x30];
const VALUES: [f32; 4] = [1.0, -1.5, 2.0, 0.5];

fn f32_tensor(shape: &[usize], values: impl Iterator<Item = f32>) -> Tensor {
    let data: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
    Tensor { shape: shape.into(), content: Ok((DType::F32, data.into())) }
}

/// The tensor `name` in FP8, and in F32 with each of its matrices times its entry of `scales`.
fn in_both_types(table: &Table, name: &str, scales: &[f32]) -> [Tensor; 2] {
    let shape = &table[name].shape;
    let len: usize = shape.iter().product();
    let scaled = scales.iter().flat_map(|scale| VALUES.map(|value| value * scale).repeat(len / scales.len() / 4));
    [
        Tensor { shape: shape.clone(), content: Ok((DType::FP8, CODES.repeat(len / 4).into())) },
        f32_tensor(shape, scaled),
    ]
}

fn all_values(path: impl AsRef<Path>) -> Vec<Vec<f32>> {
    target(path).matrices().into_iter().map(values).collect()
}

#[test]
fn gguf_has_a_scale_for_each_matrix_or_none() {
    for (model, stem, scales) in [
        ("qwen3", "blk.1.ffn_up", &[0.25][..]),
        ("qwen3", "output", &[3.0]),
        ("qwen3", "blk.0.attn_q", &[1.0]),
        ("qwen3-moe", "blk.1.ffn_down_exps", &[0.5, 2.0, 3.0, 5.0, 7.0]),
    ] {
        let (file, name) = (Gguf::read(&format!("gguf/{model}-bf16.gguf")), format!("{stem}.weight"));
        let [mut fp8, plain] = in_both_types(&file.tensors, &name, scales).map(|it| file.clone().with(&name, it));
        if scales != [1.0] {
            fp8 = fp8.with(&format!("{stem}.scale"), f32_tensor(&[scales.len()], scales.iter().copied()));
        }
        for unused in [&format!("{stem}.input_scale"), "blk.0.attn_k.k_scale", "blk.0.attn_v.v_scale"] {
            fp8 = fp8.with(unused, floats(&[1], 7.0));
        }
        assert!(all_values(fp8.file()) == all_values(plain.file()), "{stem}");
    }
}

#[test]
fn a_checkpoint_may_have_one_scale_for_a_matrix() {
    const NAME: &str = "model.layers.1.mlp.up_proj.weight";
    let [fp8, plain] = in_both_types(&Scratch::copy("models/qwen3").table(), NAME, &[0.25]);
    let quantization = json!({"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": null});
    let fp8 = Scratch::copy("models/qwen3").config(&json!({"quantization_config": quantization})).tensors(|table| {
        table.insert(NAME.into(), fp8);
        table.insert(format!("{NAME}_scale_inv"), floats(&[], 0.25));
        table.insert(NAME.replace("weight", "activation_scale"), floats(&[], 7.0));
    });
    let plain = Scratch::copy("models/qwen3").tensors(|table| drop(table.insert(NAME.into(), plain)));
    assert!(all_values(fp8) == all_values(plain));
}
