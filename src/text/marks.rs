//! The marks of a chat format, as tokens of one vocabulary.

use super::Text;
use super::format::{Markup, ReasoningMarkup};
use super::output::Symbol;
use super::vocabulary::Vocabulary;
use crate::error::Result;

/// A token that has a meaning in a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub name: &'static str,
    pub id: u32,
}

pub(crate) struct Marks {
    marks: Vec<Mark>,
    may_be_spelled: bool,
}

impl Marks {
    pub(super) fn new(markup: Markup, vocabulary: &Vocabulary) -> Self {
        let marks = markup.marks.iter().filter_map(|&name| Some(Mark { name, id: vocabulary.id(name)? })).collect();
        Self { marks, may_be_spelled: markup.marks_may_be_spelled }
    }

    pub fn get(&self, id: u32) -> Option<Mark> {
        self.marks.iter().copied().find(|mark| mark.id == id)
    }

    /// The marks that no other tokens can stand for.
    pub fn exclusive(&self) -> &[Mark] {
        if self.may_be_spelled { &[] } else { &self.marks }
    }

    pub fn is_exclusive(&self, id: u32) -> bool {
        self.exclusive().iter().any(|mark| mark.id == id)
    }

    /// Reads the exclusive marks in a phrase of the format's own.
    pub fn split(&self, mut phrase: &str) -> Vec<Symbol> {
        let mut symbols = Vec::new();
        while let Some(c) = phrase.chars().next() {
            let mark = self.exclusive().iter().find(|mark| phrase.starts_with(mark.name));
            symbols.push(mark.map_or(Symbol::Char(c), |&mark| Symbol::Mark(mark)));
            phrase = &phrase[mark.map_or(c.len_utf8(), |mark| mark.name.len())..];
        }
        symbols
    }
}

/// The chat format's markup of reasoning, in tokens.
#[cfg_attr(not(feature = "grammar"), allow(dead_code))]
pub(crate) struct ReasoningTokens {
    /// Empty unless the opener begins with a token of its own.
    pub opener: Vec<u32>,
    pub closer: &'static str,
    pub closer_id: Option<u32>,
    pub sequel: Vec<u32>,
    pub gap: usize,
}

impl ReasoningTokens {
    /// `None` if the format has no reasoning.
    pub fn of(text: &Text) -> Result<Option<Self>> {
        let Some(ReasoningMarkup { opener, closer, sequel, gap }) = text.format().markup().reasoning else {
            return Ok(None);
        };
        let opener = text.encode_sequel(opener)?;
        Ok(Some(Self {
            opener: if opener.first().is_some_and(|&id| text.marks().get(id).is_some()) { opener } else { Vec::new() },
            closer,
            closer_id: text.id(closer),
            sequel: text.encode_sequel(sequel)?,
            gap,
        }))
    }
}
