//! What a request must pass before it is parsed: the key, and limits on size, time and number.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::StreamExt;
use subtle::ConstantTimeEq;
use tokio::sync::Semaphore;

use super::error::{ApiError, ApiResult};

/// Requests that are being received or tokenized, and so are not yet counted by the engine's queue.
const MAX_ARRIVING: usize = 256;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);
/// Tokenizing takes up to 300 bytes of memory for each byte of text. Bodies over this size take turns, in a lane of
/// their own so that they hold up no small ones.
const LARGE_BODY: usize = 256 << 10;
const SMALL_AT_ONCE: usize = 4;

pub(super) fn check_key(headers: &HeaderMap, key: &str) -> ApiResult<()> {
    let given = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
    match given {
        Some((scheme, given)) if scheme.eq_ignore_ascii_case(b"bearer ") && given.ct_eq(key.as_bytes()).into() => {
            Ok(())
        }
        _ => Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is missing or wrong")),
    }
}

/// Reads the rest of a refused body for a while. A client that is still sending would otherwise see only a reset.
pub(super) fn discard(rest: BodyDataStream) {
    tokio::spawn(tokio::time::timeout(DISCARD_TIMEOUT, rest.all(|chunk| std::future::ready(chunk.is_ok()))));
}

pub(super) struct Intake {
    body_limit: usize,
    arriving: Semaphore,
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

impl Intake {
    pub fn new(body_limit: usize) -> Self {
        let lane = |width| Arc::new(Semaphore::new(width));
        Self { body_limit, arriving: Semaphore::new(MAX_ARRIVING), small: lane(SMALL_AT_ONCE), large: lane(1) }
    }

    /// Receives the body, and runs `prepare` on it on a thread that may block.
    pub async fn take<T: Send + 'static>(
        &self,
        body: Body,
        prepare: impl FnOnce(&[u8]) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let Ok(_place) = self.arriving.try_acquire() else {
            discard(body.into_data_stream());
            let message = format!("{MAX_ARRIVING} other requests are arriving");
            return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message));
        };
        let bytes = tokio::time::timeout(BODY_TIMEOUT, self.receive(body)).await.map_err(|_| {
            let message = format!("the body did not arrive within {BODY_TIMEOUT:?}");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
        })??;
        let turn = if bytes.len() > LARGE_BODY { &self.large } else { &self.small }.clone().acquire_owned().await;
        let work = tokio::task::spawn_blocking(move || {
            // The work goes on if the client leaves, so it holds the turn itself.
            let _turn = turn;
            prepare(&bytes)
        });
        work.await.map_err(|_| {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", "the request could not be prepared")
        })?
    }

    async fn receive(&self, body: Body) -> ApiResult<Vec<u8>> {
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        while announced.max(bytes.len()) <= self.body_limit {
            match chunks.next().await {
                Some(Ok(chunk)) => bytes.extend_from_slice(&chunk),
                Some(Err(_)) => return Err(ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", "the body was cut")),
                None => return Ok(bytes),
            }
        }
        discard(chunks);
        let message = format!("the body is over the limit of {} bytes", self.body_limit);
        Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
    }
}
