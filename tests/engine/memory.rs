//! The memory plan is true, and a round's costs are those that a real GPU can afford.

use redraft::diagnostics::{self, counters};
use redraft::{Backend, Engine, ErrorKind, Request};

use crate::support::*;

on_both_backends!(serving_allocates_nothing; the_plan_is_what_is_allocated, a_plan_that_does_not_fit_is_refused);

fn the_plan_is_what_is_allocated(backend: Backend) {
    let experts = target(backend, "models/moe-fp8");
    let cached = || pair(backend).slots(3).prefix_cache_bytes(20 << 20);
    let small_model = cached().drafter(fixture("models/hybrid")).draft_window(100);
    for builder in [cached(), small_model, hybrid(backend).context(9000), experts] {
        let planned = builder.plan().unwrap().device_bytes() as f64;
        let allocated = counters(&builder.build().unwrap()).unwrap().allocated_bytes as f64;
        approx::assert_relative_eq!(planned, allocated, max_relative = 0.05);
    }
}

fn a_plan_that_does_not_fit_is_refused(backend: Backend) {
    let error = on(backend, diagnostics::grown("27b", None)).context(100_000).slots(64).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(["100000", "context", "slots", "q8_0"].iter().all(|word| error.to_string().contains(word)), "{error}");
}

#[test]
fn a_windowed_layer_keeps_only_its_window_and_rollback_keeps_no_second_state() {
    let bytes = |context, label| {
        let plan = pair(Backend::Cpu).drafter(fixture("pair/dflash2")).context(context).plan().unwrap();
        plan.items.iter().find(|item| item.label == label).unwrap().bytes
    };
    // The drafter has one full and one sliding layer, and the target two attention layers of the same shape.
    let growth = |label| bytes(8192, label) - bytes(4096, label);
    assert_eq!(2 * growth("drafter KV cache"), growth("target KV cache"));

    let plan = on(Backend::Cpu, diagnostics::grown("4b", None)).slots(4).plan().unwrap();
    let bytes = |label| plan.items.iter().find(|item| item.label == label).unwrap().bytes;
    assert!(bytes("rollback record") < bytes("recurrent states") && bytes("recurrent states") < 4 * (51 << 20));
}

fn serving_allocates_nothing(backend: Backend) {
    let mtp = with_mtp_head();
    let head = on(backend, Engine::builder(mtp.path())).drafter("mtp");
    let foreign = crate::vocabularies::renumbered("models/hybrid", 256);
    for builder in
        [pair(backend), pair(backend).drafter(fixture(SMALL_HYBRID)), head, pair(backend).drafter(foreign.path())]
    {
        assert_allocates_nothing(builder.slots(3).context(256).prefix_cache_bytes(8 << 20).build().unwrap());
    }
}

fn assert_allocates_nothing(engine: Engine) {
    let backend = engine.info().backend;
    let (before, mut rng) = (counters(&engine).unwrap(), Rng(7));
    for _ in 0..if backend == Backend::Cpu { 30 } else { 3 } {
        let streams =
            [drafts(1 + rng.below(15)), redecoding(1 + rng.below(15)), drafts(0), Default::default()].map(|config| {
                let length = 1 + rng.below(130);
                engine.stream(exactly(Request::tokens(rng.tokens(length)), 6).speculation(config)).unwrap()
            });
        streams.into_iter().for_each(|stream| drop(stream.wait().unwrap()));
    }
    let after = counters(&engine).unwrap();
    assert_eq!((after.allocations, after.pipelines_created), (before.allocations, before.pipelines_created));
}

type Count = fn(&diagnostics::Counters) -> u64;

/// The rounds of a reply of 60 tokens, and what they add to the costs of a reply of one token.
fn decoding_costs(engine: &Engine) -> (u64, impl Fn(Count) -> u64) {
    let request = |tokens| exactly(ask(STORY), tokens).speculation(drafts(15));
    let start = counters(engine).unwrap();
    engine.generate(request(1)).unwrap();
    let middle = counters(engine).unwrap();
    let rounds = engine.generate(request(60)).unwrap().stats.rounds.len() as u64;
    let end = counters(engine).unwrap();
    (rounds, move |count| count(&end) - count(&middle) - (count(&middle) - count(&start)))
}

#[test]
fn a_greedy_round_on_vulkan_waits_twice_and_reads_little() {
    let mtp = with_mtp_head();
    let drafters = ["pair/dflash", "pair/dflash2", SMALL_HYBRID];
    let pairs = drafters.map(|drafter| pair(Backend::Vulkan).drafter(fixture(drafter)));
    let others = [hybrid(Backend::Vulkan), on(Backend::Vulkan, Engine::builder(mtp.path())).drafter("mtp")];
    for builder in pairs.into_iter().chain(others) {
        let engine = builder.build().unwrap();
        let (rounds, cost) = decoding_costs(&engine);
        assert!((rounds + 1..=2 * rounds).contains(&cost(|counters| counters.host_waits)));
        assert!((1..rounds * 4096).contains(&cost(|counters| counters.bytes_read_back)));
        assert_eq!((cost(|counters| counters.allocations), cost(|counters| counters.pipelines_created)), (0, 0));
    }
}
