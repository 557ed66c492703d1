//! Saves a sequence's memory, and moves another sequence there.

use super::pages::PageTable;
use super::store::Entry;
use super::{Model, SequenceState};
use crate::Result;
use crate::backend::PAGE;

/// A sequence as it stood at one position.
pub(crate) struct Checkpoint {
    position: usize,
    pub(super) state: u32,
    pub(super) pages: PageTable,
    pub(super) window_pages: PageTable,
}

impl Checkpoint {
    /// The first position that its sliding layers still hold.
    pub fn window_start(&self) -> usize {
        self.window_pages.first_held() * PAGE
    }
}

impl Model {
    /// Copies the states and shares the pages. The drafter must have caught up. `None` if every checkpoint is taken.
    pub fn save(&mut self, state: &SequenceState) -> Option<Checkpoint> {
        let (entry, position) = (self.free_states.pop()?, state.position);
        self.store.copy(&mut self.program, Entry::State, state.slot, entry);
        let pages = self.pages.share(&state.pages, position);
        let window_pages = self.window_pages.share(&state.window_pages, position);
        Some(Checkpoint { position, state: entry, pages, window_pages })
    }

    /// Whether discarding `checkpoint` would free a page.
    pub fn alone_holds_a_page(&self, checkpoint: &Checkpoint) -> bool {
        self.pages.is_last_page_unshared(&checkpoint.pages)
    }

    pub fn discard(&mut self, checkpoint: Checkpoint) {
        self.free_states.push(checkpoint.state);
        self.pages.release_all(checkpoint.pages);
        self.window_pages.release_all(checkpoint.window_pages);
    }

    /// Whether a checkpoint also serves positions before its own. Keys can be cut off, and a state cannot.
    pub fn can_trim(&self) -> bool {
        !self.store.has_states()
    }

    /// Whether sliding layers limit how far a checkpoint can be trimmed.
    pub fn trims_only_an_interval(&self) -> bool {
        self.can_trim() && self.capacity.window.is_some()
    }

    /// Whether a checkpoint holds all that a sequence needs at `position`, which is at most its own.
    pub fn can_resume(&self, checkpoint: &Checkpoint, position: usize) -> bool {
        let holds_window = checkpoint.window_start() <= self.block_layout().window_start(position);
        position == checkpoint.position || self.can_trim() && holds_window
    }

    /// Takes a sequence back to the start of its prompt.
    pub fn restart(&mut self, state: &mut SequenceState) {
        let images = std::mem::take(&mut state.images);
        let empty = SequenceState { images, ..self.open(state.slot(), state.drafter_position.is_some()) };
        self.close(std::mem::replace(state, empty));
    }

    /// Moves an empty sequence to a position that it [can resume](Self::can_resume) from. It takes one free page.
    pub fn resume(&mut self, state: &mut SequenceState, checkpoint: &Checkpoint, position: usize) -> Result<()> {
        state.move_to(position);
        state.pages = self.pages.share(&checkpoint.pages, position);
        state.window_pages = self.window_pages.share(&checkpoint.window_pages, position);
        if let Some((from, to)) = self.pages.own_tail(&mut state.pages, position)? {
            self.store.copy(&mut self.program, Entry::Page, from, to);
        }
        if let Some((from, to)) = self.window_pages.own_tail(&mut state.window_pages, position)? {
            self.store.copy(&mut self.program, Entry::WindowPage, from, to);
        }
        self.store.copy(&mut self.program, Entry::State, checkpoint.state, state.slot);
        Ok(())
    }
}

impl SequenceState {
    /// Declares that its memory, the drafter's included, stands at `position`.
    pub fn move_to(&mut self, position: usize) {
        (self.position, self.drafter_position) = (position, self.drafter_position.map(|_| position));
    }
}
