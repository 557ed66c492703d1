//! The vision tower, which turns an image into rows of embeddings.
//!
//! It works through the patches a tile at a time. So only the residual stream and one layer's keys and values grow with
//! the image, and its caller can let others have the device between two steps. The tiles change no bit.

use std::ops::Range;

use super::ffn::activate;
use super::linear::Linear;
use super::loader::{Loader, Use};
use super::recorder::{Destination, Recorder, floats, input_for};
use super::{Capacity, Scratch};
use crate::Result;
use crate::backend::{
    Activations, Attention, Buffer, Devices, Formula, HeadTransform, KvCache, KvFormat, LayerNorm, Op, PAGE, Program,
    Segment, Side, Span, StoreKv, Ticket, Weights,
};
use crate::weights::{
    Grid, LayerNormWeights, MlpWeights, PATCHES_PER_TOKEN, PositionTable, Preprocessing, TowerLayerWeights,
    TowerWeights,
};

const SIDE: Side = Side::MAIN;

pub(crate) struct Tower {
    pub preprocessing: Preprocessing,
    positions: PositionTable,
    frequencies: Vec<f32>,
    /// The widths of the residual stream and of a head, without their padding.
    hidden: usize,
    head_dim: usize,
    eps: f32,
    tile_rows: usize,
    patch: Linear,
    layers: Vec<TowerLayer>,
    merger: Mlp,
    /// The residual stream of all patches. The scratch has that of one tile.
    stream: Buffer,
    cache: KvCache,
    scratch: [Scratch; 1],
}

struct TowerLayer {
    norm: NormWeights,
    query: Linear,
    key_value: Vec<Linear>,
    output: Linear,
    mlp: Mlp,
}

struct Mlp {
    norm: NormWeights,
    up: Linear,
    down: Linear,
}

#[derive(Clone, Copy)]
struct NormWeights {
    weight: Buffer,
    bias: Buffer,
}

/// What is done to every tile before the next stage begins.
#[derive(Clone, Copy)]
enum Stage {
    Embed,
    /// Caches a layer's keys and values.
    Remember(usize),
    /// The rest of that layer.
    Attend(usize),
    Merge,
}

/// One image on its way through the tower.
pub(crate) struct Encoding<'a> {
    rgb: &'a [u8],
    grid: Grid,
    /// The cosines and sines of each row or column of patches.
    turns: Vec<Vec<u32>>,
    steps: std::vec::IntoIter<(Stage, Range<usize>)>,
    /// A row for each token, as far as they are made.
    pub embeddings: Vec<f32>,
}

impl Tower {
    /// For images of up to `most_tokens`, in tiles of so many patches.
    pub fn load(devices: &mut Devices, weights: TowerWeights, most_tokens: usize, tile_rows: usize) -> Result<Self> {
        let frequencies = weights.frequencies();
        let TowerWeights { preprocessing, hidden, head_dim, heads, norm_eps, patch, layers, merger, .. } = weights;
        let (format, most_patches) = (KvFormat::F16, most_tokens * PATCHES_PER_TOKEN);
        let (width, padded_head) = (patch.matrix.rows, head_dim.next_multiple_of(32));
        let mut capacity = Capacity { rows: tile_rows, ..Capacity::minimal(format) };
        let widest = [heads * padded_head, layers[0].mlp.up.matrix.rows, merger.down.matrix.rows, width];
        let widest = widest.into_iter().fold(patch.matrix.cols, usize::max);
        capacity.widths.fit([widest, heads * padded_head, heads * padded_head, 0], widest);
        (capacity.widths.hidden, capacity.widths.rotation, capacity.widths.rotations) = (width, head_dim, 1);

        let loader = &mut Loader::new(devices, capacity, None, &|_| {});
        let cache_words = most_patches.div_ceil(PAGE) * format.page_words(padded_head);
        let [keys, values] = [(); 2].map(|()| loader.buffer(SIDE, Use::KvCache, heads, cache_words));
        let (keys, values) = (keys?, values?);
        let tower = Self {
            cache: KvCache {
                keys,
                values,
                format,
                kv_heads: heads,
                head_dim: padded_head,
                max_positions: most_patches,
            },
            stream: loader.buffer(SIDE, Use::Scratch, 1, most_patches * width)?,
            scratch: [Scratch::new(loader, SIDE)?],
            patch: Linear::load(loader, SIDE, patch)?,
            layers: layers.into_iter().map(|layer| TowerLayer::load(loader, layer)).collect::<Result<_>>()?,
            merger: Mlp::load(loader, merger)?,
            positions: weights.positions,
            eps: norm_eps,
            preprocessing,
            frequencies,
            hidden,
            head_dim,
            tile_rows,
        };
        let mut largest = Program::default();
        let (image, tile) = (tower.begin(&[], Grid { rows: 1, cols: most_tokens }), 0..tile_rows.min(most_patches));
        for stage in [Stage::Remember(0), Stage::Attend(0), Stage::Merge] {
            tower.record(&mut largest, &image, stage, tile.clone());
        }
        loader.finish(&largest)?;
        Ok(tower)
    }

    /// `rgb` has the size that the preprocessing gives for `grid`.
    pub fn begin<'a>(&self, rgb: &'a [u8], grid: Grid) -> Encoding<'a> {
        let patches = grid.tokens() * PATCHES_PER_TOKEN;
        let tiles = (0..patches).step_by(self.tile_rows).map(|start| start..patches.min(start + self.tile_rows));
        let layers = (0..self.layers.len()).flat_map(|layer| [Stage::Remember(layer), Stage::Attend(layer)]);
        let stages = [Stage::Embed].into_iter().chain(layers).chain([Stage::Merge]);
        let steps: Vec<_> = stages.flat_map(|stage| tiles.clone().map(move |tile| (stage, tile))).collect();
        let turn = |place: usize| {
            let angles = self.frequencies.iter().map(|frequency| f64::from(place as f32 * frequency).sin_cos());
            angles.flat_map(|(sin, cos)| [cos as f32, sin as f32]).map(f32::to_bits).collect()
        };
        let [rows, cols] = grid.patches();
        let embeddings = Vec::with_capacity(grid.tokens() * self.merger.down.weights.shape.rows);
        Encoding { rgb, grid, turns: (0..rows.max(cols)).map(turn).collect(), steps: steps.into_iter(), embeddings }
    }

    /// Does one stage for one tile. `false` once the embeddings are whole.
    pub fn step(&self, devices: &mut Devices, image: &mut Encoding) -> Result<bool> {
        if let Some((stage, tile)) = image.steps.next() {
            let mut program = Program::default();
            let ticket = self.record(&mut program, image, stage, tile);
            let results = devices.execute(&program)?;
            image.embeddings.extend(ticket.iter().flat_map(|&ticket| &results[ticket]).copied().map(f32::from_bits));
        }
        Ok(image.steps.len() > 0)
    }

    /// Returns the ticket of the tile's embeddings, at the stage that makes them.
    fn record(&self, program: &mut Program, image: &Encoding, stage: Stage, tile: Range<usize>) -> Option<Ticket> {
        let (residual, width) = (self.scratch[0].residual, self.patch.weights.shape.rows);
        let recorder = &mut Recorder { program, sides: &self.scratch, rows: tile.len(), hidden: width, eps: self.eps };
        let rows: Vec<u32> = (tile.start as u32..tile.end as u32).collect();
        if !matches!(stage, Stage::Embed) {
            recorder.gather(self.stream, rows.clone(), None, width, floats(residual));
        }
        match stage {
            Stage::Embed => self.embed(recorder, image, tile),
            Stage::Remember(layer) => {
                self.remember(recorder, &self.layers[layer], image, tile);
                return None;
            }
            Stage::Attend(layer) => self.attend(recorder, &self.layers[layer], image, tile),
            Stage::Merge => return Some(self.merge(recorder)),
        }
        recorder.scatter(residual, width, rows, self.stream);
        None
    }

    fn embed(&self, recorder: &mut Recorder, &Encoding { rgb, grid, .. }: &Encoding, tile: Range<usize>) {
        let Scratch { residual, inner, .. } = *recorder.scratch();
        let positions = tile.clone().flat_map(|patch| self.positions.embedding(grid.place(patch), grid.patches()));
        recorder.program.write(residual, positions.map(f32::to_bits));
        let padded = |patch| {
            let pixels = self.preprocessing.patch(rgb, grid, patch);
            pixels.chain(std::iter::repeat(0.0)).take(self.patch.weights.shape.cols)
        };
        recorder.program.write(inner.values, tile.flat_map(padded).map(f32::to_bits));
        self.patch.forward(recorder, floats(inner.values), Destination::Add(residual));
    }

    fn remember(&self, recorder: &mut Recorder, layer: &TowerLayer, image: &Encoding, tile: Range<usize>) {
        let [_, keys, values, _] = recorder.scratch().projected;
        let normed = self.norm(recorder, layer.norm, &[layer.key_value[0].weights, layer.key_value[1].weights]);
        Linear::forward_all(&layer.key_value, recorder, normed, &[keys, values]);
        let (batch, transform) = (batch(recorder, tile.start), self.rotation(recorder, image, tile));
        recorder.push(Op::StoreKv(StoreKv { keys, values, transform, cache: self.cache, batch }));
    }

    fn attend(&self, recorder: &mut Recorder, layer: &TowerLayer, image: &Encoding, tile: Range<usize>) {
        let Scratch { residual, projected: [queries, ..], inner, .. } = *recorder.scratch();
        let normed = self.norm(recorder, layer.norm, &[layer.query.weights]);
        layer.query.forward(recorder, normed, Destination::Set(queries));
        // Rows see the keys up to the end of their segment, so every tile poses as the last.
        let batch = batch(recorder, image.grid.tokens() * PATCHES_PER_TOKEN - tile.len());
        let (transform, output) = (self.rotation(recorder, image, tile), input_for(inner, &[layer.output.weights]));
        let plain = Attention::plain(queries, self.cache.kv_heads, self.cache, batch, output);
        let scale = (self.head_dim as f32).sqrt().recip();
        recorder.push(Op::Attention(Attention { causal: false, transform, scale, ..plain }));
        layer.output.forward(recorder, output, Destination::Add(residual));

        let normed = self.norm(recorder, layer.mlp.norm, &[layer.mlp.up.weights]);
        layer.mlp.forward(recorder, normed, Formula::Gelu, Destination::Add(residual));
    }

    fn merge(&self, recorder: &mut Recorder) -> Ticket {
        let (Scratch { projected: [output, ..], inner, .. }, up) = (recorder.scratch(), self.merger.up.weights);
        let normed = self.norm(recorder, self.merger.norm, &[]);
        // The patches of a token follow each other, so together they are one row.
        recorder.rows /= PATCHES_PER_TOKEN;
        let joined = recorder.copy(normed.values, recorder.rows, up.shape.cols, input_for(*inner, &[up]));
        self.merger.forward(recorder, joined, Formula::ExactGelu, Destination::Set(*output));
        recorder.program.read(*output, 0, 0, recorder.rows * self.merger.down.weights.shape.rows)
    }

    fn norm(
        &self,
        recorder: &mut Recorder,
        NormWeights { weight, bias }: NormWeights,
        readers: &[Weights],
    ) -> Activations {
        let (&mut Recorder { eps, rows, hidden: width, .. }, scratch) = (&mut *recorder, &self.scratch[0]);
        let (input, output) = (scratch.residual, input_for(scratch.normed, readers));
        recorder.push(Op::LayerNorm(LayerNorm { input, weight, bias, eps, rows, width, counted: self.hidden, output }));
        output
    }

    /// Writes the angles of a tile's patches.
    fn rotation(&self, recorder: &mut Recorder, image: &Encoding, tile: Range<usize>) -> HeadTransform {
        let (rotation, places) = (self.scratch[0].rotations[0], tile.flat_map(|patch| image.grid.place(patch)));
        recorder.program.write(rotation, places.flat_map(|place| &image.turns[place]).copied());
        HeadTransform { norm: None, eps: 0.0, rotation, pairs: self.head_dim / 2, adjacent_pairs: false }
    }
}

/// The recorder's rows as one segment from `position`, over the cache's pages in order.
fn batch(recorder: &mut Recorder, position: usize) -> Span {
    let pages = recorder.program.add_words(0..(position + recorder.rows).div_ceil(PAGE) as u32);
    let segment = Segment { rows: recorder.rows as u32, position: position as u32, pages, ..Segment::default() };
    recorder.program.add_segments([segment])
}

impl TowerLayer {
    fn load(loader: &mut Loader, weights: TowerLayerWeights) -> Result<Self> {
        let [query, key, value] = weights.query_key_value;
        Ok(Self {
            norm: NormWeights::load(loader, weights.norm)?,
            query: Linear::load(loader, SIDE, query)?,
            key_value: Linear::load_together(loader, SIDE, vec![key, value])?,
            output: Linear::load(loader, SIDE, weights.output)?,
            mlp: Mlp::load(loader, weights.mlp)?,
        })
    }
}

impl Mlp {
    fn load(loader: &mut Loader, MlpWeights { norm, up, down }: MlpWeights) -> Result<Self> {
        let norm = NormWeights::load(loader, norm)?;
        Ok(Self { norm, up: Linear::load(loader, SIDE, up)?, down: Linear::load(loader, SIDE, down)? })
    }

    fn forward(&self, recorder: &mut Recorder, input: Activations, activation: Formula, destination: Destination) {
        let product = recorder.scratch().projected[0];
        self.up.forward(recorder, input, Destination::Set(product));
        let inner = activate(recorder, activation, (product, None), recorder.rows, self.down.weights);
        self.down.forward(recorder, inner, destination);
    }
}

impl NormWeights {
    fn load(loader: &mut Loader, LayerNormWeights { weight, bias }: LayerNormWeights) -> Result<Self> {
        Ok(Self { weight: loader.constant(SIDE, &weight)?, bias: loader.constant(SIDE, &bias)? })
    }
}
