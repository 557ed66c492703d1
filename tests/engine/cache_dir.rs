//! A cache folder gives a later engine the bits and the drafts of a cold run, and gives another setup nothing.

use std::fs;
use std::path::{Path, PathBuf};

use redraft::{
    Backend, CacheDir, DraftSource, Engine, EngineBuilder, ErrorKind, KvType, Message, Quantization, Reply, Request,
};
use tempfile::tempdir;

use crate::cache::as_cold;
use crate::support::*;

on_both_backends!(a_later_engine_resumes_with_its_drafter;);

fn start(builder: EngineBuilder, folder: impl AsRef<Path>) -> Engine {
    builder.prefix_cache_bytes(64 << 20).cache_dir(folder).build().unwrap()
}

/// One request in an engine of its own, checked against a cold run.
fn once(builder: EngineBuilder, folder: impl AsRef<Path>, request: Request) -> Reply {
    as_cold(&start(builder, folder), request)
}

fn text(seed: u64, tokens: usize) -> Request {
    exactly(Request::tokens(Rng(seed).tokens(tokens)), 8)
}

fn files_in(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(path) } else { vec![path] }).collect()
}

fn bytes_in(folder: impl AsRef<Path>) -> u64 {
    files_in(folder).iter().map(|path| path.metadata().unwrap().len()).sum()
}

fn a_later_engine_resumes_with_its_drafter(backend: Backend) {
    let with_mtp = with_mtp_head();
    let builders: [&dyn Fn() -> EngineBuilder; 6] = [
        &|| pair(backend),
        &|| pair(backend).drafter(fixture("pair/dflash2")).draft_window(40).kv_type(KvType::Q8_0),
        &|| pair(backend).drafter(fixture(SMALL_HYBRID)),
        &|| on(backend, Engine::builder(with_mtp.path())).drafter("mtp"),
        &|| target(backend, "models/gemma4-e").drafter(fixture("models/gemma4-e-assistant")),
        &|| target(backend, "models/llama").drafter(fixture("gguf/llama-bf16.gguf")),
    ];
    for (case, builder) in builders.into_iter().enumerate().take(thorough_or(backend, 6, 1)) {
        let (folder, length) = (tempdir().unwrap(), thorough_or(backend, 200, 70));
        let first = start(builder(), &folder).generate(exactly(text(1, length), 20).speculation(drafts(0))).unwrap();
        // Neither the slots, the context nor the chunks are part of the key.
        let later = start(builder().slots(2).context(700).prefill_chunk(11).trees(false), &folder);
        assert_eq!(as_cold(&later, text(1, length)).stats.cached_tokens, length - 1, "{case}");
        // The memory has the start of this one, and the disk the rest.
        let next = exactly(Request::tokens([whole(&first), vec![5, 6]].concat()), 8);
        assert_eq!(as_cold(&later, next).stats.cached_tokens, length + 19, "{case}");
    }
}

#[test]
fn a_later_engine_resumes_before_a_change() {
    let document = Rng(2).tokens(600);
    let asking = |shared: usize| exactly(Request::tokens([&document[..shared], &[761, 5]].concat()), 4);
    let cases: [(&dyn Fn() -> EngineBuilder, _); 2] =
        [(&|| pair(Backend::Cpu), [537, 0]), (&|| target(Backend::Cpu, "models/gemma4"), [576, 192])];
    for (builder, expected) in cases {
        let folder = tempdir().unwrap();
        once(builder(), &folder, asking(600));
        assert_eq!([590, 200].map(|shared| once(builder(), &folder, asking(shared)).stats.cached_tokens), expected);
    }
}

#[test]
fn choices_fetch_their_prompt_together() {
    let folder = tempdir().unwrap();
    let expected = once(pair(Backend::Cpu), &folder, text(1, 300)).tokens;
    for stream in start(pair(Backend::Cpu).slots(3), &folder).stream_batch([text(1, 300)], 3).unwrap() {
        let reply = stream.wait().unwrap();
        assert_eq!((reply.stats.cached_tokens, &reply.tokens), (299, &expected));
    }
}

#[cfg(feature = "remote")]
#[test]
fn a_workers_layers_are_saved_too() {
    let (folder, address) = (tempdir().unwrap(), crate::split::start_worker(pair(Backend::Cpu)));
    let divided = || crate::split::with_shares(pair(Backend::Cpu), &["layers:2-5"], &address);
    assert_eq!([(); 2].map(|()| once(divided(), &folder, text(1, 100)).stats.cached_tokens), [0, 99]);
}

#[test]
fn another_setup_or_scope_gets_nothing() {
    let (folder, model) = (tempdir().unwrap(), folder_of(&["models/llama"]));
    let base = || on(Backend::Cpu, Engine::builder(model.path()));
    let cached = |builder, request| once(builder, &folder, request).stats.cached_tokens;
    assert_eq!([(); 2].map(|()| cached(base(), text(1, 100))), [0, 99]);

    let others = [
        base().kv_type(KvType::Q8_0),
        base().quantize(Quantization::Q8_0),
        base().drafter(fixture("gguf/llama-bf16.gguf")),
    ];
    assert_eq!(others.map(|builder| cached(builder, text(1, 100))), [0; 3]);
    assert_eq!(["a", "", "a"].map(|salt| cached(base(), text(1, 100).cache_salt(salt))), [0, 0, 99]);

    let config = model.path().join("config.json");
    let original = fs::read_to_string(&config).unwrap();
    for (from, to) in [("1e-06", "2e-06"), ("\"factor\": 8.0", "\"factor\": 8.5")] {
        fs::write(&config, original.replace(from, to)).unwrap();
        assert_eq!(cached(base(), text(1, 100)), 0, "{to}");
    }
}

#[test]
fn vulkan_gets_nothing_that_the_cpu_has_saved() {
    let folder = tempdir().unwrap();
    let cached = |backend| once(target(backend, "models/llama"), &folder, text(1, 100)).stats.cached_tokens;
    assert_eq!([Backend::Cpu, Backend::Cpu, Backend::Vulkan].map(cached), [0, 99, 0]);
}

#[test]
fn a_drafter_with_another_config_gets_nothing() {
    let (folder, drafter) = (tempdir().unwrap(), folder_of(&["pair/dflash"]));
    let cached = || once(pair(Backend::Cpu).drafter(&drafter), &folder, text(1, 30)).stats.cached_tokens;
    assert_eq!([cached(), cached()], [0, 29]);
    let path = drafter.path().join("config.json");
    let original: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    for (pointer, value) in [("/rope_parameters/rope_theta", 10), ("/dflash_config/target_layer_ids/0", 0)] {
        let mut config = original.clone();
        *config.pointer_mut(pointer).unwrap() = value.into();
        fs::write(&path, config.to_string()).unwrap();
        assert_eq!(cached(), 0, "{pointer}");
    }
}

#[test]
fn a_long_conversation_leaves_its_system_prompt_saved() {
    let (folder, system) = (tempdir().unwrap(), Message::system("Ada lived in the forest. ".repeat(9)));
    let ask = |messages: &[Message]| {
        once(pair(Backend::Cpu).cache_dir_bytes(4 << 20), &folder, Request::chat(messages.to_vec()).max_tokens(12))
    };
    let mut messages = vec![system.clone()];
    for question in QUESTIONS.iter().cycle().take(8) {
        messages.push(Message::user(*question));
        messages.push(Message::assistant(ask(&messages).text));
    }
    assert!(ask(&[system, Message::user("Why?")]).stats.cached_tokens > 50);
}

#[test]
fn a_request_without_the_cache_leaves_no_trace() {
    let saved = |earlier: u64| {
        let folder = tempdir().unwrap();
        let engine = start(target(Backend::Cpu, "models/gemma4"), &folder);
        engine.generate(text(earlier, 300).cache(false)).unwrap();
        engine.generate(exactly(text(1, 70), 1).speculation(drafts(0))).unwrap();
        engine.shutdown();
        let last =
            files_in(&folder).into_iter().filter(|path| path.file_name().unwrap().to_string_lossy().starts_with("70-"));
        let mut files: Vec<_> = last.map(|path| fs::read(path).unwrap()).collect();
        files.sort();
        files
    };
    // The second request takes the first one's pages, and fills only a part of its last.
    let files = saved(2);
    assert!(files.len() == 2 && files == saved(3));
}

#[test]
fn the_folder_keeps_to_its_limit_and_keeps_what_is_in_use() {
    let builder = |limit| target(Backend::Cpu, "models/llama").cache_dir_bytes(limit);
    let folder = tempdir().unwrap();
    once(builder(u64::MAX), &folder, text(0, 300));
    let limit = 7 * bytes_in(&folder) / 2;
    for seed in 1..8 {
        once(builder(limit), &folder, text(seed, 300));
        assert_eq!(once(builder(limit), &folder, text(0, 300)).stats.cached_tokens, 299);
        assert!(bytes_in(&folder) <= limit);
    }
    let cached = [7, 1].map(|seed| once(builder(limit), &folder, text(seed, 300)).stats.cached_tokens);
    assert_eq!(cached, [299, 0]);

    let small = tempdir().unwrap();
    once(builder(1), &small, text(0, 300));
    assert_eq!(bytes_in(&small), 0);
}

fn looking_up() -> EngineBuilder {
    pair(Backend::Cpu).draft_source(DraftSource::Copy)
}

fn accepted(engine: &Engine, request: Request) -> usize {
    engine.generate(request.max_tokens(40)).unwrap().stats.accepted()
}

#[test]
fn learnt_drafts_outlive_their_engine_within_their_scope() {
    let folder = tempdir().unwrap();
    let accepted = |salt| accepted(&start(looking_up(), &folder), ask(STORY).cache_salt(salt));
    let [first, other, again] = ["a", "b", "a"].map(accepted);
    assert!(again > 20 && first.max(other) < 15, "{first}, {other}, {again}");
}

/// Every release must pass this with the files as they are.
#[test]
fn the_sample_of_version_1_opens() {
    let (folder, sample) = (tempdir().unwrap(), fixture("cache-v1"));
    for file in files_in(&sample) {
        let copy = folder.path().join(file.strip_prefix(&sample).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).and_then(|()| fs::copy(file, copy)).unwrap();
    }
    let mut entries = CacheDir::new(&folder).list().unwrap();
    entries.sort_by_key(|entry| entry.lessons);
    let described: Vec<_> = entries.iter().map(|it| (&*it.model, it.longest_prefix, it.lessons, &it.scope)).collect();
    assert_eq!(described, [("llama-bf16.gguf", 11, 0, &None), ("target-q4_k_m.gguf", 0, 1, &None)]);

    assert!(accepted(&start(looking_up(), &folder), ask(STORY)) > 20);
    // Its page is of one build and processor. Any other computes it again.
    once(target(Backend::Cpu, "gguf/llama-bf16.gguf"), &folder, exactly(Request::tokens(Vec::from_iter(1..=12)), 2));
    assert!(CacheDir::new(&folder).clear().unwrap() > 0 && files_in(&folder).is_empty());
}

#[test]
fn a_folder_that_cannot_work_is_refused() {
    let (folder, file) = (tempdir().unwrap(), tempfile::NamedTempFile::new().unwrap());
    for (builder, cause) in [
        (pair(Backend::Cpu).cache_dir(&folder), "needs the prefix cache"),
        (pair(Backend::Cpu).prefix_cache_bytes(1 << 25).cache_dir(&file), "cannot keep a cache in"),
        (pair(Backend::Cpu).prefix_cache_bytes(1 << 25).cache_dir(""), "the cache folder"),
    ] {
        let error = builder.build().unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    }
}
