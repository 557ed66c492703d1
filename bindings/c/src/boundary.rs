//! What every function does at the boundary: it checks pointers, and turns failures and panics into errors.

use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

use redraft::ErrorKind;

use crate::error::{Failure, RedraftError};

/// Where C wants a result. It may be null, and need not be initialised.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

/// Runs `work`, and gives its failure or its panic as an error.
pub fn guard(work: impl FnOnce() -> Result<(), Failure>) -> *mut RedraftError {
    let outcome = catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Failure::new(ErrorKind::Internal, format!("a fault in Redraft: {}", message.unwrap_or("no message"))))
    });
    outcome.err().map_or(std::ptr::null_mut(), RedraftError::new)
}

/// Like [`guard`], for work with a result. `out`, the parameter called `name`, is left null or false by a failure.
pub fn answer<T: Default>(out: Out<T>, name: &str, work: impl FnOnce() -> Result<T, Failure>) -> *mut RedraftError {
    guard(|| {
        let out = given(out, name)?.write(T::default());
        *out = work()?;
        Ok(())
    })
}

/// The parameter called `name`, unless it is null.
pub fn given<T>(pointer: Option<T>, name: &str) -> Result<T, Failure> {
    pointer.ok_or_else(|| Failure::new(ErrorKind::InvalidInput, format!("`{name}` is a null pointer")))
}

/// Drops what C has given back. A function that frees has no way to report a panic, beyond its message on stderr.
pub fn free<T>(owned: T) {
    let _ = catch_unwind(AssertUnwindSafe(|| drop(owned)));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::strings::read;

    #[test]
    fn a_panic_becomes_an_error() {
        let mut result = MaybeUninit::new(true);
        let error = answer(Some(&mut result), "result", || panic!("on cue"));
        // SAFETY: the result was initialised, and an error is a box that holds valid strings.
        unsafe {
            let error = Box::from_raw(error);
            assert!(!result.assume_init());
            assert_eq!(read(error.kind, "").ok(), Some("internal"));
            assert_eq!(read(error.message, "").ok(), Some("a fault in Redraft: on cue"));
        }
    }

    #[test]
    fn a_panic_while_freeing_goes_no_further() {
        struct Faulty;
        impl Drop for Faulty {
            fn drop(&mut self) {
                panic!("on cue");
            }
        }
        free(Faulty);
    }
}
