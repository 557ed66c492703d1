//! The backend's private buffers.

use std::sync::Arc;

use super::heaps::Place;
use super::memory::{Memory, Slab};
use crate::Result;

/// The weights that go to the device in one submission.
pub const UPLOAD_WORDS: usize = 2 << 20;

#[derive(Clone, Copy, Debug)]
pub enum Area {
    /// On the host: weights, written words and the table on their way to the device.
    Staging,
    /// On the host.
    Readback,
    Table,
    /// Partial results of attention and ranking.
    Scratch,
}

const AREAS: [(&str, Place); 4] =
    [("staging", Place::Host), ("results", Place::Host), ("the table", Place::Device), ("scratch", Place::Device)];

/// Words, by [`Area`].
#[derive(Clone, Copy, Debug)]
pub struct Needs(pub [usize; 4]);

impl Needs {
    pub fn for_upload(tile_words: usize, slab_words: usize) -> Self {
        Self([UPLOAD_WORDS.min(slab_words).max(tile_words), 0, 0, 0])
    }
}

#[derive(Default)]
pub struct Workspace {
    slabs: [Option<Slab>; 4],
}

impl Workspace {
    pub fn holds(&self, needs: Needs) -> bool {
        self.slabs.iter().zip(needs.0).all(|(slab, words)| slab.as_ref().map_or(0, |slab| slab.words) >= words)
    }

    /// Grows the areas that are too small, and loses their contents.
    pub fn grow(&mut self, memory: &Arc<Memory>, needs: Needs) -> Result<()> {
        for ((slab, words), (label, place)) in self.slabs.iter_mut().zip(needs.0).zip(AREAS) {
            if slab.as_ref().map_or(0, |slab| slab.words) < words {
                // The old one goes first, so that there is room for the new one.
                *slab = None;
                *slab = Some(memory.slab(label, place, words)?);
            }
        }
        Ok(())
    }
}

impl std::ops::Index<Area> for Workspace {
    type Output = Slab;

    fn index(&self, area: Area) -> &Slab {
        self.slabs[area as usize].as_ref().expect("an area is grown before it is used")
    }
}

impl std::ops::IndexMut<Area> for Workspace {
    fn index_mut(&mut self, area: Area) -> &mut Slab {
        self.slabs[area as usize].as_mut().expect("an area is grown before it is used")
    }
}
