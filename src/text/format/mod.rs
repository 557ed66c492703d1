//! Chat formats: how each family of models marks its reasoning and its tool calls.
//!
//! A format is one file, which recognises its templates, reads its replies and writes the grammar of its calls.

mod gemma4;
mod grammar;
mod harmony;
mod mistral;
mod plain;
mod tags;

use std::sync::Arc;

use serde_json::Value;

use super::message::spaced;
use super::output::{Expected, Reader};
use super::{Chat, ToolCall};
use crate::error::Result;
#[cfg_attr(not(feature = "grammar"), expect(unused_imports))]
pub(crate) use grammar::{ANNOTATIONS, BegunCall, CallGrammar, DEFINITIONS, Tool, Trigger, listed_properties};
pub(super) use plain::{END_TOKENS, Plain, TURN_OPENERS};

type Recogniser = fn(&Clues) -> Option<Arc<dyn ChatFormat>>;

/// The first that recognises a model is its format.
const ALL: [Recogniser; 4] = [harmony::recognise, gemma4::recognise, mistral::recognise, tags::recognise];

/// What a format is recognised by.
pub(super) struct Clues<'a> {
    /// The source of the model's templates.
    pub template: &'a str,
    pub has_token: &'a dyn Fn(&str) -> bool,
}

pub(super) fn recognise(clues: &Clues) -> Arc<dyn ChatFormat> {
    ALL.iter().find_map(|recognise| recognise(clues)).unwrap_or_else(|| Arc::new(Plain))
}

/// The tokens and phrases that frame a reply.
#[derive(Clone, Copy, Default)]
#[cfg_attr(not(feature = "grammar"), allow(dead_code))]
pub(crate) struct Markup {
    /// The tokens of a reply that have a meaning, whether or not the model's files call them special.
    pub marks: &'static [&'static str],
    /// Whether a mark that is spelled in ordinary tokens counts too. If not, it is text.
    pub marks_may_be_spelled: bool,
    pub reasoning: Option<ReasoningMarkup>,
    /// What stands before the answer's text.
    pub answer_opener: &'static str,
    /// The format's own tokens, beside [`END_TOKENS`] and [`TURN_OPENERS`].
    pub end_tokens: &'static [&'static str],
    pub turn_openers: &'static [&'static str],
}

#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "grammar"), allow(dead_code))]
pub(crate) struct ReasoningMarkup {
    /// Begins with a mark.
    pub opener: &'static str,
    /// One mark.
    pub closer: &'static str,
    /// What must follow the closer.
    pub sequel: &'static str,
    /// How many newlines may follow it that are not part of the answer.
    pub gap: usize,
}

#[cfg_attr(not(feature = "grammar"), allow(dead_code))]
pub(crate) trait ChatFormat: Send + Sync {
    fn markup(&self) -> Markup;

    fn reader(&self, expected: Expected) -> Box<dyn Reader>;

    /// The Lark expression for calls of `tools`: exactly one, or else one or more.
    fn forced_calls(&self, grammar: &mut CallGrammar, tools: &[Tool], is_single: bool) -> Result<String>;

    /// The grammar for a call that the model has chosen to begin.
    fn begun_call(&self, grammar: &mut CallGrammar, tools: &[Tool]) -> Result<BegunCall>;

    /// The grammar for a reply that may call nothing. A beginning that it does not take cannot be written.
    fn no_call(&self, grammar: &mut CallGrammar) -> BegunCall;

    /// Whether it reads the calls that [`plain_tools`](super::plain_tools) asks for.
    fn reads_plain_calls(&self) -> bool {
        false
    }

    /// An earlier call, for a template that has no place for calls.
    fn call_as_text(&self, call: &ToolCall) -> String {
        call_as_json(call)
    }

    /// Brings a chat into the shape that the format's templates expect.
    fn adapt(&self, _chat: &mut Chat) {}

    /// Puts the assistant's reasoning where the format's templates look for it.
    fn add_reasoning(&self, message: &mut Value, reasoning: &str) {
        message["reasoning_content"] = reasoning.into();
    }

    /// Mends what a template has rendered.
    fn finish_prompt(&self, _prompt: &mut String, _chat: &Chat) {}
}

fn call_as_json(call: &ToolCall) -> String {
    format!("{{\"name\": {}, \"arguments\": {}}}", Value::from(&*call.name), spaced(&call.arguments_json()))
}
