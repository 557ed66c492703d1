//! The shapes that a model's `config.json` describes.

use serde_json::{Value, json};

use crate::error::{Result, ensure, error};
use crate::weights::assistant::{self, AssistantShape};
use crate::weights::config::Config;
use crate::weights::family::{self, Family, gemma4};
use crate::weights::scope::Format;
use crate::weights::settings::Settings;
use crate::weights::shape::TargetShape;
use crate::weights::{FP8_BLOCK, limits};

pub(super) fn class(config: &Value) -> Option<&str> {
    config["architectures"][0].as_str()
}

pub(super) fn target(config: &Value) -> Result<TargetShape> {
    let settings = Settings::json(&[&config["text_config"], config]);
    let kind = settings.text("model_type")?.ok_or_else(|| settings.missing("model_type"))?;
    let family = Family::of_model_type(&kind).ok_or_else(|| {
        error!(
            Unsupported,
            "the model type {kind} is not supported, only {}",
            family::list(|family| family.model_types[0])
        )
    })?;
    let generates = |class: &&str| class.ends_with("ForCausalLM") || class.ends_with("ForConditionalGeneration");
    if let Some(class) = class(config).filter(|class| !generates(class)) {
        return Err(error!(Unsupported, "the architecture {class} does not generate text"));
    }
    refuse_other_quantisations(&settings)?;

    let defaults = (family.defaults)(config.get("text_config").filter(|text| text.is_object()).unwrap_or(config));
    // The class with towers ties its head by the outer setting.
    let is_tied_outside = config["tie_word_embeddings"] == true;
    let config = Config::new(Format::HuggingFace, Settings::json(&[&config["text_config"], config, &defaults]))?;
    Ok(TargetShape {
        family,
        hidden: config.hidden,
        vocabulary: config.settings.count("vocab_size", limits::VOCABULARY)?,
        max_context: config.settings.count("max_position_embeddings", limits::CONTEXT)?,
        norm_eps: config.norm_eps()?,
        tied_head: config.settings.flag("tie_word_embeddings")? == Some(true) || is_tied_outside,
        network: (family.describe)(&config)?,
        rope_divisors: None,
    })
}

pub(super) fn is_assistant(config: &Value) -> bool {
    assistant::MODEL_TYPES.iter().any(|kind| config["model_type"] == *kind)
}

pub(super) fn assistant(config: &Value) -> Result<AssistantShape> {
    let defaults = gemma4::defaults(config);
    let settings = Settings::json(&[&config["text_config"], config, &defaults]);
    refuse_other_quantisations(&settings)?;
    AssistantShape::read(&Config::new(Format::HuggingFace, settings)?)
}

pub(super) fn refuse_other_quantisations(settings: &Settings) -> Result<()> {
    ensure!(settings.get("quantization").is_none(), Unsupported, "MLX quantisation is not supported; use a GGUF file");
    if let Some(quantization) = settings.get("quantization_config") {
        let quantization = Settings::json(&[&quantization]);
        let method = quantization.text("quant_method")?.ok_or_else(|| quantization.missing("quant_method"))?;
        if method == "mxfp4" {
            return Ok(());
        }
        ensure!(
            method == "fp8",
            Unsupported,
            "the quantisation {method} is not supported. The one kind of FP8 that is read has quant_method fp8, and a \
             scale for each matrix or each block of {FP8_BLOCK} x {FP8_BLOCK}; use that, or a GGUF file"
        );
        quantization.only("fmt", &["e4m3".into()])?;
        quantization.only("activation_scheme", &["dynamic".into(), "static".into()])?;
        quantization.only("weight_block_size", &[json!([FP8_BLOCK, FP8_BLOCK])])?;
    }
    Ok(())
}
