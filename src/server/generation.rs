//! One request that the engine has taken: its events as an HTTP response, its metrics and its log line.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::error::ApiError;
use super::metrics::Metrics;
use super::response::{Responder, finish_reason};
use crate::{AsyncStream, Event, Result};

/// A client that leaves drops this, and with it the engine's stream.
pub(super) struct Generation {
    events: AsyncStream,
    responder: Responder,
    metrics: Arc<Metrics>,
    arrived: Instant,
    /// The prompt's tokens, and how many of them were cached. Known once the request has a slot.
    prompt: Option<(usize, usize)>,
    generated: usize,
    outcome: &'static str,
}

impl Generation {
    pub fn new(events: AsyncStream, responder: Responder, metrics: Arc<Metrics>, arrived: Instant) -> Self {
        Self { events, responder, metrics, arrived, prompt: None, generated: 0, outcome: "cancelled" }
    }

    pub async fn respond(self, keep_alive: Duration) -> Response {
        if self.responder.delivery.stream { self.streamed(keep_alive) } else { self.whole().await }
    }

    async fn whole(mut self) -> Response {
        loop {
            match self.events.next_event().await.map(|event| self.observe(event)) {
                Some(Ok(Event::Done(reply))) => return Json(self.responder.whole(*reply)).into_response(),
                Some(Err(error)) => return error.into_response(),
                Some(Ok(_)) => {}
                None => unreachable!("a stream ends with a reply or an error"),
            }
        }
    }

    /// Every event is one line of JSON, in which a model's line breaks are escaped. A failure gets no `[DONE]`.
    fn streamed(mut self, keep_alive: Duration) -> Response {
        let opening = self.responder.opening().map(|chunk| chunk.to_string());
        let rest = stream::unfold(self, async |mut this| {
            let event = this.events.next_event().await?;
            let lines: Vec<String> = match this.observe(event) {
                Ok(event) => {
                    let done = matches!(event, Event::Done(_)).then(|| "[DONE]".into());
                    this.responder.chunks(event).iter().map(ToString::to_string).chain(done).collect()
                }
                Err(error) => vec![error.json().to_string()],
            };
            Some((stream::iter(lines), this))
        });
        let lines = stream::iter(opening).chain(rest.flatten());
        let events = Sse::new(lines.map(|line| Ok::<_, Infallible>(sse::Event::default().data(line))));
        // The header keeps nginx from collecting the stream.
        ([("x-accel-buffering", "no")], events.keep_alive(KeepAlive::new().interval(keep_alive))).into_response()
    }

    fn observe(&mut self, event: Result<Event>) -> Result<Event, ApiError> {
        let metrics = &self.metrics;
        match &event {
            &Ok(Event::Prefill { done: cached, total }) if self.prompt.is_none() => {
                self.prompt = Some((total, cached));
                metrics.prompt_tokens.inc_by(total as u64);
                metrics.cached_tokens.inc_by(cached as u64);
                metrics.cache_hits.inc_by((cached > 0).into());
            }
            Ok(Event::Token(_)) => {
                if self.generated == 0 {
                    metrics.first_token_seconds.observe(self.arrived.elapsed().as_secs_f64());
                }
                self.generated += 1;
                metrics.generated_tokens.inc();
            }
            Ok(Event::Done(reply)) => {
                self.outcome = finish_reason(reply);
                metrics.drafted_tokens.inc_by(reply.stats.drafted() as u64);
                metrics.accepted_tokens.inc_by(reply.stats.accepted() as u64);
            }
            Ok(_) => {}
            Err(error) => {
                self.outcome = "error";
                tracing::error!(id = %self.responder.id, cause = ?error.to_string(), "generation failed");
            }
        }
        Ok(event?)
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        let (elapsed, (prompt, cached)) = (self.arrived.elapsed(), self.prompt.unwrap_or_default());
        self.metrics.request_seconds.observe(elapsed.as_secs_f64());
        self.metrics.count_request(self.outcome);
        let (id, ms) = (&self.responder.id, elapsed.as_millis());
        tracing::info!(%id, outcome = %self.outcome, prompt, cached, generated = self.generated, ms, "request ended");
    }
}
