//! What one request has taught the look-ups, in the form that is saved for later processes.
//!
//! A lesson holds what was seen and not the tables that were made of it, so those may change while it stays readable.
//! The fields and their order are a stored format: see `docs/cache.md`.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::copy::LONGEST_MATCH;
use super::successors::end_of;
use crate::model::is_image_row;

/// Only so many of a reply's last rows are kept, which take about a megabyte.
const MOST_ROWS: usize = 16 << 10;

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Lesson {
    /// The prompt and the reply, from a little before the first token that was new.
    pub tokens: Vec<u32>,
    pub(super) rows: VecDeque<Row>,
}

/// A verified row.
#[derive(Serialize, Deserialize)]
pub(super) struct Row {
    /// The last tokens before it.
    pub context: Vec<u32>,
    /// The target's likeliest tokens there, with their chances.
    pub leading: Vec<(u32, f32)>,
}

impl Lesson {
    /// Notes the target's `leading` tokens after `tokens` and the drafts of `path`.
    pub fn add_row(&mut self, tokens: &[u32], path: &[u32], leading: &[(u32, f32)]) {
        if self.rows.len() == MOST_ROWS {
            self.rows.pop_front();
        }
        self.rows.push_back(Row { context: end_of(tokens, path), leading: leading.to_vec() });
    }

    /// Adds the request's tokens, of which an earlier request has had the first `known`.
    pub fn with_text(self, tokens: &[u32], known: usize) -> Self {
        Self { tokens: tokens[known.saturating_sub(LONGEST_MATCH)..].to_vec(), ..self }
    }

    /// Whether all that it could have drafted lies within the rows of a model's logits. Models of one vocabulary may
    /// pad it differently.
    pub fn fits(&self, vocabulary: usize) -> bool {
        let leading = self.rows.iter().flat_map(|row| &row.leading).map(|(token, _)| token);
        self.tokens.iter().filter(|&&id| !is_image_row(id)).chain(leading).all(|&token| (token as usize) < vocabulary)
    }
}
