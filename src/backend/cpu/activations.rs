//! Rows on their way into a matrix product, and their 8-bit form.

use std::cell::RefMut;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::context::Context;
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
    /// Signed bytes.
    pub codes: [u32; 8],
    pub scale: f32,
    /// Of all codes.
    pub sum: f32,
    /// For each half, the product of its codes with `-CENTRE`, in the form of [`Path::sums_in_16_bits`].
    pub centring: [u32; 2],
}

impl Block {
    /// The index of a row's first block. Its next is [`GROUP`] further on.
    pub fn first_of(row: usize, width: usize) -> usize {
        row / GROUP * GROUP * (width / BLOCK) + row % GROUP
    }

    #[inline(always)]
    pub fn quantize<S: Simd>(s: S, path: Path, values: &[Lanes; 2]) -> Self {
        // Compared as integers, NaN is above every other magnitude.
        let mut largest = 0;
        for value in values.as_flattened() {
            largest = largest.max(value.abs().to_bits());
        }
        let scale = f32::from_bits(largest) / 127.0;
        let mut codes = [[0; LANES]; 2];
        if scale > 0.0 {
            for half in 0..2 {
                let steps = s.load(&values[half]) / s.splat(scale);
                codes[half] = steps.max(s.splat(-127.0)).min(s.splat(127.0)).round().to_array();
            }
        }
        let (mut bytes, mut sum, mut centring) = ([[0; LANES]; 2], 0, [0; 2]);
        for half in 0..2 {
            let mut by_byte = [0u32; 4];
            for (index, &code) in codes[half].iter().enumerate() {
                bytes[half][index] = code as u8;
                by_byte[index % 4] = by_byte[index % 4].wrapping_add(code);
            }
            let [first, last] =
                [by_byte[0].wrapping_add(by_byte[1]) as i32, by_byte[2].wrapping_add(by_byte[3]) as i32];
            sum += first + last;
            centring[half] = match path.sums_in_16_bits() {
                true => bytemuck::cast([(-CENTRE * first) as i16, (-CENTRE * last) as i16]),
                false => (-CENTRE * (first + last)) as u32,
            };
        }
        Self { codes: bytemuck::cast(bytes), scale, sum: sum as f32, centring }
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
    pub fn new(cx: &Context<'a>, output: Activations, width: usize) -> Result<Self> {
        ensure!(width > 0 && width.is_multiple_of(BLOCK), Internal, "rows of {width} are not whole blocks");
        let values = cx.write(output.values)?;
        let quantized = output.quantized.map(|buffer| cx.write(buffer)).transpose()?;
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
            block[0] = Block::quantize(s, self.path, values);
        });
    }
}
