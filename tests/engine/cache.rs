//! A prefix-cache hit gives the bits and the acceptance of a cold run, and the prompts that should hit do.

use redraft::{Backend, Engine, Event, Message, Request};

use crate::support::*;

on_both_backends!(repeated_and_extended_prompts_hit; a_reply_that_ends_inside_a_block_is_reused, a_model_without_recurrent_layers_resumes_from_any_token);

fn cached(backend: Backend) -> Engine {
    pair(backend).prefix_cache_bytes(64 << 20).build().unwrap()
}

/// Runs `request` with the cache and without, and returns the run with.
#[track_caller]
pub fn as_cold(engine: &Engine, request: Request) -> redraft::Reply {
    let request = request.speculation(drafts(15));
    let (warm, cold) = (run(engine, request.clone()), run(engine, request.cache(false)));
    assert_same(&warm, &cold, "a cache hit");
    assert_eq!(warm.reply.stats.rounds, cold.reply.stats.rounds);
    assert_eq!(cold.reply.stats.cached_tokens, 0);
    warm.reply
}

fn repeated_and_extended_prompts_hit(backend: Backend) {
    for drafter in ["pair/dflash", "pair/dflash2"] {
        let engine = pair(backend).drafter(fixture(drafter)).prefix_cache_bytes(64 << 20).build().unwrap();
        // A request that does not draft leaves checkpoints that others can draft from.
        let first = engine.generate(ask(STORY).speculation(drafts(0))).unwrap();
        assert_eq!(first.stats.cached_tokens, 0);
        let again = as_cold(&engine, ask(STORY).max_tokens(40));
        assert!(again.stats.cached_tokens + 8 >= again.prompt_ids.len() && again.stats.tokens_per_round() > 4.0);
        let turn = [Message::user(STORY), Message::assistant(&first.text), Message::user(QUESTIONS[1])];
        assert_eq!(as_cold(&engine, Request::chat(turn).max_tokens(40)).stats.cached_tokens, whole(&first).len() - 1);
    }
}

fn a_reply_that_ends_inside_a_block_is_reused(backend: Backend) {
    let engine = cached(backend);
    let first = engine.generate(ask(STORY).stop("lived").speculation(drafts(15))).unwrap();
    assert!(first.stats.rounds.last().unwrap().accepted < 15);
    let next = as_cold(&engine, exactly(Request::tokens([whole(&first), vec![9, 8, 7]].concat()), 20));
    assert_eq!(next.stats.cached_tokens, whole(&first).len() - 1);
}

#[test]
fn an_edited_turn_and_a_shared_system_prompt_hit() {
    let engine = cached(Backend::Cpu);
    let system = || Message::system("Ada lived in the forest. ".repeat(9));
    let chat = |messages: &[Message]| Request::chat([&[system()], messages].concat()).max_tokens(20);
    let first = as_cold(&engine, chat(&[Message::user(STORY)]));
    let turns: Vec<usize> = (0..first.prompt_ids.len()).filter(|&at| first.prompt_ids[at] == 765).collect();

    let other = as_cold(&engine, chat(&[Message::user(QUESTIONS[1])]));
    assert_eq!(other.stats.cached_tokens, turns[1], "the system prompt");
    let edited = as_cold(&engine, chat(&[Message::user(STORY), Message::assistant("Else."), Message::user("Why?")]));
    assert!(edited.stats.cached_tokens >= turns[2], "everything before the edited reply");
}

#[test]
fn a_change_in_the_middle_resumes_from_before_it() {
    let engine = cached(Backend::Cpu);
    let text = Rng(3).tokens(600);
    let changed = |at: usize, token| {
        let mut text = text.clone();
        text[at] = token;
        as_cold(&engine, exactly(Request::tokens(text), 4)).stats.cached_tokens
    };
    assert_eq!([changed(599, 761), changed(300, 761), changed(300, 762), changed(20, 761)], [0, 279, 300, 0]);
    let short = || as_cold(&engine, exactly(Request::tokens([4, 5, 6]), 2)).stats.cached_tokens;
    assert_eq!([short(), short()], [0, 2]);
}

/// The cached tokens of a prompt that leaves `text` after so many.
fn cached_of(engine: &Engine, text: &[u32], shared: usize) -> usize {
    as_cold(engine, exactly(Request::tokens([&text[..shared], &[761, 5, 6]].concat()), 6)).stats.cached_tokens
}

#[test]
fn a_second_question_on_a_document_rereads_under_256_tokens() {
    let text = Rng(4).tokens(1000);
    for shared in [990, 935, 934, 679, 678, 300] {
        let engine = cached(Backend::Cpu);
        engine.generate(exactly(Request::tokens(text.clone()), 2)).unwrap();
        let most = if shared >= 935 { 64 } else { 256 };
        assert!(shared - cached_of(&engine, &text, shared) < most, "{shared}");
    }
}

fn a_model_without_recurrent_layers_resumes_from_any_token(backend: Backend) {
    let cases = [
        ("gemma4", "models/gemma4-assistant"),
        ("llama", "gguf/llama-bf16.gguf"),
        ("qwen3", "models/qwen3-dflash2"),
        ("gpt-oss", "models/gpt-oss-dflash"),
    ];
    let text = Rng(5).tokens(thorough_or(backend, 700, 150));
    for (model, drafter) in cases.into_iter().take(thorough_or(backend, 4, 1)) {
        let builder = target(backend, &format!("models/{model}")).drafter(fixture(drafter));
        let engine = builder.prefix_cache_bytes(64 << 20).build().unwrap();
        engine.generate(exactly(Request::tokens(text.clone()), 2)).unwrap();
        for shared in [1, 128, 149, 124, 380, 381, 636, 699].into_iter().filter(|&shared| shared < text.len()) {
            assert_eq!(cached_of(&engine, &text, shared), shared, "{model}");
        }
    }
}

#[test]
fn sliding_layers_resume_from_any_token_of_a_long_reply() {
    let builder = target(Backend::Cpu, "models/gemma4").drafter(fixture("models/gemma4-dflash"));
    let engine = builder.prefix_cache_bytes(64 << 20).build().unwrap();
    let text = whole(&as_cold(&engine, exactly(Request::tokens(Rng(6).tokens(20)), 700)));
    for shared in [30, 200, 230, 420, 700] {
        assert_eq!(cached_of(&engine, &text, shared), shared);
    }
}

/// The tokens that each reply to these requests has read, when they start together.
fn read_together(engine: &Engine, requests: &[Request], choices: u64) -> Vec<usize> {
    let sampled = |request: &Request, seed| exactly(request.clone(), 12).temperature(1.0).seed(seed).logits(true);
    let streams = engine.stream_batch(requests.iter().map(|request| sampled(request, 0)), choices as usize).unwrap();
    let runs: Vec<Run> = streams.into_iter().map(collect).collect();
    let alone = requests.iter().flat_map(|request| (0..choices).map(move |seed| sampled(request, seed)));
    runs.iter().zip(alone).for_each(|(run, request)| assert_same(run, &plain(engine, request), "together"));
    runs.iter().map(|run| run.reply.prompt_ids.len() - run.reply.stats.cached_tokens).collect()
}

#[test]
fn requests_and_choices_that_arrive_together_read_their_prefix_once() {
    for builder in [pair(Backend::Cpu), target(Backend::Cpu, "models/gemma4")] {
        let engine = builder.slots(4).prefix_cache_bytes(64 << 20).build().unwrap();
        let joined = |parts: &[(u64, usize)]| {
            Request::tokens(parts.iter().flat_map(|&(seed, length)| Rng(seed).tokens(length)).collect::<Vec<_>>())
        };
        // The second and the third share more with each other than with the first.
        let requests = [
            joined(&[(1, 300), (2, 40)]),
            joined(&[(1, 300), (3, 90), (4, 20)]),
            joined(&[(1, 300), (3, 90), (5, 30)]),
            joined(&[(1, 300), (2, 40)]).cache_salt("another"),
        ];
        assert_eq!(read_together(&engine, &requests, 1), [340, 110, 30, 340]);
        assert_eq!(read_together(&engine, &[joined(&[(6, 200)])], 3), [200, 1, 1]);
    }
}

#[test]
fn choices_read_their_prompt_once_even_where_one_place_holds_a_longer_one() {
    let engine = pair(Backend::Cpu).slots(3).prefix_cache_bytes(1 << 20).build().unwrap();
    assert_eq!(engine.info().memory.checkpoints, 1);
    engine.generate(exactly(Request::tokens(Rng(1).tokens(900)), 1)).unwrap();
    assert_eq!(read_together(&engine, &[Request::tokens(Rng(2).tokens(40))], 3), [40, 1, 1]);
}

#[test]
fn a_request_that_waits_for_another_goes_on_when_that_is_cancelled() {
    let engine = pair(Backend::Cpu).slots(2).prefill_chunk(2).prefix_cache_bytes(64 << 20).build().unwrap();
    let request = exactly(Request::tokens(Rng(7).tokens(900)), 5).logits(true);
    let mut streams = engine.stream_batch([request.clone()], 2).unwrap();
    let (follower, mut leader) = (streams.pop().unwrap(), streams.pop().unwrap());
    leader.find(|event| matches!(event, Ok(Event::Prefill { done: 200.., .. }))).unwrap().unwrap();
    drop(leader);
    let followed = collect(follower);
    assert_same(&followed, &plain(&engine, request), "after its leader has left");
    assert!(followed.reply.stats.cached_tokens >= 67, "it takes what the leader has saved");
}

#[test]
fn a_request_shares_the_prefix_that_a_running_one_has_passed() {
    let engine = target(Backend::Cpu, "models/llama").slots(2).prefill_chunk(1).prefix_cache_bytes(64 << 20);
    let (engine, text) = (engine.build().unwrap(), Rng(8).tokens(250));
    let mut first = engine.stream(exactly(Request::tokens(text.clone()), 200)).unwrap();
    first.find(|event| matches!(event, Ok(Event::Prefill { done: 20.., .. }))).unwrap().unwrap();
    assert_eq!(cached_of(&engine, &text, 15), 15);
}

#[test]
fn side_requests_leave_a_long_conversation_cached() {
    let engine = pair(Backend::Cpu).prefix_cache_bytes(5 << 20).build().unwrap();
    let places = engine.info().memory.checkpoints;
    assert!((4..10).contains(&places), "{places}");
    let system = Message::system("Ada lived in the forest. ".repeat(5));
    let mut messages = vec![system.clone()];
    let turn = |messages: &mut Vec<Message>| {
        messages.push(Message::user(QUESTIONS[messages.len() / 2 % 4]));
        let reply = as_cold(&engine, Request::chat(messages.clone()).max_tokens(25));
        messages.push(Message::assistant(&reply.text));
        reply
    };
    let last = (0..10).map(|_| turn(&mut messages)).last().unwrap();
    assert_eq!(engine.status().checkpoints, places);
    for question in QUESTIONS {
        engine.generate(ask(question).max_tokens(10)).unwrap();
    }
    assert!(turn(&mut messages).stats.cached_tokens + 60 >= last.prompt_ids.len());
    let early = as_cold(&engine, Request::chat([system, Message::user("Why?")]).max_tokens(5));
    assert!(early.stats.cached_tokens > 30, "the system prompt's checkpoint was lost");
}

#[test]
fn stripped_replies_do_not_crowd_out_their_conversation() {
    let engine = pair(Backend::Cpu).prefix_cache_bytes(6 << 20).build().unwrap();
    let (mut messages, mut last_prompt) = (Vec::new(), 0);
    for turn in 0..3 * engine.info().memory.checkpoints {
        messages.push(Message::user(QUESTIONS[turn % 2]));
        let reply = engine.generate(exactly(Request::chat(messages.clone()), 200)).unwrap();
        assert!(
            reply.stats.cached_tokens + 8 >= last_prompt,
            "turn {turn}: {} of {last_prompt}",
            reply.stats.cached_tokens
        );
        last_prompt = reply.prompt_ids.len();
        messages.push(Message::assistant("Done."));
    }
}

#[test]
fn checkpoints_are_shared_only_under_one_salt() {
    let engine = cached(Backend::Cpu);
    let cached_tokens = |salt: Option<&str>| {
        let request = salt.into_iter().fold(ask(STORY).max_tokens(9), Request::cache_salt);
        as_cold(&engine, request).stats.cached_tokens
    };
    let salts = [Some("a"), Some("b"), None, Some("")];
    assert_eq!(salts.map(cached_tokens), [0; 4]);
    assert!(salts.map(cached_tokens).iter().all(|&tokens| tokens > 0));

    // Where a prompt leaves another scope's is no place for a checkpoint either: a hit there would give that away.
    let text = Rng(3).tokens(100);
    let ending_in = |token: u32, salt: &str| {
        let request = exactly(Request::tokens([&text[..60], &[token], &text[60..]].concat()), 2);
        as_cold(&engine, request.cache_salt(salt)).stats.cached_tokens
    };
    assert_eq!([ending_in(1, "a"), ending_in(2, "b"), ending_in(3, "b"), ending_in(4, "b")], [0, 0, 0, 60]);
}
