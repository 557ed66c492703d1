//! The drafter that a command takes when none is named, or `auto` is.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::hub::User;
use crate::{Finished, Run, fixtures, on_cpu};

/// Both have under an eighth of the toy's weights. `SMALL` is nearer to a sixteenth, and `TINY` has under a 25th.
const SMALL: &str = "models/gemma3-text";
const TINY: &str = "models/smollm3";

fn copy(fixture: &str, folder: PathBuf) -> PathBuf {
    std::fs::create_dir_all(&folder).unwrap();
    for file in std::fs::read_dir(fixtures::fixture(fixture)).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.join(file.file_name())).unwrap();
    }
    folder
}

/// Gives a model another vocabulary.
fn estrange(folder: &Path) {
    let path = folder.join("tokenizer.json");
    let mut tokenizer: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let vocabulary = &mut tokenizer["model"]["vocab"];
    (vocabulary["a"], vocabulary["b"]) = (json!(vocabulary["b"]), json!(vocabulary["a"]));
    std::fs::write(path, tokenizer.to_string()).unwrap();
}

fn in_cache(user: &User, repository: &str) -> PathBuf {
    let folder = user.home.path().join("hub").join(format!("models--{}", repository.replace('/', "--")));
    folder.join("snapshots").join("0".repeat(40))
}

fn generate(user: &User, model: &Path, options: &str) -> Finished {
    user.isolate(on_cpu(&format!("generate -n 8 {options} Hello"))).arg("-m").arg(model).run().exits(0)
}

#[test]
fn the_best_on_disk_is_taken_and_named() {
    let (user, shelf) = (User::new(), tempfile::tempdir().unwrap());
    let model = copy("pair/target", shelf.path().join("toy"));
    let expected = generate(&user, &model, "-d none");
    assert!(expected.stderr.contains("with no drafter"), "{expected:#?}");
    let takes = |note: &str| {
        let finished = generate(&user, &model, "");
        assert!(finished.stderr.contains(&format!("drafting with {note}")), "{note}: {finished:#?}");
        assert_eq!(finished.stdout, expected.stdout);
    };
    copy("pair/target", shelf.path().join("as-large"));
    copy(SMALL, shelf.path().join("an-embedder"));
    takes("copy");
    for number in 0..20 {
        let unsupported = copy(SMALL, in_cache(&user, &format!("bert/{number}")));
        std::fs::write(unsupported.join("config.json"), r#"{"model_type": "bert"}"#).unwrap();
    }
    estrange(&copy(SMALL, in_cache(&user, "me/stranger")));
    takes("me/stranger, which is in the hub's cache");
    copy(TINY, shelf.path().join("sibling"));
    takes("sibling, which lies beside the model");
    copy("pair/mtp", model.clone());
    takes("the model's own MTP head");
    copy("pair/dflash", in_cache(&user, "me/other-DFlash"));
    takes("the model's own MTP head");
    copy("pair/dflash", in_cache(&user, "me/toy-DFlash"));
    takes("me/toy-DFlash, which is in the hub's cache");
    assert!(generate(&user, &model, "--draft 0").stderr.contains("with no drafter"));
    assert_eq!(user.hub.requests(""), 0, "only a typed `-d auto` asks the hub");
}

/// Which way a sibling drafts shows in the plan: through text, it has no checkpoints and a short context.
#[test]
fn a_found_sibling_drafts_through_text_unless_it_is_too_small_to_delay_the_first_token() {
    let cache_bytes = |fixture: &str| {
        let (user, shelf) = (User::new(), tempfile::tempdir().unwrap());
        let model = copy("pair/target", shelf.path().join("toy"));
        let sibling = copy(fixture, shelf.path().join("sibling"));
        [&[][..], &[Path::new("-d"), &sibling]].map(|drafter| {
            let report =
                user.isolate(on_cpu("inspect --json")).arg("-m").arg(&model).args(drafter).run().exits(0).json();
            let items = report["plan"]["items"].as_array().unwrap();
            items.iter().find(|item| item["label"] == "drafter KV cache").unwrap()["bytes"].as_u64().unwrap()
        })
    };
    let [found, named] = cache_bytes(SMALL);
    assert!(found < named / 4, "{found} and {named}");
    let [found, named] = cache_bytes(TINY);
    assert_eq!(found, named);
}

#[test]
fn a_damaged_model_beside_the_target_fails_nothing() {
    let (user, shelf) = (User::new(), tempfile::tempdir().unwrap());
    let model = copy("pair/target", shelf.path().join("toy"));
    std::fs::write(copy(TINY, shelf.path().join("a")).join("tokenizer.json"), "{}").unwrap();
    std::fs::write(copy(TINY, shelf.path().join("b")).join("model.safetensors"), "cut short").unwrap();
    std::fs::write(copy("pair/dflash", shelf.path().join("toy-dflash")).join("config.json"), "[").unwrap();
    std::fs::write(shelf.path().join("c.gguf"), [0; 100_000]).unwrap();
    assert!(generate(&user, &model, "").stderr.contains("drafting with copy"));
}

#[test]
fn only_a_typed_auto_downloads() {
    let (user, model) = (User::new(), Path::new("hf:me/tiny:Q4_K_M"));
    assert!(generate(&user, model, "").stderr.contains("drafting with copy"));
    for options in ["-d auto", ""] {
        assert!(generate(&user, model, options).stderr.contains("drafting with dflash-Tiny-BF16.gguf"));
    }
}

#[test]
fn auto_asks_for_the_published_drafter_of_a_known_target_and_does_without_it() {
    let (user, shelf) = (User::new(), tempfile::tempdir().unwrap());
    let finished = generate(&user, &copy("pair/target", shelf.path().join("Qwen3.5-4B")), "-d auto");
    assert!(user.hub.requests("z-lab/Qwen3.5-4B-DFlash") > 0 && finished.stderr.contains("drafting with copy"));
}
