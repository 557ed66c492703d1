//! An engine, from its loading to its end.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::thread::ThreadId;

use parking_lot::Mutex;
use pyo3::prelude::*;
use redraft::{EngineOptions, Request, testing};

use crate::drafter::PythonDrafter;
use crate::forms::{InvalidInputError, OrRaise, json};
use crate::held::Held;
use crate::stream::Stream;
use crate::waiting::{Reporter, on_a_thread, quietly};
use crate::wakeups::{Bell, Wakeups};
use crate::warnings;

/// What an engine shares with its streams and its drafter.
pub struct Home {
    pub bell: Bell,
    /// The engine's own thread, once it has called a drafter in Python.
    pub drafting_thread: OnceLock<ThreadId>,
}

impl Home {
    /// For a call that waits for the engine's thread.
    pub fn refuse_its_drafter(&self) -> PyResult<()> {
        if self.drafting_thread.get() == Some(&std::thread::current().id()) {
            return Err(InvalidInputError::new_err("a drafter cannot wait for the engine that is waiting for it"));
        }
        Ok(())
    }
}

/// Its options, requests and answers are JSON.
#[pyclass(frozen, module = "redraft._native")]
pub struct Engine {
    engine: Held<redraft::Engine>,
    home: Arc<Home>,
    wakeups: Mutex<Option<Wakeups>>,
}

impl Engine {
    /// Runs `work` without the GIL.
    fn with<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&redraft::Engine) -> redraft::Result<T> + Send,
    ) -> PyResult<T> {
        let engine = self.engine.get()?;
        py.detach(|| work(engine)).or_raise(py)
    }

    /// Like `with`, and Ctrl-C ends the wait: a request's first image may start a download.
    fn with_request<T: Send + 'static>(
        &self,
        py: Python,
        request: String,
        work: fn(&redraft::Engine, Request) -> redraft::Result<T>,
    ) -> PyResult<T> {
        let engine = self.engine.get()?.clone();
        quietly(py, move || work(&engine, Request::from_json(&request)?))?.or_raise(py)
    }
}

#[pymethods]
impl Engine {
    /// Without a model, it is the demo. `drafter` is a weak reference.
    #[new]
    fn new(
        py: Python,
        model: Option<PathBuf>,
        options: &str,
        drafter: Option<Py<PyAny>>,
        on_progress: Bound<PyAny>,
    ) -> PyResult<Self> {
        warnings::collect();
        let (bell, wakeups) = Bell::new();
        let home = Arc::new(Home { bell, drafting_thread: OnceLock::new() });
        let mut builder = model.map_or_else(redraft::Engine::demo, redraft::Engine::builder);
        builder = builder.options(EngineOptions::from_json(options).or_raise(py)?);
        if let Some(drafter) = drafter {
            builder = builder.custom_drafter(PythonDrafter { drafter, home: home.clone() });
        }
        let load = |reporter: Arc<Reporter<_>>| builder.on_progress(move |it| reporter.report(json(&it))).build();
        let show = |progress: String| on_progress.call1((progress,)).map(drop);
        let engine = Held::new(on_a_thread(py, load, show)?.or_raise(py)?);
        Ok(Self { engine, home, wakeups: Mutex::new(Some(wakeups)) })
    }

    fn stream(&self, py: Python, request: String) -> PyResult<Stream> {
        Ok(Stream::new(self.with_request(py, request, redraft::Engine::stream)?, self.home.clone()))
    }

    fn check_drafted_equals_plain(&self, py: Python, request: String) -> PyResult<String> {
        self.home.refuse_its_drafter()?;
        let engine = self.engine.get()?.clone();
        let check = move |reporter: Arc<Reporter<()>>| {
            testing::check(&engine, Request::from_json(&request)?, |_, _| reporter.report(()))
        };
        Ok(json(&on_a_thread(py, check, Ok)?.or_raise(py)?))
    }

    fn render(&self, py: Python, request: String) -> PyResult<String> {
        self.with_request(py, request, |engine, request| engine.render(&request))
    }

    fn tokenize(&self, py: Python, request: String) -> PyResult<Vec<u32>> {
        self.with_request(py, request, |engine, request| engine.tokenize(&request))
    }

    fn encode(&self, py: Python, text: &str) -> PyResult<Vec<u32>> {
        self.with(py, |engine| engine.encode(text))
    }

    fn decode(&self, py: Python, tokens: Vec<u32>) -> PyResult<String> {
        self.with(py, |engine| Ok(engine.decode(&tokens)))
    }

    fn sees_images(&self, py: Python) -> PyResult<bool> {
        self.with(py, |engine| Ok(engine.sees_images()))
    }

    fn info(&self, py: Python) -> PyResult<String> {
        self.with(py, |engine| Ok(json(engine.info())))
    }

    fn status(&self, py: Python) -> PyResult<String> {
        self.with(py, |engine| Ok(json(&engine.status())))
    }

    fn health(&self, py: Python) -> PyResult<()> {
        self.with(py, redraft::Engine::health)
    }

    /// Only the first caller gets them.
    fn take_wakeups(&self) -> Option<Wakeups> {
        self.wakeups.lock().take()
    }

    /// With `cancel`, running replies end at once.
    fn shutdown(&self, py: Python, cancel: bool) -> PyResult<()> {
        self.home.refuse_its_drafter()?;
        // The child of a fork has nothing to stop.
        let Ok(engine) = self.engine.get().cloned() else { return Ok(()) };
        quietly(py, move || {
            if cancel {
                engine.close_and_cancel();
            }
            engine.shutdown();
        })
    }
}
