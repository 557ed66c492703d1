//! The `redraft` binary, run as a user runs it.

mod commands;
mod cpu_paths;
mod devices;
mod first_contact;
#[path = "../../fixtures/mod.rs"]
mod fixtures;
mod generate;
mod hub;
mod images;
mod public_api;
mod quantize;
mod search;
// The terminal's tests need util-linux's `script`.
#[cfg(target_os = "linux")]
mod terminal;
mod usage;

use std::ffi::OsString;
use std::io::Write;
use std::process::{Command, Stdio};

use serde_json::Value;

const STORY: &str = "Tell a story about Ada the fox in the forest.";
const OPENING: &str = "Ada the fox lived in the forest.";
const BINARY: &str = env!("CARGO_BIN_EXE_redraft");

/// The binary with these arguments, which are split at spaces, and with all three streams piped.
fn redraft(arguments: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments.split_whitespace().map(argument)).current_dir(env!("CARGO_MANIFEST_DIR"));
    for variable in ["NO_COLOR", "CLICOLOR_FORCE", "REDRAFT_API_KEY", "REDRAFT_API_KEYS"] {
        command.env_remove(variable);
    }
    command.env("REDRAFT_QUANTIZED_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/quantized"));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// A random model is named by its recipe's folder, and given as the folder that is made from it.
fn argument(word: &str) -> OsString {
    match word.strip_prefix("fixtures/") {
        Some(name) if name.starts_with("models/") => fixtures::fixture(name).into(),
        _ => word.into(),
    }
}

/// Tests run side by side, so each keeps to one thread.
fn on_cpu(arguments: &str) -> Command {
    redraft(&format!("{arguments} --backend cpu --threads 1"))
}

#[derive(Debug)]
struct Finished {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

trait Run {
    fn feed(&mut self, input: &[u8]) -> Finished;

    fn run(&mut self) -> Finished {
        self.feed(b"")
    }
}

impl Run for Command {
    fn feed(&mut self, input: &[u8]) -> Finished {
        let mut child = self.spawn().unwrap();
        // A command that refuses its arguments does not read its input.
        let _ = child.stdin.take().unwrap().write_all(input);
        let output = child.wait_with_output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Finished { code: output.status.code(), stdout, stderr }
    }
}

impl Finished {
    #[track_caller]
    fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        self
    }

    /// All of stdout, as one object.
    #[track_caller]
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    /// The message, without the remarks before it.
    fn error(&self) -> &str {
        self.stderr[self.stderr.find("error:").unwrap_or(0)..].trim_end()
    }
}

/// The fields of a JSON value and their types, for values that change from run to run.
fn outline(value: &Value) -> String {
    fn types(value: &Value) -> Value {
        match value {
            Value::Null => Value::Null,
            Value::Bool(_) => "boolean".into(),
            Value::Number(_) => "number".into(),
            Value::String(_) => "string".into(),
            Value::Array(items) => items.iter().take(1).map(types).collect(),
            Value::Object(fields) => fields.iter().map(|(name, value)| (name.clone(), types(value))).collect(),
        }
    }
    format!("{:#}", types(value))
}
