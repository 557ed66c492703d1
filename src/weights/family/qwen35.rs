//! Qwen3.5 and its successors: gated delta nets, with gated attention in some layers. The FFN is dense or has experts.

use super::{Attention, DeltaNet, Family, Ffn, Projections};
use crate::error::Result;
use crate::weights::scope::{Format, Names, Scope};
use crate::weights::{DeltaShape, Matrix};

pub(super) const DENSE: Family = Family {
    name: "qwen35",
    model_types: &["qwen3_5", "qwen3_5_text"],
    attention: Attention { gated: true, head_norms: true, rotated_share: 0.25, adjacent_pairs_in_gguf: false },
    delta_net: Some(DeltaNet { tiled_heads_in_gguf: true, projections }),
    ffn: Ffn::Dense,
    zero_centred_norms: true,
    post_attention_norm: true,
    mtp: true,
};

pub(super) const MIXTURE: Family = Family {
    name: "qwen35moe",
    model_types: &["qwen3_5_moe", "qwen3_5_moe_text"],
    ffn: Ffn::Experts { shared: true, renormalised: true },
    ..DENSE
};

fn projections(scope: &mut Scope, shape: DeltaShape) -> Result<Projections> {
    let [qkv, gate] = qkv_and_gate(scope, shape)?;
    let beta = (["linear_attn.in_proj_b.weight", "ssm_beta.weight"], shape.value_heads);
    let alpha = (["linear_attn.in_proj_a.weight", "ssm_alpha.weight"], shape.value_heads);
    let [beta, alpha] = merged_or_apart(scope, "ssm_beta_alpha.weight", [beta, alpha])?;
    Ok(Projections { qkv, gate, beta, alpha })
}

pub(super) fn qkv_and_gate(scope: &mut Scope, shape: DeltaShape) -> Result<[Matrix; 2]> {
    let qkv = (["linear_attn.in_proj_qkv.weight", "attn_qkv.weight"], shape.channels());
    let gate = (["linear_attn.in_proj_z.weight", "attn_gate.weight"], shape.value_width());
    merged_or_apart(scope, "attn_qkv_gate.weight", [qkv, gate])
}

/// Two projections, each with its names and rows. llama.cpp's converter may store them as `merged`, the first on top.
fn merged_or_apart(scope: &mut Scope, merged: &str, [first, second]: [(Names, usize); 2]) -> Result<[Matrix; 2]> {
    let (merged, hidden) = (format!("{}{merged}", scope.prefix), scope.hidden);
    if scope.format == Format::Gguf && scope.tensors.contains(&merged) {
        return scope.tensors.fused(&merged, [first.1, second.1], hidden);
    }
    Ok([scope.matrix(first.0, first.1, hidden)?, scope.matrix(second.0, second.1, hidden)?])
}
