//! What each chat format provides to sort a reply into reasoning, answer and tool calls.

use std::sync::Arc;

use super::schema::Schemas;
use crate::text::{Mark, ToolCall};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Piece {
    Text(String),
    Reasoning(String),
    ToolCall(ToolCall),
    /// The name of a long call that is being written. See [`CallStream`](super::call_stream::CallStream).
    CallBegun(String),
    CallArguments(String),
    CallAbandoned,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Section {
    /// The model may still open its reasoning.
    Undecided,
    Reasoning,
    Answer,
}

impl Section {
    /// Adds text of this section to `pieces`.
    pub(in crate::text) fn write(self, text: &str, pieces: &mut Vec<Piece>) {
        match (self, pieces.last_mut()) {
            _ if text.is_empty() => {}
            (Self::Reasoning, Some(Piece::Reasoning(last))) => *last += text,
            (Self::Reasoning, _) => pieces.push(Piece::Reasoning(text.into())),
            (_, Some(Piece::Text(last))) => *last += text,
            _ => pieces.push(Piece::Text(text.into())),
        }
    }
}

/// One step of a reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Symbol {
    Char(char),
    Mark(Mark),
}

impl Symbol {
    pub fn is_mark(self, name: &str) -> bool {
        matches!(self, Self::Mark(mark) if mark.name == name)
    }

    /// The symbols as text, each mark by its name.
    pub fn spell(symbols: &[Self]) -> String {
        let mut text = String::new();
        for symbol in symbols {
            match symbol {
                Self::Char(c) => text.push(*c),
                Self::Mark(mark) => text += mark.name,
            }
        }
        text
    }
}

/// What is known of a reply before it begins.
#[derive(Clone)]
pub(crate) struct Expected {
    pub start: Section,
    /// Without them, a tool call is text like any other.
    pub tools: Option<Arc<Schemas>>,
    /// Whether a grammar gives the whole answer its form.
    pub has_form: bool,
}

/// Reads one reply. The result may not depend on when the pieces are taken.
pub(crate) trait Reader: CloneReader + Send {
    /// Whether this mark is to come as a symbol of its own, and not as its characters.
    fn takes(&self, _mark: Mark) -> bool {
        true
    }

    fn push(&mut self, symbol: Symbol);

    /// Gives up whatever is held back.
    fn finish(&mut self) {}

    fn is_reasoning(&self) -> bool {
        false
    }

    /// How much has been written of a call that has not ended.
    fn call_length(&self) -> usize {
        0
    }

    /// That call so far, if it would count. Its arguments end with [`REST`](crate::text::lenient::REST).
    fn begun_call(&self, _tools: &Schemas) -> Option<ToolCall> {
        None
    }

    /// What has become certain and has not been taken.
    fn pieces(&mut self) -> &mut Vec<Piece>;
}

pub(crate) trait CloneReader {
    fn clone_boxed(&self) -> Box<dyn Reader>;
}

impl<R: Reader + Clone + 'static> CloneReader for R {
    fn clone_boxed(&self) -> Box<dyn Reader> {
        Box::new(self.clone())
    }
}

impl Clone for Box<dyn Reader> {
    fn clone(&self) -> Self {
        self.clone_boxed()
    }
}

/// Collects the pieces for a reader whose marks are all tokens.
#[derive(Clone)]
pub(in crate::text) struct Transcript {
    pub pieces: Vec<Piece>,
    section: Section,
    /// White space that is dropped unless more text of this section follows.
    held: String,
    is_after_call: bool,
}

impl Transcript {
    pub fn new(section: Section) -> Self {
        Self { pieces: Vec::new(), section, held: String::new(), is_after_call: false }
    }

    pub fn is_reasoning(&self) -> bool {
        self.section == Section::Reasoning
    }

    pub fn enter(&mut self, section: Section) {
        (self.section, self.is_after_call) = (section, false);
        self.held.clear();
    }

    pub fn write(&mut self, symbol: Symbol) {
        self.held += &Symbol::spell(&[symbol]);
        self.is_after_call &= matches!(symbol, Symbol::Char(c) if c.is_whitespace());
        if !self.is_after_call {
            self.section.write(&std::mem::take(&mut self.held), &mut self.pieces);
        }
    }

    pub fn write_if_more_follows(&mut self, space: &str) {
        self.held += space;
    }

    /// Adds the calls that `symbols` have been read as. If they could not be read, they are text.
    pub fn write_calls(&mut self, calls: Option<Vec<ToolCall>>, symbols: &[Symbol]) {
        self.is_after_call = calls.is_some();
        match calls {
            Some(calls) => self.pieces.extend(calls.into_iter().map(Piece::ToolCall)),
            None => self.section.write(&Symbol::spell(symbols), &mut self.pieces),
        }
    }
}

/// Reads a reply in which nothing has a meaning.
#[derive(Clone, Default)]
pub(in crate::text) struct Verbatim(Vec<Piece>);

impl Reader for Verbatim {
    fn takes(&self, _: Mark) -> bool {
        false
    }

    fn push(&mut self, symbol: Symbol) {
        Section::Answer.write(&Symbol::spell(&[symbol]), &mut self.0);
    }

    fn pieces(&mut self) -> &mut Vec<Piece> {
        &mut self.0
    }
}
