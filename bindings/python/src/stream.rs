//! A reply as it is produced.

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use parking_lot::Mutex;
use pyo3::prelude::*;
use redraft::{Canceller, Event};

use crate::engine::Home;
use crate::forms::{OrRaise, json};
use crate::held::Held;
use crate::waiting::{PATIENCE, until};
use crate::warnings;

/// Its events are JSON. After the last, or after an error, they are `null`.
#[pyclass(frozen, module = "redraft._native")]
pub struct Stream {
    /// It is locked only without the GIL.
    events: Held<Mutex<redraft::Stream>>,
    canceller: Canceller,
    home: Arc<Home>,
}

impl Stream {
    pub fn new(events: redraft::Stream, home: Arc<Home>) -> Self {
        Self { canceller: events.canceller(), events: Held::new(Mutex::new(events)), home }
    }
}

type Item = Option<redraft::Result<Event>>;

fn is_wanted(item: &Item, only_last: bool) -> bool {
    !only_last || !matches!(item, Some(Ok(event)) if !matches!(event, Event::Done(_)))
}

fn deliver(py: Python, item: Item) -> PyResult<String> {
    warnings::log(py)?;
    Ok(json(&item.transpose().or_raise(py)?))
}

#[pymethods]
impl Stream {
    /// Waits for the next event, or with `only_last` for the last.
    fn next(&self, py: Python, only_last: bool) -> PyResult<String> {
        let events = self.events.get()?;
        self.home.refuse_its_drafter()?;
        let item = until(py, || {
            let (mut events, began) = (events.lock(), Instant::now());
            while events.is_ready_within(PATIENCE.checked_sub(began.elapsed())?) {
                let item = events.next();
                if is_wanted(&item, only_last) {
                    return Some(item);
                }
            }
            None
        });
        deliver(py, item?)
    }

    /// Like `next`, but where that would wait it gives `None`, and `wake` is among the engine's wake-ups later.
    fn poll(&self, py: Python, only_last: bool, wake: Py<PyAny>) -> PyResult<Option<String>> {
        self.home.refuse_its_drafter()?;
        let (events, waker) = (self.events.get()?, self.home.bell.waker(wake));
        let item = py.detach(|| {
            let mut events = events.lock();
            loop {
                match events.poll_event(&waker) {
                    Poll::Ready(item) if is_wanted(&item, only_last) => return Some(item),
                    Poll::Ready(_) => {}
                    Poll::Pending => return None,
                }
            }
        });
        item.map(|item| deliver(py, item)).transpose()
    }

    fn cancel(&self, py: Python) {
        if self.events.is_at_home() {
            py.detach(|| self.canceller.cancel());
        }
    }
}
