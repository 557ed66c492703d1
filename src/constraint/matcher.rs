//! One reply's constraint, from round to round. Its masks are found on a thread of its own, so that a slow grammar
//! holds up no other reply.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::priority::Priority;
use super::{Constraint, Explorer, Interrupt, Mask};
use crate::Result;
use crate::error::error;

/// A thread that has fallen this far behind gives way to the model's threads from then on.
const SLOW_WORK: Duration = Duration::from_millis(100);
/// A thread falls behind by what each mask takes beyond this, and catches up by what it takes less.
const USUAL_MASK: Duration = Duration::from_millis(10);
/// How often a wait without a deadline looks whether it may go on.
const LOOK_INTERVAL: Duration = Duration::from_millis(2);

type Work = Box<dyn FnOnce(&mut Explorer, Duration) + Send>;

/// How long the engine waits for the constraints' threads at one step of a round.
#[derive(Clone, Copy)]
pub(crate) struct Patience<'a> {
    pub span: Duration,
    /// While this holds, nobody else is kept waiting, and the span does not count.
    pub is_alone: &'a dyn Fn() -> bool,
}

/// The mask of a reply's next token, as its thread reports it.
struct Report {
    next: Result<Mask>,
    /// The thread's time for this mask, and for all its work so far.
    took: Duration,
    busy: Duration,
}

pub(crate) struct Matcher {
    work: Sender<Work>,
    interrupt: Arc<Interrupt>,
    priority: Arc<Priority>,
    reply_len: usize,
    last: Report,
    /// The report on the tokens that were committed last, until it is in.
    awaited: Option<Receiver<Report>>,
    asked: Instant,
    behind: Duration,
}

/// Work under way on a reply's thread, whose result is of use even when it is cut short.
pub(crate) struct Task<T> {
    progress: Progress<T>,
    /// Hangs up when the work ends.
    ended: Receiver<()>,
    began: Instant,
}

/// What a [`Task`] has found so far, until the engine takes it.
pub(crate) struct Progress<T>(Arc<Mutex<Option<T>>>);

impl<T> Progress<T> {
    /// `None` if the engine has gone on, so that the work should stop.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> Option<R> {
        self.0.lock().as_mut().map(change)
    }
}

impl<T> Task<T> {
    pub fn finish(self, patience: Patience) -> T {
        let mut wait = patience.span.saturating_sub(self.began.elapsed());
        while self.ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) && (patience.is_alone)() {
            wait = LOOK_INTERVAL;
        }
        self.progress.0.lock().take().expect("only this takes the progress")
    }
}

impl Matcher {
    /// The thread finds the mask before each token of `reply`, as plain decoding did, and so comes to the same state.
    pub fn start(constraint: Constraint, reply: &[u32]) -> Result<Self> {
        let (work, to_do) = channel::<Work>();
        let (interrupt, priority) = (Arc::<Interrupt>::default(), Arc::<Priority>::default());
        let (its_interrupt, its_priority) = (interrupt.clone(), priority.clone());
        let run = move || {
            its_priority.attach_to_this_thread();
            let (mut explorer, mut busy) = (Explorer::new(constraint, its_interrupt), Duration::ZERO);
            for work in to_do {
                let began = Instant::now();
                work(&mut explorer, busy);
                busy += began.elapsed();
            }
        };
        let thread = std::thread::Builder::new().name("redraft-mask".into()).spawn(run);
        thread.map_err(|cause| error!(Busy, "no thread could be started for a constraint: {cause}"))?;
        let last = Report { next: Ok(None), took: Duration::ZERO, busy: Duration::ZERO };
        let mut matcher = Self {
            work,
            interrupt,
            priority,
            reply_len: 0,
            last,
            awaited: None,
            asked: Instant::now(),
            behind: Duration::ZERO,
        };
        matcher.ask_after(reply.into());
        Ok(matcher)
    }

    /// Waits at most so long for [`next`](Self::next), and tells whether it is known.
    pub fn wait(&mut self, longest: Duration) -> bool {
        match self.awaited.as_ref().map(|report| report.recv_timeout(longest)) {
            None => {}
            Some(Err(RecvTimeoutError::Timeout)) => {
                if self.behind + self.asked.elapsed() > SLOW_WORK {
                    self.priority.lower();
                }
                return false;
            }
            Some(Err(RecvTimeoutError::Disconnected)) => {
                self.last.next = Err(error!(InvalidInput, "the constraint's matcher crashed"));
            }
            Some(Ok(report)) => {
                self.behind = (self.behind + report.took).saturating_sub(USUAL_MASK);
                self.last = report;
            }
        }
        self.awaited = None;
        true
    }

    /// Whether the reply can join a round. A mask gets `span` from when it was asked for, unless the last took longer.
    pub fn is_ready_within(&mut self, span: Duration) -> bool {
        self.wait(if self.last.took > span { Duration::ZERO } else { span.saturating_sub(self.asked.elapsed()) })
    }

    /// Once the matcher is ready: the mask of the reply's next token, or why there can be none.
    pub fn next(&self) -> &Result<Mask> {
        &self.last.next
    }

    /// The time that the thread has worked since the first mask.
    pub fn busy_time(&self) -> Duration {
        self.last.busy
    }

    /// The same, with the wait for the mask under way.
    pub fn time_taken(&self) -> Duration {
        self.last.busy + self.awaited.as_ref().map_or(Duration::ZERO, |_| self.asked.elapsed())
    }

    pub fn spawn<T: Send + 'static>(
        &self,
        initial: T,
        work: impl FnOnce(&mut Explorer, &Progress<T>) + Send + 'static,
    ) -> Task<T> {
        let (progress, (running, ended)) = (Progress(Arc::new(Mutex::new(Some(initial)))), channel());
        let shared = Progress(progress.0.clone());
        self.send(Box::new(move |explorer, _| {
            work(explorer, &shared);
            drop(running);
        }));
        Task { progress, ended, began: Instant::now() }
    }

    /// Counts how many of a round's tokens stand. `masks` has the explored mask of each token after the first. The
    /// reply must then take those that stand, or end.
    pub fn confirm(&self, tokens: Vec<u32>, masks: Vec<Mask>) -> Task<usize> {
        self.spawn(1, move |explorer, standing| {
            for (&token, mask_after) in tokens.iter().zip(&masks) {
                explorer.advance(token);
                if !explorer.confirms(mask_after) || standing.update(|count| *count += 1).is_none() {
                    break;
                }
            }
        })
    }

    pub fn commit(&mut self, tokens: &[u32]) {
        if !tokens.is_empty() {
            self.ask_after(tokens.into());
        }
    }

    fn ask_after(&mut self, tokens: Vec<u32>) {
        let ((sender, report), before) = (channel(), self.reply_len);
        (self.reply_len, self.awaited, self.asked) = (before + tokens.len(), Some(report), Instant::now());
        self.send(Box::new(move |explorer, busy| {
            let (began, confirmed) = (Instant::now(), explorer.reply_len() - before);
            tokens.into_iter().skip(confirmed).for_each(|token| explorer.advance(token));
            let took = began.elapsed();
            // A reply that has ended waits for no report.
            drop(sender.send(Report { next: explorer.next().clone(), took, busy: busy + took }));
        }));
    }

    /// A thread that has crashed drops its work, and whoever waits for that learns of it so.
    fn send(&self, work: Work) {
        drop(self.work.send(work));
    }
}

impl Drop for Matcher {
    fn drop(&mut self) {
        self.interrupt.raise();
    }
}
