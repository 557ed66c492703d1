//! The product of one panel of floats with f32 rows. Attention uses it too, with keys and values as the panels.
//!
//! Each 8 columns are decoded into registers once and applied to every row. A row's sum takes the same steps in the
//! same order whatever else is in the batch.

use std::ops::Range;

use super::integer::{PREFETCH, Sums};
use super::packed::{PANEL, TILES, field};
use super::simd::{Floats, LANES, Path, Portable, Simd, Words, vectorized};
use crate::weights::FP8_BLOCK;

/// The columns that are decoded together.
pub(super) const STEP: usize = 8;
/// The steps in a square: 32 columns of a panel.
pub(super) const STEPS: usize = PANEL / STEP;

pub(super) trait Element: Copy {
    /// The size of a square.
    const BYTES: usize;

    /// One tile of a column of the panel's square number `index`.
    fn decode<S: Simd>(self, s: S, square: &[u8], index: usize, column: usize, tile: usize) -> S::F;
}

/// Defines an [`Element`] from its size and its decoder.
macro_rules! element {
    ($type:ty, $bytes:expr, |$this:pat_param, $s:ident, $square:ident, $index:pat_param, $column:ident, $tile:ident|
        $decode:expr) => {
        impl Element for $type {
            const BYTES: usize = $bytes;

            #[inline(always)]
            fn decode<S: Simd>(self, $s: S, $square: &[u8], $index: usize, $column: usize, $tile: usize) -> S::F {
                let $this = self;
                $decode
            }
        }
    };
}

#[derive(Clone, Copy)]
pub(super) struct F32;
element!(F32, 4 * PANEL * PANEL, |_, s, square, _, column, tile| {
    s.load_words(field(square, 4 * column, tile)).as_floats()
});

#[derive(Clone, Copy)]
pub(super) struct F16;
element!(F16, 2 * PANEL * PANEL, |_, s, square, _, column, tile| s.load_f16(field(square, 2 * column, tile)));

/// Two columns to a word.
#[derive(Clone, Copy)]
pub(super) struct Bf16;
element!(Bf16, 2 * PANEL * PANEL, |_, s, square, _, column, tile| {
    let pair = s.load_words(field(square, column / 2 * 4, tile));
    if column.is_multiple_of(2) { pair << 16 } else { pair & 0xffff_0000 }.as_floats()
});

/// With the multipliers along the panel.
#[derive(Clone, Copy)]
pub(super) struct Fp8<'a>(pub &'a [f32]);
element!(Fp8<'_>, PANEL * PANEL, |Fp8(scales), s, square, index, column, tile| {
    s.load_fp8(field(square, column, tile)) * s.splat(256.0 * scales[index * PANEL / FP8_BLOCK])
});

/// An f16 scale for each row, and then signed bytes.
#[derive(Clone, Copy)]
pub(super) struct ScaledRows;
element!(ScaledRows, (2 + PANEL) * PANEL, |_, s, square, _, column, tile| {
    s.load_i8(field(square, 2 + column, tile)).convert() * s.load_f16(field(square, 0, tile))
});

/// An f16 scale for each column, and then signed bytes.
#[derive(Clone, Copy)]
pub(super) struct ScaledColumns;
element!(ScaledColumns, (2 + PANEL) * PANEL, |_, s, square, _, column, tile| {
    let scale = s.load_f16(super::simd::array(square, column / STEP * STEP * 2)).to_array()[column % STEP];
    s.load_i8(field(square, 2 + column, tile)).convert() * s.splat(scale)
});

/// Rows of floats, in blocks of 32.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub steps: &'a [[f32; STEP]],
    /// Where in `steps` each row begins.
    pub starts: &'a [u32],
    /// From one block of a row to its next.
    pub block_stride: usize,
}

/// Adds to each of `sums` the product of its row with the panel. Columns outside `columns` count as zero whatever
/// the panel holds, if the row is finite in the steps that `columns` touches.
pub(super) fn multiply<E: Element>(
    path: Path,
    element: E,
    panel: &[u8],
    columns: Range<usize>,
    rows: Rows,
    sums: &mut [Sums],
) {
    vectorized!(path, |s| multiply_on(s, element, panel, columns, rows, sums));
}

#[inline(always)]
fn multiply_on<S: Simd, E: Element>(
    s: S,
    element: E,
    panel: &[u8],
    columns: Range<usize>,
    rows: Rows,
    sums: &mut [Sums],
) {
    let paired = if S::PAIRS { rows.starts.len() / 2 * 2 } else { 0 };
    let ((start_pairs, starts), (sum_pairs, sums)) = (rows.starts.split_at(paired), sums.split_at_mut(paired));
    for step in columns.start / STEP..columns.end.div_ceil(STEP) {
        let (index, within) = (step / STEPS, step % STEPS);
        let square = &panel[index * E::BYTES..][..E::BYTES];
        s.prefetch_ahead(square, PREFETCH + within * (E::BYTES / STEPS), E::BYTES / STEPS);
        let mut weights = [[s.splat(0.0); TILES]; STEP];
        for (column, weights) in weights.iter_mut().enumerate() {
            let column = within * STEP + column;
            *weights = [element.decode(s, square, index, column, 0), element.decode(s, square, index, column, 1)];
        }
        if step * STEP < columns.start || (step + 1) * STEP > columns.end {
            for (column, weights) in weights.iter_mut().enumerate() {
                let mask = if columns.contains(&(step * STEP + column)) { u32::MAX } else { 0 };
                *weights = [(weights[0].to_bits() & mask).as_floats(), (weights[1].to_bits() & mask).as_floats()];
            }
        }
        let x = &rows.steps[index * rows.block_stride + within..];
        if S::PAIRS {
            for ([first, second], sums) in start_pairs.as_chunks().0.iter().zip(sum_pairs.as_chunks_mut().0) {
                apply(s, &weights, [&x[*first as usize], &x[*second as usize]], sums);
            }
        }
        for (start, sums) in starts.iter().zip(&mut *sums) {
            apply(s, &weights, [&x[*start as usize]], std::array::from_mut(sums));
        }
    }
}

/// Each of the `N` rows takes the steps that it would take alone.
#[inline(always)]
fn apply<S: Simd, const N: usize>(s: S, weights: &[[S::F; TILES]; STEP], x: [&[f32; STEP]; N], sums: &mut [Sums; N]) {
    let mut products = [weights[0]; N];
    for row in 0..N {
        products[row] = [weights[0][0] * s.splat(x[row][0]), weights[0][1] * s.splat(x[row][0])];
    }
    for column in 1..STEP {
        for row in 0..N {
            let (x, [first, second]) = (s.splat(x[row][column]), products[row]);
            products[row] = [weights[column][0].mul_add(x, first), weights[column][1].mul_add(x, second)];
        }
    }
    for row in 0..N {
        for tile in 0..TILES {
            sums[row][tile] = (s.load(&sums[row][tile]) + products[row][tile]).to_array();
        }
    }
}

/// Converts one of the panel's rows.
pub(super) fn extract<E: Element>(element: E, panel: &[u8], row: usize, output: &mut [f32]) {
    for (index, (square, output)) in panel.chunks_exact(E::BYTES).zip(output.chunks_exact_mut(PANEL)).enumerate() {
        for (column, value) in output.iter_mut().enumerate() {
            *value = element.decode(Portable, square, index, column, row / LANES).to_array()[row % LANES];
        }
    }
}
