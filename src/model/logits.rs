//! The logits, and their ranking on the device.

use super::loader::{Loader, Use};
use crate::Result;
use crate::backend::{Adjust, Buffer, Forbid, MAX_RANKED, Op, Program, Rank, Results, Side, Ticket};

/// The leading tokens of each verified row that a proposer may learn from.
pub(crate) const LEARNT_TOKENS: usize = 8;

/// How to rank one row of logits. See [`Rank`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Query {
    pub row: usize,
    pub scale: f32,
    pub noise: Option<u32>,
}

impl Query {
    /// By the logits as they are.
    pub fn greedy(row: usize) -> Self {
        Self { row, scale: 1.0, noise: None }
    }
}

/// The answer to a [`Query`].
#[derive(Clone, Debug)]
pub(crate) struct Candidates {
    /// Ids with their logits, best first.
    pub tokens: Vec<(u32, f32)>,
    /// Of the whole row, at the query's scale. It is not finite if any logit is not.
    pub log_sum: f32,
}

/// The buffers that take the `keep` best tokens of each query.
#[derive(Clone, Copy)]
pub(crate) struct TopK {
    pub keep: usize,
    pub ids: Buffer,
    pub values: Buffer,
    pub log_sums: Buffer,
}

/// Finds the [`Candidates`] of a list of queries in the results.
#[derive(Clone, Copy)]
pub(crate) struct TopKTicket {
    keep: usize,
    /// Ids, values and log-sums. `None` if there was no query.
    reads: Option<[Ticket; 3]>,
}

impl TopK {
    pub fn new(loader: &mut Loader, queries: usize, keep: usize) -> Result<Self> {
        let mut words = |words: usize| loader.buffer(Side::MAIN, Use::Scratch, 1, words);
        Ok(Self { keep, ids: words(queries * keep)?, values: words(queries * keep)?, log_sums: words(queries)? })
    }
}

impl TopKTicket {
    /// In the order of the queries.
    pub fn candidates(self, results: &Results) -> impl Iterator<Item = Candidates> {
        let [ids, values, log_sums] = self.reads.map_or([&[][..]; 3], |reads| reads.map(|read| &results[read]));
        let lists = ids.chunks(self.keep).zip(values.chunks(self.keep));
        lists.zip(log_sums).map(|((ids, values), &log_sum)| Candidates {
            tokens: ids.iter().zip(values).map(|(&id, &value)| (id, f32::from_bits(value))).collect(),
            log_sum: f32::from_bits(log_sum),
        })
    }
}

/// The logits of the last pass, the target's or a drafter's.
#[derive(Clone, Copy)]
pub(crate) struct Logits {
    pub buffer: Buffer,
    /// The length of a row.
    pub vocabulary: usize,
    /// For the best token of each row. It has room for [`LEARNT_TOKENS`].
    pub best: TopK,
    /// For the leading tokens, under up to two queries a row.
    pub leading: TopK,
}

impl Logits {
    pub fn new(loader: &mut Loader, rows: usize, vocabulary: usize) -> Result<Self> {
        loader.footprint.vocabulary = vocabulary;
        Ok(Self {
            buffer: loader.buffer(Side::MAIN, Use::Scratch, 1, rows * vocabulary)?,
            vocabulary,
            best: TopK { keep: 1, ..TopK::new(loader, rows, LEARNT_TOKENS)? },
            leading: TopK::new(loader, 2 * rows, MAX_RANKED.min(vocabulary))?,
        })
    }

    /// The same buffers, for the shorter rows of a head with fewer tokens.
    pub fn narrowed(self, vocabulary: usize) -> Self {
        Self { vocabulary, leading: TopK { keep: self.leading.keep.min(vocabulary), ..self.leading }, ..self }
    }

    /// Applies the entries of an [`Adjust`], if there are any.
    pub fn adjust(&self, program: &mut Program, entries: Vec<u32>) {
        if !entries.is_empty() {
            let entries = program.add_words(entries);
            program.push(Op::Adjust(Adjust { logits: self.buffer, entries }));
        }
    }

    /// Applies the masks of a [`Forbid`], if there are any.
    pub fn forbid(&self, program: &mut Program, masks: Vec<u32>) {
        if !masks.is_empty() {
            let masks = program.add_words(masks);
            program.push(Op::Forbid(Forbid { logits: self.buffer, vocabulary: self.vocabulary, masks }));
        }
    }

    /// Leaves the answers on the device.
    pub fn rank(&self, program: &mut Program, into: TopK, queries: &[Query]) {
        let words = |query: &Query| {
            [query.row as u32, query.scale.to_bits(), query.noise.is_some().into(), query.noise.unwrap_or(0)]
        };
        let queries = program.add_words(queries.iter().flat_map(words));
        let (Self { buffer: logits, vocabulary, .. }, TopK { keep, ids, values, log_sums }) = (*self, into);
        program.push(Op::Rank(Rank { logits, vocabulary, queries, keep, ids, values, log_sums }));
    }

    pub fn rank_and_read(&self, program: &mut Program, into: TopK, queries: &[Query]) -> TopKTicket {
        let (TopK { keep, ids, values, log_sums }, count) = (into, queries.len());
        let reads = (count > 0).then(|| {
            self.rank(program, into, queries);
            [(ids, count * keep), (values, count * keep), (log_sums, count)]
                .map(|(buffer, len)| program.read(buffer, 0, 0, len))
        });
        TopKTicket { keep, reads }
    }

    /// Records every kind of ranking of so many rows. The program is not meant to run.
    pub fn rehearse(&self, program: &mut Program, rows: usize) {
        let queries: Vec<_> = (0..rows).map(Query::greedy).collect();
        self.adjust(program, vec![0; 4]);
        self.forbid(program, vec![0; 1 + self.vocabulary.div_ceil(32)]);
        self.rank_and_read(program, self.best, &queries);
        self.rank_and_read(program, self.leading, &queries.repeat(2));
    }

    /// Reads back whole rows.
    pub fn read(&self, program: &mut Program, first_row: usize, rows: usize) -> Ticket {
        program.read(self.buffer, 0, first_row * self.vocabulary, rows * self.vocabulary)
    }
}
