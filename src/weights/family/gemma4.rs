//! Gemma 4: Gemma 3's layers, with larger heads in the global ones, normed values, and a scalar after each layer.
//!
//! E2B and E4B give each layer an input of its own, and their last layers read the KV cache of earlier ones. The 26B has
//! experts beside the dense FFN.

use serde_json::{Map, Value, json};

use super::gemma3::{self, GLOBAL_PERIOD};
use super::{Description, Family};
use crate::error::{Result, ensure, error};
use crate::weights::config::{Config, FFN_WIDTH, KV_HEADS, ends_period};
use crate::weights::export::Statement;
use crate::weights::layer::{self, AttentionSpec, ExpertsShape, FfnSpec, KvSpec, LayerSpec};
use crate::weights::scope::{Format, Scope};
use crate::weights::{FfnWeights, Join, Mask, SharedExpertWeights, limits};

pub(super) const FAMILY: Family =
    Family { defaults, state, ..Family::new("gemma4", &["gemma4_text", "gemma4", "gemma4_unified_text"], describe) };

/// The settings that a layer may have of its own.
const OWN_SIZES: [&str; 4] = ["head_dim", "num_attention_heads", "num_key_value_heads", "intermediate_size"];

pub(in crate::weights) fn defaults(config: &Value) -> Value {
    let mut all = gemma3::defaults(config);
    let own = json!({
        "vocab_size": 262_144, "sliding_window": 512, "hidden_size_per_layer_input": 256,
        "rope_parameters": { "full_attention": { "rope_type": "proportional", "partial_rotary_factor": 0.25 } },
    });
    own.as_object().into_iter().flatten().for_each(|(key, value)| all[key] = value.clone());
    all
}

fn describe(config: &Config) -> Result<Description> {
    let (masks, settings) = (masks(config)?, &config.settings);
    settings.only("use_bidirectional_attention", &["vision".into()])?;
    let sharing = config.optional_count(["num_kv_shared_layers", "attention.shared_kv_layers"], config.layers - 1)?;
    let owners = &masks[..config.layers - sharing.unwrap_or(0)];
    // The model of the 12B has no such inputs, whatever the default is.
    let has_inputs = settings.text("model_type")?.as_deref() != Some("gemma4_unified_text");
    let input_width = ["hidden_size_per_layer_input", "embedding_length_per_layer_input"];
    let input_width = config.optional_count(input_width, limits::WIDTH / config.layers)?.filter(|_| has_inputs);
    let experts = experts_shape(config)?;

    let mut layers: Vec<LayerSpec> = Vec::new();
    for (index, mask) in masks.iter().enumerate() {
        let owner = owners.iter().rposition(|other| other == mask);
        let owner =
            owner.ok_or_else(|| error!(Load, "layer {index} shares a KV cache, but no layer of its kind has one"))?;
        let owner = (index >= owners.len()).then_some(owner);
        let mut layer = LayerSpec { input_width, ..layer(config, index, *mask, owner)? };
        let heads = |layer: &LayerSpec| layer.attention().map(|it| (it.shape.kv_heads, it.shape.head_dim));
        let fits = owner.is_none_or(|owner| heads(&layers[owner]) == heads(&layer));
        ensure!(fits, Load, "layer {index} has other KV heads than the layer whose cache it reads");
        if owner.is_some() && settings.flag("use_double_wide_mlp")? == Some(true) {
            layer.ffn.width *= 2;
        }
        if let Some(experts) = experts {
            layer.ffn = FfnSpec { experts, read: mixture, ..layer.ffn };
        }
        layers.push(layer);
    }
    gemma3::network(config, layers)
}

pub(in crate::weights) fn masks(config: &Config) -> Result<Vec<Mask>> {
    let mut masks = config.masks(|layer| !ends_period(layer, GLOBAL_PERIOD))?;
    // transformers makes the last layer a global one, whatever the config lists.
    masks[config.layers - 1].window.take_if(|_| config.format == Format::HuggingFace);
    Ok(masks)
}

/// A dense layer, which reads the cache of `kv_owner` if there is one. Gemma's drafters have such layers too.
pub(in crate::weights) fn layer(
    config: &Config,
    index: usize,
    mask: Mask,
    kv_owner: Option<usize>,
) -> Result<LayerSpec> {
    let is_global = mask.window.is_none();
    let lacks_rope = config.settings.get("rope_parameters").is_some_and(|by_kind| by_kind["full_attention"].is_null());
    ensure!(!is_global || !lacks_rope, Load, "the setting rope_parameters has no full_attention");
    let values_are_keys = config.settings.flag("attention_k_eq_v")?.unwrap_or(config.format == Format::Gguf);
    let config = config.overridden(own_sizes(config, index, is_global, values_are_keys)?);
    let kv = match kv_owner {
        Some(owner) => KvSpec::Of(owner),
        None if values_are_keys && is_global => KvSpec::OwnWithOptionalValues,
        None => KvSpec::Own,
    };
    let mut attention = AttentionSpec { kv, value_norm: true, ..gemma3::attention(&config, mask)? };
    attention.shape.scale = 1.0;
    Ok(LayerSpec { has_output_scale: true, ..gemma3::layer(&config, attention)? })
}

/// The settings in which one layer differs from the others.
fn own_sizes(config: &Config, index: usize, is_global: bool, values_are_keys: bool) -> Result<Value> {
    let get = |key| config.settings.get(key);
    if config.format == Format::Gguf {
        let mut sizes = Map::new();
        for keys in [KV_HEADS, FFN_WIDTH] {
            sizes.extend(config.listed(keys)?.map(|list| (keys[1].into(), list[index].into())));
        }
        return Ok(sizes.into());
    }
    Ok(match get("per_layer_config") {
        // transformers 5.27 saves this in place of the two keys below.
        Some(by_layer) => {
            let own = by_layer.as_object().into_iter().flatten().find(|(key, _)| key.parse() == Ok(index));
            let own = own.map(|(_, sizes)| sizes.clone()).unwrap_or_default();
            if let Some(key) =
                own.as_object().into_iter().flat_map(Map::keys).find(|key| !OWN_SIZES.contains(&key.as_str()))
            {
                return Err(error!(Unsupported, "the setting {key} in per_layer_config is not supported"));
            }
            own
        }
        None if is_global => json!({
            "head_dim": get("global_head_dim").unwrap_or(512.into()),
            "num_key_value_heads": get("num_global_key_value_heads").filter(|_| values_are_keys),
        }),
        None => Value::Null,
    })
}

fn experts_shape(config: &Config) -> Result<Option<ExpertsShape>> {
    let is_enabled = config.settings.flag("enable_moe_block")?.unwrap_or(config.format == Format::Gguf);
    let count = config.optional_count(["num_experts", "expert_count"], limits::EXPERTS)?;
    let Some(count) = count.filter(|_| is_enabled) else { return Ok(None) };
    Ok(Some(ExpertsShape {
        count,
        chosen: config.count(["top_k_experts", "expert_used_count"], limits::CHOSEN_EXPERTS)?,
        width: config.count(["moe_intermediate_size", "expert_feed_forward_length"], limits::WIDTH)?,
    }))
}

fn mixture(scope: &mut Scope, spec: &FfnSpec) -> Result<FfnWeights> {
    let (hidden, count) = (scope.hidden, spec.experts.count);
    let router = scope.projection(["router.proj", "ffn_gate_inp"], count, hidden, false)?;
    let mut experts = spec.routed(router, layer::experts(scope, "experts", spec.experts)?)?;
    // Where GGUF gives the down matrices multipliers of their own, these scales are in those.
    let scales = ["router.per_expert_scale", "ffn_down_exps.scale"];
    if scope.has(scales) || experts.down[0].scales.is_empty() {
        experts.scales = Some(scope.values(scales, &[count])?);
    } else {
        scope.ledger.values(scales[1], &[count], &vec![1.0; count]);
    }
    let router_scales = scope.values(["router.scale", "ffn_gate_inp.scale"], &[hidden])?;
    let join = Join::Normed {
        router_input: router_scales.iter().map(|scale| scale / (hidden as f32).sqrt()).collect(),
        routed_input: scope.norm(["pre_feedforward_layernorm_2.weight", "pre_ffw_norm_2.weight"], hidden)?,
        routed_output: scope.norm(["post_feedforward_layernorm_2.weight", "post_ffw_norm_2.weight"], hidden)?,
        shared_output: scope.norm(["post_feedforward_layernorm_1.weight", "post_ffw_norm_1.weight"], hidden)?,
    };
    experts.shared = Some(SharedExpertWeights { ffn: layer::dense(scope, ["mlp", ""], spec)?, join });
    Ok(FfnWeights::Experts(experts))
}

fn state(file: &mut Statement) {
    gemma3::state(file);
    let sliding = &file.sliding.unwrap_or(file.attention).shape;
    let sharing = file.attentions().filter(|it| matches!(it.kv, KvSpec::Of(_))).count();
    file.section.set("attention.shared_kv_layers", sharing);
    file.section.set("embedding_length_per_layer_input", file.shape.network.layers[0].input_width.unwrap_or(0));
    file.section.set("attention.key_length_swa", sliding.head_dim);
    file.section.set("attention.value_length_swa", sliding.head_dim);
    file.section.set("rope.dimension_count_swa", 2 * sliding.rope.frequencies.len());
    file.state_rope_divisors();
    // llama.cpp needs that tensor, whatever the kind of RoPE.
    file.rope_divisors.get_or_insert_with(|| vec![1.0; file.attention.shape.rope.frequencies.len()]);
}
