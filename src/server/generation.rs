//! One call that the engine has taken: its events as an HTTP response, its metrics and its log line.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, SelectAll};
use futures_util::{Stream, StreamExt, future};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::task::{spawn_blocking, yield_now};

use super::backlog::{Backlog, Bounded};
use super::call::{Frames, Writer};
use super::error::{ApiError, ApiResult};
use super::metrics::Metrics;
use super::openai::finish_reason;
use crate::{Event, FinishReason, Reply, Result};

const ABANDONED_CALL: &str = "a tool call that was being streamed turned out unfinished or malformed, and must not be run; try again, or unstreamed";
/// The most events that are written before other connections get their turn.
const EVENTS_AT_ONCE: usize = 16;
/// Proxies give up on a response that has no status after a minute or so.
const LONGEST_WAIT_FOR_PROMPT: Duration = Duration::from_secs(30);

type Events = std::pin::Pin<Box<dyn Stream<Item = (usize, Result<Event>)> + Send>>;

/// A client that leaves drops this, and with it the engine's streams.
pub(super) struct Generation {
    events: SelectAll<Events>,
    /// Those that came before the stream began.
    early: Vec<(usize, Result<Event>)>,
    writer: Box<dyn Writer>,
    backlog: Backlog,
    record: Record,
}

/// What the metrics and the log say of a call.
struct Record {
    id: String,
    metrics: Arc<Metrics>,
    arrived: Instant,
    /// For each reply, whether it has had a slot.
    is_seated: Vec<bool>,
    unfinished: usize,
    prompt: usize,
    cached: usize,
    generated: usize,
    outcome: &'static str,
}

impl Generation {
    pub fn new(
        streams: Vec<crate::Stream>,
        writer: Box<dyn Writer>,
        backlog: Backlog,
        (metrics, arrived): (Arc<Metrics>, Instant),
    ) -> Self {
        let (id, is_seated, unfinished) = (writer.id().into(), vec![false; streams.len()], streams.len());
        let record = Record {
            id,
            metrics,
            arrived,
            is_seated,
            unfinished,
            prompt: 0,
            cached: 0,
            generated: 0,
            outcome: "cancelled",
        };
        let number = |(index, stream): (usize, crate::Stream)| stream.into_async().map(move |it| (index, it)).boxed();
        let events = stream::select_all(streams.into_iter().enumerate().map(number));
        Self { events, early: Vec::new(), writer, backlog, record }
    }

    pub async fn whole(self) -> ApiResult<Response> {
        let Self { mut events, mut writer, backlog, mut record, .. } = self;
        let mut replies = vec![Reply::default(); record.unfinished];
        while let Some((index, event)) = events.next().await {
            if let Event::Done(reply) = record.observe(index, event)? {
                replies[index] = *reply;
            }
        }
        // With log-probabilities it can be megabytes, which would hold up every other connection of this thread.
        let written = spawn_blocking(move || {
            let mut body = Bounded(Vec::new(), backlog.room());
            writer.whole(&replies, &mut body).map_err(|_| backlog.refusal())?;
            backlog.hold(body.0)
        });
        let body = written.await.unwrap_or_else(|_| Err(ApiError::internal("the reply could not be written")));
        Ok(([(header::CONTENT_TYPE, "application/json")], body.inspect_err(|error| record.fail(error))?)
            .into_response())
    }

    /// Waits until a reply is past its prompt, so that a failure up to there can still be a stream's status. It waits no
    /// longer than a stream may be silent.
    pub async fn await_prompt(&mut self, keep_alive: Duration) -> ApiResult<()> {
        let deadline = tokio::time::Instant::now() + keep_alive.min(LONGEST_WAIT_FOR_PROMPT);
        while let Ok(Some((index, event))) = tokio::time::timeout_at(deadline, self.events.next()).await {
            // The first event of a prompt is counted only once, however often it is observed.
            let is_reading = matches!(event, Ok(Event::Prefill { .. }));
            let event = if is_reading || event.is_err() { Ok(self.record.observe(index, event)?) } else { event };
            self.early.push((index, event));
            if !is_reading {
                break;
            }
        }
        Ok(())
    }

    /// A task of its own writes the events as they come, so that what the client has not read is counted.
    pub fn streamed(self, keep_alive: Duration) -> Response {
        let (sender, mut receiver) = unbounded_channel();
        let writing = tokio::spawn(async move {
            future::select(pin!(self.write_events(&sender, keep_alive)), pin!(sender.closed())).await;
        });
        let chunks = stream::poll_fn(move |task| receiver.poll_recv(task)).map(Ok);
        // A writer that was cancelled closes the channel too, and its reply must not end as if it were whole.
        let chunks = chunks.chain(stream::once(writing).filter_map(|ended| future::ready(ended.err().map(Err))));
        // The last header keeps nginx from collecting the stream.
        let headers =
            [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
        (headers, Body::from_stream(chunks)).into_response()
    }

    async fn write_events(self, sender: &UnboundedSender<Bytes>, keep_alive: Duration) {
        let Self { events, early, mut writer, backlog, mut record } = self;
        let events = stream::iter(early).chain(events);
        let (mut batches, mut out, mut failure) = (events.ready_chunks(EVENTS_AT_ONCE), Frames::default(), None);
        writer.open(&mut out);
        let (mut last_sent, mut has_a_false_call) = (Instant::now(), vec![false; record.unfinished]);
        while failure.is_none() && record.unfinished > 0 {
            if out.0.is_empty() && last_sent.elapsed() >= keep_alive {
                writer.keep_alive(&mut out);
            }
            if !out.0.is_empty() {
                last_sent = Instant::now();
                match backlog.hold(std::mem::take(&mut out.0)) {
                    // A client that has left is noticed by the caller.
                    Ok(bytes) => drop(sender.send(bytes)),
                    Err(error) => {
                        record.fail(failure.insert(error));
                        break;
                    }
                }
            }
            yield_now().await;
            let batch = tokio::time::timeout(keep_alive.saturating_sub(last_sent.elapsed()), batches.next()).await;
            for (index, event) in batch.ok().flatten().unwrap_or_default() {
                has_a_false_call[index] |=
                    matches!(event, Ok(Event::ToolCallAbandoned)) && !writer.can_take_a_call_back();
                match record.observe(index, event) {
                    // Clients run every call of a reply that ends well, and some mend unfinished JSON to do so.
                    Ok(Event::Done(reply))
                        if has_a_false_call[index] && reply.finish_reason != FinishReason::Length =>
                    {
                        record.fail(failure.insert(ApiError::internal(ABANDONED_CALL)));
                        break;
                    }
                    // The only event that can be large.
                    Ok(event @ Event::PromptLogprobs(_)) => {
                        let written = spawn_blocking(move || {
                            writer.event(index, event, &mut out);
                            (writer, out)
                        });
                        let Ok(returned) = written.await else { return };
                        (writer, out) = returned;
                    }
                    Ok(event) => writer.event(index, event, &mut out),
                    Err(error) => {
                        failure = Some(error);
                        break;
                    }
                }
            }
        }
        match &failure {
            Some(error) => writer.fail(error, &mut out),
            None => writer.close(&mut out),
        }
        // The figures are complete before the client learns that its reply is.
        drop(record);
        drop(sender.send(backlog.hold_anyway(out.0)));
    }
}

impl Record {
    fn observe(&mut self, index: usize, event: Result<Event>) -> ApiResult<Event> {
        let event = event.map_err(ApiError::from).inspect_err(|error| self.fail(error))?;
        let metrics = &self.metrics;
        match &event {
            &Event::Prefill { done: cached, total } if !self.is_seated[index] => {
                (self.is_seated[index], self.prompt, self.cached) = (true, self.prompt + total, self.cached + cached);
                metrics.prompt_tokens.inc_by(total as u64);
                metrics.cached_tokens.inc_by(cached as u64);
                metrics.cache_hits.inc_by((cached > 0).into());
            }
            Event::Token(_) => {
                if self.generated == 0 {
                    metrics.first_token_seconds.observe(self.arrived.elapsed().as_secs_f64());
                }
                self.generated += 1;
                metrics.generated_tokens.inc();
            }
            Event::Done(reply) => {
                self.unfinished -= 1;
                self.outcome = if self.unfinished == 0 { finish_reason(reply) } else { self.outcome };
                metrics.drafted_tokens.inc_by(reply.stats.drafted() as u64);
                metrics.accepted_tokens.inc_by(reply.stats.accepted() as u64);
            }
            _ => {}
        }
        Ok(event)
    }

    fn fail(&mut self, error: &ApiError) {
        self.outcome = "error";
        // The message of a constraint that failed may quote it.
        let cause = if error.status.is_server_error() { &*error.message } else { error.code };
        tracing::error!(id = %self.id, ?cause, "generation failed");
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let elapsed = self.arrived.elapsed();
        self.metrics.request_seconds.observe(elapsed.as_secs_f64());
        self.metrics.count_request(self.outcome);
        let Self { id, outcome, prompt, cached, generated, .. } = &*self;
        tracing::info!(%id, %outcome, prompt, cached, generated, ms = elapsed.as_millis(), "request ended");
    }
}
