//! Finds where a stream of text ends: at a stop string, or at a line with too little indentation. Only what may still
//! become a stop string is held back.

use std::collections::VecDeque;
use std::sync::Arc;

use super::Symbol;
use crate::text::Mark;

#[derive(Clone)]
pub(super) struct Stops {
    /// While this is false, nothing ends the text.
    pub is_armed: bool,
    /// The fewest spaces and tabs that start a line after the first.
    pub min_indent: usize,
    /// Those of the current line, until it has any other character.
    indent: Option<usize>,
    is_outdented: bool,
    patterns: Vec<Pattern>,
    /// One for each character: `None` in a hidden token, and in a mark after its first.
    held: VecDeque<Option<Symbol>>,
    /// The index of the pattern.
    found: Option<usize>,
}

impl Stops {
    pub fn new(stops: &[Arc<str>]) -> Self {
        let patterns = stops.iter().filter(|stop| !stop.is_empty()).map(Pattern::new).collect();
        let held = VecDeque::new();
        Self { is_armed: true, min_indent: 0, indent: None, is_outdented: false, patterns, held, found: None }
    }

    /// The stop string that ends first wins, and of those the longest. Nothing is released after it.
    pub fn push(&mut self, c: char, release: impl FnMut(Symbol)) {
        if matches!(c, ' ' | '\t') {
            self.indent = self.indent.map(|indent| indent + 1);
        } else {
            self.is_outdented |= self.is_armed && self.indent.is_some_and(|indent| indent < self.min_indent);
            self.indent = (c == '\n').then_some(0);
        }
        self.advance(c, Some(Symbol::Char(c)), release);
    }

    pub fn push_hidden(&mut self, token: &str, release: impl FnMut(Symbol)) {
        if self.patterns.iter().any(|pattern| pattern.text.contains(token)) {
            self.push_whole(token, None, release);
        }
    }

    pub fn push_mark(&mut self, mark: Mark, release: impl FnMut(Symbol)) {
        self.push_whole(mark.name, Some(Symbol::Mark(mark)), release);
    }

    /// Only stop strings that hold all of the token see it: `>` is not meant to match `<|pad|>`.
    fn push_whole(&mut self, token: &str, mut symbol: Option<Symbol>, mut release: impl FnMut(Symbol)) {
        self.patterns.iter_mut().for_each(|pattern| pattern.sees_hidden = pattern.text.contains(token));
        token.chars().for_each(|c| self.advance(c, symbol.take(), &mut release));
    }

    fn advance(&mut self, c: char, symbol: Option<Symbol>, release: impl FnMut(Symbol)) {
        if self.has_ended() {
            return;
        }
        self.held.push_back(symbol);
        let is_shown = matches!(symbol, Some(Symbol::Char(_)));
        let (mut partial, mut whole) = (0, None);
        for (index, pattern) in self.patterns.iter_mut().enumerate() {
            pattern.matched = if is_shown || pattern.sees_hidden { pattern.advance(pattern.matched, c) } else { 0 };
            pattern.grow();
            if !self.is_armed && pattern.matched == pattern.chars.len() {
                pattern.matched = pattern.fallback[pattern.matched - 1];
            }
            partial = partial.max(pattern.matched);
            whole = whole.max((pattern.matched == pattern.chars.len()).then_some((pattern.matched, index)));
        }
        self.held.drain(..self.held.len() - whole.map_or(partial, |(length, _)| length)).flatten().for_each(release);
        self.found = whole.map(|(_, index)| index);
    }

    pub fn finish(&mut self, release: impl FnMut(Symbol)) {
        if self.found.is_none() {
            self.held.drain(..).flatten().for_each(release);
        }
    }

    pub fn has_ended(&self) -> bool {
        self.found.is_some() || self.is_outdented
    }

    pub fn found(&self) -> Option<&str> {
        self.found.map(|index| &*self.patterns[index].text)
    }
}

/// A Knuth-Morris-Pratt matcher. Its tables reach only as far as a reply has matched, since one request may have a
/// thousand replies and long stop strings.
#[derive(Clone)]
struct Pattern {
    text: Arc<str>,
    /// The start of `text`, and its bytes. It is longer than `matched` until all is matched.
    chars: Vec<char>,
    bytes: usize,
    /// For each prefix, the length of the longest shorter prefix that also ends it.
    fallback: Vec<usize>,
    matched: usize,
    sees_hidden: bool,
}

impl Pattern {
    fn new(stop: &Arc<str>) -> Self {
        let (text, chars, fallback) = (stop.clone(), Vec::new(), Vec::new());
        let mut pattern = Self { text, chars, bytes: 0, fallback, matched: 0, sees_hidden: false };
        pattern.grow();
        pattern
    }

    fn grow(&mut self) {
        if let Some(c) = self.text[self.bytes..].chars().next().filter(|_| self.matched == self.chars.len()) {
            self.fallback.push(self.fallback.last().map_or(0, |&before| self.advance(before, c)));
            self.chars.push(c);
            self.bytes += c.len_utf8();
        }
    }

    fn advance(&self, mut matched: usize, c: char) -> usize {
        while matched > 0 && self.chars[matched] != c {
            matched = self.fallback[matched - 1];
        }
        matched + usize::from(self.chars[matched] == c)
    }
}
