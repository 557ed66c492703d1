//! The layout of the KV cache, and writing to it.
//!
//! Pages are panels for the float kernel, made of squares of 32 positions by 32 dimensions. Keys have a position in
//! each lane and values a dimension, so neither product of attention sums across lanes.

use std::cell::Ref;
use std::ops::Range;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::activations::{BLOCK, Block, blocks};
use super::context::Context;
use super::float::{Element, F16, ScaledRows};
use super::packed::PANEL;
use super::pool::{Disjoint, span};
use super::rows::rms_norm;
use super::simd::{Path, Simd, vectorized};
use crate::Result;
use crate::backend::{HeadTransform, KvCache, KvFormat, PAGE, Segment, Span, StoreKv};
use crate::error::ensure;
use crate::weights::MAX_HEAD_DIM;

const F16_MAX: f32 = f16::MAX.to_f32_const();

/// Where the pages of a cache lie, in bytes.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub square: usize,
    pub page: usize,
    /// From head to head, in keys and values alike.
    pub head: usize,
    pages: usize,
}

impl Layout {
    pub fn new(cx: &Context, cache: &KvCache) -> Result<Self> {
        let KvCache { kv_heads, head_dim, format, .. } = *cache;
        let supported = kv_heads > 0 && (1..=MAX_HEAD_DIM).contains(&head_dim) && head_dim.is_multiple_of(BLOCK);
        ensure!(supported, Internal, "a cache has {kv_heads} heads of {head_dim}");
        let (keys, _) = cx.parts(cache.keys)?;
        let values = cx.buffers.parts(cache.values, kv_heads, keys.len)?;
        ensure!(keys.stride == values.stride, Internal, "a cache's keys and values differ in size");
        let square = match format {
            KvFormat::F16 => F16::BYTES,
            KvFormat::Q8_0 => ScaledRows::BYTES,
        };
        let page_words = format.page_words(head_dim);
        Ok(Self { square, page: 4 * page_words, head: 4 * keys.stride, pages: keys.len / page_words })
    }

    /// Checks that the segment has pages in this cache for these positions.
    pub fn check(&self, cx: &Context, segment: &Segment, positions: Range<usize>) -> Result<()> {
        let pages = cx.words(segment.pages)?.get(positions.start / PAGE..positions.end.div_ceil(PAGE));
        let present = pages.is_some_and(|pages| pages.iter().all(|&page| (page as usize) < self.pages));
        ensure!(present, Internal, "positions {positions:?} have no pages in the cache");
        Ok(())
    }
}

/// The buffers of a [`HeadTransform`].
pub(super) struct TransformBuffers<'a>(Option<Ref<'a, [f32]>>, Ref<'a, [[f32; 2]]>, HeadTransform);

impl<'a> TransformBuffers<'a> {
    pub fn new(cx: &'a Context, op: HeadTransform, head_dim: usize) -> Result<Self> {
        ensure!(op.pairs <= head_dim / 2, Internal, "a head of {head_dim} has no {} pairs", op.pairs);
        Ok(Self(cx.read_optional(op.norm)?, cx.read(op.rotation)?, op))
    }

    pub fn share(&self, path: Path) -> Transform<'_> {
        Transform { path, norm: self.0.as_deref(), rotation: &self.1, op: self.2 }
    }
}

pub(super) struct Transform<'a> {
    path: Path,
    norm: Option<&'a [f32]>,
    rotation: &'a [[f32; 2]],
    op: HeadTransform,
}

impl Transform<'_> {
    pub fn apply(&self, row: usize, head: &[f32], output: &mut [f32]) {
        match self.norm {
            Some(weight) => rms_norm(self.path, head, weight, self.op.eps, output),
            None => output.copy_from_slice(head),
        }
        let rotate =
            |x: &mut f32, y: &mut f32, [cos, sin]: [f32; 2]| (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
        let rotation = &self.rotation[row * self.op.pairs..][..self.op.pairs];
        if self.op.adjacent_pairs {
            output.as_chunks_mut().0.iter_mut().zip(rotation).for_each(|([x, y], angle)| rotate(x, y, *angle));
        } else {
            let (first, second) = output.split_at_mut(self.op.pairs);
            first.iter_mut().zip(second).zip(rotation).for_each(|((x, y), angle)| rotate(x, y, *angle));
        }
    }
}

pub(super) fn store(cx: &Context, op: &StoreKv) -> Result<()> {
    let (path, KvCache { kv_heads, head_dim, format, .. }) = (cx.path, op.cache);
    let ((segments, _), layout) = (cx.batch(op.batch)?, Layout::new(cx, &op.cache)?);
    for segment in segments {
        layout.check(cx, segment, span(segment.position as usize, segment.rows as usize))?;
    }
    let keys = &*cx.read::<f32>(op.keys)?;
    let values = &*cx.read::<f32>(op.values)?;
    let transform = TransformBuffers::new(cx, op.transform, head_dim)?;
    let (transform, pass) = (transform.share(path), cx.pass);
    let (key_cache, value_cache) =
        (&mut *cx.buffers.whole_mut(op.cache.keys)?, &mut *cx.buffers.whole_mut(op.cache.values)?);
    let (key_cache, value_cache) = (Disjoint::<u8>::new(key_cache), Disjoint::<u8>::new(value_cache));
    cx.pool.run(kv_heads, 6 * keys.len(), &|head, scratch| {
        let (own, key) = (span(head * layout.head, layout.head), &mut scratch[..head_dim]);
        // SAFETY: each task has its own head.
        let (key_cache, value_cache) = unsafe { (key_cache.part(own.clone()), value_cache.part(own)) };
        for segment in segments {
            for (row, position) in
                span(segment.first_row as usize, segment.rows as usize).zip(segment.position as usize..)
            {
                let input = span((row * kv_heads + head) * head_dim, head_dim);
                transform.apply(row, &keys[input.clone()], key);
                let page = pass.words(segment.pages)[position / PAGE] as usize * layout.page;
                let (panel, slot) = (position % PAGE / PANEL, position % PANEL);
                for (block, (key, value)) in key.chunks(BLOCK).zip(values[input].chunks(BLOCK)).enumerate() {
                    let square = |index: usize| span(page + index * layout.square, layout.square);
                    let key_square = &mut key_cache[square(panel * head_dim / BLOCK + block)];
                    encode(path, format, key, key_square, slot, (slot, PANEL));
                    let value_square = &mut value_cache[square(block * PAGE / PANEL + panel)];
                    encode(path, format, value, value_square, slot, (slot * PANEL, 1));
                }
            }
        }
    })
}

pub(super) fn move_path(cx: &Context, cache: &KvCache, batch: Span) -> Result<()> {
    let (segments, layout, pass) = (cx.segments(batch)?, Layout::new(cx, cache)?, cx.pass);
    let (format, blocks, mut moves) = (cache.format, cache.head_dim / BLOCK, Vec::new());
    for segment in segments {
        let position = segment.position as usize;
        layout.check(cx, segment, span(position, pass.reach(segment)))?;
        // The page, and the panel and the slot in it.
        let place = |row: usize| {
            let at = position + row;
            (pass.words(segment.pages)[at / PAGE] as usize * layout.page, at % PAGE / PANEL, at % PANEL)
        };
        let displaced = pass.kept_rows(segment).enumerate().filter(|(depth, row)| depth != row);
        moves.extend(displaced.map(|(depth, row)| [place(row), place(depth)]));
    }
    let (keys, values) =
        (&mut *cx.buffers.whole_mut::<u8>(cache.keys)?, &mut *cx.buffers.whole_mut::<u8>(cache.values)?);
    for head in (0..cache.kv_heads).map(|head| head * layout.head) {
        for (&places, block) in moves.iter().flat_map(|places| (0..blocks).map(move |block| (places, block))) {
            let [from, to] = places.map(|(page, panel, slot)| {
                key_bytes(format, head + page + (panel * blocks + block) * layout.square, slot)
            });
            from.zip(to).for_each(|(from, to)| keys.copy_within(from, to.start));
            let [from, to] = places.map(|(page, panel, slot)| {
                value_bytes(format, head + page + (block * PAGE / PANEL + panel) * layout.square, slot)
            });
            from.into_iter().zip(to).for_each(|(from, to)| values.copy_within(from, to.start));
        }
    }
    Ok(())
}

/// The sizes of a scale and of an element.
fn sizes(format: KvFormat) -> (usize, usize) {
    match format {
        KvFormat::F16 => (0, 2),
        KvFormat::Q8_0 => (2, 1),
    }
}

/// What one position has in the square of keys that starts at `square`.
fn key_bytes(format: KvFormat, square: usize, slot: usize) -> impl Iterator<Item = Range<usize>> {
    let (scale, element) = sizes(format);
    let elements =
        (0..BLOCK).map(move |index| span(square + PANEL * scale + (index * PANEL + slot) * element, element));
    elements.chain([span(square + slot * scale, scale)])
}

/// What one position has in a square of values.
pub(super) fn value_bytes(format: KvFormat, square: usize, slot: usize) -> [Range<usize>; 2] {
    let (scale, element) = sizes(format);
    [span(square + slot * scale, scale), span(square + PANEL * scale + slot * BLOCK * element, BLOCK * element)]
}

/// Writes 32 values to the elements `first + i * stride` of a square, and their scale, if any, to `slot`.
fn encode(
    path: Path,
    format: KvFormat,
    values: &[f32],
    square: &mut [u8],
    slot: usize,
    (first, stride): (usize, usize),
) {
    let finite = |x: f32| x.clamp(-F16_MAX, F16_MAX);
    match format {
        KvFormat::F16 => {
            let mut halves = [f16::ZERO; BLOCK];
            halves.convert_from_f32_slice(&std::array::from_fn::<_, BLOCK, _>(|i| finite(values[i])));
            let square = bytemuck::cast_slice_mut(square);
            halves.into_iter().enumerate().for_each(|(i, half)| square[first + i * stride] = half);
        }
        KvFormat::Q8_0 => {
            let block = vectorized!(path, |s| Block::quantize(s, path, &blocks(values)[0]));
            let (scales, square) = square.split_at_mut(2 * PANEL);
            bytemuck::cast_slice_mut(scales)[slot] = f16::from_f32(finite(block.scale));
            let codes: [u8; BLOCK] = bytemuck::cast(block.codes);
            codes.into_iter().enumerate().for_each(|(i, code)| square[first + i * stride] = code);
        }
    }
}
