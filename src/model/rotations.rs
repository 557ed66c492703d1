//! The tables of rotary angles that a network's layers read. Layers with the same RoPE share one.

use super::Spans;
use super::loader::Loader;
use super::scratch::Scratch;
use crate::backend::{Buffer, Program, Side};
use crate::weights::Rope;

/// Each table's RoPE, with the sides that read it.
#[derive(Default)]
pub(super) struct Rotations(Vec<(Rope, Vec<Side>)>);

/// One of the tables.
#[derive(Clone, Copy)]
pub(super) struct Rotation(usize);

impl Rotation {
    pub fn buffer(self, scratch: &Scratch) -> Buffer {
        scratch.rotations[self.0]
    }
}

impl Rotations {
    pub fn add(&mut self, loader: &mut Loader, side: Side, rope: &Rope) -> Rotation {
        let index = self.0.iter().position(|(known, _)| known == rope).unwrap_or_else(|| {
            self.0.push((rope.clone(), Vec::new()));
            self.0.len() - 1
        });
        let (sides, widths) = (&mut self.0[index].1, &mut loader.footprint.widths);
        if !sides.contains(&side) && !rope.frequencies.is_empty() {
            sides.push(side);
        }
        widths.rotation = widths.rotation.max(2 * rope.frequencies.len());
        widths.rotations = widths.rotations.max(index + 1);
        Rotation(index)
    }

    /// Writes the angles of the batch's rows to each side that reads them, and ends on the main side.
    pub fn write(&self, program: &mut Program, scratch: &[Scratch], batch: Spans) {
        let mut places: Vec<_> = program.positions(batch.full).into_iter().map(|position| [position; 3]).collect();
        for [row, place @ ..] in program.words(batch.places).as_chunks::<4>().0 {
            places[*row as usize] = place.map(|word| word as usize);
        }
        for (index, (rope, sides)) in self.0.iter().enumerate() {
            let angles = places.iter().flat_map(|&place| rope.rotation(place)).flatten();
            let words: Vec<u32> = angles.map(f32::to_bits).collect();
            for &side in sides {
                program.switch(side, None);
                program.write(scratch[side.0].rotations[index], words.iter().copied());
            }
        }
        program.switch(Side::MAIN, None);
    }
}
