//! A drafter that is written in Python.

use std::panic::resume_unwind;
use std::sync::Arc;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

use crate::engine::Home;

/// The guesses of one round, which `Drafter.propose` adds to.
#[pyclass(module = "redraft")]
pub struct Draft(redraft::Draft);

#[pymethods]
impl Draft {
    /// An empty draft for `room` tokens of a vocabulary of this size, to test a drafter with.
    #[new]
    fn new(room: usize, vocabulary: usize) -> Self {
        Self(redraft::Draft::new(room, vocabulary))
    }

    /// The number of the request that these guesses are for.
    #[getter]
    fn request(&self) -> u64 {
        self.0.request()
    }

    /// How many more tokens are wanted in the chain.
    #[getter]
    fn room(&self) -> usize {
        self.0.room()
    }

    /// How many more tokens are wanted in branches. It is 0 in a round that verifies a chain.
    #[getter]
    fn branch_room(&self) -> usize {
        self.0.branch_room()
    }

    /// The chain of guesses so far.
    #[getter]
    fn tokens(&self) -> Vec<u32> {
        self.0.tokens().collect()
    }

    /// Adds a guess to the chain, with its chance of being right if those before it are.
    #[pyo3(signature = (token, confidence = 0.5))]
    fn push(&mut self, token: u32, confidence: f32) {
        self.0.push(token, confidence);
    }

    /// Offers another continuation of the context: its tokens, each with its confidence.
    fn branch(&mut self, guesses: Vec<(u32, f32)>) {
        self.0.branch(guesses);
    }
}

pub struct PythonDrafter {
    /// A weak reference. The garbage collector cannot see into an engine, and a drafter may well refer to its own.
    pub drafter: Py<PyAny>,
    pub home: Arc<Home>,
}

impl PythonDrafter {
    /// Runs `hook` with the method `name`, if the drafter has it. An exception becomes a quiet panic, upon which the
    /// engine warns and goes on without the drafter.
    fn call(&self, name: &str, hook: impl FnOnce(&Bound<PyAny>) -> PyResult<()>) {
        self.home.drafting_thread.get_or_init(|| std::thread::current().id());
        let failure = Python::try_attach(|py| {
            let method = self.drafter.bind(py).call0().and_then(|drafter| drafter.getattr_opt(name));
            let error = method.and_then(|method| method.as_ref().map_or(Ok(()), hook)).err()?;
            let traceback = error.traceback(py).and_then(|traceback| traceback.format().ok());
            Some(format!("{}{error}", traceback.unwrap_or_default()))
        });
        if let Some(failure) = failure.flatten() {
            resume_unwind(Box::new(failure));
        }
    }
}

impl redraft::Drafter for PythonDrafter {
    fn propose(&mut self, context: &[u32], draft: &mut redraft::Draft) {
        self.call("propose", |propose| {
            let lent = Bound::new(propose.py(), Draft(draft.clone()))?;
            if !propose.call1((context, &lent))?.is_none() {
                return Err(PyTypeError::new_err("`propose` must give its guesses to `draft.push`, and return None"));
            }
            draft.clone_from(&lent.try_borrow()?.0);
            Ok(())
        });
    }

    fn begin(&mut self, request: u64, prompt: &[u32]) {
        self.call("begin", |begin| begin.call1((request, prompt)).map(drop));
    }

    fn accept(&mut self, request: u64, tokens: &[u32], accepted: usize) {
        self.call("accept", |accept| accept.call1((request, tokens, accepted)).map(drop));
    }

    fn end(&mut self, request: u64) {
        self.call("end", |end| end.call1((request,)).map(drop));
    }
}
