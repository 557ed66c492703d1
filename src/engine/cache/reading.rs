//! Takes a request as far into its prompt as it can go without reading: by the memory, the disk, and other requests.
//!
//! Of several requests that have yet to read the same tokens, the one furthest ahead leads. It saves a checkpoint where
//! they part, and the others sit out the rounds until then. That is decided afresh at every step, so a leader that
//! leaves or stalls holds nobody up.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::PrefixCache;
use super::disk::{Fetch, Fetched};
use super::plan::{CheckpointPlan, Kind, LEAST_GAIN};
use crate::Result;
use crate::backend::PAGE;
use crate::draft::shared_start;
use crate::engine::Event;
use crate::engine::job::Job;
use crate::model::Model;
use crate::speculate::{Decoder, Sequence};

#[derive(Default)]
enum Stage {
    /// The caches may have more of its prompt than it has.
    Looking,
    Fetching(Fetch),
    /// A leader is reading its next tokens.
    Following,
    #[default]
    Running,
}

/// A request's way through its prompt.
#[derive(Default)]
pub(in crate::engine) struct Reading {
    stage: Stage,
    plan: CheckpointPlan,
    /// Whether another request waits for its next checkpoints.
    is_awaited: bool,
    /// The prompt's rows that it has run itself.
    rows: usize,
    /// Whether its reader has been told where it starts.
    is_announced: bool,
}

impl Reading {
    pub(super) fn begin(&mut self, uses_cache: bool) {
        self.stage = if uses_cache { Stage::Looking } else { Stage::Running };
    }

    pub(super) fn end(&mut self) {
        (self.stage, self.plan) = Default::default();
    }

    /// Whether it takes part in the next round.
    pub fn goes_on(&self) -> bool {
        matches!(self.stage, Stage::Running)
    }

    pub(super) fn is_awaited(&self) -> bool {
        self.is_awaited
    }

    pub fn count_rows(&mut self, rows: usize) {
        self.rows += rows;
    }

    pub fn next_checkpoint(&self) -> Option<usize> {
        self.plan.next()
    }

    /// The checkpoint that is due where the sequence stands, if one is.
    pub fn reach(&mut self, model: &Model, sequence: &Sequence) -> Option<Kind> {
        match sequence.is_decoding() {
            true if model.trims_only_an_interval() => self.plan.reach_in_reply(sequence.state.position()),
            _ => self.plan.reach(sequence.state.position()),
        }
    }
}

/// The running requests, and at the same index the sequence of each.
pub(in crate::engine) struct Running<'a> {
    pub jobs: &'a mut [Job],
    pub sequences: &'a mut [Sequence],
}

/// The part of a prompt that a checkpoint can stand for. The last token is always run again, for its logits.
fn usable(sequence: &Sequence) -> &[u32] {
    &sequence.tokens[..sequence.prompt_len - 1]
}

/// Where the prompts of two requests part, if they share a cache and the first has a stretch to read before that.
fn parting(Running { jobs, sequences }: &Running, own: usize, other: usize) -> Option<usize> {
    let share_a_cache = own != other && jobs[other].cache && jobs[own].scope == jobs[other].scope;
    let shared = share_a_cache.then(|| shared_start(usable(&sequences[own]), usable(&sequences[other])))?;
    (shared >= sequences[own].state.position() + LEAST_GAIN).then_some(shared)
}

/// Whether `leader` is going to save a checkpoint that takes `follower` further. It is asked to.
fn leads(running: &mut Running, leader: usize, follower: usize) -> bool {
    let [ahead, behind] = [leader, follower].map(|index| running.sequences[index].state.position());
    let Some(shared) = parting(running, follower, leader).filter(|&shared| (behind..shared).contains(&ahead)) else {
        return false;
    };
    let Reading { plan, is_awaited, .. } = &mut running.jobs[leader].reading;
    plan.add(shared);
    plan.last_up_to(shared).inspect(|_| *is_awaited = true).is_some()
}

impl PrefixCache {
    /// Moves each request that is in its prompt on as far as the caches allow, and settles whether it
    /// [goes on](Reading::goes_on). Only the first `with_masks` can run, and so lead. The disk gets up to `patience`.
    pub fn take_up_prefixes(
        &mut self,
        decoder: &mut Decoder,
        mut running: Running,
        with_masks: usize,
        patience: Duration,
    ) -> Result<()> {
        running.jobs.iter_mut().for_each(|job| job.reading.is_awaited = false);
        let mut order: Vec<usize> =
            (0..running.jobs.len()).filter(|&index| !running.sequences[index].is_decoding()).collect();
        order.sort_by_key(|&index| (Reverse(running.sequences[index].state.position()), running.jobs[index].number));
        let (deadline, mut leaders) = (Instant::now() + patience, Vec::new());
        for index in order {
            if running.jobs[index].cache {
                self.advance(decoder, &mut running, index, &leaders, deadline)?;
            }
            let (job, sequence) = (&mut running.jobs[index], &mut running.sequences[index]);
            if job.reading.goes_on() {
                announce(job, sequence);
                leaders.extend((index < with_masks).then_some(index));
            }
        }
        Ok(())
    }

    fn advance(
        &mut self,
        decoder: &mut Decoder,
        running: &mut Running,
        index: usize,
        leaders: &[usize],
        deadline: Instant,
    ) -> Result<()> {
        let is_led = |running: &mut Running| leaders.iter().any(|&leader| leads(running, leader, index));
        let is_being_fetched = |running: &Running| {
            let is_fetching = |other: &usize| matches!(running.jobs[*other].reading.stage, Stage::Fetching(_));
            (0..running.jobs.len()).filter(is_fetching).any(|other| parting(running, index, other).is_some())
        };
        loop {
            let (stage, is_settled) = match std::mem::take(&mut running.jobs[index].reading.stage) {
                Stage::Looking if is_being_fetched(running) => (Stage::Looking, true),
                Stage::Looking => (self.look_up(decoder, running, index)?, false),
                Stage::Fetching(fetch) => {
                    let stage = self.fetch(
                        decoder,
                        (&mut running.jobs[index], &mut running.sequences[index]),
                        fetch,
                        deadline,
                    )?;
                    let is_under_way = matches!(stage, Stage::Fetching(_));
                    (stage, is_under_way)
                }
                Stage::Following | Stage::Running if is_led(running) => (Stage::Following, true),
                Stage::Following => (Stage::Looking, false),
                Stage::Running => (Stage::Running, true),
            };
            running.jobs[index].reading.stage = stage;
            if is_settled {
                return Ok(());
            }
        }
    }

    /// Resumes from the memory, and asks the disk for more.
    fn look_up(&mut self, decoder: &mut Decoder, running: &mut Running, index: usize) -> Result<Stage> {
        self.save_those_who_have_passed(decoder, running, index)?;
        let (job, sequence) = (&mut running.jobs[index], &mut running.sequences[index]);
        self.resume(decoder, job, sequence)?;
        let (tokens, position) = (usable(sequence), sequence.state.position());
        let disk = self.disk.as_ref().filter(|_| tokens.len() >= position + LEAST_GAIN);
        Ok(disk.and_then(|disk| disk.fetch(job.scope, tokens, position)).map_or(Stage::Running, Stage::Fetching))
    }

    /// A request that is already past the parting may have saved no checkpoint since, and can do so now.
    fn save_those_who_have_passed(&mut self, decoder: &mut Decoder, running: &mut Running, index: usize) -> Result<()> {
        for other in 0..running.jobs.len() {
            let Some(shared) = parting(running, index, other) else { continue };
            let (scope, position) = (running.jobs[index].scope, running.sequences[other].state.position());
            let cached =
                self.memory.best(&decoder.model, scope, usable(&running.sequences[index])).map_or(0, |(at, _)| at);
            let serves = position == shared || position > shared && decoder.model.can_trim();
            if serves && shared >= cached + LEAST_GAIN {
                running.jobs[other].reading.is_awaited = true;
                self.save(decoder, &mut running.sequences[other], Kind::Interval, &running.jobs[other])?;
            }
        }
        Ok(())
    }

    /// Moves a sequence as far as the memory allows, and plans the checkpoints of the rest of its prompt.
    fn resume(&mut self, decoder: &mut Decoder, job: &mut Job, sequence: &mut Sequence) -> Result<()> {
        let Sequence { tokens, state, .. } = sequence;
        let usable = &tokens[..tokens.len() - 1];
        if let Some(id) = self.memory.resume(&mut decoder.model, state, job.scope, usable)? {
            // The disk thus keeps what is in use, and gets back what it has lost.
            self.offer_to_the_disk(id, Kind::Turn);
        }
        let shared = self.memory.compare(job.scope, usable);
        job.reading.plan = CheckpointPlan::new(tokens, state.position(), shared, &self.turn_ids);
        Ok(())
    }

    /// Writes the blocks that the disk has read by the `deadline` into the sequence.
    fn fetch(
        &mut self,
        decoder: &mut Decoder,
        (job, sequence): (&mut Job, &mut Sequence),
        fetch: Fetch,
        deadline: Instant,
    ) -> Result<Stage> {
        let Decoder { model, devices, .. } = decoder;
        loop {
            match fetch.next(deadline) {
                None => return Ok(Stage::Fetching(fetch)),
                Some(Fetched::Found { start, position }) => {
                    self.memory.free_pages(model, position.div_ceil(PAGE) - start / PAGE);
                    model.expect_blocks(&mut sequence.state, start, position)?;
                }
                Some(Fetched::Block(block, words)) => model.write_block(devices, &sequence.state, block, &words)?,
                Some(Fetched::Whole { position }) => {
                    sequence.state.move_to(position);
                    self.save(decoder, sequence, Kind::Turn, job)?;
                    break;
                }
                Some(Fetched::Nothing) => {
                    // A sequence that expected blocks counts as empty, and has to give their pages back.
                    if sequence.state.position() == 0 {
                        model.restart(&mut sequence.state);
                    }
                    break;
                }
            }
        }
        self.resume(decoder, job, sequence)?;
        Ok(Stage::Running)
    }
}

/// Counts what the caches have given a request, and tells its reader once. After a pause that has heard of it all.
fn announce(job: &mut Job, sequence: &mut Sequence) {
    let cached = &mut sequence.stats.cached_tokens;
    if job.reply.tokens.is_empty() {
        *cached = sequence.state.position().saturating_sub(job.reading.rows).max(*cached);
    }
    if !std::mem::replace(&mut job.reading.is_announced, true) {
        job.sender.send([Event::Prefill { done: *cached, total: sequence.prompt_len }]);
    }
}
