//! Qwen3.5 and its successors: gated delta nets, with gated attention in some layers. The FFN is dense or has experts.

use super::{Description, Family, qwen3_moe};
use crate::error::{Result, ensure};
use crate::weights::config::{Config, KV_HEADS, ends_period};
use crate::weights::layer::{AttentionSpec, DeltaSpec, FfnSpec, LayerSpec, MixerSpec, Norms, Projections};
use crate::weights::rope::Share;
use crate::weights::scope::{Format, Names, Scope};
use crate::weights::settings::truth;
use crate::weights::{DeltaShape, Matrix, limits};

pub(super) const DENSE: Family = Family {
    zero_centred_norms: true,
    ..Family::new("qwen35", &["qwen3_5", "qwen3_5_text"], |config| describe(config, config.dense_ffn()?))
};

pub(super) const MIXTURE: Family = Family {
    zero_centred_norms: true,
    ..Family::new("qwen35moe", &["qwen3_5_moe", "qwen3_5_moe_text"], |config| describe(config, experts(config)?))
};

fn describe(config: &Config, ffn: FfnSpec) -> Result<Description> {
    hybrid(config, DeltaSpec { shape: delta_shape(config, true)?, projections }, ffn)
}

pub(super) fn experts(config: &Config) -> Result<FfnSpec> {
    let shared_width = ["shared_expert_intermediate_size", "expert_shared_feed_forward_length"];
    qwen3_moe::experts(config, config.count(shared_width, limits::WIDTH)?)
}

pub(super) fn hybrid(config: &Config, delta: DeltaSpec, ffn: FfnSpec) -> Result<Description> {
    config.settings.only("attn_output_gate", &[true.into()])?;
    config.settings.only("output_gate_type", &["silu".into(), "swish".into()])?;
    let mut attention = AttentionSpec { head_norms: true, ..config.attention(Share::ByDefault(0.25))? };
    attention.shape.gated = true;
    let attending = LayerSpec { norms: Norms::BeforeAndPostAttention, ..LayerSpec::new(attention, ffn) };
    let mut layers = config.repeat(attending.clone())?;
    for (layer, _) in layers.iter_mut().zip(recurrent_layers(config)?).filter(|(_, is_recurrent)| *is_recurrent) {
        layer.mixer = MixerSpec::Delta(delta);
    }
    Ok(Description { mtp_layer: Some(attending), ..Description::of(layers) })
}

/// With `tiled_in_gguf`, llama.cpp's converter reorders the value heads; see [`DeltaShape::tiled_heads`].
pub(super) fn delta_shape(config: &Config, tiled_in_gguf: bool) -> Result<DeltaShape> {
    let key_heads = config.count(["linear_num_key_heads", "ssm.group_count"], limits::HEADS)?;
    let value_heads = config.count(["linear_num_value_heads", "ssm.time_step_rank"], limits::HEADS)?;
    let reordered = config.settings.flag("ssm.v_head_reordered")?;
    // A guess would give fluent nonsense, with no error.
    ensure!(
        config.listed(KV_HEADS)?.is_none() || reordered.is_some() || key_heads == value_heads || !tiled_in_gguf,
        Unsupported,
        "this Ollama export does not say how its value heads are ordered; use a file converted by llama.cpp"
    );
    let head_dim = config.count(["linear_key_head_dim", "ssm.state_size"], limits::WIDTH)?;
    let values = config.count(["linear_value_head_dim", "ssm.inner_size"], limits::WIDTH)?;
    let (value_dim, tiled_heads) = match config.format {
        Format::HuggingFace => (values, false),
        Format::Gguf => (values / value_heads, reordered.unwrap_or(tiled_in_gguf)),
    };
    DeltaShape { key_heads, value_heads, head_dim, tiled_heads }
        .checked(value_dim, config.count(["linear_conv_kernel_dim", "ssm.conv_kernel"], limits::WIDTH)?)
}

fn recurrent_layers(config: &Config) -> Result<Vec<bool>> {
    let Config { settings, blocks, .. } = config;
    let listed = match config.format {
        Format::HuggingFace => config.layers_of_type("linear_attention")?,
        Format::Gguf => settings.per_layer("attention.recurrent_layers", *blocks, "true or false", truth)?,
    };
    // Ollama lists the KV heads of each block, with 0 for the recurrent ones.
    let by_kv_heads = config.listed(KV_HEADS)?.map(|list| list.iter().map(|&heads| heads == 0).collect());
    if let Some(listed) = listed.or(by_kv_heads) {
        return Ok(listed);
    }
    let interval = settings.integer("full_attention_interval", 1..=limits::LAYERS)?.unwrap_or(4);
    Ok((0..*blocks).map(|layer| !ends_period(layer, interval)).collect())
}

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
