//! From a drafter's logits to its drafts, by the request's own sampling: the same noise, cuts, penalties and bias.

use super::tree::Options;
use super::{Ask, Tree};
use crate::backend::Program;
use crate::model::{Candidates, Logits, Query, TopK, TopKTicket};
use crate::sampling::Sampling;

/// The most children of a node.
pub(crate) const WIDTH: usize = 8;

/// What a row of logits is for: a sequence, and the index of a draft in its chain.
pub(super) type Row<'a> = (&'a Ask<'a>, usize);

/// Whether the best token of one query is the draft, so that the host has nothing to decide.
pub(super) fn device_can_choose(ask: &Ask) -> bool {
    !ask.sampling.truncates() && !ask.penalties.depend_on_tokens()
}

/// Applies the bias, and the penalties of the reply so far. [`choose`] adds those of the drafts.
pub(super) fn penalize(program: &mut Program, logits: Logits, rows: &[Row]) {
    let mut entries = Vec::new();
    for (row, (ask, _)) in rows.iter().enumerate() {
        ask.penalties.add_entries(&[], row, logits.vocabulary, &mut entries);
    }
    logits.adjust(program, entries);
}

fn queries(rows: &[Row]) -> Vec<Query> {
    let query = |(row, (ask, index)): (usize, &Row)| match ask.sampling.truncates() {
        true => ask.sampling.leading_query(row),
        false => ask.sampling.draw_query(row, ask.tokens.len() + index),
    };
    rows.iter().enumerate().map(query).collect()
}

/// Reads back each row's candidates. With `feeds_next`, which needs the device to be able to choose for all rows, its
/// choices are also left in `logits.best`.
pub(super) fn rank(program: &mut Program, logits: Logits, rows: &[Row], feeds_next: bool) -> TopKTicket {
    let needs = |(ask, _): &Row| match device_can_choose(ask) {
        true if ask.branches == 0 => 1,
        true => WIDTH,
        false => usize::MAX,
    };
    let (keep, queries) = (rows.iter().map(needs).fold(1, usize::max).min(logits.leading.keep), queries(rows));
    if feeds_next && keep > 1 {
        logits.rank(program, logits.best, &queries);
    }
    logits.rank_and_read(program, if keep == 1 { logits.best } else { TopK { keep, ..logits.leading } }, &queries)
}

/// The candidate that the target would choose after `chain` from the same logits, and its probability.
pub(super) fn choose(chain: &Tree, ask: &Ask, candidates: &Candidates, vocabulary: usize) -> (u32, f32) {
    let (sampling, position) = (ask.sampling, ask.tokens.len() + chain.len());
    let (mut candidates, mut choice) = (candidates.clone(), None);
    if !device_can_choose(ask) {
        count_drafts(&mut candidates, ask, &chain.tokens().collect::<Vec<_>>());
        let truncated = sampling.truncates().then(|| sampling.draw_truncated(&candidates, vocabulary, position));
        // Where the cut lies beyond the candidates, one of them is guess enough.
        choice = truncated.flatten().or_else(|| sampling.draw_among(&candidates.tokens, position));
    }
    let (token, logit) = choice.unwrap_or(candidates.tokens[0]);
    (token, (logit * sampling.scale() - candidates.log_sum).exp())
}

/// The candidates that the target is likeliest to choose after the drafts of `path`.
pub(super) fn options(ask: &Ask, path: &[u32], candidates: &Candidates) -> Options {
    let mut candidates = candidates.clone();
    match device_can_choose(ask) {
        // Another sequence may have asked for more, which must not change this one's tree.
        true => candidates.tokens.truncate(WIDTH),
        false => count_drafts(&mut candidates, ask, path),
    }
    let mut options = match ask.sampling.is_greedy() {
        true => candidates.tokens.iter().map(|&(id, logit)| (id, (logit - candidates.log_sum).exp())).collect(),
        false => softmax(ask.sampling.noisy_scores(&candidates, ask.tokens.len() + path.len())),
    };
    options.truncate(WIDTH);
    options
}

/// Turns the chances of some options, best first, into those of being drawn with the target's noise for `position`.
/// `id` gives an option's token.
pub(super) fn weigh_by_noise<T: Copy>(
    options: &mut Vec<(T, f32)>,
    sampling: &Sampling,
    position: usize,
    id: impl Fn(&T) -> u32,
) {
    if sampling.is_greedy() || options.is_empty() {
        return;
    }
    let tokens = options.iter().map(|(option, chance)| (id(option), chance.ln() / sampling.scale())).collect();
    let scores = sampling.noisy_scores(&Candidates { tokens, log_sum: 0.0 }, position);
    // A token that is not among the options may be drawn too.
    let known: f32 = options.iter().map(|(_, chance)| chance).sum();
    let shares = softmax((0..).zip(scores).map(|(index, (_, score))| (index, score)).collect());
    *options = shares.into_iter().map(|(index, share)| (options[index as usize].0, share * known)).collect();
}

/// From scores to probabilities, best first.
pub(super) fn softmax(mut scores: Vec<(u32, f32)>) -> Options {
    scores.sort_by(|a, b| b.1.total_cmp(&a.1));
    let top = scores.first().map_or(0.0, |&(_, score)| score);
    let total: f32 = scores.iter().map(|(_, score)| (score - top).exp()).sum();
    scores.into_iter().map(|(id, score)| (id, (score - top).exp() / total)).collect()
}

/// Penalises the candidates that the chain already holds, and sorts all by their logits.
fn count_drafts(candidates: &mut Candidates, ask: &Ask, drafts: &[u32]) {
    let (scale, log_sum) = (ask.sampling.scale(), candidates.log_sum);
    let probability = |logit: f32| (logit * scale - log_sum).exp();
    let mut total = 1.0;
    for (id, logit) in &mut candidates.tokens {
        let old = std::mem::replace(logit, ask.penalties.recount(*id, *logit, drafts));
        total += probability(*logit) - probability(old);
    }
    // The subtraction may have rounded away all that the other tokens hold.
    let listed: f32 = candidates.tokens.iter().map(|&(_, logit)| probability(logit)).sum();
    candidates.log_sum += listed.max(total).ln();
    candidates.tokens.sort_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
}
