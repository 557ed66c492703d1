//! The tokenizer, chat template, end tokens and sampling advice of a folder.

use serde_json::Value;

use super::{CHAT_TEMPLATE, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, TOOL_TEMPLATE};
use crate::error::{Result, error};
use crate::text::{TOOL_USE, TextSpec, VocabularySpec, named_template};
use crate::weights::checkpoint::NamedTokens;
use crate::weights::files::{self, Folder};
use crate::weights::limits;
use crate::weights::settings::{Advice, Settings};

pub(super) fn read(folder: &Folder, config: &Value, vocabulary: usize) -> Result<(TextSpec, Advice, NamedTokens)> {
    let json = folder.read(TOKENIZER, |bytes| files::text(&bytes, limits::TABLE_BYTES))?;
    let json = json.ok_or_else(|| error!(Load, "{TOKENIZER} is missing from the folder"))?;
    let tokenizer = folder.json(TOKENIZER_CONFIG)?.unwrap_or_default();
    let generation = folder.json(GENERATION_CONFIG)?.unwrap_or_default();
    let template = folder.read(CHAT_TEMPLATE, |bytes| files::text(&bytes, limits::CONFIG_BYTES))?;
    let tool_template = folder.read(TOOL_TEMPLATE, |bytes| files::text(&bytes, limits::CONFIG_BYTES))?;
    // As in transformers, a template's own file replaces all those of the config.
    let configured = |name| named_template(&tokenizer["chat_template"], name).filter(|_| template.is_none());

    let mut end_ids: Vec<u32> = [&config["text_config"], config, &generation]
        .iter()
        .flat_map(|object| Settings::json(&[object]).token_ids("eos_token_id"))
        .filter(|&id| (id as usize) < vocabulary)
        .collect();
    end_ids.sort_unstable();
    end_ids.dedup();
    let added = added_tokens(&tokenizer, vocabulary).map_err(|error| error.context(TOKENIZER_CONFIG))?;
    let text = TextSpec {
        built: Default::default(),
        vocabulary: VocabularySpec::Json { json, added },
        tool_template: tool_template.or_else(|| configured(TOOL_USE)),
        chat_template: configured("default").or(template),
        bos_token: token_text(&tokenizer["bos_token"]),
        eos_token: token_text(&tokenizer["eos_token"]),
        end_ids,
    };
    let named =
        NamedTokens { unknown: token_text(&tokenizer["unk_token"]), padding: token_text(&tokenizer["pad_token"]) };
    Ok((text, Settings::json(&[&generation]).sampling("temperature", "repetition_penalty"), named))
}

/// A token is given as its text, or as an object that holds it.
fn token_text(token: &Value) -> Option<String> {
    token.as_str().or(token["content"].as_str()).map(String::from)
}

fn added_tokens(tokenizer: &Value, vocabulary: usize) -> Result<Vec<(u32, String, bool)>> {
    let token = |(id, token): (&String, &Value)| match (id.parse::<u32>(), token_text(token)) {
        (Ok(id), Some(text)) if (id as usize) < vocabulary => Ok((id, text, token["special"] == true)),
        _ => Err(error!(Load, "added token {id} has no text, or lies outside the vocabulary of {vocabulary}")),
    };
    // Gemma 3 1B has no embedding for its token for images.
    let is_spare = |(id, token): &(&String, &Value)| token["special"] == true && id.parse() == Ok(vocabulary);
    let entries = tokenizer["added_tokens_decoder"].as_object().into_iter().flatten().filter(|it| !is_spare(it));
    let mut added = entries.map(token).collect::<Result<Vec<_>>>()?;
    added.sort_unstable();
    Ok(added)
}
