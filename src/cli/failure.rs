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
    pub fn message(&self) -> Option<&str> {
        match self {
            Self::Failed(message) | Self::Usage(message) => Some(message),
            Self::ClosedPipe => None,
        }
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
