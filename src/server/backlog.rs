//! Bounds the bytes that wait for clients who read slowly, or not at all.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use axum::body::Bytes;
use axum::http::StatusCode;

use super::error::{ApiError, ApiResult};

/// What one response may always have waiting, so that slow readers keep no ordinary reply from anyone.
const ALLOWANCE: usize = 1 << 20;

/// One response's share of what is waiting.
pub(super) struct Backlog {
    limit: usize,
    all: Arc<AtomicUsize>,
    own: Arc<AtomicUsize>,
}

/// Counts for as long as the connection holds it.
struct Waiting {
    bytes: Vec<u8>,
    counters: [Arc<AtomicUsize>; 2],
}

impl Backlog {
    pub fn new(limit: usize, all: Arc<AtomicUsize>) -> Self {
        Self { limit, all, own: Arc::default() }
    }

    /// How many more bytes may wait.
    pub fn room(&self) -> usize {
        self.limit.saturating_sub(self.all.load(Relaxed)).max(ALLOWANCE.saturating_sub(self.own.load(Relaxed)))
    }

    pub fn refusal(&self) -> ApiError {
        let message =
            format!("the reply does not fit the {} bytes that may wait to be read, by all clients", self.limit);
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "too_much_unread", message)
    }

    pub fn hold(&self, bytes: Vec<u8>) -> ApiResult<Bytes> {
        if bytes.len() > self.room() { Err(self.refusal()) } else { Ok(self.hold_anyway(bytes)) }
    }

    pub fn hold_anyway(&self, mut bytes: Vec<u8>) -> Bytes {
        bytes.shrink_to_fit();
        let counters = [self.all.clone(), self.own.clone()];
        for counter in &counters {
            counter.fetch_add(bytes.len(), Relaxed);
        }
        Bytes::from_owner(Waiting { bytes, counters })
    }
}

impl AsRef<[u8]> for Waiting {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        for counter in &self.counters {
            counter.fetch_sub(self.bytes.len(), Relaxed);
        }
    }
}

/// Takes at most so many bytes.
pub(super) struct Bounded(pub Vec<u8>, pub usize);

impl std::io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        if self.0.len() + bytes.len() > self.1 {
            return Err(std::io::ErrorKind::StorageFull.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
