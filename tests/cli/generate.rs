//! `redraft generate`: its output, its input and its failures.

use serde_json::{Value, json};

use crate::{OPENING, Run, STORY, on_cpu, outline};

fn story(options: &str) -> Value {
    on_cpu(&format!("generate --json {options}")).arg(STORY).run().exits(0).json()
}

fn ids(value: &Value) -> Vec<u64> {
    value.as_array().unwrap().iter().map(|id| id.as_u64().unwrap()).collect()
}

#[test]
fn text_goes_to_stdout_and_all_else_to_stderr() {
    let (finished, whole) = (on_cpu("generate").arg(STORY).run().exits(0), story("--draft 0"));
    assert!(finished.stdout.starts_with(OPENING));
    assert_eq!(finished.stdout, format!("{}\n", whole["text"].as_str().unwrap()));
    assert_eq!(whole["finish_reason"], "stop");
    assert!(finished.stderr.contains("a toy") && finished.stderr.contains("tok/s"), "{finished:#?}");
}

#[test]
fn json_output() {
    let mut reply = story("-n 12 --draft 4");
    for (name, value) in reply.as_object_mut().unwrap() {
        if name.ends_with("_ms") || name == "device" {
            *value = outline(value).trim_matches('"').into();
        }
    }
    let field = |(name, value): (&String, &Value)| format!("{name}: {value}\n");
    insta::assert_snapshot!(reply.as_object().unwrap().iter().map(field).collect::<String>());
}

#[test]
fn by_default_it_drafts_and_rolls_back() {
    let reply = story("-n 400 --ignore-eos");
    let rounds = reply["rounds"].as_array().unwrap();
    assert!(rounds.iter().any(|round| round["accepted"].as_u64() > Some(0)));
    assert!(rounds.iter().any(|round| round["accepted"].as_u64() < Some(ids(&round["draft"]).len() as u64)));
}

#[test]
fn files_named_on_the_command_line_draft_well() {
    let reply = story("-m fixtures/gguf/target-q4_k_m.gguf -d fixtures/gguf/dflash.llamacpp.gguf --draft 15");
    assert!(ids(&reply["tokens"]).len() > 5 * reply["rounds"].as_array().unwrap().len(), "{reply}");
}

#[test]
fn a_drafter_that_is_almost_never_right_is_named_in_one_warning() {
    // A factor of 4 leaves one guess in eight right, and those early in the story. After five such hits, `auto`
    // may put the verdict off beyond this reply. A factor of 16 leaves three hits in all.
    only_poor_drafters_are_named("3", 4);
    only_poor_drafters_are_named("auto", 16);
}

fn only_poor_drafters_are_named(draft: &str, rope_factor: u32) {
    let warnings = |mut command: std::process::Command| -> Vec<String> {
        let stderr = command.args(["-n", "100", "--ignore-eos", "--draft", draft, STORY]).run().exits(0).stderr;
        let named = stderr.split("the first guess of the drafter ").skip(1);
        named.map(|rest| rest.split(' ').next().unwrap().into()).collect()
    };
    let hybrid = |options: &str| on_cpu(&format!("generate -m fixtures/models/hybrid {options}"));
    assert_eq!(warnings(hybrid("-d fixtures/models/hybrid-dflash")), ["hybrid-dflash"]);
    assert_eq!(warnings(hybrid("-d fixtures/models/hybrid-dflash --temperature 0.7 --seed 1")), ["hybrid-dflash"]);
    assert_eq!(warnings(hybrid("-d fixtures/gguf/llama-bf16.gguf")), ["llama-bf16.gguf"]);
    for good in ["generate", "generate --temperature 1 --seed 1"] {
        assert_eq!(warnings(on_cpu(good)), [""; 0]);
    }

    // The trained drafter is found beside its model, with a wrong RoPE.
    let shelf = tempfile::tempdir().unwrap();
    let (model, drafter) = (shelf.path().join("toy.gguf"), shelf.path().join("toy-dflash"));
    std::fs::copy("fixtures/gguf/target-q4_k_m.gguf", &model).unwrap();
    std::fs::create_dir(&drafter).unwrap();
    std::fs::copy("fixtures/pair/dflash/model.safetensors", drafter.join("model.safetensors")).unwrap();
    let config = std::fs::read_to_string("fixtures/pair/dflash/config.json").unwrap();
    let scaling = format!(r#"{{"rope_scaling": {{"rope_type": "linear", "factor": {rope_factor}}},"#);
    let wrong = config.replacen('{', &scaling, 1);
    std::fs::write(drafter.join("config.json"), wrong).unwrap();
    let mut auto = on_cpu("generate -d auto");
    auto.arg("-m").arg(model);
    assert_eq!(warnings(auto), ["toy-dflash"]);
}

#[test]
fn a_file_named_like_a_drafters_word_does_not_replace_the_word() {
    let folder = tempfile::tempdir().unwrap();
    for word in ["auto", "mtp", "copy"] {
        std::fs::write(folder.path().join(word), "notes").unwrap();
    }
    for command in ["generate -n 1 hi", "inspect"] {
        let run = |drafter: &str| on_cpu(&format!("{command} -d {drafter}")).current_dir(&folder).run();
        run("auto").exits(0);
        run("copy").exits(0);
        assert!(run("mtp").exits(1).error().contains("has no MTP head"));
        assert!(run("./auto").exits(1).error().contains("neither a GGUF file"));
    }
}

#[test]
fn dumped_logits_have_the_same_bits_under_every_option_that_must_not_matter() {
    let folder = tempfile::tempdir().unwrap();
    let dump = |options: &str| {
        let path = folder.path().join("logits");
        let mut command = on_cpu(&format!("generate --json -n 60 {options}"));
        let reply = command.arg("--dump-logits").arg(&path).arg(STORY).run().exits(0).json();
        (ids(&reply["tokens"]), std::fs::read(path).unwrap())
    };
    let (tokens, plain) = dump("--draft 0");
    let logits: Vec<f32> = plain.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    let best = |row: &[f32]| (0..768).max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap() as u64;
    assert_eq!(logits.chunks(768).map(best).collect::<Vec<_>>(), tokens);
    for options in ["", "--draft 5 --rollback redecode", "--prefill-chunk 3 --drafter-type file", "-d copy --draft 4"] {
        assert!(dump(options).1 == plain, "{options}");
    }
    assert!(dump("--kv q8_0").1 != plain);
}

#[test]
fn limits_and_stops() {
    let reply = story("--stop stone --stop forest.");
    assert_eq!((&reply["text"], &reply["finish_reason"]), (&json!("Ada the fox lived in the "), &json!("stop")));
    for (options, tokens) in [("-n 1", 1), ("-n 17", 17), ("-n 300 --ignore-eos", 300)] {
        let reply = story(options);
        assert_eq!((ids(&reply["tokens"]).len(), &reply["finish_reason"]), (tokens, &json!("length")));
    }
    assert!(on_cpu("generate --context 40").arg(STORY).run().exits(0).stderr.contains("context of 40 tokens is full"));
}

#[test]
fn a_seed_repeats_a_sample_whatever_is_drafted() {
    let sample =
        |options: &str| story(&format!("-n 40 --temperature 3 --top-k 50 --top-p 0.99 {options}"))["tokens"].take();
    assert_eq!(sample("--seed 1 --draft 0"), sample("--seed 1 --draft 7"));
    assert_ne!(sample("--seed 1"), sample("--seed 2"));
    assert_eq!(sample("--seed 1 --min-p 1"), story("-n 40")["tokens"]);
}

#[test]
fn raw_text_and_token_ids_skip_the_template() {
    let chat = story("-n 8");
    let rendered = format!("<|im_start|>user\n{STORY}<|im_end|>\n<|im_start|>assistant\n");
    let raw = on_cpu("generate --json -n 8 --raw").feed(rendered.as_bytes()).exits(0).json();
    let list = ids(&chat["prompt_ids"]).iter().map(u64::to_string).collect::<Vec<_>>().join(",");
    let by_ids = on_cpu("generate --json -n 8").args(["--prompt-ids", &list]).run().exits(0).json();
    for other in [raw, by_ids] {
        assert_eq!((&other["prompt_ids"], &other["tokens"]), (&chat["prompt_ids"], &chat["tokens"]));
    }
    assert!(ids(&story("-n 1 --system Brief.")["prompt_ids"]).len() > ids(&chat["prompt_ids"]).len());
}

#[test]
fn prompts_as_people_save_them() {
    let utf16 = |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
    let expected = on_cpu("generate --json -n 1").arg("Zoë\n🌙").run().exits(0).json();
    for saved in [
        "Zoë\n🌙".into(),
        "Zoë\n🌙\n".into(),
        "\u{feff}Zoë\r\n🌙\r\n".into(),
        utf16("\u{feff}Zoë\r\n🌙\r\n", u16::to_le_bytes),
        utf16("\u{feff}Zoë\n🌙", u16::to_be_bytes),
        utf16("Zoë\r\n🌙", u16::to_le_bytes),
    ] {
        let reply = on_cpu("generate --json -n 1").feed(&saved).exits(0).json();
        assert_eq!(reply["prompt_ids"], expected["prompt_ids"], "{saved:?}");
    }
    let refused: [(&[u8], i32, &str); 6] = [
        (b"\xef\xbb\xbf\r\n", 2, "is empty"),
        (b"Zo\xeb", 1, "is not UTF-8 at byte 2"),
        (b"\xff\xfeZ\0o", 1, "looks like UTF-16"),
        (b"\xff\xfe\0\0Z\0\0\0", 1, "is UTF-32"),
        (b"GGUF\x03\0\0\0", 1, "not plain text"),
        (&[b'a'; 9 << 20], 1, "limit of 8 MiB"),
    ];
    for (saved, code, cause) in refused {
        assert!(on_cpu("generate").feed(saved).exits(code).error().contains(cause), "{cause}");
    }
}

#[test]
fn a_device_that_fails_gives_the_tokens_so_far_and_exit_code_1() {
    let healthy = story("--draft 3");
    let failed = on_cpu("generate --json --draft 3 --fail-at-pass 8").arg(STORY).run().exits(1);
    let (reply, tokens) = (failed.json(), ids(&failed.json()["tokens"]));
    assert!(tokens.len() > 3 && ids(&healthy["tokens"]).starts_with(&tokens), "{reply}");
    assert_eq!((&reply["finish_reason"], &reply["prompt_ids"]), (&json!("error"), &healthy["prompt_ids"]));
    assert_eq!(failed.error(), format!("error: {}", reply["error"].as_str().unwrap()));

    let streamed = on_cpu("generate --draft 3 --fail-at-pass 8").arg(STORY).run().exits(1);
    assert_eq!(streamed.stdout, format!("{}\n", reply["text"].as_str().unwrap()));
    let unloaded = on_cpu("generate --json -m no-such-model hello").run().exits(1).json();
    assert_eq!((&unloaded["finish_reason"], &unloaded["tokens"]), (&json!("error"), &json!([])));
}

#[cfg(unix)]
#[test]
fn text_reaches_a_pipe_as_it_is_produced() {
    use std::io::Read;
    use std::time::Duration;

    // Nobody reads the logits, so the command stalls in the middle of its first line.
    let mut child = on_cpu("generate --dump-logits /dev/stderr").arg(STORY).spawn().unwrap();
    let (mut stdout, (sender, receiver)) = (child.stdout.take().unwrap(), std::sync::mpsc::channel());
    std::thread::spawn(move || {
        let mut start = [0; 11];
        sender.send(stdout.read_exact(&mut start).map(|()| start))
    });
    let start = receiver.recv_timeout(Duration::from_secs(120));
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(&start.unwrap().unwrap(), b"Ada the fox");
}

#[test]
fn a_closed_pipe_ends_every_command_quietly() {
    for command in ["generate hello", "generate hello --json", "verify -n 20", "bench", "inspect", "devices", "doctor"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let finished = on_cpu(command).stdout(writer).run().exits(0);
        assert!(!finished.stderr.contains("error") && !finished.stderr.contains("panic"), "{finished:#?}");
    }
}

#[test]
fn a_reply_follows_a_schema_a_pattern_or_a_grammar() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    std::io::Write::write_all(&mut file, b"\xef\xbb\xbf{\"const\":\r\n 42}").unwrap();
    let path = file.path().to_str().unwrap();
    for option in [
        ["--json-schema", path],
        ["--json-schema", "{\"enum\": [42]}"],
        ["--regex", "42"],
        ["--grammar", "start: \"42\""],
    ] {
        assert_eq!(on_cpu("generate").arg(STORY).args(option).run().exits(0).stdout, "42\n");
    }
    assert!(on_cpu("generate a --json-schema {\"not\":{}}").run().exits(2).error().contains("\"not\""));
    assert!(on_cpu("generate a --grammar missing.lark").run().exits(1).error().contains("missing.lark"));
}
