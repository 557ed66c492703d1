//! Chooses each round's drafts for the most expected tokens per measured second.
//!
//! [`Policy::plan`] decides how far the drafter runs, and [`Policy::lengths`] how many of the drafts are verified.
//! A drafter that is not expected to pay still runs while it has [`Credit`].

use super::credit::Credit;
use super::timings::{TILE_ROWS, Timings};
use super::tuning::Tuning;
use crate::model::MAX_BLOCK;

/// The rows of a round that are not the policy's to choose.
#[derive(Clone, Copy, Debug)]
pub(super) struct Load {
    /// The decoding sequences, one row each.
    pub anchors: usize,
    /// The drafts of requests with a fixed length.
    pub fixed_drafts: usize,
    /// The most drafts that may be added.
    pub room: usize,
}

impl Load {
    fn rows(self) -> usize {
        self.anchors + self.fixed_drafts
    }

    /// What a second spent on drafts counts for. The part of it that other requests lose counts twice, since drafts that
    /// only just pay speed up the easy replies and make the hard ones end later than plain.
    fn burden(self) -> f32 {
        2.0 - 1.0 / self.anchors as f32
    }
}

/// What one sequence may get: for each draft, the chance that it is accepted.
#[derive(Clone, Debug, Default)]
pub(super) struct Prospects {
    /// Of the drafts that the drafter has yet to make.
    pub expected: Vec<f32>,
    /// Of the drafts that were looked up, likeliest first. They cost nothing and are at hand.
    pub looked_up: Vec<f32>,
    /// Of the likeliest path among those. The drafter is weighed against this, since its own branches are not foreseen.
    pub looked_up_chain: Vec<f32>,
    /// The drafter must make a draft, whatever that costs, to show whether it is any good.
    pub needs_evidence: bool,
}

impl Prospects {
    /// A strong match skips the drafter.
    fn wants_drafter(&self) -> bool {
        sum(&self.expected) > sum(&self.looked_up_chain)
    }

    fn probe_depth(&self) -> usize {
        usize::from(self.needs_evidence && !self.expected.is_empty())
    }

    fn better(&self) -> &[f32] {
        if self.wants_drafter() { &self.expected } else { &self.looked_up_chain }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Plan {
    /// For each sequence, the drafts to ask the drafter for.
    pub depths: Vec<usize>,
    /// For a drafter that can stop at any step: after each number of drafts, the chance below which another does not pay.
    pub least_chances: [f32; MAX_BLOCK],
    /// The tokens per second that this round expects: what a second spent on more rows must earn.
    rate: f32,
    /// The drafter runs on credit.
    pub is_trial: bool,
    /// The drafter runs to show whether it is any good, whatever that costs.
    pub is_probe: bool,
}

#[derive(Debug)]
pub(super) struct Policy {
    tuning: &'static Tuning,
    verify: Timings,
    /// Of one pass of the drafter.
    draft: Timings,
    is_stepwise: bool,
    rollback_seconds: f32,
    credit: Credit,
}

impl Policy {
    /// `is_stepwise` says that the drafter takes a pass for each draft.
    pub fn new(tuning: &'static Tuning, most_rows: usize, is_stepwise: bool) -> Self {
        let (verify, draft) = (Timings::new(tuning, most_rows), Timings::new(tuning, most_rows));
        Self { tuning, verify, draft, is_stepwise, rollback_seconds: 0.0, credit: Credit::new(tuning) }
    }

    pub fn begin_reply(&mut self) {
        self.credit.begin_reply();
    }

    pub fn plan(&self, load: Load, prospects: &[Prospects]) -> Plan {
        let load = self.limited(load);
        let rate = |tokens: f32, lengths: &[usize], draft_seconds: f32| {
            let seconds = draft_seconds + self.pass_seconds(load, lengths);
            if self.is_fair(load, tokens, seconds) { (load.anchors as f32 + tokens) / seconds } else { 0.0 }
        };
        let rate_without = |chances: fn(&Prospects) -> &[f32]| {
            let chances: Vec<_> = prospects.iter().map(chances).collect();
            self.best(&chances, load.room, |tokens, lengths| rate(tokens, lengths, 0.0)).1
        };

        let better: Vec<&[f32]> = prospects.iter().map(Prospects::better).collect();
        let own_depths = |lengths: &[usize]| -> Vec<usize> {
            lengths.iter().zip(prospects).map(|(&length, it)| if it.wants_drafter() { length } else { 0 }).collect()
        };
        let with_drafter = |tokens, lengths: &[usize]| rate(tokens, lengths, self.draft_seconds(&own_depths(lengths)));
        let (lengths, rate_with) = self.best(&better, load.room, with_drafter);

        let is_trial = rate_with <= rate_without(|it| &it.looked_up_chain);
        let rate = rate_with.max(rate_without(|it| &it.looked_up));
        let depths = match is_trial {
            true => self.trial_depths(load, own_depths(&better.iter().map(|it| it.len()).collect::<Vec<_>>())),
            false => own_depths(&lengths),
        };
        let with_probe = |(depth, it): (usize, &Prospects)| depth.max(it.probe_depth());
        let depths: Vec<usize> = depths.into_iter().zip(prospects).map(with_probe).collect();
        let price = rate.max(self.fair_rate(load));
        let least_chances = std::array::from_fn(|drafts| price * self.seconds_per_draft(load, &depths, drafts));
        let is_probe = prospects.iter().any(|it| it.probe_depth() > 0);
        Plan { depths: spread(depths.into_iter(), load.room), least_chances, rate, is_trial, is_probe }
    }

    /// The tokens that each second beyond a plain step must bring.
    fn fair_rate(&self, load: Load) -> f32 {
        load.burden() * load.anchors as f32 / self.plain_seconds(load)
    }

    fn is_fair(&self, load: Load, tokens: f32, seconds: f32) -> bool {
        tokens >= self.fair_rate(load) * (seconds - self.plain_seconds(load))
    }

    fn limited(&self, load: Load) -> Load {
        let most = self.tuning.opening_depths.get(self.verify.passes()).map_or(load.room, |depth| depth * load.anchors);
        Load { room: load.room.min(most), ..load }
    }

    /// A few of the `possible` drafts if the credit covers them, and otherwise none.
    fn trial_depths(&self, load: Load, possible: Vec<usize>) -> Vec<usize> {
        let depths: Vec<usize> = possible.iter().map(|&depth| depth.min(self.tuning.trial_depth)).collect();
        let steps = load.anchors as f32 * self.draft_seconds(&depths) / self.plain_seconds(load);
        if self.credit.covers(steps) { depths } else { vec![0; depths.len()] }
    }

    /// What one more step of the drafter and one more row cost each sequence that has made so many `drafts`.
    fn seconds_per_draft(&self, load: Load, depths: &[usize], drafts: usize) -> f32 {
        let drafting = depths.iter().filter(|&&depth| depth > 0).count().max(1);
        let seconds = |more: usize| self.verify.estimate(load.rows() + (drafts + more) * drafting);
        // Kernels work in tiles, so a row may be free, or may bring the next ones with it.
        let row_seconds =
            (1..=TILE_ROWS).map(|rows| (seconds(rows) - seconds(0)) / rows as f32).fold(f32::MAX, f32::min);
        (self.draft_seconds(&vec![1; drafting]) + row_seconds.max(0.0)) / drafting as f32
    }

    /// How many of each sequence's drafts to verify, given their chances of acceptance, likeliest first.
    pub fn lengths(&self, load: Load, plan: &Plan, chances: &[&[f32]]) -> Vec<usize> {
        let load = self.limited(load);
        let surplus = |tokens: f32, lengths: &[usize]| {
            let seconds = self.pass_seconds(load, lengths);
            if self.is_fair(load, tokens, seconds) { tokens - plan.rate * seconds } else { f32::MIN }
        };
        let lengths = self.best(chances, load.room, surplus).0;
        let likely = |chances: &[f32]| chances.iter().filter(|&&chance| chance > self.tuning.likely).count();
        let each = lengths.into_iter().zip(chances).zip(&plan.depths);
        let wanted = each.map(|((length, chances), &depth)| match plan.is_trial && depth > 0 {
            true => length.max(likely(chances)),
            false => length,
        });
        spread(wanted, load.room)
    }

    /// Takes drafts in order of their chance, and stops where `score(expected tokens, lengths)` is highest.
    fn best(&self, chances: &[&[f32]], room: usize, score: impl Fn(f32, &[usize]) -> f32) -> (Vec<usize>, f32) {
        let each =
            chances.iter().enumerate().flat_map(|(index, chain)| chain.iter().map(move |&chance| (chance, index)));
        let mut drafts: Vec<(f32, usize)> = each.collect();
        drafts.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut lengths, mut tokens) = (vec![0; chances.len()], 0.0);
        let mut best = (lengths.clone(), score(tokens, &lengths));
        for (chance, index) in drafts.into_iter().take(room) {
            tokens += chance;
            lengths[index] += 1;
            let score = score(tokens, &lengths);
            if score > best.1 {
                best = (lengths.clone(), score);
            }
        }
        best
    }

    fn plain_seconds(&self, load: Load) -> f32 {
        self.verify.optimistic_seconds(load.rows())
    }

    fn pass_seconds(&self, load: Load, lengths: &[usize]) -> f32 {
        match lengths.iter().sum() {
            0 => self.plain_seconds(load),
            // No estimate may make more rows seem quicker than none.
            drafts => {
                self.verify.optimistic_seconds(load.rows() + drafts).max(self.plain_seconds(load))
                    + self.rollback_seconds
            }
        }
    }

    /// The passes that the drafter takes for these depths, and the rows of the first.
    fn draft_passes(&self, depths: &[usize]) -> (usize, usize) {
        let sequences = depths.iter().filter(|&&depth| depth > 0).count();
        match self.is_stepwise {
            true => (depths.iter().copied().max().unwrap_or(0), sequences),
            false => (sequences.min(1), sequences + depths.iter().sum::<usize>()),
        }
    }

    fn draft_seconds(&self, depths: &[usize]) -> f32 {
        let (passes, rows) = self.draft_passes(depths);
        let is_known = self.draft.passes() > 0 && self.verify.passes() > 0;
        passes as f32
            * if is_known {
                self.draft.optimistic_seconds(rows)
            } else {
                self.tuning.assumed_draft_cost * self.verify.estimate(rows)
            }
    }

    pub fn drafted(&mut self, depths: &[usize], seconds: f32) {
        if let (passes @ 1.., rows) = self.draft_passes(depths) {
            self.draft.record(rows, seconds / passes as f32);
        }
    }

    /// What of a drafter's `seconds` counts against its credit, if it also took in a long backlog, such as the prompt.
    /// That says nothing about the cost of drafts, so only the part of it counts that other requests spent waiting.
    pub fn drafted_after_backlog(&mut self, load: Load, depths: &[usize], seconds: f32) -> f32 {
        let expected = self.draft_seconds(depths);
        if seconds < expected && self.verify.passes() > 0 {
            self.drafted(depths, seconds);
        }
        seconds - (seconds - expected).max(0.0) / load.anchors as f32
    }

    pub fn verified(&mut self, rows: usize, seconds: f32) {
        self.verify.record(rows, seconds);
    }

    pub fn rolled_back(&mut self, seconds: f32) {
        // A slow first run must not count against drafting for long.
        let seconds = seconds.min(self.verify.estimate(1));
        let speed = if seconds < self.rollback_seconds { 0.5 } else { 0.2 };
        self.rollback_seconds += speed * (seconds - self.rollback_seconds);
    }

    /// Books a round in which the drafter ran for `draft_seconds`, and `accepted` of its `verified` drafts were kept.
    pub fn settle(&mut self, load: Load, draft_seconds: f32, verified: usize, accepted: usize) {
        if self.verify.passes() > 1 {
            let rollback_seconds = if verified > 0 { self.rollback_seconds } else { 0.0 };
            let seconds = draft_seconds + self.verify.estimate(load.rows() + verified) + rollback_seconds;
            let extra_steps = seconds / self.verify.estimate(load.rows()) - 1.0;
            self.credit
                .book((load.anchors + accepted) as f32, load.anchors as f32 * (1.0 + load.burden() * extra_steps));
        }
    }
}

fn sum(chances: &[f32]) -> f32 {
    chances.iter().sum()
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

#[cfg(test)]
mod fit;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;
