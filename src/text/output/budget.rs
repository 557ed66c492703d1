//! Closes a reply's reasoning when it has used up its tokens.
//!
//! The budget reads the reply with the chat format's own reader, so it counts just what the user gets as reasoning. It
//! depends on the tokens alone: the constraint asks one copy what must come next, and the reply's text follows another.

use std::sync::Arc;

use super::{Output, Parsing, Piece};
use crate::error::Result;
use crate::text::{Mark, ReasoningTokens, Text};

/// What a token is to a reader.
#[derive(Clone, Copy)]
pub(super) enum Step {
    Token(u32),
    /// Part of a closer that the budget has forced. Nothing is read until that is whole.
    InCloser,
    /// The end of such a closer, which counts even in the middle of a quotation or a call.
    Closer(Mark),
}

/// The tokens that open and close reasoning in one model's format.
struct Phrases {
    text: Arc<Text>,
    opener: Vec<u32>,
    /// How many of the opener's tokens also begin an answer.
    shared_with_answer: usize,
    closer: &'static str,
    closer_len: usize,
    /// The closer, and what must follow it.
    closing: Vec<u32>,
}

#[derive(Clone)]
pub(crate) struct ReasoningBudget {
    phrases: Arc<Phrases>,
    output: Output,
    tokens_left: usize,
    /// The tokens that the reply ends with: of an opener, of a closer that the model began, and of a forced closing.
    opened: usize,
    spelled: usize,
    closed: usize,
    has_cut: bool,
}

impl ReasoningBudget {
    /// `None` if the model's format has no reasoning.
    pub fn new(text: &Arc<Text>, parsing: Parsing, tokens: usize) -> Result<Option<Self>> {
        let Some(ReasoningTokens { opener, closer, sequel, .. }) = ReasoningTokens::of(text)? else { return Ok(None) };
        let answer_opener = text.encode_sequel(text.format().markup().answer_opener)?;
        let shared_with_answer = opener.iter().zip(&answer_opener).take_while(|(ours, theirs)| ours == theirs).count();
        let closer_ids = text.encode_sequel(closer)?;
        let (closer_len, closing) = (closer_ids.len(), [closer_ids, sequel].concat());
        let phrases = Arc::new(Phrases { text: text.clone(), opener, shared_with_answer, closer, closer_len, closing });
        let output = Output::new(&[], parsing);
        Ok(Some(Self { phrases, output, tokens_left: tokens, opened: 0, spelled: 0, closed: 0, has_cut: false }))
    }

    /// The token that must come next, if one must.
    pub fn due(&self) -> Option<u32> {
        let is_spent = self.tokens_left == 0 && self.output.is_reasoning() && self.opened == 0;
        self.phrases.closing.get(self.closed.max(self.spelled)).copied().filter(|_| is_spent || self.closed > 0)
    }

    /// The token that would open reasoning again. A model that was cut short tends to, and might do nothing else.
    pub fn barred(&self) -> Option<u32> {
        let Phrases { opener, shared_with_answer, .. } = &*self.phrases;
        opener.get(self.opened).copied().filter(|_| self.has_cut && self.opened == *shared_with_answer)
    }

    pub fn advance(&mut self, id: u32) {
        self.step(id);
    }

    pub(super) fn step(&mut self, id: u32) -> Step {
        let forced = if self.due() == Some(id) && self.spelled == 0 { self.closed + 1 } else { 0 };
        let Phrases { text, opener, closer, closer_len, closing, .. } = &*self.phrases;
        let step = match forced {
            1.. if forced < *closer_len => Step::InCloser,
            1.. if forced == *closer_len => Step::Closer(Mark { name: closer, id }),
            _ => Step::Token(id),
        };
        self.has_cut |= forced > 0;
        self.closed = if forced < closing.len() { forced } else { 0 };
        self.spelled = if forced > 0 { 0 } else { progress(&closing[..*closer_len], self.spelled, id) };

        let goes_on_opening = self.opened > 0 && opener[self.opened] == id;
        self.opened = progress(opener, self.opened, id);
        if self.output.is_reasoning() && !goes_on_opening {
            self.tokens_left = self.tokens_left.saturating_sub(1);
        }
        self.output.push_step(text, step, false, &mut Vec::new());
        step
    }
}

/// How many tokens of `phrase` stand once `id` has followed the first `written`. A whole phrase is over, and counts 0.
fn progress(phrase: &[u32], written: usize, id: u32) -> usize {
    let written = if phrase.get(written) == Some(&id) { written + 1 } else { usize::from(phrase.first() == Some(&id)) };
    if written < phrase.len() { written } else { 0 }
}

impl Output {
    /// As [`push_token`](Self::push_token).
    pub(super) fn push_step(&mut self, text: &Text, step: Step, shows_special: bool, pieces: &mut Vec<Piece>) -> bool {
        match step {
            Step::Token(id) => return self.push_token(text, id, shows_special, pieces),
            Step::InCloser => {}
            Step::Closer(mark) => self.push_mark(mark),
        }
        self.take(pieces)
    }
}
