//! A reply as it is produced.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redraft::{Canceller, Event, Stream};
use serde_json::Value;

use crate::boundary::{answer, free, given, guard};
use crate::engine::{RedraftEngine, call};
use crate::error::RedraftError;
use crate::strings::RedraftStrings;

/// A running request. Its events wait in memory until they are read.
pub struct RedraftStream {
    events: Mutex<Stream>,
    /// Outside the lock, which a reader holds while it waits.
    canceller: Canceller,
}

/// One item of a stream. Only the library makes one, and it must not be changed.
#[repr(C)]
pub struct RedraftEvent {
    /// "text", "reasoning", "token", "tool_call", "done" and others. Skip those that you do not know.
    pub kind: *const c_char,
    /// The piece of an event that is text: "text", "reasoning" or "tool_call_arguments". It is otherwise empty.
    pub text: *const c_char,
    /// The bytes in `text`, in which a model may have written a zero.
    pub text_length: usize,
    /// All that the event carries. For "done", that is the reply.
    pub json: *const c_char,
    /// Private.
    strings: Box<RedraftStrings>,
}

impl RedraftEvent {
    fn new(event: &Event) -> Box<Self> {
        // Through text, since a `Value` would give each f32 the digits of an f64.
        let form = serde_json::to_string(event).and_then(|json| serde_json::from_str(&json));
        let (kind, content) = match form.expect("an event is JSON") {
            Value::String(kind) => (kind, Value::Null),
            Value::Object(tagged) => tagged.into_iter().next().expect("an event has a tag"),
            other => unreachable!("{other} is no variant"),
        };
        let (mut strings, piece) = (Box::<RedraftStrings>::default(), content.as_str().unwrap_or_default());
        let [kind, text, json] = [&kind, piece, &content.to_string()].map(|text| strings.keep(text));
        Box::new(Self { kind, text, text_length: piece.len(), json, strings })
    }
}

/// Queues a request, as redraft_generate takes it, and returns without waiting for the reply.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn redraft_stream_new(
    engine: Option<&RedraftEngine>,
    request: *const c_char,
    stream: Option<&mut MaybeUninit<Option<Box<RedraftStream>>>>,
) -> *mut RedraftError {
    answer(stream, "stream", || {
        // SAFETY: by the header's rules, the string is null or valid.
        let (engine, request) = unsafe { call(engine, request) }?;
        let events = engine.stream(request)?;
        Ok(Some(Box::new(RedraftStream { canceller: events.canceller(), events: Mutex::new(events) })))
    })
}

/// Waits for the next event. After "done" or an error, the event is NULL.
#[unsafe(no_mangle)]
pub extern "C" fn redraft_stream_next(
    stream: Option<&RedraftStream>,
    event: Option<&mut MaybeUninit<Option<Box<RedraftEvent>>>>,
) -> *mut RedraftError {
    answer(event, "event", || {
        let event = given(stream, "stream")?.events.lock().next().transpose()?;
        Ok(event.as_ref().map(RedraftEvent::new))
    })
}

/// Says whether redraft_stream_next would return at once, and waits up to `milliseconds` for that.
#[unsafe(no_mangle)]
pub extern "C" fn redraft_stream_ready(
    stream: Option<&RedraftStream>,
    milliseconds: u32,
    ready: Option<&mut MaybeUninit<bool>>,
) -> *mut RedraftError {
    answer(ready, "ready", || {
        let deadline = Instant::now() + Duration::from_millis(milliseconds.into());
        // Another thread may hold the lock while it waits for an event.
        let events = given(stream, "stream")?.events.try_lock_until(deadline);
        Ok(events.is_some_and(|events| events.is_ready_within(deadline.saturating_duration_since(Instant::now()))))
    })
}

/// Returns at once. The stream then ends with "done" and the reply so far, whose `finish_reason` is "cancelled".
#[unsafe(no_mangle)]
pub extern "C" fn redraft_stream_cancel(stream: Option<&RedraftStream>) -> *mut RedraftError {
    guard(|| given(stream, "stream").map(|stream| stream.canceller.cancel()))
}

/// Frees a stream. If its reply is still running, that is cancelled.
#[unsafe(no_mangle)]
pub extern "C" fn redraft_stream_free(stream: Option<Box<RedraftStream>>) {
    free(stream);
}

/// Frees an event and its strings.
#[unsafe(no_mangle)]
pub extern "C" fn redraft_event_free(event: Option<Box<RedraftEvent>>) {
    free(event);
}
