//! Llama, and its relatives such as SmolLM2: plain attention and a dense FFN in every layer.

use super::{Attention, Family, Ffn};

pub(super) const FAMILY: Family = Family {
    name: "llama",
    model_types: &["llama"],
    attention: Attention { gated: false, head_norms: false, rotated_share: 1.0, adjacent_pairs_in_gguf: true },
    delta_net: None,
    ffn: Ffn::Dense,
    zero_centred_norms: false,
    post_attention_norm: false,
    mtp: false,
};
