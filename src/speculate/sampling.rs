//! Choosing a token from a row of logits.
//!
//! Sampling is Gumbel-max with noise hashed from (seed, position, token). It keeps no generator state, so a row that is
//! thrown away uses nothing up, and drafted output equals plain output for the same seed.

use std::collections::BTreeMap;

use super::Logprobs;
use crate::Result;
use crate::backend::{gumbel, mix};
use crate::error::ensure;
use crate::model::Query;

const MAX_LOGPROBS: usize = 20;
const MAX_BIASES: usize = 1024;
/// Each row of a block has its own penalties, so a request with very many drafts less.
const MAX_BLOCK_PENALTIES: usize = 1 << 17;
/// Below this a temperature is greedy; its inverse could overflow.
const LEAST_TEMPERATURE: f32 = 1e-5;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Sampling {
    pub temperature: f32,
    /// 0 keeps all.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub logit_bias: BTreeMap<u32, f32>,
    pub logprobs: Option<usize>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: 0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: BTreeMap::new(),
            logprobs: None,
        }
    }
}

impl Sampling {
    pub fn validate(&self, vocabulary: usize) -> Result<()> {
        let biases = self.logit_bias.values().map(|&bias| ("logit_bias", bias, -100.0, 100.0));
        let ranges = [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
            ("presence_penalty", self.presence_penalty, -100.0, 100.0),
            ("frequency_penalty", self.frequency_penalty, -100.0, 100.0),
        ];
        for (name, value, least, most) in ranges.into_iter().chain(biases) {
            ensure!(
                (least..=most).contains(&value),
                InvalidInput,
                "{name} is {value}; it must be from {least} to {most}"
            );
        }
        if let Some(&id) = self.logit_bias.keys().next_back() {
            ensure!(
                (id as usize) < vocabulary,
                InvalidInput,
                "logit_bias names token {id}; the vocabulary has {vocabulary}"
            );
        }
        ensure!(self.logit_bias.len() <= MAX_BIASES, InvalidInput, "logit_bias may name at most {MAX_BIASES} tokens");
        let logprobs = self.logprobs.unwrap_or(0);
        ensure!(
            logprobs <= MAX_LOGPROBS,
            InvalidInput,
            "{logprobs} logprobs were asked for; the most is {MAX_LOGPROBS}"
        );
        Ok(())
    }

    pub(super) fn is_greedy(&self) -> bool {
        self.temperature < LEAST_TEMPERATURE || self.top_k == 1
    }

    /// Whether the choice needs the leading tokens, and not only the best under the noise.
    pub(super) fn truncates(&self) -> bool {
        !self.is_greedy() && (self.top_k > 0 || self.top_p < 1.0 || self.min_p > 0.0)
    }

    fn noise_key(&self, position: usize) -> u32 {
        mix(mix(mix(self.seed as u32) ^ (self.seed >> 32) as u32).wrapping_add(mix(position as u32 ^ 0x9e37_79b9)))
    }

    /// The query whose best token is the choice for `position`, short of truncation. The drafter asks the same.
    pub(super) fn draw(&self, row: usize, position: usize) -> Query {
        match self.is_greedy() {
            true => Query { row, scale: 1.0, noise: None },
            false => Query { row, scale: 1.0 / self.temperature, noise: Some(self.noise_key(position)) },
        }
    }

    /// Applies top-k, top-p and min-p to the leading (id, logit) pairs, and draws among those left.
    /// `None` if tokens beyond these might be left too.
    pub(super) fn draw_truncated(&self, leading: &Ranked, vocabulary: usize, position: usize) -> Option<(u32, f32)> {
        let scale = 1.0 / self.temperature;
        let top_k = if self.top_k == 0 { vocabulary } else { self.top_k.min(vocabulary) };
        let candidates = &leading.tokens[..top_k.min(leading.tokens.len())];
        let complete = candidates.len() == top_k;
        if !complete && top_k < vocabulary && self.top_p < 1.0 {
            return None;
        }
        let top = f64::from(candidates[0].1 * scale);
        let weight = |&(_, logit): &(u32, f32)| (f64::from(logit * scale) - top).exp();
        let total =
            if complete { candidates.iter().map(weight).sum() } else { (f64::from(leading.log_sum) - top).exp() };
        let mut mass = 0.0;
        let inside = |candidate: &&(u32, f32)| {
            let before = mass;
            mass += weight(candidate);
            let in_nucleus = before == 0.0 || self.top_p >= 1.0 || before < f64::from(self.top_p) * total;
            in_nucleus && weight(candidate) >= f64::from(self.min_p)
        };
        let kept = &candidates[..candidates.iter().take_while(inside).count()];
        if !complete && kept.len() == candidates.len() {
            return None;
        }
        let key = self.noise_key(position);
        let score = |&(id, logit): &(u32, f32)| logit.mul_add(scale, gumbel(key, id));
        kept.iter().copied().max_by(|a, b| score(a).total_cmp(&score(b)).then(b.0.cmp(&a.0)))
    }
}

/// The answer to one query: (id, logit), best first.
pub(super) struct Ranked {
    pub tokens: Vec<(u32, f32)>,
    pub log_sum: f32,
}

impl Ranked {
    /// Ranks a row on the host, for a cut that lies beyond what the device returned. A `top_k` of 0 keeps all.
    pub fn from_row(row: &[f32], top_k: usize, log_sum: f32) -> Self {
        let mut tokens: Vec<(u32, f32)> = (0..).zip(row.iter().copied()).collect();
        let best_first = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if (1..tokens.len()).contains(&top_k) {
            tokens.select_nth_unstable_by(top_k, best_first);
            tokens.truncate(top_k);
        }
        tokens.sort_unstable_by(best_first);
        Self { tokens, log_sum }
    }

    pub fn logprobs(&self, chosen_logit: f32, count: usize) -> Logprobs {
        let logprob = |logit: f32| (logit - self.log_sum).min(0.0);
        let top = self.tokens.iter().take(count).map(|&(id, logit)| (id, logprob(logit))).collect();
        Logprobs { logprob: logprob(chosen_logit), top }
    }
}

/// The tokens that penalties apply to. The repetition penalty counts the prompt too; the others count the reply only.
#[derive(Debug)]
pub(super) struct Penalties {
    /// Each token seen or biased: whether it was seen, and how often in the reply.
    counts: BTreeMap<u32, (bool, u32)>,
    active: bool,
}

impl Penalties {
    pub fn new(sampling: &Sampling, prompt: &[u32]) -> Self {
        let mut counts: BTreeMap<_, _> = sampling.logit_bias.keys().map(|&id| (id, (false, 0))).collect();
        let repetition = sampling.repetition_penalty != 1.0;
        if repetition {
            counts.extend(prompt.iter().map(|&id| (id, (true, 0))));
        }
        Self { counts, active: repetition || sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0 }
    }

    pub fn most_drafts(&self) -> usize {
        MAX_BLOCK_PENALTIES / self.counts.len().max(1)
    }

    pub fn count(&mut self, token: u32) {
        if self.active {
            let entry = self.counts.entry(token).or_default();
            *entry = (true, entry.1 + 1);
        }
    }

    /// Appends the [`Adjust`](crate::backend::Adjust) entries of a verify block. Each row counts the drafts before it.
    pub fn entries(
        &self,
        sampling: &Sampling,
        drafts: &[u32],
        first_word: usize,
        vocabulary: usize,
        out: &mut Vec<u32>,
    ) {
        let mut so_far = Self { counts: self.counts.clone(), active: self.active };
        for row in 0..=drafts.len() {
            for (&id, &(seen, count)) in &so_far.counts {
                let repetition = if seen { sampling.repetition_penalty } else { 1.0 };
                let penalty =
                    sampling.frequency_penalty * count as f32 + sampling.presence_penalty * count.min(1) as f32;
                let bias = sampling.logit_bias.get(&id).unwrap_or(&0.0) - penalty;
                let word = (first_word + row * vocabulary) as u32 + id;
                out.extend([word, repetition.recip().to_bits(), repetition.to_bits(), bias.to_bits()]);
            }
            drafts.get(row).into_iter().for_each(|&draft| so_far.count(draft));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranked(logits: &[f32], temperature: f32) -> Ranked {
        Ranked::from_row(logits, 0, logits.iter().map(|logit| (logit / temperature).exp()).sum::<f32>().ln())
    }

    fn assert_distribution(sampling: Sampling, expected: [f32; 5]) {
        let row = ranked(&[0.1_f32, 0.4, 0.05, 0.25, 0.2].map(f32::ln), sampling.temperature);
        let mut counts = [0.0_f32; 5];
        for position in 0..40_000 {
            counts[sampling.draw_truncated(&row, 5, position).unwrap().0 as usize] += 1.0;
        }
        let total: f32 = expected.iter().sum();
        for (count, share) in counts.into_iter().zip(expected) {
            approx::assert_abs_diff_eq!(
                count / 40_000.0,
                share / total,
                epsilon = if share == 0.0 { 0.0 } else { 0.01 }
            );
        }
    }

    #[test]
    fn draws_follow_the_truncated_distribution() {
        let base = || Sampling { temperature: 1.0, seed: 5, ..Sampling::default() };
        assert_distribution(base(), [0.1, 0.4, 0.05, 0.25, 0.2]);
        assert_distribution(Sampling { temperature: 0.5, ..base() }, [0.01, 0.16, 0.0025, 0.0625, 0.04]);
        assert_distribution(Sampling { top_k: 2, ..base() }, [0.0, 0.4, 0.0, 0.25, 0.0]);
        assert_distribution(Sampling { top_p: 0.7, ..base() }, [0.0, 0.4, 0.0, 0.25, 0.2]);
        assert_distribution(Sampling { top_p: 0.0, ..base() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_distribution(Sampling { top_k: 3, top_p: 0.7, ..base() }, [0.0, 0.4, 0.0, 0.25, 0.0]);
        assert_distribution(Sampling { min_p: 0.2, ..base() }, [0.1, 0.4, 0.0, 0.25, 0.2]);
    }

    #[test]
    fn a_cut_beyond_the_leading_tokens_asks_for_the_whole_row() {
        let mut leading = ranked(&[0.0; 10], 1.0);
        leading.tokens.truncate(4);
        let draw = |top_p| Sampling { temperature: 1.0, top_p, ..Sampling::default() }.draw_truncated(&leading, 10, 0);
        assert!(draw(0.25).is_some() && draw(0.9).is_none());
    }
}
