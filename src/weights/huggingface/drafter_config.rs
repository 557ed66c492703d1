//! The shapes that a drafter's `config.json` describes, as z-lab, SpecForge or vLLM's `speculators` write it.

use serde_json::{Map, Value, json};

use super::config::{class, refuse_other_quantisations};
use crate::error::{Result, ensure, error};
use crate::weights::config::Config;
use crate::weights::drafter::{self, is_neutral, refuse_foreign_settings};
use crate::weights::family::gemma4;
use crate::weights::scope::Format;
use crate::weights::settings::{Settings, unsupported};
use crate::weights::shape::{Dflash2Shape, Dialect, DrafterShape, DsparkSettings};
use crate::weights::{DrafterScales, Mask, limits};

const CLASSES: [&str; 5] =
    ["DFlashDraftModel", "DFlash2DraftModel", "DSparkDraftModel", "Qwen3DSparkModel", GEMMA_CLASS];
/// Its layers are the global ones of Gemma 4.
const GEMMA_CLASS: &str = "Gemma4DSparkModel";
const SPEC_CONFIG: &str = "spec_config";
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
        return Err(error!(Unsupported, "the drafter {class} is not supported, only {}", CLASSES.join(", ")));
    }
    if config[SPEC_CONFIG].is_null() { z_lab(config) } else { specforge(config) }
}

/// SpecForge's layout has z-lab's `dflash_config` as `spec_config`, and names the kind of each part of a layer.
fn specforge(config: &Value) -> Result<DrafterShape> {
    let section = |name: &'static str| {
        Settings::new(&format!("{name}."), move |key| Settings::json(&[&config[name]]).get(key.split_once('.')?.1))
    };
    let has_named_layers = !config["layer_configs"].is_null();
    ensure!(!has_named_layers, Unsupported, "SpecForge's layout with spec_config and layer_configs is not supported");
    section(SPEC_CONFIG).only("schema_version", &[1.into()])?;
    section(SPEC_CONFIG).only("algorithm", &["dflash".into(), "dflash2".into(), "dspark".into()])?;
    section("attention_config").only("type", &["gqa".into(), "mha".into()])?;
    section("residual_config").only("type", &["standard".into()])?;
    section("ffn_config").only("type", &["dense".into()])?;

    let entries = |name| config[name].as_object().cloned().unwrap_or_default();
    let mut own = entries(SPEC_CONFIG);
    own.retain(|key, _| key != "schema_version" && key != "algorithm");
    refuse_unknown_keys(SPEC_CONFIG, &own)?;
    own.extend(section("attention_config").get("is_causal").map(|is_causal| ("is_causal".into(), is_causal)));
    let mut flat = config.clone();
    flat["dflash_config"] = entries("dflash_config").into_iter().chain(own).collect();
    z_lab(&flat)
}

/// `speculators` has z-lab's network under other names and defaults.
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
        _ => {
            return Err(error!(
                Unsupported,
                "the speculators type {kind} is not supported, only dflash, dflash2 and dspark"
            ));
        }
    };
    let settings = Settings::json(&[config, &defaults]);
    let layer = config["transformer_layer_config"].as_object();
    let mut flat = Value::Object(layer.ok_or_else(|| settings.missing("transformer_layer_config"))?.clone());
    settings.only("target_hidden_size", std::slice::from_ref(&flat["hidden_size"]))?;
    refuse_foreign_settings(config.as_object().into_iter().flatten().map(|(key, _)| key.as_str()), &settings)?;

    if let Some(own) = flat["rope_parameters"].get("sliding_attention").cloned() {
        flat["rope_parameters"] = own;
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
    // The window of `speculators` leaves out the anchor itself.
    let window = shape.window.map(|keys| keys + 1);
    // The package scales nothing, whatever its target does.
    Ok(DrafterShape { dialect: Dialect::Speculators, window, scales: DrafterScales::NONE, ..shape })
}

/// vLLM names the layers whose inputs are read.
fn taps_by_input(settings: &Settings) -> Result<Option<Vec<usize>>> {
    let Some(inputs) = settings.integers(INPUT_LAYERS)? else { return Ok(None) };
    ensure!(!inputs.contains(&0), Unsupported, "a drafter that reads its target's embeddings is not supported");
    Ok(Some(inputs.iter().map(|input| input - 1).collect()))
}

/// What `dflash_config` may hold, besides DFlash2's and DSpark's settings.
const DRAFTER_KEYS: [&str; 13] = [
    "block_size",
    "mask_token_id",
    "target_layer_ids",
    "num_target_layers",
    "is_causal",
    "causal",
    "rope_theta",
    "sliding_window",
    "use_swa",
    "swa_window_size",
    "projector_type",
    "attention_mode",
    "draft_vocab_size",
];

fn refuse_unknown_keys(section: &str, entries: &Map<String, Value>) -> Result<()> {
    let known = [&DRAFTER_KEYS[..], &Dflash2Shape::KEYS, &DsparkSettings::KEYS].concat();
    let is_known = |key: &str| known.contains(&key) || DrafterScales::reads(key, Format::HuggingFace);
    let unknown = entries.iter().find(|(key, value)| !is_known(key) && !is_neutral(key, value));
    unknown.map_or(Ok(()), |(key, value)| Err(unsupported(&format!("{section}.{key}"), value)))
}

fn z_lab(config: &Value) -> Result<DrafterShape> {
    let objects = [&config["dflash_config"], config];
    let settings = Settings::json(&objects);
    settings.only("projector_type", &["dspark".into()])?;
    settings.only("attention_mode", &["gqa".into(), "mha".into()])?;
    refuse_other_quantisations(&settings)?;
    let keys = config.as_object().into_iter().flatten().map(|(key, _)| key.as_str());
    refuse_foreign_settings(keys.filter(|key| !DrafterScales::reads(key, Format::HuggingFace)), &settings)?;
    objects[0].as_object().map_or(Ok(()), |entries| refuse_unknown_keys("dflash_config", entries))?;

    let sizes = Config::new(Format::HuggingFace, Settings::json(&objects))?;
    let layers = sizes.layers;
    let target_layers = settings.integer("num_target_layers", 1..=limits::LAYERS)?;
    let taps =
        settings.integers("target_layer_ids")?.map_or_else(|| taps_by_input(&settings), |taps| Ok(Some(taps)))?;
    let all_slide = settings.flag("use_swa")? == Some(true);
    let size = |key| settings.integer(key, 1..=limits::CONTEXT);
    let window = match settings.flag("use_sliding_window")? {
        Some(false) if !all_slide => None,
        _ => size("swa_window_size")?.or(size("sliding_window")?),
    };
    if all_slide && window.is_none() {
        return Err(settings.missing("swa_window_size"));
    }
    let sliding = match sizes.layers_of_type("sliding_attention")? {
        Some(listed) => listed,
        None => {
            let first = settings.integer("max_window_layers", 0..=limits::LAYERS)?.unwrap_or(layers);
            (0..layers).map(|layer| window.is_some() && layer >= first).collect()
        }
    };
    let mask_token = settings.integer("mask_token_id", 0..=limits::VOCABULARY)?;
    let mut dspark = DsparkSettings::read(&settings)?;
    // DeepSpec's drafters without any head have DSpark's class too. Exports with vLLM's keys follow their tensors.
    if class(config).is_some_and(|class| class.contains("DSpark")) && settings.get(INPUT_LAYERS).is_none() {
        dspark.from_anchor.get_or_insert(true);
    }
    Ok(DrafterShape {
        dialect: Dialect::ZLab,
        hidden: sizes.hidden,
        norm_eps: sizes.norm_eps()?,
        layer: match class(config) {
            Some(GEMMA_CLASS) => gemma4::layer(&sizes, 0, Mask::CAUSAL, None)?,
            _ => drafter::describe_layer(&sizes, Dialect::ZLab)?,
        },
        scales: DrafterScales::read(&sizes)?,
        block_size: settings.integer("block_size", 2..=limits::DRAFT_BLOCK)?.unwrap_or(16),
        mask_token: mask_token.ok_or_else(|| settings.missing("mask_token_id"))?,
        vocabulary: settings.integer("vocab_size", 1..=limits::VOCABULARY)?,
        target_layers,
        taps: taps.ok_or_else(|| settings.missing("target_layer_ids"))?,
        sliding,
        all_slide,
        window,
        causal: settings.flag("is_causal")?.or(settings.flag("causal")?),
        dflash2: Dflash2Shape::read(&settings)?,
        dspark,
    })
}
