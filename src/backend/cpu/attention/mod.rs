//! Softmax attention.
//!
//! A unit is up to 16 rows of one sequence with all query heads of one KV head, so a verify pass reads each key once.
//! Keys are cut into chunks by position. Each chunk gives a partial result, and these are folded from the left: in a
//! loop when there are units enough for the threads, and otherwise after the chunks have run in parallel.

mod branches;

use std::ops::Range;

use super::activations::{BLOCK, Output, Writer, blocks, blocks_mut};
use super::context::Context;
use super::float::{self, F16, Rows, STEP, STEPS, ScaledColumns, ScaledRows};
use super::kv::{Layout, Transform, TransformBuffers};
use super::packed::{PANEL, Sums};
use super::pool::{SCRATCH_WORDS, span};
use super::simd::{Floats, LANES, Path, Simd, lanes, lanes_mut, vectorized};
use crate::Result;
use crate::backend::{Attention, KvFormat, MAX_TREE_ROWS, PAGE, Pass, Segment};
use crate::error::ensure;
use crate::weights::MAX_HEAD_DIM;

const CHUNK: usize = 8 * PAGE;
const UNIT_ROWS: usize = 16;
const MAX_QUERIES: usize = 128;
/// A tree's keys may lie past the chunk that their positions are in.
const SCORED: usize = CHUNK + MAX_TREE_ROWS;
const _: () =
    assert!(MAX_QUERIES * (MAX_HEAD_DIM + SCORED) + 2 * partial_words(MAX_QUERIES, MAX_HEAD_DIM) <= SCRATCH_WORDS);

/// Queries, scores and outputs all lie as `[block][query][32]`.
const STARTS: [u32; MAX_QUERIES] = {
    let (mut starts, mut query) = ([0; MAX_QUERIES], 0);
    while query < MAX_QUERIES {
        starts[query] = (query * STEPS) as u32;
        query += 1;
    }
    starts
};

/// A partial result: the weighted values, and then each query's largest score and sum of weights.
const fn partial_words(queries: usize, head_dim: usize) -> usize {
    queries * head_dim + (2 * queries).next_multiple_of(LANES)
}

fn unit_rows(op: &Attention) -> usize {
    UNIT_ROWS.min(MAX_QUERIES * op.cache.kv_heads / op.heads.max(1)).max(1)
}

/// The room for running chunks in parallel, which is done for one unit's rows at a time.
pub(super) fn workspace_words(op: &Attention, threads: usize) -> usize {
    if !wants_more_tasks(op.cache.kv_heads, threads) {
        return 0;
    }
    let reach = op.window.map_or(usize::MAX, |window| window.saturating_mul(2).saturating_add(UNIT_ROWS + CHUNK));
    let queries = unit_rows(op) * op.heads / op.cache.kv_heads.max(1);
    op.cache.max_positions.min(reach).div_ceil(CHUNK) * op.cache.kv_heads * partial_words(queries, op.cache.head_dim)
}

fn wants_more_tasks(units: usize, threads: usize) -> bool {
    threads > 1 && units < 2 * threads
}

struct Shared<'a> {
    path: Path,
    op: &'a Attention,
    pass: &'a Pass,
    layout: Layout,
    queries: &'a [f32],
    transform: Transform<'a>,
    sinks: Option<&'a [f32]>,
    keys: &'a [u8],
    values: &'a [u8],
    /// The query heads of one KV head.
    group: usize,
}

struct Unit<'a> {
    shared: &'a Shared<'a>,
    segment: &'a Segment,
    /// Within the segment.
    rows: Range<usize>,
    kv_head: usize,
}

/// The positions that some of these rows of a chain see.
fn visible(op: &Attention, segment: &Segment, rows: Range<usize>) -> Range<usize> {
    let (position, window) = (segment.position as usize, op.window.unwrap_or(usize::MAX));
    let end = position + if op.causal { rows.end } else { segment.rows as usize };
    if op.anchored {
        return (position + 1).saturating_sub(window)..end;
    }
    (position + rows.start + 1).saturating_sub(window)..end.min((position + rows.end - 1).saturating_add(window))
}

/// The part of `positions` in the `len` from `start`, counted from there. It is `0..0` if there is none.
fn within(positions: &Range<usize>, start: usize, len: usize) -> Range<usize> {
    let part = positions.start.saturating_sub(start)..positions.end.saturating_sub(start).min(len);
    if part.is_empty() { 0..0 } else { part }
}

/// The pieces of `size` that `range` touches.
fn pieces(range: &Range<usize>, size: usize) -> Range<usize> {
    range.start / size..range.end.div_ceil(size)
}

pub(super) fn attention(cx: &Context, op: &Attention) -> Result<()> {
    let ((segments, _), layout) = (cx.batch(op.batch)?, Layout::new(cx, &op.cache)?);
    let (kv_heads, head_dim, group) = (op.cache.kv_heads, op.cache.head_dim, op.heads / op.cache.kv_heads);
    let supported = (1..=MAX_QUERIES).contains(&group) && group * kv_heads == op.heads && op.window != Some(0);
    ensure!(supported, Internal, "attention cannot have {} heads on {kv_heads}, or an empty window", op.heads);
    let mut cycles = 0;
    for segment in segments {
        ensure!(op.causal || segment.parents.len == 0, Internal, "attention over a tree must be causal");
        let positions = visible(op, segment, 0..segment.rows as usize);
        cycles += (positions.len() + PAGE) * head_dim * (segment.rows as usize * op.heads / 16 + kv_heads / 2 + 1);
        layout.check(cx, segment, positions)?;
    }
    let transform = TransformBuffers::new(cx, op.transform, head_dim)?;
    let queries = &*cx.read(op.queries)?;
    let (keys, values) = (&*cx.buffers.whole(op.cache.keys)?, &*cx.buffers.whole(op.cache.values)?);
    let sinks = cx.read_optional(op.sinks)?;
    let (transform, sinks) = (transform.share(cx.path), sinks.as_deref());
    let shared = &Shared { path: cx.path, op, pass: cx.pass, layout, queries, transform, sinks, keys, values, group };
    let mut output = Output::new(cx, op.output, op.heads * head_dim)?;
    let writer = &output.writer(cx.path);

    let step = unit_rows(op);
    let row_runs = |segment: &Segment| (segment.rows as usize).div_ceil(step);
    let runs: usize = segments.iter().map(row_runs).sum();
    let unit = |index: usize| {
        let (mut run, mut segments) = (index % runs, segments);
        while run >= row_runs(&segments[0]) {
            (run, segments) = (run - row_runs(&segments[0]), &segments[1..]);
        }
        let rows = run * step..(segments[0].rows as usize).min((run + 1) * step);
        Unit { shared, segment: &segments[0], rows, kv_head: index / runs }
    };

    if wants_more_tasks(kv_heads * runs, cx.pool.threads()) && (0..runs).any(|run| unit(run).chunks().len() > 1) {
        return (0..runs).try_for_each(|run| {
            let unit = |kv_head: usize| unit(kv_head * runs + run);
            let (chunks, words) = (unit(0).chunks(), unit(0).partial_words());
            let partials = &mut *cx.workspace::<f32>(kv_heads * chunks.len() * words)?;
            cx.pool.run_chunks(partials, words, cycles / runs, &|task, partial, scratch| {
                let unit = unit(task / chunks.len());
                let (queries, scores) = unit.load_queries(scratch);
                unit.attend(chunks.start + task % chunks.len(), queries, scores, partial);
            })?;
            cx.pool.run_chunks(partials, chunks.len() * words, partials.len(), &|kv_head, partials, _| {
                let (unit, (total, rest)) = (unit(kv_head), partials.split_at_mut(words));
                rest.chunks(words).for_each(|partial| unit.fold(total, partial));
                // SAFETY: each task has its own unit.
                unsafe { unit.finish(total, writer) }
            })
        });
    }
    cx.pool.run(kv_heads * runs, cycles, &|index, scratch| {
        let unit = unit(index);
        let (queries, scratch) = unit.load_queries(scratch);
        let (total, scratch) = scratch.split_at_mut(unit.partial_words());
        let (partial, scores) = scratch.split_at_mut(unit.partial_words());
        unit.attend(unit.chunks().start, queries, scores, total);
        for chunk in unit.chunks().skip(1) {
            unit.attend(chunk, queries, scores, partial);
            unit.fold(total, partial);
        }
        // SAFETY: each task has its own unit.
        unsafe { unit.finish(total, writer) }
    })
}

impl Unit<'_> {
    fn queries(&self) -> usize {
        self.rows.len() * self.shared.group
    }

    fn partial_words(&self) -> usize {
        partial_words(self.queries(), self.shared.op.cache.head_dim)
    }

    fn is_tree(&self) -> bool {
        self.segment.parents.len > 0
    }

    /// The positions that one of the unit's rows sees.
    fn seen_by(&self, row: usize) -> Range<usize> {
        let depth = self.shared.pass.lineage(self.segment).depth(self.rows.start + row);
        visible(self.shared.op, self.segment, span(depth, 1))
    }

    /// The places in the cache that some row sees.
    fn seen_by_any(&self) -> Range<usize> {
        visible(self.shared.op, self.segment, if self.is_tree() { 0 } else { self.rows.start }..self.rows.end)
    }

    fn chunks(&self) -> Range<usize> {
        pieces(&self.seen_by_any(), CHUNK)
    }

    /// A query's row in the batch, its head, and that head as the projection gave it, with any gate.
    fn source(&self, query: usize) -> (usize, usize, &[f32]) {
        let Shared { op, queries, group, .. } = *self.shared;
        let row = self.segment.first_row as usize + self.rows.start + query / group;
        let (head, width) = (self.kv_head * group + query % group, op.cache.head_dim << usize::from(op.gated));
        (row, head, &queries[(row * op.heads + head) * width..][..width])
    }

    /// Puts the transformed and scaled queries at the start of `scratch`, and returns them and the rest.
    fn load_queries<'a>(&self, scratch: &'a mut [f32]) -> (&'a [f32], &'a mut [f32]) {
        let (count, head_dim) = (self.queries(), self.shared.op.cache.head_dim);
        let (queries, rest) = scratch.split_at_mut(count * head_dim);
        let (head, scale) = (&mut rest[..head_dim], self.shared.op.scale);
        for query in 0..count {
            let (row, _, source) = self.source(query);
            self.shared.transform.apply(row, &source[..head_dim], head);
            for (block, values) in head.as_chunks::<BLOCK>().0.iter().enumerate() {
                queries.as_chunks_mut().0[block * count + query] = values.map(|value| value * scale);
            }
        }
        (queries, rest)
    }

    /// The offset of the page that holds `position`.
    fn page(&self, position: usize) -> usize {
        let Shared { pass, layout, .. } = self.shared;
        self.kv_head * layout.head + pass.words(self.segment.pages)[position / PAGE] as usize * layout.page
    }

    /// Computes one chunk's partial result. A query that sees none of its keys gets a sum of zero.
    fn attend(&self, chunk: usize, queries: &[f32], scores: &mut [f32], partial: &mut [f32]) {
        let Shared { path, op, layout, keys, group, .. } = *self.shared;
        let (count, head_dim, start) = (self.queries(), op.cache.head_dim, chunk * CHUNK);
        let scores = blocks_mut(scores);
        let queries = Rows { steps: queries.as_chunks().0, starts: &STARTS[..count], block_stride: count * STEPS };
        for panel in pieces(&within(&self.seen_by_any(), start, if self.is_tree() { SCORED } else { CHUNK }), PANEL) {
            let keys = &keys[self.page(start + panel * PANEL) + panel * PANEL % PAGE * layout.page / PAGE..];
            let scores = &mut scores[span(panel * count, count)];
            scores.fill(Sums::default());
            match op.cache.format {
                KvFormat::F16 => float::multiply(path, F16, keys, 0..head_dim, queries, scores),
                KvFormat::Q8_0 => float::multiply(path, ScaledRows, keys, 0..head_dim, queries, scores),
            }
        }
        // From the step in which a tree begins, each row has values of its own.
        let fork = if self.is_tree() { self.segment.position as usize / STEP * STEP } else { usize::MAX };
        if fork < start + CHUNK {
            self.move_scores_to_positions(start, scores);
        }

        let (outputs, totals) = partial.split_at_mut(count * head_dim);
        let seen_by: [_; UNIT_ROWS] = std::array::from_fn(|row| self.seen_by(row.min(self.rows.len() - 1)));
        for (query, totals) in totals.as_chunks_mut().0[..count].iter_mut().enumerate() {
            let (seen, scores) = (within(&seen_by[query / group], start, CHUNK), &mut scores[query..]);
            *totals = vectorized!(path, |s| softmax(s, scores, count, seen));
        }

        outputs.fill(0.0);
        let (outputs, shared) = (blocks_mut(outputs), |seen: &Range<usize>| seen.start..seen.end.min(fork));
        for page in pieces(&within(&shared(&self.seen_by_any()), start, CHUNK), PAGE) {
            let (start, weights) = (start + page * PAGE, &scores[page * PAGE / PANEL * count..]);
            let seen_by = |row: usize| within(&shared(&seen_by[row]), start, PAGE);
            let mut row = 0;
            // Neighbouring rows that see the same keys of the page go together.
            while row < self.rows.len() {
                let seen = seen_by(row);
                let end = (row..self.rows.len()).find(|&row| seen_by(row) != seen).unwrap_or(self.rows.len());
                for (block, outputs) in outputs.chunks_mut(count).enumerate() {
                    let values = &self.shared.values[self.page(start) + block * PAGE / PANEL * layout.square..];
                    self.add_values(values, seen.clone(), weights, row..end, outputs);
                }
                row = end;
            }
        }
        if fork < start + CHUNK {
            self.add_branch_values(start, fork, &seen_by, scores, outputs);
        }
    }

    /// Adds one block of these keys' values of a page, weighted, to the outputs of these rows.
    fn add_values(
        &self,
        values: &[u8],
        keys: Range<usize>,
        weights: &[Sums],
        rows: Range<usize>,
        outputs: &mut [Sums],
    ) {
        let Shared { path, op, group, .. } = *self.shared;
        let (starts, outputs) = (&STARTS[rows.start * group..rows.end * group], &mut outputs[rows.start * group..]);
        let weights = Rows { steps: bytemuck::cast_slice(weights), starts, block_stride: self.queries() * STEPS };
        match op.cache.format {
            KvFormat::F16 => float::multiply(path, F16, values, keys, weights, outputs),
            KvFormat::Q8_0 => float::multiply(path, ScaledColumns, values, keys, weights, outputs),
        }
    }

    fn fold(&self, total: &mut [f32], partial: &[f32]) {
        let (count, head_dim) = (self.queries(), self.shared.op.cache.head_dim);
        let ((outputs, totals), (parts, part_totals)) =
            (total.split_at_mut(count * head_dim), partial.split_at(count * head_dim));
        let (outputs, parts) = (blocks_mut(outputs), blocks(parts));
        let totals = totals.as_chunks_mut().0.iter_mut().zip(part_totals.as_chunks().0).take(count);
        vectorized!(
            self.shared.path,
            |s| for (query, ([largest, sum], &[part_largest, part_sum])) in totals.enumerate() {
                if part_sum == 0.0 {
                    continue;
                }
                // After chunks that the query does not see, the factors are 0 and 1, which leaves the partial's bits.
                let both = largest.max(part_largest);
                let (old, new) = ((*largest - both).exp(), (part_largest - both).exp());
                (*largest, *sum) = (both, *sum * old + part_sum * new);
                for index in (query..outputs.len()).step_by(count) {
                    for (output, part) in outputs[index].iter_mut().zip(&parts[index]) {
                        *output = s.load(output).mul_add(s.splat(old), s.load(part) * s.splat(new)).to_array();
                    }
                }
            }
        );
    }

    /// # Safety
    /// No other task may finish this unit.
    unsafe fn finish(&self, total: &[f32], writer: &Writer) {
        let (count, head_dim) = (self.queries(), self.shared.op.cache.head_dim);
        let (outputs, totals) = total.split_at(count * head_dim);
        for query in 0..count {
            let ((row, head, source), [largest, sum]) = (self.source(query), totals.as_chunks().0[query]);
            let sum = self.shared.sinks.map_or(sum, |sinks| sum + (sinks[head] - largest).exp());
            let gates = lanes(&source[head_dim..]);
            let fill = &mut |output: &mut [f32]| {
                vectorized!(self.shared.path, |s| for (index, output) in lanes_mut(output).iter_mut().enumerate() {
                    let mean = s.load(&blocks(outputs)[index / 2 * count + query][index % 2]) / s.splat(sum);
                    *output =
                        if gates.is_empty() { mean } else { s.times_sigmoid(mean, s.load(&gates[index])) }.to_array();
                })
            };
            // SAFETY: each head of each row belongs to one unit.
            unsafe { writer.write(row, span(head * head_dim, head_dim), fill) }
        }
    }
}

/// Turns one query's scores, `stride` apart, into weights, and returns the largest score and their sum.
#[inline(always)]
fn softmax<S: Simd>(s: S, scores: &mut [Sums], stride: usize, seen: Range<usize>) -> [f32; 2] {
    if seen.is_empty() {
        return [f32::NEG_INFINITY, 0.0];
    }
    let panels = pieces(&seen, PANEL);
    scores[panels.start * stride].as_flattened_mut()[..seen.start % PANEL].fill(f32::NEG_INFINITY);
    scores[(panels.end - 1) * stride].as_flattened_mut()[(seen.end - 1) % PANEL + 1..].fill(f32::NEG_INFINITY);
    let (mut largest, mut sums) = (s.splat(f32::NEG_INFINITY), s.splat(0.0));
    for panel in panels.clone() {
        let [first, second] = &scores[panel * stride];
        largest = s.load(first).max(s.load(second)).max(largest);
    }
    let largest = largest.largest();
    for panel in panels {
        for scores in &mut scores[panel * stride] {
            let weights = s.exp(s.load(scores) - s.splat(largest));
            (*scores, sums) = (weights.to_array(), sums + weights);
        }
    }
    [largest, sums.sum()]
}
