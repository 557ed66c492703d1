//! Gemma 4's format. Arguments are like JSON, but keys are bare, and a string has no escapes between its two marks.
//!
//! ```text
//! <|channel>thought
//! It depends on the day.
//! <channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|><|tool_response>
//! ```
//!
//! JSON is read too, so a grammar asks for it where a value's schema is more than this syntax can be held to.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::grammar::{MAX_UNORDERED, barring, has_only, length_pattern, list, literal, repeated};
use super::{BegunCall, CallGrammar, ChatFormat, Clues, Markup, ReasoningMarkup, Tool, Trigger, listed_properties};
use crate::error::Result;
use crate::text::lenient::{self, Nesting, Parse};
use crate::text::output::{Expected, Piece, Reader, Schemas, Section, Symbol, Transcript};
use crate::text::{Chat, Mark, ToolCall, history};

const CHANNEL: &str = "<|channel>";
const END_CHANNEL: &str = "<channel|>";
const CALL: &str = "<|tool_call>";
const END_CALL: &str = "<tool_call|>";
const QUOTE: &str = "<|\"|>";
const MARKS: &[&str] = &[CHANNEL, END_CHANNEL, CALL, END_CALL, QUOTE];
const TURN: &str = "<|turn>";
const END_TURN: &str = "<turn|>";
/// The channel's name, which is no part of the reasoning.
const LABEL: &str = "thought\n";

struct Gemma4;

pub(super) fn recognise(clues: &Clues) -> Option<Arc<dyn ChatFormat>> {
    (clues.template.contains(TURN) && MARKS.iter().all(|mark| (clues.has_token)(mark))).then(|| Arc::new(Gemma4) as _)
}

impl ChatFormat for Gemma4 {
    fn markup(&self) -> Markup {
        Markup {
            marks: MARKS,
            reasoning: Some(ReasoningMarkup { opener: "<|channel>thought\n", closer: END_CHANNEL, sequel: "", gap: 0 }),
            // After its calls, the model goes on to ask for their results.
            end_tokens: &[END_TURN, "<|tool_response>", "<eos>"],
            turn_openers: &[TURN],
            ..Markup::default()
        }
    }

    fn reader(&self, Expected { start, tools, .. }: Expected) -> Box<dyn Reader> {
        Box::new(GemmaReader { transcript: Transcript::new(start), tools, label: None, call: None })
    }

    fn forced_calls(&self, grammar: &mut CallGrammar, tools: &[Tool], is_single: bool) -> Result<String> {
        let call = grammar.any_of(tools, |grammar, tool| {
            let arguments = Values { tool, rules: HashMap::new() }.arguments(grammar)?;
            Ok(format!("{} {arguments}", literal(&format!("call:{}", tool.name))))
        })?;
        Ok(repeated(&format!("{} {call} {}", grammar.phrase(CALL), grammar.phrase(END_CALL)), "", is_single))
    }

    fn begun_call(&self, grammar: &mut CallGrammar, tools: &[Tool]) -> Result<BegunCall> {
        Ok((self.forced_calls(grammar, tools, true)?, vec![Trigger::anywhere(CALL)]))
    }

    fn no_call(&self, _: &mut CallGrammar) -> BegunCall {
        barring([Trigger::anywhere(CALL)])
    }

    fn adapt(&self, chat: &mut Chat) {
        history::complete_tools(&mut chat.tools);
        history::stray_results_to_user(&mut chat.messages);
        // The template finds a result's tool by the id, which it does not show.
        history::number_calls(&mut chat.messages, |_| false);
    }

    /// After the results of a turn that also had text, the template closes the model's turn and opens no other.
    fn finish_prompt(&self, prompt: &mut String, chat: &Chat) {
        let end = format!("{END_TURN}\n");
        let unopened = prompt.match_indices(&end).map(|(at, _)| at + end.len()).filter(|&at| match &prompt[at..] {
            "" => !chat.continues,
            rest => !rest.starts_with(TURN),
        });
        for at in unopened.collect::<Vec<_>>().into_iter().rev() {
            prompt.insert_str(at, &format!("{TURN}model\n"));
        }
    }
}

#[derive(Clone)]
struct GemmaReader {
    transcript: Transcript,
    tools: Option<Arc<Schemas>>,
    /// The start of the reasoning, while it may be the [`LABEL`].
    label: Option<String>,
    /// What has come since `<|tool_call>`, that mark included.
    call: Option<Vec<Symbol>>,
}

impl GemmaReader {
    fn end_label(&mut self) {
        let Some(label) = self.label.take() else { return };
        let rest = label.strip_prefix(LABEL.trim_end()).map_or(&*label, str::trim_start);
        rest.chars().for_each(|c| self.transcript.write(Symbol::Char(c)));
    }

    fn end_call(&mut self) {
        if let Some((symbols, tools)) = self.call.take().zip(self.tools.as_ref()) {
            self.transcript.write_calls(parse_call(&symbols, tools, lenient::parse).map(|call| vec![call]), &symbols);
        }
    }
}

impl Reader for GemmaReader {
    fn takes(&self, mark: Mark) -> bool {
        self.tools.is_some() || matches!(mark.name, CHANNEL | END_CHANNEL)
    }

    fn push(&mut self, symbol: Symbol) {
        match (symbol, &mut self.label, &mut self.call) {
            (Symbol::Mark(Mark { name: name @ (CHANNEL | END_CHANNEL | CALL), .. }), ..) => {
                self.finish();
                // A call also ends the reasoning.
                self.transcript.enter(if name == CHANNEL { Section::Reasoning } else { Section::Answer });
                (self.label, self.call) = ((name == CHANNEL).then(String::new), (name == CALL).then(|| vec![symbol]));
            }
            (_, Some(label), _) => {
                *label += &Symbol::spell(&[symbol]);
                if label.len() >= LABEL.len() || !LABEL.starts_with(&**label) {
                    self.end_label();
                }
            }
            (_, _, Some(call)) => {
                call.push(symbol);
                if symbol.is_mark(END_CALL) {
                    self.end_call();
                }
            }
            // The template puts a newline before the end of reasoning.
            (Symbol::Char('\n'), ..) if self.transcript.is_reasoning() => self.transcript.write_if_more_follows("\n"),
            _ => self.transcript.write(symbol),
        }
    }

    fn finish(&mut self) {
        self.end_label();
        self.end_call();
    }

    fn is_reasoning(&self) -> bool {
        self.transcript.is_reasoning()
    }

    fn call_length(&self) -> usize {
        self.call.as_ref().map_or(0, Vec::len)
    }

    fn begun_call(&self, tools: &Schemas) -> Option<ToolCall> {
        parse_call(self.call.as_ref()?, tools, lenient::parse_begun)
    }

    fn pieces(&mut self) -> &mut Vec<Piece> {
        &mut self.transcript.pieces
    }
}

fn parse_call(symbols: &[Symbol], tools: &Schemas, parse: Parse) -> Option<ToolCall> {
    let inner = &symbols[1..symbols.len() - usize::from(symbols.last()?.is_mark(END_CALL))];
    let (head, arguments) = inner.split_at(inner.iter().position(|&symbol| symbol == Symbol::Char('{'))?);
    let head = Symbol::spell(head);
    let name = Some(head.trim().strip_prefix("call:")?.trim()).filter(|name| !name.is_empty())?;
    let Value::Object(arguments) = parse(&as_json(arguments)?)? else { return None };
    Some(tools.typing(name).call_of_json(arguments))
}

/// Puts strings and bare keys in JSON's quotes. A string that is not closed stays open.
fn as_json(symbols: &[Symbol]) -> Option<String> {
    let (mut json, mut brackets, mut strings) = (String::new(), Vec::new(), Nesting::default());
    let (mut parts, mut awaits_key) = (symbols.split(|symbol| symbol.is_mark(QUOTE)).map(Symbol::spell), false);
    loop {
        let Some(part) = parts.next() else { return json.strip_suffix('"').map(Into::into) };
        let mut rest = &*part;
        while let Some(c) = rest.chars().next() {
            if awaits_key && !c.is_whitespace() && !matches!(c, '"' | '\'' | '}') {
                let (key, after) = rest.split_at(rest.find(':')?);
                json += &literal(key.trim_end());
                (rest, awaits_key) = (after, false);
                continue;
            }
            strings.push(c);
            match c {
                _ if strings.is_in_string() => {}
                '{' | '[' => brackets.push(c),
                '}' | ']' => drop(brackets.pop()),
                _ => {}
            }
            if !c.is_whitespace() {
                awaits_key = matches!(c, '{' | ',') && brackets.last() == Some(&'{') && !strings.is_in_string();
            }
            json.push(c);
            rest = &rest[c.len_utf8()..];
        }
        let Some(string) = parts.next() else { return Some(json) };
        json += &literal(&string);
        awaits_key = false;
    }
}

/// Any value. `QUOTE` stands for that mark.
const ANY: &str = r#"any_value: any_string | any_object | any_array | SCALAR
any_string: QUOTE /(?s:.+)/? QUOTE
any_object: "{" (any_pair ("," any_pair)*)? "}"
any_pair: (/[^\x00-\x20:,{}\[\]"'\x7f-\u{10ffff}]+/ | any_string) ":" any_value
any_array: "[" (any_value ("," any_value)*)? "]"
SCALAR: /true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?/"#;

/// Writes the grammar of one tool's arguments.
struct Values<'a> {
    tool: &'a Tool<'a>,
    /// The rule for each reference, which may be to a schema that holds it.
    rules: HashMap<String, String>,
}

impl Values<'_> {
    fn arguments(&mut self, grammar: &mut CallGrammar) -> Result<String> {
        grammar.include(&ANY.replace("QUOTE", &grammar.phrase(QUOTE)));
        let own = if self.tool.can_be_divided() { self.object(grammar, &self.tool.parameters)? } else { None };
        own.map_or_else(|| grammar.arguments(self.tool), Ok)
    }

    fn value(&mut self, grammar: &mut CallGrammar, schema: &Value) -> Result<String> {
        match self.own_syntax(grammar, schema)? {
            Some(value) => grammar.rule(value),
            None => grammar.json(self.tool, schema),
        }
    }

    /// `None` if only JSON can be held to the schema.
    fn own_syntax(&mut self, grammar: &mut CallGrammar, schema: &Value) -> Result<Option<String>> {
        let is_only = |keywords: &[&str]| schema.as_object().is_some_and(|fields| has_only(fields, keywords));
        let either = |choices: Vec<String>| (!choices.is_empty()).then(|| choices.join(" | "));
        let types: Vec<&str> = list(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str).collect();
        let quote = grammar.phrase(QUOTE);
        if let Some(referred) = self.tool.referred(schema) {
            return self.reference(grammar, schema["$ref"].to_string(), referred).map(Some);
        }
        Ok(match *types {
            _ if *schema == true || is_only(&[]) => Some("any_value".into()),
            _ if is_only(&["anyOf"]) => {
                either(list(&schema["anyOf"]).map(|choice| self.value(grammar, choice)).collect::<Result<_>>()?)
            }
            _ if schema.get("enum").is_some() || schema.get("const").is_some() => {
                let allows = |name| types.is_empty() || types.contains(&name);
                let word = |value: &Value| match value {
                    Value::String(word) if allows("string") => Some(format!("{quote} {} {quote}", literal(word))),
                    Value::Null if allows("null") => Some(literal("null")),
                    _ => None,
                };
                let words = list(&schema["enum"]).chain(schema.get("const")).map(word).collect::<Option<_>>();
                words.and_then(either).filter(|_| is_only(&["type", "enum"]) || is_only(&["type", "const"]))
            }
            [_, _, ..] => {
                let of_type = |name: &&str| {
                    let mut schema = schema.clone();
                    schema["type"] = (*name).into();
                    self.value(grammar, &schema)
                };
                either(types.iter().map(of_type).collect::<Result<_>>()?)
            }
            ["null"] if is_only(&["type", "properties", "required", "additionalProperties", "items"]) => {
                Some(literal("null"))
            }
            ["string"] if is_only(&["type", "minLength", "maxLength"]) => {
                Some(length_pattern(schema).map_or("any_string".into(), |text| format!("{quote} {text} {quote}")))
            }
            ["array"] if is_only(&["type", "items", "minItems", "maxItems"]) => self.array(grammar, schema)?,
            ["object"] => self.object(grammar, schema)?,
            [] if schema.get("properties").is_some() => self.object(grammar, schema)?,
            _ => None,
        })
    }

    fn reference(&mut self, grammar: &mut CallGrammar, target: String, referred: &Value) -> Result<String> {
        if let Some(rule) = self.rules.get(&target) {
            return Ok(rule.clone());
        }
        grammar.recursive_rule(|grammar, name| {
            self.rules.insert(target, name.into());
            self.value(grammar, referred)
        })
    }

    fn array(&mut self, grammar: &mut CallGrammar, schema: &Value) -> Result<Option<String>> {
        let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        let items = schema.get("items").unwrap_or(&Value::Bool(true));
        if items.is_array() || *items == false || most.is_some_and(|most| most < least.max(1)) {
            return Ok(None);
        }
        let item = self.value(grammar, items)?;
        let more = match (least.saturating_sub(1), most) {
            (_, Some(1)) => String::new(),
            (least, most) => {
                format!("(\",\" {item}){{{least},{}}}", most.map_or(String::new(), |it| (it - 1).to_string()))
            }
        };
        Ok(Some(format!("\"[\" ({item} {more}){} \"]\"", if least == 0 { "?" } else { "" })))
    }

    fn object(&mut self, grammar: &mut CallGrammar, schema: &Value) -> Result<Option<String>> {
        let lists_nothing = schema["properties"].as_object().is_none_or(|all| all.is_empty());
        let is_open = schema.get("additionalProperties").is_none_or(|others| others == true);
        let keywords = ["type", "properties", "additionalProperties"];
        if lists_nothing && is_open && schema.as_object().is_some_and(|fields| has_only(fields, &keywords)) {
            return Ok(Some("any_object".into()));
        }
        if listed_properties(schema).is_none_or(|properties| properties.len() > MAX_UNORDERED) {
            return Ok(None);
        }
        let properties = grammar.in_any_order(schema, ("\",\"", "\"}\""), |grammar, key, schema| {
            let is_bare = !key.is_empty() && key.chars().all(|c| c.is_alphanumeric() || "_-.$".contains(c));
            let quote = if is_bare { String::new() } else { grammar.phrase(QUOTE) };
            Ok(format!("{quote} {} {quote} \":\" {}", literal(key), self.value(grammar, schema)?))
        })?;
        Ok(Some(format!("\"{{\" {properties}")))
    }
}
