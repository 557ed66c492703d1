//! The engine's thread: continuous batching over the slots.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use super::cache::{Kind, PrefixCache, Stops};
use super::job::Job;
use super::queue::Queue;
use super::{Event, FinishReason};
use crate::error::error;
use crate::speculate::{Decoder, DraftLen, Track, spread};
use crate::text::Text;
use crate::{Error, ErrorKind, Result};

/// The most prompt rows in a pass that others are waiting on for their next token.
const SHARED_PREFILL_ROWS: usize = 64;

/// A request in a slot.
struct Active {
    job: Job,
    track: Track,
    /// Tells its checkpoints from those of other requests.
    number: u64,
    /// Where in the prompt to save checkpoints.
    stops: Stops,
    /// When it got its slot, and later when it got its first token.
    since: Instant,
}

pub(super) struct Worker {
    decoder: Decoder,
    text: Arc<Text>,
    queue: Arc<Queue>,
    slots: Vec<Option<Active>>,
    cache: PrefixCache,
}

impl Worker {
    pub fn new(decoder: Decoder, text: Arc<Text>, queue: Arc<Queue>) -> Self {
        let capacity = decoder.model.capacity;
        let slots = std::iter::repeat_with(|| None).take(capacity.slots).collect();
        Self { decoder, text, queue, slots, cache: PrefixCache::new(capacity.checkpoints) }
    }

    pub fn run(mut self) {
        loop {
            // A custom drafter may panic, and its users must not be left waiting.
            let stepped = catch_unwind(AssertUnwindSafe(|| self.step()));
            let error = match stepped.unwrap_or_else(|_| Err(error!(Internal, "the engine's thread panicked"))) {
                Ok(true) => continue,
                Ok(false) => return,
                Err(error) => error,
            };
            let is_final = error.kind() != ErrorKind::OutOfMemory;
            if is_final {
                self.queue.fail(&error);
            }
            // What was recorded may not have run, so no state can be trusted.
            self.decoder.model.program.clear();
            self.cache.clear(&mut self.decoder.model);
            (0..self.slots.len()).for_each(|slot| self.release(slot, Some(Err(error.clone()))));
            if is_final {
                return;
            }
        }
    }

    /// One pass for every slot. `false` when the engine has closed and has nothing left to do.
    fn step(&mut self) -> Result<bool> {
        for slot in 0..self.slots.len() {
            if self.slots[slot].as_ref().is_some_and(|active| active.job.sender.is_cancelled()) {
                self.release(slot, None);
            }
        }
        if !self.admit()? {
            return Ok(false);
        }
        self.share_prefill();
        let rows = |track: &Track| if track.is_decoding() { 1 } else { track.prefill_rows };
        let wanted = self.slots.iter().flatten().map(|active| active.track.sequence.pages_wanted(rows(&active.track)));
        self.cache.free_pages(&mut self.decoder.model, wanted.sum());

        let mut actives: Vec<(usize, &mut Active)> =
            self.slots.iter_mut().enumerate().filter_map(|(slot, active)| Some((slot, active.as_mut()?))).collect();
        let outcomes = self.decoder.verify(&mut tracks(&mut actives))?;
        let (mut taken, mut endings) = (Vec::new(), Vec::new());
        for ((slot, active), outcome) in actives.iter_mut().zip(outcomes) {
            active.note_progress(!outcome.tokens.is_empty());
            let (tokens, ending) = active.job.take(outcome.tokens, &self.text);
            taken.push(tokens);
            endings.push((*slot, ending.map(Ok).or(outcome.error.map(Err))));
        }
        self.decoder.commit(&mut tracks(&mut actives), &taken);

        for (slot, ending) in endings {
            self.checkpoint(slot, &ending)?;
            if ending.is_some() {
                self.release(slot, ending);
            }
        }
        Ok(true)
    }

    /// Fills free slots from the queue, and waits while there is no work.
    fn admit(&mut self) -> Result<bool> {
        let queue = self.queue.clone();
        while let Some(slot) = self.slots.iter().position(Option::is_none) {
            let mut state = queue.state.lock();
            state.drop_cancelled();
            if let Some(job) = state.waiting.pop_front_if(|job| self.has_pages_for(job)) {
                state.active += 1;
                drop(state);
                self.seat(slot, job)?;
            } else if state.active > 0 {
                break;
            } else if let Some(errand) = state.errands.pop_front() {
                state.checkpoints = 0;
                drop(state);
                self.cache.clear(&mut self.decoder.model);
                errand(&mut self.decoder);
            } else if state.closing {
                return Ok(false);
            } else {
                queue.changed.wait(&mut state);
            }
        }
        Ok(true)
    }

    /// Always, unless the device's buffers cannot hold a full context for every slot.
    fn has_pages_for(&self, job: &Job) -> bool {
        let limits = self.slots.iter().flatten().map(|active| active.job.limit);
        self.decoder.model.capacity.holds(limits.chain([job.limit]))
    }

    fn seat(&mut self, slot: usize, job: Job) -> Result<()> {
        let model = &mut self.decoder.model;
        let caching = job.cache && model.capacity.checkpoints > 0;
        // Another request may draft from this one's checkpoints, even if this one does not.
        let sequence = model.open(slot, caching || job.speculation.draft_len != DraftLen::Fixed(0));
        let mut track =
            Track::new(sequence, job.reply.prompt_ids.clone(), job.limit, job.speculation, job.sampling.clone());
        track.wants_logits = job.wants_logits;
        track.stats.queue_time = job.submitted.elapsed();
        let (number, stops) = (self.cache.next_request(), Stops::default());
        let Active { job, track, stops, .. } =
            self.slots[slot].insert(Active { job, track, number, stops, since: Instant::now() });
        if caching {
            *stops = self.cache.resume(model, &mut track.sequence, &track.tokens, self.text.checkpoint_ids())?;
            track.stats.cached_tokens = track.sequence.position();
        }
        job.sender.send([Event::Prefill { done: track.stats.cached_tokens, total: track.prompt_len }]);
        Ok(())
    }

    /// Divides the pass's prompt rows evenly, so that a short prompt does not wait for a long one.
    fn share_prefill(&mut self) {
        let capacity = self.decoder.model.capacity;
        let (decoding, prefilling): (Vec<_>, Vec<_>) =
            self.slots.iter_mut().flatten().partition(|active| active.track.is_decoding());
        let most =
            if decoding.is_empty() { capacity.rows } else { SHARED_PREFILL_ROWS.min(capacity.rows - decoding.len()) };
        let wanted = prefilling.iter().map(|active| {
            let end = active.stops.next().unwrap_or(active.track.prompt_len);
            (end - active.track.sequence.position()).min(capacity.prefill_chunk)
        });
        let shares = spread(wanted, capacity.prefill_chunk.min(most).max(prefilling.len()));
        prefilling.into_iter().zip(shares).for_each(|(active, rows)| active.track.prefill_rows = rows);
    }

    /// Saves the slot's state if it has reached a planned place or the end of its reply.
    fn checkpoint(&mut self, slot: usize, ending: &Option<Result<FinishReason>>) -> Result<()> {
        let model = &mut self.decoder.model;
        let Some(Active { job, track, number, stops, .. }) = &mut self.slots[slot] else { return Ok(()) };
        let kind = match ending {
            Some(Err(_)) => {
                self.cache.forget_request(model, *number);
                None
            }
            Some(Ok(_)) => job.cache.then_some(Kind::Reply(track.prompt_len)),
            None => stops.reach(track.sequence.position()),
        };
        kind.map_or(Ok(()), |kind| self.cache.save(model, &mut track.sequence, &track.tokens, kind, *number))
    }

    /// Frees a slot, and only then tells its reader, who may at once ask for it again.
    fn release(&mut self, slot: usize, ending: Option<Result<FinishReason, Error>>) {
        let Some(Active { mut job, track, since, .. }) = self.slots[slot].take() else { return };
        let decoding = track.is_decoding();
        self.decoder.model.close(track.sequence);
        job.reply.stats = track.stats;
        *if decoding { &mut job.reply.stats.decode_time } else { &mut job.reply.stats.prefill_time } = since.elapsed();
        let mut state = self.queue.state.lock();
        (state.active, state.checkpoints) = (state.active - 1, self.cache.len());
        drop(state);
        match ending {
            Some(Ok(reason)) => job.finish(reason),
            Some(Err(error)) => job.fail(error),
            None => {}
        }
    }
}

fn tracks<'a>(actives: &'a mut [(usize, &mut Active)]) -> Vec<&'a mut Track> {
    actives.iter_mut().map(|(_, active)| &mut active.track).collect()
}

impl Active {
    fn note_progress(&mut self, has_tokens: bool) {
        let track = &mut self.track;
        if !track.is_decoding() {
            let done = track.sequence.position() + track.prefill_rows;
            self.job.sender.send([Event::Prefill { done, total: track.prompt_len }]);
            if has_tokens {
                track.stats.prefill_time = std::mem::replace(&mut self.since, Instant::now()).elapsed();
            }
        }
    }
}
