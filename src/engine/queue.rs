//! What the engine's handles and its thread share.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::FinishReason;
use super::job::Job;
use crate::constraint::Matcher;
use crate::error::{ensure, error};
use crate::speculate::Decoder;
use crate::{Error, Result};

/// A batch of more replies than this is large. Large ones share the two bounds below, and keep no small one out.
const SMALL_BATCH: usize = 8;
const MAX_WAITING_REPLIES: usize = 4096;
const MAX_WAITING_TOKENS: usize = 12 << 20;

/// Work that needs the model to itself.
pub(super) type Task = Box<dyn FnOnce(&mut Decoder) + Send>;

pub(super) struct Queue {
    pub state: Mutex<State>,
    pub changed: Condvar,
    /// The slots and the places to wait in.
    most_batches: usize,
}

/// The replies that were asked for in one call. Batches take turns at the slots, whatever their sizes.
struct Batch {
    id: u64,
    /// The lowest goes first. A batch draws a new number whenever one of its replies takes or leaves a slot.
    turn: u64,
    running: usize,
    waiting: VecDeque<Job>,
}

/// A waiting reply that could run now.
pub(super) struct Candidate {
    /// How many of the batch's replies have a slot.
    pub running: usize,
    pub turn: u64,
    pub batch: u64,
    /// The reply's number in its batch.
    pub place: usize,
    /// The most tokens, prompt included.
    pub limit: usize,
}

#[derive(Default)]
pub(super) struct State {
    batches: Vec<Batch>,
    turns: u64,
    pub tasks: VecDeque<Task>,
    pub checkpoints: usize,
    /// No more requests are taken; those already taken are served.
    pub closing: bool,
    /// Those are cancelled.
    pub cancels_all: bool,
    /// Why nothing more is served.
    pub failure: Option<Error>,
    /// Why nothing is served until a worker is back.
    pub outage: Option<Error>,
}

impl State {
    pub fn health(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None if self.closing => Err(error!(ShutDown, "the engine has shut down")),
            None => self.outage.clone().map_or(Ok(()), Err),
        }
    }

    pub fn batches(&self) -> usize {
        self.batches.len()
    }

    pub fn running(&self) -> usize {
        self.batches.iter().map(|batch| batch.running).sum()
    }

    pub fn waiting(&self) -> impl Iterator<Item = &Job> {
        self.batches.iter().flat_map(|batch| &batch.waiting)
    }

    /// The waiting replies that have had a slot, and still hold the state of a constraint.
    pub fn paused_matchers(&self) -> usize {
        let paused = self.batches.iter().flat_map(|batch| batch.waiting.iter().take_while(|job| job.was_paused));
        paused.filter(|job| job.matcher.is_some()).count()
    }

    /// Takes the matcher from the paused reply whose masks have taken longest.
    pub fn drop_slowest_matcher(&mut self) {
        let matchers = self.batches.iter_mut().flat_map(|batch| &mut batch.waiting).map(|job| &mut job.matcher);
        matchers.max_by_key(|matcher| matcher.as_ref().map(Matcher::time_taken)).and_then(Option::take);
    }

    pub fn drop_cancelled(&mut self) {
        for Batch { waiting, .. } in &mut self.batches {
            let is_cancelled = |job: &Job| self.cancels_all || job.sender.is_cancelled();
            if waiting.iter().any(is_cancelled) {
                let cancelled: VecDeque<Job>;
                (cancelled, *waiting) = waiting.drain(..).partition(is_cancelled);
                cancelled.into_iter().for_each(|job| job.finish(FinishReason::Cancelled));
            }
        }
        self.drop_empty_batches();
    }

    fn drop_empty_batches(&mut self) {
        self.batches.retain(|batch| batch.running > 0 || !batch.waiting.is_empty());
    }

    /// The replies that could run now: first those of the batches with the fewest slots, and of those the longest
    /// without a turn. It has at most `depth` of each batch.
    pub fn line(&mut self, depth: usize, has_room_for_a_matcher: bool) -> Vec<Candidate> {
        let mut firsts = self.batches.iter().filter_map(|batch| batch.waiting.front());
        if self.cancels_all || firsts.any(|job| job.sender.is_cancelled()) {
            self.drop_cancelled();
        }
        let mut line = Vec::new();
        for &mut Batch { id, turn, running, ref mut waiting } in &mut self.batches {
            line.extend(waiting.iter_mut().take(depth).map_while(|job| {
                let candidate = Candidate { running, turn, batch: id, place: job.place, limit: job.limit };
                job.is_ready(has_room_for_a_matcher).then_some(candidate)
            }));
        }
        line.sort_by_key(|candidate| (candidate.running, candidate.turn));
        line
    }

    /// Counts a waiting reply as running.
    pub fn take(&mut self, candidate: &Candidate) -> Option<Job> {
        let batch = self.give_turn(candidate.batch)?;
        let mut job = batch.waiting.remove(batch.waiting.iter().position(|job| job.place == candidate.place)?)?;
        batch.running += 1;
        (job.batch, job.turn) = (candidate.batch, candidate.turn);
        Some(job)
    }

    /// One of a batch's replies has left its slot. If it is `paused`, it is the batch's next.
    pub fn leave(&mut self, batch: u64, paused: Option<Job>) {
        if let Some(batch) = self.give_turn(batch) {
            batch.running -= 1;
            paused.into_iter().for_each(|job| batch.waiting.push_front(job));
        }
        self.drop_empty_batches();
    }

    fn give_turn(&mut self, id: u64) -> Option<&mut Batch> {
        let batch = self.batches.iter_mut().find(|batch| batch.id == id)?;
        self.turns += 1;
        batch.turn = self.turns;
        Some(batch)
    }
}

impl Queue {
    pub fn new(most_batches: usize) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), most_batches }
    }

    /// Takes all of `jobs` or none. Together they need one place.
    pub fn submit(&self, mut jobs: Vec<Job>) -> Result<()> {
        let mut state = self.state.lock();
        state.health()?;
        state.drop_cancelled();
        let (running, waiting) = (state.running(), state.waiting().count());
        let tokens: usize = state.waiting().chain(&jobs).map(|job| job.reply.prompt_ids.len()).sum();
        let fits = waiting + jobs.len() <= MAX_WAITING_REPLIES && tokens <= MAX_WAITING_TOKENS;
        ensure!(
            state.batches.len() < self.most_batches && (fits || jobs.len() <= SMALL_BATCH),
            Busy,
            "the queue is full: {running} running and {waiting} waiting"
        );
        jobs.iter_mut().enumerate().for_each(|(place, job)| job.place = place);
        state.turns += 1;
        let turn = state.turns;
        state.batches.push(Batch { id: turn, turn, running: 0, waiting: jobs.into() });
        state.drop_empty_batches();
        self.changed.notify_all();
        Ok(())
    }

    pub fn close(&self) {
        self.state.lock().closing = true;
        self.changed.notify_all();
    }

    pub fn close_and_cancel(&self) {
        let mut state = self.state.lock();
        (state.closing, state.cancels_all) = (true, true);
        self.changed.notify_all();
    }

    /// Ends the engine's service, and with it every waiting request.
    pub fn fail(&self, error: &Error) {
        let mut state = self.state.lock();
        state.closing = true;
        state.failure.get_or_insert_with(|| error.clone());
        self.turn_away(state, error);
    }

    /// Refuses all requests, those that wait too, until `outage` is cleared.
    pub fn suspend(&self, error: &Error) {
        let mut state = self.state.lock();
        state.outage = Some(error.clone());
        self.turn_away(state, error);
    }

    fn turn_away(&self, mut state: MutexGuard<State>, error: &Error) {
        state.tasks.clear();
        let waiting: Vec<Job> = state.batches.iter_mut().flat_map(|batch| batch.waiting.drain(..)).collect();
        state.drop_empty_batches();
        drop(state);
        self.changed.notify_all();
        waiting.into_iter().for_each(|job| job.fail(error.clone()));
    }
}
