//! Harmony, the format of gpt-oss. A reply is a row of messages, and the header of each says what it is.
//!
//! ```text
//! <|channel|>analysis<|message|>It depends on the day.<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>
//! <|start|>assistant<|channel|>final<|message|>It is cold.<|return|>
//! ```
//!
//! The prompt ends with `<|start|>assistant`. The recipient may also follow that role, and a call ends the reply.

use std::sync::Arc;

use serde_json::Value;

use super::grammar::literal;
use super::{BegunCall, CallGrammar, ChatFormat, Clues, Markup, ReasoningMarkup, Tool, Trigger};
use crate::error::Result;
use crate::text::lenient::{self, Nesting, Parse};
use crate::text::output::{Expected, Piece, Reader, Schemas, Section, Symbol, Transcript};
use crate::text::template::{EFFORT, THINKING};
use crate::text::{Chat, Mark, ToolCall, history};

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
const MARKS: &[&str] = &[START, CHANNEL, CONSTRAIN, MESSAGE, END];
const TO: &str = "to=";
const NAMESPACE: &str = "functions.";
/// The ways to begin a recipient at which a grammar takes over, beside [`TO`] at the very start.
const AFTER_CHANNEL: [&str; 2] = ["<|channel|>commentary to=", "<|channel|>analysis to="];
const AFTER_ROLE: &str = "<|start|>assistant to=";
/// The most characters that are held back to see whether a reply opens with a recipient.
const MAX_LEAD: usize = 16;

struct Harmony;

pub(super) fn recognise(clues: &Clues) -> Option<Arc<dyn ChatFormat>> {
    let is_mentioned = [START, CHANNEL, MESSAGE].iter().all(|mark| clues.template.contains(mark));
    (is_mentioned && MARKS.iter().all(|mark| (clues.has_token)(mark))).then(|| Arc::new(Harmony) as _)
}

impl ChatFormat for Harmony {
    fn markup(&self) -> Markup {
        let (opener, sequel) = ("<|channel|>analysis<|message|>", "<|start|>assistant");
        Markup {
            marks: MARKS,
            reasoning: Some(ReasoningMarkup { opener, closer: END, sequel, gap: 0 }),
            answer_opener: "<|channel|>final<|message|>",
            end_tokens: &["<|return|>", "<|call|>"],
            turn_openers: &[START],
            ..Markup::default()
        }
    }

    fn reader(&self, Expected { start, tools, .. }: Expected) -> Box<dyn Reader> {
        let state = if start == Section::Undecided { State::Header(Vec::new()) } else { State::Body };
        Box::new(HarmonyReader { transcript: Transcript::new(start), tools, state, has_written: [false; 2] })
    }

    fn forced_calls(&self, grammar: &mut CallGrammar, tools: &[Tool], _: bool) -> Result<String> {
        let (call, _) = addressed_calls(grammar, tools)?;
        Ok(format!("{} {call}", grammar.phrase(AFTER_CHANNEL[0])))
    }

    fn begun_call(&self, grammar: &mut CallGrammar, tools: &[Tool]) -> Result<BegunCall> {
        let (after_channel, after_role) = addressed_calls(grammar, tools)?;
        let choices = AFTER_CHANNEL
            .map(|it| (it, &after_channel))
            .into_iter()
            .chain([AFTER_ROLE, TO].map(|it| (it, &after_role)));
        let (calls, triggers): (Vec<_>, _) = choices
            .map(|(text, call)| {
                (format!("{} {call}", grammar.phrase(text)), Trigger { text: text.into(), opens_answer: text == TO })
            })
            .unzip();
        Ok((calls.join(" | "), triggers))
    }

    /// Calls go to the channel `commentary`, so the model is turned away before it has chosen that.
    fn no_call(&self, grammar: &mut CallGrammar) -> BegunCall {
        let header = format!("{} (\"final\" | \"analysis\") {}", grammar.phrase(CHANNEL), grammar.phrase(MESSAGE));
        let recipient = Trigger { text: TO.into(), opens_answer: true };
        (header, vec![Trigger::anywhere(CHANNEL), Trigger::anywhere(AFTER_ROLE), recipient])
    }

    fn adapt(&self, chat: &mut Chat) {
        history::complete_tools(&mut chat.tools);
        chat.tools.iter_mut().for_each(spell_defaults);
        // The template shows only a turn's first call, and refuses both text and reasoning beside one.
        chat.messages = history::one_call_a_turn(&chat.messages);
        for turn in chat.messages.iter_mut().filter(|turn| !turn.tool_calls.is_empty() && !turn.content.is_empty()) {
            if let Some(reasoning) = turn.reasoning.take().filter(|reasoning| !reasoning.is_empty()) {
                turn.content = format!("{reasoning}\n\n{}", turn.content);
            }
        }
        // The template writes any level, but the model knows three, and always reasons.
        let arguments = &mut chat.template_args;
        let nearest = match arguments.get(EFFORT).and_then(Value::as_str) {
            Some("none" | "minimal") => "low",
            Some("xhigh" | "max") => "high",
            None if arguments.get(THINKING).is_some_and(|thinks| thinks == false) => "low",
            _ => return,
        };
        arguments.insert(EFFORT.into(), nearest.into());
    }

    fn add_reasoning(&self, message: &mut Value, reasoning: &str) {
        if !reasoning.is_empty() {
            message["thinking"] = reasoning.into();
        }
    }
}

/// The template joins the default of a choice to a string, which fails for a number.
fn spell_defaults(tool: &mut Value) {
    let properties = tool.pointer_mut("/function/parameters/properties").and_then(Value::as_object_mut);
    for schema in properties.into_iter().flat_map(|all| all.values_mut()) {
        let is_choice = schema.get("enum").or(schema.get("oneOf")).is_some();
        if let Some(default) = schema.get_mut("default").filter(|default| is_choice && !default.is_string()) {
            *default = default.to_string().into();
        }
    }
}

/// The rest of a call after `to=`: where that follows the channel, and where it follows the role.
fn addressed_calls(grammar: &mut CallGrammar, tools: &[Tool]) -> Result<(String, String)> {
    let [channel, constrain, message] = [CHANNEL, CONSTRAIN, MESSAGE].map(|mark| grammar.phrase(mark));
    let (mut after_channel, mut after_role) = (Vec::new(), Vec::new());
    for tool in tools {
        let (name, arguments) = (literal(&format!("{NAMESPACE}{}", tool.name)), grammar.arguments(tool)?);
        let rest = grammar.rule(format!("(\" \"? {constrain} \"json\" | \" json\")? {message} {arguments}"))?;
        after_channel.push(format!("{name} {rest}"));
        after_role.push(format!("{name} {channel} (\"commentary\" | \"analysis\") {rest}"));
    }
    Ok((grammar.rule(after_channel.join(" | "))?, grammar.rule(after_role.join(" | "))?))
}

#[derive(Clone)]
enum State {
    Header(Vec<Symbol>),
    Body,
    /// A message to a tool, from the start of its header, which has so many symbols.
    Call(Vec<Symbol>, usize, Nesting),
}

#[derive(Clone)]
struct HarmonyReader {
    transcript: Transcript,
    tools: Option<Arc<Schemas>>,
    state: State,
    /// Whether an earlier message had text: of the answer, and of reasoning.
    has_written: [bool; 2],
}

/// The parts of a header, each but perhaps the first with the mark that opens it.
fn fields(header: &[Symbol]) -> impl Iterator<Item = &[Symbol]> {
    header.chunk_by(|_, next| matches!(next, Symbol::Char(_)))
}

/// The text after `to=`, and whether it was begun in a way at which a grammar takes over.
fn recipient(header: &[Symbol]) -> Option<(String, bool)> {
    fields(header).find_map(|field| {
        let text = Symbol::spell(field);
        let (before, name) = text.split_at(text.find(TO)? + TO.len());
        let is_bound = match field[0] {
            Symbol::Mark(_) => AFTER_CHANNEL.contains(&before) || before == AFTER_ROLE,
            Symbol::Char(_) => before.trim_ascii_start() == TO,
        };
        (name.trim() != "assistant").then(|| (name.trim().into(), is_bound))
    })
}

/// A model that has left the format writes no header at all, and its text is the answer.
fn is_plain_text(header: &[Symbol]) -> bool {
    let first = header.iter().take(MAX_LEAD).take_while(|symbol| matches!(symbol, Symbol::Char(_)));
    let start = Symbol::spell(&first.copied().collect::<Vec<_>>());
    let word = start.trim_start();
    !word.starts_with(TO) && (!TO.starts_with(word) || start.len() >= MAX_LEAD)
}

/// What a model has written in a header that it never closed, after the role or the channel.
fn text_in_header(header: &[Symbol]) -> String {
    match fields(header).last().unwrap_or_default() {
        [first, rest @ ..] if first.is_mark(END) => Symbol::spell(rest).trim_start().into(),
        [Symbol::Mark(_), rest @ ..] => {
            Symbol::spell(rest).trim_start().split_once(char::is_whitespace).map_or("", |(_, text)| text).into()
        }
        text => Symbol::spell(text).trim_start().into(),
    }
}

fn parse_call(header: &[Symbol], body: &[Symbol], tools: &Schemas, parse: Parse) -> Option<ToolCall> {
    let (recipient, is_bound) = recipient(header)?;
    let name = recipient.strip_prefix(NAMESPACE).unwrap_or(&recipient);
    // The content's type may follow the name.
    let offered = [name, name.trim_end_matches(" json")].into_iter().find(|name| tools.offers(name));
    let counts = |name: &&str| tools.allows(name) && (is_bound || !tools.is_enforced(name));
    let name = offered.or(name.split_whitespace().next()).filter(counts)?;
    let Value::Object(arguments) = parse(&Symbol::spell(body))? else { return None };
    Some(tools.typing(name).call_of_json(arguments))
}

impl HarmonyReader {
    fn begin_body(&mut self, header: Vec<Symbol>) {
        if recipient(&header).is_some() {
            self.transcript.enter(Section::Answer);
            let length = header.len();
            self.state = State::Call(header, length, Nesting::default());
            return;
        }
        let channel = fields(&header).filter(|field| field[0].is_mark(CHANNEL)).last();
        let is_reasoning = channel.is_some_and(|field| Symbol::spell(&field[1..]).trim_start().starts_with("analysis"));
        self.transcript.enter(if is_reasoning { Section::Reasoning } else { Section::Answer });
        if self.has_written[usize::from(is_reasoning)] {
            self.transcript.write_if_more_follows("\n\n");
        }
    }

    fn write(&mut self, symbol: Symbol) {
        self.has_written[usize::from(self.transcript.is_reasoning())] = true;
        self.transcript.write(symbol);
    }
}

impl Reader for HarmonyReader {
    fn push(&mut self, symbol: Symbol) {
        let mark = if let Symbol::Mark(Mark { name, .. }) = symbol { name } else { "" };
        match (&mut self.state, mark) {
            (State::Header(_), START | END) | (State::Body | State::Call(..), START | END | CHANNEL) => {
                self.finish();
                self.transcript.enter(Section::Answer);
                self.state = State::Header(vec![symbol]);
            }
            (State::Header(header), _) => {
                header.push(symbol);
                if mark == MESSAGE || is_plain_text(header) {
                    let header = std::mem::take(header);
                    self.state = State::Body;
                    match mark {
                        MESSAGE => self.begin_body(header),
                        _ => header.into_iter().for_each(|symbol| self.write(symbol)),
                    }
                }
            }
            (State::Body, _) => self.write(symbol),
            (State::Call(symbols, _, nesting), _) => {
                symbols.push(symbol);
                if matches!(symbol, Symbol::Char(c) if nesting.push(c)) {
                    self.finish();
                }
            }
        }
    }

    fn finish(&mut self) {
        let (symbols, header) = match std::mem::replace(&mut self.state, State::Body) {
            State::Call(symbols, header, _) => (symbols, header),
            State::Header(header) if recipient(&header).is_some() => (header, 0),
            State::Header(header) => return text_in_header(&header).chars().for_each(|c| self.write(Symbol::Char(c))),
            State::Body => return,
        };
        let call = self
            .tools
            .as_ref()
            .and_then(|tools| parse_call(&symbols[..header], &symbols[header..], tools, lenient::parse));
        // gpt-oss was trained with tools of its own, such as `python`. A message to one of those is no answer.
        if call.is_none() && recipient(&symbols[..header]).is_some_and(|(name, _)| !name.starts_with(NAMESPACE)) {
            self.transcript.enter(Section::Reasoning);
            symbols[header..].iter().for_each(|&symbol| self.write(symbol));
            return self.transcript.enter(Section::Answer);
        }
        self.transcript.write_calls(call.map(|call| vec![call]), &symbols);
    }

    fn is_reasoning(&self) -> bool {
        self.transcript.is_reasoning()
    }

    fn call_length(&self) -> usize {
        if let State::Call(symbols, ..) = &self.state { symbols.len() } else { 0 }
    }

    fn begun_call(&self, tools: &Schemas) -> Option<ToolCall> {
        let State::Call(symbols, header, _) = &self.state else { return None };
        parse_call(&symbols[..*header], &symbols[*header..], tools, lenient::parse_begun)
    }

    fn pieces(&mut self) -> &mut Vec<Piece> {
        &mut self.transcript.pieces
    }
}
