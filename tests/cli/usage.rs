//! Help, completions, and the messages for what cannot be done.

use crate::{Run, on_cpu, redraft};

#[test]
fn help() {
    let commands = [
        "",
        "generate",
        "chat",
        "serve",
        "worker",
        "verify",
        "bench",
        "inspect",
        "quantize",
        "pull",
        "list",
        "rm",
        "devices",
        "doctor",
        "completions",
    ];
    let page =
        |command| format!("$ redraft {command} --help\n{}", redraft(command).arg("--help").run().exits(0).stdout);
    insta::assert_snapshot!(commands.map(page).join("\n"));
}

#[test]
fn completions_know_the_options() {
    for shell in ["bash", "zsh", "fish", "powershell", "elvish"] {
        let script = redraft("completions").arg(shell).run().exits(0).stdout;
        assert!(script.contains("show-drafts") && script.contains("doctor"), "{shell}");
    }
}

#[test]
fn errors_name_the_cause() {
    let cases = [
        (2, "generate"),
        (2, "generate hello -n 0"),
        (2, "generate hello --draft many"),
        (2, "generate hello --rollback undo"),
        (2, "generate hello --temperature -1"),
        (2, "generate hello --top-p nan"),
        (2, "generate hello --prompt-ids 1,2"),
        (2, "generate --prompt-ids 1,99999"),
        (2, "generate hello --device 0"),
        (2, "verify --draft 0"),
        (2, "verify -d none"),
        (2, "bench --vocab 32768"),
        (2, "bench --only steps --rows 65"),
        (2, "bench --only drafts -d none"),
        (2, "serve --port 0 --slots 65"),
        (1, "generate hello -m no-such-model.gguf"),
        (1, "generate hello -m fixtures/pair/dflash"),
        (1, "generate hello -m fixtures/models/hybrid -d fixtures/pair/dflash"),
        (1, "generate hello --context 4"),
        (1, "generate hello --dump-logits no-such-folder/logits"),
        (1, "verify -n 1"),
    ];
    let no_folder = std::fs::File::open("no-such-folder/logits").unwrap_err().to_string();
    let case = |(code, arguments)| {
        let finished = on_cpu(arguments).run().exits(code);
        let message = finished.error().split("\n\n").next().unwrap().replace(&no_folder, "[the system's words]");
        format!("$ redraft {arguments}\n{message}\n")
    };
    insta::assert_snapshot!(cases.map(case).join("\n"));
}
