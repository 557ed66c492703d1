//! The KV cache and attention: the store beside the queries' transform, then chunks and their fold, wave after wave.
//!
//! A verify pass fits one wave until its context is tens of thousands of tokens long. A deep prefill takes many, and
//! since each fold goes on from the last one's sums, their number does not show in the result.

use std::ops::Range;

use ash::vk;

use super::{Emitted, Lowering, MAX_ITERATIONS, arguments};
use crate::backend::vulkan::kernel::{Kernel, Variant};
use crate::backend::vulkan::schedule::WORD_WORK;
use crate::backend::vulkan::tuning::BLOCK_ROWS;
use crate::backend::vulkan::tuning::attention::CHUNK;
use crate::backend::vulkan::workspace::Area;
use crate::backend::{Attention, HeadTransform, KvCache, PAGE, Segment, Span, StoreKv, end_of};
use crate::weights::MAX_HEAD_DIM;

/// As in `jobs.glsl`.
const CARRY_SLOTS: usize = 2;
/// What a wave of one job needs.
const FEWEST_SLOTS: usize = CARRY_SLOTS + 1;
/// Wider than any context, and small enough to add to a position.
const NO_WINDOW: usize = 1 << 30;

/// One row's partial result for one chunk.
fn partial_words(op: &Attention) -> usize {
    op.heads * (op.cache.head_dim + 4)
}

/// The scratch with which `rows` rows take one wave at any position, or `ceiling` if that is less.
pub fn attention_words(op: &Attention, rows: usize, ceiling: usize) -> usize {
    let keys = op.cache.max_positions.min(2 * op.window.unwrap_or(NO_WINDOW).min(NO_WINDOW) + BLOCK_ROWS + CHUNK);
    let block_rows = rows.clamp(1, BLOCK_ROWS);
    let slots = rows.next_multiple_of(block_rows) * keys.div_ceil(CHUNK) + CARRY_SLOTS * block_rows;
    let words = slots.max(FEWEST_SLOTS * block_rows).saturating_mul(partial_words(op));
    words.min(ceiling).max(FEWEST_SLOTS * partial_words(op))
}

/// The positions that some of a segment's `rows` see. Any row of a tree may be as shallow as the first.
fn visible(op: &Attention, segment: &Segment, rows: Range<usize>) -> Range<usize> {
    let (start, window) = (segment.position as usize, op.window.unwrap_or(NO_WINDOW).min(NO_WINDOW));
    let ahead = if op.anchored { NO_WINDOW } else { window };
    let end = if op.causal { rows.end } else { (segment.rows as usize).min(rows.end - 1 + ahead) };
    (start + if segment.parents.len > 0 || op.anchored { 0 } else { rows.start } + 1).saturating_sub(window)
        ..start + end
}

/// The KV heads that lie in one pair of slabs.
struct Heads {
    keys: vk::Buffer,
    values: vk::Buffer,
    first_head: usize,
    head_count: usize,
    /// The distance between them.
    part_words: usize,
}

impl Lowering<'_> {
    pub(super) fn store_kv(&mut self, op: &StoreKv) {
        let (KvCache { kv_heads, head_dim, .. }, rows) = (op.cache, self.pass.rows(op.batch));
        let HeadTransform { norm, eps, pairs, adjacent_pairs, .. } = op.transform;
        let (head_norm, rotation) = self.transform(&op.transform, head_dim);
        let [keys, values] = [op.keys, op.values].map(|buffer| self.buffer(buffer));
        let row_map = self.batch(op.batch).row_map;
        let own = |segment: &Segment| segment.position as usize..(segment.position + segment.rows) as usize;
        for part in self.heads(&op.cache, op.batch, own) {
            let Heads { keys: key_cache, values: value_cache, first_head, head_count, part_words } = part;
            let arguments = arguments::StoreKv {
                head_norm,
                rotation,
                keys,
                values,
                key_cache,
                value_cache,
                head_dim,
                normalise: norm.is_some(),
                eps,
                pairs,
                adjacent_pairs,
                row_map,
                kv_heads,
                first_head,
                head_count,
                part_words,
            };
            let variant = Variant::by_head(Kernel::StoreKv, op.cache.format, head_dim);
            self.dispatch(variant, arguments, (rows * head_count, 4 * head_dim * WORD_WORK));
        }
    }

    pub(super) fn move_kv(&mut self, cache: &KvCache, batch: Span) {
        let (pass, head_dim, segments) = (self.pass, cache.head_dim, self.batch(batch).segments);
        self.fits("a head's elements", head_dim, MAX_HEAD_DIM);
        let own = |segment: &Segment| segment.position as usize..segment.position as usize + pass.reach(segment);
        for Heads { keys: key_cache, values: value_cache, head_count, part_words, .. } in self.heads(cache, batch, own)
        {
            let arguments = arguments::MoveKv { key_cache, value_cache, head_dim, segments, head_count, part_words };
            let variant = Variant::by_head(Kernel::MoveKv, cache.format, head_dim);
            let group_work = 2 * self.longest_segment(batch) * head_dim * WORD_WORK;
            self.dispatch(variant, arguments, (batch.len as usize * head_count, group_work));
        }
    }

    pub(super) fn attention(&mut self, op: &Attention) {
        let &Attention { cache: KvCache { kv_heads, head_dim, .. }, heads, gated, causal, .. } = op;
        let (scratch, ratio) = (&self.workspace[Area::Scratch], heads / kv_heads);
        let queries = self.buffer(op.queries);
        // The transformed queries wait in the output, whose rows are written only after their last chunk.
        let Emitted { values: output, quantized, quantize } = self.activations(op.output);
        let sinks = op.sinks.map_or(queries, |sinks| self.buffer(sinks));
        self.transform_queries(op, queries, output);

        let trees = self.pass.segments(op.batch).iter().filter(|segment| segment.parents.len > 0).count();
        self.fits("trees that are not causal", if causal { 0 } else { trees }, 0);
        let room = scratch.words / partial_words(op);
        self.fits("attention's scratch rows", FEWEST_SLOTS, room);
        let block_rows = self.longest_segment(op.batch).min(BLOCK_ROWS).min(room / FEWEST_SLOTS).max(1);
        let wave_jobs = (room / block_rows).saturating_sub(CARRY_SLOTS).clamp(1, MAX_ITERATIONS / 2);
        let block_list = self.blocks(op, block_rows);
        let (blocks, partials) = (self.tabulate(block_list.as_flattened()), scratch.raw);
        let block_of = |job: usize| block_list.partition_point(|block| block[0] as usize <= job) - 1;
        let jobs = block_list[block_list.len() - 1][0] as usize;
        let variant = self.tuning.choose_attention(op, block_rows, jobs);

        if self.tuning.forced.is_some() {
            // A variant that is being checked must not pass on the partial results of the one before it.
            let words = (CARRY_SLOTS + jobs.min(wave_jobs)) * block_rows * partial_words(op);
            self.out.schedule.fill(partials, words.min(scratch.words), f32::NAN.to_bits());
        }

        let tiles = (block_rows * ratio).div_ceil(variant.width);
        // A float multiply-add counts as four of 8 bits.
        let group_work = 4 * 2 * CHUNK * head_dim * variant.width.max(8);
        let (row_map, window) = (self.batch(op.batch).row_map, op.window.unwrap_or(NO_WINDOW).min(NO_WINDOW));
        let cache = self.heads(&op.cache, op.batch, |segment| visible(op, segment, 0..segment.rows as usize));
        for (wave, first_job) in (0..jobs).step_by(wave_jobs).enumerate() {
            let end_job = jobs.min(first_job + wave_jobs);
            let (first_block, end_block) = (block_of(first_job), block_of(end_job - 1) + 1);
            let slots = end_job - first_job;
            for &Heads { keys, values, first_head, head_count, part_words } in &cache {
                let chunks = arguments::AttentionChunks {
                    partials,
                    queries: output,
                    keys,
                    values,
                    heads,
                    blocks,
                    block_rows,
                    first_block,
                    end_block,
                    first_job,
                    row_map,
                    ratio,
                    tiles,
                    causal,
                    window,
                    anchored: op.anchored,
                    first_head,
                    head_count,
                    part_words,
                };
                #[cfg(test)]
                if self.tuning.miscompiled_attention == Some(variant) {
                    continue;
                }
                self.dispatch(variant, chunks, (slots * head_count * tiles, group_work));
            }
            let fold = arguments::AttentionFold {
                values: output,
                quantized,
                partials,
                queries,
                sinks,
                head_dim,
                heads,
                blocks,
                block_rows,
                first_block,
                first_job,
                end_job,
                carry_slot: wave % 2,
                has_sinks: op.sinks.is_some(),
                gated,
                quantize,
            };
            let folded = end_block - first_block;
            let fold_work = (slots.div_ceil(folded) + 2) * head_dim * WORD_WORK;
            self.dispatch(
                Variant::by_head(Kernel::AttentionFold, op.cache.format, head_dim),
                fold,
                (folded * block_rows * heads, fold_work),
            );
        }
    }

    fn transform_queries(&mut self, op: &Attention, queries: vk::Buffer, transformed: vk::Buffer) {
        let &Attention { cache: KvCache { head_dim, .. }, heads, gated, .. } = op;
        let (HeadTransform { norm, eps, pairs, adjacent_pairs, .. }, rows) = (op.transform, self.pass.rows(op.batch));
        let (head_norm, rotation) = self.transform(&op.transform, head_dim);
        let arguments = arguments::AttentionQueries {
            head_norm,
            rotation,
            queries,
            transformed,
            head_dim,
            normalise: norm.is_some(),
            eps,
            pairs,
            adjacent_pairs,
            heads,
            gated,
            scale: op.scale,
        };
        self.dispatch(
            Variant::by_head(Kernel::AttentionQueries, op.cache.format, head_dim),
            arguments,
            (rows * heads, 2 * head_dim * WORD_WORK),
        );
    }

    /// The `Block`s of `jobs.glsl`, and one more whose first job is the number of jobs.
    fn blocks(&self, op: &Attention, block_rows: usize) -> Vec<[u32; 4]> {
        let (mut blocks, mut jobs) = (Vec::new(), 0);
        for segment in self.pass.segments(op.batch) {
            let (first_row, rows) = (segment.first_row as usize, segment.rows as usize);
            for first in (0..rows).step_by(block_rows) {
                let end = rows.min(first + block_rows);
                let keys = visible(op, segment, first..end);
                let chunks = keys.start / CHUNK..keys.end.div_ceil(CHUNK);
                blocks.push([jobs, first_row + first, end - first, chunks.start].map(|n| n as u32));
                jobs += chunks.len();
            }
        }
        blocks.push([jobs as u32, 0, 0, 0]);
        blocks
    }

    /// The norm and the rotation that `head.glsl` binds.
    fn transform(&mut self, transform: &HeadTransform, head_dim: usize) -> (vk::Buffer, vk::Buffer) {
        self.fits("a head's elements", head_dim, MAX_HEAD_DIM);
        self.fits("rotated elements", 2 * transform.pairs, head_dim);
        let rotation = self.buffer(transform.rotation);
        (transform.norm.map_or(rotation, |norm| self.buffer(norm)), rotation)
    }

    /// A cache of which each segment uses the pages of these positions.
    fn heads(&mut self, cache: &KvCache, batch: Span, positions: impl Fn(&Segment) -> Range<usize>) -> Vec<Heads> {
        let mut pages = 0;
        for segment in self.pass.segments(batch) {
            let (list, used) = (self.pass.words(segment.pages), positions(segment));
            self.fits("a sequence's pages", used.end.div_ceil(PAGE), list.len());
            pages = pages.max(end_of(list.iter().take(used.end.div_ceil(PAGE)).skip(used.start / PAGE).copied()));
        }
        let words = pages * cache.format.page_words(cache.head_dim);
        let [keys, values] = [cache.keys, cache.values].map(|buffer| self.parts(buffer, cache.kv_heads, words));
        self.fits("difference between the sizes of keys and values", keys.unit_words.abs_diff(values.unit_words), 0);
        let part_words = keys.unit_words;
        let slabs = keys.slabs().zip(values.slabs());
        let heads = slabs.map(|((keys, heads), (values, _))| {
            let head_count = heads.end.min(cache.kv_heads).saturating_sub(heads.start);
            Heads { keys: keys.raw, values: values.raw, first_head: heads.start, head_count, part_words }
        });
        heads.collect()
    }
}
