//! Turns generated tokens into text, reasoning and tool calls.
//!
//! Tokens become characters and marks, these pass the stop strings, and the chat format's [`Reader`] sorts what is left.
//! The last two stages see one symbol at a time, so the result cannot depend on how the text was cut.

mod budget;
mod call_stream;
#[cfg(any(test, fuzzing))]
mod fuzz;
mod reader;
mod reply_text;
mod schema;
mod stops;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::Value;

use super::format::{ChatFormat, Plain};
use super::{Mark, Text};
pub(crate) use budget::ReasoningBudget;
#[cfg(any(test, fuzzing))]
pub use fuzz::fuzz_streams;
pub(crate) use reader::{Expected, Piece, Reader, Section, Symbol};
pub(super) use reader::{Transcript, Verbatim};
pub(crate) use reply_text::{Ending, ReplyText};
pub(crate) use schema::Binding;
pub(super) use schema::{Schemas, Typing};
use stops::Stops;

/// Which markup in a reply has a meaning.
#[derive(Clone)]
pub(crate) struct Parsing {
    format: Arc<dyn ChatFormat>,
    expected: Expected,
    drops_first_space: bool,
}

impl Parsing {
    pub fn plain() -> Self {
        Self::chat(Arc::new(Plain), Section::Answer, &[], Binding::default())
    }

    pub fn chat(format: Arc<dyn ChatFormat>, start: Section, tools: &[Value], binding: Binding) -> Self {
        let tools = (!tools.is_empty()).then(|| Arc::new(Schemas::new(tools, binding)));
        Self { format, expected: Expected { start, tools, has_form: false }, drops_first_space: false }
    }

    /// For a reply whose first space is only the tokenizer's.
    pub fn without_first_space(self, drops_first_space: bool) -> Self {
        Self { drops_first_space, ..self }
    }

    /// For an answer that a grammar gives its form.
    pub fn under_grammar(mut self, has_form: bool) -> Self {
        self.expected.has_form = has_form;
        self
    }
}

/// The three stages, for one reply.
#[derive(Clone)]
pub(super) struct Output {
    /// The start of a character whose other bytes are still to come.
    partial: Vec<u8>,
    drops_space: bool,
    stops: Stops,
    reader: Box<dyn Reader>,
}

impl Output {
    /// Stop strings are matched in the raw text, markup included. Empty ones are ignored.
    pub fn new(stops: &[Arc<str>], parsing: Parsing) -> Self {
        Self {
            partial: Vec::new(),
            drops_space: parsing.drops_first_space,
            stops: Stops::new(stops),
            reader: parsing.format.reader(parsing.expected),
        }
    }

    /// Takes a token and appends what is now certain. Returns true once the text has ended.
    pub fn push_token(&mut self, text: &Text, id: u32, shows_special: bool, pieces: &mut Vec<Piece>) -> bool {
        let bytes = text.token_bytes(id);
        match text.marks().get(id).filter(|&mark| self.reader.takes(mark)) {
            Some(mark) => self.push_mark(mark),
            None if shows_special || !(text.is_special(id) || text.end_ids().contains(&id)) => self.push_bytes(bytes),
            // A special token is left out of the text, but a stop string may name it.
            None => self.stops.push_hidden(&String::from_utf8_lossy(bytes), |symbol| self.reader.push(symbol)),
        }
        self.take(pieces)
    }

    fn push_mark(&mut self, mark: Mark) {
        self.release(self.partial.len());
        self.stops.push_mark(mark, |symbol| self.reader.push(symbol));
    }

    fn push_bytes(&mut self, bytes: &[u8]) {
        let drops_space = !bytes.is_empty() && std::mem::take(&mut self.drops_space);
        self.partial.extend_from_slice(bytes.strip_prefix(b" ").filter(|_| drops_space).unwrap_or(bytes));
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_continue = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        self.release(self.partial.len() - if may_continue { tail.len() } else { 0 });
    }

    fn take(&mut self, pieces: &mut Vec<Piece>) -> bool {
        pieces.append(self.reader.pieces());
        self.stops.has_ended()
    }

    pub fn is_reasoning(&self) -> bool {
        self.reader.is_reasoning()
    }

    /// Appends whatever was held back. Call it after a stop string too.
    pub fn finish(&mut self, pieces: &mut Vec<Piece>) {
        self.release(self.partial.len());
        self.stops.finish(|symbol| self.reader.push(symbol));
        self.reader.finish();
        self.take(pieces);
    }

    fn release(&mut self, bytes: usize) {
        for c in String::from_utf8_lossy(&self.partial[..bytes]).chars() {
            self.stops.push(c, |symbol| self.reader.push(symbol));
        }
        self.partial.drain(..bytes);
    }
}
