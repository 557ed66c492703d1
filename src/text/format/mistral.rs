//! Mistral's format. Reasoning is between `[THINK]` and `[/THINK]`, and calls have had three forms:
//!
//! ```text
//! Mistral 7B, Nemo: [TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
//! Small 3.2:        [TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}
//! Ministral 3:      [TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
//! ```

use std::sync::Arc;

use serde_json::{Map, Value, json};

use super::grammar::{barring, literal, repeated};
use super::{BegunCall, CallGrammar, ChatFormat, Clues, Markup, ReasoningMarkup, Tool, Trigger};
use crate::error::Result;
use crate::text::lenient::{self, Nesting, Parse};
use crate::text::output::{Expected, Piece, Reader, Schemas, Section, Symbol, Transcript};
use crate::text::{Chat, Mark, Message, Role, ToolCall, history};

const THINK: &str = "[THINK]";
const END_THINK: &str = "[/THINK]";
const CALLS: &str = "[TOOL_CALLS]";
const CALL_ID: &str = "[CALL_ID]";
const ARGS: &str = "[ARGS]";
const INSTRUCTION: &str = "[INST]";
const END: &str = "</s>";
const ID_PATTERN: &str = "/[a-zA-Z0-9]{9}/";

struct Mistral {
    reasons: bool,
    /// Whether the template takes reasoning as a block of the content.
    takes_blocks: bool,
    lists_calls: bool,
    writes_ids: bool,
}

pub(super) fn recognise(clues: &Clues) -> Option<Arc<dyn ChatFormat>> {
    let (mentions, has_token) = (|text: &str| clues.template.contains(text), clues.has_token);
    let uses = |mark| mentions(mark) && has_token(mark);
    let format = Mistral {
        reasons: has_token(THINK) && has_token(END_THINK),
        takes_blocks: mentions(THINK) && mentions("thinking") && !mentions("reasoning_content"),
        lists_calls: !uses(ARGS),
        writes_ids: uses(CALL_ID),
    };
    (has_token(CALLS) && (mentions(CALLS) || mentions(INSTRUCTION))).then(|| Arc::new(format) as _)
}

impl ChatFormat for Mistral {
    fn markup(&self) -> Markup {
        let reasoning = ReasoningMarkup { opener: THINK, closer: END_THINK, sequel: "", gap: 0 };
        Markup {
            marks: &[THINK, END_THINK, CALLS, CALL_ID, ARGS],
            reasoning: self.reasons.then_some(reasoning),
            end_tokens: &[END],
            turn_openers: &[INSTRUCTION],
            ..Markup::default()
        }
    }

    fn reader(&self, expected: Expected) -> Box<dyn Reader> {
        Box::new(MistralReader { transcript: Transcript::new(expected.start), tools: expected.tools, call: None })
    }

    fn forced_calls(&self, grammar: &mut CallGrammar, tools: &[Tool], is_single: bool) -> Result<String> {
        let calls = grammar.phrase(CALLS);
        if self.lists_calls {
            let id = format!("({} {ID_PATTERN} {})?", literal(", \"id\": \""), literal("\""));
            let call = grammar.any_of(tools, |grammar, tool| grammar.open_json_call(tool, "arguments"))?;
            let list = repeated(&format!("{call} {id} \"}}\""), "\", \"", is_single);
            return Ok(format!("{calls} (\"[\" | \" [\") {list} \"]\""));
        }
        let id = if self.writes_ids { format!("({} {ID_PATTERN})?", grammar.phrase(CALL_ID)) } else { String::new() };
        let call = grammar.any_of(tools, |grammar, tool| {
            Ok(format!("{} {id} {} {}", literal(tool.name), grammar.phrase(ARGS), grammar.arguments(tool)?))
        })?;
        Ok(repeated(&format!("{calls} {call}"), "", is_single))
    }

    fn begun_call(&self, grammar: &mut CallGrammar, tools: &[Tool]) -> Result<BegunCall> {
        Ok((self.forced_calls(grammar, tools, !self.lists_calls)?, vec![Trigger::anywhere(CALLS)]))
    }

    fn no_call(&self, _: &mut CallGrammar) -> BegunCall {
        barring([Trigger::anywhere(CALLS)])
    }

    fn adapt(&self, chat: &mut Chat) {
        history::complete_tools(&mut chat.tools);
        history::stray_results_to_user(&mut chat.messages);
        history::number_calls(&mut chat.messages, |id| {
            id.len() == 9 && id.bytes().all(|it| it.is_ascii_alphanumeric())
        });
        // The templates want an answer that is not empty before the user speaks again, even after a call or its result.
        // The end token stands in for one, since no text can hold it, and `finish_prompt` takes that turn out.
        let awaits_answer = |last: &Message| last.role == Role::Tool || !last.tool_calls.is_empty();
        let mut messages: Vec<Message> = Vec::new();
        for mut message in std::mem::take(&mut chat.messages) {
            if message.role == Role::User && messages.last().is_some_and(awaits_answer) {
                messages.push(Message::assistant(END));
            } else if message.role == Role::Assistant && message.content.is_empty() && message.tool_calls.is_empty() {
                message = Message::assistant(END);
            }
            messages.push(message);
        }
        chat.messages = messages;
    }

    fn add_reasoning(&self, message: &mut Value, reasoning: &str) {
        if !self.takes_blocks {
            message["reasoning_content"] = reasoning.into();
        } else if !reasoning.is_empty() {
            let text = message["content"].take();
            message["content"] = json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]);
        }
    }

    fn finish_prompt(&self, prompt: &mut String, _: &Chat) {
        *prompt = prompt.replace(&END.repeat(2), "");
    }
}

#[derive(Clone)]
struct MistralReader {
    transcript: Transcript,
    tools: Option<Arc<Schemas>>,
    call: Option<OpenCall>,
}

/// What has come since `[TOOL_CALLS]`, that mark included.
#[derive(Clone)]
struct OpenCall {
    symbols: Vec<Symbol>,
    has_name: bool,
    json: Option<(usize, Nesting)>,
}

impl OpenCall {
    /// Returns whether the JSON is complete.
    fn push(&mut self, symbol: Symbol) -> bool {
        self.symbols.push(symbol);
        let Symbol::Char(c) = symbol else { return false };
        if self.json.is_none() && (c == '{' || c == '[' && !self.has_name) {
            self.json = Some((self.symbols.len() - 1, Nesting::default()));
        }
        self.has_name |= self.json.is_none() && !c.is_whitespace();
        self.json.as_mut().is_some_and(|(_, nesting)| nesting.push(c))
    }

    fn parse(&self, tools: &Schemas, parse: Parse) -> Option<Vec<ToolCall>> {
        let (head, json) = self.symbols[1..].split_at(self.json.as_ref()?.0 - 1);
        let name = Symbol::spell(head.split(|symbol| matches!(symbol, Symbol::Mark(_))).next()?);
        match (name.trim(), parse(&Symbol::spell(json))?) {
            ("", Value::Array(calls)) if !calls.is_empty() => calls.iter().map(|it| listed_call(it, tools)).collect(),
            ("", call) => Some(vec![listed_call(&call, tools)?]),
            (name, Value::Object(arguments)) => Some(vec![tools.typing(name).call_of_json(arguments)]),
            _ => None,
        }
    }
}

fn listed_call(call: &Value, tools: &Schemas) -> Option<ToolCall> {
    let name = call["name"].as_str().filter(|name| !name.is_empty() && lenient::literal(&call["name"]).is_none())?;
    let arguments = match &call["arguments"] {
        // Any other field might hold the arguments, which would be lost.
        Value::Null if call.as_object()?.keys().all(|key| matches!(&**key, "name" | "id" | "arguments")) => Map::new(),
        Value::String(encoded) => lenient::parse(encoded)?.as_object()?.clone(),
        arguments => arguments.as_object()?.clone(),
    };
    Some(tools.typing(name).call_of_json(arguments))
}

impl MistralReader {
    fn end_call(&mut self) {
        if let Some((call, tools)) = self.call.take().zip(self.tools.as_ref()) {
            self.transcript.write_calls(call.parse(tools, lenient::parse), &call.symbols);
        }
    }
}

impl Reader for MistralReader {
    fn takes(&self, mark: Mark) -> bool {
        self.tools.is_some() || matches!(mark.name, THINK | END_THINK)
    }

    fn push(&mut self, symbol: Symbol) {
        match (symbol, &mut self.call) {
            (Symbol::Mark(Mark { name: name @ (THINK | END_THINK | CALLS), .. }), _) => {
                self.end_call();
                // A call also ends the reasoning.
                self.transcript.enter(if name == THINK { Section::Reasoning } else { Section::Answer });
                self.call = (name == CALLS).then(|| OpenCall { symbols: vec![symbol], has_name: false, json: None });
            }
            (_, Some(call)) => {
                if call.push(symbol) {
                    self.end_call();
                }
            }
            (_, None) => self.transcript.write(symbol),
        }
    }

    fn finish(&mut self) {
        self.end_call();
    }

    fn is_reasoning(&self) -> bool {
        self.transcript.is_reasoning()
    }

    fn call_length(&self) -> usize {
        self.call.as_ref().map_or(0, |call| call.symbols.len())
    }

    /// The calls of a list are given out together, so only its first can be begun before its end.
    fn begun_call(&self, tools: &Schemas) -> Option<ToolCall> {
        self.call.as_ref()?.parse(tools, lenient::parse_begun)?.into_iter().next()
    }

    fn pieces(&mut self) -> &mut Vec<Piece> {
        &mut self.transcript.pieces
    }
}
