//! Attention within a tree. Sums are grouped by position, so each row's ancestors are put in the places of their
//! positions, and then take the way that a chain's keys take.

use std::ops::Range;

use smallvec::SmallVec;

use super::{CHUNK, Shared, Unit, pieces, within};
use crate::backend::PAGE;
use crate::backend::cpu::float::{Element, F16};
use crate::backend::cpu::kv::value_bytes;
use crate::backend::cpu::packed::{PANEL, Sums};

impl Unit<'_> {
    fn path(&self, row: usize) -> SmallVec<[usize; 16]> {
        self.shared.pass.lineage(self.segment).path(self.rows.start + row)
    }

    /// For the chunk from `start`. An ancestor never lies before its position, so no score is lost before it moves.
    pub(super) fn move_scores_to_positions(&self, start: usize, scores: &mut [Sums]) {
        let (first, count, group) = (self.segment.position as usize, self.queries(), self.shared.group);
        for row in 0..self.rows.len() {
            for (depth, ancestor) in self.path(row).into_iter().enumerate() {
                if ancestor == depth || !(start..start + CHUNK).contains(&(first + depth)) {
                    continue;
                }
                let (from, to) = (first + ancestor - start, first + depth - start);
                for query in row * group..(row + 1) * group {
                    let score = scores[from / PANEL * count + query].as_flattened()[from % PANEL];
                    scores[to / PANEL * count + query].as_flattened_mut()[to % PANEL] = score;
                }
            }
        }
    }

    /// Adds each row's values from position `fork` on, as far as they are in the chunk from `start`.
    pub(super) fn add_branch_values(
        &self,
        start: usize,
        fork: usize,
        seen_by: &[Range<usize>],
        weights: &[Sums],
        outputs: &mut [Sums],
    ) {
        let Shared { op, layout, values, .. } = *self.shared;
        let (first, count, format) = (self.segment.position as usize, self.queries(), op.cache.format);
        let gathered = &mut [0u32; PAGE / PANEL * F16::BYTES / 4];
        let gathered: &mut [u8] = bytemuck::cast_slice_mut(gathered);
        for row in 0..self.rows.len() {
            let (path, seen) = (self.path(row), seen_by[row].start.max(fork)..seen_by[row].end);
            for page in pieces(&within(&seen, start, CHUNK), PAGE) {
                let (start, weights) = (start + page * PAGE, &weights[page * PAGE / PANEL * count..]);
                let keys = within(&seen, start, PAGE);
                for (block, outputs) in outputs.chunks_mut(count).enumerate() {
                    for key in keys.clone() {
                        let place = (start + key).checked_sub(first).map_or(start + key, |depth| first + path[depth]);
                        let square = self.page(place) + (block * PAGE + place % PAGE) / PANEL * layout.square;
                        let to = value_bytes(format, key / PANEL * layout.square, key % PANEL);
                        for (from, to) in value_bytes(format, square, place % PANEL).into_iter().zip(to) {
                            gathered[to].copy_from_slice(&values[from]);
                        }
                    }
                    self.add_values(gathered, keys.clone(), weights, row..row + 1, outputs);
                }
            }
        }
    }
}
