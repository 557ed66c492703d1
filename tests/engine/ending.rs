//! Replies end where plain decoding ends them, and failures are never taken for endings.

use redraft::{Backend, Engine, ErrorKind, Event, FinishReason, Message, Request};

use crate::support::*;

on_both_backends!(non_finite_logits_are_an_error; a_lost_device_is_an_error_with_the_tokens_so_far);

const IM_END: u32 = 766;

fn scripted(text: Vec<u32>, wrong: impl FnMut(usize) -> Option<u32> + Send + 'static) -> Engine {
    pair(Backend::Cpu).custom_drafter(Script(text, wrong)).build().unwrap()
}

#[test]
fn an_end_token_at_every_offset_of_a_block() {
    let engine = pair(Backend::Cpu).build().unwrap();
    let expected = engine.generate(ask(STORY)).unwrap();
    assert_eq!((expected.tokens.last(), expected.finish_reason), (Some(&IM_END), FinishReason::Stop));
    assert!(expected.text.ends_with('🌙'));
    let (text, end) = (whole(&engine.generate(exactly(ask(STORY), 250)).unwrap()), whole(&expected).len());

    let engine = scripted(text.clone(), |_| None);
    for left in 1..=18 {
        let reply = engine.generate(Request::tokens(&text[..end - left]).speculation(drafts(15))).unwrap();
        assert_eq!((&reply.tokens[..], reply.finish_reason), (&text[end - left..end], FinishReason::Stop));
        // The first token comes from the prompt, and each full round adds one of the target's own.
        let counted = left - 1 - (left - 1) / 16;
        assert_eq!((reply.stats.drafted(), reply.stats.accepted()), (counted, counted), "{left} tokens left");
    }
    let engine = scripted(text, |position| (position % 5 == 0).then_some(IM_END));
    let reply = engine.generate(ask(STORY).speculation(drafts(15))).unwrap();
    assert_eq!(reply.tokens, expected.tokens, "a rejected end token ends nothing");
}

#[test]
fn the_token_limit_and_the_context_are_exact() {
    let engine = pair(Backend::Cpu).context(64).build().unwrap();
    let expected = plain(&engine, ask(STORY)).reply;
    assert_eq!((whole(&expected).len(), expected.finish_reason), (64, FinishReason::Length));
    assert_eq!(engine.generate(ask(STORY).speculation(drafts(15))).unwrap().tokens, expected.tokens);
    for limit in 1..=32 {
        let reply = engine.generate(ask(STORY).max_tokens(limit).speculation(drafts(15))).unwrap();
        assert_eq!((&reply.tokens[..], reply.finish_reason), (&expected.tokens[..limit], FinishReason::Length));
        assert_eq!(1 + reply.stats.rounds.len() + reply.stats.accepted(), limit);
    }
}

#[test]
fn stop_strings_end_text_and_tokens_where_plain_does() {
    let engine = pair(Backend::Cpu).build().unwrap();
    let story = engine.generate(ask(STORY)).unwrap().text;
    for start in (1..120).step_by(7) {
        let stop = &story[start..start + 1 + start % 23];
        let expected = plain(&engine, ask(STORY).stop(stop));
        assert_eq!(expected.reply.text, story[..story.find(stop).unwrap()]);
        assert_eq!(expected.reply.finish_reason, FinishReason::Stop);
        assert_same(&run(&engine, ask(STORY).stop(stop).speculation(drafts(15))), &expected, stop);
    }
}

#[test]
fn a_stop_token_ends_the_reply_and_is_left_out_of_its_text() {
    let engine = pair(Backend::Cpu).build().unwrap();
    let story = engine.generate(ask(STORY)).unwrap().tokens;
    for &id in &story[..20] {
        let end = story.iter().position(|&token| token == id).unwrap();
        let request = ask(STORY).stop_token_ids([767, id]).ignore_eos(end % 2 == 0);
        let expected = plain(&engine, request.clone());
        assert_eq!((&expected.reply.tokens[..], expected.reply.finish_reason), (&story[..=end], FinishReason::Stop));
        assert_eq!(expected.reply.text, engine.decode(&story[..end]));
        assert_same(&run(&engine, request.speculation(drafts(15))), &expected, "a stop token");
    }
}

#[test]
fn no_end_token_is_chosen_before_min_tokens() {
    let engine = pair(Backend::Cpu).build().unwrap();
    let story = engine.generate(ask(STORY)).unwrap().tokens;
    assert_eq!(engine.generate(ask(STORY).min_tokens(story.len() - 1)).unwrap().tokens, story);
    for (least, stop_ids) in [(story.len(), vec![]), (story.len() + 9, vec![]), (6, vec![story[3], story[9]])] {
        let request = ask(STORY).min_tokens(least).max_tokens(least + 30).stop_token_ids(stop_ids.clone());
        let expected = plain(&engine, request.clone());
        assert!(expected.reply.tokens.len() > least && expected.reply.tokens != story);
        for (at, (&token, row)) in expected.reply.tokens.iter().zip(&expected.logits).enumerate() {
            let ends = |id: &u32| [764, IM_END].contains(id) || stop_ids.contains(id);
            let allowed = (0..768).filter(|id| at >= least || !ends(id));
            assert_eq!(allowed.max_by(|&a, &b| row[a as usize].total_cmp(&row[b as usize])), Some(token), "at {at}");
        }
        for config in [drafts(15), tree(15)] {
            let drafted = run(&engine, request.clone().speculation(config));
            assert_same(&drafted, &expected, "min_tokens");
            assert!(drafted.reply.stats.accepted() > 0);
        }
    }
}

#[test]
fn a_stop_string_counts_only_if_it_ends_after_min_tokens() {
    let engine = pair(Backend::Cpu).build().unwrap();
    let story = engine.generate(ask(STORY)).unwrap();
    for (least, stop) in (0..16).flat_map(|least| [(least, "e"), (least, " the ")]) {
        let passed = engine.decode(&story.tokens[..least]).len();
        let (end, _) = story.text.match_indices(stop).find(|(at, _)| at + stop.len() > passed).unwrap();
        let reply = engine.generate(ask(STORY).stop(stop).min_tokens(least).speculation(drafts(7))).unwrap();
        assert_eq!((&*reply.text, reply.stop.as_deref()), (&story.text[..end], Some(stop)), "{least} tokens");
    }
}

#[test]
fn a_line_with_too_little_indentation_ends_the_reply() {
    let engine = pair(Backend::Cpu).build().unwrap();
    let code = engine.generate(ask(QUESTIONS[3])).unwrap().text;
    for least in [1, 4, 5] {
        let indent = |start: &usize| code[*start..].bytes().take_while(|&byte| byte == b' ').count();
        let line = code.match_indices('\n').map(|(at, _)| at + 1).find(|start| indent(start) < least).unwrap();
        let request = ask(QUESTIONS[3]).min_indent(least);
        let expected = plain(&engine, request.clone());
        assert_eq!(
            (&*expected.reply.text, expected.reply.finish_reason),
            (&code[..line + indent(&line)], FinishReason::Stop)
        );
        assert_same(&run(&engine, request.speculation(drafts(15))), &expected, "min_indent");
    }
}

#[test]
fn endings_that_cannot_be_met_are_refused() {
    let engine = pair(Backend::Cpu).build().unwrap();
    for (request, cause) in [
        (ask(STORY).min_tokens(6).max_tokens(5), "min_tokens is 6, and max_tokens only 5"),
        (ask(STORY).stop_token_ids([768]), "stop_token_ids names token 768"),
        (ask(STORY).stop_token_ids([1; 1025]), "at most 1024 stop_token_ids"),
    ] {
        let error = engine.generate(request).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn streamed_text_joins_to_the_whole_although_characters_span_tokens() {
    let engine = pair(Backend::Cpu).build().unwrap();
    let expected = engine.generate(ask(STORY)).unwrap();
    assert!(expected.tokens.iter().any(|&id| std::str::from_utf8(engine.token_bytes(id)).is_err()));
    for length in [0, 1, 2, 15] {
        let events = engine.stream(ask(STORY).speculation(drafts(length))).unwrap();
        let text = events.filter_map(|event| if let Event::Text(text) = event.unwrap() { Some(text) } else { None });
        assert_eq!(text.collect::<String>(), expected.text);
    }
}

fn a_lost_device_is_an_error_with_the_tokens_so_far(backend: Backend) {
    let request = exactly(ask(STORY), 60).speculation(drafts(4));
    let expected = pair(backend).build().unwrap().generate(request.clone()).unwrap();
    for pass in [1, 6, 7] {
        let engine = pair(backend).fail_at_pass(pass).build().unwrap();
        let waiting = [(); 2].map(|()| engine.stream(request.clone()));
        let [first, second] = waiting.map(|stream| stream.and_then(|stream| stream.wait()).unwrap_err());
        assert_eq!([first.kind(), second.kind()], [ErrorKind::DeviceLost; 2]);
        assert_eq!(first.tokens().is_empty(), pass == 1);
        assert!(expected.tokens.starts_with(first.tokens()) && expected.text.starts_with(first.text()));
        assert_eq!(engine.health().unwrap_err().kind(), ErrorKind::DeviceLost);
    }
}

fn non_finite_logits_are_an_error(backend: Backend) {
    // An untied model in which one token's embedding is NaN.
    let (folder, poisoned) = (tempfile::tempdir().unwrap(), 5);
    for file in std::fs::read_dir(fixture("models/hybrid")).unwrap().map(Result::unwrap) {
        let mut bytes = std::fs::read(file.path()).unwrap();
        if file.file_name() == "model.safetensors" {
            let (header, metadata) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
            let table = 8 + header + metadata.info("model.embed_tokens.weight").unwrap().data_offsets.0;
            bytes[table + poisoned * 64 * 2..][..2].copy_from_slice(&[0xc0, 0x7f]);
        }
        std::fs::write(folder.path().join(file.file_name()), bytes).unwrap();
    }
    let builder = || on(backend, Engine::builder(folder.path())).slots(2).prefix_cache_bytes(1 << 26);
    let cache = tempfile::tempdir().unwrap();
    let engine = builder().cache_dir(&cache).build().unwrap();
    let healthy = exactly(Request::tokens([9; 20]), 20).cache(false);
    let expected = plain(&engine, healthy.clone());

    let beside = engine.stream(healthy.clone().logits(true)).unwrap();
    let error = engine.generate(Request::tokens([9; 20]).logit_bias(poisoned as u32, 100.0)).unwrap_err();
    assert_eq!((error.kind(), error.tokens()), (ErrorKind::NonFinite, &[poisoned as u32][..]));
    assert_same(&collect(beside), &expected, "beside a failing request");
    assert_eq!(engine.status().checkpoints, 0, "a failed request's state stays out of the cache");
    engine.shutdown();
    assert!(redraft::CacheDir::new(&cache).list().unwrap().iter().all(|entry| entry.longest_prefix == 0));

    let script = Script(whole(&expected.reply), move |position| (position % 3 == 0).then_some(poisoned as u32));
    let drafted = run(&builder().custom_drafter(script).build().unwrap(), healthy.speculation(drafts(15)));
    assert_same(&drafted, &expected, "rejected rows full of NaN");
}

#[test]
fn bad_requests_and_options_are_refused_with_the_cause() {
    let engine = pair(Backend::Cpu).context(32).build().unwrap();
    let requests = [
        Request::text(""),
        Request::chat([]),
        Request::tokens([768]),
        Request::tokens([1; 32]),
        Request::chat([Message::user("a".repeat(10_000))]),
        ask(STORY).max_tokens(0),
        ask(STORY).stop(""),
        ask(STORY).temperature(f32::NAN),
        ask(STORY).top_p(1.5),
        ask(STORY).logit_bias(768, 1.0),
        ask(STORY).logprobs(21),
    ];
    let cpu = || pair(Backend::Cpu);
    let builders = [cpu().slots(0), cpu().context(1), cpu().prefill_chunk(0), cpu().threads(0)];
    let errors = requests.map(|request| engine.generate(request).unwrap_err());
    let errors = errors.into_iter().chain(builders.map(|builder| builder.build().unwrap_err()));
    insta::assert_snapshot!(errors.map(|error| format!("{:?}: {error}\n", error.kind())).collect::<String>());
}
