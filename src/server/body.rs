//! A request's body as JSON.

use std::borrow::Cow;

use axum::http::StatusCode;
use serde_json::{Map, Value};

use super::error::{ApiError, ApiResult};

/// Parsed, a value of two bytes takes over seventy. This is twice the longest published context, as token ids.
const MAX_VALUES: usize = 1 << 19;

pub(super) fn parse(body: &[u8]) -> ApiResult<Map<String, Value>> {
    let (body, values) = scan(body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(body));
    if values > MAX_VALUES {
        let message = format!("the body has over {MAX_VALUES} JSON values, which is the limit");
        return Err(ApiError::new(StatusCode::BAD_REQUEST, "too_many_values", message));
    }
    serde_json::from_slice(&body).map_err(|error| {
        ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", format!("the body is not a JSON object: {error}"))
    })
}

/// Counts the values, and replaces each lone surrogate with U+FFFD. JavaScript leaves one wherever it cuts a text in
/// the middle of a character, and `serde_json` takes none.
fn scan(body: &[u8]) -> (Cow<'_, [u8]>, usize) {
    let unit = |at: usize| {
        let digits = body.get(at..at + 6)?.strip_prefix(b"\\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut mended, mut values, mut in_string, mut at) = (Cow::Borrowed(body), 0, false, 0);
    while let Some(&byte) = body.get(at) {
        in_string ^= byte == b'"';
        values += usize::from(!in_string && matches!(byte, b',' | b'[' | b'{'));
        at += match (byte == b'\\').then(|| (unit(at), unit(at + 6))) {
            None => 1,
            Some((Some(0xd800..0xdc00), Some(0xdc00..0xe000))) => 12,
            Some((Some(0xd800..0xe000), _)) => {
                mended.to_mut()[at..at + 6].copy_from_slice(b"\\ufffd");
                6
            }
            Some(_) => 2,
        };
    }
    (mended, values)
}
