//! The native half of the Python package, which passes the library's `serde` forms as JSON. `redraft/_native.pyi` has
//! its types.
//!
//! No thread that an engine waits for ever needs the GIL, except to call a drafter. So whatever may wait for an engine
//! lets go of the GIL first, and wake-ups and warnings are queued for Python's own threads to fetch.

mod drafter;
mod engine;
mod forms;
mod held;
mod stream;
mod waiting;
mod wakeups;
mod warnings;

#[pyo3::pymodule]
mod _native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::{drafter::Draft, engine::Engine, stream::Stream, wakeups::Wakeups};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Runs the `redraft` command, and gives its exit code.
    #[pyfunction]
    fn command(py: Python, arguments: Vec<OsString>) -> u8 {
        let commit = git_version::git_version!(args = ["--always", "--dirty", "--exclude=*"], fallback = "unknown");
        py.detach(|| redraft::cli::run(arguments, commit))
    }
}
