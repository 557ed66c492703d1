//! The shapes that a drafter's `config.json` describes, as z-lab, SpecForge or vLLM's `speculators` write it.

use serde_json::{Value, json};

use super::config::{attention, class, layers_of_type, norm_eps, refuse_other_maths};
use crate::error::{Result, ensure, error};
use crate::weights::drafter::{is_neutral, refuse_foreign_settings};
use crate::weights::settings::{Settings, unsupported};
use crate::weights::shape::{Dflash2Shape, Dialect, DrafterShape, DsparkSettings};
use crate::weights::{AttentionShape, limits};

const CLASSES: [&str; 4] = ["DFlashDraftModel", "DFlash2DraftModel", "DSparkDraftModel", "Qwen3DSparkModel"];
const INPUT_LAYERS: &str = "aux_hidden_state_layer_ids";
const SPECULATORS_KEYS: [&str; 3] = ["speculators_config", "speculators_model_type", "transformer_layer_config"];

pub(super) fn is_drafter(config: &Value) -> bool {
    class(config).is_some_and(|class| ["DFlash", "DSpark", "Draft", "Eagle"].iter().any(|part| class.contains(part)))
        || SPECULATORS_KEYS.iter().chain(&["dflash_config"]).any(|key| !config[key].is_null())
}

pub(super) fn drafter(config: &Value) -> Result<DrafterShape> {
    if SPECULATORS_KEYS.iter().any(|key| !config[key].is_null()) {
        return speculators(config);
    }
    if let Some(class) = class(config).filter(|class| !CLASSES.contains(class)) {
        return Err(error!(Load, "the drafter {class} is not supported, only {}", CLASSES.join(", ")));
    }
    z_lab(config)
}

/// It has z-lab's network under other names and defaults.
fn speculators(config: &Value) -> Result<DrafterShape> {
    let settings = Settings::json(&[config]);
    let kind = settings.text("speculators_model_type")?.ok_or_else(|| settings.missing("speculators_model_type"))?;
    let defaults = match &*kind {
        "dflash" => json!({}),
        "dflash2" => json!({ "sliding_window_non_causal": true, "conv_kernel_size": 2, "conv_group_size": 16,
                             "selector_rank": 256, "selector_top_k": 16 }),
        "dspark" => {
            // Files from before `sample_from_anchor` tell by their number of drafts.
            let drafts = config["speculators_config"]["proposal_methods"][0]["speculative_tokens"].as_u64();
            let has_bonus_anchor = config["dspark_bonus_anchor"]
                .as_bool()
                .unwrap_or(drafts.is_some() && drafts < config["block_size"].as_u64());
            json!({ "sample_from_anchor": !has_bonus_anchor, "markov_rank": 256, "enable_confidence_head": true })
        }
        _ => return Err(error!(Load, "the speculators type {kind} is not supported, only dflash, dflash2 and dspark")),
    };
    let settings = Settings::json(&[config, &defaults]);
    let layer = config["transformer_layer_config"].as_object();
    let mut flat = Value::Object(layer.ok_or_else(|| settings.missing("transformer_layer_config"))?.clone());
    settings.only("target_hidden_size", std::slice::from_ref(&flat["hidden_size"]))?;
    refuse_foreign_settings(config.as_object().into_iter().flatten().map(|(key, _)| key.as_str()), &settings)?;

    // Its layers rotate whole heads, whatever their config has inherited from the target's.
    if let Some(own) = flat["rope_parameters"].get("sliding_attention").cloned() {
        flat["rope_parameters"] = own;
    }
    for place in ["", "/rope_parameters", "/rope_scaling"] {
        flat.pointer_mut(place).and_then(Value::as_object_mut).map(|object| object.remove("partial_rotary_factor"));
    }
    let mut own = json!({
        "target_layer_ids": taps_by_input(&settings)?.ok_or_else(|| settings.missing(INPUT_LAYERS))?,
        "block_size": settings.get("block_size").unwrap_or(8.into()),
        "is_causal": settings.flag("sliding_window_non_causal")?.filter(|&is_set| is_set).map(|_| false),
        "sample_from_anchor": settings.get("sample_from_anchor").unwrap_or(false.into()),
    });
    for key in
        ["mask_token_id", "markov_rank", "markov_head_type", "enable_confidence_head"].iter().chain(&Dflash2Shape::KEYS)
    {
        own[key] = settings.get(key).unwrap_or_default();
    }
    flat["dflash_config"] = own;
    let mut shape = z_lab(&flat)?;
    shape.sliding.iter_mut().for_each(|slides| *slides &= shape.window.is_some());
    // Its window leaves out the anchor itself.
    Ok(DrafterShape { dialect: Dialect::Speculators, window: shape.window.map(|keys| keys + 1), ..shape })
}

/// vLLM names the layers whose inputs are read.
fn taps_by_input(settings: &Settings) -> Result<Option<Vec<usize>>> {
    let Some(inputs) = settings.integers(INPUT_LAYERS)? else { return Ok(None) };
    ensure!(!inputs.contains(&0), Load, "a drafter that reads its target's embeddings is not supported");
    Ok(Some(inputs.iter().map(|input| input - 1).collect()))
}

/// What `dflash_config` may hold, besides DFlash2's and DSpark's settings.
const DRAFTER_KEYS: [&str; 11] = [
    "block_size",
    "mask_token_id",
    "target_layer_ids",
    "num_target_layers",
    "is_causal",
    "causal",
    "rope_theta",
    "sliding_window",
    "projector_type",
    "attention_mode",
    "draft_vocab_size",
];

fn z_lab(config: &Value) -> Result<DrafterShape> {
    let objects = [&config["dflash_config"], config];
    let settings = Settings::json(&objects);
    settings.only("projector_type", &["dspark".into()])?;
    settings.only("attention_mode", &["gqa".into(), "mha".into()])?;
    refuse_other_maths(&settings)?;
    refuse_foreign_settings(config.as_object().into_iter().flatten().map(|(key, _)| key.as_str()), &settings)?;
    for (key, value) in objects[0].as_object().into_iter().flatten() {
        if !DRAFTER_KEYS.iter().chain(&Dflash2Shape::KEYS).chain(&DsparkSettings::KEYS).any(|known| known == key)
            && !is_neutral(key, value)
        {
            return Err(unsupported(&format!("dflash_config.{key}"), value));
        }
    }

    let hidden = settings.count("hidden_size", limits::WIDTH)?;
    let layers = settings.count("num_hidden_layers", limits::LAYERS)?;
    let target_layers = settings.integer("num_target_layers", 1..=limits::LAYERS)?;
    let taps =
        settings.integers("target_layer_ids")?.map_or_else(|| taps_by_input(&settings), |taps| Ok(Some(taps)))?;
    let taps = taps.or(target_layers.map(|depth| spread_taps(layers, depth)));
    let window = match settings.flag("use_sliding_window")? {
        Some(false) => None,
        _ => settings.integer("sliding_window", 1..=limits::CONTEXT)?,
    };
    let sliding = match layers_of_type(&settings, layers, "sliding_attention")? {
        Some(listed) => listed,
        None => {
            let first = settings.integer("max_window_layers", 0..=limits::LAYERS)?.unwrap_or(layers);
            (0..layers).map(|layer| window.is_some() && layer >= first).collect()
        }
    };
    let mask_token = settings.integer("mask_token_id", 0..=limits::VOCABULARY)?;
    Ok(DrafterShape {
        dialect: Dialect::ZLab,
        hidden,
        ffn_width: settings.count("intermediate_size", limits::WIDTH)?,
        norm_eps: norm_eps(&settings)?,
        attention: AttentionShape {
            adjacent_pairs: settings.flag("rope_is_neox_style")? == Some(false),
            ..attention(&objects, hidden, 1.0)?
        },
        block_size: settings.integer("block_size", 2..=limits::DRAFT_BLOCK)?.unwrap_or(16),
        mask_token: mask_token.ok_or_else(|| settings.missing("mask_token_id"))?,
        vocabulary: settings.integer("vocab_size", 1..=limits::VOCABULARY)?,
        target_layers,
        taps: taps.ok_or_else(|| settings.missing("target_layer_ids"))?,
        sliding,
        window,
        causal: settings.flag("is_causal")?.or(settings.flag("causal")?),
        dflash2: Dflash2Shape::read(&settings)?,
        dspark: DsparkSettings::read(&settings)?,
    })
}

/// z-lab's taps when a config lists none: evenly from layer 1 to the third from the end.
fn spread_taps(count: usize, depth: usize) -> Vec<usize> {
    if count == 1 {
        return vec![depth / 2];
    }
    let tap = |index| 1.0 + index as f64 * (depth as f64 - 4.0) / (count - 1) as f64;
    (0..count).map(|index| tap(index).round_ties_even() as usize).collect()
}
