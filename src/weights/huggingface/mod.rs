//! Hugging Face folders: `config.json`, safetensors and the tokenizer's files.

mod config;
mod drafter_config;
pub(super) mod shards;
mod text;

use serde_json::Value;

use self::shards::Shards;
use super::assistant::{self, AssistantShape};
use super::checkpoint::{Checkpoint, Stated};
use super::files::Folder;
use super::ledger::Ledger;
use super::scope::Format;
use super::settings::refuse_rotated_weights;
use super::shape::{DrafterShape, TargetShape};
use super::{Opened, drafter, mtp, target};
use crate::error::{Result, error};

pub(super) const CONFIG: &str = "config.json";
pub(super) const INDEX: &str = "model.safetensors.index.json";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub(super) const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
pub(super) const PROCESSOR_CONFIG: &str = "processor_config.json";
pub(super) const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
/// All that is read beside the weights.
#[cfg(feature = "hub")]
pub(super) const SMALL_FILES: [&str; 9] = [
    CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    GENERATION_CONFIG,
    CHAT_TEMPLATE,
    INDEX,
    TOOL_TEMPLATE,
    PROCESSOR_CONFIG,
    PREPROCESSOR_CONFIG,
];

#[allow(clippy::large_enum_variant)]
pub(super) enum Shape {
    Target(TargetShape),
    Drafter(DrafterShape),
    Assistant(AssistantShape),
}

/// Reads `config.json`, and what it describes.
pub(super) fn shape(folder: &Folder) -> Result<(Value, Shape)> {
    let config = folder.json(CONFIG)?.ok_or_else(|| error!(Load, "{CONFIG} is missing from the folder"))?;
    let shape =
        refuse_rotated_weights(keys(&config).into_iter()).and_then(|()| match drafter_config::is_drafter(&config) {
            true => drafter_config::drafter(&config).map(Shape::Drafter),
            false if config::is_assistant(&config) => config::assistant(&config).map(Shape::Assistant),
            false => config::target(&config).map(Shape::Target),
        });
    Ok((config, shape.map_err(|error| error.context(CONFIG))?))
}

/// The keys that have a value, at any depth.
fn keys(value: &Value) -> Vec<&str> {
    let set = value.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null() && **value != false);
    set.flat_map(|(key, value)| [key.as_str()].into_iter().chain(keys(value))).collect()
}

/// `given` is the safetensors file that the user named, if any.
pub(super) fn open(folder: &Folder, given: Option<&str>, name: String) -> Result<Opened> {
    let (config, shape) = shape(folder)?;
    let mut tensors = Shards::find(folder, given)?.read(folder)?;
    match shape {
        Shape::Drafter(shape) => drafter::assemble(name, shape, tensors).map(Opened::Drafter),
        Shape::Assistant(shape) => {
            assistant::assemble(name, shape, Format::HuggingFace, tensors).map(Opened::Assistant)
        }
        Shape::Target(shape) => {
            let (text, sampling, named_tokens) = text::read(folder, &config, shape.vocabulary)?;
            tensors.rename(target::unnested_name)?;
            let mtp_tensors = tensors.split_off(|name| mtp::PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
            let stated = Stated::Folder { config, named_tokens };
            let checkpoint = Checkpoint { shape, stated, tensors, mtp_tensors, merged: None };
            target::assemble(name, checkpoint.into(), text, sampling, &Ledger::default()).map(Opened::Target)
        }
    }
}
