//! Errors as C sees them.

use std::ffi::c_char;

use redraft::ErrorKind;
use serde_json::{Value, json};

use crate::boundary::free;
use crate::strings::RedraftStrings;

/// The `serde` form of a [`redraft::Error`], or the same for a failure at the boundary.
pub struct Failure(Value);

impl Failure {
    pub fn new(kind: ErrorKind, message: String) -> Self {
        Self(json!({"kind": kind, "message": message, "tokens": [], "text": ""}))
    }
}

impl From<redraft::Error> for Failure {
    fn from(error: redraft::Error) -> Self {
        Self(json!(error))
    }
}

/// Why a call failed. Only the library makes one, and it must not be changed.
#[repr(C)]
pub struct RedraftError {
    /// For a program to act on, such as "invalid_input", "too_long" or "busy".
    pub kind: *const c_char,
    /// For a person.
    pub message: *const c_char,
    /// An object with those two, and the `tokens` and `text` that had been generated.
    pub json: *const c_char,
    /// Private.
    strings: Box<RedraftStrings>,
}

impl RedraftError {
    pub(crate) fn new(Failure(form): Failure) -> *mut Self {
        let mut strings = Box::<RedraftStrings>::default();
        let [kind, message] = ["kind", "message"].map(|field| strings.keep(form[field].as_str().unwrap_or_default()));
        let json = strings.keep(&form.to_string());
        Box::into_raw(Box::new(Self { kind, message, json, strings }))
    }
}

/// Frees an error and its strings.
#[unsafe(no_mangle)]
pub extern "C" fn redraft_error_free(error: Option<Box<RedraftError>>) {
    free(error);
}
