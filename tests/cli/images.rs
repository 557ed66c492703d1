//! `--image`, and `/image` in a chat.

use std::path::Path;

use redraft::{Backend, Engine, Image, Message, Request};
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::fixture;
use crate::{Finished, Run, on_cpu};

const SEEING: &str = "-m fixtures/models/vision -n 6 --ignore-eos";

/// Two pictures of 4 x 3 tokens, and two files that are none.
fn pictures() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, seed) in [("a.png", 1), ("Ada's shot 2.jpg", 2)] {
        let picture =
            image::RgbImage::from_fn(128, 96, |x, y| [(x * y * seed) as u8, (x * seed) as u8, y as u8].into());
        picture.save(folder.path().join(name)).unwrap();
    }
    let jpeg = std::fs::read(folder.path().join("Ada's shot 2.jpg")).unwrap();
    std::fs::write(folder.path().join("cut.jpg"), &jpeg[..1000]).unwrap();
    std::fs::write(folder.path().join("photo.jpg"), b"\0\0\0\x18ftypheic").unwrap();
    folder
}

fn chat(folder: &TempDir, options: &str, lines: &[&str]) -> Finished {
    let mut command = on_cpu(&format!("chat {options}"));
    command.current_dir(folder).env("HOME", folder.path()).feed((lines.join("\n") + "\n").as_bytes()).exits(0)
}

fn saved(path: &Path) -> Vec<Message> {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

#[test]
fn generate_puts_the_pictures_before_the_prompt() {
    let folder = pictures();
    let engine = Engine::builder(fixture("models/vision")).backend(Backend::Cpu).threads(1).build().unwrap();
    for (names, prompt) in [(&["Ada's shot 2.jpg", "a.png"][..], "Which?"), (&["a.png"], "")] {
        let images = names.iter().map(|name| Image::open(folder.path().join(name)).unwrap());
        let question = images.fold(Message::user(""), Message::with_image).with_text(prompt);
        let expected = engine.generate(Request::chat([question]).max_tokens(6).ignore_eos(true)).unwrap();
        let mut command = on_cpu(&format!("generate --json {SEEING}"));
        command.current_dir(&folder).arg(prompt).args(names.iter().flat_map(|name| ["--image", name]));
        let finished = command.run().exits(0);
        let reply = finished.json();
        assert_eq!((&reply["prompt_ids"], &reply["tokens"]), (&json!(expected.prompt_ids), &json!(expected.tokens)));
        assert!(reply["encoded_images"] == names.len() && reply["image_ms"].as_f64().unwrap() > 0.0, "{reply}");
        assert!(finished.stderr.contains(&format!(", {} image", names.len())), "{finished:#?}");
    }
}

#[test]
fn verify_takes_pictures() {
    let folder = pictures();
    let verify = |options: &str| {
        let line = format!("verify Why? --json {SEEING} -d fixtures/models/vision-dflash --draft 3 {options}");
        let dump = on_cpu(&line).args(["--dump-logits", "logits"]).current_dir(&folder).run();
        assert_eq!(dump.json()["equal"], true, "{dump:#?}");
        std::fs::read(folder.path().join("logits")).unwrap()
    };
    assert!(verify("--image a.png") != verify(""));
}

#[test]
fn the_tower_and_the_size_of_images_can_be_chosen() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(fixture("gguf/vision/vision-bf16.gguf"), folder.path().join("model.gguf")).unwrap();
    std::fs::copy(fixture("gguf/vision/mmproj-vision-bf16.gguf"), folder.path().join("tower")).unwrap();
    image::RgbImage::new(256, 256).save(folder.path().join("a.png")).unwrap();
    let run = |options: &str| {
        on_cpu(&format!("generate a --json -n 1 -m model.gguf --image a.png {options}")).current_dir(&folder).run()
    };
    assert!(run("").exits(1).error().contains("--mmproj"));
    let tokens = |options| run(options).exits(0).json()["prompt_ids"].as_array().unwrap().len();
    assert_eq!(tokens("--mmproj tower") - tokens("--mmproj tower --image-tokens 16"), 64 - 16);
}

#[test]
fn a_picture_that_cannot_be_used_is_refused_with_the_cause() {
    let folder = pictures();
    for (options, code, cause) in [
        ("--image gone.png", 1, "gone.png: the image cannot be read"),
        ("--image photo.jpg", 1, "photo.jpg: the image is HEIC"),
        ("--image https://example.invalid/a.png", 2, "is not fetched"),
        ("--image a.png", 1, "takes no images"),
        ("--image a.png --raw", 2, "cannot be used with"),
        (&format!("--image cut.jpg {SEEING}"), 2, "the JPEG image is cut off"),
    ] {
        let finished = on_cpu(&format!("generate Why? {options}")).current_dir(&folder).run().exits(code);
        assert!(finished.error().contains(cause), "{finished:#?}");
    }
}

#[cfg(unix)]
#[test]
fn a_chat_takes_paths_as_terminals_drop_them() {
    let folder = pictures();
    let as_url = format!("/image file://{}/Ada's%20shot%202.jpg", folder.path().display());
    let lines = [
        "/image Ada's shot 2.jpg",
        r"/image Ada\'s\ shot\ 2.jpg ",
        r"/image 'Ada'\''s shot 2.jpg'",
        "/image \"Ada's shot 2.jpg\" a.png",
        "/image ~/a.png",
        &as_url,
        "Which?",
        "/save chat.json",
    ];
    let finished = chat(&folder, SEEING, &lines);
    assert!(finished.stderr.contains("picture 7 of the next message has 128 x 96 pixels"), "{finished:#?}");
    let [a, b] = ["a.png", "Ada's shot 2.jpg"].map(|name| Image::open(folder.path().join(name)).unwrap());
    assert!(saved(&folder.path().join("chat.json"))[0].images().eq([&b, &b, &b, &b, &a, &a, &b]));
}

#[test]
fn a_chat_keeps_its_pictures_and_outlives_bad_ones() {
    let folder = pictures();
    let lines = [
        &["/image a.png", "/clear", "/image a.png", "/image", "/image no such.png", "/image a.png photo.jpg"][..],
        &["/image a.png", "What?", "/save first.json", "/image cut.jpg", "And?", "Why?", "/save whole.json"],
    ];
    let first = chat(&folder, SEEING, &lines.concat());
    for text in ["no such.png: the image cannot be read", "is HEIC", "is cut off"] {
        assert!(first.stderr.contains(text), "{text}: {first:#?}");
    }
    assert_eq!(first.stderr.matches(" image in ").count(), 1, "{first:#?}");
    let whole = saved(&folder.path().join("whole.json"));
    assert_eq!(whole.iter().map(|message| message.images().len()).collect::<Vec<_>>(), [1, 0, 0, 0]);

    std::fs::remove_file(folder.path().join("a.png")).unwrap();
    chat(&folder, SEEING, &["/load first.json", "Why?", "/save again.json"]);
    assert_eq!(saved(&folder.path().join("again.json")), whole);

    let blind = chat(&folder, "-n 1", &["/image cut.jpg", "Why?", "/load first.json", "Why?", "/clear", "Why?"]);
    let count = |text| blind.stderr.matches(text).count();
    assert_eq!((count("takes no images"), count("reply:")), (2, 2), "{blind:#?}");
}
