//! Engines, and the calls that wait for a whole answer.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use redraft::{Engine, EngineBuilder, EngineOptions, Request, testing};

use crate::boundary::{answer, free, given};
use crate::error::{Failure, RedraftError};
use crate::strings::{json, read};

/// A loaded model that serves requests, as many at once as it has slots.
pub struct RedraftEngine(Engine);

/// # Safety
///
/// As for [`read`].
unsafe fn build(builder: EngineBuilder, options: *const c_char) -> Result<Option<Box<RedraftEngine>>, Failure> {
    // SAFETY: the caller vouches for it.
    let options = if options.is_null() { "{}" } else { unsafe { read(options, "options") }? };
    Ok(Some(Box::new(RedraftEngine(builder.options(EngineOptions::from_json(options)?).build()?))))
}

/// The two parameters of every call that runs a request.
///
/// # Safety
///
/// As for [`read`].
pub unsafe fn call(engine: Option<&RedraftEngine>, request: *const c_char) -> Result<(&Engine, Request), Failure> {
    // SAFETY: the caller vouches for it.
    Ok((&given(engine, "engine")?.0, Request::from_json(unsafe { read(request, "request") }?)?))
}

/// Loads a GGUF file, a Hugging Face folder or "hf:OWNER/REPO". `options` is NULL, or JSON such as
/// {"drafter": "auto", "slots": 4}.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn redraft_engine_new(
    model: *const c_char,
    options: *const c_char,
    engine: Option<&mut MaybeUninit<Option<Box<RedraftEngine>>>>,
) -> *mut RedraftError {
    // SAFETY: by the header's rules, each string is null or valid.
    answer(engine, "engine", || unsafe { build(Engine::builder(read(model, "model")?), options) })
}

/// Loads the built-in toy model and its drafter, for tests. `options` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn redraft_engine_demo(
    options: *const c_char,
    engine: Option<&mut MaybeUninit<Option<Box<RedraftEngine>>>>,
) -> *mut RedraftError {
    // SAFETY: by the header's rules, the string is null or valid.
    answer(engine, "engine", || unsafe { build(Engine::demo(), options) })
}

/// Gives up an engine. Its streams go on, and its memory is freed with the last of them.
#[unsafe(no_mangle)]
pub extern "C" fn redraft_engine_free(engine: Option<Box<RedraftEngine>>) {
    free(engine);
}

/// Says in JSON what is loaded, and where. A user should be shown its `notes`.
#[unsafe(no_mangle)]
pub extern "C" fn redraft_engine_info(
    engine: Option<&RedraftEngine>,
    info: Option<&mut MaybeUninit<*mut c_char>>,
) -> *mut RedraftError {
    answer(info, "info", || Ok(json(given(engine, "engine")?.0.info())))
}

/// Says in JSON how many replies are `active` and `queued`. It fails if the engine takes no requests.
#[unsafe(no_mangle)]
pub extern "C" fn redraft_engine_status(
    engine: Option<&RedraftEngine>,
    status: Option<&mut MaybeUninit<*mut c_char>>,
) -> *mut RedraftError {
    answer(status, "status", || {
        let RedraftEngine(engine) = given(engine, "engine")?;
        engine.health()?;
        Ok(json(&engine.status()))
    })
}

/// Generates a whole reply, in JSON. `request` is JSON such as
/// {"chat": [{"role": "user", "content": "Hello"}], "max_tokens": 99}.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn redraft_generate(
    engine: Option<&RedraftEngine>,
    request: *const c_char,
    reply: Option<&mut MaybeUninit<*mut c_char>>,
) -> *mut RedraftError {
    answer(reply, "reply", || {
        // SAFETY: by the header's rules, the string is null or valid.
        let (engine, request) = unsafe { call(engine, request) }?;
        Ok(json(&engine.generate(request)?))
    })
}

/// Runs a request plain and drafted, compares the bits of every logit, and gives the `plain` and `drafted` replies in
/// JSON. The error is a "mismatch" if they differ, and also if nothing was drafted or rolled back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn redraft_check_drafted_equals_plain(
    engine: Option<&RedraftEngine>,
    request: *const c_char,
    comparison: Option<&mut MaybeUninit<*mut c_char>>,
) -> *mut RedraftError {
    answer(comparison, "comparison", || {
        // SAFETY: by the header's rules, the string is null or valid.
        let (engine, request) = unsafe { call(engine, request) }?;
        Ok(json(&testing::check(engine, request, |_, _| {})?))
    })
}
