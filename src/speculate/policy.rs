//! Chooses each round's draft lengths for the most expected tokens per measured second.

use super::costs::Timings;

/// The share of the time that may go to trying a drafter that has not been paying.
const PROBE_SHARE: f32 = 0.01;
/// After this many rounds with drafts and no figure for a pass without, one such pass is timed.
const ROUNDS_BEFORE_PLAIN: u32 = 48;
/// Drafting must promise this much over plain decoding, so that it does not flap at break-even.
const MARGIN: f32 = 1.04;
/// A draft with this chance of acceptance is verified in a probe, whatever its row is thought to cost.
const LIKELY: f32 = 0.6;

/// The rows of a round that are not the policy's to choose.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    /// The decoding sequences, one row each.
    pub anchors: usize,
    /// The drafts of requests with a fixed length.
    pub fixed_drafts: usize,
    /// The most drafts that may be added.
    pub room: usize,
    /// The pass holds no prompt rows, so its time will tell what its width costs.
    pub timed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Policy {
    verify: Timings,
    draft: Timings,
    rollback: f32,
    /// Seconds saved up for the next probe.
    probe_credit: f32,
    rounds_without_plain: u32,
    /// The tokens per second that this round's plan expects: what a second spent on more rows must earn.
    rate: f32,
    /// This round drafts although it is not expected to pay.
    probing: bool,
}

impl Policy {
    /// How many drafts to ask for, given each sequence's chances of acceptance by position. All 0 runs no drafter.
    pub fn depths(&mut self, load: Load, expected: &[Vec<f32>]) -> Vec<usize> {
        let base = load.anchors + load.fixed_drafts;
        self.probing = false;
        let everything = || spread(expected.iter().map(Vec::len), load.room);
        if self.verify.is_empty() || self.draft.is_empty() {
            self.rate = 0.0;
            return everything();
        }
        let plain_rate = load.anchors as f32 / self.verify.estimate(base);
        let rate = |tokens: f32, drafts: usize| {
            let drafting = self.draft.estimate(expected.len() + deeper(drafts, expected.len()).min(total(expected)));
            (load.anchors as f32 + tokens) / (drafting + self.pass_seconds(base, drafts))
        };
        let (lengths, drafted_rate) = best(expected, load.room, rate);
        self.rate = plain_rate.max(drafted_rate);

        if load.timed && self.rounds_without_plain >= ROUNDS_BEFORE_PLAIN && !self.verify.knows(base) {
            return vec![0; expected.len()];
        }
        if drafted_rate > plain_rate * MARGIN {
            let wanted = lengths.iter().zip(expected).map(|(&length, chances)| deeper(length, 1).min(chances.len()));
            return spread(wanted, load.room);
        }
        let probe = spread(expected.iter().map(|chances| chances.len().min(7)), load.room);
        let drafting = self.draft.estimate(expected.len() + probe.iter().sum::<usize>());
        // Likely drafts earn some of their time back, so they are tried more often.
        let likely = expected.iter().zip(&probe).flat_map(|(chances, &depth)| &chances[..depth]);
        let (count, tokens) = likely.filter(|&&chance| chance > LIKELY).fold((0, 0.0), |sum, c| (sum.0 + 1, sum.1 + c));
        let loss = drafting + self.pass_seconds(base, count) - (load.anchors as f32 + tokens) / plain_rate;
        if self.probe_credit < loss.max(drafting / 8.0) {
            return vec![0; expected.len()];
        }
        (self.probe_credit, self.probing) = (0.0, true);
        probe
    }

    /// How many of each sequence's drafts to verify, given their chances of acceptance.
    pub fn lengths(&self, load: Load, chances: &[Vec<f32>]) -> Vec<usize> {
        let base = load.anchors + load.fixed_drafts;
        let gain = |tokens: f32, drafts: usize| match self.rate > 0.0 {
            true => tokens - self.rate * self.pass_seconds(base, drafts),
            // Nothing has been timed: only hopeless drafts are left out.
            false => tokens - 0.1 * drafts as f32,
        };
        let (lengths, _) = best(chances, load.room, gain);
        // A probe tests the cost of a wide pass too, in case that figure is what keeps drafting off.
        let likely = |chances: &Vec<f32>| chances.iter().filter(|&&chance| self.probing && chance > LIKELY).count();
        lengths.into_iter().zip(chances).map(|(length, chances)| length.max(likely(chances))).collect()
    }

    fn pass_seconds(&self, base: usize, drafts: usize) -> f32 {
        self.verify.estimate(base + drafts) + if drafts > 0 { self.rollback } else { 0.0 }
    }

    pub fn drafted(&mut self, rows: usize, seconds: f32) {
        self.draft.record(rows, seconds);
    }

    pub fn verified(&mut self, anchors: usize, drafts: usize, seconds: f32) {
        self.verify.record(anchors + drafts, seconds);
        self.probe_credit += PROBE_SHARE * seconds;
        self.rounds_without_plain = if drafts > 0 { self.rounds_without_plain + 1 } else { 0 };
    }

    pub fn rolled_back(&mut self, seconds: f32) {
        // A slow first run must not count against drafting for long.
        let seconds = seconds.min(self.verify.estimate(1));
        self.rollback += (seconds - self.rollback) * if seconds < self.rollback { 0.5 } else { 0.2 };
    }
}

/// Drafts are asked for beyond the length that pays on average, since confident ones pay further.
fn deeper(drafts: usize, sequences: usize) -> usize {
    2 * drafts + 2 * sequences
}

fn total(chances: &[Vec<f32>]) -> usize {
    chances.iter().map(Vec::len).sum()
}

/// Cuts the longest wishes until they add up to at most `room`.
pub(crate) fn spread(wishes: impl Iterator<Item = usize>, room: usize) -> Vec<usize> {
    let mut shares: Vec<usize> = wishes.collect();
    let mut order: Vec<usize> = (0..shares.len()).collect();
    order.sort_by_key(|&index| shares[index]);
    let mut left = room;
    for (served, &index) in order.iter().enumerate() {
        shares[index] = shares[index].min(left.div_ceil(order.len() - served));
        left -= shares[index];
    }
    shares
}

/// Takes drafts in order of their chance, and stops where `score(expected tokens, drafts)` is highest.
fn best(chances: &[Vec<f32>], room: usize, score: impl Fn(f32, usize) -> f32) -> (Vec<usize>, f32) {
    let each = chances.iter().enumerate().flat_map(|(index, chain)| chain.iter().map(move |&chance| (chance, index)));
    let mut drafts: Vec<(f32, usize)> = each.collect();
    drafts.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (mut tokens, mut count, mut highest) = (0.0, 0, score(0.0, 0));
    for (taken, (chance, _)) in drafts.iter().take(room).enumerate() {
        tokens += chance;
        // Timing noise alone must not bring in a draft that has no chance.
        if *chance > 0.03 && score(tokens, taken + 1) > highest {
            (count, highest) = (taken + 1, score(tokens, taken + 1));
        }
    }
    let mut lengths = vec![0; chances.len()];
    drafts[..count].iter().for_each(|&(_, index)| lengths[index] += 1);
    (lengths, highest)
}

#[cfg(test)]
mod tests;
