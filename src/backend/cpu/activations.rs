//! Rows on their way into a matrix product, and their 8-bit form.

use std::cell::RefMut;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::memory::Buffers;
use super::pool::{Disjoint, span};
use super::simd::{Floats, LANES, Lanes, Path, Simd, Words, vectorized};
use crate::Result;
use crate::backend::Activations;
use crate::error::ensure;

/// The elements that share a scale.
pub(super) const BLOCK: usize = 32;
/// The rows whose blocks lie side by side, so that a product reads them as one stream.
pub(super) const GROUP: usize = 16;
/// What the types with a scale for each half of a block subtract from their codes.
pub(super) const CENTRE: i32 = 32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Block {
    /// Signed bytes, in halves of 16.
    pub codes: [[u32; 4]; 2],
    pub scale: f32,
    /// Of all codes.
    pub sum: f32,
    /// For each half, the product of its codes with `-CENTRE`.
    pub centring: [i32; 2],
}

impl Block {
    /// The index of a row's first block. Its next is [`GROUP`] further on.
    pub fn first_of(row: usize, width: usize) -> usize {
        row / GROUP * GROUP * (width / BLOCK) + row % GROUP
    }

    pub fn count(rows: usize, width: usize) -> usize {
        Activations::quantized_bytes(rows, width) / size_of::<Self>()
    }

    #[inline(always)]
    pub fn quantize<S: Simd>(s: S, values: &[Lanes; 2]) -> Self {
        // Compared as integers, NaN is above every other magnitude.
        let mut largest = 0;
        for value in values.as_flattened() {
            largest = largest.max(value.abs().to_bits());
        }
        let scale = f32::from_bits(largest) / 127.0;
        let (mut codes, mut sums) = ([[0i8; LANES]; 2], [0i32; 2]);
        if scale > 0.0 {
            for half in 0..2 {
                let steps = s.load(&values[half]) / s.splat(scale);
                let rounded = steps.max(s.splat(-127.0)).min(s.splat(127.0)).round().to_array();
                for (code, rounded) in codes[half].iter_mut().zip(rounded) {
                    *code = rounded as i8;
                    sums[half] = sums[half].wrapping_add(rounded as i32);
                }
            }
        }
        let centring = [-CENTRE * sums[0], -CENTRE * sums[1]];
        Self { codes: bytemuck::cast(codes), scale, sum: (sums[0] + sums[1]) as f32, centring }
    }
}

/// Views a multiple of 32 floats as blocks.
#[inline(always)]
pub(super) fn blocks(values: &[f32]) -> &[[Lanes; 2]] {
    values.as_chunks().0.as_chunks().0
}

#[inline(always)]
pub(super) fn blocks_mut(values: &mut [f32]) -> &mut [[Lanes; 2]] {
    values.as_chunks_mut().0.as_chunks_mut().0
}

/// The buffers of [`Activations`], borrowed for writing.
pub(super) struct Output<'a> {
    values: RefMut<'a, [f32]>,
    quantized: Option<RefMut<'a, [Block]>>,
    width: usize,
}

impl<'a> Output<'a> {
    pub fn new(buffers: &'a Buffers, output: Activations, rows: usize, width: usize) -> Result<Self> {
        ensure!(width > 0 && width.is_multiple_of(BLOCK), Internal, "rows of {width} are not whole blocks");
        let values = buffers.write(output.values, rows.saturating_mul(width))?;
        let quantized = output.quantized.map(|buffer| buffers.write(buffer, Block::count(rows, width))).transpose()?;
        Ok(Self { values, quantized, width })
    }

    pub fn writer(&mut self, path: Path) -> Writer<'_> {
        let quantized = self.quantized.as_deref_mut().map(Disjoint::new);
        Writer { path, values: Disjoint::new(&mut self.values), quantized, width: self.width }
    }
}

/// An [`Output`] that tasks share.
pub(super) struct Writer<'a> {
    path: Path,
    values: Disjoint<'a, f32>,
    quantized: Option<Disjoint<'a, Block>>,
    width: usize,
}

impl Writer<'_> {
    /// Lets `fill` compute some whole blocks of a row, and quantises them.
    ///
    /// # Safety
    /// No other task may write these columns of this row.
    pub unsafe fn write(&self, row: usize, columns: Range<usize>, fill: &mut dyn FnMut(&mut [f32])) {
        assert!(columns.end <= self.width && columns.start.is_multiple_of(BLOCK));
        // SAFETY: the caller has these columns to itself.
        let values = unsafe { self.values.part(span(row * self.width + columns.start, columns.len())) };
        fill(values);
        let Some(quantized) = &self.quantized else { return };
        let first = Block::first_of(row, self.width) + columns.start / BLOCK * GROUP;
        vectorized!(self.path, |s| for (index, values) in blocks(values).iter().enumerate() {
            // SAFETY: the block belongs to the caller's columns alone.
            let block = unsafe { quantized.part(span(first + index * GROUP, 1)) };
            block[0] = Block::quantize(s, values);
        });
    }
}
