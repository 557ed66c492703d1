//! Gemma 3: norms round each sublayer, GeGLU, and five sliding layers with a RoPE of their own to each global one.

use serde_json::{Value, json};

use super::{Description, Family};
use crate::error::{Result, ensure};
use crate::weights::config::{Config, FFN_WIDTH, ends_period};
use crate::weights::export::Statement;
use crate::weights::layer::{AttentionSpec, FfnSpec, LayerSpec, Norms};
use crate::weights::rope::Share;
use crate::weights::scope::Format;
use crate::weights::{Activation, Mask, limits};

pub(super) const FAMILY: Family =
    Family { defaults, state, zero_centred_norms: true, ..Family::new("gemma3", &["gemma3_text", "gemma3"], describe) };

pub(super) const GLOBAL_PERIOD: usize = 6;
const LAYER_KINDS: [&str; 2] = ["full_attention", "sliding_attention"];
/// The depth of the one model whose scores are not scaled by its heads' size. A GGUF file does not state the scale.
const LAYERS_OF_27B: usize = 62;

/// The published multimodal models leave most of these out.
pub(super) fn defaults(_: &Value) -> Value {
    json!({
        "vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 131_072, "tie_word_embeddings": true, "sliding_window": 4096, "rope_theta": 1e6,
        "query_pre_attn_scalar": 256,
    })
}

fn describe(config: &Config) -> Result<Description> {
    config.settings.only("use_bidirectional_attention", &[false.into()])?;
    let layers = config.masks(|layer| !ends_period(layer, GLOBAL_PERIOD))?.into_iter().map(|mask| {
        let mut attention = attention(config, mask)?;
        let shape = &mut attention.shape;
        let size = match config.factor(["query_pre_attn_scalar"; 2])? {
            Some(size) => size,
            None if config.layers == LAYERS_OF_27B => (config.hidden / shape.heads) as f32,
            None => shape.head_dim as f32,
        };
        shape.scale = size.sqrt().recip();
        layer(config, attention)
    });
    let network = network(config, layers.collect::<Result<_>>()?)?;
    // transformers' class with a tower for images does not cap its logits.
    Ok(Description { logit_cap: network.logit_cap.filter(|_| config.settings.get("text_config").is_none()), ..network })
}

pub(super) fn network(config: &Config, layers: Vec<LayerSpec>) -> Result<Description> {
    config.settings.only("attn_logit_softcapping", &[])?;
    config.settings.only("attention.causal", &[true.into()])?;
    Ok(Description {
        embedding_scale: (config.hidden as f32).sqrt(),
        logit_cap: config.factor(["final_logit_softcapping"; 2])?,
        ..Description::of(layers)
    })
}

pub(super) fn layer(config: &Config, attention: AttentionSpec) -> Result<LayerSpec> {
    config.settings.only("hidden_activation", &["gelu_pytorch_tanh".into()])?;
    let ffn = FfnSpec::dense(config.count(FFN_WIDTH, limits::WIDTH)?, Activation::Gelu);
    Ok(LayerSpec { norms: Norms::Around, ..LayerSpec::new(attention, ffn) })
}

/// The attention of a layer with this mask. The file's plain RoPE settings are those of the global layers.
pub(super) fn attention(config: &Config, mask: Mask) -> Result<AttentionSpec> {
    let (get, slides) = (|key| config.settings.get(key), mask.window.is_some());
    let by_kind = get("rope_parameters").unwrap_or(json!({}));
    let is_section = |(kind, section): (&String, &Value)| LAYER_KINDS.contains(&kind.as_str()) && section.is_object();
    let is_sound = by_kind.as_object().is_some_and(|all| all.iter().filter(|(_, it)| !it.is_null()).all(is_section));
    ensure!(is_sound, Load, "the setting rope_parameters must hold an object for each of {LAYER_KINDS:?}");
    // An empty section hides the one by kind.
    let of_kind = |kind| by_kind.get(kind).filter(|section| section.is_object()).cloned().unwrap_or(json!({}));
    let overrides = match (config.format, slides) {
        (Format::HuggingFace, false) => json!({ "rope_parameters": of_kind("full_attention") }),
        (Format::HuggingFace, true) => json!({
            "rope_parameters": of_kind("sliding_attention"),
            "rope_scaling": {},
            "rope_theta": get("rope_local_base_freq").unwrap_or(1e4.into()),
        }),
        (Format::Gguf, false) => Value::Null,
        (Format::Gguf, true) => json!({
            "rope.freq_base": get("rope.freq_base_swa").unwrap_or(1e4.into()),
            "rope.scaling.type": "none",
            "rope.dimension_count": get("rope.dimension_count_swa"),
            "attention.key_length": get("attention.key_length_swa"),
            "attention.value_length": get("attention.value_length_swa"),
        }),
    };
    let own = Config { rope_divisors: config.rope_divisors.filter(|_| !slides), ..config.overridden(overrides) };
    let mut attention = AttentionSpec { head_norms: true, ..own.attention(Share::ByDefault(1.0))? };
    attention.shape.mask = mask;
    Ok(attention)
}

pub(super) fn state(file: &mut Statement) {
    file.section.set("final_logit_softcapping", file.shape.network.logit_cap.unwrap_or(0.0));
    let sliding_rope = file.sliding.and_then(|it| it.rope_statement.as_ref());
    file.section.set_some("rope.freq_base_swa", sliding_rope.map(|rope| rope.base as f32));
}
