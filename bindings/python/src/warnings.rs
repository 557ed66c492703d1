//! Takes the library's warnings from `tracing` to Python's `logging`.

use std::fmt::{Debug, Write};

use parking_lot::Mutex;
use pyo3::prelude::*;
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;

/// More than this, with no call in between to log them, are dropped.
const MOST: usize = 256;

static WAITING: Mutex<Vec<String>> = Mutex::new(Vec::new());

struct Collector;

impl<S: Subscriber> Layer<S> for Collector {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, "{value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        let mut waiting = WAITING.lock();
        if waiting.len() < MOST {
            waiting.push(line);
        }
    }
}

/// Not at import, since the `redraft` command has a subscriber of its own.
pub fn collect() {
    // It fails only if it has been done before.
    let _ = tracing_subscriber::registry().with(Collector).with(LevelFilter::WARN).try_init();
}

pub fn log(py: Python) -> PyResult<()> {
    let waiting = std::mem::take(&mut *WAITING.lock());
    for line in waiting {
        py.import("logging")?.call_method1("getLogger", ("redraft",))?.call_method1("warning", (line,))?;
    }
    Ok(())
}
