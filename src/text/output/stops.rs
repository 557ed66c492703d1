//! Finds stop strings in a stream, holding back only what may still become one.

use std::collections::VecDeque;

pub(super) struct Stops {
    patterns: Vec<Pattern>,
    held: VecDeque<char>,
    found: bool,
}

impl Stops {
    pub fn new(stops: &[String]) -> Self {
        let patterns = stops.iter().filter(|stop| !stop.is_empty()).map(|stop| Pattern::new(stop)).collect();
        Self { patterns, held: VecDeque::new(), found: false }
    }

    /// The stop string that ends first wins, and of those the longest. Nothing is released after it.
    pub fn push(&mut self, c: char, release: impl FnMut(char)) {
        if self.found {
            return;
        }
        self.held.push_back(c);
        let (mut partial, mut whole) = (0, None);
        for pattern in &mut self.patterns {
            pattern.matched = pattern.advance(pattern.matched, c);
            partial = partial.max(pattern.matched);
            whole = whole.max((pattern.matched == pattern.chars.len()).then_some(pattern.matched));
        }
        self.held.drain(..self.held.len() - whole.unwrap_or(partial)).for_each(release);
        self.found = whole.is_some();
    }

    pub fn finish(&mut self, release: impl FnMut(char)) {
        if !self.found {
            self.held.drain(..).for_each(release);
        }
    }

    pub fn found(&self) -> bool {
        self.found
    }
}

/// A Knuth-Morris-Pratt matcher.
struct Pattern {
    chars: Vec<char>,
    /// For each prefix, the length of the longest shorter prefix that also ends it.
    fallback: Vec<usize>,
    matched: usize,
}

impl Pattern {
    fn new(stop: &str) -> Self {
        let mut pattern = Self { chars: stop.chars().collect(), fallback: vec![0], matched: 0 };
        for (index, c) in stop.chars().skip(1).enumerate() {
            pattern.fallback.push(pattern.advance(pattern.fallback[index], c));
        }
        pattern
    }

    fn advance(&self, mut matched: usize, c: char) -> usize {
        while matched > 0 && self.chars[matched] != c {
            matched = self.fallback[matched - 1];
        }
        matched + usize::from(self.chars[matched] == c)
    }
}
