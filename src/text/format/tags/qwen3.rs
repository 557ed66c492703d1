//! Qwen3's call, which Qwen2.5, SmolLM3, Granite and Hermes share: one JSON object in `<tool_call>`.

use serde_json::{Map, Value};

use super::call::Progress;
use super::{Dialect, END_THINK, begun_in_tags};
use crate::error::Result;
use crate::text::ToolCall;
use crate::text::format::grammar::{literal, repeated};
use crate::text::format::{CallGrammar, Tool};
use crate::text::lenient::{self, Parse};
use crate::text::output::{Schemas, Typing};

pub(super) const CALL: &str = "<tool_call>";
pub(super) const END_CALL: &str = "</tool_call>";

/// Fine-tunes learn these tags whatever their template, so this is the dialect of every model that shows no other.
pub(super) const DIALECT: Dialect =
    Dialect { recognises: |_| true, forced_calls, begun_call: begun_in_tags, bare_opener: None };

const ARGUMENTS: [&str; 2] = ["arguments", "parameters"];
/// An object with no tag before it is held back only if it opens with one of these.
const FIRST_KEYS: [&str; 5] = ["name", "type", "function", "arguments", "parameters"];

#[derive(Clone)]
pub(super) struct JsonReader {
    /// Where the object begins: 0 if there is no tag before it.
    start: usize,
    depth: usize,
    /// The quote that opened the current string.
    quote: Option<char>,
    escaped: bool,
    has_key: bool,
}

impl JsonReader {
    pub fn new(start: usize) -> Self {
        Self { start, depth: 1, quote: None, escaped: false, has_key: false }
    }

    /// `text` ends with `c`.
    pub fn push(&mut self, text: &str, c: char) -> Progress {
        let awaits_key = self.start == 0 && !self.has_key;
        let is_escaped = std::mem::take(&mut self.escaped);
        let has_ended = match (self.quote, c) {
            // A string that was never closed must not swallow what follows the call.
            (Some(_), '>') => [END_CALL, CALL, END_THINK]
                .iter()
                .any(|tag| text.strip_suffix(tag).is_some_and(|before| before.ends_with('\n'))),
            (Some(quote), _) if c == quote && !is_escaped => {
                (self.quote, self.has_key) = (None, true);
                awaits_key && !FIRST_KEYS.contains(&text[1..].trim_start().trim_matches(quote))
            }
            (Some(_), _) => {
                self.escaped = c == '\\' && !is_escaped;
                false
            }
            (None, '"' | '\'') => {
                self.quote = Some(c);
                false
            }
            (None, _) => {
                self.depth = self.depth + usize::from(c == '{') - usize::from(c == '}');
                self.depth == 0 || c == '<' || (awaits_key && !c.is_whitespace())
            }
        };
        if has_ended { Progress::Ended } else { Progress::Open }
    }

    /// The call of `name` whose arguments the object is.
    pub fn parse_arguments(&self, name: &str, text: &str, tools: &Schemas, parse: Parse) -> Option<ToolCall> {
        let Value::Object(arguments) = parse(&text[self.start..])? else { return None };
        Some(tools.typing(name).call_of_json(arguments))
    }

    pub fn parse(&self, text: &str, tools: &Schemas, parse: Parse) -> Option<ToolCall> {
        let Value::Object(mut fields) = parse(&text[self.start..])? else { return None };
        // OpenAI's wrapping.
        if let Some(Value::Object(function)) = fields.get("function").filter(|_| !fields.contains_key("name")) {
            fields = function.clone();
        }
        let name = fields.shift_remove("name").filter(|name| lenient::literal(name).is_none())?;
        let name = name.as_str()?;
        let is_bare = self.start == 0;
        // Without a tag, an answer that merely has a name is more likely than a call in an unknown shape.
        if is_bare && !(tools.offers(name) && ARGUMENTS.iter().any(|key| fields.contains_key(*key))) {
            return None;
        }
        let mut typing = tools.typing(name);
        let arguments = arguments(fields, &mut typing)?;
        Some(typing.call_of_json(arguments))
    }
}

/// The arguments among what stands beside the name. `None` if something there might be one and would be lost.
fn arguments(mut fields: Map<String, Value>, typing: &mut Typing) -> Option<Map<String, Value>> {
    fields.retain(|key, _| !matches!(&**key, "type" | "id") || typing.declares(key));
    let mut arguments = Map::new();
    let is_alone = fields.len() == 1;
    for (key, value) in fields {
        let is_declared = typing.declares(&key);
        let is_wrapper = (ARGUMENTS.contains(&&*key) || is_alone && matches!(&*key, "args" | "input"))
            && (!is_declared || key == ARGUMENTS[0] || value.is_object() && key == ARGUMENTS[1]);
        match value {
            Value::Object(inner) if is_wrapper => arguments.extend(inner),
            Value::Null if is_wrapper => {}
            Value::String(encoded) if is_wrapper && !is_declared => match encoded.trim() {
                "" => {}
                encoded => arguments.extend(lenient::parse(encoded)?.as_object()?.clone()),
            },
            _ if is_declared || !is_wrapper && typing.may_take(&key) => drop(arguments.insert(key, value)),
            _ => return None,
        }
    }
    Some(arguments)
}

pub(super) fn forced_calls(grammar: &mut CallGrammar, tools: &[Tool], is_single: bool) -> Result<String> {
    Ok(wrapped(&grammar.any_of(tools, call)?, is_single))
}

pub(super) fn call(grammar: &mut CallGrammar, tool: &Tool) -> Result<String> {
    Ok(format!("{} \"}}\"", grammar.open_json_call(tool, ARGUMENTS[0])?))
}

/// Calls that are each in `<tool_call>`.
pub(super) fn wrapped(call: &str, is_single: bool) -> String {
    let (start, end) = (literal(&format!("{CALL}\n")), literal(&format!("\n{END_CALL}")));
    repeated(&format!("{start} {call} {end}"), &literal("\n"), is_single)
}
