//! Drafted equals plain, in logit bits.

use redraft::testing::{assert_drafted_equals_plain, compare};
use redraft::{Backend, Engine, EngineBuilder, ErrorKind, KvType, Request, SpeculativeConfig};

use crate::support::*;

on_both_backends!(
    every_draft_length_with_replay;
    every_draft_length_with_redecode,
    every_prefill_chunk_and_a_wrapping_ring,
    the_random_hybrid_at_every_length,
    unquantised_weights_and_dflash2,
    every_architecture_and_type,
    generated_tokens_fed_back_give_the_same_bits,
    a_used_slot_equals_a_fresh_engine,
    the_copy_drafter_is_exact_and_useful,
);

fn every_draft_length(backend: Backend, config: fn(usize) -> SpeculativeConfig, question: &str) {
    let engine = pair(backend).build().unwrap();
    let request = exactly(ask(question), 400);
    let expected = plain(&engine, request.clone());
    for length in thorough_or(backend, (1..=15).collect(), vec![3, 8, 15]) {
        let actual = run(&engine, request.clone().speculation(config(length)));
        assert_same(&actual, &expected, &format!("{length} drafts"));
        let stats = actual.reply.stats;
        assert!(stats.rollbacks() > 0 && stats.tokens_per_round() > 1.5, "{length} drafts: {stats:?}");
        assert_eq!(stats.acceptance_by_position().len(), length);
        assert!(![stats.draft_time, stats.verify_time, stats.rollback_time].iter().any(|time| time.is_zero()));
    }
}

fn every_draft_length_with_replay(backend: Backend) {
    every_draft_length(backend, drafts, STORY);
}

fn every_draft_length_with_redecode(backend: Backend) {
    every_draft_length(backend, redecoding, QUESTIONS[3]);
}

/// Without trees the ring has as many rows as a chunk, and at least 16, so here it wraps up to 25 times.
fn every_prefill_chunk_and_a_wrapping_ring(backend: Backend) {
    let engine = pair(backend).build().unwrap();
    let story = whole(&engine.generate(exactly(ask(STORY), 120)).unwrap());
    let request = exactly(Request::tokens(story), 260).speculation(drafts(15));
    let (expected, drafted) = (plain(&engine, request.clone()), run(&engine, request.clone()));
    for chunk in [1, 3, 64, 65] {
        let actual = run(&pair(backend).trees(false).prefill_chunk(chunk).build().unwrap(), request.clone());
        assert_same(&actual, &expected, &format!("chunks of {chunk}"));
        assert_eq!(actual.reply.stats.rounds, drafted.reply.stats.rounds, "the ring lost a row");
    }
}

fn the_random_hybrid_at_every_length(backend: Backend) {
    let request = exactly(Request::tokens(Rng(5).tokens(140)), 20).speculation(drafts(4));
    let expected = plain(&hybrid(backend).build().unwrap(), request.clone());
    for &chunk in thorough_or(backend, &[1, 3, 64, 65][..], &[3, 65]) {
        let actual = run(&hybrid(backend).prefill_chunk(chunk).build().unwrap(), request.clone());
        assert_same(&actual, &expected, &format!("chunks of {chunk}"));
    }
    // The random hybrid's drafter is never right, so a script supplies the acceptances.
    assert_exact_with_a_script(|| target(backend, "models/hybrid"), thorough_or(backend, 400, 70));
}

pub fn assert_exact_with_a_script(builder: impl Fn() -> EngineBuilder, tokens: usize) {
    let request = exactly(ask(QUESTIONS[2]), tokens);
    let expected = plain(&builder().build().unwrap(), request.clone());
    let mut rng = Rng(tokens as u64);
    let script = Script(whole(&expected.reply), move |_| (rng.below(10) == 0).then_some(767));
    let engine = builder().custom_drafter(script).build().unwrap();
    let all = (1..=15).flat_map(|length| [drafts(length), redecoding(length)]);
    for config in all.step_by(thorough_or(engine.info().backend, 1, 13)) {
        let actual = run(&engine, request.clone().speculation(config));
        assert_same(&actual, &expected, &format!("{config:?}"));
        assert!(actual.reply.stats.accepted() > 0);
    }
}

fn unquantised_weights_and_dflash2(backend: Backend) {
    let engine = target(backend, "pair/target").drafter(fixture("pair/dflash2")).build().unwrap();
    for (question, config) in QUESTIONS.into_iter().zip([drafts(15), redecoding(7)]) {
        let request = exactly(ask(question), thorough_or(backend, 400, 130));
        let comparison = assert_drafted_equals_plain(&engine, request.speculation(config));
        assert!(comparison.drafted.stats.tokens_per_round() > 3.0);
    }
}

fn every_architecture_and_type(backend: Backend) {
    let models = [
        "models/qwen3",
        "gguf/llama-bf16.gguf",
        "models/moe-fp8",
        "gguf/qwen3-moe-bf16.gguf",
        "gguf/qwen3-next-bf16.gguf",
        "gguf/target-mixed.gguf",
        "gguf/target-q2_k-00001-of-00002.gguf",
    ];
    for model in models {
        assert_exact_with_a_script(|| target(backend, model), 48);
    }
    assert_exact_with_a_script(|| target(backend, "models/hybrid").kv_type(KvType::Q8_0), 48);
}

fn generated_tokens_fed_back_give_the_same_bits(backend: Backend) {
    let engine = pair(backend).build().unwrap();
    let first = run(&engine, exactly(ask(STORY), 300).speculation(drafts(7)));
    for fed in [1, 64, 280] {
        let prompt = [&first.reply.prompt_ids[..], &first.reply.tokens[..fed]].concat();
        let again = run(&engine, exactly(Request::tokens(prompt), 20));
        assert_same_logits(&again.logits, &first.logits[fed..fed + 20], &format!("{fed} tokens fed back"));
    }
}

fn a_used_slot_equals_a_fresh_engine(backend: Backend) {
    let request = exactly(ask(QUESTIONS[1]), 40).speculation(drafts(15));
    let engine = pair(backend).build().unwrap();
    let fresh = run(&engine, request.clone());
    engine.generate(exactly(ask(STORY), 200).speculation(drafts(15))).unwrap();
    let used = run(&engine, request);
    assert_same(&used, &fresh, "a used slot");
    assert_eq!(used.reply.stats.rounds, fresh.reply.stats.rounds);
}

fn the_copy_drafter_is_exact_and_useful(backend: Backend) {
    let engine = pair(backend).drafter("copy").build().unwrap();
    let comparison = assert_drafted_equals_plain(&engine, exactly(ask(QUESTIONS[3]), 120));
    assert!(comparison.drafted.stats.tokens_per_round() > 1.3, "{:?}", comparison.drafted.stats);
}

#[test]
fn the_results_do_not_depend_on_threads_or_the_automatic_length() {
    let request = exactly(ask(STORY), 200);
    let expected = plain(&pair(Backend::Cpu).threads(1).build().unwrap(), request.clone());
    let actual = run(&pair(Backend::Cpu).threads(3).build().unwrap(), request);
    assert_same(&actual, &expected, "three threads");
    assert!(actual.reply.stats.accepted() > 0, "the default options draft");
}

#[test]
fn work_on_the_host_is_exact_and_close_to_vulkan_alone() {
    let request = exactly(ask(STORY), 60);
    let engine = pair(Backend::Vulkan).gpu_layers(3).prefix_cache_bytes(1 << 26).build().unwrap();
    assert_eq!(engine.info().notes, ["5 of 8 layers run on the CPU"]);
    for config in [drafts(15), redecoding(15)] {
        let comparison = assert_drafted_equals_plain(&engine, request.clone().speculation(config));
        assert!(comparison.plain.text.starts_with("Ada the fox lived in the forest."));
        assert!(comparison.drafted.stats.tokens_per_round() > 5.0);
    }
    let (cold, warm) = (run(&engine, request.clone()), run(&engine, request.clone()));
    assert_same(&warm, &cold, "a cache hit");
    assert!(warm.reply.stats.cached_tokens > 0);

    let experts = || target(Backend::Vulkan, "models/moe-fp8");
    assert_exact_with_a_script(|| experts().cpu_experts(true), 30);
    let [split, whole] =
        [true, false].map(|on_cpu| run(&experts().cpu_experts(on_cpu).build().unwrap(), ask(STORY).max_tokens(1)));
    assert!(crate::reference::row_error(&split.logits[0], &whole.logits[0]) < 0.005);
}

#[test]
fn the_helper_fails_when_equality_proves_nothing() {
    let check = |engine: &Engine, request| compare(engine, request, |_, _| {}).unwrap().check().unwrap_err();
    let request = exactly(ask(STORY), 20).speculation(drafts(4));
    let alone = target(Backend::Cpu, "pair/target").drafter("none").build().unwrap();
    let error = check(&alone, request.clone());
    assert_eq!(error.kind(), ErrorKind::Mismatch);
    insta::assert_snapshot!("nothing_drafted", error);

    let perfect = Script(whole(&alone.generate(request.clone()).unwrap()), |_| None);
    let engine = target(Backend::Cpu, "pair/target").custom_drafter(perfect).build().unwrap();
    insta::assert_snapshot!("nothing_rolled_back", check(&engine, request));
}

#[test]
fn the_rounds_of_a_story() {
    let engine = on(Backend::Cpu, Engine::demo()).drafter_type(redraft::DrafterType::File).build().unwrap();
    let reply = engine.generate(ask(STORY).speculation(drafts(15))).unwrap();
    let line = |round: &redraft::Round| {
        let (kept, rejected) = round.draft.split_at(round.accepted);
        format!(
            "{:3} {:?} {:?}\n",
            round.anchor,
            engine.decode(kept),
            engine.decode(&rejected[..rejected.len().min(1)])
        )
    };
    insta::assert_snapshot!(reply.stats.rounds.iter().map(line).collect::<String>());
}
