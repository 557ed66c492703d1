//! What reaches a terminal, and a conversation.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use crate::{BINARY, OPENING, Run, STORY, argument, on_cpu};

/// Stdout and stderr as a terminal gets them, through util-linux's `script`.
fn in_a_terminal(arguments: &str) -> String {
    let quoted: String = arguments.split(' ').map(|word| format!(" '{}'", argument(word).display())).collect();
    shell_in_a_terminal(&format!("'{BINARY}'{quoted} --backend cpu --threads 1 --color never 2>/dev/null"))
}

fn shell_in_a_terminal(line: &str) -> String {
    let mut command = Command::new("script");
    command.args(["-qec", line, "/dev/null"]).current_dir(env!("CARGO_MANIFEST_DIR"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).run().exits(0).stdout.replace("\r\n", "\n")
}

#[test]
fn a_model_cannot_send_control_sequences_to_a_terminal() {
    let noise =
        "generate hello -m fixtures/models/qwen3 --temperature 100 --seed 1 -n 2000 --ignore-eos --context 4096";
    let piped = on_cpu(noise).run().exits(0).stdout;
    assert!(piped.contains('\x1b'), "the noise must have an escape for this test to mean anything");
    let shown = in_a_terminal(noise);
    assert!(shown.contains("\\u{1b}"));
    assert_eq!(shown.chars().find(|&c| c.is_control() && c != '\n' && c != '\t'), None);
}

#[test]
fn nor_can_a_file_name_or_a_prompt() {
    let failed = on_cpu("generate hello --json").args(["-m", "\x1b[2J\u{9b}2J.gguf"]).run().exits(1);
    assert!(failed.json()["error"].as_str().unwrap().contains("2J"));
    let verified = on_cpu("verify --show-drafts --draft 3 -n 8").arg("\x1b[2J\u{9b}2J").run().exits(0);
    assert!(![failed.stdout, failed.stderr, verified.stdout].concat().contains(['\x1b', '\u{9b}']));
}

#[test]
fn a_pipe_that_is_not_read_gets_a_warning_at_a_terminal() {
    let warns = |pipe, arguments| {
        shell_in_a_terminal(&format!("{pipe} '{BINARY}' generate -n 1 --backend cpu {arguments}")).contains("--stdin")
    };
    assert!(warns("echo pear |", "word") && !warns("", "word"));
    assert!(!warns("echo pear |", "word --stdin") && !warns("echo pear |", "-"));
    assert!(!on_cpu("generate -n 1 word").run().exits(0).stderr.contains("--stdin"));
}

#[test]
fn drafts_are_shown_in_colour_or_else_in_brackets() {
    let story = |options: &str| on_cpu(&format!("generate --draft 15 {options}")).arg(STORY).run().exits(0).stdout;
    let (plain, marked, coloured) =
        (story("--color always"), story("--show-drafts"), story("--show-drafts --color always"));
    assert!(marked.contains('⟦') && marked.contains('⟨'), "{marked}");
    assert_eq!(marked.replace(['⟦', '⟧', '⟨', '⟩'], ""), plain);
    assert!(coloured.contains("\x1b[32m") && coloured.contains("\x1b[31m"), "{coloured}");
    assert_eq!(console::strip_ansi_codes(&coloured), plain);
}

#[test]
fn a_chat_remembers_its_turns_until_it_is_cleared() {
    let input = format!("{STORY}\r\n\nWrite the 7 times table up to 9.\n/clear\n{STORY}\n/exit\n{STORY}\n");
    let finished = on_cpu("chat").feed(input.as_bytes()).exits(0);
    assert_eq!(finished.stdout.matches(OPENING).count(), 2, "{finished:#?}");
    let prompt = |line: &str| line.strip_prefix("prompt: ")?.split(' ').next()?.parse::<usize>().ok();
    let sizes: Vec<usize> = finished.stderr.lines().filter_map(prompt).collect();
    assert!(sizes[1] > 100 && sizes[2] == sizes[0] && finished.stderr.contains("cached"), "{finished:#?}");
}

#[test]
fn a_chat_has_commands_and_sends_none_to_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let (saved, other) = (folder.path().join("my chat.json"), folder.path().join("notes.txt"));
    std::fs::write(&other, "milk").unwrap();
    let (save, clobber) = (format!("/save {}", saved.display()), format!("/save {}", other.display()));
    let lines = [
        "/sytem a",
        "/set top-p 2",
        "/set size 1",
        &clobber,
        "/set max_tokens 3",
        STORY,
        &save,
        "/system Be brief.",
        "//x",
        &save,
    ];
    let finished = on_cpu("chat").feed((lines.join("\n") + "\n").as_bytes()).exits(0);
    let count = |text| finished.stderr.matches(text).count();
    assert_eq!((count("error:"), count("reply:"), count("reply: 3 tokens")), (4, 2, 2), "{finished:#?}");
    let messages: Vec<redraft::Message> = serde_json::from_slice(&std::fs::read(saved).unwrap()).unwrap();
    let texts: Vec<&str> = messages.iter().map(|message| &*message.content).collect();
    assert!(texts[..2] == ["Be brief.", STORY] && OPENING.starts_with(texts[2]) && texts[3] == "/x", "{texts:?}");
    assert_eq!(std::fs::read_to_string(other).unwrap(), "milk");
}

#[test]
fn a_chat_goes_on_from_a_file_and_a_cache_folder() {
    let folder = tempfile::tempdir().unwrap();
    let chat = |lines: &str| {
        let mut command = on_cpu("chat --cache-dir cache --temperature 0");
        command.current_dir(&folder).feed(lines.as_bytes()).exits(0)
    };
    chat(&format!("/system Be brief.\n{STORY}\n/save first.json\nWhy?\n/save whole.json\n"));
    std::fs::write(folder.path().join("notes.txt"), "milk").unwrap();
    let second = chat("/system Else.\n/load first.json\n/load notes.txt\n/load gone\n/load\nWhy?\n/save again.json\n");
    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    assert_eq!(read("again.json"), read("whole.json"));
    for text in ["loaded 3 messages", "notes.txt is no conversation", "cannot read gone", "needs the name", " cached)"]
    {
        assert!(second.stderr.contains(text), "{text}: {second:#?}");
    }
}

#[test]
fn a_full_context_does_not_end_a_chat() {
    let finished = on_cpu("chat --context 40").feed(format!("{STORY}\n{STORY}\n/clear\n{STORY}\n").as_bytes()).exits(0);
    assert_eq!((finished.stdout.matches(OPENING).count(), finished.stderr.matches("error:").count()), (2, 1));
}

#[test]
fn ctrl_c_stops_the_reply_and_not_the_chat() {
    let mut child = on_cpu("chat --draft 0 --ignore-eos --context 100000").spawn().unwrap();
    let (mut stdin, mut stdout) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
    let mut stderr = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    writeln!(stdin, "{STORY}").unwrap();
    stdout.read_exact(&mut [0; 20]).unwrap();
    assert!(Command::new("kill").args(["-INT", &child.id().to_string()]).status().unwrap().success());
    assert!(stderr.any(|line| line == "stopped"));
    writeln!(stdin, "/help").unwrap();
    assert!(stderr.any(|line| line.contains("/clear")));
    drop(stdin);
    assert!(child.wait().unwrap().success());
}
