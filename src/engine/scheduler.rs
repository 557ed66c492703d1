//! The engine's thread: continuous batching over the slots.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cache::{Kind, PrefixCache, Running};
use super::job::Job;
use super::queue::Queue;
use super::turns::{MOST_STALLED, TimeShare, has_room_for_a_matcher, next_to_pause, next_to_run, slots_of};
use super::vision::DeviceTurns;
use super::{Event, FinishReason};
use crate::constraint::{Matcher, Patience};
use crate::draft::Brief;
use crate::error::error;
use crate::speculate::{Decoder, DraftLen, Sequence, accept, confirm, spread};
use crate::text::Text;
use crate::{Error, ErrorKind, Result};

/// The most prompt rows in a pass that others are waiting on for their next token.
const SHARED_PREFILL_ROWS: usize = 64;
/// How often an idle engine looks at its links to other machines, and calls one that is lost.
const LINK_INTERVAL: Duration = Duration::from_millis(250);

/// A round waits for masks at three steps: at each for a quarter of the last pass, and at least this long.
const LEAST_PATIENCE: Duration = Duration::from_millis(2);
/// How long a round waits for masks where only the queue is kept waiting.
const LONE_PATIENCE: Duration = Duration::from_millis(10);

pub(super) struct Scheduler {
    decoder: Decoder,
    text: Arc<Text>,
    queue: Arc<Queue>,
    /// The running requests, and at the same index the sequence of each.
    jobs: Vec<Job>,
    sequences: Vec<Sequence>,
    cache: PrefixCache,
    last_pass: Duration,
    time_share: TimeShare,
    device_turns: Arc<DeviceTurns>,
    /// Whether a request may draft from earlier ones of its scope.
    recalls: bool,
}

impl Scheduler {
    pub fn new(
        decoder: Decoder,
        cache: PrefixCache,
        text: Arc<Text>,
        queue: Arc<Queue>,
        device_turns: Arc<DeviceTurns>,
        recalls: bool,
    ) -> Self {
        Self {
            decoder,
            text,
            queue,
            jobs: Vec::new(),
            sequences: Vec::new(),
            cache,
            last_pass: Duration::ZERO,
            time_share: TimeShare::default(),
            device_turns,
            recalls,
        }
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

    /// One round for every running request that is ready. `false` when the engine has closed and has nothing left to do.
    fn step(&mut self) -> Result<bool> {
        let cancels_all = self.queue.state.lock().cancels_all;
        while let Some(index) = self.jobs.iter().position(|job| cancels_all || job.sender.is_cancelled()) {
            self.release(index, Ok(FinishReason::Cancelled));
        }
        // Stop if `Engine::abort` has set a failure.
        let failure = self.queue.state.lock().failure.clone();
        failure.map_or(Ok(()), Err)?;
        if !self.admit()? {
            return Ok(false);
        }
        let least = if self.jobs.len() == 1 { LONE_PATIENCE } else { LEAST_PATIENCE };
        self.cache.help_saving(&mut self.decoder, Duration::ZERO)?;
        let (began, span) = (Instant::now(), least.max(self.last_pass / 4));
        // A request whose next mask is not known yet sits the round out.
        let with_masks = self.move_to_the_front(self.jobs.len(), |this, index| {
            this.sequences[index].matcher.as_mut().is_none_or(|matcher| matcher.is_ready_within(span))
        });
        // So does one whose prefix is on its way, from another request or from the disk.
        let running = Running { jobs: &mut self.jobs, sequences: &mut self.sequences };
        self.cache.take_up_prefixes(&mut self.decoder, running, with_masks, span)?;
        let going_on = self.move_to_the_front(with_masks, |this, index| this.jobs[index].reading.goes_on());
        // And one whose next rows are of an image that the tower has yet to encode.
        if let Some((index, error)) = self.supply_images(going_on) {
            self.release(index, Err(error));
            return Ok(true);
        }
        let ready = self.move_to_the_front(going_on, |this, index| this.sequences[index].state.rows_at_hand() > 0);
        let single = self.move_to_the_front(ready, |this, index| slots_of(&this.jobs[index], &this.jobs) == 1);
        let mut endings = Vec::new();
        if (1..ready).contains(&single) {
            endings = self.round(if self.time_share.is_owed() { single } else { ready }, span)?;
            self.time_share.book(began.elapsed());
        } else if ready > 0 {
            self.time_share = TimeShare::default();
            endings = self.round(ready, span)?;
        } else if let Some(Sequence { matcher: Some(matcher), .. }) = self.sequences.get_mut(with_masks) {
            // Not for long, since another mask or a new request may come first.
            matcher.wait(LEAST_PATIENCE);
        } else if going_on > 0 {
            self.queue.changed.wait_for(&mut self.queue.state.lock(), LEAST_PATIENCE);
        }
        self.count_stalls(|index| index >= with_masks || (ready..going_on).contains(&index), began.elapsed());

        // From the back, so that a release moves no request that is still to come.
        for (index, ending) in endings.into_iter().enumerate().rev() {
            self.checkpoint(index, &ending)?;
            if let Some(ending) = ending {
                self.release(index, ending);
            }
        }
        Ok(true)
    }

    /// Gives the first `count` requests the images that are done. Returns one that cannot have its own, and why.
    fn supply_images(&mut self, count: usize) -> Option<(usize, Error)> {
        self.jobs.iter_mut().zip(&mut self.sequences[..count]).enumerate().find_map(|(index, (job, sequence))| {
            Some((index, job.viewing.as_mut()?.supply(sequence, job.cache.then_some(job.scope), job.batch).err()?))
        })
    }

    /// Runs a round for the first `ready` requests, and returns how each has ended, if it has.
    fn round(&mut self, ready: usize, span: Duration) -> Result<Vec<Option<Result<FinishReason>>>> {
        self.share_prefill(ready);
        let _turn = self.device_turns.for_a_round();
        let (sequences, model) = (&mut self.sequences[..ready], &mut self.decoder.model);
        let wanted = sequences.iter().map(|it| model.pages_wanted(&it.state, it.most_rows(&model.capacity))).sum();
        self.cache.free_pages(model, wanted);
        let is_alone = || {
            let is_wanted = matches!(&self.jobs[..], [job] if !job.sender.is_cancelled());
            let state = self.queue.state.lock();
            is_wanted && !state.cancels_all && state.batches() == 1 && state.failure.is_none()
        };
        let patience = Patience { span, is_alone: &is_alone };

        self.decoder.draft(sequences)?;
        self.decoder.constrain(sequences, patience);
        let began = Instant::now();
        let verdicts = self.decoder.verify(sequences)?;
        self.last_pass = began.elapsed();
        let mut outcomes: Vec<_> = sequences.iter().zip(verdicts).map(|(it, verdicts)| accept(it, verdicts)).collect();
        confirm(sequences, &mut outcomes, patience);

        let (mut taken, mut endings) = (Vec::new(), Vec::new());
        for ((job, sequence), outcome) in self.jobs.iter_mut().zip(&mut *sequences).zip(outcomes) {
            report_prefill(job, sequence, !outcome.tokens.is_empty());
            let (tokens, ending) = job.take(outcome.tokens, &self.text);
            if ending.is_some() {
                // No mask is needed after the last token.
                sequence.matcher = None;
            }
            taken.push(tokens);
            endings.push(ending.map(Ok).or(outcome.error.map(Err)));
        }
        self.decoder.commit(sequences, &taken);
        Ok(endings)
    }

    /// Of the first `count` requests, puts those first for which `holds`. Returns how many they are.
    fn move_to_the_front(&mut self, count: usize, holds: impl Fn(&mut Self, usize) -> bool) -> usize {
        let mut moved = 0;
        for index in 0..count {
            if holds(self, index) {
                self.jobs.swap(moved, index);
                self.sequences.swap(moved, index);
                moved += 1;
            }
        }
        moved
    }

    /// Books a step that took this long, in which some requests have `waited` for a mask or an image.
    fn count_stalls(&mut self, waited: impl Fn(usize) -> bool, time: Duration) {
        for (index, (job, sequence)) in self.jobs.iter_mut().zip(&self.sequences).enumerate() {
            job.stalled_for = if waited(index) { job.stalled_for + time } else { job.stalled_for.saturating_sub(time) };
            // Without a checkpoint, a pause costs the reply its prefill again.
            let price = if job.cache { Duration::ZERO } else { sequence.stats.prefill_time };
            job.is_stalled = job.stalled_for > MOST_STALLED + price;
        }
    }

    fn free_slot(&self) -> Option<usize> {
        let is_free = |slot: &usize| self.sequences.iter().all(|sequence| sequence.state.slot() != *slot);
        (0..self.decoder.model.capacity.slots).find(is_free)
    }

    /// Gives out the slots, and waits while there is no work.
    fn admit(&mut self) -> Result<bool> {
        let (queue, capacity) = (self.queue.clone(), self.decoder.model.capacity);
        // Only a reply that waits for pages is ever passed.
        let depth = if capacity.holds_full_slots() { 1 } else { usize::MAX };
        loop {
            let mut state = queue.state.lock();
            let has_room = has_room_for_a_matcher(&self.jobs, state.paused_matchers(), &capacity);
            let (line, slot) = (state.line(depth, has_room), self.free_slot());
            let next = slot.and_then(|slot| Some((slot, state.take(next_to_run(&line, &self.jobs, &capacity)?)?)));
            let to_pause = |first| next_to_pause(first, &self.jobs, &capacity);
            if let Some((slot, job)) = next {
                if job.lacks_matcher() && !has_room {
                    state.drop_slowest_matcher();
                }
                drop(state);
                self.seat(slot, job);
            } else if let Some(index) = line.first().and_then(to_pause) {
                drop(state);
                self.pause(index)?;
            } else if !self.jobs.is_empty() {
                return Ok(true);
            } else if state.batches() > 0 {
                // Only paused replies are left, and their masks or images are not in yet.
                queue.changed.wait_for(&mut state, LEAST_PATIENCE);
            } else if self.cache.is_saving() {
                drop(state);
                self.cache.help_saving(&mut self.decoder, LEAST_PATIENCE)?;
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
    }

    /// A reply that was paused goes on from a prompt that ends with its own tokens, which gives the same bits.
    fn seat(&mut self, slot: usize, mut job: Job) {
        job.cache &= self.decoder.model.capacity.checkpoints > 0;
        let mut prompt = [&job.reply.prompt_ids[..], &job.reply.tokens].concat();
        let images = job.viewing.as_ref().map(|viewing| viewing.name_rows(&mut prompt)).unwrap_or_default();
        let is_auto = job.speculation.draft_len == DraftLen::Auto;
        let brief = Brief {
            scope: job.cache.then_some(job.scope),
            is_auto,
            recalls: self.recalls && is_auto,
            written: job.reply.tokens.len(),
            ..job.brief.clone()
        };
        let mut sequence =
            self.decoder.open(slot, (prompt, images), job.limit, (job.speculation, job.sampling.clone()), &brief);
        sequence.count_as_reply(&job.reply.tokens);
        job.scores_prompt &= job.reply.tokens.is_empty();
        (sequence.wants_logits, sequence.scores_prompt) = (job.wants_logits, job.scores_prompt);
        sequence.stats = std::mem::take(&mut job.reply.stats);
        sequence.stats.queue_time += job.lap();
        (job.stalled_for, job.is_stalled) = (Duration::ZERO, false);
        self.cache.begin(&mut job, &mut sequence, brief.recalls);
        let start = |constraint| Matcher::start(constraint, &job.reply.tokens);
        let matcher = job.matcher.take().map(Ok).or_else(|| job.constraint.clone().map(start)).transpose();
        let index = self.jobs.len();
        self.jobs.push(job);
        self.sequences.push(sequence);
        match matcher {
            Ok(matcher) => self.sequences[index].matcher = matcher,
            Err(error) => self.release(index, Err(error)),
        }
    }

    /// Divides the pass's prompt rows evenly, so that a short prompt does not wait for a long one.
    fn share_prefill(&mut self, ready: usize) {
        let capacity = self.decoder.model.capacity;
        let (decoding, prefilling): (Vec<_>, Vec<_>) =
            self.jobs.iter().zip(&mut self.sequences[..ready]).partition(|(_, sequence)| sequence.is_decoding());
        let most =
            if decoding.is_empty() { capacity.rows } else { SHARED_PREFILL_ROWS.min(capacity.rows - decoding.len()) };
        // Each row of a prompt that is scored has logits, and every other request may need one such row.
        let scoring = self.jobs.iter().filter(|job| job.scores_prompt).count().max(1);
        let most_scored = 1 + (capacity.logit_rows - self.jobs.len()) / scoring;
        let wanted = prefilling.iter().map(|(job, sequence)| {
            let position = sequence.state.position();
            let to_end = || self.decoder.model.prompt_rows_together(sequence.prompt_len - position);
            job.reading
                .next_checkpoint()
                .map_or_else(to_end, |at| at - position)
                .min(capacity.prefill_chunk)
                .min(sequence.state.rows_at_hand())
                .min(if job.scores_prompt { most_scored } else { usize::MAX })
        });
        let shares = spread(wanted, capacity.prefill_chunk.min(most).max(prefilling.len()));
        prefilling.into_iter().zip(shares).for_each(|((_, sequence), rows)| sequence.prefill_rows = rows);
    }

    /// Saves a request's state if it has reached a planned place or the end of its reply.
    fn checkpoint(&mut self, index: usize, ending: &Option<Result<FinishReason>>) -> Result<()> {
        let (job, sequence) = (&mut self.jobs[index], &mut self.sequences[index]);
        let kind = match ending {
            Some(Err(error)) => {
                self.cache.forget(&mut self.decoder.model, (job, sequence), error);
                None
            }
            _ if !job.cache => None,
            Some(Ok(_)) => Some(Kind::Reply(job.reply.prompt_ids.len())),
            None => job.reading.reach(&self.decoder.model, sequence),
        };
        kind.map_or(Ok(()), |kind| self.cache.save(&mut self.decoder, sequence, kind, job))
    }

    /// Frees a request's slot, and only then tells its reader, who may at once ask for it again.
    fn release(&mut self, index: usize, ending: Result<FinishReason>) {
        let job = self.unseat(index);
        let mut state = self.queue.state.lock();
        state.leave(job.batch, None);
        state.checkpoints = self.cache.len();
        drop(state);
        match ending {
            Ok(reason) => job.finish(reason),
            Err(error) => job.fail(error),
        }
    }

    /// Sends a running request back to the queue, with a checkpoint to go on from.
    fn pause(&mut self, index: usize) -> Result<()> {
        let (job, sequence) = (&self.jobs[index], &mut self.sequences[index]);
        if job.cache && sequence.state.position() > 0 {
            self.cache.save(&mut self.decoder, sequence, Kind::Turn, job)?;
        }
        let matcher = sequence.matcher.take();
        let mut job = self.unseat(index);
        (job.matcher, job.was_paused) = (matcher, true);
        let mut state = self.queue.state.lock();
        state.leave(job.batch, Some(job));
        // An abort meanwhile has already turned the waiting away.
        state.failure.clone().map_or(Ok(()), Err)
    }

    fn unseat(&mut self, index: usize) -> Job {
        let (mut job, mut sequence) = (self.jobs.remove(index), self.sequences.remove(index));
        self.cache.end(&mut job, &mut sequence);
        let (decoding, time) = (sequence.is_decoding(), job.lap());
        job.reply.stats = self.decoder.close(sequence);
        *if decoding { &mut job.reply.stats.decode_time } else { &mut job.reply.stats.prefill_time } += time;
        job
    }
}

/// Tells the reader of a chunk of the prompt, if this round held one. After a pause the reader has heard of it all.
fn report_prefill(job: &mut Job, sequence: &mut Sequence, gave_a_token: bool) {
    if sequence.is_decoding() {
        return;
    }
    let (done, is_news) = (sequence.state.position() + sequence.prefill_rows, job.reply.tokens.is_empty());
    job.reading.count_rows(sequence.prefill_rows);
    job.sender.send(is_news.then_some(Event::Prefill { done, total: sequence.prompt_len }));
    if gave_a_token {
        sequence.stats.prefill_time += job.lap();
    }
    if gave_a_token && job.scores_prompt {
        job.reply.prompt_logprobs = std::mem::take(&mut sequence.prompt_logprobs);
        job.sender.send([Event::PromptLogprobs(job.reply.prompt_logprobs.clone())]);
    }
}
