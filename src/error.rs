//! The crate's one error type.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

/// The result of a fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A model or drafter is missing or damaged, or does not match its partner.
    Load,
    /// A model's or a drafter's files are of an architecture, a format or a tensor type that this release does not run.
    Unsupported,
    /// The hub cannot be reached, is failing, or a download broke off. Trying again later may succeed.
    Network,
    /// An option or a request is not valid.
    InvalidInput,
    /// The prompt does not fit the context.
    TooLong,
    /// The queue is full; the request may be tried again.
    Busy,
    /// There is no usable device of the kind asked for.
    NoDevice,
    /// The plan or an allocation does not fit the device.
    OutOfMemory,
    /// The device was lost or did not answer in time. The engine serves no further requests.
    DeviceLost,
    /// A worker on another machine cannot be reached, has refused, or was lost. A running engine keeps calling it, and
    /// serves again once it is back.
    Unreachable,
    /// The model gave a logit that is NaN or infinite.
    NonFinite,
    /// The engine has shut down.
    ShutDown,
    /// Drafted and plain decoding differed, or the comparison proved nothing.
    Mismatch,
    /// A fault in this crate or in the driver.
    Internal,
}

/// A failure, with whatever had been generated before it.
///
/// Its message is complete. Where a file could not be read or written, or the hub not be reached,
/// [`source`](std::error::Error::source) has the underlying error too, such as a [`std::io::Error`].
/// `serde` writes its `kind`, `message`, `tokens` and `text`.
///
/// ```
/// use redraft::{Engine, ErrorKind};
///
/// let error = Engine::builder("no-such-model.gguf").build().unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Load);
/// assert!(error.tokens().is_empty());
/// ```
#[derive(Clone, Debug, serde::Serialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    tokens: Vec<u32>,
    text: String,
    /// Nothing changes a cause, so a panic cannot leave one half-changed.
    #[serde(skip)]
    cause: Option<Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>>,
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.cause.as_ref()?.0)
    }
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), tokens: Vec::new(), text: String::new(), cause: None }
    }

    pub(crate) fn caused_by(self, cause: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self { cause: Some(Arc::new(AssertUnwindSafe(Box::new(cause)))), ..self }
    }

    /// Keeps the kind and the cause.
    pub(crate) fn reworded(self, reword: impl FnOnce(&str) -> String) -> Self {
        Self { message: reword(&self.message), ..self }
    }

    /// Puts `what` (a file, a tensor) in front of the message.
    pub(crate) fn context(self, what: impl std::fmt::Display) -> Self {
        self.reworded(|message| format!("{what}: {message}"))
    }

    pub(crate) fn with_output(self, tokens: Vec<u32>, text: String) -> Self {
        Self { tokens, text, ..self }
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The tokens generated before the failure. They are the ones a healthy run gives.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// The text generated before the failure.
    pub fn text(&self) -> &str {
        &self.text
    }
}

/// `error!(Kind, "format", ...)` makes an [`Error`].
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}

/// `ensure!(condition, Kind, "format", ...)` returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($kind, $($message)+));
        }
    };
}

pub(crate) use {ensure, error};
