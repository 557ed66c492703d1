//! Wakes Python's tasks, without the engine's thread taking the GIL.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::task::{Wake, Waker};

use parking_lot::Mutex;
use pyo3::prelude::*;

/// A blocking iterator over the callbacks that are due. It ends when its engine and that engine's streams are gone.
#[pyclass(frozen, module = "redraft._native")]
pub struct Wakeups(Mutex<Receiver<Py<PyAny>>>);

#[pymethods]
impl Wakeups {
    fn __iter__(this: Bound<Self>) -> Bound<Self> {
        this
    }

    fn __next__(&self, py: Python) -> Option<Py<PyAny>> {
        py.detach(|| self.0.lock().recv().ok())
    }
}

/// The other end of [`Wakeups`].
#[derive(Clone)]
pub struct Bell(Sender<Py<PyAny>>);

impl Bell {
    pub fn new() -> (Self, Wakeups) {
        let (sender, receiver) = channel();
        (Self(sender), Wakeups(Mutex::new(receiver)))
    }

    /// A waker that makes `callback` due, once.
    pub fn waker(&self, callback: Py<PyAny>) -> Waker {
        Arc::new(Alarm { bell: self.clone(), callback: Mutex::new(Some(callback)) }).into()
    }
}

struct Alarm {
    bell: Bell,
    callback: Mutex<Option<Py<PyAny>>>,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        if let Some(callback) = self.callback.lock().take() {
            // Without a listener there is no task to wake.
            let _ = self.bell.0.send(callback);
        }
    }
}
