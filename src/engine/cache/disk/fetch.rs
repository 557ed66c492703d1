//! The thread that looks for a prompt in a cache folder, and reads its blocks.

use std::collections::{BTreeSet, HashSet};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::Instant;

use super::folder::Folder;
use super::names::{BlockNames, Partition};
use crate::engine::cache::plan::LEAST_GAIN;
use crate::model::{Block, BlockLayout};

/// The blocks that are read before the engine has taken them.
const BLOCKS_AHEAD: usize = 4;

pub(in crate::engine) enum Fetched {
    /// The blocks from `start` to `position` follow. If one turns out damaged, an earlier checkpoint may be found next.
    Found {
        start: usize,
        position: usize,
    },
    Block(Block, Vec<u32>),
    /// All blocks of the last checkpoint found have come.
    Whole {
        position: usize,
    },
    /// No checkpoint is left to try.
    Nothing,
}

/// Dropping it ends the thread.
pub(in crate::engine) struct Fetch(Receiver<Fetched>);

impl Fetch {
    /// For a sequence that has the first `start` of `tokens`. `None` if the system has no thread to spare.
    pub(super) fn start(
        folder: Folder,
        partition: Partition,
        layout: BlockLayout,
        tokens: &[u32],
        start: usize,
    ) -> Option<Self> {
        let ((sender, receiver), tokens) = (sync_channel(BLOCKS_AHEAD), tokens.to_vec());
        let read = move || Reader { folder, partition, layout, names: BlockNames::of(tokens), start, sender }.run();
        std::thread::Builder::new().name("redraft-fetch".into()).spawn(read).ok().map(|_| Self(receiver))
    }

    /// `None` once the `deadline` has passed, even if more has been read.
    pub fn next(&self, deadline: Instant) -> Option<Fetched> {
        match self.0.recv_timeout(deadline.checked_duration_since(Instant::now())?) {
            Ok(fetched) => Some(fetched),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Fetched::Nothing),
        }
    }
}

struct Reader {
    folder: Folder,
    partition: Partition,
    layout: BlockLayout,
    names: BlockNames,
    start: usize,
    sender: SyncSender<Fetched>,
}

impl Reader {
    /// Tries the checkpoints from the latest. `None` if the engine has lost interest.
    fn run(&self) -> Option<()> {
        self.folder.prepare().ok()?;
        let names = self.folder.names_of(self.partition).into_iter();
        let mut saved: HashSet<Block> = names.filter_map(|name| self.names.block(name)).collect();
        let ends: BTreeSet<usize> = saved.iter().map(|block| block.end).collect();
        'checkpoints: for &position in ends.range(self.start + LEAST_GAIN..).rev() {
            let blocks = self.layout.blocks(self.start, self.layout.window_start(position), position);
            if !blocks.iter().all(|block| saved.contains(block)) {
                continue;
            }
            self.sender.send(Fetched::Found { start: self.start, position }).ok()?;
            for block in blocks {
                let warn = |cause: &_| self.folder.warn_of_damage(self.partition, self.names.name(block), cause);
                let Ok(words) = self.read(block).inspect_err(warn) else {
                    // A power cut damages many files at once, and the saver would take the others for whole.
                    saved.retain(|&other| other != block && self.read(other).is_ok());
                    continue 'checkpoints;
                };
                self.sender.send(Fetched::Block(block, words)).ok()?;
            }
            return self.sender.send(Fetched::Whole { position }).ok();
        }
        Some(())
    }

    fn read(&self, block: Block) -> std::io::Result<Vec<u32>> {
        let bytes = self.layout.bytes(block.entry);
        self.folder.read(self.partition, self.names.name(block), bytes..=bytes)
    }
}
