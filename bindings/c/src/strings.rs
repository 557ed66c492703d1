//! Strings on their way in and out.

use std::ffi::{CStr, CString, c_char};

use redraft::ErrorKind;
use serde::Serialize;

use crate::boundary::given;
use crate::error::Failure;

/// The parameter called `name`.
///
/// # Safety
///
/// `text` is null, or a string with a zero at its end that stays as it is for `'a`.
pub unsafe fn read<'a>(text: *const c_char, name: &str) -> Result<&'a str, Failure> {
    // SAFETY: it is not null here, and the caller vouches for the rest.
    let text = given((!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }), name)?;
    text.to_str().map_err(|cause| Failure::new(ErrorKind::InvalidInput, format!("`{name}` is not UTF-8: {cause}")))
}

/// A value's `serde` form, for [`redraft_string_free`].
pub fn json(value: &impl Serialize) -> *mut c_char {
    let json = serde_json::to_string(value).expect("the library's forms are JSON");
    CString::new(json).expect("JSON escapes a zero").into_raw()
}

/// Owns the strings of an event or an error.
#[derive(Default)]
pub struct RedraftStrings(Vec<Vec<u8>>);

impl RedraftStrings {
    /// A copy with a zero at its end, which lives as long as `self`. Unlike a `CString`, it may hold other zeros.
    pub(crate) fn keep(&mut self, text: &str) -> *const c_char {
        let bytes = [text.as_bytes(), &[0]].concat();
        let start = bytes.as_ptr().cast();
        self.0.push(bytes);
        start
    }
}

/// The library's version, such as "1.2.3". It is not to be freed.
#[unsafe(no_mangle)]
pub extern "C" fn redraft_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Frees JSON that a function has given as a `char *`. Its length must be as it was.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn redraft_string_free(string: *mut c_char) {
    if !string.is_null() {
        // SAFETY: every `char *` that C is given comes from `json`, and C gives it back once.
        drop(unsafe { CString::from_raw(string) });
    }
}
