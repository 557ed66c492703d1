//! The policy against simulated devices and drafters, so that no test depends on a clock.

use super::super::acceptance::Acceptance;
use super::*;
use crate::backend::mix;
use crate::draft::Tree;
use crate::speculate::offer::Offer;
use crate::speculate::probation::Probation;
use crate::speculate::proposers::Guesser;

/// The time of a pass by its rows, where one row takes 1.
type Costs = fn(usize) -> f32;

const MEMORY_BOUND: Costs = |rows| 1.0 + 0.07 * (rows - 1) as f32;
/// 16 rows cost 4, 6 and 9 times one row; the second goes by tiles of four rows.
const COMPUTE_BOUND: [Costs; 3] = [
    |rows| 1.0 + 0.2 * (rows - 1) as f32,
    |rows| if rows == 1 { 1.0 } else { 1.5 * rows.div_ceil(4) as f32 },
    |rows| 1.0 + 0.533 * (rows - 1) as f32,
];
/// As a CPU does: bound by memory for a few rows, and by its multipliers from there on.
const ROOFLINE: Costs = |rows| ((1.0 + (rows as f32 / 4.0).powi(3)) / (1.0 + 0.25_f32.powi(3))).cbrt();
/// As a GPU should.
const FLAT: Costs = |rows| 1.0 + 0.02 * (rows - 1) as f32;
/// The first replies, each with its own luck, that a share is taken over.
const REPLIES: u32 = 40;
const LOAD: Load = Load { anchors: 1, fixed_drafts: 0, room: 15 };

#[derive(Clone, Copy)]
struct World {
    verify: Costs,
    /// The drafter's pass, as a share of the target's pass of the same rows.
    draft: f32,
    is_stepwise: bool,
    /// The chance that the draft for a position is right.
    chance: fn(usize) -> f32,
    /// If not empty, it takes the place of `chance`. See [`RECORDED_REPLIES`].
    recorded: &'static [u8],
    /// How far timings stray either way. One in 25 then also takes three times as long.
    noise: f32,
    seed: u32,
}

const CALM: World =
    World { verify: MEMORY_BOUND, draft: 0.3, is_stepwise: false, chance: |_| 0.0, recorded: &[], noise: 0.0, seed: 0 };

struct Run {
    seconds: f32,
    /// Position, drafts asked for, drafts verified.
    rounds: Vec<(usize, usize, usize)>,
    /// The position at which the drafter was found poor.
    warning: Option<usize>,
}

/// What a process has learnt of its drafter.
#[derive(Default)]
struct Experience {
    acceptance: Acceptance,
    probation: Probation,
}

impl World {
    /// From 0 to 1.
    fn random(&self, purpose: u32, at: usize) -> f32 {
        mix(mix(self.seed << 8 | purpose) ^ at as u32) as f32 / u32::MAX as f32
    }

    fn timed(&self, seconds: f32, purpose: u32, at: usize) -> f32 {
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

    /// A process's first reply.
    fn run(&self, tokens: usize, fixed: Option<usize>) -> Run {
        self.run_from(&mut Policy::new(16, self.is_stepwise), &mut Experience::default(), tokens, fixed)
    }

    fn seconds_at(&self, length: usize, tokens: usize) -> f32 {
        let (mut position, mut rounds) = (0, 0);
        while position < tokens {
            position += 1 + self.chain(position, length).tokens().take_while(|&token| token == 1).count();
            rounds += 1;
        }
        (self.draft_seconds(length) + (self.verify)(1 + length)) * (rounds * tokens) as f32 / position as f32
    }

    fn run_from(&self, policy: &mut Policy, experience: &mut Experience, tokens: usize, fixed: Option<usize>) -> Run {
        let Experience { acceptance, probation } = experience;
        let (mut position, mut run) = (0, Run { seconds: 0.0, rounds: Vec::new(), warning: None });
        while position < tokens {
            let plan = policy.plan(
                LOAD,
                &[Prospects {
                    expected: acceptance.expected(15),
                    at_best: acceptance.at_best(15),
                    looked_up: Vec::new(),
                    needs_evidence: probation.needs_evidence(),
                }],
            );
            let mut depth = fixed.unwrap_or(plan.depths[0]);
            if depth > 0 && !plan.is_trial && !self.recorded.is_empty() {
                // On a CPU the drafter goes on for as long as it is sure enough.
                let stops =
                    |&depth: &usize| acceptance.chance_after(&self.chain(position, depth)) < plan.least_chances[depth];
                depth = (1..15).find(stops).unwrap_or(15);
            }
            let (chain, draft_seconds) = (self.chain(position, depth), self.draft_seconds(depth));
            policy.drafted(&[depth], self.timed(draft_seconds, 1, position));
            acceptance.proposed(&chain);
            let chances = Offer::of(&chain, acceptance.rates(&chain), Guesser::Drafter).chances();
            let length = fixed.unwrap_or_else(|| policy.lengths(LOAD, &plan, &[&chances])[0]);
            policy.verified(1 + length, self.timed((self.verify)(1 + length), 3, position));
            let accepted = chain.tokens().take(length).take_while(|&token| token == 1).count();
            policy.settle(LOAD, self.timed(draft_seconds, 1, position), length, accepted);
            run.seconds += draft_seconds + (self.verify)(1 + length);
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

    fn share_of_best_fixed(self, tokens: usize) -> f32 {
        let replies = || (0..REPLIES).map(|seed| Self { seed, ..self });
        let fixed = |length| replies().map(|world| world.seconds_at(length, tokens)).sum::<f32>();
        (0..=15).map(fixed).fold(f32::MAX, f32::min)
            / replies().map(|world| world.run(tokens, None).seconds).sum::<f32>()
    }
}

/// Each kind of device with each kind of drafter, and noisy timings.
fn worlds(chance: fn(usize) -> f32) -> impl Iterator<Item = World> {
    let drafters = [(0.15, false), (0.4, false), (0.12, true)];
    let with = move |verify| {
        drafters.map(|(draft, is_stepwise)| World { verify, draft, is_stepwise, chance, noise: 0.15, ..CALM })
    };
    [FLAT, MEMORY_BOUND, ROOFLINE].into_iter().chain(COMPUTE_BOUND).flat_map(with)
}

fn shares(chance: fn(usize) -> f32, tokens: usize) -> Vec<f32> {
    worlds(chance).map(|world| world.share_of_best_fixed(tokens)).collect()
}

/// 95% on each device, over its three drafters. The worst single pair is one that cannot pay but nearly does, which
/// takes long to find out.
#[track_caller]
fn assert_near_best_fixed(chance: fn(usize) -> f32) {
    let shares = shares(chance, 300);
    assert!(shares.chunks(3).all(|device| sum(device) >= 3.0 * 0.95), "{shares:.3?}");
    assert!(shares.iter().all(|&share| share >= 0.93), "{shares:.3?}");
}

#[test]
fn an_always_wrong_drafter_costs_under_three_percent() {
    let shares = shares(|_| 0.0, 400);
    assert!(shares.iter().all(|&share| share >= 0.97), "{shares:.3?}");
    for draft in [1e-5, 0.1, 0.5] {
        let share = World { draft, ..CALM }.share_of_best_fixed(400);
        assert!(share >= 0.97, "{share} at a draft cost of {draft}");
    }
}

#[test]
fn an_always_wrong_drafter_costs_as_little_over_many_short_requests() {
    for world in worlds(|_| 0.0) {
        let (mut policy, mut experience) = (Policy::new(16, world.is_stepwise), Experience::default());
        let request = |seed| {
            policy.welcome_request();
            experience.acceptance = experience.acceptance.successor();
            World { seed, ..world }.run_from(&mut policy, &mut experience, 60, None).seconds
        };
        let seconds: f32 = (0..20).map(request).sum();
        assert!(seconds <= 1.03 * 1200.0, "{seconds}");
    }
}

#[test]
fn a_poor_drafter_is_found_out_in_its_first_reply_and_a_fair_one_is_not() {
    let warnings = |chance| -> Vec<Option<usize>> {
        let replies = |world| (0..REPLIES).map(move |seed| World { seed, ..world }.run(100, None).warning);
        worlds(chance).flat_map(replies).collect()
    };
    assert!(warnings(|_| 0.0).iter().all(|&position| position == Some(11)));
    assert!(warnings(|at| f32::from(at % 7 == 6)).iter().all(Option::is_some));
    assert!(warnings(|_| 0.5).iter().all(Option::is_none));
}

#[test]
fn a_poor_drafter_with_a_lucky_start_is_found_out_later() {
    for chance in [|at| f32::from(at < 5), |at| f32::from(at < 8)] {
        assert!(worlds(chance).all(|world| world.run(400, None).warning.is_some()));
    }
}

#[test]
fn an_excellent_drafter_gets_near_the_best_fixed_length_in_the_first_reply() {
    assert_near_best_fixed(|_| 0.95);
}

#[test]
fn so_does_a_good_one() {
    assert_near_best_fixed(|_| 0.85);
}

#[test]
fn so_does_a_fair_one() {
    assert_near_best_fixed(|_| 0.65);
}

/// Five tokens that no drafter can know, in every fifty.
const HARD_PASSAGES: fn(usize) -> f32 = |at| if at % 50 < 5 { 0.0 } else { 0.97 };

#[test]
fn a_good_drafter_is_not_given_up_in_a_hard_passage() {
    assert_near_best_fixed(HARD_PASSAGES);
}

/// Three replies of SmolLM2-1.7B: an essay, code and a sum. A letter is the 135M model's guess at a token: a capital if
/// it was right, and from A to Z by its confidence.
const RECORDED_REPLIES: &str = include_str!("smollm2.txt");

#[test]
fn on_recorded_replies_and_costs_it_matches_the_best_fixed_length() {
    // Milliseconds on two Zen 3 cores, for up to 8 rows and for 16.
    let verify = |rows: usize| {
        let few = [51.0, 46.7, 56.6, 61.5, 72.2, 78.0, 91.0, 97.7];
        few.get(rows - 1).copied().unwrap_or_else(|| 97.7 + (176.0 - 97.7) * (rows - 8) as f32 / 8.0)
    };
    for reply in RECORDED_REPLIES.lines() {
        let world = World { verify, draft: 6.9, is_stepwise: true, recorded: reply.as_bytes(), noise: 0.15, ..CALM };
        let share = world.share_of_best_fixed(reply.len());
        assert!(share >= 0.95, "{share}");
    }
}

#[test]
fn on_recorded_replies_it_does_so_where_rows_are_dearer_too() {
    for (verify, reply) in
        COMPUTE_BOUND.into_iter().flat_map(|costs| RECORDED_REPLIES.lines().map(move |it| (costs, it)))
    {
        let world = World { verify, draft: 0.13, is_stepwise: true, recorded: reply.as_bytes(), noise: 0.15, ..CALM };
        let share = world.share_of_best_fixed(reply.len());
        assert!(share >= 0.95, "{share}");
    }
}

#[test]
fn a_drafter_that_may_stop_by_itself_but_is_sure_and_wrong_costs_under_three_percent() {
    for verify in COMPUTE_BOUND.into_iter().chain([ROOFLINE]) {
        let world = World { verify, draft: 0.13, is_stepwise: true, recorded: b"z", noise: 0.15, ..CALM };
        let share = world.share_of_best_fixed(400);
        assert!(share >= 0.97, "{share}");
    }
}

#[test]
fn the_time_that_a_drafter_takes_over_the_prompt_does_not_count_against_it() {
    let (world, mut policy) =
        (World { draft: 0.1, is_stepwise: true, chance: |_| 0.85, ..CALM }, Policy::new(16, true));
    assert!(policy.drafted_after_backlog(&[3], 15.0) < 1.0);
    let seconds = world.run_from(&mut policy, &mut Experience::default(), 300, None).seconds;
    assert_eq!(seconds, world.run(300, None).seconds);
}

#[test]
fn drafting_resumes_after_a_first_timing_that_was_fifty_times_too_high() {
    let (world, mut policy) =
        (World { draft: 0.1, is_stepwise: true, chance: |_| 0.85, ..CALM }, Policy::new(16, true));
    policy.verified(1, 1.0);
    policy.drafted(&[3], 15.0);
    let run = world.run_from(&mut policy, &mut Experience::default(), 300, None);
    assert!(run.seconds < 200.0, "{:?}", run.rounds);
}

#[test]
fn drafting_stops_where_rows_are_dear_although_drafts_are_good() {
    let experts = World { verify: |rows| 1.0 + 0.7 * (rows - 1) as f32, chance: |_| 0.66, ..CALM };
    let share = experts.share_of_best_fixed(2000);
    assert!(share >= 0.97, "{share}");
}

#[test]
fn drafting_resumes_when_the_text_turns_predictable() {
    let run = World { chance: |at| if at < 300 { 0.0 } else { 1.0 }, ..CALM }.run(600, None);
    let before: Vec<_> = run.rounds.iter().filter(|round| (50..290).contains(&round.0)).collect();
    assert!(before.iter().filter(|round| round.1 > 0).count() * 20 < before.len(), "a skipped round runs no drafter");
    assert!(run.rounds.iter().filter(|round| round.0 > 380).all(|round| round.2 >= 8), "{:?}", run.rounds);
}

#[test]
fn the_width_avoids_a_drivers_cliffs() {
    let cliffs = |rows: usize| if rows == 3 || rows == 5 || rows > 8 { 6.0 } else { MEMORY_BOUND(rows) };
    let run = World { verify: cliffs, draft: 0.03, is_stepwise: true, chance: |_| 0.85, ..CALM }.run(3000, None);
    let late: Vec<_> = run.rounds.iter().filter(|round| round.0 > 500).collect();
    assert!(late.iter().filter(|round| cliffs(round.2 + 1) > 5.0).count() * 50 < late.len(), "{late:?}");
    assert!(late.iter().filter(|round| round.2 >= 3).count() * 10 > late.len() * 9, "{late:?}");
}

#[test]
fn drafting_resumes_after_a_busy_moment_has_spoilt_the_timings() {
    let mut policy = Policy::new(16, false);
    for _ in 0..2 {
        policy.verified(1, 1.0);
        (2..=16).for_each(|rows| policy.verified(rows, 1.2 * rows as f32));
        (1..=15).for_each(|depth| policy.drafted(&[depth], 2.0));
    }
    let run = World { chance: |_| 0.95, ..CALM }.run_from(&mut policy, &mut Experience::default(), 900, None);
    assert!(run.rounds.iter().filter(|round| round.0 > 500).all(|round| round.2 >= 4), "{:?}", run.rounds);
}

#[test]
fn break_even_costs_little() {
    let share = World { draft: 0.37, chance: |_| 0.38, ..CALM }.share_of_best_fixed(2000);
    assert!(share >= 0.96, "{share}");
}

#[test]
fn lengths_shrink_as_the_device_fills() {
    let mut policy = Policy::new(128, false);
    for rows in [1, 8, 16, 32, 64, 128].repeat(2) {
        policy.verified(rows, 1.0_f32.max(rows as f32 / 12.0));
        policy.drafted(&[rows], 0.2);
    }
    let each = |anchors: usize| {
        let (load, expected) = (Load { anchors, room: 128 - anchors, ..LOAD }, Acceptance::default().expected(15));
        let plan = policy.plan(load, &vec![Prospects { expected: expected.clone(), ..Default::default() }; anchors]);
        policy.lengths(load, &plan, &vec![&expected[..]; anchors])[0]
    };
    let lengths = [each(1), each(4), each(16)];
    assert!(lengths[0] > lengths[1] && lengths[1] > lengths[2], "{lengths:?}");
}

#[test]
fn a_strong_match_skips_the_drafter() {
    let (policy, expected) = (Policy::new(32, false), Acceptance::default().expected(15));
    let prospects = [vec![0.9; 15], vec![0.2]].map(|looked_up| Prospects {
        expected: expected.clone(),
        looked_up,
        ..Default::default()
    });
    let depths = policy.plan(Load { anchors: 2, room: 30, ..LOAD }, &prospects).depths;
    assert!(depths[0] == 0 && depths[1] > 0, "{depths:?}");
}

#[test]
fn room_is_spread_evenly() {
    assert_eq!(spread([15, 2, 15].into_iter(), 13), [6, 2, 5]);
    assert_eq!(spread([3, 4].into_iter(), 100), [3, 4]);
}
