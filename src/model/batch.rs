//! Lays the rows of several sequences end to end, each with its pages.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Model, SequenceState};
use crate::Result;
use crate::backend::{PAGE, Pass, Segment, Span};

/// Rows of the target or of a drafter, over both kinds of page.
#[derive(Default)]
pub(crate) struct Batch {
    full: SmallVec<[Segment; 8]>,
    sliding: SmallVec<[Segment; 8]>,
    rows: usize,
}

/// A finished [`Batch`]. The two differ only in their pages, and `sliding` is empty if no layer has a window.
#[derive(Clone, Copy)]
pub(crate) struct Spans {
    pub full: Span,
    pub(super) sliding: Span,
}

impl Batch {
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
        self.rows += segment.rows as usize;
    }

    pub fn finish(self, pass: &mut Pass) -> Spans {
        Spans { full: pass.add_segments(self.full), sliding: pass.add_segments(self.sliding) }
    }
}
