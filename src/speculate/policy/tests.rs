//! The policy against simulated devices and drafters.

use super::simulation::*;
use super::*;
use crate::speculate::acceptance::Acceptance;
use crate::speculate::tuning::FITTED;

/// The first replies, each with its own luck, that a share is taken over.
const REPLIES: u32 = 40;

impl World {
    fn share_of_best_fixed(self, tokens: usize) -> f32 {
        let replies = || (0..REPLIES).map(|seed| Self { seed, ..self });
        let fixed = |length| replies().map(|world| world.seconds_at(length, tokens)).sum::<f32>();
        (0..=15).map(fixed).fold(f32::MAX, f32::min) / replies().map(|world| world.run(tokens).seconds).sum::<f32>()
    }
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
        let mut process = world.process();
        let request = |seed| World { seed, ..world }.run_next(&mut process, 60).seconds;
        let seconds: f32 = (0..20).map(request).sum();
        assert!(seconds <= 1.03 * 1200.0, "{seconds}");
    }
}

#[test]
fn a_poor_drafter_is_found_out_in_its_first_reply_and_a_fair_one_is_not() {
    let warnings = |chance| -> Vec<Option<usize>> {
        let replies = |world| (0..REPLIES).map(move |seed| World { seed, ..world }.run(100).warning);
        worlds(chance).flat_map(replies).collect()
    };
    assert!(warnings(|_| 0.0).iter().all(|&position| position == Some(11)));
    assert!(warnings(|at| f32::from(at % 7 == 6)).iter().all(Option::is_some));
    assert!(warnings(|_| 0.5).iter().all(Option::is_none));
}

#[test]
fn a_poor_drafter_with_a_lucky_start_is_found_out_later() {
    for chance in [|at| f32::from(at < 5), |at| f32::from(at < 8)] {
        assert!(worlds(chance).all(|world| world.run(400).warning.is_some()));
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

#[test]
fn a_good_drafter_is_not_given_up_in_a_hard_passage() {
    assert_near_best_fixed(HARD_PASSAGES);
}

#[test]
fn on_recorded_replies_and_costs_it_matches_the_best_fixed_length() {
    for reply in RECORDED_REPLIES.lines().take(3) {
        let world = World {
            verify: MEASURED[0],
            draft: 0.135,
            is_stepwise: true,
            recorded: reply.as_bytes(),
            noise: 0.15,
            ..CALM
        };
        let share = world.share_of_best_fixed(reply.len());
        assert!(share >= 0.95, "{share}");
    }
}

#[test]
fn on_recorded_replies_it_does_so_where_rows_are_dearer_too() {
    for (verify, reply) in
        COMPUTE_BOUND.into_iter().flat_map(|costs| RECORDED_REPLIES.lines().take(3).map(move |it| (costs, it)))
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
    let world = World { draft: 0.1, is_stepwise: true, chance: |_| 0.85, ..CALM };
    let mut process = world.process();
    assert!(process.policy.drafted_after_backlog(LOAD, &[3], 15.0) < 1.0);
    assert!(process.policy.drafted_after_backlog(Load { anchors: 3, ..LOAD }, &[3], 15.0) > 10.0, "two had to wait");
    let seconds = world.run_in(&mut process, 300).seconds;
    assert_eq!(seconds, world.run(300).seconds);
}

#[test]
fn hard_replies_between_easy_ones_cost_little_and_are_soon_forgotten() {
    let (mut hard_seconds, mut plain_seconds, mut before, mut after) = (0.0, 0.0, 0.0, 0.0);
    for seed in 0..REPLIES {
        let easy = World { seed, draft: 0.15, is_stepwise: true, verify: |rows| 0.7 + 0.3 * rows as f32, ..CALM };
        let (easy, hard) = (World { chance: |_| 0.75, ..easy }, World { chance: |_| 0.2, ..easy });
        let mut process = easy.process();
        before += (0..3).map(|_| easy.run_next(&mut process, 160).seconds).last().unwrap();
        hard_seconds += (0..3).map(|_| hard.run_next(&mut process, 160).seconds).sum::<f32>();
        plain_seconds += 3.0 * 160.0;
        after += easy.run_next(&mut process, 160).seconds;
    }
    let shares = (plain_seconds / hard_seconds, before / after);
    assert!(shares.0 > 0.96 && shares.1 > 0.95, "{shares:?}");
}

#[test]
fn drafting_resumes_after_a_first_timing_that_was_fifty_times_too_high() {
    let world = World { draft: 0.1, is_stepwise: true, chance: |_| 0.85, ..CALM };
    let mut process = world.process();
    process.spoil_first_draft();
    let run = world.run_in(&mut process, 300);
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
    let run = World { chance: |at| if at < 300 { 0.0 } else { 1.0 }, ..CALM }.run(600);
    let before: Vec<_> = run.rounds.iter().filter(|round| (50..290).contains(&round.0)).collect();
    assert!(before.iter().filter(|round| round.1 > 0).count() * 20 < before.len(), "a skipped round runs no drafter");
    assert!(run.rounds.iter().filter(|round| round.0 > 380).all(|round| round.2 >= 8), "{:?}", run.rounds);
}

#[test]
fn the_width_avoids_a_drivers_cliffs() {
    let run = World { verify: CLIFFS, draft: 0.03, is_stepwise: true, chance: |_| 0.85, ..CALM }.run(3000);
    let late: Vec<_> = run.rounds.iter().filter(|round| round.0 > 500).collect();
    assert!(late.iter().filter(|round| CLIFFS(round.2 + 1) > 5.0).count() * 50 < late.len(), "{late:?}");
    assert!(late.iter().filter(|round| round.2 >= 3).count() * 10 > late.len() * 9, "{late:?}");
}

#[test]
fn drafting_resumes_after_a_busy_moment_has_spoilt_the_timings() {
    let mut process = CALM.process();
    process.spoil_timings();
    let run = World { chance: |_| 0.95, ..CALM }.run_in(&mut process, 900);
    assert!(run.rounds.iter().filter(|round| round.0 > 500).all(|round| round.2 >= 4), "{:?}", run.rounds);
}

#[test]
fn break_even_costs_little() {
    let share = World { draft: 0.37, chance: |_| 0.38, ..CALM }.share_of_best_fixed(2000);
    assert!(share >= 0.96, "{share}");
}

#[test]
fn lengths_shrink_as_the_device_fills() {
    let mut policy = Policy::new(&FITTED, 128, false);
    for rows in [1, 8, 16, 32, 64, 128].repeat(2) {
        policy.verified(rows, 1.0_f32.max(rows as f32 / 12.0));
        policy.drafted(&[rows], 0.2);
    }
    let each = |anchors: usize| {
        let (load, expected) = (Load { anchors, room: 128 - anchors, ..LOAD }, Acceptance::new(&FITTED).expected(15));
        let plan = policy.plan(load, &vec![Prospects { expected: expected.clone(), ..Default::default() }; anchors]);
        policy.lengths(load, &plan, &vec![&expected[..]; anchors])[0]
    };
    let lengths = [each(1), each(4), each(16)];
    assert!(lengths[0] > lengths[1] && lengths[1] > lengths[2], "{lengths:?}");
}

#[test]
fn a_draft_that_only_just_pays_does_not_hold_up_other_requests() {
    let verified = |anchors: usize, chance: f32| {
        let mut policy = Policy::new(&FITTED, 16, false);
        // One more row adds a tenth to the pass.
        for rows in [anchors, anchors + 1].repeat(50) {
            policy.verified(rows, if rows == anchors { 1.0 } else { 1.1 });
        }
        let (load, mut prospects) = (Load { anchors, ..LOAD }, vec![Prospects::default(); anchors]);
        prospects[0] = Prospects { looked_up: vec![chance], looked_up_chain: vec![chance], ..Default::default() };
        let chances: Vec<_> = prospects.iter().map(|it| &it.looked_up[..]).collect();
        policy.lengths(load, &policy.plan(load, &prospects), &chances)[0]
    };
    assert_eq!([verified(1, 0.125), verified(4, 0.5), verified(4, 0.8)], [1, 0, 1]);
}

#[test]
fn what_was_saved_for_one_request_buys_few_trials_in_a_batch() {
    let trials = |anchors: usize| {
        let mut policy = Policy::new(&FITTED, 32, true);
        for rows in (1..=16).cycle().take(100) {
            policy.verified(rows, 1.0 + 0.1 * rows as f32);
            policy.drafted(&vec![1; rows], 0.1);
            policy.settle(LOAD, 0.3, 3, 3);
        }
        let load = Load { anchors, ..LOAD };
        let prospects = vec![Prospects { expected: vec![0.01; 3], ..Default::default() }; anchors];
        let is_tried = |_: &usize| {
            let is_tried = policy.plan(load, &prospects).depths[0] > 0;
            policy.settle(load, if is_tried { 0.3 } else { 0.0 }, 0, 0);
            is_tried
        };
        (0..200).filter(is_tried).count()
    };
    let (alone, in_a_batch) = (trials(1), trials(4));
    assert!(in_a_batch > 0 && 4 * in_a_batch < alone, "{in_a_batch} and {alone}");
}

#[test]
fn a_strong_match_skips_the_drafter() {
    let (policy, expected) = (Policy::new(&FITTED, 32, false), Acceptance::new(&FITTED).expected(15));
    let prospects = [vec![0.9; 15], vec![0.2]].map(|looked_up| Prospects {
        expected: expected.clone(),
        looked_up_chain: looked_up.clone(),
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
