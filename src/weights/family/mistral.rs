//! Mistral and Ministral: Llama's layers, which may slide. Ministral 3's queries grow with their position.
//!
//! llama.cpp's converter writes the models from before Mistral Small 3.1 as Llama, and leaves out their window.

use super::{Description, Family};
use crate::error::{Result, ensure};
use crate::weights::config::Config;
use crate::weights::layer::LayerSpec;
use crate::weights::limits;
use crate::weights::rope::{Temperature, json_settings};
use crate::weights::scope::Format;

pub(super) const FAMILY: Family = Family::new("mistral3", &["mistral", "ministral", "ministral3"], describe);

fn describe(config: &Config) -> Result<Description> {
    let mut attention = config.llama_attention()?;
    let shape = &mut attention.shape;
    shape.rope.temperature = temperature(config)?;
    let turns_whole_heads = 2 * shape.rope.frequencies.len() == shape.head_dim;
    let is_supported = turns_whole_heads || shape.rope.temperature.is_none();
    ensure!(is_supported, Unsupported, "a query temperature is not supported with RoPE on part of a head");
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
