//! The tokenizer and the chat templates, as GGUF metadata.

use serde_json::Value;

use crate::error::{Result, error};
use crate::text::{GgufVocabulary, TOOL_USE, TextSpec, VocabularySpec};
use crate::weights::TargetWeights;
use crate::weights::checkpoint::NamedTokens;
use crate::weights::gguf::header::Metadata;
use crate::weights::settings::Settings;

pub(super) fn state_vocabulary(
    metadata: &mut Metadata,
    target: &TargetWeights,
    config: &Value,
    named: &NamedTokens,
) -> Result<()> {
    let (spec, size) = (&target.text, target.embedding.rows);
    let VocabularySpec::Json { json, .. } = &spec.vocabulary else {
        return Err(error!(Internal, "its folder gave no tokenizer.json"));
    };
    let text = spec.build()?;
    let vocabulary = GgufVocabulary::of_json(json, &text, size, target.architecture == "gemma4")?;
    let mut section = metadata.section("tokenizer.ggml");
    section.set_some("normalizer.nfc", vocabulary.composes_accents().then_some(true));
    // For some kinds of tokenizer, llama.cpp would otherwise drop the spaces before punctuation when it decodes.
    section.set("clean_spaces", false);
    let GgufVocabulary { model, pre, tokens, token_types, scores, merges, bos_id, add_bos, add_space } = vocabulary;
    section.set("model", model);
    section.set("pre", pre);
    section.set("tokens", &tokens[..]);
    section.set("token_type", &token_types[..]);
    match scores.is_empty() {
        true => section.set("merges", &merges[..]),
        false => section.set("scores", &scores[..]),
    }
    section.set_some("add_bos_token", add_bos);
    section.set_some("add_space_prefix", add_space);

    let config = Settings::json(&[config, &config["text_config"]]);
    let id = |token: &Option<String>, key| {
        let by_name = token.as_ref().and_then(|token| text.id(token));
        by_name.into_iter().chain(config.token_ids(key)).find(|&id| (id as usize) < size)
    };
    let eos_id = id(&spec.eos_token, "eos_token_id").or(spec.end_ids.first().copied());
    section.set_some("bos_token_id", bos_id.or(id(&spec.bos_token, "bos_token_id")));
    section.set_some("eos_token_id", eos_id);
    section.set_some("unknown_token_id", id(&named.unknown, "unk_token_id"));
    section.set_some("padding_token_id", id(&named.padding, "pad_token_id"));
    // llama.cpp knows further end tokens by their names. Redraft and Ollama read this list.
    if spec.end_ids.iter().any(|&id| Some(id) != eos_id) {
        section.set("eos_token_ids", &spec.end_ids.iter().map(|&id| id as i32).collect::<Vec<_>>()[..]);
    }
    Ok(())
}

pub(super) fn state_templates(metadata: &mut Metadata, spec: &TextSpec) {
    let tool_key = format!("chat_template.{TOOL_USE}");
    if spec.tool_template.is_none() {
        metadata.remove(|key| key.strip_prefix("tokenizer.") == Some(&tool_key));
    }
    let mut section = metadata.section("tokenizer");
    section.set_some("chat_template", spec.chat_template.as_deref());
    if let Some(template) = &spec.tool_template {
        section.set(&tool_key, template.as_str());
        if section.settings().get("chat_templates").is_none() {
            section.set("chat_templates", &[TOOL_USE][..]);
        }
    }
}
