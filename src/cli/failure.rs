//! How a command ends.

use std::process::ExitCode;

use console::style;
use redraft::ErrorKind;
use redraft::diagnostics::printable;
use serde_json::Value;

use super::terminal::{self, note};

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    Failed(String),
    Usage(String),
    /// Whoever read stdout has seen enough.
    ClosedPipe,
}

impl Failure {
    pub fn message(&self) -> Option<&str> {
        match self {
            Self::Failed(message) | Self::Usage(message) => Some(message),
            Self::ClosedPipe => None,
        }
    }

    /// Under `--json`, a failure too prints one object: `report` as far as it has come, and the error.
    pub fn with_json(self, json: bool, mut report: Value) -> Self {
        if let Some(message) = self.message().filter(|_| json) {
            report["error"] = message.into();
            // The first failure is the one to tell of.
            let _ = terminal::json(&report);
        }
        self
    }

    /// Tells the user, and gives the exit code.
    pub fn report(&self) -> ExitCode {
        let Some(message) = self.message() else { return ExitCode::SUCCESS };
        note!("{} {}", style("error:").red().bold().for_stderr(), printable(message));
        ExitCode::from(if matches!(self, Self::Usage(_)) { 2 } else { 1 })
    }
}

impl From<redraft::Error> for Failure {
    fn from(error: redraft::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput => Self::Usage(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}
