//! SmolLM3: Llama's layers, of which every fourth has no RoPE.

use serde_json::json;

use super::{Description, Family};
use crate::error::Result;
use crate::weights::config::{Config, ends_period};
use crate::weights::export::Statement;
use crate::weights::layer::LayerSpec;
use crate::weights::rope::Share;
use crate::weights::settings::truth;
use crate::weights::{Rope, limits};

pub(super) const FAMILY: Family = Family {
    defaults: |_| json!({ "rope_theta": 2e6, "tie_word_embeddings": true, "use_sliding_window": false }),
    state,
    ..Family::new("smollm3", &["smollm3"], describe)
};

fn describe(config: &Config) -> Result<Description> {
    let Config { format, settings, blocks, .. } = config;
    let (attention, ffn) = (config.llama_attention(Share::WholeHeads)?, config.dense_ffn()?);
    // Despite its name, the list says which layers do rotate.
    let listed =
        settings.per_layer(format.pick(["no_rope_layers", "attention.rope_pattern"]), *blocks, "0 or 1", truth)?;
    let period = settings.integer("no_rope_layer_interval", 1..=limits::LAYERS)?.unwrap_or(4);
    let rotates = |layer: usize| listed.as_ref().map_or(!ends_period(layer, period), |listed| listed[layer]);
    let may_slide = settings.flag("use_sliding_window")? != Some(false);
    let layers = config.masks(|layer| may_slide && !rotates(layer))?.into_iter().enumerate().map(|(layer, mask)| {
        let mut attention = attention.clone();
        if !rotates(layer) {
            attention.shape.rope = Rope::NONE;
        }
        LayerSpec::new(attention, ffn).with_mask(mask)
    });
    Ok(Description::of(layers))
}

fn state(file: &mut Statement) {
    let rotates: Vec<bool> = file.attentions().map(|it| !it.shape.rope.frequencies.is_empty()).collect();
    file.section.set("attention.rope_pattern", &rotates[..]);
    file.warn_of_window();
}
