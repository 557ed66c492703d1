//! Reads what follows `<tool_call>`, in either of Qwen's formats:
//!
//! ```text
//! Qwen3:   {"name": "weather", "arguments": {"city": "Oslo"}}
//! Qwen3.5: <function=weather> <parameter=city> Oslo </parameter> </function>
//! ```
//!
//! The second has no escapes, so a closing tag counts only where the rest of the structure follows it.

use serde_json::{Map, Value};

use super::schema::Schemas;
use crate::text::ToolCall;

const END_CALL: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";

pub(super) enum Progress {
    Open,
    /// The call is complete, or can no longer become one.
    Ended,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Start,
    Json,
    JsonString,
    JsonEscape,
    Name,
    AfterName,
    Parameters,
    AfterFunction,
}

/// Finds the end of a call with constant work for each character; the call is then parsed once.
#[derive(Default)]
pub(super) struct CallReader {
    body: String,
    state: State,
    /// Where in `body` the tag that the state waits for has begun.
    tag_start: Option<usize>,
}

impl CallReader {
    pub fn push(&mut self, c: char) -> Progress {
        use State::*;
        let position = self.body.len();
        self.body.push(c);
        let between_tags = self.tag_start.is_none();
        self.state = match (self.state, c) {
            (Start, '{') if between_tags => Json,
            (Json, '"') if between_tags => JsonString,
            (Json, _) if between_tags && c != '<' => Json,
            (JsonString, '"') => Json,
            (JsonString, '\\') => JsonEscape,
            (JsonString | JsonEscape, _) => JsonString,
            (Name, '>') => AfterName,
            (Name, '<' | '\n') => return Progress::Ended,
            (Name, _) => Name,
            (Parameters, '>') if self.parameters_are_closed() => return Progress::Ended,
            (Parameters, _) => Parameters,
            (state, _) if between_tags && c.is_whitespace() => state,
            (Start, _) => return self.expect(position, &[(FUNCTION, Some(Name))]),
            (AfterName, _) => {
                return self.expect(position, &[(PARAMETER, Some(Parameters)), (END_FUNCTION, Some(AfterFunction))]);
            }
            (Json | AfterFunction, _) => return self.expect(position, &[(END_CALL, None)]),
        };
        Progress::Open
    }

    /// One of `tags` must come next. Each leads to a state, or ends the call.
    fn expect(&mut self, position: usize, tags: &[(&str, Option<State>)]) -> Progress {
        let so_far = &self.body[*self.tag_start.get_or_insert(position)..];
        match tags.iter().find(|(tag, _)| tag.starts_with(so_far)) {
            Some((tag, _)) if tag.len() > so_far.len() => {}
            Some(&(_, Some(next))) => (self.state, self.tag_start) = (next, None),
            _ => return Progress::Ended,
        }
        Progress::Open
    }

    fn parameters_are_closed(&self) -> bool {
        let closers = [END_CALL, END_FUNCTION, END_PARAMETER];
        closers.into_iter().try_fold(self.body.as_str(), |rest, tag| rest.trim_end().strip_suffix(tag)).is_some()
    }

    pub fn body(&self) -> &str {
        &self.body
    }

    /// A reply may end without the final `</tool_call>`; anything less is not a call.
    pub fn parse(&self, tools: &Schemas) -> Option<ToolCall> {
        let body = self.body.strip_suffix(END_CALL).unwrap_or(&self.body).trim();
        let call = if body.starts_with('{') { parse_json(body, tools) } else { parse_tags(body, tools) };
        call.filter(|call| !call.name.is_empty())
    }
}

fn parse_json(body: &str, tools: &Schemas) -> Option<ToolCall> {
    let mut call: Value = serde_json::from_str(body).ok()?;
    let name = call["name"].as_str()?.to_owned();
    let mut arguments = match call["arguments"].take() {
        Value::Object(arguments) => arguments,
        Value::String(encoded) => serde_json::from_str(&encoded).ok()?,
        Value::Null => Map::new(),
        _ => return None,
    };
    for (key, value) in &mut arguments {
        let types = tools.types(&name, key);
        if let Some(text) = value.as_str().filter(|_| types.excludes_strings()) {
            *value = types.read(text);
        }
    }
    Some(ToolCall::new(name, Value::Object(arguments)))
}

fn parse_tags(body: &str, tools: &Schemas) -> Option<ToolCall> {
    let (name, rest) = named_tag(body.strip_suffix(END_FUNCTION)?, FUNCTION)?;
    let mut rest = rest.trim();
    let mut arguments = Map::new();
    while !rest.is_empty() {
        let (key, tail) = named_tag(rest, PARAMETER)?;
        let (value, next) = tail
            .match_indices(END_PARAMETER)
            .map(|(at, _)| (&tail[..at], tail[at + END_PARAMETER.len()..].trim_start()))
            .find(|(_, next)| next.is_empty() || named_tag(next, PARAMETER).is_some())?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        let value = value.strip_suffix('\n').unwrap_or(value);
        arguments.insert(key.to_owned(), tools.types(name, key).read(value));
        rest = next;
    }
    Some(ToolCall::new(name, Value::Object(arguments)))
}

/// Splits `<opener=NAME>REST`.
fn named_tag<'a>(text: &'a str, opener: &str) -> Option<(&'a str, &'a str)> {
    let text = text.strip_prefix(opener)?;
    let (name, rest) = text.split_at(text.find(['<', '>', '\n'])?);
    Some((name.trim(), rest.strip_prefix('>')?))
}
