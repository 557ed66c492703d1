//! Lays the rows of several sequences end to end, each with its pages.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Model, Placing, SequenceState};
use crate::Result;
use crate::backend::{PAGE, Pass, Segment, Span};

/// Rows of the target or of a drafter, over both kinds of page.
#[derive(Default)]
pub(crate) struct Batch {
    full: SmallVec<[Segment; 8]>,
    sliding: SmallVec<[Segment; 8]>,
    rows: usize,
    placing: Placing,
    places: Vec<u32>,
}

/// A finished [`Batch`]. The two batches differ only in their pages, and `sliding` is empty if no layer has a window.
#[derive(Clone, Copy)]
pub(crate) struct Spans {
    pub full: Span,
    pub(super) sliding: Span,
    /// In the pass's words, four for each row of a sequence that has images: the row, and its place for RoPE.
    pub(super) places: Span,
}

impl Batch {
    pub fn placing(placing: Placing) -> Self {
        Self { placing, ..Self::default() }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Adds these positions of a sequence, and reserves their pages. Recurrent layers advance the state in `entry`.
    pub fn add(
        &mut self,
        model: &mut Model,
        state: &mut SequenceState,
        positions: Range<usize>,
        entry: u32,
    ) -> Result<()> {
        model.reserve(state, positions.end)?;
        let (position, rows) = (positions.start as u32, positions.len() as u32);
        self.add_segment(
            &mut model.program,
            Some(state),
            Segment { position, rows, state: entry, ..Segment::default() },
        );
        Ok(())
    }

    /// Fills in the segment's first row, and the pages that `state` has for it.
    pub fn add_segment(&mut self, pass: &mut Pass, state: Option<&SequenceState>, segment: Segment) {
        let (used, first_row) = ((segment.position as usize + pass.reach(&segment)).div_ceil(PAGE), self.rows as u32);
        let [full, sliding] = state.map_or([&[][..]; 2], |state| [&state.pages.pages, &state.window_pages.pages]);
        let mut over =
            |pages: &[u32]| Segment { first_row, pages: pass.add_words(pages.iter().copied().take(used)), ..segment };
        self.full.push(over(full));
        self.sliding.extend((!sliding.is_empty()).then(|| over(sliding)));
        if let Some(images) = state.map(|state| &state.images).filter(|images| !images.all.is_empty()) {
            let lineage = pass.lineage(&segment);
            for row in 0..segment.rows as usize {
                let place = images.place_by(self.placing, segment.position as usize + lineage.depth(row));
                self.places.extend([self.rows + row].into_iter().chain(place).map(|word| word as u32));
            }
        }
        self.rows += segment.rows as usize;
    }

    pub fn finish(self, pass: &mut Pass) -> Spans {
        let places = pass.add_words(self.places);
        Spans { full: pass.add_segments(self.full), sliding: pass.add_segments(self.sliding), places }
    }
}
