//! The families of target models. Each has one file, which turns its config into a description of each layer.

use serde_json::Value;

use super::config::Config;
use super::export::Statement;
use super::layer::LayerSpec;
use super::scope::Format;
use crate::error::Result;

mod gemma3;
pub(super) mod gemma4;
mod gpt_oss;
mod granite;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen3_moe;
mod qwen3_next;
mod smollm3;

pub(super) const ALL: &[&Family] = &[
    &qwen35::DENSE,
    &qwen35::MIXTURE,
    &qwen3_next::FAMILY,
    &qwen3::FAMILY,
    &qwen3_moe::FAMILY,
    &qwen2::FAMILY,
    &gemma4::FAMILY,
    &gemma3::FAMILY,
    &gpt_oss::FAMILY,
    &mistral::FAMILY,
    &granite::FAMILY,
    &smollm3::FAMILY,
    &llama::FAMILY,
];

#[derive(Debug)]
pub(super) struct Family {
    /// The family's architecture in GGUF.
    pub name: &'static str,
    /// The family's `model_type` in `config.json`, and other spellings.
    pub model_types: &'static [&'static str],
    pub describe: fn(&Config) -> Result<Description>,
    /// What transformers takes for the settings that a text model's config leaves out, given that config.
    pub defaults: fn(&Value) -> Value,
    /// Safetensors hold each norm's weights less one.
    pub zero_centred_norms: bool,
    /// Adds the family's own settings to those that every GGUF file gets.
    pub state: fn(&mut Statement),
}

/// What a family makes of a config.
#[derive(Clone, Debug)]
pub(super) struct Description {
    pub layers: Vec<LayerSpec>,
    /// The layer of a multi-token prediction head, if a model may come with one.
    pub mtp_layer: Option<LayerSpec>,
    pub embedding_scale: f32,
    pub logit_divisor: f32,
    pub logit_cap: Option<f32>,
}

impl Description {
    /// These layers, and nothing special round them.
    pub fn of(layers: impl IntoIterator<Item = LayerSpec>) -> Self {
        let layers = layers.into_iter().collect();
        Self { layers, mtp_layer: None, embedding_scale: 1.0, logit_divisor: 1.0, logit_cap: None }
    }
}

impl Family {
    const fn new(
        name: &'static str,
        model_types: &'static [&'static str],
        describe: fn(&Config) -> Result<Description>,
    ) -> Self {
        Self { name, model_types, describe, defaults: |_| Value::Null, zero_centred_norms: false, state: |_| {} }
    }

    pub fn of_model_type(kind: &str) -> Option<&'static Self> {
        ALL.iter().copied().find(|family| family.model_types.contains(&kind))
    }

    pub fn named(name: &str) -> Option<&'static Self> {
        ALL.iter().copied().find(|family| family.name == name)
    }

    /// What a file leaves to be added to its norm weights.
    pub fn norm_offset(&self, format: Format) -> f32 {
        if format == Format::HuggingFace && self.zero_centred_norms { 1.0 } else { 0.0 }
    }
}

/// Whether a config leaves RoPE's kind to its family.
fn states_no_rope(config: &Value) -> bool {
    config["rope_parameters"].is_null() && config["rope_scaling"].is_null()
}

/// The window of Mistral and Qwen2 for a config without the key. A null says that there is no window.
fn default_window(config: &Value) -> Option<usize> {
    config.get("sliding_window").is_none().then_some(4096)
}

/// A name of every family, for a message.
pub(super) fn list(name: fn(&Family) -> &str) -> String {
    let names: Vec<&str> = ALL.iter().map(|family| name(family)).collect();
    format!("{} and {}", names[..names.len() - 1].join(", "), names[names.len() - 1])
}
