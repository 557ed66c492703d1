//! Granite 3 and 4, dense: Llama's layers, with scalars on the embedding, the scores, each branch and the logits.

use serde_json::json;

use super::{Description, Family};
use crate::error::Result;
use crate::weights::config::Config;
use crate::weights::export::Statement;
use crate::weights::layer::{FfnSpec, LayerSpec};
use crate::weights::rope::Share;
use crate::weights::scope::{Format, Scope};
use crate::weights::{DenseWeights, FfnWeights, Rope, limits};

pub(super) const FAMILY: Family = Family {
    defaults: |_| json!({ "attention_multiplier": 1.0 }),
    state,
    ..Family::new("granite", &["granite", HYBRID_CLASS], describe)
};

/// Granite 4.0's dense models are saved as its hybrids are, with no Mamba layers and no experts.
const HYBRID_CLASS: &str = "granitemoehybrid";

fn describe(config: &Config) -> Result<Description> {
    let (settings, mut attention, mut ffn) =
        (&config.settings, config.llama_attention(Share::WholeHeads)?, config.dense_ffn()?);
    let mut rotates = settings.flag("rope.scaling.finetuned")?.unwrap_or(true);
    if settings.text("model_type")?.as_deref() == Some(HYBRID_CLASS) {
        settings.only("num_local_experts", &[0.into()])?;
        let attends = |kind: &serde_json::Value| (kind == "attention" || kind == "full_attention").then_some(());
        let kinds =
            settings.per_layer("layer_types", config.layers, "attention, since Mamba is not supported", attends)?;
        kinds.ok_or_else(|| settings.missing("layer_types"))?;
        rotates = settings.text("position_embedding_type")?.as_deref() == Some("rope");
        ffn = FfnSpec { width: settings.count("shared_intermediate_size", limits::WIDTH)?, read: fused_ffn, ..ffn };
    }
    if !rotates {
        attention.shape.rope = Rope::NONE;
    }
    // Only in GGUF does 0 stand for none.
    let stated = |keys: [&'static str; 2]| match config.format {
        Format::HuggingFace => Ok(settings.positive(keys[0])?.map(|factor| factor as f32)),
        Format::Gguf => config.factor(keys),
    };
    attention.shape.scale = stated(["attention_multiplier", "attention.scale"])?.unwrap_or(attention.shape.scale);
    let factor = |keys| stated(keys).map(|factor| factor.unwrap_or(1.0));
    let layer = LayerSpec {
        branch_scale: factor(["residual_multiplier", "residual_scale"])?,
        ..LayerSpec::new(attention, ffn)
    };
    Ok(Description {
        embedding_scale: factor(["embedding_multiplier", "embedding_scale"])?,
        logit_divisor: factor(["logits_scaling", "logit_scale"])?,
        ..Description::of(config.repeat(layer)?)
    })
}

fn fused_ffn(scope: &mut Scope, &FfnSpec { width, activation, .. }: &FfnSpec) -> Result<FfnWeights> {
    let name = |part| format!("{}shared_mlp.{part}_linear.weight", scope.prefix);
    let (input, output) = (name("input"), name("output"));
    let [gate, up] = scope.tensors.fused(&input, [width; 2], scope.hidden)?;
    let down = scope.tensors.matrix(&output, scope.hidden, width)?;
    for (part, matrix) in [("gate", &gate), ("up", &up), ("down", &down)] {
        scope.ledger.matrix([&format!("mlp.{part}_proj.weight"), &format!("ffn_{part}.weight")], matrix);
    }
    Ok(FfnWeights::Dense(DenseWeights { gate, up, activation, down }))
}

fn state(file: &mut Statement) {
    let (network, attention) = (&file.shape.network, &file.attention.shape);
    file.section.set("attention.scale", attention.scale);
    file.section.set("embedding_scale", network.embedding_scale);
    file.section.set("residual_scale", network.layers[0].branch_scale);
    file.section.set("logit_scale", network.logit_divisor);
    file.section.set("rope.scaling.finetuned", !attention.rope.frequencies.is_empty());
    file.state_rope_divisors();
}
