//! From the target's logits to its choice of a token at each row.
//!
//! The device applies penalties and masks, and ranks each row. Without truncation its best token is the choice. With it, the host
//! cuts and draws among the leading tokens, and reads whole rows only if the cut might lie beyond those.

use std::collections::BTreeMap;

use super::{Logprobs, Sequence};
use crate::Result;
use crate::backend::{Devices, Results, Ticket};
use crate::model::{Candidates, LEARNT_TOKENS, Logits, Model, Query, TopK, TopKTicket};
use crate::sampling::{Sampling, rank_on_host};

/// What the target makes of one row.
pub(crate) struct Verdict {
    pub(super) choice: Choice,
    /// The row before any penalty, if the request wants it.
    pub(super) logits: Option<Vec<f32>>,
    /// The leading tokens at temperature 1, if the request wants log-probabilities.
    likeliest: Option<Candidates>,
    /// The leading tokens with their chances, if a proposer is to learn from them.
    pub(super) leading: Vec<(u32, f32)>,
}

#[derive(Clone, Copy)]
pub(super) enum Choice {
    /// An id and its logit.
    Token(u32, f32),
    /// Not known until [`settle_from_whole_rows`] has read this row of the logits.
    Open {
        row: usize,
        log_sum: f32,
    },
    NotFinite,
}

impl Verdict {
    pub(super) fn logprobs(&self, chosen_logit: f32, count: usize) -> Option<Logprobs> {
        Some(Logprobs::new(self.likeliest.as_ref()?, chosen_logit, count))
    }
}

/// What [`record_ranking`] reads back.
pub(super) struct Tickets {
    logits: Logits,
    best: TopKTicket,
    leading: TopKTicket,
    /// For each sequence, its rows before any penalty.
    raw_rows: Vec<Option<Ticket>>,
    has_learner: bool,
}

/// Whether a row is also drawn from whole. With a top-k beyond the leading tokens, that draw mostly spares a read.
fn draws_on_device(sampling: &Sampling, logits: &Logits) -> bool {
    !sampling.truncates() || sampling.top_k > logits.leading.keep
}

/// Records the penalties, the mask and the ranking of every row that chooses a token.
pub(super) fn record_ranking(model: &mut Model, sequences: &[Sequence], has_learner: bool) -> Tickets {
    let (program, logits) = (&mut model.program, model.logits);
    let (mut best, mut leading, mut penalties, mut raw_rows) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let (mut masks, mut row) = (Vec::new(), 0);
    for sequence in sequences {
        row += sequence.scored_rows();
        let (sampling, rows) = (&sequence.sampling, sequence.logit_rows());
        raw_rows.push((sequence.wants_logits && rows > 0).then(|| logits.read(program, row, rows)));
        for index in 0..rows {
            let path = sequence.path_to(index);
            let position = sequence.tokens.len() + path.len();
            sequence.penalties.add_entries(&path, row, logits.vocabulary, &mut penalties);
            if let Some(allowed) = sequence.masks.get(index).and_then(Option::as_ref) {
                masks.push(row as u32);
                masks.extend_from_slice(allowed.words());
            }
            best.extend(draws_on_device(sampling, &logits).then(|| sampling.draw_query(row, position)));
            leading.extend(sampling.truncates().then(|| sampling.leading_query(row)));
            leading.extend(sampling.logprobs.map(|_| Query::greedy(row)));
            row += 1;
        }
    }
    logits.adjust(program, penalties);
    logits.forbid(program, masks);
    let is_taught = has_learner && sequences.iter().any(Sequence::uses_all_lookups);
    let keep = if is_taught { LEARNT_TOKENS.min(logits.vocabulary) } else { 1 };
    let best = logits.rank_and_read(program, TopK { keep, ..logits.best }, &best);
    let leading = logits.rank_and_read(program, logits.leading, &leading);
    Tickets { logits, best, leading, raw_rows, has_learner }
}

impl Tickets {
    /// Takes the candidates in the order in which [`record_ranking`] asked for them.
    pub fn verdicts(self, results: &Results, sequences: &[Sequence]) -> Vec<Vec<Verdict>> {
        let (mut best, mut leading) = (self.best.candidates(results), self.leading.candidates(results));
        let (vocabulary, mut row, mut all) = (self.logits.vocabulary, 0, Vec::new());
        for (sequence, raw_rows) in sequences.iter().zip(self.raw_rows) {
            let (sampling, mut verdicts) = (&sequence.sampling, Vec::new());
            row += sequence.scored_rows();
            for index in 0..sequence.logit_rows() {
                let drawn = draws_on_device(sampling, &self.logits).then(|| best.next()).flatten();
                let to_cut = sampling.truncates().then(|| leading.next()).flatten();
                let likeliest = sampling.logprobs.and_then(|_| leading.next());
                let position = sequence.tokens.len() + sequence.path_to(index).len();
                let taught =
                    to_cut.as_ref().or(drawn.as_ref()).filter(|_| self.has_learner && sequence.uses_all_lookups());
                let leading = taught.map(|ranked| chances(sampling, ranked)).unwrap_or_default();
                let choice = choose(sampling, drawn, to_cut, (row, position), vocabulary);
                let logits = raw_rows.map(|rows| floats(&results[rows][index * vocabulary..][..vocabulary]).to_vec());
                verdicts.push(Verdict { choice, logits, likeliest, leading });
                row += 1;
            }
            all.push(verdicts);
        }
        all
    }
}

/// A faulty row gives none, since no comparison with NaN holds.
fn chances(sampling: &Sampling, Candidates { tokens, log_sum }: &Candidates) -> Vec<(u32, f32)> {
    let chance = |&(id, logit): &(u32, f32)| (id, (logit * sampling.scale() - log_sum).exp());
    tokens.iter().take(LEARNT_TOKENS).map(chance).filter(|&(_, chance)| chance > 0.0 && chance < 2.0).collect()
}

fn choose(
    sampling: &Sampling,
    drawn: Option<Candidates>,
    leading: Option<Candidates>,
    (row, position): (usize, usize),
    vocabulary: usize,
) -> Choice {
    let Some(log_sum) = leading.as_ref().or(drawn.as_ref()).map(|ranked| ranked.log_sum).filter(|sum| sum.is_finite())
    else {
        return Choice::NotFinite;
    };
    let drawn = drawn.map(|best| best.tokens[0]);
    let token = match &leading {
        Some(leading) => (sampling.draw_truncated(leading, vocabulary, position))
            .or_else(|| drawn.filter(|&(id, _)| sampling.surely_keeps(leading, id))),
        None => drawn,
    };
    token.map_or(Choice::Open { row, log_sum }, |(id, logit)| Choice::Token(id, logit))
}

/// Settles the open choices that acceptance might reach, with one more wait for all of them.
pub(super) fn settle_from_whole_rows(
    model: &mut Model,
    devices: &mut Devices,
    sequences: &[Sequence],
    verdicts: &mut [Vec<Verdict>],
) -> Result<()> {
    let mut tickets = BTreeMap::new();
    for (sequence, verdicts) in sequences.iter().zip(&*verdicts).filter(|(_, verdicts)| !verdicts.is_empty()) {
        let mut reachable = vec![0_usize];
        while let Some(index) = reachable.pop() {
            match verdicts[index].choice {
                Choice::Open { row, .. } => {
                    tickets.insert(row, model.logits.read(&mut model.program, row, 1));
                    reachable.extend(sequence.drafts.children(index.checked_sub(1)).map(|node| node + 1));
                }
                Choice::Token(id, _) => reachable.extend(sequence.row_after(index, id)),
                Choice::NotFinite => {}
            }
        }
    }
    if tickets.is_empty() {
        return Ok(());
    }
    let results = model.run(devices)?;
    for (sequence, verdicts) in sequences.iter().zip(verdicts) {
        // Sorting a row is slow, so only those on the accepted path are.
        let (mut next, mut position) = (Some(0), sequence.tokens.len());
        while let Some((index, Verdict { choice, .. })) = next.and_then(|index| Some((index, verdicts.get_mut(index)?)))
        {
            if let Choice::Open { row, log_sum } = *choice {
                let whole = rank_on_host(floats(&results[tickets[&row]]), sequence.sampling.top_k, log_sum);
                let token = sequence.sampling.draw_truncated(&whole, model.logits.vocabulary, position);
                *choice = token.map_or(Choice::NotFinite, |(id, logit)| Choice::Token(id, logit));
            }
            next = if let Choice::Token(id, _) = *choice { sequence.row_after(index, id) } else { None };
            position += 1;
        }
    }
    Ok(())
}

fn floats(words: &[u32]) -> &[f32] {
    bytemuck::cast_slice(words)
}
