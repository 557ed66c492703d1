//! Waiting without the GIL, in a way that Ctrl-C ends.

use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::warnings;

/// How often a waiting thread lets Python handle its signals.
pub const PATIENCE: Duration = Duration::from_millis(50);
/// How long work that was given up gets to let go of a device, before the process may exit under it.
const GRACE: Duration = Duration::from_secs(1);
/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

/// Calls `attempt`, which waits for about [`PATIENCE`], until it has a result or a signal's handler raises.
pub fn until<T: Send>(py: Python, mut attempt: impl FnMut() -> Option<T> + Send) -> PyResult<T> {
    loop {
        warnings::log(py)?;
        match py.detach(&mut attempt) {
            Some(result) => return Ok(result),
            None => py.check_signals()?,
        }
    }
}

/// How work [`on_a_thread`] reports to its caller, and learns that it was given up. It may outlive the work.
pub struct Reporter<R> {
    latest: Mutex<Option<R>>,
    is_given_up: AtomicBool,
}

impl<R> Reporter<R> {
    /// The library's callbacks cannot return an error, so work that was given up ends by unwinding, without a message.
    pub fn report(&self, report: R) {
        if self.is_given_up.load(Relaxed) {
            resume_unwind(Box::new(()));
        }
        *self.latest.lock() = Some(report);
    }
}

/// Runs `work`, which cannot be waited for in slices, on a thread of its own. This one shows its latest report.
pub fn on_a_thread<T: Send + 'static, R: Send + 'static>(
    py: Python,
    work: impl FnOnce(Arc<Reporter<R>>) -> T + Send + 'static,
    mut show: impl FnMut(R) -> PyResult<()>,
) -> PyResult<T> {
    let reporter = Arc::new(Reporter { latest: Mutex::new(None), is_given_up: AtomicBool::new(false) });
    // Nothing is sent: the channel closes when the work returns or unwinds.
    let ((running, ended), its_reporter) = (channel::<()>(), reporter.clone());
    let thread = std::thread::Builder::new().name("redraft-call".into()).stack_size(STACK_BYTES).spawn(move || {
        let _running = running;
        work(its_reporter)
    })?;
    let ends_within = &mut move |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Disconnected);
    let mut follow = || loop {
        let ends_within = &mut *ends_within;
        let has_ended = py.detach(move || ends_within(PATIENCE));
        warnings::log(py)?;
        let latest = reporter.latest.lock().take();
        latest.map_or(Ok(()), &mut show)?;
        if has_ended {
            return Ok(());
        }
        py.check_signals()?;
    };
    if let Err(interruption) = follow() {
        reporter.is_given_up.store(true, Relaxed);
        py.detach(move || {
            ends_within(GRACE);
            // This may hold the work's result, such as an engine.
            drop(thread);
        });
        return Err(interruption);
    }
    Ok(py.detach(|| thread.join()).unwrap_or_else(|panic| resume_unwind(panic)))
}

/// [`on_a_thread`] for work that reports nothing.
pub fn quietly<T: Send + 'static>(py: Python, work: impl FnOnce() -> T + Send + 'static) -> PyResult<T> {
    on_a_thread(py, |_| work(), Ok)
}
