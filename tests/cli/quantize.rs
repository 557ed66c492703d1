//! `quantize`, `--lora`, and what `--quantize` keeps, with real processes.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::fixtures::fixture;
use crate::hub::User;
use crate::hub::mock::files_of;
use crate::{Finished, OPENING, Run, STORY, on_cpu, redraft};

const KEEPING: &str = "-m fixtures/pair/target --quantize q4_k_m";
const HIT: &str = "the quantised matrices come from";

fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten();
    let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The command with files of at most a few hundred kB. A write past that kills it, or else fails as on a full disk.
#[cfg(unix)]
fn with_small_files(command: &Command, is_killed: bool) -> Command {
    let (mut shell, trap) = (Command::new("sh"), if is_killed { "" } else { "trap '' XFSZ;" });
    shell.arg("-c").arg(format!("{trap} ulimit -c 0; ulimit -f 500; exec \"$@\"")).arg("sh");
    shell.arg(command.get_program()).args(command.get_args()).current_dir(command.get_current_dir().unwrap());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => shell.env(name, value),
            None => shell.env_remove(name),
        };
    }
    let piped = std::process::Stdio::piped;
    shell.stdin(piped()).stdout(piped()).stderr(piped());
    shell
}

impl User {
    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    /// A start that writes its logits to the file `name`.
    fn start(&self, options: &str, name: &str) -> Command {
        let mut command = self.isolate(on_cpu(&format!("generate -v -n 8 -d none {options}")));
        command.arg("--dump-logits").arg(self.path(name)).arg(STORY);
        command
    }

    /// Runs a start that must give the logits of the file `expected`.
    #[track_caller]
    fn assert_exact(&self, command: &mut Command) -> Finished {
        let finished = command.run().exits(0);
        assert!(fs::read(self.path("logits")).unwrap() == fs::read(self.path("expected")).unwrap());
        fs::remove_file(self.path("logits")).unwrap();
        finished
    }

    /// A user who has run the model once without keeping it.
    fn with_expected_logits() -> Self {
        let user = Self::new();
        user.start(&format!("{KEEPING} --no-keep"), "expected").run().exits(0);
        assert!(!user.quantized().exists());
        user
    }
}

#[test]
fn a_hub_model_becomes_a_file_that_drafts_with_its_own_head() {
    let user = User::new();
    user.hub.state().commits[0] =
        files_of(fixture("pair/target")).into_iter().chain(files_of(fixture("pair/mtp"))).collect();
    let file = user.path("tiny.gguf");
    let finished = user.isolate(redraft("quantize -m hf:me/tiny --type q4_k_m -o")).arg(&file).run().exits(0);
    assert!(finished.stdout.is_empty() && finished.stderr.contains("tiny.gguf, 2."), "{finished:#?}");
    let reply = on_cpu("generate --json -n 16 --draft 3 -d mtp").arg("-m").arg(&file).arg(STORY).run().exits(0).json();
    assert!(reply["text"].as_str().unwrap().starts_with(OPENING));
    assert!(reply["rounds"][0]["drafter"] == "mtp" && reply["rounds"][0]["accepted"].as_u64() > Some(0));
}

#[test]
fn what_cannot_be_written_is_refused_before_the_download() {
    let user = User::new();
    let finished = user.isolate(redraft("quantize -m hf:me/tiny:Q4_K_M -o")).arg(user.path("out.gguf")).run().exits(2);
    assert!(finished.error().contains("already quantised") && user.hub.sent() < 100_000, "{finished:#?}");
    assert!(!names_in(user.path("")).iter().any(|name| name.starts_with("out")));
}

#[test]
fn no_file_but_another_gguf_is_replaced() {
    let (user, source) = (User::new(), fs::read("fixtures/gguf/qwen2-bf16.gguf").unwrap());
    fs::write(user.path("own.gguf"), &source).unwrap();
    fs::write(user.path("notes.txt"), "mine").unwrap();
    let quantize =
        |output: &str| redraft("quantize -m").arg(user.path("own.gguf")).arg("-o").arg(user.path(output)).run();
    for (output, code, cause) in [
        ("./own.gguf", 2, "is the model's own file"),
        ("notes.txt", 2, "exists and is no GGUF file"),
        ("", 2, "is a folder"),
        ("new/", 2, "is a folder"),
        ("absent/out.gguf", 1, "out.gguf cannot be written"),
    ] {
        let finished = quantize(output).exits(code);
        assert!(finished.error().contains(cause) && !finished.error().contains("partial"), "{finished:#?}");
    }
    assert!(fs::read(user.path("own.gguf")).unwrap() == source && names_in(user.path("")) == ["notes.txt", "own.gguf"]);
    fs::write(user.path("old.gguf"), &source).unwrap();
    quantize("old.gguf").exits(0);
    assert!(fs::read(user.path("old.gguf")).unwrap().len() < source.len());
}

#[cfg(unix)]
#[test]
fn a_file_is_written_whole_or_not_at_all() {
    let user = User::new();
    fs::write(user.path("out.gguf"), "GGUF, an earlier one").unwrap();
    let mut command = redraft("quantize -m fixtures/pair/target -o");
    command.arg(user.path("out.gguf"));
    assert!(with_small_files(&command, false).run().exits(1).error().contains("out.gguf cannot be written"));
    assert_eq!(names_in(user.path("")), ["out.gguf"]);
    assert!(with_small_files(&command, true).run().code.is_none() && names_in(user.path("")).len() == 2);
    assert_eq!(fs::read(user.path("out.gguf")).unwrap(), b"GGUF, an earlier one");
    command.run().exits(0);
    assert_eq!(names_in(user.path("")), ["out.gguf"]);
}

#[test]
fn an_adapter_gives_the_same_logits_at_load_kept_and_from_a_file() {
    let (user, model) = (User::new(), "-m fixtures/models/qwen2 --lora fixtures/adapters/dora");
    redraft(&format!("quantize {model} --type q8_0 -o")).arg(user.path("merged.gguf")).run().exits(0);
    user.start("", "expected").arg("-m").arg(user.path("merged.gguf")).run().exits(0);
    let start = || user.assert_exact(&mut user.start(&format!("{model} --quantize q8_0"), "logits")).stderr;
    assert!(!start().contains(HIT) && start().contains(HIT));
    user.start("-m fixtures/models/qwen2 --quantize q8_0", "plain").run().exits(0);
    assert!(fs::read(user.path("plain")).unwrap() != fs::read(user.path("expected")).unwrap());
}

#[cfg(unix)]
#[test]
fn neither_a_link_nor_a_read_only_file_is_replaced() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let user = User::new();
    fs::write(user.path("kept.gguf"), "GGUF").unwrap();
    fs::set_permissions(user.path("kept.gguf"), fs::Permissions::from_mode(0o400)).unwrap();
    symlink("kept.gguf", user.path("link.gguf")).unwrap();
    for (output, cause) in [("link.gguf", "is a link"), ("kept.gguf", "is read-only")] {
        let finished = redraft("quantize -o").arg(user.path(output)).run().exits(2);
        assert!(finished.error().contains(cause), "{finished:#?}");
    }
    assert!(user.path("link.gguf").is_symlink() && fs::read(user.path("kept.gguf")).unwrap() == b"GGUF");
}

#[test]
fn an_adapters_own_chat_template_is_mentioned() {
    let user = User::new();
    for file in ["adapter_config.json", "adapter_model.safetensors"] {
        fs::copy(format!("fixtures/adapters/dora/{file}"), user.path(file)).unwrap();
    }
    let mentions = |template: Vec<u8>| {
        fs::write(user.path("chat_template.jinja"), template).unwrap();
        let mut command = redraft("quantize -m fixtures/models/qwen2 --lora");
        command.arg(user.path("")).arg("-o").arg(user.path("out.gguf")).run().exits(0).stderr.contains("another chat_")
    };
    let own = fs::read("fixtures/pair/target/chat_template.jinja").unwrap();
    assert_eq!([own, b"{{ messages }}".into()].map(mentions), [false, true]);
}

#[test]
fn starts_at_once_and_later_ones_have_the_same_bits() {
    let user = User::with_expected_logits();
    let children = ["first", "second"].map(|name| (name, user.start(KEEPING, name).spawn().unwrap()));
    for (name, child) in children {
        assert!(child.wait_with_output().unwrap().status.success());
        assert!(fs::read(user.path(name)).unwrap() == fs::read(user.path("expected")).unwrap());
    }
    assert!(user.assert_exact(&mut user.start(KEEPING, "logits")).stderr.contains(HIT));
    let [name] = &names_in(user.quantized())[..] else { panic!("{:?}", names_in(user.quantized())) };

    let (path, mut bytes) = (user.quantized().join(name), fs::read(user.quantized().join(name)).unwrap());
    bytes[1_000_000] ^= 0x40;
    fs::write(path, bytes).unwrap();
    assert!(user.assert_exact(&mut user.start(KEEPING, "logits")).stderr.contains("is damaged"));
}

#[cfg(unix)]
#[test]
fn a_useless_folder_a_full_disk_and_a_kill_cost_only_time() {
    let user = User::with_expected_logits();
    let start = || user.start(KEEPING, "logits");
    // No folder can be made within a file, not even by root.
    let blocked = user.assert_exact(start().env("REDRAFT_QUANTIZED_DIR", user.path("expected/folder")));
    let full = user.assert_exact(&mut with_small_files(&start(), false));
    assert!(
        [blocked, full].iter().all(|it| it.stderr.contains("is not kept in")) && names_in(user.quantized()).is_empty()
    );

    assert_eq!(with_small_files(&start(), true).run().code, None);
    assert!(names_in(user.quantized())[0].ends_with("partial"));
    assert!(!user.assert_exact(&mut start()).stderr.contains(HIT));
    assert!(matches!(&names_in(user.quantized())[..], [name] if !name.ends_with("partial")));
}

#[test]
fn list_shows_what_is_kept_and_rm_removes_what_is_named() {
    let user = User::new();
    for options in ["-m hf:me/tiny:BF16 --quantize q8_0", KEEPING, "-m fixtures/pair/target --quantize q8_0"] {
        user.start(options, "logits").run().exits(0);
    }
    user.isolate(redraft("pull me/tiny:Q4_K_M")).run().exits(0);
    let names = |kind: &str| -> Vec<String> {
        let listed = user.isolate(redraft("list --json")).run().exits(0).json();
        listed[kind].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap().into()).collect()
    };
    let (kept, shown) = (names("quantized"), user.isolate(redraft("list")).run().exits(0).stdout);
    assert!(kept.len() == 3 && kept.iter().all(|name| shown.contains(name)), "{shown}");
    let rm = |arguments: &str| user.isolate(redraft(&format!("rm {arguments}"))).run();

    assert!(rm("hf:me/tiny").exits(1).error().contains("which has hf:me/tiny/Other-BF16.gguf, hf:me/tiny/Tiny"));
    assert!(rm("quantized:target").exits(1).error().contains("nothing is kept under that name"));
    rm("fixtures/pair/target").exits(1);
    rm("").exits(2);
    rm("hf:me/tiny:BF16").exits(0);
    assert!(names("models") == ["hf:me/tiny/Tiny-Q4_K_M.gguf"] && names("quantized") == kept[1..]);
    assert!(rm(&kept[1]).exits(0).stderr.contains("which frees 2.") && names("quantized") == kept[2..]);
    rm("--quantized").exits(0);
    assert!(names("quantized").is_empty() && names("models").len() == 1);
}
