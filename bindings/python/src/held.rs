//! Holding something that keeps an engine's thread running, within the lifetime of a Python object.

use pyo3::prelude::*;

use crate::forms::InvalidInputError;

/// Dropping the last such value waits for the engine's thread. This makes sure that the thread can end.
pub struct Held<T: Send> {
    value: Option<T>,
    process: u32,
}

impl<T: Send> Held<T> {
    pub fn new(value: T) -> Self {
        Self { value: Some(value), process: std::process::id() }
    }

    /// The child of a fork has none of the engine's threads, and would wait for them for ever.
    pub fn get(&self) -> PyResult<&T> {
        let message = "an engine does not survive a fork; make it in the process that uses it";
        self.value.as_ref().filter(|_| self.is_at_home()).ok_or_else(|| InvalidInputError::new_err(message))
    }

    pub fn is_at_home(&self) -> bool {
        self.process == std::process::id()
    }
}

impl<T: Send> Drop for Held<T> {
    fn drop(&mut self) {
        let value = self.value.take();
        // SAFETY: Python documents that this may be called at any time, from any thread.
        let is_exiting = unsafe { pyo3::ffi::Py_IsInitialized() } == 0;
        if is_exiting || !self.is_at_home() {
            // The thread is gone, or a drafter on it may wait for a GIL that is never given out again.
            std::mem::forget(value);
        } else {
            Python::attach(|py| py.detach(|| drop(value)));
        }
    }
}
