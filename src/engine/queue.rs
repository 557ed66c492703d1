//! What the engine's handles and its thread share.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::FinishReason;
use super::job::Job;
use crate::error::{ensure, error};
use crate::speculate::Decoder;
use crate::{Error, Result};

/// Work that needs the model to itself.
pub(super) type Task = Box<dyn FnOnce(&mut Decoder) + Send>;

pub(super) struct Queue {
    pub state: Mutex<State>,
    pub changed: Condvar,
    /// The slots and the places to wait in.
    most_requests: usize,
}

#[derive(Default)]
pub(super) struct State {
    pub waiting: VecDeque<Job>,
    pub tasks: VecDeque<Task>,
    pub active: usize,
    pub checkpoints: usize,
    arrivals: u64,
    /// No more requests are taken; those already taken are served.
    pub closing: bool,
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

    pub fn drop_cancelled(&mut self) {
        while let Some(index) = self.waiting.iter().position(|job| job.sender.is_cancelled()) {
            self.waiting.remove(index).into_iter().for_each(|job| job.finish(FinishReason::Cancelled));
        }
    }
}

impl Queue {
    pub fn new(most_requests: usize) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), most_requests }
    }

    /// Takes all of `jobs` if there is a place for one, so that a batch is never cut.
    pub fn submit(&self, jobs: Vec<Job>) -> Result<()> {
        let mut state = self.state.lock();
        state.health()?;
        state.drop_cancelled();
        let (active, waiting) = (state.active, state.waiting.len());
        ensure!(
            active + waiting < self.most_requests,
            Busy,
            "the queue is full: {active} running and {waiting} waiting"
        );
        for mut job in jobs {
            state.arrivals += 1;
            job.arrival = state.arrivals;
            state.waiting.push_back(job);
        }
        self.changed.notify_all();
        Ok(())
    }

    pub fn close(&self) {
        self.state.lock().closing = true;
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
        let waiting = std::mem::take(&mut state.waiting);
        drop(state);
        self.changed.notify_all();
        waiting.into_iter().for_each(|job| job.fail(error.clone()));
    }
}
