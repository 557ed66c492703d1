//! A call in Qwen3.5's tags.
//!
//! The format has no escapes, so a tag may be part of a value. And models forget closing tags, or repeat them. A call
//! therefore ends at once only with its closing tags in order; otherwise its end is chosen when the next call begins or
//! the reply ends.
//!
//! Under a grammar, a plain string or one of a list is bare text, and any other value is JSON. A tool whose parameters
//! are more than a list of properties is called as in Qwen3.

use std::collections::HashSet;
use std::ops::Range;

use serde_json::Value;

use super::call::Progress;
use super::qwen3::{self, CALL, END_CALL};
use super::{Dialect, begun_in_tags, name_in_tag};
use crate::error::Result;
use crate::text::ToolCall;
use crate::text::format::grammar::{MAX_UNORDERED, has_only, length_pattern, list, literal};
use crate::text::format::{CallGrammar, Tool, listed_properties};
use crate::text::lenient::REST;
use crate::text::output::{Schemas, Typing};

pub(super) const FUNCTION: &str = "<function=";
pub(super) const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
pub(super) const END_PARAMETER: &str = "</parameter>";
/// Text without the format's tags.
const VALUE: &str =
    r"VALUE: /(?s:.*)/ & ~/(?s:.*)(<\/(parameter|function|tool_call)>|<(parameter=|function=|tool_call>))(?s:.*)/";

pub(super) const DIALECT: Dialect = Dialect {
    recognises: |clues| clues.template.contains(PARAMETER),
    forced_calls,
    begun_call: begun_in_tags,
    bare_opener: None,
};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Call,
    Function,
    Parameter,
    EndParameter,
    EndFunction,
    EndCall,
}
use Kind::*;

const TAGS: [(&str, Kind); 6] = [
    (CALL, Call),
    (FUNCTION, Function),
    (PARAMETER, Parameter),
    (END_PARAMETER, EndParameter),
    (END_FUNCTION, EndFunction),
    (END_CALL, EndCall),
];

#[derive(Clone)]
struct Tag {
    kind: Kind,
    place: Range<usize>,
    /// Only white space parts it from the tag before.
    adjoins: bool,
    starts_line: bool,
    /// The first of the adjoining tags that it closes something with, or its own index.
    run: usize,
}

impl Tag {
    fn closes(&self) -> bool {
        matches!(self.kind, EndParameter | EndFunction | EndCall)
    }

    fn name<'a>(&self, text: &'a str) -> &'a str {
        name_in_tag(&text[self.place.clone()])
    }
}

#[derive(Clone)]
pub(super) struct TagReader {
    /// The first is the function's.
    tags: Vec<Tag>,
    /// Where the tag that is being written began.
    open: Option<usize>,
    /// Where the first character after the last tag is that is not white space.
    text_start: Option<usize>,
    /// Whether the last run of closing tags closes a value, or a call without any.
    closes_values: bool,
    /// Where the call began that ended this one.
    pub next_call: Option<usize>,
}

impl TagReader {
    /// `<function=` begins at `start`.
    pub fn new(start: usize) -> Self {
        Self { tags: Vec::new(), open: Some(start), text_start: Some(start), closes_values: false, next_call: None }
    }

    /// The function's name, if nothing but white space has followed its tag.
    pub fn lone_name<'a>(&self, text: &'a str) -> Option<&'a str> {
        (self.tags.len() == 1 && self.text_start.is_none()).then(|| self.tags[0].name(text))
    }

    /// `text` ends with `c`.
    pub fn push(&mut self, text: &str, c: char, tools: &Schemas) -> Progress {
        let at = text.len() - c.len_utf8();
        let is_first = !c.is_whitespace() && *self.text_start.get_or_insert(at) == at;
        let has_ended = match c {
            '<' | '\n' if self.tags.is_empty() => true,
            '<' | '\n' => {
                self.open = (c == '<').then_some(at);
                false
            }
            '>' => self.open.take().is_some_and(|start| self.add_tag(text, start, tools)),
            '{' if is_first => self.meets_call(text, self.tags.len() - 1),
            _ => false,
        };
        // Nothing but a tag may follow the name.
        let is_astray = self.tags.len() == 1 && self.text_start.is_some_and(|start| self.open != Some(start));
        if has_ended || is_astray { Progress::Ended } else { Progress::Open }
    }

    /// Whether this tag is a `<tool_call>` that opens the next call, given that a call's first sign follows it.
    fn meets_call(&mut self, text: &str, index: usize) -> bool {
        let tag = &self.tags[index];
        let opens = tag.kind == Call && (tag.starts_line || tag.adjoins || text[..tag.place.start].ends_with('>'));
        self.next_call = opens.then_some(tag.place.start);
        opens
    }

    /// Returns whether the call ends with it.
    fn add_tag(&mut self, text: &str, start: usize, tools: &Schemas) -> bool {
        let Some(&(_, kind)) = TAGS.iter().find(|(tag, _)| text[start..].starts_with(tag)) else { return false };
        let (index, adjoins) = (self.tags.len(), self.text_start.take() == Some(start));
        let starts_line = text[..start].trim_end_matches([' ', '\t']).ends_with('\n');
        let mut tag = Tag { kind, place: start..text.len(), adjoins, starts_line, run: index };
        match self.tags.last().filter(|_| adjoins) {
            Some(last) if last.closes() && tag.closes() => tag.run = last.run,
            _ => self.closes_values = index == 1,
        }
        self.closes_values |= kind == EndParameter;
        let is_offered = kind == Function && tools.offers(tag.name(text));
        self.tags.push(tag);
        match kind {
            Function if index == 0 => start == 0 && !is_offered,
            Function if adjoins && self.meets_call(text, index - 1) => true,
            Function if is_offered && (starts_line || adjoins) => {
                self.next_call = Some(start);
                true
            }
            EndCall => self.closes_values,
            _ => false,
        }
    }

    /// The last tag of the call.
    fn end(&self) -> Option<usize> {
        let last = self.tags.len().checked_sub(1)?;
        if self.tags[last].kind == EndCall && self.closes_values {
            return Some(last);
        }
        let runs = || self.tags.chunk_by(|a, b| a.run == b.run).filter(|run| run[0].closes());
        let has = |run: &[Tag], kind| run.iter().any(|tag| tag.kind == kind);
        let is_orderly = |run: &&[Tag]| has(run, EndFunction) && (has(run, EndParameter) || run[0].run == 1);
        // A reply that is cut short in a value is no call, so a tag in the middle of a line needs another beside it.
        let is_plausible = |run: &&[Tag]| !has(run, EndParameter) && (run[0].starts_line || run.len() > 1);
        let is_last = |run: &&[Tag]| self.tags.get(run[0].run + run.len()).is_none_or(|next| next.kind != Parameter);
        let run = runs().filter(is_last).find(is_orderly).or_else(|| runs().filter(is_last).find(is_plausible))?;
        Some(run[0].run + run.len() - 1)
    }

    /// The call and its length.
    pub fn parse(&self, text: &str, tools: &Schemas) -> Option<(ToolCall, usize)> {
        let tags = &self.tags[..=self.end()?];
        let mut typing = tools.typing(tags[0].name(text));
        let starts = parameter_starts(text, tags, &mut typing);
        if !tags[1..starts.first().copied().unwrap_or(tags.len())].iter().all(Tag::closes) {
            return None;
        }
        let ends = starts.iter().copied().skip(1).chain([tags.len()]);
        let arguments = starts
            .iter()
            .zip(ends)
            .map(|(&start, end)| Some((tags[start].name(text), value(text, &tags[start..end], tags.get(end))?)));
        let arguments: Vec<_> = arguments.collect::<Option<_>>()?;
        Some((typing.call_of_text(&arguments), tags.last()?.place.end))
    }

    /// The call so far, if a value is being written. Once a tag is out of its place, only the call's end tells more.
    pub fn parse_begun(&self, text: &str, tools: &Schemas) -> Option<ToolCall> {
        let opens = |tag: &Tag| tag.kind == Parameter && tag.adjoins;
        let (pairs, [last]) = self.tags.get(1..)?.as_chunks::<2>() else { return None };
        if !opens(last) || !pairs.iter().all(|[start, end]| opens(start) && end.kind == EndParameter) {
            return None;
        }
        let whole = pairs.iter().map(|pair| Some((pair[0].name(text), value(text, pair, None)?)));
        let mut arguments: Vec<_> = whole.collect::<Option<_>>()?;
        let may_be_tag =
            |&at: &usize| TAGS.iter().any(|(tag, _)| tag.starts_with(&text[at..]) || text[at..].starts_with(tag));
        let begun = &text[last.place.end..self.open.filter(may_be_tag).unwrap_or(text.len())];
        let begun = begun.strip_prefix("\r\n").or(begun.strip_prefix('\n')).unwrap_or(begun);
        let begun = format!("{}{REST}", begun.trim_end_matches(['\r', '\n']));
        arguments.push((last.name(text), &begun));
        Some(tools.typing(self.tags[0].name(text)).call_of_text(&arguments))
    }
}

/// The tags that open a parameter, and are not part of a value.
fn parameter_starts(text: &str, tags: &[Tag], typing: &mut Typing) -> Vec<usize> {
    let (mut is_closed, mut openers) = (true, Vec::new());
    for (index, tag) in tags.iter().enumerate().skip(1) {
        is_closed &= tag.adjoins;
        openers.extend((tag.kind == Parameter).then_some((index, is_closed)));
        is_closed = tag.kind == EndParameter || is_closed && tag.closes();
    }
    let mut given: HashSet<_> =
        openers.iter().filter(|opener| opener.1).map(|opener| tags[opener.0].name(text)).collect();
    let mut has_own_lines = false;
    openers.retain(|&(index, is_certain)| {
        // After a missing `</parameter>`, only the name and the layout tell the next parameter from text.
        let (tag, name) = (&tags[index], tags[index].name(text));
        let is_likely = if tag.starts_line { typing.may_take(name) } else { !has_own_lines && typing.declares(name) };
        let opens = is_certain || is_likely && given.insert(name);
        if opens {
            has_own_lines = text[tag.place.end..].starts_with(['\n', '\r']);
        }
        opens
    });
    openers.into_iter().map(|(index, _)| index).collect()
}

/// The value of the parameter that `tags` open, up to the `next` one or to the end of the call.
fn value<'a>(text: &'a str, tags: &[Tag], next: Option<&Tag>) -> Option<&'a str> {
    let last = tags.last()?;
    let is_closed = last.closes() && next.is_none_or(|next| next.adjoins);
    let closers = &tags[tags.iter().position(|tag| is_closed && tag.run == last.run).unwrap_or(tags.len())..];
    let is_end = |tag: &&Tag| tag.kind == EndParameter || tag.kind == EndFunction && tag.starts_line;
    // With text between its closing tag and the next parameter, it is unclear where the value ends.
    if !closers.iter().any(|tag| tag.kind == EndParameter) && tags.iter().any(|tag| tag.kind == EndParameter) {
        return None;
    }
    // So it is if a line opens a parameter that nothing closes.
    let inner = |kind| tags[1..tags.len() - closers.len()].iter().filter(move |tag| tag.kind == kind);
    if inner(Parameter).filter(|tag| tag.starts_line).count() > inner(EndParameter).count() {
        return None;
    }
    let value = &text[tags[0].place.end..closers.iter().find(is_end).or(closers.first()).or(next)?.place.start];
    match value.strip_prefix("\r\n") {
        Some(value) => Some(value.strip_suffix("\r\n").unwrap_or(value)),
        None => {
            let value = value.strip_prefix('\n').unwrap_or(value);
            Some(value.strip_suffix('\n').unwrap_or(value))
        }
    }
}

fn forced_calls(grammar: &mut CallGrammar, tools: &[Tool], is_single: bool) -> Result<String> {
    let any =
        grammar.any_of(tools, |grammar, tool| call(grammar, tool)?.map_or_else(|| qwen3::call(grammar, tool), Ok))?;
    Ok(qwen3::wrapped(&any, is_single))
}

/// A call of the tool with any parameters.
pub(super) fn any_call(grammar: &mut CallGrammar, tool: &Tool) -> Result<String> {
    let end = literal(END_FUNCTION);
    let rest = grammar.lexeme(format!("(/(?s:.*)/ & ~(/(?s:.*)/ {end} /(?s:.*)/)) {end}"))?;
    grammar.rule(format!("{} {rest}", literal(&format!("{FUNCTION}{}>", tool.name))))
}

/// `None` if tags cannot express the tool's parameters.
pub(super) fn call(grammar: &mut CallGrammar, tool: &Tool) -> Result<Option<String>> {
    let Some(properties) = listed_properties(&tool.parameters) else { return Ok(None) };
    let is_name = |name: &str| name == name.trim() && !name.contains(['<', '>', '\n', '"', '\'']);
    let names_fit = is_name(tool.name) && properties.keys().all(|key| is_name(key));
    if properties.len() > MAX_UNORDERED || !names_fit || !tool.can_be_divided() {
        return Ok(None);
    }
    let parameters = grammar.in_any_order(&tool.parameters, ("", &literal(END_FUNCTION)), |grammar, key, schema| {
        let (start, end) = (literal(&format!("{PARAMETER}{key}>\n")), literal(&format!("\n{END_PARAMETER}\n")));
        if let Some(text) = bare_text(schema, tool, 0) {
            grammar.include(VALUE);
            return Ok(format!("{start} {}", grammar.lexeme(format!("({text}) {end}"))?));
        }
        grammar.quoted.insert((tool.name.into(), key.into()));
        Ok(format!("{start} {} {end}", grammar.json(tool, schema)?))
    })?;
    grammar.rule(format!("{} {parameters}", literal(&format!("{FUNCTION}{}>\n", tool.name)))).map(Some)
}

/// The lexeme for a value that can go without quotes: a string with no rule but its length, one of a list, or null.
fn bare_text(schema: &Value, tool: &Tool, depth: usize) -> Option<String> {
    let fields = schema.as_object().filter(|_| depth < 3)?;
    let either = |choices: Vec<String>| (!choices.is_empty()).then(|| format!("({})", choices.join(" | ")));
    if let Some(referred) = tool.referred(schema) {
        return bare_text(referred, tool, depth + 1);
    }
    if let Some([first, second]) = schema["anyOf"].as_array().map(|it| &it[..]).filter(|_| has_only(fields, &["anyOf"]))
    {
        let text = if first["type"] == "null" { second } else { Some(first).filter(|_| second["type"] == "null")? };
        return either(vec![bare_text(text, tool, depth + 1)?, literal("null")]);
    }
    let types: Vec<&str> = list(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str).collect();
    if schema.get("enum").is_some() != schema.get("const").is_some() {
        let word = |value: &Value| value.as_str().filter(|word| !word.contains('<')).map(literal);
        let words = list(&schema["enum"]).chain(schema.get("const")).map(word).collect::<Option<_>>()?;
        return either(words)
            .filter(|_| has_only(fields, &["type", "enum", "const"]) && matches!(*types, [] | ["string"]));
    }
    let null = match *types {
        ["string"] => None,
        ["string", "null"] | ["null", "string"] => Some(literal("null")),
        _ => return None,
    };
    let text = length_pattern(schema).map_or("VALUE".into(), |length| format!("VALUE & {length}"));
    either(null.into_iter().chain([text]).collect()).filter(|_| has_only(fields, &["type", "minLength", "maxLength"]))
}
