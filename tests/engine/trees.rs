//! Trees of drafts: exact, and worth their rows.

use redraft::testing::assert_drafted_equals_plain;
use redraft::{Backend, Draft, Drafter, Engine, Quantization, Request, Rollback, Round, SpeculativeConfig};

use crate::support::*;

on_both_backends!(every_drafter_proposes_exact_trees; the_right_branch_of_a_custom_drafter_is_found);

fn paths(round: &Round) -> Vec<Vec<u32>> {
    let mut paths: Vec<Vec<u32>> = Vec::new();
    for node in &round.nodes {
        paths.push([node.parent.map_or(&[][..], |parent| &paths[parent]), &[node.token]].concat());
    }
    paths
}

/// Rounds that kept a draft which was not its parent's likeliest.
fn side_branches_taken(rounds: &[Round]) -> usize {
    let first_rows = |round: &Round| round.nodes.iter().map(|node| node.token).take(round.accepted).collect::<Vec<_>>();
    rounds.iter().filter(|round| first_rows(round) != round.draft[..round.accepted]).count()
}

fn every_drafter_proposes_exact_trees(backend: Backend) {
    let folder = with_mtp_head();
    let builders = [
        pair(backend),
        pair(backend).drafter(fixture("pair/dflash2")),
        pair(backend).drafter(fixture(SMALL_HYBRID)).draft_window(40),
        on(backend, Engine::builder(folder.path())).quantize(Quantization::Q4_K_M).drafter("mtp"),
    ];
    for (index, builder) in builders.into_iter().enumerate() {
        let (engine, tokens) = (builder.copy_drafts(false).build().unwrap(), thorough_or(backend, 80, 24));
        let story = || exactly(ask(STORY), tokens).seed(2).temperature(2.0);
        let requests = [
            story().speculation(tree(15)),
            exactly(ask("Why is the sky blue?"), tokens).speculation(tree(63)),
            story().top_k(20).top_p(0.95).presence_penalty(1.5).repetition_penalty(1.2).speculation(tree(31)),
            story().top_k(500).logprobs(3).speculation(SpeculativeConfig { rollback: Rollback::Redecode, ..tree(7) }),
        ];
        let mut taken = 0;
        for (nth, request) in requests.into_iter().enumerate() {
            if !thorough_or(backend, true, nth == index) {
                continue;
            }
            let rounds = assert_drafted_equals_plain(&engine, request).drafted.stats.rounds;
            // A reply has pages for a block past its end.
            assert_eq!(rounds[0].nodes.len(), [15, 63, 31, 7][nth].min(tokens + 15));
            assert!(rounds.iter().all(|round| round.draft.is_empty() || paths(round).contains(&round.draft)));
            taken += side_branches_taken(&rounds);
        }
        assert!(taken > 0 || backend == Backend::Vulkan, "drafter {index}");
    }
}

#[test]
fn a_tree_holds_the_first_choices_and_beats_them() {
    for drafter in ["pair/dflash", "pair/dflash2", SMALL_HYBRID] {
        let engine = pair(Backend::Cpu).drafter(fixture(drafter)).copy_drafts(false).build().unwrap();
        let request = |config| exactly(ask("Why is the sky blue?"), 150).seed(1).temperature(1.5).speculation(config);
        let [chain, tree] = [drafts(15), tree(31)].map(|config| engine.generate(request(config)).unwrap().stats);
        let paths = paths(&tree.rounds[0]);
        let depth = paths.iter().map(Vec::len).max().unwrap();
        assert!(paths.contains(&chain.rounds[0].draft[..depth].to_vec()), "{drafter}");
        assert!(tree.tokens_per_round() > chain.tokens_per_round(), "{drafter}");
    }
}

/// A drafter whose chain goes wrong after two tokens, and its last branch has the text.
struct Forks(Vec<u32>);

impl Drafter for Forks {
    fn propose(&mut self, context: &[u32], draft: &mut Draft) {
        let text = &self.0[context.len()..];
        let wrong_at = |place| (0..5).zip(text).map(move |(at, token)| (token ^ u32::from(at == place), 0.5));
        wrong_at(2).for_each(|(token, confidence)| draft.push(token, confidence));
        [0, 3, 5].into_iter().for_each(|place| draft.branch(wrong_at(place)));
    }
}

fn the_right_branch_of_a_custom_drafter_is_found(backend: Backend) {
    let (builder, request) = (|| target(backend, "models/hybrid").copy_drafts(false), exactly(ask(STORY), 61));
    let expected = plain(&builder().build().unwrap(), request.clone());
    let engine = builder().custom_drafter(Forks(whole(&expected.reply))).build().unwrap();
    for (config, accepted) in [(tree(20), 5), (drafts(15), 2)] {
        let actual = run(&engine, request.clone().speculation(config));
        assert_same(&actual, &expected, &format!("{config:?}"));
        assert!(actual.reply.stats.rounds.iter().all(|round| round.accepted == accepted), "{:?}", actual.reply.stats);
    }
}

#[test]
fn a_copy_is_a_branch_of_up_to_63() {
    let request = exactly(Request::tokens([7; 90]), 200).logit_bias(7, 100.0).speculation(tree(63));
    let longest = |builder: redraft::EngineBuilder| {
        let engine = builder.custom_drafter(Script(vec![1; 400], |_| None)).build().unwrap();
        let actual = run(&engine, request.clone());
        assert_same(&actual, &plain(&engine, request.clone()), "a long copy");
        actual.reply.stats.rounds.iter().map(|round| round.accepted).max().unwrap()
    };
    // One row goes to the drafter's first choice.
    assert_eq!(longest(pair(Backend::Cpu)), 62);
    let alone = pair(Backend::Cpu).drafter("copy").build().unwrap().generate(request.clone()).unwrap();
    assert_eq!(alone.stats.rounds[0].accepted, 63);
    assert_eq!(longest(pair(Backend::Cpu).trees(false)), 14);
}

#[test]
fn a_large_tree_leaves_rows_for_its_neighbours() {
    let engine = pair(Backend::Cpu).slots(2).build().unwrap();
    let requests = [exactly(ask(STORY), 900).speculation(tree(63)), exactly(ask(STORY), 60)];
    let mut streams = engine.stream_batch(requests, 1).unwrap().into_iter();
    let [large, auto] = [(); 2].map(|()| streams.next().unwrap().wait().unwrap().stats);
    assert!(large.rounds[0].nodes.len() == 62 - 15 && auto.accepted() > 0, "{auto:?}");
    assert!(large.acceptance_by_position()[..5].is_sorted_by(|a, b| a + 0.05 >= *b));
}

#[test]
fn without_trees_auto_verifies_chains() {
    let engine = pair(Backend::Cpu).trees(false).build().unwrap();
    let stats = engine.generate(exactly(ask("Why is the sky blue?"), 100)).unwrap().stats;
    assert!(stats.drafted() > 0 && stats.rounds.iter().all(|round| round.nodes.is_empty()));
}
