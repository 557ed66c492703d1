//! The engine's thread: continuous batching over the slots.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use super::cache::{Kind, PrefixCache};
use super::job::Job;
use super::queue::Queue;
use super::{Event, FinishReason};
use crate::error::error;
use crate::speculate::{Decoder, Sequence, accept, spread};
use crate::text::Text;
use crate::{Error, ErrorKind, Result};

/// The most prompt rows in a pass that others are waiting on for their next token.
const SHARED_PREFILL_ROWS: usize = 64;
/// How often an idle engine looks at its links to other machines, and calls one that is lost.
const LINK_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Worker {
    decoder: Decoder,
    text: Arc<Text>,
    queue: Arc<Queue>,
    /// The running requests, and at the same index the sequence of each.
    jobs: Vec<Job>,
    sequences: Vec<Sequence>,
    cache: PrefixCache,
}

impl Worker {
    pub fn new(decoder: Decoder, text: Arc<Text>, queue: Arc<Queue>) -> Self {
        let cache = PrefixCache::new(decoder.model.capacity.checkpoints);
        Self { decoder, text, queue, jobs: Vec::new(), sequences: Vec::new(), cache }
    }

    pub fn run(mut self) {
        loop {
            // Whatever goes wrong, nobody must be left waiting.
            let stepped = catch_unwind(AssertUnwindSafe(|| self.step()));
            let error = match stepped.unwrap_or_else(|_| Err(error!(Internal, "the engine's thread panicked"))) {
                Ok(true) => continue,
                Ok(false) => return,
                Err(error) => error,
            };
            match error.kind() {
                ErrorKind::OutOfMemory => {}
                ErrorKind::Unreachable => self.queue.suspend(&error),
                _ => self.queue.fail(&error),
            }
            // What was recorded may not have run, so no state can be trusted.
            self.decoder.model.program.clear();
            self.cache.clear(&mut self.decoder.model);
            (0..self.jobs.len()).rev().for_each(|index| self.release(index, Err(error.clone())));
            match error.kind() {
                ErrorKind::OutOfMemory => {}
                ErrorKind::Unreachable if self.reconnect(&error) => {}
                _ => return,
            }
        }
    }

    /// Calls the lost machines until all are back. `false` if the engine closes first.
    fn reconnect(&mut self, cause: &Error) -> bool {
        tracing::warn!("{cause}");
        loop {
            let mut state = self.queue.state.lock();
            state.checkpoints = 0;
            self.queue.changed.wait_while_for(&mut state, |state| !state.closing, LINK_INTERVAL);
            if state.closing {
                return false;
            }
            drop(state);
            let outage = self.decoder.devices.reconnect().err();
            self.queue.state.lock().outage.clone_from(&outage);
            if outage.is_none() {
                tracing::info!("all workers are back");
                return true;
            }
        }
    }

    /// One round for every running request. `false` when the engine has closed and has nothing left to do.
    fn step(&mut self) -> Result<bool> {
        while let Some(index) = self.jobs.iter().position(|job| job.sender.is_cancelled()) {
            self.release(index, Ok(FinishReason::Cancelled));
        }
        // That of an abort.
        let failure = self.queue.state.lock().failure.clone();
        failure.map_or(Ok(()), Err)?;
        if !self.admit()? {
            return Ok(false);
        }
        self.share_prefill();
        let model = &mut self.decoder.model;
        let wanted = self.sequences.iter().map(|it| model.pages_wanted(&it.state, it.most_rows(&model.capacity))).sum();
        self.cache.free_pages(model, wanted);

        self.decoder.draft(&mut self.sequences)?;
        let verdicts = self.decoder.verify(&mut self.sequences)?;
        let (mut taken, mut endings) = (Vec::new(), Vec::new());
        for ((job, sequence), verdicts) in self.jobs.iter_mut().zip(&mut self.sequences).zip(verdicts) {
            let outcome = accept(sequence, verdicts);
            report_prefill(job, sequence, !outcome.tokens.is_empty());
            let (tokens, ending) = job.take(outcome.tokens, &self.text);
            taken.push(tokens);
            endings.push(ending.map(Ok).or(outcome.error.map(Err)));
        }
        self.decoder.commit(&mut self.sequences, &taken);

        // From the back, so that a release moves no request that is still to come.
        for (index, ending) in endings.into_iter().enumerate().rev() {
            self.checkpoint(index, &ending)?;
            if let Some(ending) = ending {
                self.release(index, ending);
            }
        }
        Ok(true)
    }

    fn free_slot(&self) -> Option<usize> {
        let is_free = |slot: &usize| self.sequences.iter().all(|sequence| sequence.state.slot() != *slot);
        (0..self.decoder.model.capacity.slots).find(is_free)
    }

    /// Fills free slots from the queue, and waits while there is no work.
    fn admit(&mut self) -> Result<bool> {
        let queue = self.queue.clone();
        while let Some(slot) = self.free_slot() {
            let mut state = queue.state.lock();
            state.drop_cancelled();
            if let Some(job) = self.next_to_run(&state.waiting).and_then(|index| state.waiting.remove(index)) {
                state.active += 1;
                drop(state);
                self.seat(slot, job)?;
            } else if state.active > 0 {
                break;
            } else if let Some(task) = state.tasks.pop_front() {
                state.checkpoints = 0;
                drop(state);
                self.cache.clear(&mut self.decoder.model);
                task(&mut self.decoder);
            } else if state.closing {
                return Ok(false);
            } else if self.decoder.devices.sides().len() > 1 {
                self.decoder.devices.check_links()?;
                queue.changed.wait_for(&mut state, LINK_INTERVAL);
            } else {
                queue.changed.wait(&mut state);
            }
        }
        Ok(true)
    }

    /// The first in line, unless the device's buffers cannot hold a full context for every slot and it has to wait for
    /// pages. Smaller requests then pass it, but only while it is waiting for earlier ones anyway, so it cannot starve.
    fn next_to_run(&self, waiting: &VecDeque<Job>) -> Option<usize> {
        let fits_beside = |job: &Job, before: u64| {
            let running = self.jobs.iter().filter(|running| running.arrival < before);
            self.decoder.model.capacity.holds(running.chain([job]).map(|job| job.limit))
        };
        let first = waiting.front()?;
        let candidates = if fits_beside(first, first.arrival) { 1 } else { waiting.len() };
        waiting.iter().take(candidates).position(|job| fits_beside(job, u64::MAX))
    }

    fn seat(&mut self, slot: usize, mut job: Job) -> Result<()> {
        let caching = job.cache && self.decoder.model.capacity.checkpoints > 0;
        let (prompt, settings) = (job.reply.prompt_ids.clone(), (job.speculation, job.sampling.clone()));
        let mut sequence = self.decoder.open(slot, prompt, job.limit, settings, caching);
        (sequence.wants_logits, sequence.scores_prompt) = (job.wants_logits, job.scores_prompt);
        sequence.matcher = job.matcher.take();
        sequence.stats.queue_time = job.lap();
        job.number = self.cache.next_request();
        let index = self.jobs.len();
        self.jobs.push(job);
        self.sequences.push(sequence);
        let (job, sequence) = (&mut self.jobs[index], &mut self.sequences[index]);
        if caching {
            let (model, turn_ids) = (&mut self.decoder.model, self.text.checkpoint_ids());
            job.checkpoints = self.cache.resume(model, &mut sequence.state, &sequence.tokens, turn_ids)?;
            sequence.stats.cached_tokens = sequence.state.position();
        }
        job.sender.send([Event::Prefill { done: sequence.stats.cached_tokens, total: sequence.prompt_len }]);
        Ok(())
    }

    /// Divides the pass's prompt rows evenly, so that a short prompt does not wait for a long one.
    fn share_prefill(&mut self) {
        let capacity = self.decoder.model.capacity;
        let (decoding, prefilling): (Vec<_>, Vec<_>) =
            self.jobs.iter().zip(&mut self.sequences).partition(|(_, sequence)| sequence.is_decoding());
        let most =
            if decoding.is_empty() { capacity.rows } else { SHARED_PREFILL_ROWS.min(capacity.rows - decoding.len()) };
        // Each row of a prompt that is scored has logits, and every other request may need one such row.
        let scoring = self.jobs.iter().filter(|job| job.scores_prompt).count().max(1);
        let most_scored = 1 + (capacity.logit_rows - self.jobs.len()) / scoring;
        let wanted = prefilling.iter().map(|(job, sequence)| {
            let end = job.checkpoints.next().unwrap_or(sequence.prompt_len);
            (end - sequence.state.position()).min(capacity.prefill_chunk).min(if job.scores_prompt {
                most_scored
            } else {
                usize::MAX
            })
        });
        let shares = spread(wanted, capacity.prefill_chunk.min(most).max(prefilling.len()));
        prefilling.into_iter().zip(shares).for_each(|((_, sequence), rows)| sequence.prefill_rows = rows);
    }

    /// Saves a request's state if it has reached a planned place or the end of its reply.
    fn checkpoint(&mut self, index: usize, ending: &Option<Result<FinishReason>>) -> Result<()> {
        let (job, sequence) = (&mut self.jobs[index], &mut self.sequences[index]);
        let kind = match ending {
            Some(Err(_)) => {
                self.cache.forget_request(&mut self.decoder.model, job.number);
                None
            }
            Some(Ok(_)) => job.cache.then_some(Kind::Reply(sequence.prompt_len)),
            None => job.checkpoints.reach(sequence.state.position()),
        };
        kind.map_or(Ok(()), |kind| self.cache.save(&mut self.decoder, sequence, kind, job.number))
    }

    /// Frees a request's slot, and only then tells its reader, who may at once ask for it again.
    fn release(&mut self, index: usize, ending: Result<FinishReason>) {
        let (mut job, sequence) = (self.jobs.remove(index), self.sequences.remove(index));
        let (decoding, time) = (sequence.is_decoding(), job.lap());
        job.reply.stats = self.decoder.close(sequence);
        *if decoding { &mut job.reply.stats.decode_time } else { &mut job.reply.stats.prefill_time } = time;
        let mut state = self.queue.state.lock();
        (state.active, state.checkpoints) = (state.active - 1, self.cache.len());
        drop(state);
        match ending {
            Ok(reason) => job.finish(reason),
            Err(error) => job.fail(error),
        }
    }
}

/// Tells the reader of a chunk of the prompt, if this round held one.
fn report_prefill(job: &mut Job, sequence: &mut Sequence, gave_a_token: bool) {
    if !sequence.is_decoding() {
        let done = sequence.state.position() + sequence.prefill_rows;
        job.sender.send([Event::Prefill { done, total: sequence.prompt_len }]);
        if gave_a_token {
            sequence.stats.prefill_time = job.lap();
            job.reply.prompt_logprobs = std::mem::take(&mut sequence.prompt_logprobs);
            job.sender.send(job.scores_prompt.then(|| Event::PromptLogprobs(job.reply.prompt_logprobs.clone())));
        }
    }
}
