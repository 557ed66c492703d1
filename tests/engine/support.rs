//! Engines on the fixtures, and replies with their logits.

use redraft::{
    Backend, Draft, DraftLen, Drafter, Engine, EngineBuilder, Event, Message, Reply, Request, Rollback,
    SpeculativeConfig, Stream, diagnostics,
};
use serde_json::{Value, json};

pub use crate::fixtures::fixture;

pub const STORY: &str = "Tell a story about Ada the fox in the forest.";
pub const QUESTIONS: [&str; 4] = [
    STORY,
    "Write the 7 times table up to 12.",
    "Convert to JSON: Nora is a pilot in Lima; Zoë is a judge in 東京.",
    "Write a Python class Sensor with fields count, price, speed.",
];

/// Makes a test for each backend out of each `fn(Backend)`. Software Vulkan is slow, so there only the tests before
/// a semicolon always run.
macro_rules! on_both_backends {
    ($($name:ident),+ $(,)?) => {
        on_both_backends!(; $($name),+);
    };
    ($($always:ident),*; $($name:ident),* $(,)?) => {
        mod cpu {
            $(#[test] fn $always() { super::$always(redraft::Backend::Cpu) })*
            $(#[test] fn $name() { super::$name(redraft::Backend::Cpu) })*
        }
        mod vulkan {
            $(#[test] fn $always() { super::$always(redraft::Backend::Vulkan) })*
            $(
                #[test]
                #[ignore = "slow on lavapipe: run `scripts/test drivers` when kernels change"]
                fn $name() { super::$name(redraft::Backend::Vulkan) }
            )*
        }
    };
}
pub(crate) use on_both_backends;

/// Software Vulkan is slow, so it takes fewer cases and shorter replies unless `REDRAFT_THOROUGH` is set.
pub fn thorough_or<T>(backend: Backend, thorough: T, quick: T) -> T {
    if backend == Backend::Cpu || std::env::var_os("REDRAFT_THOROUGH").is_some() { thorough } else { quick }
}

pub fn on(backend: Backend, builder: EngineBuilder) -> EngineBuilder {
    diagnostics::validated(builder).backend(backend).context(1024).prefix_cache_bytes(0)
}

pub fn target(backend: Backend, name: &str) -> EngineBuilder {
    on(backend, Engine::builder(fixture(name)))
}

/// The trained pair in Q4_K_M, which is quick everywhere and takes the 8-bit path.
pub fn pair(backend: Backend) -> EngineBuilder {
    target(backend, "gguf/target-q4_k_m.gguf").drafter(fixture("pair/dflash"))
}

pub fn hybrid(backend: Backend) -> EngineBuilder {
    target(backend, "models/hybrid").drafter(fixture("models/hybrid-dflash"))
}

/// A folder with the files of these fixture folders, later ones over earlier ones.
pub fn folder_of(names: &[&str]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in names.iter().flat_map(|name| std::fs::read_dir(fixture(name)).unwrap()).map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

/// A random model with another template, and with `marks` as special tokens in place of its last merges.
pub fn folder_with_marks(template: &str, marks: &[&str]) -> tempfile::TempDir {
    let folder = folder_of(&["models/llama"]);
    let path = folder.path().join("tokenizer.json");
    let mut tokenizer: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let merges = tokenizer["model"]["merges"].as_array_mut().unwrap();
    for (merge, mark) in merges.split_off(merges.len() - marks.len()).into_iter().zip(marks) {
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        let id = vocabulary.remove(&[0, 1].map(|at| merge[at].as_str().unwrap()).concat()).unwrap();
        vocabulary.insert((*mark).into(), id.clone());
        let mut token = tokenizer["added_tokens"][0].clone();
        (token["id"], token["content"]) = (id, (*mark).into());
        tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    }
    std::fs::write(path, tokenizer.to_string()).unwrap();
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    if marks.contains(&"</s>") {
        let config = json!({"bos_token": "", "eos_token": "</s>"});
        std::fs::write(folder.path().join("tokenizer_config.json"), config.to_string()).unwrap();
    }
    folder
}

pub fn marked(folder: &tempfile::TempDir) -> EngineBuilder {
    on(Backend::Cpu, Engine::builder(folder.path())).context(2048)
}

/// The trained target with its MTP head.
pub fn with_mtp_head() -> tempfile::TempDir {
    folder_of(&["pair/target", "pair/mtp"])
}

/// The trained target in 2 and 3 bits: a small hybrid that drafts well for it.
pub const SMALL_HYBRID: &str = "gguf/target-q2_k-00001-of-00002.gguf";

pub fn ask(question: &str) -> Request {
    Request::chat([Message::user(question)])
}

/// Exactly so many tokens.
pub fn exactly(request: Request, tokens: usize) -> Request {
    request.max_tokens(tokens).ignore_eos(true)
}

pub fn drafts(length: usize) -> SpeculativeConfig {
    SpeculativeConfig { draft_len: DraftLen::Fixed(length), ..Default::default() }
}

pub fn tree(size: usize) -> SpeculativeConfig {
    SpeculativeConfig { draft_len: DraftLen::Tree(size), ..Default::default() }
}

pub fn redecoding(length: usize) -> SpeculativeConfig {
    SpeculativeConfig { rollback: Rollback::Redecode, ..drafts(length) }
}

pub struct Run {
    pub reply: Reply,
    pub logits: Vec<Vec<f32>>,
}

pub fn run(engine: &Engine, request: Request) -> Run {
    collect(engine.stream(request.logits(true)).unwrap())
}

pub fn plain(engine: &Engine, request: Request) -> Run {
    run(engine, request.speculation(SpeculativeConfig::PLAIN).cache(false))
}

pub fn collect(stream: Stream) -> Run {
    let mut logits = Vec::new();
    for event in stream {
        match event.unwrap() {
            Event::Token(token) => logits.push(token.logits.unwrap()),
            Event::Done(reply) => return Run { reply: *reply, logits },
            _ => {}
        }
    }
    panic!("the stream ended without a reply");
}

#[track_caller]
pub fn assert_same_logits(actual: &[Vec<f32>], expected: &[Vec<f32>], case: &str) {
    assert!(!expected.is_empty());
    let bits = |row: &[f32]| row.iter().map(|logit| logit.to_bits()).collect::<Vec<_>>();
    let differing = actual.iter().zip(expected).position(|(a, b)| bits(a) != bits(b));
    assert_eq!(differing, None, "{case}: the logits differ at this token");
    assert_eq!(actual.len(), expected.len(), "{case}");
}

#[track_caller]
pub fn assert_same(actual: &Run, expected: &Run, case: &str) {
    assert_same_logits(&actual.logits, &expected.logits, case);
    let ending = |run: &Run| (run.reply.tokens.clone(), run.reply.text.clone(), run.reply.finish_reason);
    assert_eq!(ending(actual), ending(expected), "{case}");
}

/// Drafts a known text, prompt included, and is wrong wherever `wrong` gives a token for the position.
pub struct Script<F>(pub Vec<u32>, pub F);

impl<F: FnMut(usize) -> Option<u32> + Send + 'static> Drafter for Script<F> {
    fn propose(&mut self, context: &[u32], draft: &mut Draft) {
        for (position, &token) in self.0.iter().enumerate().skip(context.len()).take(draft.room()) {
            draft.push(self.1(position).unwrap_or(token), 1.0);
        }
    }
}

pub fn whole(reply: &Reply) -> Vec<u32> {
    [&reply.prompt_ids[..], &reply.tokens].concat()
}

/// A small seeded generator.
pub struct Rng(pub u64);

impl Rng {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) as usize % bound
    }

    /// Ordinary tokens.
    pub fn tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.below(760) as u32).collect()
    }
}
