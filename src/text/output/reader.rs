//! What each chat format provides to sort a reply into reasoning, answer and tool calls.

use std::sync::Arc;

use super::schema::Schemas;
use crate::text::{Mark, ToolCall};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Piece {
    Text(String),
    Reasoning(String),
    ToolCall(ToolCall),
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
pub(crate) trait Reader: Send {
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

    /// What has become certain and has not been taken.
    fn pieces(&mut self) -> &mut Vec<Piece>;
}

/// Reads a reply in which nothing has a meaning.
#[derive(Default)]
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
