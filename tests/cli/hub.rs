//! `pull`, `list`, and hub names on the other commands, against a stand-in for the hub.

// The library's tests use the rest of it.
#[allow(dead_code)]
#[path = "../../src/weights/tests/hub/mock.rs"]
pub mod mock;

use std::process::Command;

use tempfile::TempDir;

use self::mock::{Mishap, Mock};
use crate::{OPENING, Run, STORY, on_cpu, redraft};

const MODEL: &str = "fixtures/gguf/target-q4_k_m.gguf";
/// What a few headers may cost; the smallest file here has ten times as much.
const HEADERS: usize = 64 << 10;

pub struct User {
    pub hub: Mock,
    pub home: TempDir,
}

impl User {
    pub fn new() -> Self {
        let files = [
            ("Tiny-Q4_K_M.gguf", MODEL),
            ("Other-BF16.gguf", "fixtures/gguf/llama-bf16.gguf"),
            ("dflash-Tiny-BF16.gguf", "fixtures/gguf/dflash.llamacpp.gguf"),
        ];
        let files = files.map(|(name, path)| (name.into(), std::fs::read(path).unwrap()));
        Self { hub: Mock::new(files.into()), home: tempfile::tempdir().unwrap() }
    }

    /// The command sees this hub and this home, and none of the tester's.
    pub fn isolate(&self, mut command: Command) -> Command {
        let ours = ["HF_", "HUGGING", "TRANSFORMERS_", "_PROXY"];
        let names = std::env::vars_os().map(|(name, _)| name);
        for name in names.filter(|name| ours.iter().any(|part| name.to_string_lossy().to_uppercase().contains(part))) {
            command.env_remove(name);
        }
        command.env("HF_ENDPOINT", self.hub.endpoint()).env("HF_HOME", self.home.path());
        command.env("REDRAFT_QUANTIZED_DIR", self.quantized());
        command
    }

    /// Where `--quantize` keeps its results.
    pub fn quantized(&self) -> std::path::PathBuf {
        self.home.path().join("quantized")
    }
}

#[test]
fn pull_survives_a_dropped_connection_and_list_names_what_it_fetched() {
    let user = User::new();
    assert!(user.isolate(redraft("list")).run().exits(0).stderr.contains("redraft pull"));
    user.hub.state().mishaps.push_back(Mishap::CutAfter(100_000));
    let pulled = user.isolate(redraft("pull me/tiny:Q4_K_M")).run().exits(0);
    assert!(pulled.stderr.contains("trying again"), "{pulled:#?}");
    assert!(std::fs::read(pulled.stdout.trim_end()).unwrap() == std::fs::read(MODEL).unwrap());

    user.hub.requests("");
    insta::assert_snapshot!(user.isolate(redraft("list")).run().exits(0).stdout, @r"
    name                         architecture      size
    hf:me/tiny/Tiny-Q4_K_M.gguf        qwen35  2.37 MiB
    ");
    let listed = &user.isolate(redraft("list --json")).run().exits(0).json()["models"][0];
    assert_eq!(listed["path"], pulled.stdout.trim_end());
    let story = user.isolate(on_cpu("generate -n 16 -m hf:me/tiny:Q4_K_M")).arg(STORY).run().exits(0).stdout;
    assert!(story.starts_with(OPENING) && user.hub.requests("") == 0);
}

#[test]
fn two_processes_share_one_download() {
    let user = User::new();
    // The first to start keeps its lock through the pause.
    user.hub.state().mishaps.push_back(Mishap::Status("503 Busy\r\nRetry-After: 1".into()));
    let children = [(); 2].map(|()| user.isolate(redraft("pull me/tiny:Q4_K_M")).spawn().unwrap());
    assert!(children.map(|child| child.wait_with_output().unwrap()).iter().all(|output| output.status.success()));
    assert!(user.hub.sent() <= std::fs::read(MODEL).unwrap().len() + HEADERS);
}

#[test]
fn inspect_reads_only_headers_and_tells_what_it_would_of_the_files() {
    let user = User::new();
    let report = |files: &str| {
        let mut report = user.isolate(on_cpu(&format!("inspect --json {files}"))).run().exits(0).json();
        ["target", "drafter"].iter().for_each(|kind| report[kind]["name"] = "".into());
        report
    };
    let local = report(&format!("{MODEL} -d fixtures/gguf/dflash.llamacpp.gguf"));
    assert_eq!(report("hf:me/tiny:Q4_K_M -d hf:me/tiny/dflash-Tiny-BF16.gguf"), local);
    assert!(user.hub.sent() <= 2 * HEADERS);
}

#[test]
fn what_cannot_run_is_refused_before_either_file_is_fetched() {
    let user = User::new();
    for (arguments, cause) in [
        ("-m hf:me/tiny:BF16 -d hf:me/tiny/dflash-Tiny-BF16.gguf", "the hidden sizes differ"),
        ("-m hf:me/tiny:BF16 -d fixtures/pair/dflash", "the hidden sizes differ"),
        ("-m hf:me/tiny:Q4_K_M --context 2000000 --slots 64", "does not fit"),
    ] {
        let finished = user.isolate(on_cpu(&format!("serve --port 0 {arguments}"))).run().exits(1);
        assert!(finished.error().contains(cause) && user.hub.sent() <= HEADERS, "{finished:#?}");
    }
}

#[test]
fn auto_takes_the_drafter_in_the_models_repository() {
    let user = User::new();
    for offline in ["0", "1"] {
        let mut command = user.isolate(on_cpu("generate --json -n 40 --draft 7 -m hf:me/tiny:Q4_K_M -d auto"));
        let reply = command.env("HF_HUB_OFFLINE", offline).arg(STORY).run().exits(0).json();
        assert!(reply["rounds"][0]["drafter"] == "dflash" && reply["rounds"][0]["accepted"].as_u64() > Some(0));
    }
}

#[test]
fn list_says_why_a_model_does_not_load() {
    let user = User::new();
    let pulled = user.isolate(redraft("pull me/tiny:BF16")).run().exits(0);
    std::fs::write(pulled.stdout.trim_end(), "<html>").unwrap();
    let listed = user.isolate(redraft("list")).run().exits(0).stdout;
    assert!(listed.contains("does not load") && listed.contains("Other-BF16.gguf: it is an HTML page"), "{listed}");
}

#[test]
fn a_tower_is_fetched_for_the_first_image_and_then_serves_offline() {
    let files =
        [("Tiny-BF16.gguf", "vision"), ("mmproj-F32.gguf", "mmproj-vision"), ("mmproj-F16.gguf", "mmproj-vision")];
    let read = |stem| std::fs::read(format!("fixtures/gguf/vision/{stem}-bf16.gguf")).unwrap();
    let user = User { hub: Mock::new(files.map(|(name, stem)| (name.into(), read(stem))).into()), ..User::new() };
    let generate =
        |more: &str| user.isolate(redraft(&format!("generate -m hf:me/tiny --backend cpu -n 8 {more} Hello")));
    let (image, offline) = ("--image fixtures/pictures/plain.png", |mut command: Command| {
        command.env("HF_HUB_OFFLINE", "1");
        command.run()
    });
    generate("").run().exits(0);
    assert_eq!(user.hub.requests("mmproj"), 0);
    assert!(offline(generate(image)).stderr.contains("HF_HUB_OFFLINE"));

    let online = generate(image).run().exits(0);
    assert!(user.hub.requests("mmproj-F16") > 0 && user.hub.requests("mmproj-F32") == 0);
    assert_eq!(offline(generate(image)).exits(0).stdout, online.stdout);
    assert_eq!(generate(&format!("{image} --mmproj hf:me/tiny/mmproj-F32.gguf")).run().exits(0).stdout, online.stdout);

    let is_listed = || user.isolate(redraft("list")).run().exits(0).stdout.contains("hf:me/tiny/mmproj-F16.gguf");
    assert!(is_listed());
    user.isolate(redraft("rm hf:me/tiny/mmproj-F16.gguf")).run().exits(0);
    assert!(!is_listed());
    user.isolate(redraft("pull hf:me/tiny/mmproj-F16.gguf")).run().exits(0);
    assert!(is_listed());
}
