//! Sorts a reply into reasoning, answer and tool calls. The newlines that frame a tag are dropped with it.

use std::mem::take;
use std::sync::Arc;

use super::Piece;
use super::call::{CallReader, Progress, Reading};
use super::schema::Schemas;
use crate::text::ToolCall;
use crate::text::markup::{CALL, END_CALL, END_FUNCTION, END_PARAMETER, END_THINK, FUNCTION, THINK};

const OBJECT: &str = "{";
/// What is left of a call once it has been read, or is written once too often, or parts it from the next.
const LEFTOVERS: [&str; 5] = [END_CALL, END_FUNCTION, END_PARAMETER, "}", ";"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Section {
    /// Nothing but newlines so far: the model may still open its reasoning.
    Undecided,
    Reasoning,
    Answer,
}

pub(super) struct Sections {
    pub pieces: Vec<Piece>,
    pub section: Section,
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
}

impl Sections {
    pub fn new(section: Section, tools: Option<Arc<Schemas>>) -> Self {
        Self {
            pieces: Vec::new(),
            section,
            tools,
            considered: Vec::new(),
            calls_text: String::new(),
            newlines: 0,
            tag: String::new(),
            call: None,
            after_tag: section == Section::Reasoning,
            after_call: false,
            has_answer: false,
        }
    }

    pub fn push(&mut self, c: char) {
        match self.call.as_mut().zip(self.tools.as_ref()).map(|(call, tools)| call.push(c, tools)) {
            None => self.scan(c, self.tools.is_some()),
            Some(Progress::Open) => {}
            Some(Progress::Ended) => self.end_call(),
        }
    }

    pub fn finish(&mut self) {
        while self.call.is_some() {
            self.end_call();
        }
        if !self.after_tag {
            self.release();
        }
        self.pieces.extend(self.considered.drain(..).map(Piece::ToolCall));
    }

    fn scan(&mut self, c: char, calls_allowed: bool) {
        if self.after_tag && (c == '\n' || self.after_call && c.is_whitespace()) {
            return self.pass_over(c.encode_utf8(&mut [0; 4]));
        }
        self.after_tag = false;
        let section_tag = match self.section {
            Section::Undecided => Some(THINK),
            Section::Reasoning => Some(END_THINK),
            Section::Answer => None,
        };
        // A bare object is a call only where it is the whole answer, and not an example in one.
        let may_be_bare = self.section != Section::Reasoning && !self.has_answer;
        let openers = [CALL, FUNCTION].into_iter().chain(may_be_bare.then_some(OBJECT)).filter(|_| calls_allowed);
        let mut tags = openers.chain(section_tag).chain(LEFTOVERS.into_iter().filter(|_| self.after_call));
        self.tag.push(c);
        match tags.find(|tag| tag.starts_with(&self.tag)) {
            Some(tag) if tag.len() > self.tag.len() => {}
            Some(CALL | FUNCTION | OBJECT) => self.call = Some(CallReader::new(&take(&mut self.tag))),
            Some(tag @ (THINK | END_THINK)) => {
                let rejected = take(&mut self.calls_text);
                self.emit(rejected.trim_end_matches('\n').into());
                self.considered.clear();
                self.section = if tag == THINK { Section::Reasoning } else { Section::Answer };
                self.tag.clear();
                (self.newlines, self.after_tag, self.after_call) = (0, true, false);
            }
            Some(leftover) => {
                self.pass_over(leftover);
                self.tag.clear();
                self.after_tag = true;
            }
            None if self.tag == "\n" && (calls_allowed || section_tag.is_some()) => {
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
                // Its last newlines may frame the next call.
                let kept = text[..length].trim_end_matches('\n').len();
                text[1..kept].chars().for_each(|c| self.scan(c, false));
                kept
            }
        };
        text[rest..].chars().for_each(|c| self.push(c));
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
        if self.section == Section::Undecided {
            self.section = Section::Answer;
        }
        self.has_answer |= self.section == Section::Answer && !text.trim().is_empty();
        match (self.section, self.pieces.last_mut()) {
            (Section::Reasoning, Some(Piece::Reasoning(last))) | (Section::Answer, Some(Piece::Text(last))) => {
                *last += &text;
            }
            (Section::Reasoning, _) => self.pieces.push(Piece::Reasoning(text)),
            _ => self.pieces.push(Piece::Text(text)),
        }
    }
}
