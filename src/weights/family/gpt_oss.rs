//! gpt-oss: attention with biases and sinks, which slides in every other layer, and experts with biases and a clamp.

use std::sync::Arc;

use serde_json::{Value, json};

use super::{Description, Family, states_no_rope};
use crate::error::{Result, ensure};
use crate::weights::config::{Config, ends_period};
use crate::weights::layer::{self, AttentionSpec, ExpertsShape, FfnSpec, LayerSpec, Norms};
use crate::weights::rope::Share;
use crate::weights::scope::{Format, Scope};
use crate::weights::{Activation, Bytes, DType, FfnWeights, Matrix, limits};

pub(super) const FAMILY: Family = Family { defaults, ..Family::new("gpt-oss", &["gpt_oss"], describe) };

const INPUT_BIASES: [&str; 2] = ["ffn_gate_exps.bias", "ffn_up_exps.bias"];

fn defaults(config: &Value) -> Value {
    let yarn =
        json!({ "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096 });
    json!({
        "attention_bias": true, "head_dim": 64, "rms_norm_eps": 1e-5, "rope_theta": 150_000, "sliding_window": 128,
        "rope_parameters": states_no_rope(config).then_some(yarn),
    })
}

fn describe(config: &Config) -> Result<Description> {
    // Files from before this key do not round YaRN's bounds either.
    let truncate = config.settings.flag("rope.scaling.yarn_truncate")?.unwrap_or(false);
    let attention =
        config.overridden(json!({ "rope.scaling.yarn_truncate": truncate })).attention(Share::WholeHeads)?;
    let ffn = FfnSpec {
        width: 0,
        experts: ExpertsShape {
            count: config.count(["num_local_experts", "expert_count"], limits::EXPERTS)?,
            chosen: config.count(["num_experts_per_tok", "expert_used_count"], limits::CHOSEN_EXPERTS)?,
            width: config.count(["intermediate_size", "expert_feed_forward_length"], limits::WIDTH)?,
        },
        activation: Activation::ClampedSilu {
            steepness: config.factor(["swiglu_alpha"; 2])?.unwrap_or(1.702),
            limit: config.factor(["swiglu_limit"; 2])?.unwrap_or(7.0),
        },
        read,
    };
    let layer = LayerSpec::new(AttentionSpec { sinks: true, ..attention }, ffn);
    let layer = LayerSpec { norms: Norms::BeforeAndPostAttention, ..layer };
    Ok(Description::of(config.masks(|layer| !ends_period(layer, 2))?.into_iter().map(|mask| layer.with_mask(mask))))
}

fn read(scope: &mut Scope, spec: &FfnSpec) -> Result<FfnWeights> {
    let (hidden, ExpertsShape { count, width, .. }) = (scope.hidden, spec.experts);
    let down_bias = scope.values(["mlp.experts.down_proj_bias", "ffn_down_exps.bias"], &[count, hidden])?;
    let (matrices, biases) = match scope.format {
        Format::Gguf => {
            let [gate, up] = INPUT_BIASES.map(|it| scope.values([it; 2], &[count, width]));
            (layer::experts(scope, "", spec.experts)?, [gate?, up?, down_bias])
        }
        // The rows of gate and up take turns.
        Format::HuggingFace => {
            let biases =
                scope.tensors.values(&scope.name(["mlp.experts.gate_up_proj_bias"; 2]), &[count, 2 * width])?;
            let [gate_bias, up_bias]: [Vec<f32>; 2] =
                [0, 1].map(|first| biases[first..].iter().copied().step_by(2).collect());
            let both = Stored::take(scope, "gate_up_proj", [count, 2 * width, hidden])?;
            let down = Stored::take(scope, "down_proj", [count, hidden, width])?;
            let matrices = [both.every(2, 0), both.every(2, 1), down.every(1, 0)];
            layer::note_experts(scope, &matrices);
            for (name, bias) in INPUT_BIASES.into_iter().zip([&gate_bias, &up_bias]) {
                scope.ledger.values(name, &[count, width], bias);
            }
            (matrices, [gate_bias, up_bias, down_bias])
        }
    };
    let mut experts = spec.routed(scope.projection(["mlp.router", "ffn_gate_inp"], count, hidden, true)?, matrices)?;
    experts.biases = Some(biases);
    Ok(FfnWeights::Experts(experts))
}

/// One matrix of all experts, as safetensors hold it.
struct Stored {
    name: String,
    /// Experts, rows and columns.
    shape: [usize; 3],
    dtype: DType,
    /// MXFP4's codes in order, the first of a byte in its low half. Floats are transposed: `[experts, columns, rows]`.
    data: Bytes,
    /// MXFP4's exponent for each block.
    scales: Option<Bytes>,
}

impl Stored {
    fn take(scope: &mut Scope, part: &str, shape: [usize; 3]) -> Result<Arc<Self>> {
        let (name, [count, rows, cols]) = (format!("{}mlp.experts.{part}", scope.prefix), shape);
        ensure!(cols.is_multiple_of(32), Load, "the tensor {name} has rows of {cols}, not a multiple of 32");
        let (dtype, data, scales) = if scope.tensors.contains(&name) {
            let (dtype, data) = scope.tensors.floats(&name, &[count, cols, rows])?;
            (dtype, data, None)
        } else {
            let codes = scope.tensors.bytes(&format!("{name}_blocks"), &[count, rows, cols / 32, 16])?;
            (DType::MXFP4, codes, Some(scope.tensors.bytes(&format!("{name}_scales"), &[count, rows, cols / 32])?))
        };
        Ok(Arc::new(Self { name, shape, dtype, data, scales }))
    }

    /// For each expert, a matrix of every `step`th row from `first`. It is made when its data is first read.
    fn every(self: &Arc<Self>, step: usize, first: usize) -> Vec<Matrix> {
        let Self { shape: [count, all_rows, cols], dtype, .. } = **self;
        let (rows, row_bytes) = (all_rows / step, dtype.row_bytes(cols));
        let matrix = |expert: usize| {
            let stored = self.clone();
            let data = Bytes::by_rows(rows, row_bytes, move |range| {
                let own = |all: &Bytes| all.slice(expert * (all.len() / count)..(expert + 1) * (all.len() / count));
                let (data, scales) = (own(&stored.data), stored.scales.as_ref().map(own));
                let mut bytes = Vec::with_capacity(range.len() * row_bytes);
                for row in range.map(|row| first + row * step) {
                    match &scales {
                        Some(scales) => {
                            push_blocks(&mut bytes, &data[row * cols / 2..], &scales[row * cols / 32..][..cols / 32])
                        }
                        None => bytes.extend(data.chunks(row_bytes / cols).skip(row).step_by(all_rows).flatten()),
                    }
                }
                [Some(data), scales].iter().flatten().for_each(Bytes::release);
                bytes
            });
            Matrix { name: self.name.clone(), dtype, rows, cols, data, scales: Vec::new() }
        };
        (0..count).map(matrix).collect()
    }
}

/// Appends one of ggml's MXFP4 blocks for each of the `scales`. There, byte i has elements i and 16 + i.
fn push_blocks(bytes: &mut Vec<u8>, codes: &[u8], scales: &[u8]) {
    for (codes, &scale) in codes.as_chunks::<16>().0.iter().zip(scales) {
        let code = |index: usize| codes[index / 2] >> (index % 2 * 4) & 15;
        bytes.push(scale);
        bytes.extend(std::array::from_fn::<u8, 16, _>(|index| code(index) | code(16 + index) << 4));
    }
}
