//! The product of one panel of floats with f32 rows. Attention uses it too, with keys and values as the panels.
//!
//! Each 8 columns are decoded once and applied to every row. A row's sum takes the same steps in the same order
//! whatever else is in the batch.

use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use super::packed::{PANEL, PREFETCH, Sums, field};
use super::simd::{Floats, LANES, Path, Portable, Simd, Words, across_panel, unrolled};
use crate::weights::FP8_BLOCK;

/// The columns that are decoded together.
pub(super) const STEP: usize = 8;
/// The steps in a square: 32 columns of a panel.
pub(super) const STEPS: usize = PANEL / STEP;

pub(super) trait Element: Copy {
    /// The size of a square.
    const BYTES: usize;
    /// Up to this many rows, decoding again for each two is quicker than keeping decoded columns in memory. Elements
    /// of one byte take longer to decode.
    const FEW_ROWS: usize = if Self::BYTES < 2 * PANEL * PANEL { 2 } else { 4 };

    /// A column of the panel's square number `index`, from row `first` on.
    fn decode<S: Simd>(self, s: S, square: &[u8], index: usize, column: usize, first: usize) -> S::F;
}

/// Defines an [`Element`] from its size and its decoder.
macro_rules! element {
    ($type:ty, $bytes:expr, |$this:pat_param, $s:ident, $square:ident, $index:pat_param, $column:ident, $first:ident|
        $decode:expr) => {
        impl Element for $type {
            const BYTES: usize = $bytes;

            #[inline(always)]
            fn decode<S: Simd>(self, $s: S, $square: &[u8], $index: usize, $column: usize, $first: usize) -> S::F {
                let $this = self;
                $decode
            }
        }
    };
}

#[derive(Clone, Copy)]
pub(super) struct F32;
element!(F32, 4 * PANEL * PANEL, |_, s, square, _, column, first| {
    s.load_words(field::<S>(square, 4 * column, 4, first)).as_floats()
});

#[derive(Clone, Copy)]
pub(super) struct F16;
element!(F16, 2 * PANEL * PANEL, |_, s, square, _, column, first| s.load_f16(field::<S>(square, 2 * column, 2, first)));

/// Two columns to a word.
#[derive(Clone, Copy)]
pub(super) struct Bf16;
element!(Bf16, 2 * PANEL * PANEL, |_, s, square, _, column, first| {
    let pair = s.load_words(field::<S>(square, column / 2 * 4, 4, first));
    if column.is_multiple_of(2) { pair << 16 } else { pair & 0xffff_0000 }.as_floats()
});

/// With the multipliers along the panel.
#[derive(Clone, Copy)]
pub(super) struct Fp8<'a>(pub &'a [f32]);
element!(Fp8<'_>, PANEL * PANEL, |Fp8(scales), s, square, index, column, first| {
    s.load_fp8(field::<S>(square, column, 1, first)) * s.splat(256.0 * scales[index * PANEL / FP8_BLOCK])
});

/// An f16 scale for each row, and then signed bytes.
#[derive(Clone, Copy)]
pub(super) struct ScaledRows;
element!(ScaledRows, (2 + PANEL) * PANEL, |_, s, square, _, column, first| {
    s.load_i8(field::<S>(square, 2 + column, 1, first)).convert() * s.load_f16(field::<S>(square, 0, 2, first))
});

/// An f16 scale for each column, and then signed bytes.
#[derive(Clone, Copy)]
pub(super) struct ScaledColumns;
element!(ScaledColumns, (2 + PANEL) * PANEL, |_, s, square, _, column, first| {
    let mut scales = [0.0; PANEL];
    s.load_f16(&square[column / STEP * STEP * 2..]).store(&mut scales);
    s.load_i8(field::<S>(square, 2 + column, 1, first)).convert() * s.splat(scales[column % STEP])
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
    across_panel!(path, |s| multiply_on(s, element, panel, columns, rows, sums));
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
    let (are_few, paired) = (rows.starts.len() <= E::FEW_ROWS, if S::PAIRS { rows.starts.len() / 2 * 2 } else { 0 });
    for step in columns.start / STEP..columns.end.div_ceil(STEP) {
        let (index, within) = (step / STEPS, step % STEPS);
        let square = &panel[index * E::BYTES..][..E::BYTES];
        s.prefetch_ahead(square, PREFETCH + within * (E::BYTES / STEPS), E::BYTES / STEPS);
        let (x, encoded) =
            (&rows.steps[index * rows.block_stride + within..], Encoded { s, element, square, index, within });
        let is_whole = step * STEP >= columns.start && (step + 1) * STEP <= columns.end;
        if S::PAIRS && are_few && is_whole {
            apply_to_all(s, &encoded, x, rows.starts, paired, sums);
            continue;
        }
        let mut decoded = [s.splat(0.0); STEP];
        unrolled!(for column in [0, 1, 2, 3, 4, 5, 6, 7] {
            decoded[column] = encoded.column(column);
        });
        if !is_whole {
            for (column, weights) in decoded.iter_mut().enumerate() {
                let mask = if columns.contains(&(step * STEP + column)) { u32::MAX } else { 0 };
                *weights = (weights.to_bits() & mask).as_floats();
            }
        }
        apply_to_all(s, &decoded, x, rows.starts, paired, sums);
    }
}

/// A step of a panel.
trait Columns<S: Simd> {
    fn column(&self, column: usize) -> S::F;
}

/// Columns that are decoded as they are used: step `within` of the square number `index`.
struct Encoded<'a, S, E> {
    s: S,
    element: E,
    square: &'a [u8],
    index: usize,
    within: usize,
}

impl<S: Simd, E: Element> Columns<S> for Encoded<'_, S, E> {
    #[inline(always)]
    fn column(&self, column: usize) -> S::F {
        if S::PAIRS {
            // Otherwise the compiler decodes all columns first, and spills them.
            compiler_fence(Ordering::SeqCst);
        }
        self.element.decode(self.s, self.square, self.index, self.within * STEP + column, 0)
    }
}

impl<S: Simd> Columns<S> for [S::F; STEP] {
    #[inline(always)]
    fn column(&self, column: usize) -> S::F {
        self[column]
    }
}

/// The first `paired` rows go in twos.
#[inline(always)]
fn apply_to_all<S: Simd>(
    s: S,
    weights: &impl Columns<S>,
    x: &[[f32; STEP]],
    starts: &[u32],
    paired: usize,
    sums: &mut [Sums],
) {
    let ((start_pairs, starts), (sum_pairs, sums)) = (starts.split_at(paired), sums.split_at_mut(paired));
    if S::PAIRS {
        for ([first, second], sums) in start_pairs.as_chunks().0.iter().zip(sum_pairs.as_chunks_mut().0) {
            apply(s, weights, [&x[*first as usize], &x[*second as usize]], sums);
        }
    }
    for (start, sums) in starts.iter().zip(sums) {
        apply(s, weights, [&x[*start as usize]], std::array::from_mut(sums));
    }
}

/// Each of the `N` rows takes the steps that it would take alone.
#[inline(always)]
fn apply<S: Simd, const N: usize>(s: S, weights: &impl Columns<S>, x: [&[f32; STEP]; N], sums: &mut [Sums; N]) {
    let mut products = [weights.column(0); N];
    for row in 0..N {
        products[row] = products[row] * s.splat(x[row][0]);
    }
    unrolled!(for column in [1, 2, 3, 4, 5, 6, 7] {
        let weights = weights.column(column);
        for row in 0..N {
            products[row] = weights.mul_add(s.splat(x[row][column]), products[row]);
        }
    });
    for row in 0..N {
        let sums = sums[row].as_flattened_mut();
        (s.load(sums) + products[row]).store(sums);
    }
}

/// Converts one of the panel's rows.
pub(super) fn extract<E: Element>(element: E, panel: &[u8], row: usize, output: &mut [f32]) {
    for (index, (square, output)) in panel.chunks_exact(E::BYTES).zip(output.chunks_exact_mut(PANEL)).enumerate() {
        for (column, value) in output.iter_mut().enumerate() {
            *value = element.decode(Portable, square, index, column, row / LANES * LANES).to_array()[row % LANES];
        }
    }
}
