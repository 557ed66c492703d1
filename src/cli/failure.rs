//! How a command ends.

use redraft::ErrorKind;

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
}

impl From<redraft::Error> for Failure {
    fn from(error: redraft::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidInput => Self::Usage(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}
