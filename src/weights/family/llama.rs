//! Llama, and its relatives such as SmolLM2: plain attention and a dense FFN in every layer.

use super::{Description, Family};
use crate::error::Result;
use crate::weights::config::Config;
use crate::weights::layer::LayerSpec;
use crate::weights::rope::Share;

pub(super) const FAMILY: Family =
    Family { state: |file| file.state_rope_divisors(), ..Family::new("llama", &["llama"], describe) };

fn describe(config: &Config) -> Result<Description> {
    config
        .repeat(LayerSpec::new(config.llama_attention(Share::ByDefault(1.0))?, config.dense_ffn()?))
        .map(Description::of)
}
