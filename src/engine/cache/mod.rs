//! The prefix cache: checkpoints in memory, and under them those on disk.
//!
//! `plan.rs` says where a prompt is saved, `memory.rs` keeps the checkpoints, `reading.rs` takes a new request as far
//! as it can go without reading, and `disk/` has the folder. A hit has the bits of a cold run.

mod disk;
mod memory;
mod plan;
mod reading;

use std::time::Duration;

use super::job::Job;
use crate::draft::Lesson;
use crate::model::{Model, unnamed_rows};
use crate::speculate::{Decoder, Sequence};
use crate::{Error, ErrorKind, Result};
pub(super) use disk::Disk;
use disk::Offer;
pub use disk::{CacheDir, CacheDirEntry};
use memory::Checkpoints;
pub(super) use plan::Kind;
use plan::end_of_opening;
pub(super) use reading::{Reading, Running};

pub(super) struct PrefixCache {
    memory: Checkpoints,
    disk: Option<Disk>,
    /// The tokens that begin a turn.
    turn_ids: Vec<u32>,
}

impl PrefixCache {
    pub fn new(places: usize, turn_ids: &[u32], disk: Option<Disk>) -> Self {
        Self { memory: Checkpoints::new(places), disk, turn_ids: turn_ids.into() }
    }

    /// The checkpoints in memory.
    pub fn len(&self) -> usize {
        self.memory.len()
    }

    /// A request has taken a slot. It `teaches` if later requests may draft from it.
    pub fn begin(&mut self, job: &mut Job, sequence: &mut Sequence, teaches: bool) {
        job.number = self.memory.next_request();
        job.reading.begin(job.cache);
        sequence.lesson =
            (job.cache && teaches && self.disk.as_ref().is_some_and(Disk::keeps_lessons)).then(Lesson::default);
    }

    /// A request leaves its slot.
    pub fn end(&mut self, job: &mut Job, sequence: &mut Sequence) {
        job.reading.end();
        if let Some((disk, lesson)) = self.disk.as_ref().zip(sequence.lesson.take()).filter(|_| sequence.is_decoding())
        {
            // After a pause, the sequence's prompt ends with the start of the reply, and has had its lesson.
            let goes_on = sequence.prompt_len > job.reply.prompt_ids.len();
            let known = if goes_on { sequence.prompt_len } else { sequence.stats.cached_tokens };
            disk.save_lesson(job.scope, lesson.with_text(&sequence.tokens, known));
        }
    }

    /// Keeps the sequence's present state. One that neither the disk nor a follower waits for may go again at once.
    /// One from just after the start of an image is not kept, since another image could start alike.
    pub fn save(&mut self, decoder: &mut Decoder, sequence: &mut Sequence, kind: Kind, job: &Job) -> Result<()> {
        if unnamed_rows(&sequence.tokens[..sequence.state.position()]) > 0 {
            return Ok(());
        }
        if self.memory.is_full() {
            // The checkpoint that gives way may be one that the disk has ordered.
            self.help_saving(decoder, Duration::ZERO)?;
        }
        let id = self.memory.save(decoder, sequence, kind, job, self.disk.is_some() || job.reading.is_awaited())?;
        self.offer_to_the_disk(id, kind);
        Ok(())
    }

    fn offer_to_the_disk(&self, id: u64, kind: Kind) {
        if let Some((disk, (scope, tokens, checkpoint))) = self.disk.as_ref().zip(self.memory.get(id)) {
            let shared_starts = self.memory.shared_starts(id).chain(end_of_opening(tokens, &self.turn_ids)).collect();
            let (tokens, window_start) = (tokens.into(), checkpoint.window_start());
            disk.save_checkpoint(scope, Offer { checkpoint: id, kind, tokens, window_start, shared_starts });
        }
    }

    /// Whether something is still on its way to the disk.
    pub fn is_saving(&self) -> bool {
        self.disk.as_ref().is_some_and(Disk::is_saving)
    }

    /// Reads from the devices what the disk's thread wants next, if it asks within `patience`.
    pub fn help_saving(&mut self, decoder: &mut Decoder, patience: Duration) -> Result<()> {
        let Some(mut order) = self.disk.as_ref().and_then(|disk| disk.next_order(patience)) else { return Ok(()) };
        let Some((_, _, checkpoint)) = self.memory.get(order.checkpoint) else { return Ok(()) };
        for &block in &order.blocks {
            decoder.model.read_block(&mut decoder.devices, checkpoint, block, &mut order.words)?;
        }
        order.deliver();
        Ok(())
    }

    /// Gives up checkpoints until `wanted` pages are free.
    pub fn free_pages(&mut self, model: &mut Model, wanted: usize) {
        self.memory.free_pages(model, wanted);
    }

    /// Drops what a failed request saved. If its numbers were faulty, all that it may have read from the disk goes too.
    pub fn forget(&mut self, model: &mut Model, (job, sequence): (&Job, &Sequence), cause: &Error) {
        self.memory.forget_request(model, job.number);
        if let Some(disk) = self.disk.as_ref().filter(|_| job.cache && cause.kind() == ErrorKind::NonFinite) {
            disk.forget(job.scope, &sequence.tokens);
        }
    }

    /// Empties the memory.
    pub fn clear(&mut self, model: &mut Model) {
        self.memory.clear(model);
    }
}
