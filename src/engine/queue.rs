//! What the engine's handles and its thread share.

use std::collections::VecDeque;

use parking_lot::{Condvar, Mutex};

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
    /// No more requests are taken; those already taken are served.
    pub closing: bool,
    /// Why nothing more is served.
    pub failure: Option<Error>,
}

impl State {
    pub fn health(&self) -> Result<()> {
        match &self.failure {
            Some(failure) => Err(failure.clone()),
            None if self.closing => Err(error!(ShutDown, "the engine has shut down")),
            None => Ok(()),
        }
    }

    pub fn drop_cancelled(&mut self) {
        self.waiting.retain(|job| !job.sender.is_cancelled());
    }
}

impl Queue {
    pub fn new(most_requests: usize) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), most_requests }
    }

    pub fn submit(&self, job: Job) -> Result<()> {
        let mut state = self.state.lock();
        state.health()?;
        state.drop_cancelled();
        let (active, waiting) = (state.active, state.waiting.len());
        ensure!(
            active + waiting < self.most_requests,
            Busy,
            "the queue is full: {active} running and {waiting} waiting"
        );
        state.waiting.push_back(job);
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
        state.failure.get_or_insert_with(|| error.clone());
        state.tasks.clear();
        let waiting = std::mem::take(&mut state.waiting);
        drop(state);
        waiting.into_iter().for_each(|job| job.fail(error.clone()));
    }
}
