//! The memory of a drafter whose positions are not the target's, so that it can share no pages and no checkpoints.

use std::ops::Range;

use super::loader::Loader;
use super::pages::PageTable;
use super::store::{Entry, SequenceStore};
use super::{Batch, Capacity, Footprint, SequenceState};
use crate::Result;
use crate::backend::{PAGE, Program, Segment};

/// A place for each slot, with its own run of pages, a recurrent state and a saved copy of that.
pub(crate) struct Annex {
    store: SequenceStore,
    places: Vec<SequenceState>,
    positions: usize,
}

impl Loader<'_> {
    /// Gives the layers that `load` loads an annex of so many `positions`, and leaves the model's memory as it is.
    pub fn annex<T>(&mut self, positions: usize, load: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Annex)> {
        let (capacity, run) = (self.capacity, positions.div_ceil(PAGE));
        let pages = capacity.slots * run;
        self.capacity = Capacity { positions, pages, window_pages: pages, checkpoints: 0, ..capacity };
        let apart = Footprint { widths: self.footprint.widths, ..Footprint::default() };
        let footprint = std::mem::replace(&mut self.footprint, apart);
        let loaded = load(self)?;
        let Footprint { widths, store, window, .. } = std::mem::replace(&mut self.footprint, footprint);
        (self.capacity, self.footprint.widths, self.has_follower) = (capacity, widths, false);

        let place = |place: usize| {
            let table = || PageTable::of((place * run..(place + 1) * run).map(|page| page as u32).collect());
            let window_pages = window.map(|_| table()).unwrap_or_default();
            SequenceState { pages: table(), window_pages, ..SequenceState::empty(place) }
        };
        Ok((loaded, Annex { store, places: (0..capacity.slots).map(place).collect(), positions }))
    }
}

impl Annex {
    pub fn places(&self) -> usize {
        self.places.len()
    }

    pub fn positions(&self) -> usize {
        self.positions
    }

    /// Adds these positions of a place to `batch`.
    pub fn add(&self, program: &mut Program, batch: &mut Batch, place: usize, positions: Range<usize>) {
        let (position, rows) = (positions.start as u32, positions.len() as u32);
        let segment = Segment { position, rows, state: place as u32, ..Segment::default() };
        batch.add_segment(program, Some(&self.places[place]), segment);
    }

    pub fn save_state(&self, program: &mut Program, place: usize) {
        self.store.copy(program, Entry::State, place as u32, (self.places() + place) as u32);
    }

    pub fn restore_state(&self, program: &mut Program, place: usize) {
        self.store.copy(program, Entry::State, (self.places() + place) as u32, place as u32);
    }
}
