//! A call in MiniCPM5's XML, where a value that could be taken for markup stands in a CDATA section.

use std::ops::Range;

use super::call::Progress;
use super::qwen35::END_FUNCTION;
use super::{Dialect, begun_in_tags, name_in_tag, qwen3};
use crate::error::{Result, ensure};
use crate::text::ToolCall;
use crate::text::format::grammar::literal;
use crate::text::format::{BegunCall, CallGrammar, Tool, Trigger};
use crate::text::lenient::REST;
use crate::text::output::Schemas;

/// No grammar follows the XML, so a forced call is written as Qwen3's.
pub(super) const DIALECT: Dialect = Dialect {
    recognises: |clues| clues.template.contains(XML_FUNCTION),
    forced_calls: qwen3::forced_calls,
    begun_call,
    bare_opener: None,
};

pub(super) const XML_FUNCTION: &str = "<function name=";
const XML_PARAMETER: &str = "<param name=";
pub(super) const END_XML_PARAMETER: &str = "</param>";
const CDATA: &str = "<![CDATA[";
const END_CDATA: &str = "]]>";

#[derive(Clone)]
enum State {
    /// In the tag that opens the function or a parameter.
    Opener,
    Between,
    Value,
    Complete,
}

#[derive(Clone)]
pub(super) struct XmlReader {
    state: State,
    /// Where the tag or the value began that is being written.
    start: usize,
    /// The function's tag, and then each parameter's.
    openers: Vec<Range<usize>>,
    values: Vec<Range<usize>>,
}

impl XmlReader {
    /// `<function name=` begins at `start`.
    pub fn new(start: usize) -> Self {
        Self { state: State::Opener, start, openers: Vec::new(), values: Vec::new() }
    }

    /// `text` ends with `c`.
    pub fn push(&mut self, text: &str, c: char, tools: &Schemas) -> Progress {
        let part = &text[self.start..];
        match self.state {
            State::Opener if c == '>' => {
                if self.start == 0 && !tools.offers(name_in_tag(part)) {
                    return Progress::Ended;
                }
                self.state = if self.openers.is_empty() { State::Between } else { State::Value };
                self.openers.push(self.start..text.len());
                self.start = text.len();
            }
            State::Opener if !matches!(c, '<' | '\n') => {}
            State::Between if part.trim().is_empty() => self.start = text.len(),
            State::Between if part == XML_PARAMETER => self.state = State::Opener,
            State::Between if part == END_FUNCTION => {
                self.state = State::Complete;
                return Progress::Ended;
            }
            State::Between if XML_PARAMETER.starts_with(part) || END_FUNCTION.starts_with(part) => {}
            State::Value => match part.strip_suffix(END_XML_PARAMETER) {
                Some(value) if !opens_cdata(value) || value.trim_end().ends_with(END_CDATA) => {
                    self.values.push(self.start..self.start + value.len());
                    (self.state, self.start) = (State::Between, text.len());
                }
                _ if part.ends_with(END_FUNCTION) && !opens_cdata(part) => return Progress::Ended,
                _ => {}
            },
            _ => return Progress::Ended,
        }
        Progress::Open
    }

    pub fn parse(&self, text: &str, tools: &Schemas) -> Option<ToolCall> {
        matches!(self.state, State::Complete).then(|| self.call(text, None, tools))
    }

    /// The call so far, if a value is being written.
    pub fn parse_begun(&self, text: &str, tools: &Schemas) -> Option<ToolCall> {
        let part = matches!(self.state, State::Value).then(|| &text[self.start..])?;
        let closer = part.rfind('<').filter(|&at| END_XML_PARAMETER.starts_with(&part[at..]));
        let part = &part[..closer.unwrap_or(part.len())];
        let begun = match part.trim_start().strip_prefix(CDATA) {
            Some(inner) => inner.trim_end().trim_end_matches([']', '>']),
            None if CDATA.starts_with(part.trim_start()) => "",
            None => part,
        };
        Some(self.call(text, Some(&format!("{begun}{REST}")), tools))
    }

    fn call(&self, text: &str, begun: Option<&str>, tools: &Schemas) -> ToolCall {
        let mut names = self.openers.iter().map(|tag| name_in_tag(&text[tag.clone()]));
        let function = names.next().unwrap_or_default();
        let values = self.values.iter().map(|value| &text[value.clone()]).map(|value| {
            value.trim().strip_prefix(CDATA).and_then(|inner| inner.strip_suffix(END_CDATA)).unwrap_or(value)
        });
        tools.typing(function).call_of_text(&names.zip(values.chain(begun)).collect::<Vec<_>>())
    }
}

/// Only the function's name is enforced.
fn begun_call(grammar: &mut CallGrammar, tools: &[Tool]) -> Result<BegunCall> {
    ensure!(
        !tools.iter().any(|tool| tool.is_strict),
        InvalidInput,
        "a tool cannot be `strict` in this chat template's format of calls, unless `tool_choice` forces a call"
    );
    let (tagged, mut triggers) = begun_in_tags(grammar, tools)?;
    triggers.push(Trigger::anywhere(XML_FUNCTION));
    let opener = grammar.any_of(tools, |_, tool| Ok(literal(&format!("{XML_FUNCTION}\"{}\"", tool.name))))?;
    Ok((format!("{tagged} | {opener}"), triggers))
}

fn opens_cdata(value: &str) -> bool {
    value.strip_prefix('\n').unwrap_or(value).starts_with(CDATA)
}
