//! Single passes of the target, timed outside any request.

use std::time::{Duration, Instant};

use crate::backend::{KernelTime, Op, Side, Weights};
use crate::error::ensure;
use crate::model::{Feed, Kept, Query, Sequence};
use crate::speculate::Decoder;
use crate::{Engine, Result};

/// The times of [`time_passes`].
#[derive(Clone, Debug)]
pub struct PassTimes {
    pub prefill: Duration,
    /// For each width, the best time.
    pub steps: Vec<Duration>,
    /// For each width, the kernels of one more pass, if a profile was asked for.
    pub kernels: Vec<Vec<KernelTime>>,
}

/// Times a prefill of `depth` tokens (0 for none), and after it `repeats` target passes of each width, with logits and
/// their argmax for every row. The tokens are arbitrary.
pub fn time_passes(
    engine: &Engine,
    depth: usize,
    widths: &[usize],
    repeats: usize,
    profile: bool,
) -> Result<PassTimes> {
    let widths = widths.to_vec();
    engine.errand(move |decoder| {
        let capacity = decoder.model.capacity;
        let (most, context) = (capacity.logit_rows, capacity.context);
        ensure!(
            widths.iter().all(|width| (1..=most).contains(width)),
            InvalidInput,
            "a width must be from 1 to {most}"
        );
        let tokens = depth.saturating_add(repeats.saturating_add(profile.into()).saturating_mul(widths.iter().sum()));
        ensure!(tokens <= context, TooLong, "the benchmark needs a context of {tokens} tokens, and has {context}");
        let mut sequence = decoder.model.open(0, false);
        let mut measure = || {
            let mut prefill = Duration::ZERO;
            while sequence.position() < depth {
                let left = depth - sequence.position();
                let rows = left.min(capacity.prefill_chunk);
                prefill += time_pass(decoder, &mut sequence, rows, usize::from(rows == left))?;
            }
            let mut steps = vec![Duration::MAX; widths.len()];
            for _ in 0..repeats {
                for (best, &rows) in steps.iter_mut().zip(&widths) {
                    *best = time_pass(decoder, &mut sequence, rows, rows)?.min(*best);
                }
            }
            let mut kernels = Vec::new();
            for &rows in widths.iter().filter(|_| profile) {
                decoder.split.on(Side::Device).profile(true);
                time_pass(decoder, &mut sequence, rows, rows)?;
                kernels.push(decoder.split.on(Side::Device).profile(false));
            }
            Ok(PassTimes { prefill, steps, kernels })
        };
        let times = measure();
        decoder.model.close(sequence);
        times
    })
}

/// The bytes of weights, as a file holds them, that a step of one row reads: of experts, only those chosen.
pub fn step_bytes(engine: &Engine) -> Result<usize> {
    engine.errand(|decoder| {
        let (model, tokens) = (&mut decoder.model, &[0]);
        let mut sequence = model.open(0, false);
        let fed = model.feed(&mut [Feed { sequence: &mut sequence, tokens, tentative: false, logits: 1 }]);
        let size = |weights: Weights| weights.shape.rows * weights.shape.dtype.row_bytes(weights.shape.cols);
        let bytes = model.program.ops.iter().map(|op| match op {
            Op::MatMul(product) => size(product.weights),
            Op::ExpertMatMul(product) => size(product.weights) * product.routing.chosen,
            _ => 0,
        });
        let bytes = bytes.sum();
        model.program.clear();
        model.close(sequence);
        fed.map(|()| bytes)
    })
}

fn time_pass(decoder: &mut Decoder, sequence: &mut Sequence, rows: usize, logits: usize) -> Result<Duration> {
    let (model, start) = (&mut decoder.model, sequence.position());
    let tokens: Vec<u32> = (start..start + rows).map(|at| (at * 7 % model.logits.vocabulary.min(700)) as u32).collect();
    let began = Instant::now();
    model.feed(&mut [Feed { sequence, tokens: &tokens, tentative: false, logits }])?;
    if logits > 0 {
        let queries: Vec<_> = (0..logits).map(|row| Query { row, scale: 1.0, noise: None }).collect();
        model.logits.rank(&mut model.program, model.logits.best, &queries);
        model.logits.best.read(&mut model.program, logits);
    }
    model.commit(&mut [Kept { sequence, tokens: &tokens, redecode: false }]);
    decoder.run()?;
    Ok(began.elapsed())
}
