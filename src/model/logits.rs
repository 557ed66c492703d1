//! The logits, and the questions that the device answers about them.

use super::loader::{Loader, Use};
use crate::Result;
use crate::backend::{Buffer, MAX_RANKED, Op, Pass, Rank, Side};

/// One question to a row of logits. See [`Rank`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Query {
    pub row: usize,
    pub scale: f32,
    pub noise: Option<u32>,
}

/// The buffers that take the answers to a list of queries.
#[derive(Clone, Copy)]
pub(crate) struct Ranking {
    pub keep: usize,
    pub(super) ids: Buffer,
    pub(super) values: Buffer,
    log_sums: Buffer,
}

impl Ranking {
    pub(super) fn new(loader: &mut Loader, queries: usize, keep: usize) -> Result<Self> {
        let mut words = |words: usize| loader.buffer(Side::Device, Use::Scratch, 1, words);
        Ok(Self { keep, ids: words(queries * keep)?, values: words(queries * keep)?, log_sums: words(queries)? })
    }

    /// Reads back all ids, then all logits, then all log-sums.
    pub fn read(&self, pass: &mut Pass, queries: usize) {
        for (buffer, len) in
            [(self.ids, queries * self.keep), (self.values, queries * self.keep), (self.log_sums, queries)]
        {
            pass.push(Op::Read { buffer, part: 0, offset: 0, len });
        }
    }
}

/// The logits of the last pass, the target's or the drafter's.
pub(crate) struct Logits {
    pub buffer: Buffer,
    pub vocabulary: usize,
    /// For the best token of each row.
    pub best: Ranking,
    /// For the leading tokens, under up to two queries a row.
    pub leading: Ranking,
}

impl Logits {
    pub(super) fn new(loader: &mut Loader, vocabulary: usize, rows: usize) -> Result<Self> {
        Ok(Self {
            buffer: loader.buffer(Side::Device, Use::Scratch, 1, rows * vocabulary)?,
            vocabulary,
            best: Ranking::new(loader, rows, 1)?,
            leading: Ranking::new(loader, 2 * rows, MAX_RANKED.min(vocabulary))?,
        })
    }

    pub fn rank(&self, pass: &mut Pass, into: Ranking, queries: &[Query]) {
        let words = |query: &Query| {
            [query.row as u32, query.scale.to_bits(), query.noise.is_some().into(), query.noise.unwrap_or(0)]
        };
        let queries = pass.add_words(queries.iter().flat_map(words));
        let Ranking { keep, ids, values, log_sums } = into;
        pass.push(Op::Rank(Rank {
            logits: self.buffer,
            vocabulary: self.vocabulary,
            queries,
            keep,
            ids,
            values,
            log_sums,
        }));
    }

    /// Reads back whole rows.
    pub fn read(&self, pass: &mut Pass, first_row: usize, rows: usize) {
        let (offset, len) = (first_row * self.vocabulary, rows * self.vocabulary);
        pass.push(Op::Read { buffer: self.buffer, part: 0, offset, len });
    }
}
