//! A failure at every allocation, submission and wait of a short run, in turn.

use std::sync::Arc;

use super::*;
use crate::backend::vulkan::{Fault, Faults};
use crate::{ErrorKind, Request, Result};

const FAULTS: [Fault; 3] = [Fault::OutOfMemory, Fault::DeviceLost, Fault::Timeout];

/// The validation layer also reports every object that outlives the device.
fn build(nth: u64, fault: Fault) -> (Arc<Faults>, Result<Engine>) {
    let faults = Arc::new(Faults::new(nth, fault));
    let builder = builder(Backend::Vulkan, "models/hybrid").drafter(fixture("models/hybrid-dflash"));
    let mut builder = builder.context(32).slots(2).prefix_cache_bytes(8 << 20);
    builder.vulkan.fault = Some(faults.clone());
    (faults, builder.build())
}

fn request() -> Request {
    let tree = SpeculativeConfig { draft_len: DraftLen::Tree(4), rollback: Rollback::Replay };
    Request::tokens([5, 6, 7]).max_tokens(3).ignore_eos(true).speculation(tree)
}

fn kind(fault: Fault) -> ErrorKind {
    if fault == Fault::OutOfMemory { ErrorKind::OutOfMemory } else { ErrorKind::DeviceLost }
}

#[test]
fn while_loading() {
    let (faults, engine) = build(0, Fault::OutOfMemory);
    engine.unwrap();
    let mut failures = 0;
    for (nth, fault) in (1..=faults.calls()).zip(FAULTS.into_iter().cycle()) {
        match build(nth, fault) {
            (faults, Err(error)) => {
                assert_eq!(error.kind(), kind(fault), "call {nth}: {error}");
                assert_eq!(Arc::strong_count(&faults), 1, "call {nth}: the backend outlived its error");
                failures += 1;
            }
            // An allocation that one heap refuses may fit another.
            (_, Ok(engine)) => assert_eq!((fault, engine.generate(request()).unwrap().tokens.len()), (FAULTS[0], 3)),
        }
    }
    assert!(failures > 10, "{failures}");
}

#[test]
fn while_generating() {
    let (faults, engine) = build(0, Fault::OutOfMemory);
    let (loaded, expected) = (faults.calls(), engine.unwrap().generate(request()).unwrap().tokens);
    assert!(faults.calls() >= loaded + 8);
    let mut longest = 0;
    // The two fatal faults take turns, since each case loads an engine.
    let faults_at = |nth| [FAULTS[0], FAULTS[1 + nth as usize / 2 % 2]].map(|fault| (nth, fault));
    for (nth, fault) in (loaded + 1..=faults.calls()).flat_map(faults_at) {
        let (faults, engine) = build(nth, fault);
        let engine = engine.unwrap();
        let streams = [(); 2].map(|()| engine.stream(request()));
        let outcomes = streams.map(|stream| stream.and_then(|stream| stream.wait()));
        assert!(outcomes.iter().any(Result::is_err), "call {nth}: {fault:?} went unnoticed");
        for outcome in outcomes {
            match outcome {
                Ok(reply) => assert_eq!(reply.tokens, expected),
                Err(error) => {
                    assert_eq!(error.kind(), kind(fault), "call {nth}: {error}");
                    assert!(expected.starts_with(error.tokens()), "call {nth}: a wrong token");
                    longest = longest.max(error.tokens().len());
                }
            }
        }
        match fault {
            Fault::OutOfMemory => assert_eq!(engine.generate(request()).unwrap().tokens, expected, "call {nth}"),
            _ => assert_eq!(engine.health().unwrap_err().kind(), ErrorKind::DeviceLost),
        }
        drop(engine);
        assert_eq!(Arc::strong_count(&faults), 1, "call {nth}: the backend outlived its engine");
    }
    assert_eq!(longest, expected.len() - 1);
}
