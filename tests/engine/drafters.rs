//! Small models and MTP heads as drafters, copied drafts beside them, and how a drafter is chosen.

use redraft::testing::assert_drafted_equals_plain;
use redraft::{Backend, DraftSource, DrafterType, Engine, ErrorKind, Quantization, Reply, Request, diagnostics};

use crate::support::*;

on_both_backends!(
    a_small_models_drafts_are_its_own_greedy_tokens,
    small_models_and_the_mtp_head_are_exact,
    a_model_that_drafts_for_itself_is_always_right,
    reduced_vocabularies_and_dspark_are_exact_and_draft_alike_side_by_side,
);

/// Each round's drafts must be what `small` itself writes after the same text.
fn assert_drafts_are_those_of(small: &Engine, reply: &Reply, case: &str) {
    let text = whole(reply);
    for round in reply.stats.rounds.iter().filter(|round| !round.draft.is_empty()) {
        let request = exactly(Request::tokens(&text[..=round.anchor]), round.draft.len());
        assert_eq!(round.draft, small.generate(request).unwrap().tokens, "{case}, at {}", round.anchor);
    }
}

fn a_small_models_drafts_are_its_own_greedy_tokens(backend: Backend) {
    let pairs = [
        ("gguf/target-q4_k_m.gguf", SMALL_HYBRID),
        // The same weights quantised and as they are disagree now and then, since these models are random.
        ("models/llama", "gguf/llama-bf16.gguf"),
        ("models/qwen3", "models/moe-fp8"),
        ("models/hybrid", "models/qwen3"),
    ];
    let tokens = if backend == Backend::Cpu { 70 } else { 16 };
    for (index, (model, drafter)) in pairs.into_iter().enumerate().take(thorough_or(backend, 4, 2)) {
        let small = target(backend, drafter).prefix_cache_bytes(1 << 26).build().unwrap();
        let builder = target(backend, model).drafter(fixture(drafter)).drafter_type(DrafterType::File);
        let builder = if index == 1 { builder.quantize(Quantization::Q4_K_M) } else { builder };
        let engine = builder.prefill_chunk(9).prefix_cache_bytes(1 << 26).build().unwrap();
        // A question that the trained pair has never seen, so that its two quantisations differ.
        let first = engine.generate(exactly(ask("Why is the sky blue?"), tokens).speculation(drafts(4))).unwrap();
        let next = exactly(Request::tokens([&whole(&first)[..], &[5, 6, 7]].concat()), tokens);
        let next = engine.generate(next.speculation(redecoding(3))).unwrap();
        assert_eq!(next.stats.cached_tokens, whole(&first).len() - 1);
        assert!(first.stats.rollbacks() + next.stats.rollbacks() > 0, "{drafter}");
        assert!(index > 1 || first.stats.accepted() + next.stats.accepted() > 0, "{drafter}");
        assert_drafts_are_those_of(&small, &first, drafter);
        assert_drafts_are_those_of(&small, &next, drafter);
    }
}

fn small_models_and_the_mtp_head_are_exact(backend: Backend) {
    let folder = with_mtp_head();
    let mtp = on(backend, Engine::builder(folder.path())).quantize(Quantization::Q4_K_M).drafter("mtp");
    for (builder, kind) in [(mtp, "mtp"), (pair(backend).drafter(fixture(SMALL_HYBRID)), "model")] {
        let engine = builder.build().unwrap();
        let story =
            || exactly(ask(STORY), thorough_or(backend, 80, 48)).seed(2).temperature(thorough_or(backend, 1.6, 3.0));
        let requests = [
            exactly(ask("Why is the sky blue?"), thorough_or(backend, 60, 30)).speculation(drafts(5)),
            story().speculation(redecoding(3)),
            story().top_k(20).top_p(0.95).presence_penalty(1.5).speculation(drafts(15)),
        ];
        for request in requests {
            let stats = assert_drafted_equals_plain(&engine, request).drafted.stats;
            assert!(stats.accepted() > 0 && stats.rounds[0].drafter == Some(kind), "{stats:?}");
        }
    }
}

/// So its drafts follow the noise, the cuts, the penalties and the bias exactly.
fn a_model_that_drafts_for_itself_is_always_right(backend: Backend) {
    for model in ["gguf/target-q4_k_m.gguf", "models/llama"].into_iter().take(thorough_or(backend, 2, 1)) {
        let engine = target(backend, model).drafter(fixture(model)).drafter_type(DrafterType::File);
        let engine = engine.slots(3).build().unwrap();
        let base = || exactly(ask(STORY), 40).seed(7).temperature(2.0);
        let requests = [
            base().logit_bias(13, 3.0),
            base().top_k(5),
            base().top_k(40).top_p(0.7).min_p(0.05),
            base().presence_penalty(1.5).frequency_penalty(0.5).repetition_penalty(1.3),
            base().temperature(0.0).repetition_penalty(2.0),
        ];
        let lengths = [7, 2, 5, 15, 9].map(drafts);
        let requests = requests.into_iter().zip(lengths).map(|(request, length)| request.speculation(length));
        let streams: Vec<_> = requests.map(|request| engine.stream(request).unwrap()).collect();
        for (number, stream) in streams.into_iter().enumerate() {
            let stats = stream.wait().unwrap().stats;
            assert!(stats.accepted() > 20 && stats.rollbacks() == 0, "{model}, request {number}: {stats:?}");
        }
    }
}

fn reduced_vocabularies_and_dspark_are_exact_and_draft_alike_side_by_side(backend: Backend) {
    for kind in ["dflash", "dspark"] {
        let engine = target(backend, "models/qwen3").drafter(fixture(&format!("models/qwen3-{kind}")));
        let (engine, base) = (engine.copy_drafts(false).slots(3).build().unwrap(), exactly(ask(STORY), 20).seed(3));
        let requests = [
            base.clone().speculation(drafts(2)),
            // At this temperature the noise decides, and the drafter shares it.
            base.clone().temperature(50.0).speculation(tree(9)),
            base.temperature(1.0).top_k(500).presence_penalty(0.5).speculation(drafts(6)),
        ];
        let together = engine.stream_batch(requests.clone(), 1).unwrap().into_iter().map(|it| it.wait().unwrap().stats);
        let together: Vec<_> = together.collect();
        for (request, together) in requests.into_iter().zip(&together) {
            assert_eq!(assert_drafted_equals_plain(&engine, request).drafted.stats.rounds, together.rounds);
            assert_eq!(together.rounds[0].drafter, Some(kind));
        }
        assert!(together[1].accepted() > 0, "{kind}");
    }
}

#[test]
fn look_ups_compete_with_the_drafter_under_auto_alone() {
    // The drafter is never right, and the bias makes the reply repeat itself.
    let request = || exactly(ask(STORY), 100).logit_bias(7, 100.0);
    let builder = || pair(Backend::Cpu).custom_drafter(Script(vec![1; 200], |_| None));
    let engine = builder().build().unwrap();
    let actual = run(&engine, request());
    assert_same(&actual, &plain(&engine, request()), "with look-ups");
    let rounds = actual.reply.stats.rounds.iter();
    let looked_up = rounds.filter(|round| matches!(round.drafter, Some("copy" | "successors")));
    assert!(looked_up.map(|round| round.accepted).sum::<usize>() > 30, "{:?}", actual.reply.stats);

    assert_eq!(engine.generate(request().speculation(drafts(4))).unwrap().stats.accepted(), 0);
    assert_eq!(builder().copy_drafts(false).build().unwrap().generate(request()).unwrap().stats.accepted(), 0);
    let without_drafter = target(Backend::Cpu, "pair/target").drafter("none").build().unwrap();
    assert_eq!(without_drafter.generate(request()).unwrap().stats.drafted(), 0);
}

#[test]
fn a_window_keeps_a_drafter_of_short_texts_useful_in_a_long_one() {
    let builder = || pair(Backend::Cpu).context(2400);
    let engine = builder().build().unwrap();
    let turn = |question| whole(&engine.generate(ask(question)).unwrap());
    let history: Vec<u32> = QUESTIONS.map(turn).concat().into_iter().cycle().take(2000).collect();
    let prompt = [history, engine.generate(ask(STORY).max_tokens(1)).unwrap().prompt_ids].concat();
    let request = exactly(Request::tokens(prompt), 100).speculation(drafts(15));
    let (whole, windowed) =
        (run(&engine, request.clone()), run(&builder().draft_window(128).build().unwrap(), request));
    assert_same(&windowed, &whole, "with a window");
    let [whole, windowed] = [whole, windowed].map(|run| run.reply.stats.tokens_per_round());
    println!("tokens a round: {whole:.1} without a window, {windowed:.1} with one");
    assert!(whole < 2.0 && windowed > 6.0, "{whole} and {windowed} tokens a round");
}

#[test]
fn auto_takes_a_drafter_beside_the_model_else_its_head_else_copy() {
    let chosen = |model: &std::path::Path| {
        let engine = on(Backend::Cpu, Engine::builder(model)).draft_source(DraftSource::OnDisk).build().unwrap();
        (engine.info().drafter.clone().unwrap(), engine.info().notes.concat())
    };
    let shelf = tempfile::tempdir().unwrap();
    let place = |folder: tempfile::TempDir, name: &str| {
        std::fs::rename(folder.path(), shelf.path().join(name)).unwrap();
        shelf.path().join(name)
    };
    let (bare, with_head) = (place(folder_of(&["pair/target"]), "toy-a"), place(with_mtp_head(), "toy-b"));
    // Neither a drafter for another shape nor a broken file counts.
    place(folder_of(&["models/hybrid-dflash"]), "toy-a-0-dflash");
    std::fs::write(shelf.path().join("mtp-toy-a.gguf"), "not a model").unwrap();
    insta::assert_debug_snapshot!([chosen(&bare), chosen(&with_head)]);

    place(folder_of(&["pair/dflash"]), "toy-a-DFlash");
    place(folder_of(&["pair/dflash2"]), "toy-b-DFlash2");
    assert_eq!(chosen(&bare.join("config.json")).0, "toy-a-DFlash");
    assert_eq!(chosen(&with_head).1, "drafting with toy-b-DFlash2, which lies beside the model");

    let error = target(Backend::Cpu, "pair/target").drafter("mtp").build().unwrap_err();
    assert!(error.kind() == ErrorKind::Load && error.to_string().contains("has no MTP head"), "{error}");
}

#[test]
fn a_builder_without_a_drafter_takes_what_needs_no_other_file() {
    let chosen = |folder: tempfile::TempDir| {
        std::fs::rename(folder_of(&["pair/dflash"]).path(), folder.path().join("dflash")).unwrap();
        let engine = on(Backend::Cpu, Engine::builder(folder.path())).build().unwrap();
        let request = ask(QUESTIONS[1]).speculation(drafts(3));
        assert!(assert_drafted_equals_plain(&engine, request).drafted.stats.accepted() > 0);
        engine.info().drafter.clone().unwrap()
    };
    assert_eq!([chosen(folder_of(&["pair/target"])), chosen(with_mtp_head())], ["copy", "mtp"]);
}

#[test]
fn a_shortlist_drafts_well_and_gives_way_to_a_bias() {
    let engine = on(Backend::Cpu, diagnostics::grown("0.8b", Some(16384))).context(128).build().unwrap();
    let rare = 9000;
    let story = engine.generate(exactly(ask(STORY), 12).speculation(drafts(7))).unwrap();
    assert!(story.stats.tokens_per_round() > 4.0, "{:?}", story.stats);
    assert!(story.stats.rounds.iter().flat_map(|round| &round.draft).all(|&id| id < 16384 / 8));
    let favoured = exactly(ask(STORY), 6).logit_bias(rare, 100.0).speculation(drafts(4));
    assert_eq!(engine.generate(favoured).unwrap().stats.rounds[0].draft, [rare; 4]);
}

#[test]
fn a_drafter_of_five_bits_is_smaller_and_about_as_good() {
    let [(bytes_8, tokens_8), (bytes_5, tokens_5)] = [DrafterType::Q8_0, DrafterType::Q5_0].map(|drafter_type| {
        let builder = || pair(Backend::Cpu).drafter_type(drafter_type);
        let comparison = assert_drafted_equals_plain(&builder().build().unwrap(), ask(STORY).speculation(drafts(15)));
        let items = builder().plan().unwrap().items;
        let weights = items.iter().find(|item| item.label == "drafter weights").unwrap();
        (weights.bytes, comparison.drafted.stats.tokens_per_round())
    });
    assert!(bytes_5 * 10 < bytes_8 * 7 && tokens_5 > 0.9 * tokens_8, "{bytes_5} {bytes_8} {tokens_5} {tokens_8}");
}

#[test]
fn quantising_at_load_reports_progress_and_refuses_a_quantised_model() {
    let (sender, reports) = std::sync::mpsc::channel();
    let builder = |quantization| target(Backend::Cpu, "pair/target").quantize(quantization);
    let report = move |progress: redraft::Progress| sender.send((progress.quantizing, progress.done, progress.total));
    let engine = builder(Quantization::Q4_K_M).on_progress(move |progress| report(progress).unwrap()).build().unwrap();
    assert!(engine.generate(ask(STORY)).unwrap().text.starts_with("Ada the fox lived in the forest."));
    let reports: Vec<_> = reports.try_iter().collect();
    let &(quantizing, done, total) = reports.last().unwrap();
    assert!(reports.len() > 30 && quantizing && done * 100 / total == 99 + u64::from(done == total));
    assert!(total < 3_000_000 && builder(Quantization::Q8_0).plan().unwrap().items[0].bytes > 4_000_000);

    let error = pair(Backend::Cpu).quantize(Quantization::Q8_0).build().unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains("already quantised"), "{error}");
}
