//! No request keeps another waiting, whatever its constraint and its number of replies.

use std::sync::{Arc, Mutex, mpsc};

use redraft::{Backend, Draft, Drafter, Engine, ErrorKind, Event, Quantization, Request, SpeculativeConfig, Stream};

use crate::support::*;

on_both_backends!(a_reply_that_gives_up_its_slot_goes_on_with_the_same_bits);

/// Holds a request's mask after so many tokens, when it is asked for the `nth` time, until the receiver is dropped.
/// The first message says that it is held.
fn held(request: Request, tokens: usize, nth: usize) -> (Request, mpsc::Receiver<()>) {
    let ((gate, receiver), asked) = (mpsc::sync_channel(0), Arc::new(Mutex::new(0)));
    let request = request.token_mask(move |reply, _| {
        let mut asked = asked.lock().unwrap();
        *asked += usize::from(reply.len() == tokens);
        let is_held = reply.len() == tokens && *asked == nth;
        drop(asked);
        while is_held && gate.send(()).is_ok() {}
    });
    (request, receiver)
}

#[test]
fn a_mask_that_never_comes_holds_up_only_its_own_reply() {
    let mtp = with_mtp_head();
    let builders = [
        pair(Backend::Cpu).prefix_cache_bytes(16 << 20),
        pair(Backend::Cpu).slots(2),
        pair(Backend::Cpu).drafter(fixture(SMALL_HYBRID)).slots(2),
        on(Backend::Cpu, Engine::builder(mtp.path())).quantize(Quantization::Q8_0).drafter("mtp").slots(2),
    ];
    for engine in builders.map(|builder| builder.build().unwrap()) {
        let request = exactly(ask(STORY), 30);
        let expected = plain(&engine, request.clone());
        // The reply's next mask, a draft's, and the one that confirms an accepted draft.
        for (config, nth) in [(SpeculativeConfig::PLAIN, 1), (drafts(7), 1), (drafts(7), 2), (tree(15), 2)] {
            let (slow, gate) = held(request.clone().speculation(config), 3, nth);
            let slow = engine.stream(slow.logits(true)).unwrap();
            gate.recv().unwrap();
            assert_same(&run(&engine, request.clone()), &expected, "beside a held reply");
            drop(gate);
            assert_same(&collect(slow), &expected, &format!("held, with {config:?}"));
        }
    }
}

#[test]
fn no_number_of_slow_constraints_keeps_a_request_out() {
    let engine = pair(Backend::Cpu).slots(2).queue(20).build().unwrap();
    let (free, bound) = (exactly(ask(STORY), 10), exactly(ask(STORY), 10).regex("([a-z]{1,5} ){1,20}"));
    let (expected_free, expected_bound) = (plain(&engine, free.clone()), plain(&engine, bound.clone()));
    let hold = |_| {
        let (slow, gate) = held(bound.clone().speculation(SpeculativeConfig::PLAIN), 3, 1);
        let slow = engine.stream(slow.logits(true)).unwrap();
        gate.recv().unwrap();
        (slow, gate)
    };
    let (slow, gates): (Vec<_>, Vec<_>) = (0..14).map(hold).unzip();
    assert_same(&run(&engine, free), &expected_free, "beside held replies");
    assert_same(&run(&engine, bound), &expected_bound, "constrained, beside held replies");
    drop(gates);
    slow.into_iter().for_each(|slow| assert_same(&collect(slow), &expected_bound, "with a matcher that is new"));
}

#[test]
fn a_reply_that_waits_for_its_mask_can_be_cancelled() {
    let engine = pair(Backend::Cpu).build().unwrap();
    for is_paused in [false, true] {
        let (slow, gate) = held(ask(STORY).speculation(SpeculativeConfig::PLAIN), 3, 1);
        let slow = engine.stream(slow).unwrap();
        gate.recv().unwrap();
        if is_paused {
            engine.generate(ask(STORY).max_tokens(1)).unwrap();
        }
        slow.canceller().cancel();
        assert_eq!(slow.wait().unwrap().tokens.len(), 3);
    }
}

/// Reads up to the first token, and returns its logits.
fn first_logits(stream: &mut Stream) -> Vec<f32> {
    stream.find_map(|event| if let Event::Token(token) = event.unwrap() { token.logits } else { None }).unwrap()
}

fn a_reply_that_gives_up_its_slot_goes_on_with_the_same_bits(backend: Backend) {
    for cache_bytes in [0, 16 << 20] {
        let engine = pair(backend).slots(2).queue(0).prefix_cache_bytes(cache_bytes).build().unwrap();
        let request =
            exactly(ask(STORY), 40).temperature(1.0).presence_penalty(0.7).repetition_penalty(1.1).logprobs(2);
        let expected = [5, 6].map(|seed| plain(&engine, request.clone().seed(seed)));
        // Neither reply can end, nor free its slot, before the small request has.
        let gate = Arc::new(std::sync::RwLock::new(()));
        let (closed, shared) = (gate.write().unwrap(), gate.clone());
        let request = request.token_mask(move |reply, _| drop((reply.len() >= 20).then(|| shared.read())));
        let mut streams = engine.stream_batch([request.seed(5).logits(true)], 2).unwrap();
        let firsts: Vec<_> = streams.iter_mut().map(first_logits).collect();
        assert_eq!(engine.generate(exactly(ask(QUESTIONS[1]), 5)).unwrap().tokens.len(), 5);
        drop(closed);
        for ((stream, first), expected) in streams.into_iter().zip(firsts).zip(&expected) {
            let mut actual = collect(stream);
            actual.logits.insert(0, first);
            assert_same(&actual, expected, "after a pause");
            assert_eq!(actual.reply.logprobs, expected.reply.logprobs);
        }
    }
}

#[test]
fn batches_take_turns_and_one_place_each() {
    let engine = pair(Backend::Cpu).slots(3).queue(3).context(30_000).build().unwrap();
    let endless = |choices| engine.stream_batch([ask(STORY).ignore_eos(true)], choices);
    let _large: Vec<_> = [1024, 1024].map(|choices| endless(choices).unwrap()).into();
    let small = || engine.generate(exactly(ask(STORY), 5)).unwrap().tokens.len();
    assert_eq!([small(), small()], [5, 5]);
    assert_eq!(engine.status().active + engine.status().queued, 2048);

    let _more: Vec<_> = [1024, 1024].map(|choices| endless(choices).unwrap()).into();
    assert_eq!(endless(9).unwrap_err().kind(), ErrorKind::Busy);
    let _small = [endless(8).unwrap(), endless(1).unwrap()];
    assert_eq!(endless(1).unwrap_err().kind(), ErrorKind::Busy);
}

#[test]
fn a_batch_with_several_slots_leaves_a_single_reply_rounds_of_its_own() {
    /// Reports the requests that each round drafts for.
    struct Rounds(mpsc::Sender<u64>);
    impl Drafter for Rounds {
        fn propose(&mut self, _: &[u32], draft: &mut Draft) {
            self.0.send(draft.request()).ok();
        }
    }
    let (sender, asked) = mpsc::channel();
    let engine = pair(Backend::Cpu).slots(8).context(30_000).custom_drafter(Rounds(sender)).build().unwrap();
    let request = || ask(STORY).speculation(drafts(1)).ignore_eos(true);
    let _batch = engine.stream_batch([request()], 7).unwrap();
    engine.generate(request().max_tokens(200)).unwrap();
    let asked: Vec<u64> = asked.try_iter().collect();
    assert!(asked.windows(2).any(|pair| pair[0] == pair[1]), "{asked:?}");
}

#[test]
fn with_one_slot_a_request_waits_for_one_reply_of_a_batch() {
    let engine = pair(Backend::Cpu).context(30_000).build().unwrap();
    let mut batch = engine.stream_batch([ask(STORY).ignore_eos(true).logits(true)], 3).unwrap();
    first_logits(&mut batch[0]);
    let small = engine.stream(exactly(ask(STORY), 5)).unwrap();
    batch[0].canceller().cancel();
    assert_eq!(small.wait().unwrap().tokens.len(), 5);
}
