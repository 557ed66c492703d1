//! A matrix as it lies in a file.

use std::ops::Range;

use super::parallel::make_rows;
use super::quantize::store;
use super::{Bytes, DType, dequantize};

/// The edge of the square that shares one FP8 scale.
pub(crate) const FP8_BLOCK: usize = 128;
/// About how many weights a slab has: enough work for many threads, in little memory.
const SLAB_WEIGHTS: usize = 1 << 24;

/// `rows` outputs by `cols` inputs, row after row. `cols` is a multiple of 32 and of the type's block.
#[derive(Clone)]
pub(crate) struct Matrix {
    pub name: String,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    pub data: Bytes,
    /// Multipliers: `[ceil(rows / 128), ceil(cols / 128)]` for FP8, one for NVFP4, and none for the other types.
    pub scales: Vec<f32>,
}

impl Matrix {
    pub fn scale_count(dtype: DType, rows: usize, cols: usize) -> usize {
        match dtype {
            DType::FP8 => rows.div_ceil(FP8_BLOCK) * cols.div_ceil(FP8_BLOCK),
            DType::NVFP4 => 1,
            _ => 0,
        }
    }

    /// Rows of `cols` values, each with zeros after it up to a multiple of 32.
    pub(super) fn of_floats(name: &str, cols: usize, values: &[f32]) -> Self {
        let (rows, padded) = (values.len() / cols, cols.next_multiple_of(32));
        let floats =
            values.chunks(cols).flat_map(|row| row.iter().copied().chain(std::iter::repeat_n(0.0, padded - cols)));
        let data = floats.flat_map(f32::to_le_bytes).collect::<Vec<_>>().into();
        Self { name: name.into(), dtype: DType::F32, rows, cols: padded, data, scales: Vec::new() }
    }

    pub fn row(&self, row: usize) -> &[u8] {
        let bytes = self.dtype.row_bytes(self.cols);
        &self.data[row * bytes..][..bytes]
    }

    /// Whether `other` has the same bytes, as far as they are at hand.
    pub(super) fn may_equal(&self, other: &Self) -> bool {
        let are_equal = |(own, other): (Self, Self)| {
            let is_equal = own.data[..] == other.data[..];
            own.data.release();
            other.data.release();
            is_equal
        };
        (self.dtype, self.rows, &self.scales) == (other.dtype, other.rows, &other.scales)
            && (!self.data.is_at_hand() || !other.data.is_at_hand() || self.slabs().zip(other.slabs()).all(are_equal))
    }

    /// A view of the first `rows` rows.
    pub fn first_rows(&self, rows: usize) -> Self {
        self.rows_in(0..rows)
    }

    /// A view of some rows, of which the first is a multiple of [`FP8_BLOCK`].
    fn rows_in(&self, range: Range<usize>) -> Self {
        let Self { dtype, cols, .. } = *self;
        let skipped = if dtype == DType::FP8 { Self::scale_count(dtype, range.start, cols) } else { 0 };
        let scales = self.scales.iter().copied().skip(skipped).take(Self::scale_count(dtype, range.len(), cols));
        let data = self.data.slice(range.start * dtype.row_bytes(cols)..range.end * dtype.row_bytes(cols));
        Self { name: self.name.clone(), dtype, rows: range.len(), cols, data, scales: scales.collect() }
    }

    /// Views of all rows, top to bottom. Each but the last has a multiple of [`FP8_BLOCK`] rows.
    pub(super) fn slabs(&self) -> impl Iterator<Item = Self> {
        let height = SLAB_WEIGHTS.div_ceil(self.cols).next_multiple_of(FP8_BLOCK);
        (0..self.rows).step_by(height).map(move |first| self.rows_in(first..self.rows.min(first + height)))
    }

    /// The `runs` of rows, one below the other. They are copied when the data is first read.
    pub(super) fn gather_rows(&self, runs: Vec<Range<usize>>) -> Self {
        let (source, rows) = (self.clone(), runs.iter().map(Range::len).sum::<usize>());
        let whole_blocks = runs.iter().all(|run| run.start % FP8_BLOCK == 0 && run.end % FP8_BLOCK == 0);
        let (dtype, scales) = match self.dtype {
            DType::FP8 if whole_blocks => {
                let scale_at = |row: usize| row / FP8_BLOCK * self.cols.div_ceil(FP8_BLOCK);
                let scales = runs.iter().flat_map(|run| &self.scales[scale_at(run.start)..scale_at(run.end)]);
                (DType::FP8, scales.copied().collect())
            }
            DType::FP8 if self.scales.iter().all(|scale| *scale == self.scales[0]) => {
                (DType::FP8, vec![self.scales[0]; Self::scale_count(DType::FP8, rows, self.cols)])
            }
            // Rows from different blocks cannot share a scale.
            DType::FP8 => (DType::F32, Vec::new()),
            dtype => (dtype, self.scales.clone()),
        };
        let (order, row_bytes) = (runs.into_iter().flatten().collect::<Vec<_>>(), dtype.row_bytes(self.cols));
        let data = Bytes::by_rows(rows, row_bytes, move |range| {
            let wanted = &order[range];
            let first = wanted.iter().min().map_or(0, |row| row - row % FP8_BLOCK);
            let source = source.rows_in(first..wanted.iter().max().map_or(0, |row| row + 1));
            let (mut bytes, mut values) = (Vec::with_capacity(wanted.len() * row_bytes), vec![0.0; source.cols]);
            for row in wanted.iter().map(|row| row - first) {
                if dtype == source.dtype {
                    bytes.extend_from_slice(source.row(row));
                } else {
                    source.dequantize_row(row, &mut values);
                    bytes.extend(values.iter().flat_map(|value| value.to_le_bytes()));
                }
            }
            source.data.release();
            bytes
        });
        Self { dtype, rows, data, scales, ..self.clone() }
    }

    /// Column i of the result is column `order[i]`. Floats keep their type, and any other type becomes F32.
    pub(super) fn gather_columns(&self, order: Vec<usize>) -> Self {
        let (source, cols) = (self.clone(), self.cols);
        let dtype = if self.dtype.is_float() { self.dtype } else { DType::F32 };
        let data = Bytes::by_rows(self.rows, dtype.row_bytes(cols), move |range| {
            let skipped = range.start % FP8_BLOCK;
            let source = source.rows_in(range.start - skipped..range.end);
            let bytes = make_rows([range.len(), cols], dtype.row_bytes(cols), 1, |row, values, out| {
                source.dequantize_row(skipped + row, values);
                store(dtype, &order.iter().map(|&col| values[col]).collect::<Vec<_>>(), out);
            });
            source.data.release();
            bytes
        });
        Self { dtype, data, scales: Vec::new(), ..self.clone() }
    }

    pub fn fp8_scale(&self, row: usize, col: usize) -> f32 {
        self.scales[row / FP8_BLOCK * self.cols.div_ceil(FP8_BLOCK) + col / FP8_BLOCK]
    }

    /// Writes one row's values to `out`, which is `cols` long.
    pub fn dequantize_row(&self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.cols);
        dequantize::values(self.dtype, self.row(row), out);
        if self.dtype == DType::FP8 {
            for (index, block) in out.chunks_mut(FP8_BLOCK).enumerate() {
                let scale = self.fp8_scale(row, index * FP8_BLOCK);
                block.iter_mut().for_each(|value| *value *= scale);
            }
        } else if let [scale] = self.scales[..] {
            out.iter_mut().for_each(|value| *value *= scale);
        }
    }
}
