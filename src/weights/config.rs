//! A model's settings in either format, and the readings of them that families and drafters share.

use serde_json::Value;

use super::layer::{AttentionSpec, FfnSpec, LayerSpec};
use super::rope::Share;
use super::scope::{Format, Names};
use super::settings::{Settings, truth, whole};
use super::{Activation, AttentionShape, Mask, Rope, limits};
use crate::error::{Result, ensure};

pub(super) const KV_HEADS: Names = ["num_key_value_heads", "attention.head_count_kv"];
pub(super) const HEAD_DIM: Names = ["head_dim", "attention.key_length"];
pub(super) const FFN_WIDTH: Names = ["intermediate_size", "feed_forward_length"];
pub(super) const WINDOW: Names = ["sliding_window", "attention.sliding_window"];
const WINDOW_PATTERN: Names = ["sliding_window_pattern", "attention.sliding_window_pattern"];

pub(super) struct Config<'a> {
    pub format: Format,
    pub settings: Settings<'a>,
    pub hidden: usize,
    pub layers: usize,
    /// The entries of a list by layer, which in GGUF counts the multi-token blocks too.
    pub blocks: usize,
    /// Whether attention's four matrices have biases, which a GGUF file shows only by its tensors.
    pub attention_bias: bool,
    /// What a GGUF file divides the rotary frequencies by.
    pub rope_divisors: Option<&'a [f32]>,
}

impl<'a> Config<'a> {
    pub fn new(format: Format, settings: Settings<'a>) -> Result<Self> {
        let hidden = settings.count(format.pick(["hidden_size", "embedding_length"]), limits::WIDTH)?;
        let blocks = settings.count(format.pick(["num_hidden_layers", "block_count"]), limits::LAYERS)?;
        let attention_bias = settings.flag("attention_bias")?.unwrap_or(false);
        Ok(Self { format, settings, hidden, layers: blocks, blocks, attention_bias, rope_divisors: None })
    }

    /// The settings of one kind of layer: these, but for those that the JSON object `overrides` has.
    pub fn overridden(&self, overrides: Value) -> Config<'_> {
        Config { settings: self.settings.overridden(overrides), ..*self }
    }

    pub fn get(&self, keys: Names) -> Option<Value> {
        self.settings.get(self.format.pick(keys))
    }

    /// A whole number from 1 to `most` that must be there.
    pub fn count(&self, keys: Names, most: usize) -> Result<usize> {
        self.settings.count(self.format.pick(keys), most)
    }

    /// A whole number up to `most`, where 0 stands for none.
    pub fn optional_count(&self, keys: Names, most: usize) -> Result<Option<usize>> {
        Ok(self.settings.integer(self.format.pick(keys), 0..=most)?.filter(|&count| count > 0))
    }

    /// A number above 0, where 0 stands for none.
    pub fn factor(&self, keys: Names) -> Result<Option<f32>> {
        Ok(self.settings.unless_zero(self.format.pick(keys))?.map(|factor| factor as f32))
    }

    /// A setting's list of whole numbers by layer, if it is one. GGUF allows that for sizes.
    pub fn listed(&self, keys: Names) -> Result<Option<Vec<usize>>> {
        match self.get(keys) {
            Some(Value::Array(_)) if self.format == Format::Gguf => {
                self.settings.per_layer(keys[1], self.blocks, "a whole number", whole)
            }
            _ => Ok(None),
        }
    }

    pub fn norm_eps(&self) -> Result<f32> {
        Ok(match self.format {
            Format::HuggingFace => self.settings.positive("rms_norm_eps")?.unwrap_or(1e-6),
            Format::Gguf => self.settings.required_positive("attention.layer_norm_rms_epsilon")?,
        } as f32)
    }

    /// Causal attention over the whole context.
    pub fn attention(&self, share: Share) -> Result<AttentionSpec> {
        let Self { format, settings, .. } = self;
        let heads = self.count(["num_attention_heads", "attention.head_count"], limits::HEADS)?;
        let kv_heads = match self.listed(KV_HEADS)? {
            // A layer with another count fails the check of its tensors.
            Some(list) => list.into_iter().max().unwrap_or(0),
            None => settings.integer(format.pick(KV_HEADS), 1..=limits::HEADS)?.unwrap_or(heads),
        };
        let head_dim = settings.integer(format.pick(HEAD_DIM), 1..=limits::WIDTH)?.unwrap_or(self.hidden / heads);
        settings.only("attention.value_length", &[head_dim.into()])?;
        let mut shape = AttentionShape::new(heads, kv_heads, head_dim)?;
        let rope_statement;
        (shape.rope, rope_statement) = match format {
            Format::HuggingFace => Rope::of_json(settings, head_dim, share).map(|(rope, it)| (rope, Some(it)))?,
            Format::Gguf => (Rope::of_gguf(settings, head_dim, share)?, None),
        };
        if let Some(divisors) = self.rope_divisors {
            let pairs = shape.rope.frequencies.len();
            let count = divisors.len();
            ensure!(count == pairs, Load, "the tensor rope_freqs has {count} entries for {pairs} pairs");
            shape.rope.divide(|pair, _| divisors[pair])?;
        }
        let biases = self.attention_bias;
        Ok(AttentionSpec { input_biases: biases, output_bias: biases, rope_statement, ..shape.into() })
    }

    /// Llama's attention. llama.cpp's converter puts the two elements of each of its rotated pairs side by side.
    pub fn llama_attention(&self, share: Share) -> Result<AttentionSpec> {
        let mut attention = AttentionSpec { pairs_in_gguf: true, ..self.attention(share)? };
        attention.shape.rope.adjacent_pairs = self.format == Format::Gguf;
        Ok(attention)
    }

    pub fn dense_ffn(&self) -> Result<FfnSpec> {
        self.refuse_other_ffns()?;
        self.settings.only("expert_count", &[0.into()])?;
        Ok(FfnSpec::dense(self.count(FFN_WIDTH, limits::WIDTH)?, Activation::Silu))
    }

    /// Allows only SwiGLU without biases.
    pub fn refuse_other_ffns(&self) -> Result<()> {
        self.settings.only("hidden_act", &["silu".into(), "swish".into()])?;
        self.settings.only("mlp_bias", &[false.into()])
    }

    /// The same layer throughout, for a family that has no sliding windows.
    pub fn repeat(&self, layer: LayerSpec) -> Result<Vec<LayerSpec>> {
        self.settings.only("use_sliding_window", &[false.into()])?;
        self.settings.only(WINDOW[1], &[0.into()])?;
        Ok(vec![layer; self.layers])
    }

    /// Each layer's mask. Where the file has a window and lists no layers for it, `slides` chooses them.
    pub fn masks(&self, slides: impl Fn(usize) -> bool) -> Result<Vec<Mask>> {
        let (window, listed) = (self.optional_count(WINDOW, limits::CONTEXT)?, self.sliding_layers()?);
        let lists_some = listed.as_ref().is_some_and(|listed| listed.contains(&true));
        ensure!(window.is_some() || !lists_some, Load, "it lists layers as sliding, but has no sliding window in use");
        let sliding = listed.unwrap_or_else(|| (0..self.layers).map(slides).collect());
        Ok(sliding.into_iter().map(|slides| Mask { window: window.filter(|_| slides), ..Mask::CAUSAL }).collect())
    }

    /// For each layer, whether the file lists it as sliding. A pattern of n makes every nth layer a full one.
    pub fn sliding_layers(&self) -> Result<Option<Vec<bool>>> {
        if let Some(listed) = self.layers_of_type("sliding_attention")? {
            return Ok(Some(listed));
        }
        if self.get(WINDOW_PATTERN).is_some_and(|pattern| pattern.is_array()) {
            return self.settings.per_layer(self.format.pick(WINDOW_PATTERN), self.blocks, "true or false", truth);
        }
        let period = self.optional_count(WINDOW_PATTERN, limits::LAYERS)?;
        Ok(period.map(|period| (0..self.layers).map(|layer| !ends_period(layer, period)).collect()))
    }

    /// For each layer, whether `layer_types` gives it the type `other` in place of full attention.
    pub fn layers_of_type(&self, other: &str) -> Result<Option<Vec<bool>>> {
        self.settings.per_layer("layer_types", self.layers, &format!("full_attention or {other}"), |kind| {
            (kind == other || kind == "full_attention").then(|| kind == other)
        })
    }
}

/// Whether `layer` is the last of a run of `period` layers.
pub(super) fn ends_period(layer: usize, period: usize) -> bool {
    (layer + 1).is_multiple_of(period)
}
