//! From a drafter's logits to its drafts, by the request's own sampling: the same noise, cuts, penalties and bias.

use super::{Ask, Chain};
use crate::backend::Program;
use crate::model::{Candidates, Logits, TopKTicket};

/// What a row of logits is for: a sequence, and the index of a draft in its chain.
pub(super) type Row<'a> = (&'a Ask<'a>, usize);

/// Whether the best token of one query is the draft, so that the host has nothing to decide.
pub(super) fn device_can_choose(ask: &Ask) -> bool {
    !ask.sampling.truncates() && !ask.penalties.depend_on_tokens()
}

/// Applies the bias, and the penalties of the reply so far. [`extend`] adds those of the drafts.
pub(super) fn penalize(program: &mut Program, logits: Logits, rows: &[Row]) {
    let mut entries = Vec::new();
    for (row, (ask, _)) in rows.iter().enumerate() {
        ask.penalties.add_entries(&[], row, logits.vocabulary, &mut entries);
    }
    logits.adjust(program, entries);
}

/// Reads back each row's candidates. If the device can choose for all rows, its choices are in `logits.best`.
pub(super) fn rank(program: &mut Program, logits: Logits, rows: &[Row]) -> TopKTicket {
    let query = |(row, (ask, index)): (usize, &Row)| match ask.sampling.truncates() {
        true => ask.sampling.leading_query(row),
        false => ask.sampling.draw_query(row, ask.tokens.len() + index),
    };
    let top_k = if rows.iter().all(|(ask, _)| device_can_choose(ask)) { logits.best } else { logits.leading };
    logits.rank_and_read(program, top_k, &rows.iter().enumerate().map(query).collect::<Vec<_>>())
}

/// Adds the candidate that the target would choose from the same logits.
pub(super) fn extend(chain: &mut Chain, ask: &Ask, mut candidates: Candidates, vocabulary: usize) {
    let (sampling, position) = (ask.sampling, ask.tokens.len() + chain.tokens.len());
    let mut choice = None;
    if !device_can_choose(ask) {
        count_drafts(&mut candidates, ask, &chain.tokens);
        let truncated = sampling.truncates().then(|| sampling.draw_truncated(&candidates, vocabulary, position));
        // Where the cut lies beyond the candidates, one of them is guess enough.
        choice = truncated.flatten().or_else(|| sampling.draw_among(&candidates.tokens, position));
    }
    let (token, logit) = choice.unwrap_or(candidates.tokens[0]);
    chain.push(token, (logit * sampling.scale() - candidates.log_sum).exp());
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
