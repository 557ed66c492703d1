//! Drafts that cost nothing: successors, recall and predictions.

use redraft::testing::assert_drafted_equals_plain;
use redraft::{Backend, Engine, Reply, Request, SpeculativeConfig};

use crate::support::*;

on_both_backends!(successors_are_exact_and_repeatable_in_a_tree;);

fn alone(backend: Backend) -> Engine {
    target(backend, "gguf/target-q4_k_m.gguf").prefix_cache_bytes(1 << 26).build().unwrap()
}

fn accepted_from(reply: &Reply, drafter: &str) -> usize {
    reply.stats.rounds.iter().filter(|round| round.drafter == Some(drafter)).map(|round| round.accepted).sum()
}

fn successors_are_exact_and_repeatable_in_a_tree(backend: Backend) {
    let engine = alone(backend);
    let request = exactly(ask(QUESTIONS[1]), thorough_or(backend, 90, 30)).speculation(tree(7));
    let first = assert_drafted_equals_plain(&engine, request.clone()).drafted;
    assert!(accepted_from(&first, "successors") > 0, "{:?}", first.stats);
    engine.generate(request.clone().speculation(SpeculativeConfig::default())).unwrap();
    assert_eq!(engine.generate(request).unwrap().stats.rounds, first.stats.rounds);
}

#[test]
fn successors_draft_tokens_that_the_text_has_never_had() {
    let reply = alone(Backend::Cpu).generate(ask(STORY).temperature(1.5).seed(1).speculation(tree(31))).unwrap();
    let text = whole(&reply);
    let is_new = |round: &redraft::Round| round.nodes.iter().any(|node| !text[..=round.anchor].contains(&node.token));
    assert!(reply.stats.rounds.iter().filter(|round| is_new(round)).count() > 10);
}

/// How many of a reply's tokens were copied in runs, which in a story only an earlier telling allows.
fn recalled(engine: &Engine, request: Request) -> usize {
    let rounds = engine.generate(request).unwrap().stats.rounds;
    rounds.iter().take_while(|round| round.anchor < 45).map(|round| round.accepted).sum()
}

#[test]
fn a_reply_is_recalled_only_within_its_scope() {
    let story = || exactly(ask(STORY), 40);
    let fresh = recalled(&alone(Backend::Cpu), story());
    let after = |first: Request, second: Request| {
        let engine = alone(Backend::Cpu);
        engine.generate(first).unwrap();
        recalled(&engine, second)
    };
    assert!(fresh < 8, "{fresh}");
    assert!(after(story(), story()) > 12);
    assert!(after(story().cache_salt("a"), story().cache_salt("a")) > 12);
    assert!(after(story().cache_salt("a"), story().cache_salt("b")) < 8);
    assert!(after(story().cache_salt("a"), story()) < 8);
    assert!(after(story().cache(false), story()) < 8);
    assert!(after(story(), story().cache(false)) < 8);
}

#[test]
fn a_prediction_is_copied_across_its_mistakes_and_changes_nothing() {
    let engine = alone(Backend::Cpu);
    let request = ask(STORY).max_tokens(100).speculation(drafts(15));
    let expected = plain(&engine, request.clone());
    let text = &expected.reply.text;
    let rounds = |prediction: &str| {
        let actual = run(&engine, request.clone().prediction(prediction));
        assert_same(&actual, &expected, prediction);
        actual.reply.stats.rounds.len()
    };
    let (exact, mistakes) = (rounds(text), text.matches("Ada").count());
    assert_eq!(exact, (expected.reply.tokens.len() - 1).div_ceil(16));
    assert!(mistakes > 2 && rounds(&text.replace("Ada", "Nobody")) <= exact + 2 * mistakes);
    assert!(rounds("") > 4 * exact && rounds(&"\u{0}<|im_end|>東".repeat(1 << 20)) > 4 * exact);
}
