//! The thread that writes to a cache folder.
//!
//! The engine only names a checkpoint. This thread finds out which of its blocks the folder lacks, and orders those a
//! few at a time, so a slow disk neither holds up a round nor piles up memory.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use xxhash_rust::xxh3::xxh3_128;

use super::file::HEADER_BYTES;
use super::folder::{Folder, LESSON_BYTES, room_for};
use super::names::{BlockNames, Content, FileName, Partition};
use crate::Result;
use crate::draft::Lesson;
use crate::engine::cache::plan::{Kind, LEAST_GAIN};
use crate::error::error;
use crate::model::{Block, BlockLayout, Entry};

/// With more tasks waiting than this, the disk cannot keep up, and nothing more is saved.
const MOST_TASKS: usize = 256;
/// An order is closed once it has this size.
const ORDER_BYTES: u64 = 64 << 20;
/// The folder is measured again whenever this share of its limit has been written, since other processes write too.
const MEASURED_SHARE: u64 = 64;
/// Lessons get at most this share of the limit.
const LESSON_SHARE: u64 = 16;
/// A state takes as much room as thousands of tokens' pages, so those at intervals are saved this far apart.
const STATE_INTERVAL: usize = 2048;

/// A checkpoint in memory.
pub(in crate::engine) struct Offer {
    pub checkpoint: u64,
    pub kind: Kind,
    pub tokens: Vec<u32>,
    /// The first position that its sliding layers hold.
    pub window_start: usize,
    /// Earlier positions from which other conversations will start. What is saved of them counts as used too.
    pub shared_starts: Vec<usize>,
}

pub(super) enum Task {
    Checkpoint(Partition, Offer),
    Lesson(Partition, Lesson),
    Forget(Partition, Vec<u32>),
}

/// Blocks that the engine is to read from its devices. It drops the order if it has given up the checkpoint.
pub(in crate::engine) struct Order {
    pub checkpoint: u64,
    pub blocks: Vec<Block>,
    /// Takes the blocks, one after the other.
    pub words: Vec<u32>,
    delivery: Sender<Vec<u32>>,
}

impl Order {
    pub fn deliver(self) {
        // The thread outlives its orders, unless it has panicked.
        let _ = self.delivery.send(self.words);
    }
}

pub(super) struct Saver {
    tasks: Sender<Task>,
    orders: Receiver<Order>,
    unfinished: Arc<AtomicUsize>,
    /// Dropped after the channels, whose closing ends the thread.
    thread: Joined,
}

struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        drop(self.0.take().map(JoinHandle::join));
    }
}

impl Saver {
    pub fn start(folder: Folder, limit: u64, model: &str, layout: BlockLayout) -> Result<Self> {
        let ((tasks, inbox), (outbox, orders)) = (channel(), channel());
        let unfinished = Arc::new(AtomicUsize::new(0));
        let (writer, counter) = (
            Writer { folder, limit, room: 0, model: model.into(), layout, outbox, spare: Vec::new() },
            unfinished.clone(),
        );
        let thread =
            std::thread::Builder::new().name("redraft-saver".into()).spawn(move || writer.run(inbox, &counter));
        let thread = thread.map_err(|cause| error!(Internal, "the cache folder's thread did not start: {cause}"))?;
        Ok(Self { tasks, orders, unfinished, thread: Joined(Some(thread)) })
    }

    pub fn send(&self, task: Task) {
        if self.unfinished.load(Ordering::SeqCst) < MOST_TASKS || matches!(task, Task::Forget(..)) {
            self.unfinished.fetch_add(1, Ordering::SeqCst);
            // The thread ends before its channel only by a panic, and is then no longer waited for.
            let _ = self.tasks.send(task);
        }
    }

    pub fn is_busy(&self) -> bool {
        self.unfinished.load(Ordering::SeqCst) > 0 && self.thread.0.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    pub fn next_order(&self, patience: Duration) -> Option<Order> {
        self.orders.recv_timeout(patience).ok()
    }
}

struct Writer {
    folder: Folder,
    limit: u64,
    /// What may be written before the folder is measured again.
    room: u64,
    model: String,
    layout: BlockLayout,
    outbox: Sender<Order>,
    /// The memory of the last order. Fresh pages would cost the engine's thread more than the copy into them.
    spare: Vec<u32>,
}

impl Writer {
    fn run(mut self, inbox: Receiver<Task>, unfinished: &AtomicUsize) {
        let mut warned_of = HashSet::new();
        for task in inbox {
            let done = match task {
                Task::Checkpoint(partition, offer) => self.save_checkpoint(partition, offer),
                Task::Lesson(partition, lesson) => self.save_lesson(partition, &lesson),
                Task::Forget(partition, tokens) => self.forget(partition, &BlockNames::of(tokens)),
            };
            if let Some(cause) = done.err().filter(|cause| warned_of.insert(cause.kind())) {
                tracing::warn!("not all is saved in {}, which costs only time: {cause}", self.folder.path().display());
            }
            unfinished.fetch_sub(1, Ordering::SeqCst);
        }
    }

    fn save_checkpoint(&mut self, partition: Partition, offer: Offer) -> io::Result<()> {
        let Offer { checkpoint, kind, tokens, window_start, shared_starts } = offer;
        let names = &BlockNames::of(tokens);
        shared_starts.into_iter().for_each(|position| _ = self.touch_checkpoint(partition, names, position));
        if self.is_near_a_saved_state(partition, names, kind) {
            return Ok(());
        }
        let blocks = self.layout.blocks(0, window_start, names.tokens());
        let (bytes, most) = (self.bytes_of(&blocks), self.limit - self.lesson_limit() - self.limit / MEASURED_SHARE);
        if bytes > most {
            return Err(io::Error::other(format!("a prompt needs {bytes} bytes, and the limit leaves {most}")));
        }
        // Those that are there count as used first, so that no room is made at their cost.
        let (now, mut missing) = (SystemTime::now(), blocks);
        missing.retain(|&block| self.folder.touch(partition, names.name(block), now).is_err());
        let mut missing = &missing[..];
        while !missing.is_empty() {
            let count = (1..missing.len()).find(|&count| self.bytes_of(&missing[..count]) >= ORDER_BYTES);
            let blocks;
            (blocks, missing) = missing.split_at(count.unwrap_or(missing.len()));
            let Some(delivered) = self.order(checkpoint, blocks) else { return Ok(()) };
            self.make_room(self.bytes_of(blocks))?;
            let mut rest: &[u8] = bytemuck::cast_slice(&delivered);
            for &block in blocks {
                let payload;
                (payload, rest) = rest.split_at(self.layout.bytes(block.entry) as usize);
                self.folder.write(partition, names.name(block), (&self.model, payload), now)?;
            }
            self.spare = delivered;
        }
        Ok(())
    }

    /// Whether the text's end is too close to its start, or to a whole checkpoint, to be worth a state.
    fn is_near_a_saved_state(&self, partition: Partition, names: &BlockNames, kind: Kind) -> bool {
        if self.layout.bytes(Entry::State) == 0 {
            return false;
        }
        let least_gain = if kind == Kind::Interval { STATE_INTERVAL } else { LEAST_GAIN };
        let is_near = |end: usize| (1..least_gain).contains(&names.tokens().saturating_sub(end));
        if is_near(0) {
            return true;
        }
        let is_near_state = |name: &FileName| name.content == Content::Block(Entry::State) && is_near(name.tokens);
        let near = self.folder.names_of(partition).into_iter().filter(is_near_state);
        near.filter_map(|name| names.block(name)).any(|state| self.touch_checkpoint(partition, names, state.end))
    }

    /// Notes that the text's checkpoint at `position` is in use, from its end back. `false` if a block is missing.
    fn touch_checkpoint(&self, partition: Partition, names: &BlockNames, position: usize) -> bool {
        let (blocks, now) = (self.layout.blocks(0, self.layout.window_start(position), position), SystemTime::now());
        blocks.into_iter().rev().all(|block| self.folder.touch(partition, names.name(block), now).is_ok())
    }

    fn order(&mut self, checkpoint: u64, blocks: &[Block]) -> Option<Vec<u32>> {
        let ((delivery, delivered), mut words) = (channel(), std::mem::take(&mut self.spare));
        words.clear();
        words.reserve_exact(self.bytes_of(blocks) as usize / 4);
        self.outbox.send(Order { checkpoint, blocks: blocks.into(), words, delivery }).ok()?;
        delivered.recv().ok()
    }

    fn save_lesson(&mut self, partition: Partition, lesson: &Lesson) -> io::Result<()> {
        let payload = postcard::to_stdvec(lesson).map_err(io::Error::other)?;
        let name = FileName { tokens: lesson.tokens.len(), digest: xxh3_128(&payload), content: Content::Lesson };
        let bytes = room_for(HEADER_BYTES + payload.len() as u64);
        if bytes > self.lesson_limit() {
            return Ok(());
        }
        self.make_room(bytes)?;
        self.folder.write(partition, name, (&self.model, &payload), SystemTime::now())
    }

    fn forget(&self, partition: Partition, names: &BlockNames) -> io::Result<()> {
        let mut own = self.folder.names_of(partition).into_iter().filter(|&name| names.block(name).is_some());
        own.try_for_each(|name| self.folder.remove(partition, name))
    }

    fn bytes_of(&self, blocks: &[Block]) -> u64 {
        blocks.iter().map(|block| room_for(HEADER_BYTES + self.layout.bytes(block.entry))).sum()
    }

    fn lesson_limit(&self) -> u64 {
        LESSON_BYTES.min(self.limit / LESSON_SHARE)
    }

    fn make_room(&mut self, bytes: u64) -> io::Result<()> {
        if bytes > self.room {
            let room = bytes + self.limit / MEASURED_SHARE;
            self.folder.prepare()?;
            self.folder.shrink(self.limit.saturating_sub(room), self.lesson_limit())?;
            self.room = room;
        }
        self.room -= bytes;
        Ok(())
    }
}
