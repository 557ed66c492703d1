//! One reply on its way out: its pieces, and whether it has come to an end.

use std::sync::Arc;

use super::budget::{ReasoningBudget, Step};
use super::call_stream::CallStream;
use super::{Output, Parsing, Piece};
use crate::text::Text;

/// What ends a reply, beside its length.
#[derive(Clone, Default)]
pub(crate) struct Ending {
    pub stops: Vec<Arc<str>>,
    /// Tokens that end it beside the model's own, and are left out of its text.
    pub stop_ids: Arc<[u32]>,
    pub ignores_eos: bool,
    /// Its text cannot end within so many tokens. The constraint keeps end tokens out of those.
    pub min_tokens: usize,
    pub min_indent: usize,
}

impl Ending {
    /// All tokens that end the reply.
    pub fn ids<'a>(&'a self, text: &'a Text) -> impl Iterator<Item = u32> {
        text.end_ids().iter().filter(|_| !self.ignores_eos).chain(&*self.stop_ids).copied()
    }
}

#[derive(Clone)]
pub(crate) struct ReplyText {
    ending: Ending,
    output: Output,
    budget: Option<ReasoningBudget>,
    calls: CallStream,
    tokens: usize,
}

impl ReplyText {
    pub fn new(parsing: Parsing, ending: Ending, budget: Option<ReasoningBudget>) -> Self {
        let calls = CallStream::new(parsing.expected.tools.clone());
        let mut output = Output::new(&ending.stops, parsing);
        output.stops.min_indent = ending.min_indent;
        Self { ending, output, budget, calls, tokens: 0 }
    }

    /// Takes a token and appends what is now certain. Returns whether the reply ends with it.
    pub fn push(&mut self, text: &Text, id: u32, pieces: &mut Vec<Piece>) -> bool {
        if self.ending.stop_ids.contains(&id) {
            return true;
        }
        self.tokens += 1;
        self.output.stops.is_armed = self.tokens > self.ending.min_tokens;
        let (step, mut found) = (self.budget.as_mut().map_or(Step::Token(id), |budget| budget.step(id)), Vec::new());
        let has_stopped = self.output.push_step(text, step, self.ending.ignores_eos, &mut found);
        self.calls.follow(&*self.output.reader, found, pieces);
        has_stopped || self.ending.ids(text).any(|end| end == id)
    }

    /// Appends whatever was held back.
    pub fn finish(&mut self, pieces: &mut Vec<Piece>) {
        let mut found = Vec::new();
        self.output.finish(&mut found);
        self.calls.follow(&*self.output.reader, found, pieces);
    }

    /// The stop string that ended the text.
    pub fn stop(&self) -> Option<&str> {
        self.output.stops.found()
    }

    pub fn is_reasoning(&self) -> bool {
        self.output.is_reasoning()
    }
}
