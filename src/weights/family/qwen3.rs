//! Qwen3: attention with normed heads, and a dense FFN, in every layer.

use super::{Attention, Family, Ffn};

pub(super) const FAMILY: Family = Family {
    name: "qwen3",
    model_types: &["qwen3"],
    attention: Attention { gated: false, head_norms: true, rotated_share: 1.0, adjacent_pairs_in_gguf: false },
    delta_net: None,
    ffn: Ffn::Dense,
    zero_centred_norms: false,
    post_attention_norm: false,
    mtp: false,
};
