//! Qwen2 and 2.5, and the R1 distils made from them: plain attention with biases on the queries, keys and values.

use serde_json::json;

use super::{Description, Family, default_window};
use crate::error::Result;
use crate::weights::config::Config;
use crate::weights::layer::{AttentionSpec, LayerSpec};
use crate::weights::limits;
use crate::weights::rope::Share;

pub(super) const FAMILY: Family = Family {
    defaults: |config| json!({ "use_sliding_window": false, "sliding_window": default_window(config) }),
    state: |file| file.warn_of_window(),
    ..Family::new("qwen2", &["qwen2"], describe)
};

fn describe(config: &Config) -> Result<Description> {
    let attention = AttentionSpec { input_biases: true, output_bias: false, ..config.attention(Share::WholeHeads)? };
    let layer = LayerSpec::new(attention, config.dense_ffn()?);
    let full_layers = config.settings.integer("max_window_layers", 0..=limits::LAYERS)?.unwrap_or(28);
    let is_off = config.settings.flag("use_sliding_window")? == Some(false);
    let config = config.overridden(json!({ "sliding_window": is_off.then_some(0) }));
    Ok(Description::of(config.masks(|layer| layer >= full_layers)?.into_iter().map(|mask| layer.with_mask(mask))))
}
