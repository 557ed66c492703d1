//! How a command ends.

use std::process::ExitCode;

use console::style;
use redraft::ErrorKind;
use redraft::diagnostics::printable;

use super::terminal::note;

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub enum Failure {
    Failed(String),
    Usage(String),
    /// Whoever read stdout has seen enough.
    ClosedPipe,
}

impl Failure {
    /// Tells the user, and gives the exit code.
    pub fn report(&self) -> ExitCode {
        let (message, code) = match self {
            Self::Failed(message) => (message, 1),
            Self::Usage(message) => (message, 2),
            Self::ClosedPipe => return ExitCode::SUCCESS,
        };
        note!("{} {}", style("error:").red().bold().for_stderr(), printable(message));
        ExitCode::from(code)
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
