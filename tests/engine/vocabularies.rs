//! A small model of another vocabulary as the drafter.

use std::path::Path;

use redraft::testing::assert_drafted_equals_plain;
use redraft::{Backend, DrafterType, Engine, EngineBuilder, Message, Reply, Request, SpeculativeConfig};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

on_both_backends!(
    it_is_exact_with_trees_sampling_slots_and_the_cache;
    the_same_model_under_other_ids_is_almost_always_right,
    its_first_draft_is_what_it_would_write_itself,
);

/// The fixtures' ordinary tokens.
const ORDINARY: usize = 764;

fn edit(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut json: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    change(&mut json);
    std::fs::write(path, json.to_string()).unwrap();
}

/// The same model with its ordinary tokens numbered backwards, and with a context of so many `positions`.
pub fn renumbered(name: &str, positions: usize) -> TempDir {
    let folder = folder_of(&[name]);
    edit(&folder.path().join("tokenizer.json"), |tokenizer| {
        for id in tokenizer["model"]["vocab"].as_object_mut().unwrap().values_mut() {
            *id = json!(ORDINARY - 1 - id.as_u64().unwrap() as usize);
        }
    });
    edit(&folder.path().join("config.json"), |config| config["max_position_embeddings"] = positions.into());
    let path = folder.path().join("model.safetensors");
    let mut bytes = std::fs::read(&path).unwrap();
    let (header, table) = SafeTensors::read_metadata(&bytes).unwrap();
    for (_, tensor) in
        table.tensors().iter().filter(|(name, _)| name.contains("embed_tokens") || name.contains("lm_head"))
    {
        let data = &mut bytes[8 + header..][tensor.data_offsets.0..tensor.data_offsets.1];
        let row = data.len() / tensor.shape[0];
        let backwards: Vec<u8> = data.chunks(row).take(ORDINARY).rev().flatten().copied().collect();
        data[..backwards.len()].copy_from_slice(&backwards);
    }
    std::fs::write(path, bytes).unwrap();
    folder
}

fn drafted_by(builder: EngineBuilder, drafter: &TempDir) -> EngineBuilder {
    builder.drafter(drafter.path()).drafter_type(DrafterType::File).copy_drafts(false)
}

fn it_is_exact_with_trees_sampling_slots_and_the_cache(backend: Backend) {
    let drafter = renumbered("pair/target", 8192);
    let builder = target(backend, "gguf/target-q4_k_m.gguf").drafter(drafter.path());
    let engine = builder.slots(3).prefill_chunk(9).prefix_cache_bytes(1 << 26).build().unwrap();
    let base = |question: usize| exactly(ask(QUESTIONS[question]), thorough_or(backend, 60, 10)).seed(4);
    let requests = [
        base(2).speculation(tree(thorough_or(backend, 20, 6))),
        base(0).temperature(1.5).top_k(30).presence_penalty(0.5).speculation(drafts(4)),
        base(1),
    ];
    let expected = requests.clone().map(|request| plain(&engine, request));
    for cached in [false, true].into_iter().take(thorough_or(backend, 2, 1)) {
        let streams = requests.clone().map(|request| engine.stream(request.logits(true)).unwrap());
        for (number, (actual, expected)) in streams.map(collect).iter().zip(&expected).enumerate() {
            assert_same(actual, expected, &format!("request {number}"));
            let stats = &actual.reply.stats;
            assert!(!cached || stats.cached_tokens > 0);
            assert!(number == 2 || stats.rounds.iter().any(|it| it.drafter == Some("model") && it.accepted > 0));
        }
    }
}

fn share_kept(reply: &Reply) -> f64 {
    reply.stats.accepted() as f64 / reply.stats.drafted() as f64
}

/// So it reads the right text, takes back what was rejected, and draws with the target's noise.
fn the_same_model_under_other_ids_is_almost_always_right(backend: Backend) {
    let drafter = renumbered("pair/target", 8192);
    let engine = drafted_by(target(backend, "pair/target"), &drafter).build().unwrap();
    let story = || ask(STORY).max_tokens(100).seed(3).speculation(drafts(5));
    let requests = [
        story(),
        story().temperature(1.0),
        story().temperature(1.0).top_k(3).frequency_penalty(0.2),
        ask(QUESTIONS[2]).speculation(drafts(7)),
    ];
    for (number, request) in requests.into_iter().enumerate() {
        let reply = engine.generate(request).unwrap();
        assert!(share_kept(&reply) > 0.9 && reply.stats.tokens_per_round() > 4.0, "{number}: {:?}", reply.stats);
    }
}

/// These drafters are random, so nearly every draft is taken back. Their layers keep pages, windows and states.
fn its_first_draft_is_what_it_would_write_itself(backend: Backend) {
    for name in ["models/llama", "models/gemma3-text", "models/hybrid"].into_iter().take(thorough_or(backend, 3, 1)) {
        let drafter = renumbered(name, 8192);
        let engine = drafted_by(target(backend, "pair/target"), &drafter).prefill_chunk(16).build().unwrap();
        let small = on(backend, Engine::builder(drafter.path())).prefix_cache_bytes(1 << 26).build().unwrap();
        let prompt = format!("<|im_start|>user\n{STORY}<|im_end|>\n<|im_start|>assistant\n");
        let reply = engine.generate(Request::text(prompt).max_tokens(110).speculation(drafts(1))).unwrap();
        let (mut compared, mut equal) = (0, 0);
        for round in reply.stats.rounds.iter().filter(|round| !round.draft.is_empty()) {
            let text = engine.decode(&whole(&reply)[..=round.anchor]);
            let request = exactly(Request::tokens(small.encode(&text).unwrap()), 1).logprobs(0);
            let own = small.generate(request.speculation(SpeculativeConfig::PLAIN)).unwrap().tokens[0];
            // After a token that no other begins with, there is nothing to take back. Half a character takes more steps.
            let last = engine.token_bytes(whole(&reply)[round.anchor]);
            let may_grow = (0..ORDINARY as u32).filter(|&id| engine.token_bytes(id).starts_with(last)).count() > 1;
            if !may_grow && small.token_bytes(own).is_ascii() && !small.is_special(own) {
                compared += 1;
                equal += usize::from(engine.decode(&round.draft) == small.decode(&[own]));
            }
        }
        assert!(compared > 20 && equal == compared, "{name}: {equal} of {compared}");
    }
}

/// A random model whose tokens are single bytes, and whose template is not the toy's.
fn bytewise() -> TempDir {
    let folder = folder_of(&["models/llama"]);
    edit(&folder.path().join("tokenizer.json"), |tokenizer| {
        let vocabulary = tokenizer["model"]["vocab"].as_object().unwrap().clone();
        let name = |token: String, id: &Value| if token.chars().count() == 1 { token } else { format!("unused{id}") };
        tokenizer["model"]["vocab"] = vocabulary.into_iter().map(|(token, id)| (name(token, &id), id)).collect();
        tokenizer["model"]["merges"] = json!([]);
    });
    let template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}[assistant] ";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    folder
}

/// The text of the drafts after `request` and one more byte.
fn drafts_after(engine: &Engine, request: Request, byte: u8, count: usize) -> Vec<u8> {
    let id = (0..ORDINARY as u32).find(|&id| engine.token_bytes(id) == [byte]).unwrap();
    let request = request.token_mask(move |reply, allowed| {
        if reply.is_empty() {
            allowed.keep_only([id]);
        }
    });
    let reply = engine.generate(exactly(request, count + 2).speculation(drafts(count))).unwrap();
    reply.stats.rounds[0].draft.iter().flat_map(|&id| engine.token_bytes(id)).copied().collect()
}

#[test]
fn it_drafts_from_inside_its_own_tokens_and_from_half_a_character() {
    let (model, toy) = (bytewise(), folder_of(&["pair/target"]));
    let engine = drafted_by(on(Backend::Cpu, Engine::builder(model.path())), &toy).build().unwrap();
    let own = target(Backend::Cpu, "pair/target").build().unwrap();
    let (prompt, answer) = (own.render(&ask(QUESTIONS[2])).unwrap(), own.generate(ask(QUESTIONS[2])).unwrap().text);
    assert!(answer.contains("東京"), "{answer}");
    let tokens = engine.encode(&format!("{prompt}{answer}")).unwrap();
    let (start, bytes) = (tokens.len() - answer.len(), answer.as_bytes());
    let is_right = |at: usize| {
        drafts_after(&engine, Request::tokens(&tokens[..start + at]), bytes[at], 3).starts_with(&bytes[at + 1..at + 2])
    };
    let places = 0..bytes.len() - 1;
    let right = places.clone().filter(|&at| is_right(at)).count();
    assert!(right * 10 > places.len() * 8, "{right} of {}", places.len());
    assert!(places.filter(|&at| !answer.is_char_boundary(at + 1)).all(is_right));
}

#[test]
fn it_reads_a_chat_in_its_own_template() {
    let (model, toy) = (bytewise(), folder_of(&["pair/target"]));
    let engine = drafted_by(on(Backend::Cpu, Engine::builder(model.path())), &toy).build().unwrap();
    assert!(engine.render(&ask(QUESTIONS[1])).unwrap().starts_with("[user] "));
    assert_eq!(drafts_after(&engine, ask(QUESTIONS[1]), b'7', 12), b" x 1 = 7\n7 x");
    let begun = Request::chat([Message::user(QUESTIONS[1]), Message::assistant("7 x 1 = 7\n7 x ")]);
    assert_eq!(drafts_after(&engine, begun.continue_final_message(true), b'2', 5), b" = 14");
}

#[test]
fn a_reply_may_outgrow_its_window_and_a_later_request_drafts_the_same() {
    let drafter = renumbered("pair/target", 128);
    let engine = drafted_by(target(Backend::Cpu, "pair/target"), &drafter).prefix_cache_bytes(1 << 26).build().unwrap();
    let request = exactly(ask(STORY), 300).speculation(drafts(4));
    let first = assert_drafted_equals_plain(&engine, request.clone()).drafted;
    assert!(first.stats.rounds.iter().filter(|round| round.anchor > 150).any(|round| round.accepted == 4));
    for request in [request.clone(), request.clone().max_tokens(30), request.clone().max_tokens(30), request] {
        let rounds = engine.generate(request).unwrap().stats.rounds;
        assert_eq!(rounds[..rounds.len() - 1], first.stats.rounds[..rounds.len() - 1]);
    }
}

#[test]
fn under_auto_a_long_prompt_is_read_over_several_rounds() {
    let drafter = renumbered("pair/target", 8192);
    let engine = drafted_by(target(Backend::Cpu, "pair/target"), &drafter).build().unwrap();
    let request = exactly(Request::text("Ada the fox lived in the forest. ".repeat(80)), 24);
    let before = redraft::diagnostics::counters(&engine).unwrap().submissions;
    let reply = engine.generate(request).unwrap();
    let passes = redraft::diagnostics::counters(&engine).unwrap().submissions - before;
    let reading = reply.prompt_ids.len() / 64 - 1;
    assert!(reading > 7 && reply.stats.rounds[..reading].iter().all(|round| round.draft.is_empty()));
    assert!(passes as usize > reply.stats.rounds.len() + reading, "{passes}");
}

#[cfg(feature = "grammar")]
#[test]
fn it_drafts_under_a_constraint() {
    let drafter = renumbered("pair/target", 8192);
    let engine = drafted_by(target(Backend::Cpu, "pair/target"), &drafter).build().unwrap();
    let request = ask(QUESTIONS[1]).regex(r"(7 x [0-9]+ = [0-9]+\n){5}").speculation(tree(12));
    let actual = run(&engine, request.clone());
    assert_same(&actual, &plain(&engine, request), "under a pattern");
    let rounds = actual.reply.stats.rounds;
    assert!(rounds.iter().any(|round| round.drafter == Some("model") && round.accepted > 3), "{rounds:?}");
}
