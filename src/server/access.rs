//! What a request must pass before it is parsed: the key, and limits on size, time and number.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::{HeaderMap, StatusCode, header};
use futures_util::StreamExt;
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::ServerConfig;
use super::error::{ApiError, ApiResult};

/// Requests that are being received or tokenized, and so are not yet counted by the engine's queue.
const MAX_ARRIVING: usize = 256;
/// How many bodies of the largest size those requests may hold between them.
const MAX_FULL_BODIES: usize = 64;
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
const DISCARD_TIMEOUT: Duration = Duration::from_secs(5);
/// Tokenizing takes up to 300 bytes of memory for each byte of text. Bodies over this size take turns, in a lane of
/// their own so that they hold up no small ones.
const LARGE_BODY: usize = 256 << 10;
const SMALL_AT_ONCE: usize = 4;

/// The API key that a request came with, if the server has any.
#[derive(Clone, Default)]
pub(super) struct Caller(Option<String>);

impl Caller {
    pub fn identify(headers: &HeaderMap, config: &ServerConfig) -> ApiResult<Self> {
        let keys = || config.api_key.iter().chain(&config.api_keys);
        let authorization = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer =
            authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, given)| given);
        let mut given = bearer.into_iter().chain(headers.get("x-api-key").map(|value| value.as_bytes()));
        let key = given.find_map(|given| keys().find(|key| given.ct_eq(key.as_bytes()).into()));
        if key.is_none() && keys().next().is_some() {
            return Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", "the API key is missing or wrong"));
        }
        Ok(Self(key.cloned()))
    }

    /// The engine's salt for a client's. JSON gives each pair of key and salt a text of its own, even where several
    /// routers share an engine.
    pub fn cache_scope(&self, salt: Option<String>) -> Option<String> {
        (self.0.is_some() || salt.is_some()).then(|| json!([self.0, salt]).to_string())
    }
}

/// Reads the rest of a refused body for a while. A client that is still sending would otherwise see only a reset.
pub(super) fn discard(rest: BodyDataStream) {
    tokio::spawn(tokio::time::timeout(DISCARD_TIMEOUT, rest.all(|chunk| std::future::ready(chunk.is_ok()))));
}

fn crowded(rest: BodyDataStream, message: String) -> ApiError {
    discard(rest);
    ApiError::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", message)
}

pub(super) struct Intake {
    body_limit: usize,
    arriving: Semaphore,
    /// The bytes that their bodies may still take.
    room: Semaphore,
    /// Small and large bodies, and then the same with a grammar to compile, which so holds up no other request.
    lanes: [[Arc<Semaphore>; 2]; 2],
}

/// A request whose body is in, until the engine has it.
pub(super) struct Arrival<'a> {
    intake: &'a Intake,
    is_large: bool,
    _place: SemaphorePermit<'a>,
    _room: SemaphorePermit<'a>,
}

impl Arrival<'_> {
    /// Runs `work` in its turn, on a thread that may block.
    pub async fn run<T: Send + 'static>(
        &self,
        compiles: bool,
        work: impl FnOnce() -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let turn = self.intake.lanes[usize::from(compiles)][usize::from(self.is_large)].clone().acquire_owned().await;
        let work = tokio::task::spawn_blocking(move || {
            // The work goes on if the client leaves, so it holds the turn itself.
            let _turn = turn;
            work()
        });
        work.await.map_err(|_| ApiError::internal("the request could not be prepared"))?
    }
}

impl Intake {
    pub fn new(body_limit: usize) -> Self {
        let lanes = [(); 2].map(|()| [SMALL_AT_ONCE, 1].map(|width| Arc::new(Semaphore::new(width))));
        let room = Semaphore::new(body_limit.saturating_mul(MAX_FULL_BODIES).min(Semaphore::MAX_PERMITS));
        Self { body_limit, arriving: Semaphore::new(MAX_ARRIVING), room, lanes }
    }

    pub async fn take(&self, body: Body) -> ApiResult<(Arrival<'_>, Vec<u8>)> {
        let Ok(place) = self.arriving.try_acquire() else {
            return Err(crowded(body.into_data_stream(), format!("{MAX_ARRIVING} other requests are arriving")));
        };
        let (bytes, room) = tokio::time::timeout(BODY_TIMEOUT, self.receive(body)).await.map_err(|_| {
            let message = format!("the body did not arrive within {BODY_TIMEOUT:?}");
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
        })??;
        Ok((Arrival { intake: self, is_large: bytes.len() > LARGE_BODY, _place: place, _room: room }, bytes))
    }

    async fn receive(&self, body: Body) -> ApiResult<(Vec<u8>, SemaphorePermit<'_>)> {
        let announced = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        let mut room = self.room.try_acquire_many(0).expect("it is never closed");
        while announced.max(bytes.len()) <= self.body_limit {
            match chunks.next().await {
                Some(Ok(chunk)) => {
                    let Ok(more) = self.room.try_acquire_many(chunk.len().try_into().unwrap_or(u32::MAX)) else {
                        return Err(crowded(chunks, "too many large bodies are arriving".into()));
                    };
                    room.merge(more);
                    bytes.extend_from_slice(&chunk);
                }
                Some(Err(_)) => return Err(ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", "the body was cut")),
                None => return Ok((bytes, room)),
            }
        }
        discard(chunks);
        let message = format!("the body is over the limit of {} bytes", self.body_limit);
        Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message))
    }
}
