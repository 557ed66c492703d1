//! Sorts a reply into reasoning, answer and tool calls. The newlines that frame a tag are dropped with it.

use std::mem::take;
use std::sync::Arc;

use super::Piece;
use super::call::{CallReader, Progress};
use super::schema::Schemas;

pub(super) const THINK: &str = "<think>";
const END_THINK: &str = "</think>";
const CALL: &str = "<tool_call>";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Section {
    /// Nothing but newlines so far: the model may still open its reasoning.
    Undecided,
    Reasoning,
    Answer,
}

pub(super) struct Sections {
    pub pieces: Vec<Piece>,
    section: Section,
    tools: Option<Arc<Schemas>>,
    /// Held back, in this order, until it is known whether they are markup.
    newlines: usize,
    tag: String,
    call: Option<CallReader>,
    after_tag: bool,
}

impl Sections {
    pub fn new(section: Section, tools: Option<Arc<Schemas>>) -> Self {
        let after_tag = section == Section::Reasoning;
        Self { pieces: Vec::new(), section, tools, newlines: 0, tag: String::new(), call: None, after_tag }
    }

    pub fn push(&mut self, c: char) {
        match self.call.as_mut().map(|call| call.push(c)) {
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
    }

    fn scan(&mut self, c: char, calls_allowed: bool) {
        if self.after_tag && c == '\n' {
            return;
        }
        self.after_tag = false;
        let section_tag = match self.section {
            Section::Undecided => Some(THINK),
            Section::Reasoning => Some(END_THINK),
            Section::Answer => None,
        };
        let tags = [section_tag, calls_allowed.then_some(CALL)];
        self.tag.push(c);
        match tags.into_iter().flatten().find(|tag| tag.starts_with(&self.tag)) {
            Some(tag) if tag.len() > self.tag.len() => {}
            Some(CALL) => self.call = Some(CallReader::default()),
            Some(tag) => {
                self.section = if tag == THINK { Section::Reasoning } else { Section::Answer };
                self.tag.clear();
                (self.newlines, self.after_tag) = (0, true);
            }
            None if self.tag == "\n" && tags != [None, None] => {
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

    fn end_call(&mut self) {
        let (Some(reader), Some(tools)) = (self.call.take(), &self.tools) else { return };
        if let Some(call) = reader.parse(tools) {
            self.pieces.push(Piece::ToolCall(call));
            // The newlines before the call stay held, to part the text around it if more follows.
            self.tag.clear();
            self.after_tag = true;
            return;
        }
        // It was text after all. Only its last tag may open another call, which keeps the work linear.
        self.release();
        let body = reader.body();
        let (text, last_tag) = body.split_at(body.rfind('<').unwrap_or(0));
        text.chars().for_each(|c| self.scan(c, false));
        last_tag.chars().for_each(|c| self.push(c));
    }

    /// Emits what is held as text of the current section.
    fn release(&mut self) {
        let text = "\n".repeat(take(&mut self.newlines)) + &take(&mut self.tag);
        if text.is_empty() {
            return;
        }
        if self.section == Section::Undecided {
            self.section = Section::Answer;
        }
        match (self.section, self.pieces.last_mut()) {
            (Section::Reasoning, Some(Piece::Reasoning(last))) | (Section::Answer, Some(Piece::Text(last))) => {
                *last += &text;
            }
            (Section::Reasoning, _) => self.pieces.push(Piece::Reasoning(text)),
            _ => self.pieces.push(Piece::Text(text)),
        }
    }
}
