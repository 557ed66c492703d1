//! The gated delta net. A task is one value head of one sequence.
//!
//! A state matrix lies in strips of 32 value columns, which do not affect each other; a strip stays in the first-level
//! cache while it takes a run of rows. A record row holds the channels before the convolution, the keys and values
//! after it at their channels, and each head's decay and strength. A conv window holds three rows, oldest first.

mod recurrence;

use std::ops::Range;

use self::recurrence::{Head, State, Step, recur};
use super::activations::Output;
use super::context::Context;
use super::memory::Parts;
use super::pool::{Disjoint, span};
use super::rows::{rms_norm, sigmoid, sum_of_squares};
use super::simd::{Floats, LANES, Path, Simd, lanes, lanes_mut, vectorized};
use crate::Result;
use crate::backend::{DeltaNet, DeltaState, Pass, Segment, Span, Visit};
use crate::error::ensure;
use crate::weights::{CONV_TAPS, DeltaShape};

const MAX_HEAD_DIM: usize = 128;
/// The rows that are prepared together and then taken by each strip in turn.
const RUN: usize = 16;
const WINDOW: usize = CONV_TAPS - 1;
const L2_EPS: f32 = 1e-6;

/// A task's scratch.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Scratch {
    steps: [Step; RUN],
    taps: [[Head; CONV_TAPS]; 3],
    state: [Head; MAX_HEAD_DIM],
}

impl Scratch {
    fn of(words: &mut [f32]) -> &mut Self {
        &mut bytemuck::cast_slice_mut(&mut words[..size_of::<Self>() / 4])[0]
    }
}

/// Where the query, key and value of a value head begin among the channels, and whether it is its key head's first.
fn channels_of(shape: DeltaShape, head: usize) -> ([usize; 3], bool) {
    let DeltaShape { key_heads, value_heads, head_dim, tiled_heads } = shape;
    let ratio = value_heads / key_heads;
    let (key_head, rank) =
        if tiled_heads { (head % key_heads, head / key_heads) } else { (head / ratio, head % ratio) };
    ([key_head, key_heads + key_head, 2 * key_heads + head].map(|head| head * head_dim), rank == 0)
}

fn record_rows(pass: &Pass, segment: &Segment) -> Option<Range<usize>> {
    segment.record.map(|first| span(first as usize, pass.reach(segment)))
}

/// Checks that each segment has an entry and record rows of its own, and returns the shape of the matrices' buffer.
fn check(cx: &Context, state: &DeltaState, segments: &[Segment]) -> Result<Parts> {
    let shape @ DeltaShape { key_heads, value_heads, head_dim, .. } = state.shape;
    let supported = matches!(head_dim, 32 | 64 | 128) && value_heads > 0 && value_heads.is_multiple_of(key_heads);
    ensure!(supported, Internal, "a delta net cannot have the shape {shape:?}");
    for (index, segment) in segments.iter().enumerate() {
        ensure!(segment.parents.len == 0 || segment.record.is_some(), Internal, "a tree has no record");
        let rows = record_rows(cx.pass, segment).unwrap_or_default();
        let clashes = |other: &Segment| {
            other.state == segment.state
                || record_rows(cx.pass, other).is_some_and(|other| other.start < rows.end && rows.start < other.end)
        };
        ensure!(!segments[..index].iter().any(clashes), Internal, "two segments share a state or a record");
    }
    cx.parts(state.record)?;
    cx.parts(state.windows)?;
    Ok(cx.parts(state.matrices)?.0)
}

fn cycles(shape: DeltaShape, segments: usize, rows: usize) -> usize {
    shape.value_heads * DeltaState::matrix_words(shape) * (4 * segments + rows) / 6
}

pub(super) fn delta_net(cx: &Context, op: &DeltaNet) -> Result<()> {
    let (path, shape, (segments, rows)) = (cx.path, op.state.shape, cx.batch(op.batch)?);
    let (parts, pass) = (check(cx, &op.state, segments)?, cx.pass);
    ensure!(segments.iter().all(|segment| segment.path.len == 0), Internal, "only a replay has a path");
    let walks: Vec<_> = segments.iter().map(|segment| pass.walk(segment)).collect();
    let (heads, dim, channels) = (shape.value_heads, shape.head_dim, shape.channels());
    let (matrix_words, record_words) = (DeltaState::matrix_words(shape), DeltaState::record_words(shape));
    let read = |buffer| cx.read::<f32>(buffer);
    let (qkv, gate) = (&*read(op.qkv)?, &*read(op.gate)?);
    let (alpha, beta) = (&*read(op.alpha)?, &*read(op.beta)?);
    let (decay, dt_bias, norm) = (&*read(op.decay)?, &*read(op.dt_bias)?, &*read(op.norm)?);
    let conv = &*cx.read::<[f32; CONV_TAPS]>(op.conv)?;
    let windows = &mut *cx.buffers.whole_mut::<f32>(op.state.windows)?;
    let (matrices, record) =
        (&mut *cx.buffers.whole_mut(op.state.matrices)?, &mut *cx.buffers.whole_mut(op.state.record)?);
    let (matrices, record) = (Disjoint::<f32>::new(matrices), Disjoint::<f32>::new(record));
    let mut output = Output::new(cx, op.output, heads * dim)?;
    let writer = output.writer(path);

    cx.pool.run(heads * segments.len(), cycles(shape, segments.len(), rows), &|task, scratch| {
        let (head, segment) = (task / segments.len(), &segments[task % segments.len()]);
        let (Scratch { steps, taps, state: copy }, (starts, leads)) = (Scratch::of(scratch), channels_of(shape, head));
        let first_row = segment.first_row as usize;
        // SAFETY: no other segment has this entry, and each task of a segment has its own head.
        let stored =
            unsafe { matrices.part(span(head * parts.stride + segment.state as usize * matrix_words, matrix_words)) };
        let (state, origin) = match segment.record {
            Some(_) => (&mut copy.as_flattened_mut()[..matrix_words], (segment.position > 0).then_some(&*stored)),
            None => (stored, None),
        };
        let lineage = pass.lineage(segment);
        let before = |index: usize| {
            let parent = index.checked_sub(WINDOW).and_then(|row| lineage.parent(row));
            parent.map_or(index - 1, |row| row + WINDOW)
        };
        // The channels from `start` of the segment's row `index - WINDOW`.
        let unconvolved = |index: usize, start: usize| match index.checked_sub(WINDOW) {
            Some(row) => &qkv[(first_row + row) * channels + start..][..dim],
            None if segment.position == 0 => &[0.0; MAX_HEAD_DIM][..dim],
            None => &windows[(segment.state as usize * WINDOW + index) * channels + start..][..dim],
        };
        for (taps, start) in taps.iter_mut().zip(starts) {
            separate_taps(path, &conv[span(start, dim)], taps);
        }
        for (run, visits) in walks[task % segments.len()].chunks(RUN).enumerate() {
            for (&Visit { row, is_repeat, .. }, step) in visits.iter().zip(&mut *steps) {
                let mut sources = [row + WINDOW; CONV_TAPS];
                (0..WINDOW).rev().for_each(|tap| sources[tap] = before(sources[tap + 1]));
                for (kind, length) in [Some((dim as f32).sqrt().recip()), Some(1.0), None].into_iter().enumerate() {
                    let inputs = sources.map(|index| unconvolved(index, starts[kind]));
                    convolve(path, inputs, &taps[kind], length, &mut step.inputs[kind][..dim]);
                }
                let entry = (first_row + row) * heads + head;
                step.gates[0] = (decay[head] * softplus(alpha[entry] + dt_bias[head])).exp();
                step.gates[1] = sigmoid(beta[entry]);
                let Some(first_record) = segment.record.filter(|_| !is_repeat) else { continue };
                let keep = |offset: usize, values: &[f32]| {
                    let offset = (first_record as usize + row) * record_words + offset;
                    // SAFETY: no other segment has this record row. Within it the value and the gates are this head's,
                    // and only the first head of a key head writes the query and the key.
                    unsafe { record.part(span(offset, values.len())) }.copy_from_slice(values);
                };
                keep(2 * channels + 2 * head, &step.gates[..2]);
                for kind in if leads { 0..3 } else { 2..3 } {
                    keep(starts[kind], unconvolved(row + WINDOW, starts[kind]));
                    if kind > 0 {
                        keep(channels + starts[kind], &step.inputs[kind][..dim]);
                    }
                }
            }
            let is_fresh = run == 0 && (segment.record.is_some() || segment.position == 0);
            recur::<true>(path, State { words: state, dim, origin, is_fresh }, visits, steps);
            for (visit, step) in visits.iter().zip(&*steps).filter(|(visit, _)| !visit.is_repeat) {
                let row = first_row + visit.row;
                let gate = lanes(&gate[(row * heads + head) * dim..]);
                let fill = &mut |output: &mut [f32]| {
                    rms_norm(path, &step.output[..dim], norm, op.eps, output);
                    vectorized!(path, |s| for (output, gate) in lanes_mut(output).iter_mut().zip(gate) {
                        *output = (s.load(output) * s.silu(s.load(gate))).to_array();
                    });
                };
                // SAFETY: each task has its own head of its own segment's rows.
                unsafe { writer.write(row, span(head * dim, dim), fill) }
            }
        }
    })?;
    for segment in segments.iter().filter(|segment| segment.record.is_none()) {
        advance_window(windows, channels, segment, |row| &qkv[(segment.first_row as usize + row) * channels..]);
    }
    Ok(())
}

pub(super) fn replay(cx: &Context, state: &DeltaState, batch: Span) -> Result<()> {
    let (path, shape, segments) = (cx.path, state.shape, cx.segments(batch)?);
    ensure!(segments.iter().all(|segment| segment.record.is_some()), Internal, "a segment has no record to replay");
    ensure!(segments.iter().all(|segment| segment.parents.len == 0), Internal, "a replay cannot take a whole tree");
    let walks: Vec<_> = segments.iter().map(|segment| cx.pass.walk(segment)).collect();
    let parts = check(cx, state, segments)?;
    let (dim, channels) = (shape.head_dim, shape.channels());
    let (matrix_words, record_words) = (DeltaState::matrix_words(shape), DeltaState::record_words(shape));
    let record = &*cx.buffers.whole::<f32>(state.record)?;
    let recorded =
        |segment: &Segment, visit: &Visit| &record[(segment.record.unwrap_or(0) as usize + visit.row) * record_words..];
    let rows = segments.iter().map(|segment| segment.rows as usize).sum();
    let matrices = &mut cx.buffers.whole_mut::<f32>(state.matrices)?[..shape.value_heads * parts.stride];
    cx.pool.run_chunks(matrices, parts.stride, cycles(shape, segments.len(), rows), &|head, entries, scratch| {
        let (steps, (starts, _)) = (&mut Scratch::of(scratch).steps, channels_of(shape, head));
        for (segment, walk) in segments.iter().zip(&walks) {
            let words = &mut entries[span(segment.state as usize * matrix_words, matrix_words)];
            for (run, visits) in walk.chunks(RUN).enumerate() {
                for (step, row) in steps.iter_mut().zip(visits.iter().map(|visit| recorded(segment, visit))) {
                    for kind in 1..3 {
                        step.inputs[kind][..dim].copy_from_slice(&row[span(channels + starts[kind], dim)]);
                    }
                    step.gates[..2].copy_from_slice(&row[span(2 * channels + 2 * head, 2)]);
                }
                let is_fresh = run == 0 && segment.position == 0;
                recur::<false>(path, State { words, dim, origin: None, is_fresh }, visits, steps);
            }
        }
    })?;
    let windows = &mut *cx.buffers.whole_mut(state.windows)?;
    for (segment, walk) in segments.iter().zip(&walks) {
        advance_window(windows, channels, segment, |row| recorded(segment, &walk[row]));
    }
    Ok(())
}

/// Shifts the segment's rows into its window.
fn advance_window<'a>(windows: &mut [f32], channels: usize, segment: &Segment, inputs: impl Fn(usize) -> &'a [f32]) {
    let window = &mut windows[span(segment.state as usize * WINDOW * channels, WINDOW * channels)];
    for slot in 0..WINDOW {
        let (index, own) = (slot + segment.rows as usize, span(slot * channels, channels));
        match index.checked_sub(WINDOW) {
            Some(row) => window[own].copy_from_slice(&inputs(row)[..channels]),
            None if segment.position == 0 => window[own].fill(0.0),
            None => window.copy_within(span(index * channels, channels), own.start),
        }
    }
}

fn softplus(x: f32) -> f32 {
    if x > 20.0 { x } else { x.exp().ln_1p() }
}

fn separate_taps(path: Path, conv: &[[f32; CONV_TAPS]], taps: &mut [Head; CONV_TAPS]) {
    vectorized!(path, |_s| for (channel, weights) in (0..MAX_HEAD_DIM).zip(conv) {
        for (tap, weight) in taps.iter_mut().zip(weights) {
            tap[channel] = *weight;
        }
    });
}

/// The convolution and its SiLU, scaled to `length` if there is one.
fn convolve(
    path: Path,
    inputs: [&[f32]; CONV_TAPS],
    taps: &[Head; CONV_TAPS],
    length: Option<f32>,
    output: &mut [f32],
) {
    vectorized!(path, |s| {
        for (index, output) in lanes_mut(output).iter_mut().enumerate() {
            let mut sum = s.splat(0.0);
            for (input, tap) in inputs.iter().zip(taps) {
                sum = s.load(&input[index * LANES..]).mul_add(s.load(&tap[index * LANES..]), sum);
            }
            *output = s.silu(sum).to_array();
        }
        if let Some(length) = length {
            let factor = s.splat(length / (sum_of_squares(s, output) + L2_EPS).sqrt());
            for output in lanes_mut(output) {
                *output = (s.load(output) * factor).to_array();
            }
        }
    });
}
