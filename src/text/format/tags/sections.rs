//! Sorts a reply into reasoning, answer and tool calls. The newlines that frame a tag are dropped with it.
//!
//! Markup in Markdown's code is text, but only if that code closes. Until that is known, it is held as a [`Quote`].

use std::mem::take;
use std::sync::Arc;

use super::call::{CallReader, Progress, Reading};
use super::code::{Code, Ending};
use super::minicpm::XML_FUNCTION;
use super::qwen3::{CALL, END_CALL};
use super::qwen35::{END_FUNCTION, END_PARAMETER, FUNCTION};
use super::{END_THINK, THINK};
use crate::text::output::{Expected, Piece, Reader, Schemas, Section, Symbol};
use crate::text::{Mark, ToolCall};

const OBJECT: &str = "{";
/// What is left of a call once it has been read, or is written once too often, or parts it from the next.
const LEFTOVERS: [&str; 5] = [END_CALL, END_FUNCTION, END_PARAMETER, "}", ";"];
/// The text after a stray opener is read twice, so this keeps the work linear. Beyond it, code quotes nothing.
const MAX_STRAYS: usize = 16;

/// The text from the first markup in code that is still open.
#[derive(Clone, Default)]
struct Quote {
    text: String,
    /// A fence with `</think>` in it may only seem closed, by the answer's first fence. So such a quote is held until
    /// another `</think>` comes, or the reply ends with its fences paired.
    has_fenced_end: bool,
    has_closed: bool,
}

#[derive(Clone)]
pub(super) struct Sections {
    pieces: Vec<Piece>,
    section: Section,
    /// A grammar takes over at the token `</think>` if there is one, quoted or not, and never at its spelling.
    awaits_closer_token: bool,
    tools: Option<Arc<Schemas>>,
    /// Calls in the reasoning. The model may yet think better of them, so they count only if it never closes.
    considered: Vec<ToolCall>,
    /// Held back, in this order, until it is known whether they are markup: the text of considered calls, and so on.
    calls_text: String,
    newlines: usize,
    tag: String,
    call: Option<CallReader>,
    after_tag: bool,
    after_call: bool,
    has_answer: bool,
    code: Code,
    quote: Option<Quote>,
    strays_left: usize,
}

impl Sections {
    pub fn new(Expected { start: section, tools, has_form }: Expected, has_closer_token: bool) -> Self {
        Self {
            pieces: Vec::new(),
            section,
            awaits_closer_token: has_form && has_closer_token,
            tools,
            considered: Vec::new(),
            calls_text: String::new(),
            newlines: 0,
            tag: String::new(),
            call: None,
            after_tag: section == Section::Reasoning,
            after_call: false,
            has_answer: false,
            code: Code::default(),
            quote: None,
            strays_left: if has_form { 0 } else { MAX_STRAYS },
        }
    }

    fn push_char(&mut self, c: char) {
        self.feed(c, self.tools.is_some());
    }

    /// Decides what is held as if the reply ended here.
    fn settle(&mut self) {
        while self.call.is_some() || self.quote.is_some() {
            if self.call.is_some() {
                self.end_call();
                continue;
            }
            let has_closed = self.code.push('\n') == Some(Ending::Closed);
            if (has_closed || self.quote.as_ref().is_some_and(|quote| quote.has_closed)) && !self.code.is_in_fence() {
                self.accept_quote();
            } else {
                self.reject_quote();
            }
        }
    }

    fn feed(&mut self, c: char, calls_allowed: bool) {
        match self.call.as_mut().zip(self.tools.as_ref()).map(|(call, tools)| call.push(c, tools)) {
            None => {}
            Some(Progress::Open) => return,
            Some(Progress::Ended) => return self.end_call(),
        }
        match self.code.push(c).zip(self.quote.as_mut()) {
            Some((Ending::Closed, quote)) if quote.has_fenced_end => quote.has_closed = true,
            Some((Ending::Closed, _)) => self.accept_quote(),
            Some((Ending::StraySpan, Quote { has_closed: true, .. })) | None => {}
            Some((Ending::StraySpan | Ending::StrayFence, _)) => {
                self.reject_quote();
                return self.feed(c, calls_allowed);
            }
        }
        self.scan(c, calls_allowed);
    }

    /// The quote that markup at this place belongs to, if it may be quoted.
    fn open_quote(&mut self) -> Option<&mut Quote> {
        if self.code.is_open() && self.strays_left > 0 {
            self.quote.get_or_insert_default();
        }
        self.quote.as_mut()
    }

    fn quotes_end_of_reasoning(&mut self) -> bool {
        if self.quote.as_ref().is_some_and(|quote| quote.has_closed) {
            self.accept_quote();
        }
        let is_fenced = self.code.is_in_fence();
        self.open_quote().map(|quote| quote.has_fenced_end |= is_fenced).is_some()
    }

    fn accept_quote(&mut self) {
        let quote = self.quote.take().unwrap_or_default();
        self.emit(quote.text);
    }

    /// The code never closed, so its markup was meant.
    fn reject_quote(&mut self) {
        self.release();
        let quote = self.quote.take().unwrap_or_default();
        (self.code, self.strays_left) = (Code::default(), self.strays_left - 1);
        quote.text.chars().for_each(|c| self.push_char(c));
    }

    fn scan(&mut self, c: char, calls_allowed: bool) {
        if self.after_tag && (c == '\n' || self.after_call && c.is_whitespace()) {
            return self.pass_over(c.encode_utf8(&mut [0; 4]));
        }
        self.after_tag = false;
        let may_close = match self.section {
            Section::Reasoning => !self.awaits_closer_token,
            // A model that has answered at once may still close its reasoning after a call.
            Section::Undecided | Section::Answer => self.after_call,
        };
        let section_tags =
            (self.section == Section::Undecided).then_some(THINK).into_iter().chain(may_close.then_some(END_THINK));
        // A bare object is a call only where it is the whole answer, and not an example in one.
        let may_be_bare = self.section != Section::Reasoning && !self.has_answer;
        let openers =
            [CALL, FUNCTION, XML_FUNCTION].into_iter().chain(may_be_bare.then_some(OBJECT)).filter(|_| calls_allowed);
        let mut tags = openers.chain(section_tags).chain(LEFTOVERS.into_iter().filter(|_| self.after_call));
        self.tag.push(c);
        match tags.find(|tag| tag.starts_with(&self.tag)) {
            Some(tag) if tag.len() > self.tag.len() => {}
            Some(CALL | FUNCTION | XML_FUNCTION | OBJECT) => self.call = Some(CallReader::new(&take(&mut self.tag))),
            Some(END_THINK) if self.quotes_end_of_reasoning() => self.release(),
            Some(THINK) => self.enter(Section::Reasoning),
            Some(END_THINK) => self.enter(Section::Answer),
            Some(leftover) => {
                self.pass_over(leftover);
                self.tag.clear();
                self.after_tag = true;
            }
            None if self.tag == "\n" && (calls_allowed || self.section != Section::Answer) => {
                self.tag.clear();
                self.newlines += 1;
            }
            None if self.tag.len() == c.len_utf8() => self.release(),
            None => {
                // The character that broke one tag may begin the next.
                self.tag.pop();
                self.release();
                self.scan(c, calls_allowed);
            }
        }
    }

    fn enter(&mut self, section: Section) {
        let rejected = take(&mut self.calls_text);
        self.emit(rejected.trim_end_matches('\n').into());
        self.considered.clear();
        self.tag.clear();
        (self.section, self.code) = (section, Code::default());
        (self.newlines, self.after_tag, self.after_call) = (0, true, false);
    }

    /// Drops markup, unless it belongs to a considered call and so may turn out to be reasoning.
    fn pass_over(&mut self, markup: &str) {
        if !self.calls_text.is_empty() {
            self.calls_text += markup;
        }
    }

    fn end_call(&mut self) {
        let (Some(reader), Some(tools)) = (self.call.take(), &self.tools) else { return };
        let (text, reading) = reader.finish(tools);
        let reading = match reading {
            Reading::Call(call, length) if !tools.admits(&call.name, &text, self.section == Section::Reasoning) => {
                Reading::Text(length)
            }
            reading => reading,
        };
        let rest = match reading {
            Reading::Call(_, length) if self.open_quote().is_some() => {
                self.code.skip_call();
                self.tag = text[..length].into();
                self.release();
                length
            }
            Reading::Call(call, length) => {
                if self.section == Section::Reasoning {
                    // One that comes again after more thought is the same call.
                    let is_repeated = self.calls_text.is_empty() && self.considered.contains(&call);
                    self.calls_text.extend([&"\n".repeat(take(&mut self.newlines)), &text[..length]]);
                    if !is_repeated {
                        self.considered.push(call);
                    }
                } else {
                    // The newlines before the call stay held, to part the text around it if more follows.
                    self.pieces.push(Piece::ToolCall(call));
                }
                (self.after_tag, self.after_call) = (true, true);
                length
            }
            Reading::Text(length) => {
                self.after_call = false;
                self.tag = text[..1].into();
                self.release();
                // The text's last newlines may frame the next call.
                let kept = text[..length].trim_end_matches('\n').len();
                text[1..kept].chars().for_each(|c| self.feed(c, false));
                kept
            }
        };
        text[rest..].chars().for_each(|c| self.push_char(c));
    }

    /// Emits what is held as text of the current section.
    fn release(&mut self) {
        let text = take(&mut self.calls_text) + &"\n".repeat(take(&mut self.newlines)) + &take(&mut self.tag);
        self.after_call = false;
        self.emit(text);
    }

    fn emit(&mut self, text: String) {
        if text.is_empty() {
            return;
        }
        if let Some(quote) = &mut self.quote {
            return quote.text += &text;
        }
        if self.section == Section::Undecided {
            self.section = Section::Answer;
        }
        self.has_answer |= self.section == Section::Answer && !text.trim().is_empty();
        self.section.write(&text, &mut self.pieces);
    }
}

impl Reader for Sections {
    fn takes(&self, mark: Mark) -> bool {
        self.awaits_closer_token && mark.name == END_THINK
    }

    fn push(&mut self, symbol: Symbol) {
        match symbol {
            Symbol::Char(c) => self.push_char(c),
            Symbol::Mark(_) if self.section == Section::Reasoning => {
                self.settle();
                if !self.tag.is_empty() {
                    self.release();
                }
                self.enter(Section::Answer);
            }
            Symbol::Mark(mark) => mark.name.chars().for_each(|c| self.push_char(c)),
        }
    }

    fn finish(&mut self) {
        self.settle();
        if !self.after_tag {
            self.release();
        }
        self.pieces.extend(self.considered.drain(..).map(Piece::ToolCall));
    }

    fn is_reasoning(&self) -> bool {
        self.section == Section::Reasoning
    }

    fn call_length(&self) -> usize {
        self.call.as_ref().map_or(0, |call| call.text().len())
    }

    fn begun_call(&self, tools: &Schemas) -> Option<ToolCall> {
        let may_be_quoted = self.quote.is_some() || self.code.is_open() && self.strays_left > 0;
        let reader = self.call.as_ref().filter(|_| self.section != Section::Reasoning && !may_be_quoted)?;
        reader.begun(tools).filter(|call| tools.admits(&call.name, reader.text(), false))
    }

    fn pieces(&mut self) -> &mut Vec<Piece> {
        &mut self.pieces
    }
}
