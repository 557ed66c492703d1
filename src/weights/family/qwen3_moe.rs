//! Qwen3-MoE, such as 30B-A3B and Coder: Qwen3 with experts, none of them shared.

use super::{Family, Ffn, qwen3};

pub(super) const FAMILY: Family = Family {
    name: "qwen3moe",
    model_types: &["qwen3_moe"],
    ffn: Ffn::Experts { shared: false, renormalised: false },
    ..qwen3::FAMILY
};
