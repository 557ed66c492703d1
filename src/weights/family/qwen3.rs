//! Qwen3: attention with normed heads, and a dense FFN, in every layer.

use super::{Description, Family};
use crate::error::Result;
use crate::weights::config::Config;
use crate::weights::layer::{AttentionSpec, LayerSpec};
use crate::weights::rope::Share;

pub(super) const FAMILY: Family = Family::new("qwen3", &["qwen3"], describe);

fn describe(config: &Config) -> Result<Description> {
    config.repeat(LayerSpec::new(attention(config)?, config.dense_ffn()?)).map(Description::of)
}

pub(super) fn attention(config: &Config) -> Result<AttentionSpec> {
    config.settings.only("attn_output_gate", &[false.into()])?;
    Ok(AttentionSpec { head_norms: true, ..config.attention(Share::ByDefault(1.0))? })
}
