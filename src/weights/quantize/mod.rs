//! Quantising at load: which type each matrix gets, and the work itself.
//!
//! `fit` finds the levels for a group of weights, and `blocks` stores them.

mod blocks;
mod fit;

pub(super) use blocks::encode;
use half::{bf16, f16};

use super::parallel::{make_rows, threads_or_all};
use super::{Bytes, DType, DenseWeights, FfnWeights, KvWeights, LayerWeights, Matrix, MixerWeights, TargetWeights};
use crate::error::{Result, ensure};

/// A choice of type for every matrix, named as llama.cpp names its files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types)]
pub(crate) enum Recipe {
    Q8_0,
    /// Q4_K, with Q6_K for the head and for the values and down projections of about half the layers.
    Q4_K_M,
}

impl Recipe {
    pub fn name(self) -> &'static str {
        match self {
            Self::Q8_0 => "q8_0",
            Self::Q4_K_M => "q4_k_m",
        }
    }

    /// Rows that are not whole blocks of 256 take the next finer type with blocks of 32.
    fn dtype(self, cols: usize, sensitive: bool) -> DType {
        match (self, sensitive, cols.is_multiple_of(256)) {
            (Self::Q8_0, ..) | (Self::Q4_K_M, true, false) => DType::Q8_0,
            (Self::Q4_K_M, true, true) => DType::Q6_K,
            (Self::Q4_K_M, false, true) => DType::Q4_K,
            (Self::Q4_K_M, false, false) => DType::Q5_0,
        }
    }
}

/// Whether Q4_K_M spends more bits on this layer: the first and last eighth, and every third between.
pub(super) fn is_sensitive_layer(index: usize, layers: usize) -> bool {
    index < layers / 8 || index >= 7 * layers / 8 || (index - layers / 8) % 3 == 2
}

/// Gives the matrices of a target in floats or FP8 the types of `recipe`. Routers stay as they are, and so do
/// experts that were trained in MXFP4.
///
/// Returns at once, so a memory plan costs nothing. A matrix is quantised when its data is first read, on
/// `threads` threads (`None`: one for each processor), whose number changes no byte.
pub(crate) fn quantize_target(
    mut target: TargetWeights,
    recipe: Recipe,
    threads: Option<usize>,
) -> Result<TargetWeights> {
    for (matrix, dtype) in choose_types(&mut target, recipe)? {
        *matrix = matrix.quantized(dtype, threads);
    }
    Ok(target)
}

/// Each matrix that `recipe` changes, with its new type. A target that is quantised already is refused.
pub(super) fn choose_types(target: &mut TargetWeights, recipe: Recipe) -> Result<Vec<(&mut Matrix, DType)>> {
    let name = target.name.clone();
    let choose = |(matrix, sensitive): (_, bool)| {
        let &mut Matrix { name: ref tensor, dtype, cols, .. } = matrix;
        ensure!(
            !dtype.is_integer(),
            InvalidInput,
            "{name} is already quantised: its tensor {tensor} has the type {dtype}"
        );
        Ok((matrix, recipe.dtype(cols, sensitive)))
    };
    quantizable(target).into_iter().map(choose).collect()
}

/// Each matrix that a recipe changes, and whether it is one of those that the output is most sensitive to.
fn quantizable(target: &mut TargetWeights) -> Vec<(&mut Matrix, bool)> {
    let (mut all, layers) = (vec![(&mut target.embedding, target.head.is_none())], target.layers.len());
    all.extend(target.head.iter_mut().map(|head| (head, true)));
    all.extend(target.layer_inputs.iter_mut().flat_map(|it| [(&mut it.table, true), (&mut it.projection, false)]));
    for (index, layer) in target.layers.iter_mut().enumerate() {
        all.extend(quantizable_in_layer(layer, is_sensitive_layer(index, layers)));
    }
    all
}

fn quantizable_in_layer(layer: &mut LayerWeights, sensitive_layer: bool) -> Vec<(&mut Matrix, bool)> {
    let (mut ordinary, mut sensitive) = match &mut layer.mixer {
        MixerWeights::Attention(it) => {
            let (mut ordinary, mut sensitive) = (vec![&mut it.query.matrix, &mut it.output.matrix], Vec::new());
            if let KvWeights::Own(own) = &mut it.kv {
                ordinary.push(&mut own.key.matrix);
                sensitive.extend(own.value.iter_mut().map(|value| &mut value.matrix));
            }
            (ordinary, sensitive)
        }
        MixerWeights::Delta(it) => (vec![&mut it.gate, &mut it.alpha, &mut it.beta, &mut it.output], vec![&mut it.qkv]),
    };
    let dense = match &mut layer.ffn {
        FfnWeights::Dense(dense) => Some(dense),
        FfnWeights::Experts(experts) => {
            if experts.down[0].dtype != DType::MXFP4 {
                ordinary.extend(experts.gate.iter_mut().chain(&mut experts.up));
                sensitive.extend(&mut experts.down);
            }
            experts.shared.as_mut().map(|shared| &mut shared.ffn)
        }
    };
    if let Some(DenseWeights { gate, up, down, .. }) = dense {
        ordinary.extend([gate, up]);
        sensitive.push(down);
    }
    ordinary.extend(layer.input_gate.iter_mut().flat_map(|it| [&mut it.gate, &mut it.output]));
    let ordinary = ordinary.into_iter().map(|matrix| (matrix, false));
    ordinary.chain(sensitive.into_iter().map(|matrix| (matrix, sensitive_layer))).collect()
}

impl Matrix {
    /// This matrix in another type, by default on a thread for each processor.
    pub fn quantized(&self, dtype: DType, threads: Option<usize>) -> Matrix {
        quantized(self, dtype, threads_or_all(threads))
    }
}

/// `source` in Q8_0, Q5_0, Q4_K or Q6_K. The work is done when the data is first read.
pub(super) fn quantized(source: &Matrix, dtype: DType, threads: usize) -> Matrix {
    let (name, rows, cols, source) = (source.name.clone(), source.rows, source.cols, source.clone());
    let len = rows * dtype.row_bytes(cols);
    let data = Bytes::lazy(len, move || {
        let mut bytes = Vec::with_capacity(len);
        converted_slabs(&source, dtype, threads).for_each(|slab| bytes.extend_from_slice(&slab));
        bytes
    });
    Matrix { name, dtype, rows, cols, data, scales: Vec::new() }
}

/// The bytes of `source` in `dtype`, a [slab](Matrix::slabs) at a time. The source's pages are given back on the way.
pub(super) fn converted_slabs(source: &Matrix, dtype: DType, threads: usize) -> impl Iterator<Item = Vec<u8>> {
    source.slabs().map(move |slab| {
        let bytes = match dtype == slab.dtype {
            true => slab.data.to_vec(),
            false => make_rows([slab.rows, slab.cols], dtype.row_bytes(slab.cols), threads, |row, values, out| {
                slab.dequantize_row(row, values);
                store(dtype, values, out);
            }),
        };
        slab.data.release();
        bytes
    })
}

/// Writes `values` as floats, rounded to the nearest, or in one of the types that [`encode`] makes.
pub(super) fn store(dtype: DType, values: &[f32], out: &mut [u8]) {
    fn each<const N: usize>(values: &[f32], out: &mut [u8], bytes: impl Fn(f32) -> [u8; N]) {
        out.as_chunks_mut().0.iter_mut().zip(values).for_each(|(out, &value)| *out = bytes(value));
    }
    match dtype {
        DType::F32 => each(values, out, f32::to_le_bytes),
        DType::F16 => each(values, out, |value| f16::from_f32(value).to_le_bytes()),
        DType::BF16 => each(values, out, |value| bf16::from_f32(value).to_le_bytes()),
        _ => encode(dtype, values, out),
    }
}
