//! What a name fetches, and what is refused before any weights are.

use std::cell::RefCell;
use std::collections::BTreeMap;

use serde_json::json;

use super::*;
use crate::weights::tests::edit::Gguf;

#[test]
fn a_folder_is_fetched_with_progress_and_then_needs_no_hub() {
    let folder = Scratch::copy("models/llama").sharded(&["a.safetensors", "b.safetensors"]);
    folder.write("pytorch_model.bin", "not needed");
    let (setup, last) = (Setup::new(files_of(&folder)), RefCell::new(BTreeMap::new()));
    let progress = |file: &str, done, total| _ = last.borrow_mut().insert(file.to_string(), (done, total));
    let fetched = setup.hub(&[]).unwrap().open("me/tiny", DownloadScope::Weights, &progress).unwrap().target().unwrap();
    let plain = target(fixture("models/llama"));
    assert_eq!((digest(&fetched), format!("{:?}", fetched.text)), (digest(&plain), format!("{:?}", plain.text)));
    assert_eq!(fetched.name, "me/tiny");
    let size = fs::metadata(folder.join("b.safetensors")).unwrap().len();
    assert_eq!(last.borrow()["b.safetensors"], (size, size));
    assert_eq!(setup.mock.requests("pytorch"), 0);

    assert!(setup.snapshot(0, "config.json").exists());
    setup.open("me/tiny").unwrap();
    setup.open_with("me/tiny/config.json", OFFLINE).unwrap();
    assert_eq!(setup.mock.requests(""), 0);
}

#[test]
fn a_gguf_is_fetched_by_file_by_subfolder_or_by_quantisation_with_all_its_parts() {
    let files = files([
        ("a tiny-BF16.gguf", QWEN3),
        ("a tiny-F16.gguf", LLAMA),
        ("Q2_K/x-00001-of-00002.gguf", "gguf/target-q2_k-00001-of-00002.gguf"),
        ("Q2_K/x-00002-of-00002.gguf", "gguf/target-q2_k-00002-of-00002.gguf"),
    ]);
    for (name, architecture, unwanted) in [
        ("me/tiny/a tiny-BF16.gguf", "qwen3", "Q2_K"),
        ("me/tiny:f16", "llama", "BF16"),
        ("me/tiny/Q2_K", "qwen35", "F16"),
        ("me/tiny:Q2_K", "qwen35", "F16"),
    ] {
        let setup = Setup::new(files.clone());
        assert_eq!(setup.open(name).unwrap().architecture, architecture);
        assert_eq!(setup.mock.requests(unwanted), 0);
        assert_eq!(setup.open_with(name, OFFLINE).unwrap().architecture, architecture);
    }
}

#[test]
fn a_quantisation_is_a_whole_word_of_a_models_name() {
    let names = ["x-Q4_K_M", "x-UD-Q4_K_M", "x-UD-Q4_K_XL", "x.q4_k", "x-IQ4_K", "mmproj-Q4_K_M", "dflash-x-Q4_K_M"];
    let model = fs::read(fixture("gguf/qwen3-moe-bf16.gguf")).unwrap();
    let setup = Setup::new(names.map(|name| (format!("{name}.gguf"), model.clone())).into());
    for (quantization, name) in ["Q4_K_M", "UD-Q4_K_M", "Q4_K_XL", "Q4_K"].into_iter().zip(names) {
        assert_eq!(setup.open(&format!("me/tiny:{quantization}")).unwrap().name, format!("{name}.gguf"));
    }
}

#[test]
fn a_revision_is_a_tag_or_a_commit_and_leaves_main_alone() {
    let setup = Setup::new(files([("x-BF16.gguf", QWEN3)]));
    setup.mock.state().commits.push(files([("x-BF16.gguf", LLAMA)]));
    assert_is(setup.open("me/tiny"), LLAMA);
    let pinned = format!("me/tiny@{}", commit(0));
    for name in [
        "me/tiny@v1",
        "me/tiny@v1:BF16",
        "me/tiny:BF16@v1",
        "me/tiny@v1/x-BF16.gguf",
        "me/tiny/x-BF16.gguf@v1",
        &pinned,
    ] {
        assert_is(setup.open(name), QWEN3);
        assert_is(setup.open_with(name, OFFLINE), QWEN3);
    }
    assert_is(setup.open_with("me/tiny", OFFLINE), LLAMA);
    assert_eq!(setup.mock.sent(), size(QWEN3) + size(LLAMA));
}

#[test]
fn a_bare_name_has_one_answer_whatever_the_cache_holds() {
    let setup = Setup::new(files([("a.gguf", QWEN3), ("b.gguf", LLAMA)]));
    let answer = "it holds 2 models, so name one of them: a.gguf, b.gguf";
    assert_eq!(setup.failure("me/tiny", &[]), answer);
    setup.open("me/tiny/a.gguf").unwrap();
    assert_eq!(setup.failure("me/tiny", &[]), answer);
    assert!(setup.failure("me/tiny", OFFLINE).contains(answer));
    setup.forget_notes();
    assert_eq!(setup.failure("me/tiny", &[]), answer);
}

#[test]
fn a_cached_gguf_does_not_stand_in_for_the_repositorys_safetensors() {
    let mut both = files_of(fixture("models/llama"));
    both.extend(files([("x.gguf", QWEN3)]));
    let setup = Setup::new(both);
    assert_is(setup.open("me/tiny/x.gguf"), QWEN3);
    assert_is(setup.open("me/tiny"), "models/llama");
    assert_eq!(setup.hub(&[]).unwrap().list().len(), 2);
}

#[test]
fn an_outline_has_the_shapes_and_costs_only_the_headers() {
    let shapes = |it: &TargetWeights| it.matrices().iter().map(|it| (it.dtype, it.rows, it.cols)).collect::<Vec<_>>();
    let long_header = Gguf::read(LLAMA).set(&json!({"general.description": "words ".repeat(10_000)})).bytes();
    let parts = ["target-q2_k-00001-of-00002.gguf", "target-q2_k-00002-of-00002.gguf"];
    let split = parts.map(|name| (name.into(), fs::read(fixture("gguf").join(name)).unwrap())).into();
    for (files, whole) in [
        ([("x.gguf".into(), long_header)].into(), LLAMA),
        (split, "gguf/target-q2_k-00001-of-00002.gguf"),
        (files_of(fixture("models/moe-fp8")), "models/moe-fp8"),
    ] {
        let setup = Setup::new(files);
        for ignores_ranges in [false, true] {
            setup.mock.state().ignores_ranges = ignores_ranges;
            let outline =
                setup.hub(&[]).unwrap().open("me/tiny", DownloadScope::Headers, &quiet).unwrap().target().unwrap();
            assert!(outline.is_outline() && shapes(&outline) == shapes(&target(fixture(whole))), "{whole}");
            assert!(ignores_ranges || setup.mock.sent() <= 128 << 10, "{whole}");
        }
        assert!(setup.hub(&[]).unwrap().list().is_empty());
        assert!(!setup.open("me/tiny").unwrap().is_outline());
    }
}

#[test]
fn a_file_that_cannot_run_is_refused_from_its_header() {
    let unknown = tensors::Tensor { shape: vec![160, 96], content: Err("TQ1_0".into()) };
    for (bytes, cause) in [
        (Gguf::read(QWEN3).with("blk.2.ffn_up.weight", unknown).bytes(), "has the type TQ1_0"),
        (Gguf::read(QWEN3).set(&json!({"general.architecture": "mamba"})).bytes(), "mamba is not supported"),
        (Gguf::read(QWEN3).set(&json!({"tokenizer.ggml.pre": "falcon"})).bytes(), "\"falcon\" is not supported"),
        (Gguf::read(QWEN3).bytes()[..500_000].to_vec(), "truncated"),
        (b"<html>".repeat(100_000), "neither a GGUF file"),
    ] {
        let setup = Setup::new([("x.gguf".into(), bytes)].into());
        let message = setup.pull("me/tiny").unwrap_err().to_string();
        assert!(message.contains(cause) && setup.mock.sent() <= 32 << 10, "{message}");
    }
}

#[test]
fn a_name_without_its_prefix_or_an_address_gets_a_hint() {
    for (given, meant) in [
        ("me/tiny", "hf:me/tiny"),
        ("hf.co/me/tiny:Q4_K_M", "hf:me/tiny:Q4_K_M"),
        ("https://huggingface.co/me/tiny/", "hf:me/tiny"),
        ("https://huggingface.co/me/tiny/tree/main", "hf:me/tiny"),
        ("https://huggingface.co/me/tiny/blob/v1/Q8/a%20b.gguf", "hf:me/tiny@v1/Q8/a b.gguf"),
        (
            "https://huggingface.co/me/tiny/resolve/refs%2Fpr%2F2/a.gguf?download=true",
            "hf:me/tiny@refs%2Fpr%2F2/a.gguf",
        ),
    ] {
        let hint = format!("there is no such file or folder; for a model on the Hugging Face hub, write {meant}");
        assert_eq!(refusal(given), hint);
    }
    for path in ["models/tiny.gguf", "fixtures/absent", "./me/tiny", "/me/tiny", "tiny"] {
        assert_eq!(refusal(path), "there is no such file or folder", "{path}");
    }
}

#[test]
fn failures_name_their_cause() {
    let setup = Setup::new(files_of(Scratch::copy("models/llama").config(&json!({"model_type": "gpt2"}))));
    let mut report = Report::default();
    report.add("offline", setup.failure("me/tiny", &[("HF_HUB_OFFLINE", "true")]));
    report.add("a broken token", setup.failure("me/tiny", &[("HF_TOKEN", "let\nmein")]));
    report.add("a broken endpoint", setup.failure("me/tiny", &[("HF_ENDPOINT", "no address")]));
    report.add("a broken proxy", setup.failure("me/tiny", &[("http_proxy", "ftp://me:secret@127.0.0.1")]));
    setup.mock.state().gated = true;
    report.add("gated", setup.failure("me/tiny", &[]));
    report.add("gated, with a token", setup.failure("me/tiny", &[("HF_TOKEN", "another")]));
    setup.mock.state().gated = false;
    let names = [
        "tiny",
        "../tiny",
        "me/tiny/../../x",
        "me/tiny@..",
        "me/other",
        "me/tiny@v2",
        "me/tiny:Q8_0",
        "me/tiny/absent.gguf",
    ];
    for name in names.into_iter().chain(["me/tiny"]) {
        report.add(name, setup.pull(name).unwrap_err().to_string());
    }
    assert_eq!((setup.mock.requests("safetensors"), setup.pauses()), (0, vec![]));
    insta::assert_snapshot!(report.0);
}

#[test]
fn a_repository_with_a_peft_adapter_is_refused_unless_its_other_weights_are_named() {
    let mut files = files_of(fixture("models/llama"));
    files.insert("adapter_config.json".into(), "{}".into());
    let setup = Setup::new(files);
    for is_cached in [false, true] {
        for name in ["me/tiny", "me/tiny/config.json"] {
            assert!(setup.failure(name, if is_cached { OFFLINE } else { &[] }).contains("PEFT adapter"), "{name}");
        }
        assert_is(setup.open("me/tiny/model.safetensors"), "models/llama");
    }
    setup.forget_notes();
    assert_is(setup.open_with("me/tiny", OFFLINE), "models/llama");
}

#[test]
fn a_drafter_is_found_by_its_kind_anywhere_in_its_name() {
    let names = [("x-Q4_K_M.gguf", "gguf/target-q4_k_m.gguf"), ("x-DSpark-Q8_0.gguf", "gguf/dflash.llamacpp.gguf")];
    let setup = Setup::new(files(names));
    setup.open("me/tiny").unwrap();
    let found = |may_download| setup.hub(&[]).unwrap().drafters_beside("me/tiny", may_download);
    assert_eq!(found(true), [Path::new("hf:me/tiny/x-DSpark-Q8_0.gguf")]);
    assert!(found(false).is_empty());
}
