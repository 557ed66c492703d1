//! A reply as it is produced. Events wait in memory, so a slow reader stalls nobody else.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::queue::Queue;
use super::{Engine, Event, Reply};
use crate::error::error;
use crate::{Error, Result};

#[derive(Default)]
struct Channel {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    events: VecDeque<Result<Event>>,
    partial: Option<Reply>,
    waker: Option<Waker>,
    finished: bool,
    cancelled: bool,
}

impl State {
    fn next(&mut self) -> Poll<Option<Result<Event>>> {
        match self.events.pop_front() {
            None if !self.finished => Poll::Pending,
            event => Poll::Ready(event),
        }
    }
}

/// The engine's end of a stream.
pub(super) struct Sender(Arc<Channel>);

impl Sender {
    pub fn is_cancelled(&self) -> bool {
        self.0.state.lock().cancelled
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.0.state.lock();
        if state.finished {
            return;
        }
        change(&mut state);
        let waker = state.waker.take();
        drop(state);
        self.0.changed.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }

    pub fn send(&self, events: impl IntoIterator<Item = Event>) {
        self.update(|state| state.events.extend(events.into_iter().map(Ok)));
    }

    pub fn finish(&self, reply: Reply) {
        self.update(|state| {
            state.events.push_back(Ok(Event::Done(Box::new(reply))));
            state.finished = true;
        });
    }

    pub fn fail(&self, error: Error, partial: Reply) {
        self.update(|state| {
            state.events.push_back(Err(error.with_output(partial.tokens.clone(), partial.text.clone())));
            (state.partial, state.finished) = (Some(partial), true);
        });
    }
}

impl Drop for Sender {
    /// No path may leave a reader waiting, or let it take a cut reply for a whole one.
    fn drop(&mut self) {
        self.fail(error!(Internal, "the engine dropped the request"), Reply::default());
    }
}

/// A blocking iterator over a reply's [`Event`]s. The last item is [`Event::Done`] or an error.
/// Dropping the stream cancels the request and frees its slot. See [`Event`] for an example.
pub struct Stream {
    channel: Arc<Channel>,
    prompt_ids: Vec<u32>,
    /// Keeps the engine running for as long as someone reads.
    engine: Engine,
}

impl Stream {
    pub(super) fn new(engine: Engine, prompt_ids: Vec<u32>) -> (Sender, Self) {
        let channel = Arc::<Channel>::default();
        (Sender(channel.clone()), Self { channel, prompt_ids, engine })
    }

    /// The prompt as the model sees it.
    pub fn prompt_ids(&self) -> &[u32] {
        &self.prompt_ids
    }

    /// After an error: the reply and its figures as far as they had come.
    pub fn partial_reply(&self) -> Option<Reply> {
        self.channel.state.lock().partial.clone()
    }

    /// A handle that ends the reply from another thread.
    pub fn canceller(&self) -> Canceller {
        Canceller { channel: Arc::downgrade(&self.channel), queue: Arc::downgrade(self.engine.queue()) }
    }

    /// Waits until [`next`](Iterator::next) would return at once, or gives `false` after `timeout`.
    pub fn is_ready_within(&self, timeout: Duration) -> bool {
        let is_pending = |state: &mut State| state.events.is_empty() && !state.finished;
        let mut state = self.channel.state.lock();
        self.channel.changed.wait_while_for(&mut state, is_pending, timeout);
        !is_pending(&mut state)
    }

    /// The next event if there is one, for an event loop of your own. Otherwise `waker` is woken when there is.
    pub fn poll_event(&mut self, waker: &Waker) -> Poll<Option<Result<Event>>> {
        let mut state = self.channel.state.lock();
        let event = state.next();
        state.waker = event.is_pending().then(|| waker.clone());
        event
    }

    /// Waits for the rest, and returns the whole reply.
    pub fn wait(self) -> Result<Reply> {
        self.filter_map(last).next().unwrap_or_else(already_read)
    }

    /// The same events for async code, under any runtime.
    pub fn into_async(self) -> AsyncStream {
        AsyncStream(self)
    }
}

/// Ends a reply early and keeps what there is of it. It does not keep the engine alive.
///
/// ```
/// use redraft::{Engine, FinishReason, Request};
///
/// let stream = Engine::demo().build()?.stream(Request::text("Ada the fox").ignore_eos(true))?;
/// let canceller = stream.canceller();
/// std::thread::spawn(move || canceller.cancel());
/// assert_eq!(stream.wait()?.finish_reason, FinishReason::Cancelled);
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Canceller {
    channel: Weak<Channel>,
    queue: Weak<Queue>,
}

impl Canceller {
    /// Returns at once. After the pass under way, the stream ends with the reply so far as
    /// [`Cancelled`](crate::FinishReason::Cancelled). A reply that has ended stays as it is.
    pub fn cancel(&self) {
        if let Some((channel, queue)) = self.channel.upgrade().zip(self.queue.upgrade()) {
            channel.state.lock().cancelled = true;
            queue.state.lock().drop_cancelled();
        }
    }
}

fn last(event: Result<Event>) -> Option<Result<Reply>> {
    match event {
        Ok(Event::Done(reply)) => Some(Ok(*reply)),
        Ok(_) => None,
        Err(error) => Some(Err(error)),
    }
}

fn already_read() -> Result<Reply> {
    Err(error!(InvalidInput, "the stream's last event has already been read"))
}

impl Iterator for Stream {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut state = self.channel.state.lock();
        loop {
            match state.next() {
                Poll::Ready(event) => return event,
                Poll::Pending => self.channel.changed.wait(&mut state),
            }
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.channel.state.lock().cancelled = true;
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Stream").field("prompt_tokens", &self.prompt_ids.len()).finish_non_exhaustive()
    }
}

/// A [`Stream`] as a [`futures_core::Stream`].
///
/// ```
/// use redraft::{Engine, Request};
///
/// async fn answer(engine: Engine) -> redraft::Result<String> {
///     let stream = engine.stream(Request::text("Ada the fox").max_tokens(4))?.into_async();
///     Ok(stream.wait().await?.text)
/// }
/// # let mut future = std::pin::pin!(answer(Engine::demo().build()?));
/// # let mut context = std::task::Context::from_waker(std::task::Waker::noop());
/// # while future.as_mut().poll(&mut context)?.is_pending() { std::thread::yield_now() }
/// # Ok::<(), redraft::Error>(())
/// ```
#[derive(Debug)]
pub struct AsyncStream(Stream);

impl AsyncStream {
    /// The next event. Dropping the future loses none.
    pub async fn next_event(&mut self) -> Option<Result<Event>> {
        std::future::poll_fn(|context| futures_core::Stream::poll_next(Pin::new(&mut *self), context)).await
    }

    /// Waits for the rest, and returns the whole reply.
    pub async fn wait(mut self) -> Result<Reply> {
        while let Some(event) = self.next_event().await {
            if let Some(reply) = last(event) {
                return reply;
            }
        }
        already_read()
    }

    /// After an error: the reply and its figures as far as they had come.
    pub fn partial_reply(&self) -> Option<Reply> {
        self.0.partial_reply()
    }

    /// A handle that ends the reply from another task.
    pub fn canceller(&self) -> Canceller {
        self.0.canceller()
    }
}

impl futures_core::Stream for AsyncStream {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_event(context.waker())
    }
}
