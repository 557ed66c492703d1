//! The arithmetic of a merge. As in PEFT, it is done in F32, and rounded once to the type that the model's tensor has.

use std::ops::Range;

use crate::error::{Result, ensure, error};
use crate::weights::ledger::Order;
use crate::weights::parallel::make_rows;
use crate::weights::quantize::store;
use crate::weights::tensors::Tensor;
use crate::weights::{Bytes, DType, dequantize};

/// The values that are checked at a time.
const CHUNK: usize = 1 << 20;

/// A tensor of F32, F16 or BF16. It stays in its file, and is decoded whenever it is needed.
#[derive(Clone)]
pub(super) struct Floats {
    pub shape: Vec<usize>,
    dtype: DType,
    data: Bytes,
}

pub(super) enum Change {
    Replace(Floats),
    Add(LowRank),
}

/// The update `scale * up * down`.
pub(super) struct LowRank {
    pub down: Floats,
    pub up: Floats,
    pub scale: f32,
    /// An embedding's update is transposed, and PEFT rounds it before the sum.
    pub is_embedding: bool,
    /// DoRA's length for each row of the sum.
    pub magnitudes: Option<Floats>,
}

impl Floats {
    /// A tensor of the model, or `None` if it is quantised.
    pub fn of(tensor: &Tensor) -> Option<Self> {
        let (dtype, data) = tensor.content.clone().ok().filter(|(dtype, _)| dtype.is_float())?;
        Some(Self { shape: tensor.shape.clone(), dtype, data })
    }

    /// A tensor of an adapter, which must be finite.
    pub fn checked(name: &str, tensor: &Tensor) -> Result<Self> {
        let this =
            Self::of(tensor).ok_or_else(|| error!(Unsupported, "its tensor {name} is not of F32, F16 or BF16"))?;
        ensure!(this.len() > 0, Load, "its tensor {name} is empty");
        for start in (0..this.len()).step_by(CHUNK) {
            let is_finite = this.values_in(start..this.len().min(start + CHUNK)).iter().all(|value| value.is_finite());
            ensure!(is_finite, Load, "its tensor {name} holds NaN or infinity");
        }
        Ok(this)
    }

    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    fn bytes_in(&self, range: Range<usize>) -> Bytes {
        self.data.slice(self.dtype.row_bytes(range.start)..self.dtype.row_bytes(range.end))
    }

    fn values_in(&self, range: Range<usize>) -> Vec<f32> {
        let (mut values, bytes) = (vec![0.0; range.len()], self.bytes_in(range));
        dequantize::values(self.dtype, &bytes, &mut values);
        bytes.release();
        values
    }

    fn values(&self) -> Vec<f32> {
        self.values_in(0..self.len())
    }

    fn transposed_values(&self) -> Vec<f32> {
        let (values, [rows, cols]) = (self.values(), self.rows_and_cols());
        (0..values.len()).map(|at| values[at % rows * cols + at / rows]).collect()
    }

    /// A vector counts as a column.
    fn rows_and_cols(&self) -> [usize; 2] {
        let rows = self.shape.first().copied().unwrap_or(1);
        [rows, self.len() / rows.max(1)]
    }
}

impl Change {
    /// `base` with this change, made row by row as it is read. `order` says how `base` differs from what PEFT saw.
    pub fn applied(self, base: Floats, order: Option<Order>, threads: usize) -> Result<Tensor> {
        let ([rows, cols], shape, dtype) = (base.rows_and_cols(), base.shape.clone(), base.dtype);
        let row_bytes = dtype.row_bytes(cols);
        let data = match self {
            Self::Replace(new) => {
                let own = &new.shape;
                ensure!(*own == shape, Load, "it has the shape {own:?} in the adapter, and {shape:?} in the model");
                ensure!(order.is_none(), Unsupported, "it cannot be replaced in a GGUF file; use the safetensors");
                Bytes::by_rows(rows, row_bytes, move |range| {
                    let mut bytes = vec![0; range.len() * row_bytes];
                    store(dtype, &new.values_in(range.start * cols..range.end * cols), &mut bytes);
                    bytes
                })
            }
            Self::Add(update) => {
                let own = update.shape();
                ensure!(
                    own == [rows, cols],
                    Load,
                    "it has the shape {own:?} in the adapter, and {shape:?} in the model"
                );
                let fits = update.magnitudes.as_ref().is_none_or(|it| it.len() == rows);
                ensure!(fits, Load, "its lora_magnitude_vector does not have {rows} entries");
                Bytes::by_rows(rows, row_bytes, move |range| update.added(&base, range, order.as_ref(), threads))
            }
        };
        Ok(Tensor { shape, content: Ok((dtype, data)) })
    }
}

impl LowRank {
    /// `scale * bias`, as a column.
    pub fn of_bias(bias: Floats, scale: f32) -> Self {
        let one = Floats { shape: vec![1, 1], dtype: DType::F32, data: 1_f32.to_le_bytes().to_vec().into() };
        let up = Floats { shape: vec![bias.len(), 1], ..bias };
        Self { down: one, up, scale, is_embedding: false, magnitudes: None }
    }

    fn shape(&self) -> [usize; 2] {
        let (outputs, inputs) = (self.up.shape[0], self.down.shape[1]);
        if self.is_embedding { [inputs, outputs] } else { [outputs, inputs] }
    }

    /// The bytes of these rows of the sum.
    fn added(&self, base: &Floats, rows: Range<usize>, order: Option<&Order>, threads: usize) -> Vec<u8> {
        let (rank, [_, cols], dtype) = (self.down.shape[0], self.shape(), base.dtype);
        let (left, mut right) = match self.is_embedding {
            true => (self.down.transposed_values(), self.up.transposed_values()),
            false => (self.up.values(), self.down.values()),
        };
        if let Some(Order::Columns(order)) = order {
            right = right.chunks(cols).flat_map(|row| order.iter().map(|&col| row[col])).collect();
        }
        let magnitudes = self.magnitudes.as_ref().map(Floats::values);
        let (stored, row_bytes) = (base.bytes_in(rows.start * cols..rows.end * cols), dtype.row_bytes(cols));
        let stored_bytes: &[u8] = &stored;
        let bytes = make_rows([rows.len(), cols], row_bytes, threads, |index, sum, out| {
            let row = if let Some(Order::Rows(order)) = order { order[rows.start + index] } else { rows.start + index };
            let mut update = vec![0.0; cols];
            for (factor, right) in left[row * rank..][..rank].iter().zip(right.chunks(cols)) {
                update.iter_mut().zip(right).for_each(|(update, right)| *update += factor * right);
            }
            update.iter_mut().for_each(|update| *update *= self.scale);
            if self.is_embedding {
                store(dtype, &update, out);
                dequantize::values(dtype, out, &mut update);
            }
            dequantize::values(dtype, &stored_bytes[index * row_bytes..][..row_bytes], sum);
            sum.iter_mut().zip(&update).for_each(|(weight, update)| *weight += update);
            if let Some(magnitudes) = &magnitudes {
                let length = sum.iter().map(|&weight| f64::from(weight) * f64::from(weight)).sum::<f64>().sqrt() as f32;
                sum.iter_mut().for_each(|weight| *weight *= magnitudes[row] / length);
            }
            store(dtype, sum, out);
        });
        stored.release();
        bytes
    }
}
