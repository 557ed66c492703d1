//! Qwen3-Next: the layers of Qwen3.5's mixture of experts, with the delta net's projections stored by key head.

use std::ops::Range;

use super::{Description, Family, qwen35};
use crate::error::Result;
use crate::weights::DeltaShape;
use crate::weights::config::Config;
use crate::weights::layer::Projections;
use crate::weights::scope::{Format, Names, Scope};

pub(super) const FAMILY: Family = Family {
    zero_centred_norms: true,
    state: qwen35::state_hybrid,
    ..Family::new("qwen3next", &["qwen3_next"], describe)
};

/// For each key head: its query, its key, its value heads, and their gates. Only early GGUF files keep it whole.
const QKVZ: Names = ["linear_attn.in_proj_qkvz.weight", "ssm_in.weight"];
/// For each key head: the betas of its value heads, and their alphas.
const BA: Names = ["linear_attn.in_proj_ba.weight", "ssm_ba.weight"];

fn describe(config: &Config) -> Result<Description> {
    qwen35::hybrid(config, qwen35::delta(config, false, projections)?, qwen35::experts(config)?)
}

fn projections(scope: &mut Scope, shape: DeltaShape) -> Result<Projections> {
    let DeltaShape { key_heads, value_heads, head_dim, .. } = shape;
    let group = value_heads / key_heads;
    let [qkv, gate] = if scope.format == Format::HuggingFace || scope.has(QKVZ) {
        let whole = scope.tensors.matrix(&scope.name(QKVZ), shape.channels() + shape.value_width(), scope.hidden)?;
        let [query, key, value, gate] = runs(key_heads, [head_dim, head_dim, group * head_dim, group * head_dim]);
        let [qkv, gate] = [[query, key, value].concat(), gate].map(|runs| whole.gather_rows(runs));
        scope.ledger.matrix(Projections::QKV, &qkv);
        scope.ledger.matrix(Projections::GATE, &gate);
        [qkv, gate]
    } else {
        qwen35::qkv_and_gate(scope, shape)?
    };
    let whole = scope.matrix(BA, 2 * value_heads, scope.hidden)?;
    let [beta, alpha] = runs(key_heads, [group; 2]).map(|runs| whole.gather_rows(runs));
    Ok(Projections { qkv, gate, beta, alpha })
}

/// The rows of each part, where every head has parts of these `heights` in turn.
fn runs<const N: usize>(heads: usize, heights: [usize; N]) -> [Vec<Range<usize>>; N] {
    let (stride, mut end) = (heights.iter().sum::<usize>(), 0);
    heights.map(|height| {
        end += height;
        (0..heads).map(|head| head * stride + end - height..head * stride + end).collect()
    })
}
