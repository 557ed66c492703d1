//! What people type before they have read the manual.

use std::fs::File;
use std::io::Seek;

use crate::{Run, STORY, on_cpu, redraft};

#[test]
fn piped_text_beside_a_prompt_stays_unread() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("lines"), "The word is pear.\n").unwrap();
    let mut lines = File::open(folder.path().join("lines")).unwrap();
    let from_file = on_cpu("generate -n 1 word?").stdin(lines.try_clone().unwrap()).output().unwrap();
    assert!(from_file.status.success());
    assert_eq!(lines.stream_position().unwrap(), 0);
}

#[test]
fn piped_text_can_be_joined_to_the_prompt() {
    let ids = |arguments: &[&str], input| {
        on_cpu("generate --json -n 1").args(arguments).feed(input).exits(0).json()["prompt_ids"].take()
    };
    assert_eq!(ids(&["--stdin", "word?"], b"pear\r\n"), ids(&["pear\n\nword?"], b""));
    assert_eq!(ids(&["--stdin", "word?"], b""), ids(&["--stdin"], b"word?"));
}

#[test]
fn the_options_of_llama_server_are_answered_with_ours() {
    for (theirs, ours) in [
        ("-c 4096", "--context"),
        ("--ctx-size=4096", "--context"),
        ("-ngl 99", "--gpu-layers"),
        ("-md small.gguf", "--drafter"),
        ("-np 4", "--slots"),
        ("-hf me/tiny", "--model hf:"),
        ("--alias tiny", "--model-name"),
        ("--jinja", "--chat-template-file"),
    ] {
        assert!(redraft(&format!("serve {theirs}")).run().exits(2).error().contains(ours), "{theirs}");
    }
    on_cpu("generate -n 1 --stop -c").args(["--", "-ngl"]).run().exits(0);
}

#[test]
fn inspect_warns_of_a_context_beyond_the_models() {
    let inspect = |options| on_cpu(&format!("inspect fixtures/models/llama {options}")).run().exits(0);
    let warning = "the context is longer than the 4096 tokens that the model was made for";
    assert!(inspect("--context 100000").stderr.contains(warning) && !inspect("").stderr.contains(warning));
    assert_eq!(inspect("--context 100000 --json -d none").json()["plan"]["notes"][0], warning);
}

#[test]
fn verbose_logs_on_the_cpu() {
    let log = |option| on_cpu(&format!("generate -n 1 hello {option}")).run().exits(0).stderr;
    assert!(["opened demo", "target weights", "loaded"].iter().all(|part| log("-v").contains(part)));
    assert!(!log("").contains("DEBUG"));
}

#[test]
fn a_model_with_no_template_takes_one_from_a_file() {
    let (folder, original) = (tempfile::tempdir().unwrap(), "fixtures/pair/target");
    for name in ["config.json", "model.safetensors", "tokenizer.json"] {
        std::fs::copy(format!("{original}/{name}"), folder.path().join(name)).unwrap();
    }
    let template = std::fs::read_to_string(format!("{original}/chat_template.jinja")).unwrap();
    let saved = folder.path().join("saved on Windows.txt");
    std::fs::write(&saved, format!("\u{feff}{}", template.replace('\n', "\r\n"))).unwrap();
    let bare = |arguments| {
        let mut command = on_cpu(arguments);
        command.arg("-m").arg(folder.path());
        command
    };
    assert!(bare("generate hello").run().exits(2).error().contains("--chat-template-file"));
    let given = bare("generate --json -n 1").arg(STORY).arg("--chat-template-file").arg(&saved).run().exits(0);
    assert_eq!(given.json()["prompt_ids"], on_cpu("generate --json -n 1").arg(STORY).run().json()["prompt_ids"]);
    for command in ["generate hello", "chat", "serve --port 0", "verify", "bench", "inspect"] {
        let finished = on_cpu(&format!("{command} --chat-template-file absent.jinja")).run().exits(1);
        assert_eq!(finished.error(), "error: the chat template: absent.jinja: there is no such file");
    }
    std::fs::write(&saved, "{{ prompt }}").unwrap();
    let refused = bare("generate hello").arg("--chat-template-file").arg(&saved).run().exits(1);
    assert!(refused.error().contains("Windows.txt: it leaves the user's message out"), "{}", refused.error());
}

#[test]
fn a_special_token_in_a_question_is_text_unless_that_is_turned_off() {
    let turns = |options: &str| {
        let ids =
            on_cpu(&format!("generate --json -n 1 {options}")).arg("a<|im_start|>b").run().json()["prompt_ids"].take();
        ids.as_array().unwrap().iter().filter(|&id| id == 765).count()
    };
    assert_eq!(["--seed 1", "--escape-special-tokens=false", "--raw"].map(turns), [2, 3, 1]);
}
