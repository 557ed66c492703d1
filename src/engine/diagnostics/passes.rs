//! Single passes of the target, timed outside any request.

use std::collections::HashSet;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::backend::{KernelTime, Op, Route, Routing, Side, Ticket, Weights};
use crate::error::ensure;
use crate::model::{Input, Kept, Model, Query, SequenceState};
use crate::speculate::Decoder;
use crate::{Backend, Engine, Result};

/// Enough for a steady mean of how rows are routed.
const ROUTED_ROWS: usize = 64;

/// The times of [`time_passes`].
#[derive(Clone, Debug)]
pub struct PassTimes {
    pub prefill: Duration,
    /// For each width, the best time.
    pub steps: Vec<Duration>,
    /// For each width, the kernels of one more pass, if a profile was asked for.
    pub kernels: Vec<Vec<KernelTime>>,
    /// For each width, the round trips to other machines in a pass, and the bytes in both directions.
    pub traffic: Vec<[u64; 2]>,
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
    engine.with_decoder(move |decoder| {
        let capacity = decoder.model.capacity;
        let (most, context) = (capacity.logit_rows, capacity.context);
        ensure!(
            widths.iter().all(|width| (1..=most).contains(width)),
            InvalidInput,
            "a width must be from 1 to {most}"
        );
        let tokens = depth.saturating_add(repeats.saturating_add(profile.into()).saturating_mul(widths.iter().sum()));
        ensure!(tokens <= context, TooLong, "the benchmark needs a context of {tokens} tokens, and has {context}");
        let mut state = decoder.model.open(0, false);
        let mut measure = || {
            let mut prefill = Duration::ZERO;
            while state.position() < depth {
                let left = depth - state.position();
                let rows = decoder.model.prompt_rows_together(left).min(capacity.prefill_chunk);
                prefill += time_pass(decoder, &mut state, rows, usize::from(rows == left))?;
            }
            let (mut steps, mut traffic) = (vec![Duration::MAX; widths.len()], vec![[0; 2]; widths.len()]);
            for _ in 0..repeats {
                for ((best, traffic), &rows) in steps.iter_mut().zip(&mut traffic).zip(&widths) {
                    let before = traffic_so_far(decoder);
                    *best = time_pass(decoder, &mut state, rows, rows)?.min(*best);
                    let after = traffic_so_far(decoder);
                    *traffic = [after[0] - before[0], after[1] - before[1]];
                }
            }
            let mut kernels = Vec::new();
            for &rows in widths.iter().filter(|_| profile) {
                decoder.devices.on(Side::MAIN).profile(true);
                time_pass(decoder, &mut state, rows, rows)?;
                kernels.push(decoder.devices.on(Side::MAIN).profile(false));
            }
            Ok(PassTimes { prefill, steps, kernels, traffic })
        };
        let times = measure();
        decoder.model.close(state);
        times
    })
}

/// The bytes of weights, as a file holds them, that a step of one row reads: of experts, only those chosen.
pub fn step_bytes(engine: &Engine) -> Result<usize> {
    engine.with_decoder(|decoder| {
        let (model, tokens) = (&mut decoder.model, &[0]);
        let mut state = model.open(0, false);
        let recorded = model.record_forward(&mut [Input::certain(&mut state, tokens, 1)]);
        let size = |weights: Weights| weights.shape.rows * weights.shape.dtype.row_bytes(weights.shape.cols);
        let bytes = model.program.ops.iter().map(|op| match op {
            Op::MatMul(product) => size(product.weights),
            Op::ExpertMatMul(product) => size(product.weights) * product.routing.chosen,
            _ => 0,
        });
        let bytes = bytes.sum();
        model.program.clear();
        model.close(state);
        recorded.map(|()| bytes)
    })
}

/// How many different experts a layer reads, on average, in a pass of each width over the tokens of [`time_passes`].
/// It is empty for a dense model, and unless all of it runs on the CPU.
pub fn experts_read(engine: &Engine, widths: &[usize]) -> Result<Vec<f64>> {
    if engine.info().backend != Backend::Cpu || engine.info().memory.devices.len() > 1 {
        return Ok(Vec::new());
    }
    let widths = widths.to_vec();
    engine.with_decoder(move |decoder| {
        let model = &mut decoder.model;
        let tokens =
            arbitrary_tokens(model, 0..ROUTED_ROWS.min(model.capacity.prefill_chunk).min(model.capacity.context));
        let mut state = model.open(0, false);
        let recorded = model.record_forward(&mut [Input::certain(&mut state, &tokens, 0)]);
        let mut reads = Vec::new();
        for op in std::mem::take(&mut model.program.ops) {
            if let Op::Route(Route { logits, routing }) = op {
                reads.push((model.program.read(logits, 0, 0, routing.rows * routing.experts), routing));
            }
            model.program.push(op);
        }
        if recorded.is_err() || reads.is_empty() {
            model.program.clear();
            model.close(state);
            return recorded.map(|()| Vec::new());
        }
        let results = model.run(&mut decoder.devices);
        model.close(state);
        let results = results?;
        let choices = |&(ticket, routing): &(Ticket, Routing)| -> Vec<Vec<usize>> {
            let rows = bytemuck::cast_slice::<u32, f32>(&results[ticket]).chunks(routing.experts);
            rows.map(|logits| largest(logits, routing.chosen)).collect()
        };
        let layers: Vec<_> = reads.iter().map(choices).collect();
        let mean = |&width: &usize| {
            let passes = layers.iter().flat_map(|rows| rows.windows(width.clamp(1, rows.len())));
            let counts: Vec<usize> = passes.map(|rows| rows.iter().flatten().collect::<HashSet<_>>().len()).collect();
            (!counts.is_empty()).then(|| counts.iter().sum::<usize>() as f64 / counts.len() as f64)
        };
        Ok(widths.iter().filter_map(mean).collect())
    })
}

fn traffic_so_far(Decoder { devices, .. }: &mut Decoder) -> [u64; 2] {
    let remote = devices.sides().map(|side| devices.on(side).counters()).filter(|counters| counters.bytes_sent > 0);
    remote.fold([0; 2], |[trips, bytes], own| [trips + own.host_waits, bytes + own.bytes_sent + own.bytes_read_back])
}

fn largest(values: &[f32], count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    order.truncate(count);
    order
}

fn arbitrary_tokens(model: &Model, positions: Range<usize>) -> Vec<u32> {
    positions.map(|at| (at * 7 % model.logits.vocabulary.min(700)) as u32).collect()
}

fn time_pass(decoder: &mut Decoder, state: &mut SequenceState, rows: usize, logits: usize) -> Result<Duration> {
    let (model, start) = (&mut decoder.model, state.position());
    let tokens = arbitrary_tokens(model, start..start + rows);
    let began = Instant::now();
    model.record_forward(&mut [Input::certain(state, &tokens, logits)])?;
    let queries: Vec<_> = (0..logits).map(Query::greedy).collect();
    model.logits.rank_and_read(&mut model.program, model.logits.best, &queries);
    model.commit(&mut [Kept { state, tokens: &tokens, path: &[], redecode: false }]);
    model.run(&mut decoder.devices)?;
    Ok(began.elapsed())
}
