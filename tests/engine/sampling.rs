//! Sampling is repeatable, exact under drafting, and has the model's distribution.

use approx::assert_abs_diff_eq;
use redraft::{Backend, Request};

use crate::support::*;

on_both_backends!(drafted_equals_plain_for_a_seed; draws_follow_the_softmax, penalties_and_logprobs_match_the_logits);

fn drafted_equals_plain_for_a_seed(backend: Backend) {
    let engine = pair(backend).build().unwrap();
    let base = || exactly(ask(STORY), 60).seed(11).temperature(1.4);
    let requests = [
        base(),
        base().top_k(20).top_p(0.95).presence_penalty(1.5),
        base().min_p(0.01).repetition_penalty(1.3).frequency_penalty(0.4).logit_bias(13, -2.0).logprobs(3),
        // So flat that the nucleus reaches past the tokens that the device returns.
        base().temperature(2.5).top_p(0.9),
        base().temperature(2.0).top_k(100),
        // Shorter than a block, so that drafts push other drafts out of the window.
        base().repetition_penalty(1.5).frequency_penalty(0.8).repeat_last_n(3).logprobs(3),
        base().top_k(20).repetition_penalty(2.0).presence_penalty(1.0).repeat_last_n(20).logprobs(3),
    ];
    let greedy = engine.generate(exactly(ask(STORY), 60)).unwrap().tokens;
    for (number, request) in requests.into_iter().enumerate() {
        let (expected, actual) = (plain(&engine, request.clone()), run(&engine, request.speculation(drafts(7))));
        assert_same(&actual, &expected, &format!("request {number}"));
        assert_eq!(actual.reply.logprobs, expected.reply.logprobs);
        assert!(actual.reply.stats.accepted() > 0 && actual.reply.stats.rollbacks() > 0, "request {number}");
        assert!(number != 3 || expected.reply.tokens != greedy);
    }
    let unseeded = || engine.generate(exactly(ask(STORY), 12).temperature(20.0)).unwrap().tokens;
    assert_ne!(unseeded(), unseeded());
}

fn draws_follow_the_softmax(backend: Backend) {
    // Two tokens are lifted far above the rest, so that every position is a draw with a known chance.
    let engine = target(backend, "models/qwen3").slots(8).build().unwrap();
    for top_k in [0, 2] {
        let request = |seed| {
            let request = Request::tokens([1]).temperature(4.0).top_k(top_k).seed(seed);
            exactly(request.logit_bias(7, 100.0).logit_bias(9, 98.0), 150).logits(true)
        };
        let streams: Vec<_> = (0..8).map(|seed| engine.stream(request(seed)).unwrap()).collect();
        // By thirds of the chance: the hits, their expectation, and their variance.
        let mut classes = [[0.0_f32; 3]; 3];
        for run in streams.into_iter().map(collect) {
            for (token, logits) in run.reply.tokens.into_iter().zip(run.logits) {
                assert!(token == 7 || token == 9);
                let chance = 1.0 / (1.0 + ((logits[9] - 2.0 - logits[7]) / 4.0).exp());
                let class = &mut classes[(chance * 2.999) as usize];
                *class = [class[0] + f32::from(token == 7), class[1] + chance, class[2] + chance * (1.0 - chance)];
            }
        }
        assert!(classes.iter().map(|class| class[2]).sum::<f32>() > 50.0, "too little chance to judge: {classes:?}");
        for [hits, expected, variance] in classes {
            assert!((hits - expected).abs() <= 3.5 * variance.sqrt() + 1.0, "top_k {top_k}: {classes:?}");
        }
    }
}

fn penalties_and_logprobs_match_the_logits(backend: Backend) {
    let engine = pair(backend).build().unwrap();
    for window in [None, Some(0), Some(4), Some(24)] {
        assert_penalties_match_the_logits(&engine, window);
    }
}

fn assert_penalties_match_the_logits(engine: &redraft::Engine, window: Option<usize>) {
    let request = exactly(ask(QUESTIONS[1]), 60).speculation(drafts(7)).logprobs(5);
    let request = window.into_iter().fold(request, Request::repeat_last_n);
    let request = request.repetition_penalty(1.2).presence_penalty(0.5).frequency_penalty(0.3).logit_bias(220, 1.5);
    let Run { reply, logits } = run(engine, request);
    for (at, mut row) in logits.into_iter().enumerate() {
        let size = window.unwrap_or(usize::MAX);
        let of_reply = &reply.tokens[at.saturating_sub(size)..at];
        let of_prompt = &reply.prompt_ids[reply.prompt_ids.len().saturating_sub(size - of_reply.len())..];
        for (id, logit) in (0..).zip(&mut row) {
            let count = of_reply.iter().filter(|&&token| token == id).count() as f32;
            if count > 0.0 || of_prompt.contains(&id) {
                *logit = if *logit > 0.0 { *logit / 1.2 } else { *logit * 1.2 };
            }
            *logit += 1.5 * f32::from(id == 220) - 0.5 * count.min(1.0) - 0.3 * count;
        }
        let log_sum = row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        let mut order: Vec<usize> = (0..row.len()).collect();
        order.sort_by(|&a, &b| row[b].total_cmp(&row[a]));
        assert_eq!(reply.tokens[at] as usize, order[0]);
        assert_abs_diff_eq!(reply.logprobs[at].logprob, row[order[0]] - log_sum, epsilon = 1e-4);
        assert_eq!(reply.logprobs[at].top.len(), 5);
        for (&(id, logprob), &expected) in reply.logprobs[at].top.iter().zip(&order) {
            assert_eq!(id as usize, expected);
            assert_abs_diff_eq!(logprob, row[expected] - log_sum, epsilon = 1e-4);
        }
    }
}

/// The share of a sampled reply's first drafts that are accepted.
fn first_drafts_accepted(engine: &redraft::Engine, request: Request) -> f64 {
    engine.generate(request.speculation(drafts(7))).unwrap().stats.acceptance_by_position()[0]
}

#[test]
fn dflash_drafts_follow_the_cuts_and_the_bias() {
    for drafter in ["pair/dflash", "pair/dflash2"] {
        let engine = pair(Backend::Cpu).drafter(fixture(drafter)).build().unwrap();
        // So hot that a draw from the whole row would hardly ever be the one token that the cut leaves.
        let hot = || exactly(ask(STORY), 150).seed(3).temperature(8.0);
        assert!(first_drafts_accepted(&engine, hot().top_p(0.0)) > 0.7, "{drafter}");
        assert!(first_drafts_accepted(&engine, hot().min_p(1.0)) > 0.7, "{drafter}");
        assert_eq!(first_drafts_accepted(&engine, exactly(ask(STORY), 40).logit_bias(7, 100.0)), 1.0, "{drafter}");
    }
}

#[test]
fn dflash_drafts_count_the_drafts_before_them() {
    let engine = pair(Backend::Cpu).build().unwrap();
    let reply = engine.generate(exactly(ask(STORY), 60).presence_penalty(100.0).speculation(drafts(15))).unwrap();
    for round in &reply.stats.rounds {
        let before = &reply.tokens[..=round.anchor - reply.prompt_ids.len()];
        let tokens: std::collections::BTreeSet<_> = before.iter().chain(&round.draft).collect();
        assert_eq!(tokens.len(), before.len() + round.draft.len(), "a token was drafted again: {round:?}");
    }
}
