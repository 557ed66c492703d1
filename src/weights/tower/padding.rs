//! Widens a tower's tensors with zeros, since the kernels take rows and heads in blocks of 32.

use crate::error::Result;
use crate::weights::quantize::store;
use crate::weights::tensors::Tensors;
use crate::weights::{Bytes, DType, Matrix, dequantize};

/// A dimension that is made of equal groups, such as heads. Each group is padded by itself.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    groups: usize,
    len: usize,
}

impl Axis {
    pub fn of(len: usize) -> Self {
        Self { groups: 1, len }
    }

    pub fn times(self, count: usize) -> Self {
        Self { groups: self.groups * count, ..self }
    }

    /// The size in the file.
    pub fn stored(self) -> usize {
        self.groups * self.len
    }

    fn padded(self) -> usize {
        self.groups * self.len.next_multiple_of(32)
    }

    /// For each padded index, the index in the file, if there is one.
    fn sources(self) -> impl Iterator<Item = Option<usize>> {
        let step = self.len.next_multiple_of(32);
        (0..self.padded()).map(move |at| (at % step < self.len).then_some(at / step * self.len + at % step))
    }

    pub fn pad(self, values: &[f32]) -> Vec<f32> {
        self.sources().map(|source| source.map_or(0.0, |at| values[at])).collect()
    }
}

/// Takes `N` matrices that are stored one below the other. Quantised rows that need padding become F16.
pub(super) fn matrices<const N: usize>(
    tensors: &mut Tensors,
    name: &str,
    rows: Axis,
    cols: Axis,
) -> Result<[Matrix; N]> {
    if (rows.stored(), cols.stored()) == (rows.padded(), cols.padded()) {
        return tensors.fused(name, [rows.stored(); N], cols.stored());
    }
    let (stored_type, data) = tensors.unscaled(name, &[N * rows.stored(), cols.stored()])?;
    let keeps_rows = cols.stored() == cols.padded();
    let dtype = if keeps_rows || stored_type.is_float() { stored_type } else { DType::F16 };
    let (stored_bytes, row_bytes) = (stored_type.row_bytes(cols.stored()), dtype.row_bytes(cols.padded()));
    Ok(std::array::from_fn(|index| {
        let data = data.slice(index * rows.stored() * stored_bytes..(index + 1) * rows.stored() * stored_bytes);
        let widen = move || {
            // A block of zero bytes has a scale of zero in every type.
            let (mut bytes, mut values) = (vec![0; rows.padded() * row_bytes], vec![0.0; cols.stored()]);
            for (row, source) in bytes.chunks_mut(row_bytes).zip(rows.sources()) {
                let Some(stored) = source.map(|source| &data[source * stored_bytes..][..stored_bytes]) else {
                    continue;
                };
                if keeps_rows {
                    row.copy_from_slice(stored);
                } else {
                    dequantize::values(stored_type, stored, &mut values);
                    store(dtype, &cols.pad(&values), row);
                }
            }
            data.release();
            bytes
        };
        let data = Bytes::lazy(rows.padded() * row_bytes, widen);
        Matrix { name: name.into(), dtype, rows: rows.padded(), cols: cols.padded(), data, scales: Vec::new() }
    }))
}
