//! Qwen3-MoE, such as 30B-A3B and Coder: Qwen3 with experts, none of them shared.

use serde_json::json;

use super::{Description, Family, qwen3};
use crate::error::Result;
use crate::weights::config::Config;
use crate::weights::layer::{self, ExpertsShape, FfnSpec, LayerSpec};
use crate::weights::scope::Scope;
use crate::weights::{Activation, FfnWeights, limits};

pub(super) const FAMILY: Family =
    Family { defaults: |_| json!({ "norm_topk_prob": false }), ..Family::new("qwen3moe", &["qwen3_moe"], describe) };

fn describe(config: &Config) -> Result<Description> {
    config.repeat(LayerSpec::new(qwen3::attention(config)?, experts(config, 0)?)).map(Description::of)
}

/// With a `shared_width` above 0, one more expert serves every token, through a gate of its own.
pub(super) fn experts(config: &Config, shared_width: usize) -> Result<FfnSpec> {
    let Config { format, settings, .. } = config;
    config.refuse_other_ffns()?;
    settings.only(format.pick(["norm_topk_prob", "expert_weights_norm"]), &[true.into()])?;
    // Other values would make some layers dense.
    settings.only("decoder_sparse_step", &[1.into()])?;
    settings.only("mlp_only_layers", &[json!([])])?;
    // transformers 5 saves Qwen3-MoE's count under a new name.
    let renamed = settings.integer("num_local_experts", 1..=limits::EXPERTS)?;
    let experts = ExpertsShape {
        count: renamed.map_or_else(|| config.count(["num_experts", "expert_count"], limits::EXPERTS), Ok)?,
        chosen: config.count(["num_experts_per_tok", "expert_used_count"], limits::CHOSEN_EXPERTS)?,
        width: config.count(["moe_intermediate_size", "expert_feed_forward_length"], limits::WIDTH)?,
    };
    Ok(FfnSpec { width: shared_width, experts, activation: Activation::Silu, read })
}

fn read(scope: &mut Scope, spec: &FfnSpec) -> Result<FfnWeights> {
    let matrices = layer::experts(scope, "mlp.experts", spec.experts)?;
    let router = scope.projection(["mlp.gate", "ffn_gate_inp"], spec.experts.count, scope.hidden, false)?;
    let mut experts = spec.routed(router, matrices)?;
    experts.shared = (spec.width > 0).then(|| layer::shared_expert(scope, spec)).transpose()?;
    Ok(FfnWeights::Experts(experts))
}
