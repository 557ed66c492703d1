//! Quantising at load: which type each matrix gets, and the work itself.
//!
//! `fit` finds the levels for a group of weights, and `blocks` stores them.

mod blocks;
mod fit;

pub(super) use blocks::encode;
use rayon::ThreadPoolBuilder;
use rayon::prelude::*;

use super::{Bytes, DType, DenseWeights, FfnWeights, KvWeights, LayerWeights, Matrix, MixerWeights, TargetWeights};
use crate::error::{Result, ensure};

/// About how many weights a thread takes at a time.
const TASK_WEIGHTS: usize = 1 << 18;

/// A choice of type for every matrix, named as llama.cpp names its files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types)]
pub(crate) enum Recipe {
    Q8_0,
    /// Q4_K, with Q6_K for the head and for the values and down projections of about half the layers.
    Q4_K_M,
}

impl Recipe {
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
    let (name, matrices) = (target.name.clone(), quantizable(&mut target));
    for (matrix, _) in &matrices {
        ensure!(
            !matrix.dtype.is_integer(),
            InvalidInput,
            "{name} is already quantised: its tensor {} has the type {}",
            matrix.name,
            matrix.dtype
        );
    }
    for (matrix, sensitive) in matrices {
        *matrix = matrix.quantized(recipe.dtype(matrix.cols, sensitive), threads);
    }
    Ok(target)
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
        quantized(self, dtype, threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from)))
    }
}

/// `source` in Q8_0, Q5_0, Q4_K or Q6_K. The work is done when the data is first read.
pub(super) fn quantized(source: &Matrix, dtype: DType, threads: usize) -> Matrix {
    let (name, rows, cols, source) = (source.name.clone(), source.rows, source.cols, source.clone());
    let data = Bytes::lazy(rows * dtype.row_bytes(cols), move || {
        let bytes = encode_rows(&source, dtype, threads);
        source.data.release();
        bytes
    });
    Matrix { name, dtype, rows, cols, data, scales: Vec::new() }
}

fn encode_rows(source: &Matrix, dtype: DType, threads: usize) -> Vec<u8> {
    let (row_bytes, task_rows) = (dtype.row_bytes(source.cols), TASK_WEIGHTS.div_ceil(source.cols));
    let mut bytes = vec![0; source.rows * row_bytes];
    let encode_task = |(task, rows): (usize, &mut [u8])| {
        let mut values = vec![0.0; source.cols];
        for (row, out) in rows.chunks_mut(row_bytes).enumerate() {
            source.dequantize_row(task * task_rows + row, &mut values);
            encode(dtype, &values, out);
        }
    };
    let (threads, task_bytes) = (threads.min(source.rows.div_ceil(task_rows)), task_rows * row_bytes);
    if !in_pool(threads, || bytes.par_chunks_mut(task_bytes).enumerate().for_each(encode_task)) {
        bytes.chunks_mut(task_bytes).enumerate().for_each(encode_task);
    }
    bytes
}

/// Runs `work` on a pool of `threads`. Returns false, with nothing done, if there is only one or they cannot start.
fn in_pool(threads: usize, work: impl FnOnce() + Send) -> bool {
    let pool = (threads > 1).then(|| ThreadPoolBuilder::new().num_threads(threads).build());
    let Some(Ok(pool)) = pool else { return false };
    // A plain thread waits for the pool. The caller may be another pool's worker, which would take that pool's tasks
    // while it waits, and hang in one that reads the very bytes being made.
    std::thread::scope(|scope| std::thread::Builder::new().spawn_scoped(scope, || pool.install(work)).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_has_the_threads_that_were_asked_for() {
        let mut threads = 0;
        assert!(in_pool(3, || threads = rayon::current_num_threads()));
        assert!(threads == 3 && !in_pool(1, || unreachable!()));
    }
}
