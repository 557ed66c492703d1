//! PEFT's `adapter_config.json`.

use regex::Regex;
use serde_json::Value;

use crate::error::{Result, ensure, error};
use crate::weights::limits;
use crate::weights::settings::{Settings, unsupported};

/// Any other key must be unset, since PEFT's variants of LoRA save the usual tensors and mean something else by them.
const KNOWN: [&str; 29] = [
    // Read here.
    "peft_type",
    "task_type",
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "modules_to_save",
    "ensure_weight_tying",
    "init_lora_weights",
    // The saved tensors show what these chose.
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "bias",
    "lora_bias",
    // These play no part in a merge. PEFT turns `fan_in_fan_out` off for the linear layers of all these families.
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "peft_version",
    "lora_dropout",
    "fan_in_fan_out",
    "eva_config",
    "megatron_core",
    "merge_weights",
    "model_type",
    "qalora_group_size",
];

pub(super) struct AdapterConfig {
    ranks: ByModule,
    alphas: ByModule,
    is_rank_stabilised: bool,
    pub uses_dora: bool,
    /// The modules of which PEFT trains a copy.
    pub copied: Vec<String>,
    /// A copy of a tied embedding or head serves as both.
    pub keeps_ties: bool,
}

/// A number, and others for the modules that match a pattern. The first pattern that matches counts.
struct ByModule {
    usual: f64,
    patterns: Vec<(Regex, f64)>,
}

impl AdapterConfig {
    pub fn read(config: &Value) -> Result<Self> {
        let settings = Settings::json(&[config]);
        settings.text("peft_type")?.ok_or_else(|| settings.missing("peft_type"))?;
        settings.only("peft_type", &["LORA".into()])?;
        settings.only("task_type", &["CAUSAL_LM".into()])?;
        // PiSSA, OLoRA and others change the base's weights before training, and their adapter fits only those.
        settings.only(
            "init_lora_weights",
            &[true.into(), false.into(), "gaussian".into(), "eva".into(), "orthogonal".into()],
        )?;
        let mut others = config.as_object().into_iter().flatten().filter(|(key, _)| !KNOWN.contains(&key.as_str()));
        if let Some((key, value)) = others.find(|(_, value)| is_set(value)) {
            return Err(unsupported(key, value));
        }
        let copied = config["modules_to_save"].as_array().into_iter().flatten().filter_map(Value::as_str);
        Ok(Self {
            ranks: ByModule::read(
                config,
                "rank_pattern",
                settings.integer("r", 1..=limits::WIDTH)?.unwrap_or(8) as f64,
            )?,
            alphas: ByModule::read(config, "alpha_pattern", settings.positive("lora_alpha")?.unwrap_or(8.0))?,
            is_rank_stabilised: settings.flag("use_rslora")? == Some(true),
            uses_dora: settings.flag("use_dora")? == Some(true),
            copied: copied.map(String::from).collect(),
            keeps_ties: settings.flag("ensure_weight_tying")? == Some(true),
        })
    }

    /// What the product of a module's two factors is multiplied by. Their `rank` must be the one that is stated.
    pub fn scale(&self, module: &str, rank: usize) -> Result<f32> {
        let stated = self.ranks.of(module);
        ensure!(stated == rank as f64, Load, "its factors have the rank {rank}, but the settings call for {stated}");
        Ok((self.alphas.of(module) / if self.is_rank_stabilised { stated.sqrt() } else { stated }) as f32)
    }
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(list) => !list.is_empty(),
        Value::Object(fields) => fields.values().any(is_set),
        _ => true,
    }
}

impl ByModule {
    fn read(config: &Value, key: &str, usual: f64) -> Result<Self> {
        let section = &config[key];
        ensure!(section.is_null() || section.is_object(), Load, "the setting {key} is not an object");
        let entry = |(pattern, value): (&String, &Value)| {
            // As in PEFT, a pattern must match the name's end, from its start or from a dot.
            let regex = Regex::new(&format!(r"^(.*\.)?({pattern})$"));
            let regex = regex.map_err(|_| error!(Unsupported, "the pattern {pattern} in {key} is not supported"))?;
            Ok((regex, value.as_f64().ok_or_else(|| error!(Load, "{key} gives no number for {pattern}"))?))
        };
        Ok(Self { usual, patterns: section.as_object().into_iter().flatten().map(entry).collect::<Result<_>>()? })
    }

    fn of(&self, module: &str) -> f64 {
        self.patterns.iter().find(|(pattern, _)| pattern.is_match(module)).map_or(self.usual, |(_, value)| *value)
    }
}
