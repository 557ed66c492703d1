//! Every buffer in which some layer keeps a part of each sequence. Layers register theirs at load.

use crate::backend::{Buffer, Op, Program, Side};

/// Whose layer something belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    Target,
    Drafter,
}

/// What the entries of a buffer are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Entry {
    /// A page of a layer that keeps the whole context.
    Page,
    /// A page of a sliding layer.
    WindowPage,
    /// All that a layer knows of one sequence, at one position.
    State,
}

/// In each part of the buffer, entry n takes the words from `n * words`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Region {
    pub buffer: Buffer,
    pub side: Side,
    pub owner: Owner,
    pub entry: Entry,
    pub parts: usize,
    pub words: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct SequenceStore {
    pub regions: Vec<Region>,
}

impl SequenceStore {
    pub fn regions_of(&self, entry: Entry) -> impl Iterator<Item = &Region> {
        self.regions.iter().filter(move |region| region.entry == entry)
    }

    /// Whether some layer has a state, which cannot be taken back to an earlier position.
    pub fn has_states(&self) -> bool {
        self.regions_of(Entry::State).next().is_some()
    }

    /// The size of one entry over all layers.
    pub fn bytes(&self, entry: Entry) -> u64 {
        self.regions_of(entry).map(|region| 4 * (region.parts * region.words) as u64).sum()
    }

    /// How many entries every buffer can hold, if a part has at most `max_words`.
    pub fn most_entries(&self, entry: Entry, max_words: usize) -> usize {
        self.regions_of(entry).map(|region| max_words / region.words).min().unwrap_or(usize::MAX)
    }

    /// Records the copy of one entry to another, in all layers.
    pub fn copy(&self, program: &mut Program, entry: Entry, from: u32, to: u32) {
        copy(self.regions_of(entry), program, from, to);
    }

    /// Records the copy of one state to another, in the drafter's layers alone.
    pub fn copy_drafter_state(&self, program: &mut Program, from: u32, to: u32) {
        copy(self.regions_of(Entry::State).filter(|region| region.owner == Owner::Drafter), program, from, to);
    }
}

fn copy<'a>(regions: impl Iterator<Item = &'a Region>, program: &mut Program, from: u32, to: u32) {
    for &Region { buffer, side, words: len, .. } in regions {
        program.switch(side, None);
        program.push(Op::Copy { buffer, from: from as usize * len, to: to as usize * len, len });
    }
    program.switch(Side::MAIN, None);
}
