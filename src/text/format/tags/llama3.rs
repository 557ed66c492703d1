//! Llama 3's call: a JSON object and nothing else. It is read as Qwen3's is.

use super::qwen3::CALL;
use super::qwen35::FUNCTION;
use super::{Dialect, begun_in_tags};
use crate::error::Result;
use crate::text::format::{BegunCall, CallGrammar, Tool, Trigger};

const OPENER: &str = "{\"name\"";

pub(super) const DIALECT: Dialect = Dialect {
    recognises: |clues| {
        !clues.template.contains(CALL) && ["\"parameters\": ", FUNCTION].iter().any(|it| clues.template.contains(it))
    },
    // The templates take back only one call a turn.
    forced_calls: |grammar, tools, _| grammar.any_of(tools, call),
    begun_call,
    bare_opener: Some(OPENER),
};

fn call(grammar: &mut CallGrammar, tool: &Tool) -> Result<String> {
    Ok(format!("{} \"}}\"", grammar.open_json_call(tool, "parameters")?))
}

fn begun_call(grammar: &mut CallGrammar, tools: &[Tool]) -> Result<BegunCall> {
    let (tagged, mut triggers) = begun_in_tags(grammar, tools)?;
    triggers.push(Trigger { text: OPENER.into(), opens_answer: true });
    Ok((format!("{tagged} | {}", grammar.any_of(tools, call)?), triggers))
}
