//! The KV cache and attention over it. The cache's layout is private, so it is observed through attention.

mod trees;

use std::ops::Range;

use half::f16;

pub use self::trees::trees;
use super::compare::{EPS, Expected, close, dot, pick, rms_norm, same_bits, sigmoid, softmax, widen};
use super::random::Random;
use super::rig::{Produced, Region, Rig};
use crate::Result;
use crate::backend::{Attention, HeadTransform, KvCache, KvFormat, Op, PAGE, Segment, Span, StoreKv};

/// Of the weighted mean of the values' sizes.
const TOLERANCE: f64 = 3e-5;
/// How far a key computed in f32 may be from the reference's before it is rounded for the cache.
const KEY_ERROR: f64 = 1e-6;
/// Sequences with the same tokens, each in its own pages.
const SEQUENCES: usize = 2;

#[derive(Clone, Copy, Debug)]
struct Shape {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    pairs: usize,
    adjacent_pairs: bool,
    normed: bool,
    gated: bool,
    /// The scores' scale, over the usual one.
    sharpness: f32,
    has_sinks: bool,
    causal: bool,
    window: Option<usize>,
    anchored: bool,
    /// The step between the 255 levels of a value.
    value_step: f32,
}

const QWEN35: Shape = Shape {
    heads: 6,
    kv_heads: 1,
    head_dim: 256,
    pairs: 32,
    adjacent_pairs: false,
    normed: true,
    gated: true,
    sharpness: 1.0,
    has_sinks: false,
    causal: true,
    window: None,
    anchored: false,
    value_step: 0.02,
};
const SMALL: Shape = Shape { heads: 2, kv_heads: 2, head_dim: 32, pairs: 4, ..QWEN35 };
const LLAMA: Shape = Shape { kv_heads: 2, head_dim: 64, adjacent_pairs: true, normed: false, gated: false, ..QWEN35 };
const DRAFTER: Shape = Shape { heads: 8, kv_heads: 2, head_dim: 128, pairs: 64, gated: false, causal: false, ..QWEN35 };
const GEMMA: Shape = Shape { heads: 2, head_dim: 512, pairs: 256, gated: false, sharpness: 1.7, ..QWEN35 };
const WITH_SINKS: Shape = Shape { pairs: 0, has_sinks: true, window: Some(40), ..LLAMA };

impl Shape {
    fn scale(&self) -> f32 {
        self.sharpness / (self.head_dim as f32).sqrt()
    }
}

#[derive(Clone, Copy)]
struct Piece {
    sequence: usize,
    position: usize,
    rows: usize,
}

fn piece(sequence: usize, position: usize, rows: usize) -> Piece {
    Piece { sequence, position, rows }
}

fn positions(pieces: &[Piece]) -> Vec<usize> {
    pieces.iter().flat_map(|piece| piece.position..piece.position + piece.rows).collect()
}

fn describe(pieces: &[Piece]) -> String {
    pieces.iter().map(|piece| format!("{} rows at {}", piece.rows, piece.position)).collect::<Vec<_>>().join(" + ")
}

/// A head whose 8-bit codes are far from ties, so that every sound way of rounding gives the same ones.
fn clear_of_ties(random: &mut Random, head_dim: usize, step: f32) -> Vec<f32> {
    let block = |_| {
        let step = f16::from_f32(step * random.between(0.5, 1.5)).to_f32();
        let mut codes: Vec<f32> =
            random.values(32, 50.0).iter().map(|x| x.round() + random.between(-0.4, 0.4)).collect();
        codes[random.below(32)] = if random.below(2) == 0 { 127.0 } else { -127.0 };
        codes.into_iter().map(move |code| code * step)
    };
    (0..head_dim / 32).flat_map(block).collect()
}

/// What the cache gives back for `head * factor`.
fn stored(format: KvFormat, head: &[f64], factor: f64) -> Vec<f64> {
    let half = |value: f64| f16::from_f32(((value * factor) as f32).clamp(-65504.0, 65504.0)).to_f64();
    let block = |block: &[f64]| -> Vec<f64> {
        let step = block.iter().fold(0.0, |largest, value| value.abs().max(largest)) / 127.0;
        block.iter().map(|value| (value / step).round() * half(step)).collect()
    };
    match format {
        KvFormat::F16 => head.iter().map(|&value| half(value)).collect(),
        KvFormat::Q8_0 => head.chunks(32).flat_map(block).collect(),
    }
}

/// One head at one position, as the reference expects to find it in the cache.
struct Entry {
    key: Vec<f64>,
    /// How far each element of the key moves if it rounds the other way.
    doubt: Vec<f64>,
    value: Vec<f64>,
}

/// The inputs at every position, and a cache on the backend.
struct Layer {
    shape: Shape,
    len: usize,
    query_norm: Vec<f32>,
    key_norm: Vec<f32>,
    sinks: Option<Vec<f32>>,
    rotations: Vec<f32>,
    queries: Vec<f32>,
    keys: Vec<f32>,
    values: Vec<f32>,
    cache: KvCache,
    pools: [Region; 2],
    /// Each sequence's pages in turn, then one that is never written.
    pages: Vec<u32>,
}

impl Layer {
    fn new(rig: &mut Rig, shape: Shape, format: KvFormat, len: usize) -> Result<Self> {
        rig.begin(format!("StoreKv and Attention, {format:?}, {shape:?}"));
        let Shape { heads, kv_heads, head_dim, pairs, .. } = shape;
        let pages = rig.random.permutation(SEQUENCES * len.div_ceil(PAGE) + 1);
        let words = pages.len() * format.page_words(head_dim);
        let pools = [rig.parts(kv_heads, words)?, rig.parts(kv_heads, words)?];
        let [keys, values] = pools.map(|pool| pool.buffer);
        let random = &mut rig.random;
        let mut layer = Self {
            shape,
            len,
            query_norm: random.norm_weights(head_dim),
            key_norm: random.norm_weights(head_dim),
            sinks: shape.has_sinks.then(|| random.values(heads, 4.0)),
            rotations: (0..len * pairs).flat_map(|_| <[f32; 2]>::from(random.between(0.0, 6.3).sin_cos())).collect(),
            queries: random.values(len * heads * head_dim * (1 + usize::from(shape.gated)), 2.0),
            keys: Vec::new(),
            values: (0..len * kv_heads).flat_map(|_| clear_of_ties(random, head_dim, shape.value_step)).collect(),
            cache: KvCache { keys, values, format, kv_heads, head_dim, max_positions: len },
            pools,
            pages,
        };
        // The transformed key must be clear of ties, so the transform is undone on one that is.
        for index in 0..len * kv_heads {
            let mut key = widen(&clear_of_ties(random, head_dim, 0.02));
            layer.rotate(&mut key, index / kv_heads, -1.0);
            let weights = layer.key_norm.iter().map(|&weight| if shape.normed { weight } else { 1.0 });
            layer.keys.extend(key.iter().zip(weights).map(|(&value, weight)| value as f32 / weight));
        }
        Ok(layer)
    }

    fn rotate(&self, head: &mut [f64], position: usize, direction: f64) {
        let pairs = self.shape.pairs;
        for (pair, rotation) in self.rotations[position * pairs * 2..].chunks(2).take(pairs).enumerate() {
            let (cos, sin) = (f64::from(rotation[0]), direction * f64::from(rotation[1]));
            let (a, b) = if self.shape.adjacent_pairs { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[b] * cos + head[a] * sin);
        }
    }

    fn transformed(&self, head: &[f32], norm: &[f32], position: usize) -> Vec<f64> {
        let mut head = if self.shape.normed { rms_norm(&widen(head), norm) } else { widen(head) };
        self.rotate(&mut head, position, 1.0);
        head
    }

    /// `[positions, kv_heads]`.
    fn entries(&self) -> Vec<Entry> {
        let (format, head_dim) = (self.cache.format, self.shape.head_dim);
        let entry = |(index, (key, value)): (usize, (&[f32], &[f32]))| {
            let key = self.transformed(key, &self.key_norm, index / self.shape.kv_heads);
            let [low, key, high] = [-KEY_ERROR, 0.0, KEY_ERROR].map(|error| stored(format, &key, 1.0 + error));
            let doubt = low.iter().zip(high).map(|(low, high)| (high - low).abs()).collect();
            Entry { key, doubt, value: stored(format, &widen(value), 1.0) }
        };
        self.keys.chunks(head_dim).zip(self.values.chunks(head_dim)).enumerate().map(entry).collect()
    }

    /// One head's output at `position`, in a segment with these positions.
    fn reference(&self, entries: &[Entry], position: usize, head: usize, segment: Range<usize>) -> Vec<Expected> {
        let Shape { heads, kv_heads, head_dim, gated, causal, window, anchored, .. } = self.shape;
        let input = pick(&self.queries, head_dim * (1 + usize::from(gated)), &[position * heads + head]);
        let query = self.transformed(&input[..head_dim], &self.query_norm, position);
        let query: Vec<f64> = query.iter().map(|value| value * f64::from(self.shape.scale())).collect();
        let sizes: Vec<f64> = query.iter().map(|value| value.abs()).collect();
        let distance = |key: usize| if anchored { segment.start.saturating_sub(key) } else { position.abs_diff(key) };
        let sees = |key: &usize| (!causal || *key <= position) && window.is_none_or(|span| distance(*key) < span);
        let seen: Vec<&Entry> =
            (0..segment.end).filter(sees).map(|key| &entries[key * kv_heads + head / (heads / kv_heads)]).collect();
        let sink = self.sinks.as_ref().map(|sinks| sinks[head].into());
        let weights = softmax(&seen.iter().map(|entry| dot(&query, &entry.key)).chain(sink).collect::<Vec<_>>());

        let mut output = vec![Expected { value: 0.0, slack: 0.0 }; head_dim];
        let mut total_doubt = 0.0;
        for (entry, weight) in seen.iter().zip(weights) {
            let doubt = dot(&sizes, &entry.doubt);
            total_doubt += weight * doubt;
            for (sum, value) in output.iter_mut().zip(&entry.value) {
                sum.value += weight * value;
                sum.slack += weight * value.abs() * (TOLERANCE + doubt);
            }
        }
        for (column, sum) in output.iter_mut().enumerate() {
            let gate = if gated { sigmoid(input[head_dim + column].into()) } else { 1.0 };
            *sum = Expected { value: gate * sum.value, slack: gate * (sum.slack + total_doubt * sum.value.abs()) };
        }
        output
    }

    fn spare_page(&self) -> u32 {
        self.pages[self.pages.len() - 1]
    }

    fn segment(&self, rig: &mut Rig, Piece { sequence, position, rows }: Piece) -> Segment {
        let pages = &self.pages[sequence * self.len.div_ceil(PAGE)..][..(position + rows).div_ceil(PAGE)];
        // The pages behind the window have been given back.
        let released = self.shape.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE);
        let pages = std::iter::repeat_n(self.spare_page(), released).chain(pages[released..].iter().copied());
        Segment { rows: rows as u32, position: position as u32, pages: rig.pass.add_words(pages), ..Segment::default() }
    }

    fn batch(&self, rig: &mut Rig, pieces: &[Piece]) -> Span {
        let segments: Vec<Segment> = pieces.iter().map(|&piece| self.segment(rig, piece)).collect();
        rig.batch(segments)
    }

    fn transform(&self, rig: &mut Rig, norm: &[f32], rows: &[usize]) -> Result<HeadTransform> {
        let Shape { pairs, adjacent_pairs, normed, .. } = self.shape;
        let rotation = rig.input(&pick(&self.rotations, 2 * pairs, rows))?;
        Ok(HeadTransform {
            norm: normed.then(|| rig.input(norm)).transpose()?,
            eps: EPS,
            rotation,
            pairs,
            adjacent_pairs,
        })
    }

    /// `rows` says of which position each row of the batch has the inputs.
    fn store(&self, rig: &mut Rig, batch: Span, rows: &[usize]) -> Result<()> {
        let width = self.keys.len() / self.len;
        let op = StoreKv {
            keys: rig.input(&pick(&self.keys, width, rows))?,
            values: rig.input(&pick(&self.values, width, rows))?,
            transform: self.transform(rig, &self.key_norm, rows)?,
            cache: self.cache,
            batch,
        };
        rig.pass.push(Op::StoreKv(op));
        Ok(())
    }

    /// Stores the first `len` positions of a sequence, in batches of a prefill's size.
    fn prefill(&self, rig: &mut Rig, sequence: usize, len: usize) -> Result<()> {
        (0..len).step_by(500).try_for_each(|position| {
            let pieces = [piece(sequence, position, (len - position).min(500))];
            let batch = self.batch(rig, &pieces);
            rig.step("prefill", |rig| self.store(rig, batch, &positions(&pieces)))
        })
    }

    fn run(&self, rig: &mut Rig, pieces: &[Piece], quantized: bool) -> Result<Produced> {
        let batch = self.batch(rig, pieces);
        rig.step(&describe(pieces), |rig| self.store_and_attend(rig, batch, &positions(pieces), quantized))
    }

    fn store_and_attend(&self, rig: &mut Rig, batch: Span, rows: &[usize], quantized: bool) -> Result<Produced> {
        let Shape { heads, head_dim, gated, causal, window, anchored, .. } = self.shape;
        self.store(rig, batch, rows)?;
        let destination = rig.destination(rows.len(), heads * head_dim, quantized)?;
        let queries = rig.input(&pick(&self.queries, self.queries.len() / self.len, rows))?;
        let transform = self.transform(rig, &self.query_norm, rows)?;
        let (cache, output) = (self.cache, destination.activations());
        let (scale, sinks) = (self.shape.scale(), self.sinks.as_ref().map(|sinks| rig.input(sinks)).transpose()?);
        let op = Attention {
            queries,
            heads,
            gated,
            transform,
            scale,
            sinks,
            cache,
            causal,
            window,
            anchored,
            batch,
            output,
        };
        rig.pass.push(Op::Attention(op));
        rig.produced(destination)
    }

    /// Moves a page to the spare one, as a checkpoint does.
    fn move_page(&mut self, rig: &mut Rig, index: usize) {
        let (len, spare) = (self.cache.format.page_words(self.shape.head_dim), self.pages.len() - 1);
        let [from, to] = [index, spare].map(|index| self.pages[index] as usize * len);
        self.pools.iter().for_each(|pool| rig.pass.push(Op::Copy { buffer: pool.buffer, from, to, len }));
        self.pages.swap(index, spare);
    }

    fn spare_page_is_untouched(&self, rig: &mut Rig) -> Result<()> {
        let page_words = self.cache.format.page_words(self.shape.head_dim);
        for pool in self.pools {
            for part in rig.read(pool)?.chunks(pool.len) {
                rig.untouched("an unused page", pool, &pick(part, page_words, &[self.spare_page() as usize]))?;
            }
        }
        Ok(())
    }
}

pub fn accuracy(rig: &mut Rig, format: KvFormat) -> Result<()> {
    // Each with the keys that come before the rows.
    let cases = [
        (QWEN35, 2100),
        (Shape { window: Some(100), ..DRAFTER }, 570),
        (WITH_SINKS, 70),
        (GEMMA, 300),
        (SMALL, 9000),
        (LLAMA, 250),
        (DRAFTER, 500),
        (Shape { window: Some(700), causal: true, ..DRAFTER }, 1270),
        (Shape { window: Some(5), causal: false, ..SMALL }, 60),
        (Shape { window: Some(5), causal: false, anchored: true, ..SMALL }, 66),
        (Shape { window: Some(100), causal: true, anchored: true, ..DRAFTER }, 610),
        (Shape { head_dim: 96, pairs: 48, value_step: 1500.0, ..LLAMA }, 30),
    ];
    for &(shape, history) in rig.depth.take(4, &cases) {
        let mut layer = Layer::new(rig, shape, format, history + 80)?;
        let (entries, width) = (layer.entries(), shape.heads * shape.head_dim);
        let check = |rig: &mut Rig, layer: &Layer, pieces: &[Piece], quantized: bool| {
            let mut expected = Vec::new();
            for piece in pieces {
                let end = piece.position + piece.rows;
                for position in piece.position..end {
                    expected.extend(
                        (0..shape.heads)
                            .flat_map(|head| layer.reference(&entries, position, head, piece.position..end)),
                    );
                }
            }
            let got = layer.run(rig, pieces, quantized)?.values;
            close(&format!("{}, {}", rig.case, describe(pieces)), &got, &expected, width)
        };
        layer.prefill(rig, 0, history)?;
        check(rig, &layer, &[piece(1, 0, 1)], false)?;
        check(rig, &layer, &[piece(0, history, 1)], true)?;
        check(rig, &layer, &[piece(1, 1, 70), piece(0, history + 1, 8)], true)?;
        layer.spare_page_is_untouched(rig)?;
        layer.move_page(rig, history / PAGE);
        // The cache holds later keys, as after rejected drafts.
        check(rig, &layer, &[piece(0, history + 2, 3), piece(1, 60, 2)], false)?;
    }
    Ok(())
}

pub fn invariance(rig: &mut Rig, format: KvFormat) -> Result<()> {
    let cases = [
        (QWEN35, 450),
        (SMALL, 2000),
        (LLAMA, 0),
        (GEMMA, 200),
        (Shape { window: Some(300), causal: true, ..DRAFTER }, 950),
    ];
    for &(shape, history) in rig.depth.take(1, &cases) {
        let widths = rig.depth.widths();
        let rows = widths.iter().max().map_or(0, |widest| widest + 3);
        let layer = Layer::new(rig, shape, format, history + rows)?;
        (0..SEQUENCES).try_for_each(|sequence| layer.prefill(rig, sequence, history))?;
        let whole = layer.run(rig, &[piece(0, history, rows)], true)?.observed;
        let width = whole.len() / rows;
        let check = |rig: &mut Rig, pieces: &[Piece]| {
            let got = layer.run(rig, pieces, true)?.observed;
            let places: Vec<usize> = positions(pieces).iter().map(|position| position - history).collect();
            let case = format!("{}, {} against {rows} rows at {history}", rig.case, describe(pieces));
            same_bits(&case, &got, &pick(&whole, width, &places), width)
        };
        (history..history + rows).try_for_each(|position| check(rig, &[piece(1, position, 1)]))?;
        for &count in widths {
            let [chunk, neighbour] = [(1, count), (0, 1 + count % 3)]
                .map(|(sequence, count)| piece(sequence, history + rig.random.below(rows - count + 1), count));
            check(rig, &[chunk])?;
            check(rig, &if count % 2 == 0 { [chunk, neighbour] } else { [neighbour, chunk] })?;
        }
        if shape.window.is_none() {
            blocks_ignore_neighbours(rig, Layer { shape: Shape { causal: false, ..shape }, ..layer }, history)?;
        }
    }
    Ok(())
}

/// A block that is not causal sees its own end, so it can be compared only with itself.
fn blocks_ignore_neighbours(rig: &mut Rig, layer: Layer, history: usize) -> Result<()> {
    rig.step("not causal, a block beside another against alone", |rig| {
        let alone = layer.run(rig, &[piece(0, history + 3, 16)], true)?.observed;
        let beside = layer.run(rig, &[piece(1, history, 40), piece(0, history + 3, 16)], true)?.observed;
        same_bits(&rig.case, &beside[beside.len() - alone.len()..], &alone, alone.len() / 16)
    })
}
