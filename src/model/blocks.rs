//! A sequence's memory as blocks of words on the host, which is how it reaches the disk and comes back.

use super::pages::PageTable;
use super::store::{Entry, Region};
use super::{Checkpoint, Model, SequenceState};
use crate::Result;
use crate::backend::{Devices, Op, PAGE};

/// About the most words that one pass moves, so that the devices' staging buffers stay small.
const PASS_WORDS: usize = 1 << 20;

/// A page or a state, in all layers: the target's and the drafter's, in the backends' own layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Block {
    pub entry: Entry,
    /// The position that a state stands at, or that a page is filled up to.
    pub end: usize,
}

impl Block {
    /// The block's place in these buffers.
    fn index(self, state: u32, pages: &PageTable, window_pages: &PageTable) -> u32 {
        match self.entry {
            Entry::Page => pages.pages[(self.end - 1) / PAGE],
            Entry::WindowPage => window_pages.pages[(self.end - 1) / PAGE],
            Entry::State => state,
        }
    }
}

/// Which blocks a model's sequences have, and their sizes.
#[derive(Clone, Copy, Debug, Hash)]
pub(crate) struct BlockLayout {
    page_bytes: u64,
    window_page_bytes: u64,
    state_bytes: u64,
    window: Option<usize>,
}

impl BlockLayout {
    pub fn bytes(&self, entry: Entry) -> u64 {
        match entry {
            Entry::Page => self.page_bytes,
            Entry::WindowPage => self.window_page_bytes,
            Entry::State => self.state_bytes,
        }
    }

    /// The first position that the sliding layers need, for a sequence at `position`.
    pub fn window_start(&self, position: usize) -> usize {
        self.window.map_or(0, |window| position.saturating_sub(window))
    }

    /// The blocks of a sequence at `position`: the pages from `start`, those of the sliding layers from `window_start`,
    /// and the state.
    pub fn blocks(&self, start: usize, window_start: usize, position: usize) -> Vec<Block> {
        let pages = |entry, start: usize| {
            (start / PAGE..position.div_ceil(PAGE))
                .map(move |page| Block { entry, end: position.min((page + 1) * PAGE) })
        };
        let pages = pages(Entry::Page, start).chain(pages(Entry::WindowPage, window_start));
        pages
            .chain([Block { entry: Entry::State, end: position }])
            .filter(|block| self.bytes(block.entry) > 0)
            .collect()
    }
}

/// Consecutive words of a block.
struct Run {
    region: Region,
    part: usize,
    offset: usize,
    len: usize,
}

impl Model {
    pub fn block_layout(&self) -> BlockLayout {
        let [page_bytes, window_page_bytes, state_bytes] =
            [Entry::Page, Entry::WindowPage, Entry::State].map(|entry| self.store.bytes(entry));
        BlockLayout { page_bytes, window_page_bytes, state_bytes, window: self.capacity.window }
    }

    /// The page after a pool's own.
    pub(super) fn blank_page(&self, entry: Entry) -> u32 {
        (if entry == Entry::Page { self.capacity.pages } else { self.capacity.window_pages }) as u32
    }

    /// Fills the blank pages with zeros.
    pub fn clear_blank_pages(&mut self, devices: &mut Devices) -> Result<()> {
        [Entry::Page, Entry::WindowPage].into_iter().try_for_each(|entry| {
            self.write_entry(devices, entry, self.blank_page(entry), &vec![0; self.store.bytes(entry) as usize / 4])
        })
    }

    /// Appends a checkpoint's block to `words`.
    pub fn read_block(
        &mut self,
        devices: &mut Devices,
        checkpoint: &Checkpoint,
        block: Block,
        words: &mut Vec<u32>,
    ) -> Result<()> {
        let index = block.index(checkpoint.state, &checkpoint.pages, &checkpoint.window_pages);
        for pass in self.passes(devices, block.entry, index) {
            for Run { region, part, offset, len } in pass {
                self.program.switch(region.side, None);
                self.program.read(region.buffer, part, offset, len);
            }
            words.extend(&self.run(devices)?.words);
        }
        Ok(())
    }

    /// Gives a sequence empty pages for the [blocks](BlockLayout::blocks) from `start`, up to which it keeps its own, to
    /// `position`. It counts as empty until those are written and it is [moved](SequenceState::move_to) there.
    pub fn expect_blocks(&mut self, state: &mut SequenceState, start: usize, position: usize) -> Result<()> {
        state.move_to(0);
        self.pages.truncate(&mut state.pages, start / PAGE);
        self.pages.reserve(&mut state.pages, position)?;
        let passed = PageTable::of(vec![0; self.block_layout().window_start(position) / PAGE]);
        self.window_pages.release_all(std::mem::replace(&mut state.window_pages, passed));
        self.window_pages.reserve(&mut state.window_pages, self.capacity.window.map_or(0, |_| position)).map(drop)
    }

    pub fn write_block(
        &mut self,
        devices: &mut Devices,
        state: &SequenceState,
        block: Block,
        words: &[u32],
    ) -> Result<()> {
        self.write_entry(devices, block.entry, block.index(state.slot, &state.pages, &state.window_pages), words)
    }

    fn write_entry(&mut self, devices: &mut Devices, entry: Entry, index: u32, mut words: &[u32]) -> Result<()> {
        for pass in self.passes(devices, entry, index) {
            for Run { region, part, offset, len } in pass {
                let data = self.program.add_words(words[..len].iter().copied());
                self.program.switch(region.side, None);
                self.program.push(Op::Write { buffer: region.buffer, part, offset, data });
                words = &words[len..];
            }
            self.run(devices)?;
        }
        Ok(())
    }

    /// An entry's words in the order of its block, cut into passes.
    fn passes(&self, devices: &mut Devices, entry: Entry, index: u32) -> Vec<Vec<Run>> {
        let limits = devices.sides().map(|side| devices.on(side).capabilities().max_part_bytes / 16);
        let (most_words, mut passes, mut room) = (limits.fold(PASS_WORDS, usize::min), Vec::<Vec<Run>>::new(), 0);
        for &region in self.store.regions_of(entry) {
            let starts = |part| (0..region.words).step_by(most_words).map(move |start| (part, start));
            for (part, start) in (0..region.parts).flat_map(starts) {
                let (offset, len) = (index as usize * region.words + start, most_words.min(region.words - start));
                let run = Run { region, part, offset, len };
                match passes.last_mut().filter(|_| len <= room) {
                    Some(pass) => pass.push(run),
                    None => {
                        passes.push(vec![run]);
                        room = most_words;
                    }
                }
                room -= len;
            }
        }
        passes
    }
}
