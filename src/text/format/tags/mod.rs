//! The dialects that reason between `<think>` and `</think>`, and write calls in tags or as bare JSON.
//!
//! Their models mix these syntaxes up, and often spell a tag in ordinary tokens. So they share one reader, which goes
//! by the text and takes any of them. A dialect's own syntax is the one in which its calls are forced.

mod call;
mod code;
mod llama3;
mod minicpm;
mod plain;
mod qwen3;
mod qwen35;
mod sections;

use std::sync::Arc;

use super::grammar::{barring, literal};
use super::{BegunCall, CallGrammar, ChatFormat, Clues, Markup, ReasoningMarkup, Tool, Trigger};
use crate::error::Result;
use crate::text::ToolCall;
use crate::text::output::{Expected, Reader};
use minicpm::XML_FUNCTION;
use qwen3::{CALL, END_CALL};
use qwen35::{END_FUNCTION, FUNCTION};
use sections::Sections;

const THINK: &str = "<think>";
const END_THINK: &str = "</think>";

struct Dialect {
    recognises: fn(&Clues) -> bool,
    forced_calls: fn(&mut CallGrammar, &[Tool], bool) -> Result<String>,
    begun_call: fn(&mut CallGrammar, &[Tool]) -> Result<BegunCall>,
    /// How an answer begins that is a call without any tag.
    bare_opener: Option<&'static str>,
}

const DIALECTS: [&Dialect; 5] =
    [&plain::DIALECT, &qwen35::DIALECT, &minicpm::DIALECT, &llama3::DIALECT, &qwen3::DIALECT];

struct Tags {
    dialect: &'static Dialect,
    has_closer_token: bool,
}

pub(super) fn recognise(clues: &Clues) -> Option<Arc<dyn ChatFormat>> {
    let dialect = DIALECTS.into_iter().find(|dialect| (dialect.recognises)(clues))?;
    Some(Arc::new(Tags { dialect, has_closer_token: (clues.has_token)(END_THINK) }))
}

impl ChatFormat for Tags {
    fn markup(&self) -> Markup {
        Markup {
            marks: &[THINK, END_THINK, CALL, END_CALL, "<function", END_FUNCTION, "<param", minicpm::END_XML_PARAMETER],
            marks_may_be_spelled: true,
            // Models part their reasoning from the answer with an empty line.
            reasoning: Some(ReasoningMarkup { opener: THINK, closer: END_THINK, sequel: "", gap: 2 }),
            ..Markup::default()
        }
    }

    fn reader(&self, expected: Expected) -> Box<dyn Reader> {
        Box::new(Sections::new(expected, self.has_closer_token))
    }

    fn forced_calls(&self, grammar: &mut CallGrammar, tools: &[Tool], is_single: bool) -> Result<String> {
        (self.dialect.forced_calls)(grammar, tools, is_single)
    }

    fn begun_call(&self, grammar: &mut CallGrammar, tools: &[Tool]) -> Result<BegunCall> {
        (self.dialect.begun_call)(grammar, tools)
    }

    fn no_call(&self, _: &mut CallGrammar) -> BegunCall {
        let bare = self.dialect.bare_opener.map(|text| Trigger { text: text.into(), opens_answer: true });
        barring([CALL, FUNCTION, XML_FUNCTION].map(Trigger::anywhere).into_iter().chain(bare))
    }

    fn reads_plain_calls(&self) -> bool {
        true
    }

    fn call_as_text(&self, call: &ToolCall) -> String {
        format!("{CALL}\n{}\n{END_CALL}", super::call_as_json(call))
    }
}

/// One call, in whichever tags the model has begun it.
fn begun_in_tags(grammar: &mut CallGrammar, tools: &[Tool]) -> Result<BegunCall> {
    let (mut wrapped, mut choices) = (Vec::new(), Vec::new());
    for tool in tools {
        let tagged = if tool.is_strict { qwen35::call(grammar, tool)? } else { Some(qwen35::any_call(grammar, tool)?) };
        wrapped.extend(tagged.clone().into_iter().chain([qwen3::call(grammar, tool)?]));
        choices.extend(tagged);
    }
    // Without a rule for it, `<function=` could not go on.
    let triggers = [CALL].into_iter().chain((!choices.is_empty()).then_some(FUNCTION)).map(Trigger::anywhere).collect();
    choices.push(format!("{} \"\\n\"? ({}) \"\\n\"? {}", literal(CALL), wrapped.join(" | "), literal(END_CALL)));
    Ok((choices.join(" | "), triggers))
}

/// The NAME of `<opener=NAME>` or `<opener name="NAME">`.
fn name_in_tag(tag: &str) -> &str {
    let name = tag.strip_suffix('>').and_then(|tag| tag.split_once('=')).map_or("", |(_, name)| name);
    name.trim().trim_matches(['"', '\''])
}
