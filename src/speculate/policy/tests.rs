//! The policy against simulated devices and drafters, so that no test depends on a clock.

use super::super::acceptance::Acceptance;
use super::*;
use crate::backend::mix;

struct World {
    verify: fn(usize) -> f32,
    draft: f32,
    /// The chance that the draft for a position is right.
    chance: fn(usize) -> f32,
}

struct Run {
    seconds: f32,
    /// Position, drafts asked for, drafts verified.
    rounds: Vec<(usize, usize, usize)>,
}

const MEMORY_BOUND: fn(usize) -> f32 = |rows| 1.0 + 0.07 * (rows - 1) as f32;

impl World {
    fn run(&self, tokens: usize, fixed: Option<usize>) -> Run {
        self.run_from(Policy::default(), tokens, fixed)
    }

    fn run_from(&self, mut policy: Policy, tokens: usize, fixed: Option<usize>) -> Run {
        let mut acceptance = Acceptance::default();
        let (mut position, mut run) = (0, Run { seconds: 0.0, rounds: Vec::new() });
        let load = Load { anchors: 1, fixed_drafts: 0, room: 15, timed: true };
        while position < tokens {
            let depth = fixed.unwrap_or_else(|| policy.depths(load, &[acceptance.expected(15)])[0]);
            let right = |at: usize| (mix(at as u32 + 77) as f32 / u32::MAX as f32) < (self.chance)(at);
            // The real token is always 1, and the drafter is always sure of itself.
            let drafts: Vec<_> = (position..position + depth).map(|at| (u32::from(right(at)), 0.99)).collect();
            if depth > 0 {
                policy.drafted(depth + 1, self.draft);
                run.seconds += self.draft;
            }
            acceptance.proposed(&drafts);
            let length = fixed.unwrap_or_else(|| policy.lengths(load, &[acceptance.chances(&drafts)])[0]);
            let seconds = (self.verify)(length + 1);
            let jitter = 1.0 + 0.04 * (mix(position as u32) as f32 / u32::MAX as f32);
            policy.verified(1, length, seconds * jitter);
            run.seconds += seconds;
            run.rounds.push((position, depth, length));
            for _ in 0..=drafts[..length].iter().take_while(|draft| draft.0 == 1).count() {
                acceptance.observe(1);
                position += 1;
            }
        }
        run.seconds *= tokens as f32 / position as f32;
        run
    }

    fn share_of_best_fixed(&self, tokens: usize) -> f32 {
        let best = (0..=15).map(|length| self.run(tokens, Some(length)).seconds).fold(f32::MAX, f32::min);
        best / self.run(tokens, None).seconds
    }
}

#[test]
fn an_always_wrong_drafter_costs_under_three_percent() {
    for draft in [1e-5, 0.1, 0.5] {
        let share = World { verify: MEMORY_BOUND, draft, chance: |_| 0.0 }.share_of_best_fixed(400);
        assert!(share >= 0.97, "{share} at a draft cost of {draft}");
    }
}

#[test]
fn a_good_drafter_gets_near_the_best_fixed_length() {
    for chance in [(|_| 0.95) as fn(usize) -> f32, |_| 0.85, |_| 0.7] {
        let share = World { verify: MEMORY_BOUND, draft: 0.4, chance }.share_of_best_fixed(2000);
        assert!(share >= 0.95, "{share} at an acceptance of {}", chance(0));
    }
}

#[test]
fn drafting_stops_where_rows_are_dear_although_drafts_are_good() {
    let experts = World { verify: |rows| 1.0 + 0.7 * (rows - 1) as f32, draft: 0.3, chance: |_| 0.66 };
    let share = experts.share_of_best_fixed(2000);
    assert!(share >= 0.97, "{share}");
}

#[test]
fn drafting_resumes_when_the_text_turns_predictable() {
    let run = World { verify: MEMORY_BOUND, draft: 0.4, chance: |at| if at < 300 { 0.0 } else { 1.0 } }.run(600, None);
    let before: Vec<_> = run.rounds.iter().filter(|round| (50..290).contains(&round.0)).collect();
    assert!(before.iter().filter(|round| round.1 > 0).count() * 20 < before.len(), "a skipped round runs no drafter");
    assert!(run.rounds.iter().filter(|round| round.0 > 380).all(|round| round.2 >= 8), "{:?}", run.rounds);
}

#[test]
fn the_width_avoids_a_drivers_cliffs() {
    let cliffs = |rows: usize| if rows == 3 || rows == 5 || rows > 8 { 6.0 } else { MEMORY_BOUND(rows) };
    let run = World { verify: cliffs, draft: 0.2, chance: |_| 0.85 }.run(3000, None);
    let late: Vec<_> = run.rounds.iter().filter(|round| round.0 > 500).collect();
    assert!(late.iter().filter(|round| cliffs(round.2 + 1) > 5.0).count() * 50 < late.len());
    assert!(late.iter().filter(|round| round.2 >= 3).count() * 10 > late.len() * 9);
}

#[test]
fn drafting_resumes_after_a_busy_moment_has_spoilt_the_timings() {
    let mut policy = Policy::default();
    for _ in 0..2 {
        policy.verified(1, 0, 1.0);
        (2..=16).for_each(|rows| policy.verified(1, rows - 1, 1.2 * rows as f32));
        (2..=16).for_each(|rows| policy.drafted(rows, 2.0));
    }
    let run = World { verify: MEMORY_BOUND, draft: 0.4, chance: |_| 0.95 }.run_from(policy, 900, None);
    assert!(run.rounds.iter().filter(|round| round.0 > 500).all(|round| round.2 >= 4), "{:?}", run.rounds);
}

#[test]
fn break_even_costs_little() {
    let share = World { verify: MEMORY_BOUND, draft: 0.4, chance: |_| 0.38 }.share_of_best_fixed(2000);
    assert!(share >= 0.96, "{share}");
}

#[test]
fn lengths_shrink_as_the_device_fills() {
    let mut policy = Policy::default();
    for rows in [1, 8, 16, 32, 64, 128].repeat(2) {
        policy.verified(rows, 0, 1.0_f32.max(rows as f32 / 12.0));
        policy.drafted(rows, 0.2);
    }
    let mut each = |anchors: usize| {
        let (load, chances) = (
            Load { anchors, fixed_drafts: 0, room: 120, timed: true },
            vec![Acceptance::default().expected(15); anchors],
        );
        policy.depths(load, &chances);
        policy.lengths(load, &chances)[0]
    };
    let lengths = [each(1), each(4), each(16)];
    assert!(lengths[0] > lengths[1] && lengths[1] > lengths[2], "{lengths:?}");
}

#[test]
fn room_is_spread_evenly() {
    assert_eq!(spread([15, 2, 15].into_iter(), 13), [6, 2, 5]);
    assert_eq!(spread([3, 4].into_iter(), 100), [3, 4]);
}
