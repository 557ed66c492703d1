//! A model over several GPUs and workers gives the bits that it gives in one place.

use std::net::TcpListener;

use redraft::remote::Remote;
use redraft::worker::{Worker, WorkerConfig};
use redraft::{Backend, Engine, EngineBuilder, ErrorKind, KvType, Quantization, Request};

use crate::support::*;

on_both_backends!(remote_equals_local_with_every_drafter, remote_equals_local_for_experts_and_other_families);

/// The worker serves until the tests end.
pub fn start_worker(builder: EngineBuilder) -> String {
    let (listener, mut config) = (TcpListener::bind("127.0.0.1:0").unwrap(), WorkerConfig::default());
    config.key = Some("sesame".into());
    let (worker, address) = (Worker::new(builder.threads(1), config).unwrap(), listener.local_addr().unwrap());
    std::thread::spawn(|| worker.serve(listener));
    address.to_string()
}

pub fn with_shares(builder: EngineBuilder, shares: &[&str], address: &str) -> EngineBuilder {
    let remote = |share| format!("{share}@{address}").parse::<Remote>().unwrap().key("sesame");
    shares.iter().map(remote).fold(builder, EngineBuilder::remote)
}

/// Several requests at once, and then one that hits the cache. Their drafts must be equal too.
pub fn assert_same_as_local(local: EngineBuilder, divided: EngineBuilder, case: &str) {
    let [local, divided] = [local, divided].map(|builder| {
        let engine = builder.threads(1).slots(3).prefill_chunk(17).prefix_cache_bytes(1 << 25).build().unwrap();
        let tokens = thorough_or(engine.info().backend, 50, 12);
        let requests = [
            exactly(ask(STORY), tokens).seed(1).temperature(2.0).speculation(tree(12)),
            exactly(ask(QUESTIONS[2]), tokens).speculation(redecoding(3)),
            exactly(ask(QUESTIONS[1]), tokens).speculation(drafts(0)),
        ];
        let streams = engine.stream_batch(requests.map(|request| request.logits(true)), 1).unwrap();
        let mut runs: Vec<Run> = streams.into_iter().map(collect).collect();
        runs.push(run(&engine, exactly(Request::tokens(whole(&runs[0].reply)), 9).speculation(drafts(7))));
        assert!(runs[3].reply.stats.cached_tokens > 0);
        runs
    });
    for (divided, local) in divided.iter().zip(&local) {
        assert_same(divided, local, case);
        assert_eq!(divided.reply.stats.rounds, local.reply.stats.rounds, "{case}");
    }
}

fn remote_equals_local_with_every_drafter(backend: Backend) {
    let address = start_worker(pair(backend));
    let cases = [
        ("pair/dflash", &["layers:0-3", "ffn:5-6"][..]),
        ("pair/dflash2", &["ffn:0-7"]),
        ("pair/dflash", &["layers:0-7"]),
        (SMALL_HYBRID, &["layers:2-4", "layers:7"]),
    ];
    for (drafter, shares) in cases.into_iter().take(thorough_or(backend, 4, 1)) {
        let builder = || pair(backend).drafter(fixture(drafter));
        assert_same_as_local(builder(), with_shares(builder(), shares, &address), &format!("{shares:?}"));
    }
    if thorough_or(backend, true, false) {
        let folder = with_mtp_head();
        let address = start_worker(on(backend, Engine::builder(folder.path())));
        let builder = || on(backend, Engine::builder(folder.path())).quantize(Quantization::Q4_K_M).drafter("mtp");
        assert_same_as_local(builder(), with_shares(builder(), &["layers:4-7"], &address), "quantised at load");
    }
}

fn remote_equals_local_for_experts_and_other_families(backend: Backend) {
    let models = ["models/moe-fp8", "gguf/qwen3-next-bf16.gguf", "gguf/qwen3-moe-bf16.gguf", "models/llama"];
    if thorough_or(backend, true, false) {
        let builder = || target(backend, "models/qwen3").drafter(fixture("models/qwen3-dspark"));
        assert_same_as_local(
            builder(),
            with_shares(builder(), &["layers:0", "ffn:1-2"], &start_worker(builder())),
            "DSpark",
        );
    }
    for model in models.into_iter().take(thorough_or(backend, 4, 1)) {
        let builder = || target(backend, model).drafter("copy").kv_type(KvType::Q8_0);
        let divided = with_shares(builder(), &["ffn:0", "layers:1"], &start_worker(target(backend, model)));
        assert_same_as_local(builder(), divided, model);
    }
}

#[test]
fn two_equal_vulkan_devices_give_the_bits_of_one() {
    let divided = || pair(Backend::Vulkan).devices([0, 0]);
    let layers =
        |builder: EngineBuilder| Vec::from_iter(builder.plan().unwrap().devices.into_iter().map(|it| it.layers));
    assert_eq!(layers(divided()), ["layers 4-7", "layers 0-3"]);
    assert_eq!(layers(divided().split([3.0, 1.0])), ["layers 6-7", "layers 0-5"]);
    assert_eq!(layers(divided().gpu_layers(4)), ["layers 6-7", "layers 4-5", "layers 0-3"]);
    for shares in [vec![1.0], vec![0.0, 0.0], vec![1.0, f32::NAN], vec![2.0, -1.0]] {
        assert_eq!(divided().split(shares).plan().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_same_as_local(pair(Backend::Vulkan), divided(), "two devices");

    // Layers on a CPU have the same bits here or there.
    let with_worker = with_shares(divided(), &["layers:0-1"], &start_worker(pair(Backend::Cpu)));
    assert_same_as_local(
        pair(Backend::Vulkan).gpu_layers(5),
        with_worker.gpu_layers(5),
        "a worker, the host and two devices",
    );
}
