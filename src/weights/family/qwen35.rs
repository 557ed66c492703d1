//! Qwen3.5 and its successors: gated delta nets, with gated attention in some layers. The FFN is dense or has experts.

use super::{Description, Family, qwen3_moe};
use crate::error::{Result, ensure};
use crate::weights::config::{Config, KV_HEADS, ends_period};
use crate::weights::export::Statement;
use crate::weights::layer::{AttentionSpec, DeltaSpec, FfnSpec, LayerSpec, MixerSpec, Norms, Projections};
use crate::weights::rope::{Share, json_settings};
use crate::weights::scope::{Format, Names, Scope};
use crate::weights::settings::{Settings, truth};
use crate::weights::{CONV_TAPS, DeltaShape, Matrix, limits};

const SECTIONS: &str = "rope.dimension_sections";

pub(super) const DENSE: Family = Family {
    zero_centred_norms: true,
    state,
    ..Family::new("qwen35", &["qwen3_5", "qwen3_5_text"], |config| describe(config, config.dense_ffn()?))
};

pub(super) const MIXTURE: Family = Family {
    zero_centred_norms: true,
    state,
    ..Family::new("qwen35moe", &["qwen3_5_moe", "qwen3_5_moe_text"], |config| describe(config, experts(config)?))
};

fn describe(config: &Config, ffn: FfnSpec) -> Result<Description> {
    let mut description = hybrid(config, delta(config, true, projections)?, ffn)?;
    let [_, rows, cols, _] = sections(&config.settings)?;
    for layer in description.layers.iter_mut().chain(&mut description.mtp_layer) {
        if let MixerSpec::Attention(attention) = &mut layer.mixer {
            attention.shape.rope.sections = Some([rows, cols]);
        }
    }
    Ok(description)
}

/// How RoPE's pairs are shared out among a token's time, row and column, and a fourth axis that GGUF has.
fn sections(settings: &Settings) -> Result<[usize; 4]> {
    let stated = json_settings(settings).integers("mrope_section")?.or(settings.integers(SECTIONS)?);
    let stated = stated.unwrap_or(vec![11, 11, 10]);
    Ok(std::array::from_fn(|axis| stated.get(axis).copied().unwrap_or(0)))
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
pub(super) fn delta(
    config: &Config,
    tiled_in_gguf: bool,
    projections: fn(&mut Scope, DeltaShape) -> Result<Projections>,
) -> Result<DeltaSpec> {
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
    let tiled_in_gguf = reordered.unwrap_or(tiled_in_gguf);
    let (value_dim, tiled_heads) = match config.format {
        Format::HuggingFace => (values, false),
        Format::Gguf => (values / value_heads, tiled_in_gguf),
    };
    let shape = DeltaShape { key_heads, value_heads, head_dim, tiled_heads }
        .checked(value_dim, config.count(["linear_conv_kernel_dim", "ssm.conv_kernel"], limits::WIDTH)?)?;
    Ok(DeltaSpec { shape, tiled_in_gguf, projections })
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
    let (beta, alpha) = ((Projections::BETA, shape.value_heads), (Projections::ALPHA, shape.value_heads));
    let [beta, alpha] = merged_or_apart(scope, "ssm_beta_alpha.weight", [beta, alpha])?;
    Ok(Projections { qkv, gate, beta, alpha })
}

pub(super) fn qkv_and_gate(scope: &mut Scope, shape: DeltaShape) -> Result<[Matrix; 2]> {
    let (qkv, gate) = ((Projections::QKV, shape.channels()), (Projections::GATE, shape.value_width()));
    merged_or_apart(scope, "attn_qkv_gate.weight", [qkv, gate])
}

/// Two projections, each with its names and rows. llama.cpp's converter may store them as `merged`, the first on top.
fn merged_or_apart(scope: &mut Scope, merged: &str, [first, second]: [(Names, usize); 2]) -> Result<[Matrix; 2]> {
    let (merged, hidden) = (format!("{}{merged}", scope.prefix), scope.hidden);
    if scope.format == Format::Gguf && scope.tensors.contains(&merged) {
        let parts = scope.tensors.fused(&merged, [first.1, second.1], hidden)?;
        [first.0, second.0].into_iter().zip(&parts).for_each(|(names, part)| scope.ledger.matrix(names, part));
        return Ok(parts);
    }
    Ok([scope.matrix(first.0, first.1, hidden)?, scope.matrix(second.0, second.1, hidden)?])
}

fn state(file: &mut Statement) {
    state_hybrid(file);
    file.section.set_some(
        SECTIONS,
        sections(&file.config).ok().map(|all| all.map(|pairs| pairs as i32)).as_ref().map(|all| &all[..]),
    );
}

pub(super) fn state_hybrid(file: &mut Statement) {
    let recurrent: Vec<bool> = file.blocks.iter().map(|layer| layer.attention().is_none()).collect();
    file.section.set("attention.recurrent_layers", &recurrent[..]);
    file.section.set("full_attention_interval", recurrent.iter().take_while(|&&it| it).count() + 1);
    if let Some(ffn) = Some(file.blocks[0].ffn).filter(|ffn| ffn.experts.count > 0) {
        file.section.set("expert_shared_feed_forward_length", ffn.width);
    }
    let net = file.blocks.iter().find_map(|it| if let MixerSpec::Delta(net) = it.mixer { Some(net) } else { None });
    if let Some(DeltaSpec { shape, .. }) = net {
        file.section.set("ssm.conv_kernel", CONV_TAPS);
        file.section.set("ssm.state_size", shape.head_dim);
        file.section.set("ssm.group_count", shape.key_heads);
        file.section.set("ssm.time_step_rank", shape.value_heads);
        file.section.set("ssm.inner_size", shape.value_width());
    }
}
