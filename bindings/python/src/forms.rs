//! Values and errors on their way to Python.

use pyo3::prelude::*;
use serde::Serialize;

pyo3::import_exception!(redraft._errors, InvalidInputError);

pub fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the library's forms are JSON")
}

/// Turns the library's error into the exception of its kind.
pub trait OrRaise<T> {
    fn or_raise(self, py: Python) -> PyResult<T>;
}

impl<T> OrRaise<T> for redraft::Result<T> {
    fn or_raise(self, py: Python) -> PyResult<T> {
        self.or_else(|error| {
            Err(PyErr::from_value(py.import("redraft._errors")?.call_method1("from_json", (json(&error),))?))
        })
    }
}
