//! The draw itself: noise, and the cuts of top-k, top-p and min-p.

use super::Sampling;
use crate::backend::{gumbel, mix};
use crate::model::{Candidates, Query};

impl Sampling {
    fn noise_key(&self, position: usize) -> u32 {
        mix(mix(mix(self.seed as u32) ^ (self.seed >> 32) as u32).wrapping_add(mix(position as u32 ^ 0x9e37_79b9)))
    }

    /// One over the temperature, and 1 when greedy.
    pub fn scale(&self) -> f32 {
        if self.is_greedy() { 1.0 } else { 1.0 / self.temperature }
    }

    /// The query whose best token is the draw for `position` from the whole row.
    pub fn draw_query(&self, row: usize, position: usize) -> Query {
        Query { row, scale: self.scale(), noise: (!self.is_greedy()).then(|| self.noise_key(position)) }
    }

    /// The query for the candidates of [`Sampling::draw_truncated`].
    pub fn leading_query(&self, row: usize) -> Query {
        Query { row, scale: self.scale(), noise: None }
    }

    /// Draws among these (id, logit) pairs, with no cut.
    pub fn draw_among(&self, tokens: &[(u32, f32)], position: usize) -> Option<(u32, f32)> {
        let score = self.score_at(position);
        tokens.iter().copied().max_by(|a, b| score(a).total_cmp(&score(b)).then(b.0.cmp(&a.0)))
    }

    /// From an id and its logit to the score, of which the highest is drawn.
    fn score_at(&self, position: usize) -> impl Fn(&(u32, f32)) -> f32 {
        let Query { scale, noise, .. } = self.draw_query(0, position);
        move |&(id, logit)| logit.mul_add(scale, noise.map_or(0.0, |key| gumbel(key, id)))
    }

    /// The scores of those leading tokens that would pass the cuts if there were no others.
    pub fn noisy_scores(&self, leading: &Candidates, position: usize) -> Vec<(u32, f32)> {
        let top_k = if self.top_k == 0 { usize::MAX } else { self.top_k };
        let (tokens, score) = (&leading.tokens[..top_k.min(leading.tokens.len())], self.score_at(position));
        self.cut(tokens, None).iter().map(|token| (token.0, score(token))).collect()
    }

    /// Applies top-k, top-p and min-p to the leading tokens, and draws among those left.
    /// `None` if tokens beyond these might be left too.
    pub fn draw_truncated(&self, leading: &Candidates, vocabulary: usize, position: usize) -> Option<(u32, f32)> {
        let top_k = if self.top_k == 0 { vocabulary } else { self.top_k.min(vocabulary) };
        let tokens = &leading.tokens[..top_k.min(leading.tokens.len())];
        let has_all_of_top_k = tokens.len() == top_k;
        // Top-p is a share of what top-k leaves, and the device has summed only the whole row.
        if !has_all_of_top_k && top_k < vocabulary && self.top_p < 1.0 {
            return None;
        }
        let kept = self.cut(tokens, (!has_all_of_top_k).then_some(leading.log_sum));
        if !has_all_of_top_k && kept.len() == tokens.len() {
            return None;
        }
        self.draw_among(kept, position)
    }

    /// With a top-k beyond the leading tokens: whether `id` passes the cuts, whatever the other tokens are. If the
    /// draw from the whole row does, it is also the draw from those that pass.
    pub fn surely_keeps(&self, leading: &Candidates, id: u32) -> bool {
        // More tokens would raise the total, and so only widen the nucleus.
        self.cut(&leading.tokens, None).iter().any(|&(kept, _)| kept == id)
    }

    /// The start of `tokens` that top-p and min-p leave. The total is that of `log_sum`, or else of these tokens.
    fn cut<'a>(&self, tokens: &'a [(u32, f32)], log_sum: Option<f32>) -> &'a [(u32, f32)] {
        let scale = self.scale();
        let top = f64::from(tokens[0].1 * scale);
        let weight = |&(_, logit): &(u32, f32)| (f64::from(logit * scale) - top).exp();
        let total = log_sum.map_or_else(|| tokens.iter().map(weight).sum(), |sum| (f64::from(sum) - top).exp());
        let mut mass = 0.0;
        let passes = |token: &&(u32, f32)| {
            let before = mass;
            mass += weight(token);
            let in_nucleus = before == 0.0 || self.top_p >= 1.0 || before < f64::from(self.top_p) * total;
            in_nucleus && weight(token) >= f64::from(self.min_p)
        };
        &tokens[..tokens.iter().take_while(passes).count()]
    }
}

/// Ranks a whole row, for a cut that lies beyond what the device returned. A `top_k` of 0 keeps all.
pub(crate) fn rank_on_host(row: &[f32], top_k: usize, log_sum: f32) -> Candidates {
    let mut tokens: Vec<(u32, f32)> = (0..).zip(row.iter().copied()).collect();
    let best_first = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if (1..tokens.len()).contains(&top_k) {
        tokens.select_nth_unstable_by(top_k, best_first);
        tokens.truncate(top_k);
    }
    tokens.sort_unstable_by(best_first);
    Candidates { tokens, log_sum }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranked(logits: &[f32], temperature: f32) -> Candidates {
        rank_on_host(logits, 0, logits.iter().map(|logit| (logit / temperature).exp()).sum::<f32>().ln())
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

    #[test]
    fn a_winner_that_is_certain_to_pass_the_cut_is_the_whole_rows_draw() {
        let logits: Vec<f32> = (0..300).map(|id| -((id * 7 % 300) as f32) / 25.0).collect();
        let (row, mut settled) = (ranked(&logits, 1.0), 0);
        let leading = Candidates { tokens: row.tokens[..64].to_vec(), ..row };
        for (position, (top_p, min_p)) in (0..3000).zip([(1.0, 0.0), (0.9, 0.0), (0.97, 0.2)].into_iter().cycle()) {
            let sampling = Sampling { temperature: 1.0, top_k: 100, top_p, min_p, ..Sampling::default() };
            let winner = sampling.draw_among(&row.tokens, position).unwrap();
            if sampling.surely_keeps(&leading, winner.0) {
                assert_eq!(Some(winner), sampling.draw_truncated(&row, 300, position));
                settled += 1;
            }
        }
        assert!((2400..3000).contains(&settled), "{settled}");
    }
}
