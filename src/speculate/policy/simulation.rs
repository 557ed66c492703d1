//! Simulated devices and drafters, so that neither the policy's tests nor its fit depend on a clock.

use super::{Load, Policy, Prospects};
use crate::backend::mix;
use crate::draft::Tree;
use crate::speculate::acceptance::Acceptance;
use crate::speculate::offer::Offer;
use crate::speculate::probation::Probation;
use crate::speculate::proposers::Guesser;
use crate::speculate::tuning::{FITTED, Tuning};

/// The time of a pass by its rows, where one row takes 1.
pub(super) type Costs = fn(usize) -> f32;

pub(super) const MEMORY_BOUND: Costs = |rows| 1.0 + 0.07 * (rows - 1) as f32;
/// 16 rows cost 4, 6 and 9 times one row; the second goes by tiles of four rows.
pub(super) const COMPUTE_BOUND: [Costs; 3] = [
    |rows| 1.0 + 0.2 * (rows - 1) as f32,
    |rows| if rows == 1 { 1.0 } else { 1.5 * rows.div_ceil(4) as f32 },
    |rows| 1.0 + 0.533 * (rows - 1) as f32,
];
/// As a CPU does: bound by memory for a few rows, and by its multipliers from there on.
pub(super) const ROOFLINE: Costs = |rows| ((1.0 + (rows as f32 / 4.0).powi(3)) / (1.0 + 0.25_f32.powi(3))).cbrt();
/// As a GPU should.
const FLAT: Costs = |rows| 1.0 + 0.02 * (rows - 1) as f32;
/// As some drivers do.
pub(super) const CLIFFS: Costs = |rows| if rows == 3 || rows == 5 || rows > 8 { 6.0 } else { MEMORY_BOUND(rows) };
/// From the milliseconds of a pass: of SmolLM2-1.7B on Zen 3, `4b` on Zen 3, 4 and 5, `35b-a3b` on Zen 4, and `27b` on
/// an H100.
pub(super) const MEASURED: [Costs; 6] = [
    |rows| between(&[(1, 51.0), (2, 46.7), (3, 56.6), (4, 61.5), (5, 72.2), (6, 78.0), (8, 97.7), (16, 176.0)], rows),
    |rows| between(&[(1, 91.0), (4, 135.0), (8, 221.0), (16, 403.0)], rows),
    |rows| between(&[(1, 101.0), (4, 120.0), (8, 169.0), (16, 276.0)], rows),
    |rows| between(&[(1, 105.0), (8, 123.0), (16, 149.0)], rows),
    |rows| between(&[(1, 41.0), (4, 54.0), (8, 84.0), (16, 138.0)], rows),
    |rows| between(&[(1, 13.2), (2, 14.2), (4, 15.8), (8, 22.3), (16, 47.8)], rows),
];

/// Interpolates between timed widths.
fn between(timed: &[(usize, f32)], rows: usize) -> f32 {
    let next = timed.iter().position(|&(width, _)| width >= rows).unwrap().max(1);
    let ((narrow, low), (wide, high)) = (timed[next - 1], timed[next]);
    (low + (high - low) * (rows - narrow) as f32 / (wide - narrow) as f32) / timed[0].1
}

/// Replies of SmolLM2-1.7B, one on each line, as `benches/traces.py` records them. A letter is the 135M model's guess
/// at a token: a capital if it was right, and from A to Z by its confidence.
pub(super) const RECORDED_REPLIES: &str = include_str!("smollm2.txt");

/// Five tokens that no drafter can know, in every fifty.
pub(super) const HARD_PASSAGES: fn(usize) -> f32 = |at| if at % 50 < 5 { 0.0 } else { 0.97 };

pub(super) const LOAD: Load = Load { anchors: 1, fixed_drafts: 0, room: 15 };

#[derive(Clone, Copy)]
pub(super) struct World {
    pub tuning: &'static Tuning,
    pub verify: Costs,
    /// The drafter's pass, as a share of the target's pass of the same rows.
    pub draft: f32,
    pub is_stepwise: bool,
    /// The chance that the draft for a position is right.
    pub chance: fn(usize) -> f32,
    /// If not empty, it takes the place of `chance`. See [`RECORDED_REPLIES`].
    pub recorded: &'static [u8],
    /// How far timings stray either way. One in 25 then also takes three times as long.
    pub noise: f32,
    /// What each row of a pass gains in time with each position of the context.
    pub attention: f32,
    /// How far all timings slowly swing either way, as on a shared machine.
    pub swing: f32,
    pub seed: u32,
}

pub(super) const CALM: World = World {
    tuning: &FITTED,
    verify: MEMORY_BOUND,
    draft: 0.3,
    is_stepwise: false,
    chance: |_| 0.0,
    recorded: &[],
    noise: 0.0,
    attention: 0.0,
    swing: 0.0,
    seed: 0,
};

/// Each kind of device with each kind of drafter, and noisy timings.
pub(super) fn worlds(chance: fn(usize) -> f32) -> impl Iterator<Item = World> {
    let drafters = [(0.15, false), (0.4, false), (0.12, true)];
    let with = move |verify| {
        drafters.map(|(draft, is_stepwise)| World { verify, draft, is_stepwise, chance, noise: 0.15, ..CALM })
    };
    [FLAT, MEMORY_BOUND, ROOFLINE].into_iter().chain(COMPUTE_BOUND).flat_map(with)
}

pub(super) struct Run {
    pub seconds: f32,
    /// Position, drafts asked for, drafts verified.
    pub rounds: Vec<(usize, usize, usize)>,
    /// The position at which the drafter was found poor.
    pub warning: Option<usize>,
}

/// What a process has learnt of its device and its drafter.
pub(super) struct Process {
    pub policy: Policy,
    acceptance: Acceptance,
    probation: Probation,
}

impl Process {
    /// As if the machine had been busy while every width was timed.
    pub fn spoil_timings(&mut self) {
        for _ in 0..2 {
            self.policy.verified(1, 1.0);
            (2..=16).for_each(|rows| self.policy.verified(rows, 1.2 * rows as f32));
            (1..=15).for_each(|depth| self.policy.drafted(&[depth], 2.0));
        }
    }

    /// As if the drafter's first run had taken fifty times as long as it should.
    pub fn spoil_first_draft(&mut self) {
        self.policy.verified(1, 1.0);
        self.policy.drafted(&[3], 15.0);
    }
}

impl World {
    /// From 0 to 1.
    fn random(&self, purpose: u32, at: usize) -> f32 {
        mix(mix(self.seed << 8 | purpose) ^ at as u32) as f32 / u32::MAX as f32
    }

    fn timed(&self, seconds: f32, purpose: u32, at: usize) -> f32 {
        let seconds = seconds * (1.0 + self.swing * (at as f32 / 300.0).sin());
        let is_disturbed = self.noise > 0.0 && (at == 0 || self.random(purpose, at) < 0.04);
        seconds * (1.0 + self.noise * (2.0 * self.random(purpose + 1, at) - 1.0)) * if is_disturbed { 3.0 } else { 1.0 }
    }

    /// The real token is always 1, and a simulated drafter is always sure of itself: its confidence is of no help.
    fn chain(&self, position: usize, depth: usize) -> Tree {
        let mut chain = Tree::default();
        if !self.recorded.is_empty() {
            let letters = self.recorded.iter().cycle().skip(position).take(depth);
            let confidence = |letter: u8| (f32::from(letter.to_ascii_lowercase() - b'a') + 0.5) / 26.0;
            letters.for_each(|&it| chain.push(u32::from(it.is_ascii_uppercase()), confidence(it)));
            return chain;
        }
        let tokens = (position..position + depth).map(|at| u32::from(self.random(0, at) < (self.chance)(at)));
        tokens.for_each(|token| chain.push(token, 0.99));
        chain
    }

    fn draft_seconds(&self, depth: usize) -> f32 {
        self.draft * if self.is_stepwise || depth == 0 { depth as f32 } else { (self.verify)(depth + 1) }
    }

    pub fn process(&self) -> Process {
        let policy = Policy::new(self.tuning, 16, self.is_stepwise);
        Process { policy, acceptance: Acceptance::new(self.tuning), probation: Probation::default() }
    }

    /// A process's first reply.
    pub fn run(&self, tokens: usize) -> Run {
        self.run_in(&mut self.process(), tokens)
    }

    /// A later reply of a process.
    pub fn run_next(&self, process: &mut Process, tokens: usize) -> Run {
        process.acceptance = process.acceptance.successor().loosened();
        process.policy.begin_reply();
        self.run_in(process, tokens)
    }

    /// The time of a reply at a fixed length.
    pub fn seconds_at(&self, length: usize, tokens: usize) -> f32 {
        let (mut position, mut rounds) = (0, 0);
        while position < tokens {
            position += 1 + self.chain(position, length).tokens().take_while(|&token| token == 1).count();
            rounds += 1;
        }
        (self.draft_seconds(length) + (self.verify)(1 + length)) * (rounds * tokens) as f32 / position as f32
    }

    pub fn run_in(&self, process: &mut Process, tokens: usize) -> Run {
        let Process { policy, acceptance, probation } = process;
        let (mut position, mut run) = (0, Run { seconds: 0.0, rounds: Vec::new(), warning: None });
        while position < tokens {
            let prospects = Prospects {
                expected: acceptance.expected(15),
                looked_up: Vec::new(),
                looked_up_chain: Vec::new(),
                needs_evidence: probation.needs_evidence(),
            };
            let plan = policy.plan(LOAD, &[prospects]);
            let mut depth = plan.depths[0];
            if depth > 0 && !plan.is_trial && self.is_stepwise && !self.recorded.is_empty() {
                // On a CPU the drafter goes on for as long as it is sure enough.
                let stops =
                    |&depth: &usize| acceptance.chance_after(&self.chain(position, depth)) < plan.least_chances[depth];
                depth = (1..15).find(stops).unwrap_or(15);
            }
            let (chain, draft_seconds) = (self.chain(position, depth), self.draft_seconds(depth));
            policy.drafted(&[depth], self.timed(draft_seconds, 1, position));
            acceptance.proposed(&chain);
            let chances = Offer::of(&chain, acceptance.rates(&chain), Guesser::Drafter).chances();
            let length = policy.lengths(LOAD, &plan, &[&chances])[0];
            let verify_seconds = (self.verify)(1 + length) + self.attention * ((1 + length) * position) as f32;
            policy.verified(1 + length, self.timed(verify_seconds, 3, position));
            let accepted = chain.tokens().take(length).take_while(|&token| token == 1).count();
            policy.settle(LOAD, self.timed(draft_seconds, 1, position), length, accepted);
            run.seconds += draft_seconds + verify_seconds;
            run.rounds.push((position, depth, length));
            (0..=accepted).for_each(|_| acceptance.observe(1));
            if probation.finds_poor(std::mem::take(&mut acceptance.first_drafts)) {
                run.warning = Some(position);
            }
            position += 1 + accepted;
        }
        run.seconds *= tokens as f32 / position as f32;
        run
    }
}
