//! From an image to the tower's input: its size in tokens, and its patches.

use std::ops::RangeInclusive;

/// A token is a square of patches with this side.
pub(super) const MERGE: usize = 2;
pub(crate) const PATCHES_PER_TOKEN: usize = MERGE * MERGE;
/// What the limit on an image's tokens may be.
pub(crate) const IMAGE_TOKENS: RangeInclusive<usize> = 16..=16_384;
/// An image is named by the ids of its rows, and fewer than these could not tell all images apart.
const FEWEST_TOKENS: usize = 4;

/// An image's size in tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Grid {
    pub rows: usize,
    pub cols: usize,
}

impl Grid {
    pub fn tokens(self) -> usize {
        self.rows * self.cols
    }

    /// The rows and the columns of patches.
    pub fn patches(self) -> [usize; 2] {
        [self.rows * MERGE, self.cols * MERGE]
    }

    /// The row and the column of a patch. The patches of a token follow each other.
    pub fn place(self, patch: usize) -> [usize; 2] {
        let (token, within) = (patch / PATCHES_PER_TOKEN, patch % PATCHES_PER_TOKEN);
        [token / self.cols * MERGE + within / MERGE, token % self.cols * MERGE + within % MERGE]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Preprocessing {
    /// A patch's side, in pixels.
    pub(super) patch: usize,
    /// An image is scaled to between so many pixels.
    pub(super) pixels: [usize; 2],
    /// Of red, green and blue, on a scale of 0 to 1.
    pub(super) mean: [f32; 3],
    pub(super) deviation: [f32; 3],
}

impl Preprocessing {
    /// As transformers' `smart_resize` chooses it, with no more than `most_tokens`.
    pub fn grid(&self, (width, height): (u32, u32), most_tokens: usize) -> Grid {
        let (side, area) = ((self.patch * MERGE) as f64, (self.patch * MERGE).pow(2));
        let most_pixels = self.pixels[1].min(most_tokens * area);
        let least_pixels = self.pixels[0].min(most_pixels);
        let size = [f64::from(height), f64::from(width)];
        let mut tokens = size.map(|pixels| (pixels / side).round_ties_even() as usize);
        if tokens[0] * tokens[1] * area > most_pixels {
            let shrinking = (size[0] * size[1] / most_pixels as f64).sqrt();
            tokens = size.map(|pixels| ((pixels / shrinking / side) as usize).max(1));
        } else if tokens[0] * tokens[1] * area < least_pixels {
            let growth = (least_pixels as f64 / (size[0] * size[1])).sqrt();
            tokens = size.map(|pixels| (pixels * growth / side).ceil() as usize);
        }
        // Rounding may pass the limit, and a model's own may be too low. The longer side then gives way.
        let longer = usize::from(tokens[1] > tokens[0]);
        tokens[longer] =
            tokens[longer].clamp(FEWEST_TOKENS.div_ceil(tokens[1 - longer]), most_tokens / tokens[1 - longer]);
        Grid { rows: tokens[0], cols: tokens[1] }
    }

    /// The width and the height that an image is resized to.
    pub fn size(&self, grid: Grid) -> (u32, u32) {
        let [height, width] = grid.patches().map(|patches| (patches * self.patch) as u32);
        (width, height)
    }

    /// One patch of the resized `rgb`, normalised, a colour after another.
    pub fn patch(&self, rgb: &[u8], grid: Grid, patch: usize) -> impl Iterator<Item = f32> {
        let (side, [top, left]) = (self.patch, grid.place(patch).map(|place| place * self.patch));
        let width = self.size(grid).0 as usize;
        (0..3 * side * side).map(move |at| {
            let (colour, row, col) = (at / (side * side), at / side % side, at % side);
            let value = f32::from(rgb[3 * ((top + row) * width + left + col) + colour]) / 255.0;
            (value - self.mean[colour]) / self.deviation[colour]
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn published() -> Preprocessing {
        Preprocessing { patch: 16, pixels: [65_536, 16_777_216], mean: [0.5; 3], deviation: [0.5; 3] }
    }

    #[test]
    fn sizes_are_those_of_transformers() {
        let cases = [
            ((1024, 768), (24, 32)),
            ((1920, 1080), (34, 60)),
            ((400, 336), (10, 12)),
            ((4032, 3024), (55, 73)),
            ((100, 30), (5, 15)),
            ((1, 1), (8, 8)),
        ];
        for (size, (rows, cols)) in cases {
            assert_eq!(published().grid(size, 4096), Grid { rows, cols }, "{size:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(27), ..Default::default() })]

        #[test]
        fn every_size_keeps_the_limits(width in 1..9000u32, height in 1..9000u32, most in 16..300usize, pixels: [u16; 2]) {
            let grid = Preprocessing { pixels: pixels.map(|it| 1 + 9 * usize::from(it)), ..published() }.grid((width, height), most);
            prop_assert!((FEWEST_TOKENS..=most).contains(&grid.tokens()), "{grid:?}");
        }
    }
}
