//! What a model's files say about text, before anything is built from it.

use std::sync::{Arc, OnceLock};

use serde_json::Value;

use super::Text;
use crate::error::Result;

/// The name of the template for chats with tools.
pub(crate) const TOOL_USE: &str = "tool_use";

/// A `chat_template` setting is one template, which is the default, or several by name, in a list or an object.
pub(crate) fn named_template(setting: &Value, name: &str) -> Option<String> {
    let template = match setting {
        Value::Array(entries) => &entries.iter().find(|entry| entry["name"] == name)?["template"],
        Value::String(_) if name == "default" => setting,
        _ => &setting[name],
    };
    template.as_str().map(String::from)
}

/// Everything needed to build a model's tokenizer and chat template.
#[derive(Clone, Debug)]
pub(crate) struct TextSpec {
    pub vocabulary: VocabularySpec,
    pub chat_template: Option<String>,
    /// Takes the place of `chat_template` in a chat with tools.
    pub tool_template: Option<String>,
    /// The template variables of the same names.
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
    /// End tokens that the files give by id. `eos_token` and the well-known names are added to these.
    pub end_ids: Vec<u32>,
    pub built: BuiltText,
}

impl TextSpec {
    /// A large vocabulary takes a good part of a second to build, so a spec and its clones build it once.
    pub fn build(&self) -> Result<Arc<Text>> {
        self.built.0.get_or_init(|| Text::new(self.clone()).map(Arc::new)).clone()
    }
}

/// What [`TextSpec::build`] has made.
#[derive(Clone, Default)]
pub(crate) struct BuiltText(Arc<OnceLock<Result<Arc<Text>>>>);

impl BuiltText {
    pub fn get(&self) -> Option<&Text> {
        self.0.get()?.as_deref().ok()
    }
}

impl std::fmt::Debug for BuiltText {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("BuiltText")
    }
}

#[derive(Clone, Debug)]
pub(crate) enum VocabularySpec {
    /// A `tokenizer.json`.
    Json {
        json: String,
        /// `added_tokens_decoder` of `tokenizer_config.json`, as (id, text, special). Some tokens are only there.
        added: Vec<(u32, String, bool)>,
    },
    Gguf(GgufVocabulary),
}

/// GGUF's `tokenizer.ggml.*` keys.
#[derive(Clone, Debug, Default)]
pub(crate) struct GgufVocabulary {
    /// One of [`MODELS`](Self::MODELS).
    pub model: String,
    /// The name of the pre-tokenizer, for `gpt2`.
    pub pre: String,
    pub tokens: Vec<String>,
    pub token_types: Vec<i32>,
    /// `llama` has scores, and the others have merges.
    pub scores: Vec<f32>,
    pub merges: Vec<String>,
    pub bos_id: Option<u32>,
    /// `add_bos_token` and `add_space_prefix`. The kind of tokenizer decides when they are absent.
    pub add_bos: Option<bool>,
    pub add_space: Option<bool>,
}

impl GgufVocabulary {
    pub const MODELS: [&str; 3] = ["gpt2", "llama", "gemma4"];
}
