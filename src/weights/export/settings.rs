//! The GGUF settings of a network that was read from a Hugging Face folder.

use serde_json::Value;

use crate::error::{Result, error};
use crate::weights::gguf::fields::Section;
use crate::weights::gguf::header::Metadata;
use crate::weights::layer::{AttentionSpec, LayerSpec};
use crate::weights::settings::Settings;
use crate::weights::shape::TargetShape;
use crate::weights::{SamplingDefaults, TargetWeights};

/// A file's settings while a family adds its own.
pub(in crate::weights) struct Statement<'a> {
    pub section: Section<'a>,
    pub shape: &'a TargetShape,
    pub config: Settings<'a>,
    /// The layers, and that of the multi-token head.
    pub blocks: Vec<&'a LayerSpec>,
    /// The attention that the plain keys describe: that of a layer without a window, if there is one.
    pub attention: &'a AttentionSpec,
    pub sliding: Option<&'a AttentionSpec>,
    pub rope_divisors: Option<Vec<f32>>,
    notes: &'a mut Vec<String>,
}

impl<'a> Statement<'a> {
    pub fn attentions(&self) -> impl Iterator<Item = &'a AttentionSpec> {
        self.blocks.iter().filter_map(|layer| layer.attention())
    }

    /// For a family of which llama.cpp reads such a tensor.
    pub fn state_rope_divisors(&mut self) {
        let AttentionSpec { rope_statement, shape, .. } = self.attention;
        self.rope_divisors = rope_statement.as_ref().and_then(|statement| statement.divisors(&shape.rope));
    }

    /// For a family that has no sliding window in llama.cpp.
    pub fn warn_of_window(&mut self) {
        if let Some(window) = self.sliding.and_then(|it| it.shape.mask.window) {
            let note = format!("llama.cpp ignores this model's sliding window, so it differs past {window} tokens");
            self.notes.push(note);
        }
    }
}

pub(super) fn state_general(metadata: &mut Metadata, target: &TargetWeights) {
    let mut general = metadata.section("general");
    general.set("architecture", target.architecture);
    general.set("type", "model");
    general.set("name", target.name.rsplit('/').next().unwrap_or_default());
    let SamplingDefaults { temperature, top_k, top_p, min_p, repetition_penalty } = target.sampling;
    general.set_some("sampling.temp", temperature);
    general.set_some("sampling.top_k", top_k.and_then(|count| i32::try_from(count).ok()));
    general.set_some("sampling.top_p", top_p);
    general.set_some("sampling.min_p", min_p);
    general.set_some("sampling.penalty_repeat", repetition_penalty);
}

/// Gives the rotary divisors, which are a tensor.
pub(super) fn state_network(
    metadata: &mut Metadata,
    shape: &TargetShape,
    config: &Value,
    has_mtp: bool,
    notes: &mut Vec<String>,
) -> Result<Option<Vec<f32>>> {
    let network = &shape.network;
    let blocks: Vec<_> = network.layers.iter().chain(network.mtp_layer.iter().filter(|_| has_mtp)).collect();
    let attentions: Vec<_> = blocks.iter().filter_map(|layer| layer.attention()).collect();
    let sliding = attentions.iter().copied().find(|it| it.shape.mask.window.is_some());
    let attention = attentions.iter().min_by_key(|it| (it.shape.rope.frequencies.is_empty(), it.shape.mask.window));
    let attention = *attention.ok_or_else(|| error!(Unsupported, "it has no attention layer"))?;

    let mut section = metadata.section(shape.family.name);
    section.set("block_count", blocks.len());
    section.set_some("nextn_predict_layers", has_mtp.then_some(1_u32));
    section.set("context_length", shape.max_context);
    section.set("embedding_length", shape.hidden);
    section.set("vocab_size", shape.vocabulary);

    let widths = blocks.iter().map(|layer| if layer.ffn.width > 0 { layer.ffn.width } else { layer.ffn.experts.width });
    section.set_by_layer("feed_forward_length", widths);
    if let Some(experts) = Some(blocks[0].ffn.experts).filter(|experts| experts.count > 0) {
        section.set("expert_count", experts.count);
        section.set("expert_used_count", experts.chosen);
        section.set("expert_feed_forward_length", experts.width);
    }

    section.set("attention.head_count", attention.shape.heads);
    section.set_by_layer("attention.head_count_kv", attentions.iter().map(|it| it.shape.kv_heads));
    section.set("attention.key_length", attention.shape.head_dim);
    section.set("attention.value_length", attention.shape.head_dim);
    section.set("attention.layer_norm_rms_epsilon", shape.norm_eps);
    if let Some(window) = sliding.and_then(|it| it.shape.mask.window) {
        let slides: Vec<bool> = attentions.iter().map(|it| it.shape.mask.window.is_some()).collect();
        section.set("attention.sliding_window", window);
        section.set("attention.sliding_window_pattern", &slides[..]);
    }
    attention.rope_statement.iter().try_for_each(|rope| rope.write(&attention.shape.rope, &mut section))?;

    let config = Settings::json(&[&config["text_config"], config]);
    let mut statement = Statement { section, shape, config, blocks, attention, sliding, rope_divisors: None, notes };
    (shape.family.state)(&mut statement);
    Ok(statement.rope_divisors)
}
