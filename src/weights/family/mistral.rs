//! Mistral and Ministral: Llama's layers, which may slide. Ministral 3's queries grow with their position.
//!
//! llama.cpp's converter writes the models from before Mistral Small 3.1 as Llama, and leaves out their window.

use serde_json::{Value, json};

use super::{Description, Family, default_window, states_no_rope};
use crate::error::Result;
use crate::weights::config::Config;
use crate::weights::export::Statement;
use crate::weights::layer::LayerSpec;
use crate::weights::limits;
use crate::weights::rope::{Share, Temperature, json_settings};
use crate::weights::scope::Format;

pub(super) const FAMILY: Family =
    Family { defaults, state, ..Family::new("mistral3", &["mistral", "ministral", "ministral3"], describe) };

fn defaults(config: &Value) -> Value {
    if config["model_type"] != "ministral3" {
        return json!({ "sliding_window": default_window(config) });
    }
    let yarn = json!({
        "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
        "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
    });
    json!({ "head_dim": 128, "rms_norm_eps": 1e-5, "rope_parameters": states_no_rope(config).then_some(yarn) })
}

fn describe(config: &Config) -> Result<Description> {
    let mut attention = config.llama_attention(Share::WholeHeads)?;
    attention.shape.rope.temperature = temperature(config)?;
    let layer = LayerSpec::new(attention, config.dense_ffn()?);
    Ok(Description::of(config.masks(|_| true)?.into_iter().map(|mask| layer.with_mask(mask))))
}

fn temperature(config: &Config) -> Result<Option<Temperature>> {
    let rope = json_settings(&config.settings);
    let (slope, interval) = match config.format {
        Format::HuggingFace => ("llama_4_scaling_beta", "original_max_position_embeddings"),
        Format::Gguf => ("attention.temperature_scale", "rope.scaling.original_context_length"),
    };
    let Some(slope) = rope.unless_zero(slope)? else { return Ok(None) };
    Ok(Some(Temperature { slope, interval: rope.count(interval, limits::CONTEXT)? }))
}

fn state(file: &mut Statement) {
    if let Some(Temperature { slope, interval }) = file.attention.shape.rope.temperature {
        file.section.set("attention.temperature_scale", slope as f32);
        file.section.set("rope.scaling.original_context_length", interval);
    }
    file.state_rope_divisors();
    file.warn_of_window();
}
