//! Grows the small pair to a published model's shapes, in Q4_K_M with a Q8_0 drafter, keeping what it computes.
//!
//! Channels and heads are repeated and their sums divided; added layers write zeros to the residual stream. A step
//! then costs what the published model's does, and the drafter is still right as often as the small one.

use std::sync::Arc;

use super::Pair;
use crate::error::{Result, ensure, error};
use crate::weights::DType::{self, Q4_K, Q6_K, Q8_0};
use crate::weights::{
    AttentionShape, AttentionWeights, Bytes, CONV_TAPS, DeltaShape, DeltaWeights, DenseWeights, DrafterWeights,
    ExpertWeights, FfnWeights, FrameWeights, Join, KvWeights, LayerWeights, Mask, Matrix, MixerWeights, OwnKvWeights,
    Projection, Rope, SharedExpertWeights, TargetWeights, limits, quantize,
};

/// The small pair's hidden and feed-forward width, and the size of all its heads.
const SMALL: usize = 256;
const SMALL_HEAD: usize = 64;
const ROPE_BASE: f64 = 1e7;
const EXPERTS: usize = 256;
const CHOSEN_EXPERTS: usize = 8;
const EXPERT_WIDTH: usize = 512;

#[derive(Clone, Copy)]
struct Size {
    hidden: usize,
    ffn: usize,
    /// Layers, heads and KV heads.
    target: [usize; 3],
    drafter: [usize; 3],
    value_heads: usize,
    tied: bool,
    /// The target has the experts of 35B-A3B, and `ffn` is its drafter's width.
    experts: bool,
}

const SMALLEST: Size = Size {
    hidden: 1024,
    ffn: 3584,
    target: [24, 8, 2],
    drafter: [3, 16, 4],
    value_heads: 16,
    tied: true,
    experts: false,
};
const MEDIUM: Size = Size {
    hidden: 4096,
    ffn: 12288,
    target: [32, 16, 4],
    drafter: [5, 32, 8],
    value_heads: 32,
    tied: false,
    experts: false,
};
const MIXTURE: Size =
    Size { hidden: 2048, ffn: 6144, target: [40, 16, 2], drafter: [6, 32, 8], experts: true, ..MEDIUM };

const SIZES: [(&str, Size); 6] = [
    ("0.8b", SMALLEST),
    ("4b", Size { hidden: 2560, ffn: 9216, tied: true, ..MEDIUM }),
    ("9b", MEDIUM),
    ("27b", Size { hidden: 5120, ffn: 17408, target: [64, 24, 4], value_heads: 48, ..MEDIUM }),
    // The trained layers alone take 5 GB, where all 40 take 22.
    ("35b-a3b", Size { target: [8, 16, 2], drafter: [3, 32, 8], ..MIXTURE }),
    ("35b-a3b-full", MIXTURE),
];

fn size(shape: &str, vocabulary: Option<usize>, least: usize) -> Result<(Size, usize)> {
    let size = SIZES.iter().find(|size| size.0 == shape);
    let size =
        size.ok_or_else(|| error!(Load, "the demo grows only to the shapes {}", SIZES.map(|it| it.0).join(", ")))?;
    let (vocabulary, most) = (vocabulary.unwrap_or(248_320), limits::VOCABULARY);
    ensure!((least..=most).contains(&vocabulary), Load, "the vocabulary must be from {least} to {most}");
    Ok((size.1, vocabulary))
}

pub(in crate::weights) fn grown_target(pair: Pair, shape: &str, vocabulary: Option<usize>) -> Result<TargetWeights> {
    let small = (pair.target)()?;
    let tokens = small.embedding.rows;
    let (size, vocabulary) = size(shape, vocabulary, tokens)?;
    let [layers, heads, kv_heads] = size.target;
    let attention = AttentionShape {
        gated: true,
        rope: Rope::new(256, 64, ROPE_BASE)?,
        ..AttentionShape::new(heads, kv_heads, 256)?
    };
    let delta = DeltaShape { key_heads: 16, value_heads: size.value_heads, head_dim: 128, tiled_heads: true };
    let (plan, delta_plan, copies) = (Plan::new(size, &attention), DeltaPlan::new(delta), (size.hidden / SMALL) as f32);

    // Added tokens repeat the real ones at a quarter of their size, so they score lower.
    let table =
        padded(&small.embedding, 2 * tokens, SMALL, |row| (row % tokens, if row < tokens { 1.0 } else { 0.25 }));
    let rows = Axis::from_iter((0..vocabulary).map(|token| token % tokens + if token < tokens { 0 } else { tokens }));
    let table = |dtype| grow(&table, &rows, &plan.hidden, dtype, copies);

    let layer = |index: usize| {
        let layer = &small.layers[index % small.layers.len()];
        let finer = quantize::is_sensitive_layer(index, layers);
        let gain = if index < small.layers.len() { 1.0 } else { 0.0 };
        let recipe = Recipe { dtype: Q4_K, sensitive: if finer { Q6_K } else { Q4_K }, gain };
        let mixer = match &layer.mixer {
            MixerWeights::Attention(small) => MixerWeights::Attention(plan.attention(small, attention.clone(), recipe)),
            MixerWeights::Delta(small) => MixerWeights::Delta(delta_plan.grow(small, &plan.hidden, recipe)),
        };
        let mut grown = plan.layer(layer, mixer, recipe);
        if size.experts {
            grown.ffn = FfnWeights::Experts(plan.experts(dense_of(layer), recipe, index));
        }
        grown
    };
    Ok(TargetWeights {
        name: format!("demo-{shape}"),
        architecture: if size.experts { "qwen35moe" } else { small.architecture },
        hidden: size.hidden,
        max_context: 262_144,
        embedding: table(if size.tied { Q6_K } else { Q4_K }),
        head: (!size.tied).then(|| table(Q6_K)),
        final_norm: pick(&small.final_norm, &plan.hidden).iter().map(|weight| weight / copies).collect(),
        layers: (0..layers).map(layer).collect(),
        checkpoint: None,
        ..small
    })
}

pub(in crate::weights) fn grown_drafter(pair: Pair, shape: &str, vocabulary: Option<usize>) -> Result<DrafterWeights> {
    let small = (pair.drafter)()?;
    let (size, vocabulary) = size(shape, vocabulary, small.vocabulary.unwrap_or(1))?;
    let ([layers, heads, kv_heads], target_layers) = (size.drafter, size.target[0]);
    let attention =
        AttentionShape { rope: Rope::new(128, 128, ROPE_BASE)?, ..AttentionShape::new(heads, kv_heads, 128)? };
    let (plan, copies) = (Plan::new(size, &attention), (size.hidden / SMALL) as f32);

    // Two more taps make up the published five. They are read, and count for nothing.
    let taps = [&small.taps[..], &[target_layers.max(14) - 10, target_layers - 3]].concat();
    let fusion = padded(&small.fusion, SMALL, taps.len() * SMALL, |row| (row, 1.0));
    let features = (0..taps.len()).flat_map(|tap| plan.hidden.iter().map(move |at| tap * SMALL + at)).collect();

    let layer = |index: usize| {
        let layer = &small.layers[index % small.layers.len()];
        let recipe = Recipe { dtype: Q8_0, sensitive: Q8_0, gain: if index < small.layers.len() { 1.0 } else { 0.0 } };
        // The trained layers never saw a long context; a window keeps them accurate in one.
        let mask = Mask { causal: false, window: (index + 1 < layers).then_some(128), anchored: false };
        let small = layer.attention().expect("a drafter's layers all attend");
        let grown = plan.attention(small, AttentionShape { mask, ..attention.clone() }, recipe);
        plan.layer(layer, MixerWeights::Attention(grown), recipe)
    };
    Ok(DrafterWeights {
        name: format!("demo-{shape}-dflash"),
        hidden: size.hidden,
        vocabulary: Some(vocabulary),
        target_layers: Some(target_layers),
        fusion: grow(&fusion, &plan.hidden, &features, Q8_0, 1.0),
        fusion_norm: pick(&small.fusion_norm, &plan.hidden),
        layers: (0..layers).map(layer).collect(),
        final_norm: pick(&small.final_norm, &plan.hidden).iter().map(|weight| weight / copies).collect(),
        taps,
        ..small
    })
}

fn dense_of(small: &LayerWeights) -> &DenseWeights {
    small.ffn.dense().expect("the built-in pair is dense")
}

/// For each index along a grown dimension, the small index that it repeats.
type Axis = Arc<[usize]>;

fn tiled(width: usize) -> Axis {
    (0..width).map(|index| index % SMALL).collect()
}

/// Each small channel repeats in place, which keeps the rotary frequencies of the first copies.
fn channels(small_heads: impl IntoIterator<Item = usize>, size: usize) -> Axis {
    let head = |head| (0..size).map(move |index| head * SMALL_HEAD + index / (size / SMALL_HEAD));
    small_heads.into_iter().flat_map(head).collect()
}

fn pick(values: &[f32], axis: &Axis) -> Vec<f32> {
    axis.iter().map(|&index| values[index]).collect()
}

/// How one layer is stored, and what its outputs are multiplied by.
#[derive(Clone, Copy)]
struct Recipe {
    dtype: DType,
    /// For the matrices to which Q4_K_M gives more bits.
    sensitive: DType,
    gain: f32,
}

struct Plan {
    hidden: Axis,
    ffn: Axis,
    query: Axis,
    kv: Axis,
    output: Axis,
    head: Axis,
}

impl Plan {
    fn new(size: Size, shape: &AttentionShape) -> Self {
        let small_heads = (0..shape.heads).map(|head| head / (shape.heads / shape.kv_heads) % 2 * 2 + head % 2);
        let parts = if shape.gated { 2 } else { 1 };
        Self {
            hidden: tiled(size.hidden),
            ffn: tiled(size.ffn),
            query: channels(small_heads.clone().flat_map(|head| head * parts..(head + 1) * parts), shape.head_dim),
            kv: channels((0..shape.kv_heads).map(|head| head % 2), shape.head_dim),
            output: channels(small_heads, shape.head_dim),
            head: channels([0], shape.head_dim),
        }
    }

    fn layer(&self, small: &LayerWeights, mixer: MixerWeights, recipe: Recipe) -> LayerWeights {
        LayerWeights {
            mixer_frame: FrameWeights::of_norm(pick(&small.mixer_frame.norm, &self.hidden)),
            mixer,
            ffn_frame: FrameWeights::of_norm(pick(&small.ffn_frame.norm, &self.hidden)),
            ffn: FfnWeights::Dense(self.dense(dense_of(small), &self.ffn, recipe)),
            input_gate: None,
            output_scale: 1.0,
        }
    }

    fn attention(&self, small: &AttentionWeights, shape: AttentionShape, recipe: Recipe) -> AttentionWeights {
        // Only the first copy of a channel rotates as the small one did, so the queries use that alone.
        let copies = self.head.len() / SMALL_HEAD;
        let first =
            |(index, weight): (usize, f32)| if index % copies == 0 { weight * (copies as f32).sqrt() } else { 0.0 };
        let own = small.own_kv().expect("the built-in pair shares no cache");
        let input = |small: &Projection, rows, dtype| grow(&small.matrix, rows, &self.hidden, dtype, 1.0).into();
        let head_norm = |norm: &Option<Vec<f32>>| norm.as_ref().map(|norm| pick(norm, &self.head));
        AttentionWeights {
            shape,
            query: input(&small.query, &self.query, recipe.dtype),
            query_norm: head_norm(&small.query_norm).map(|norm| norm.into_iter().enumerate().map(first).collect()),
            kv: KvWeights::Own(OwnKvWeights {
                key: input(&own.key, &self.kv, recipe.dtype),
                key_norm: head_norm(&own.key_norm),
                value: own.value.as_ref().map(|value| input(value, &self.kv, recipe.sensitive)),
                value_norm: None,
            }),
            sinks: None,
            output: grow(&small.output.matrix, &self.hidden, &self.output, recipe.dtype, recipe.gain).into(),
        }
    }

    fn dense(&self, small: &DenseWeights, inner: &Axis, recipe: Recipe) -> DenseWeights {
        DenseWeights {
            gate: grow(&small.gate, inner, &self.hidden, recipe.dtype, 1.0),
            up: grow(&small.up, inner, &self.hidden, recipe.dtype, 1.0),
            activation: small.activation,
            down: grow(&small.down, &self.hidden, inner, recipe.sensitive, recipe.gain),
        }
    }

    /// Every expert is the small network, so any routing gives its result: half from the chosen experts, and half from
    /// the shared one through a gate of zeros. A backend keeps a copy for each, so they cost what different ones do.
    fn experts(&self, small: &DenseWeights, recipe: Recipe, layer: usize) -> ExpertWeights {
        let (inner, hidden) = (tiled(EXPERT_WIDTH), self.hidden.len());
        let routed = self.dense(small, &inner, Recipe { gain: recipe.gain / 2.0, ..recipe });
        let floats = |rows: usize, value: fn(usize) -> f32| {
            let values = (0..rows * hidden).map(move |index| value(layer * rows * hidden + index));
            let data = Bytes::lazy(4 * rows * hidden, || values.flat_map(f32::to_le_bytes).collect::<Vec<_>>());
            Matrix { name: "router".into(), dtype: DType::F32, rows, cols: hidden, data, ..small.gate.clone() }
        };
        ExpertWeights {
            router: floats(EXPERTS, router_weight).into(),
            chosen: CHOSEN_EXPERTS,
            gate: vec![routed.gate; EXPERTS],
            up: vec![routed.up; EXPERTS],
            activation: small.activation,
            down: vec![routed.down; EXPERTS],
            biases: None,
            scales: None,
            shared: Some(SharedExpertWeights {
                ffn: self.dense(small, &inner, recipe),
                join: Join::Gated(floats(1, |_| 0.0)),
            }),
        }
    }
}

/// Random directions of one length favour no expert, and send like hidden states to like experts, as a router does
/// that was trained for balance. `fixtures/make/inflate.py` makes the same numbers.
fn router_weight(index: usize) -> f32 {
    let mixed = [0x9e37_79b9_7f4a_7c15_u64, 0xbf58_476d_1ce4_e5b9, 0x94d0_49bb_1331_11eb]
        .iter()
        .fold(index as u64, |bits, odd| (bits ^ bits >> 29).wrapping_mul(*odd));
    if mixed >> 63 == 0 { 1.0 / 64.0 } else { -1.0 / 64.0 }
}

struct DeltaPlan {
    shape: DeltaShape,
    heads: Axis,
    value: Axis,
    qkv: Axis,
    head: Axis,
}

impl DeltaPlan {
    /// The small net has two query heads, two key heads and four value heads, in that order.
    fn new(shape: DeltaShape) -> Self {
        let values = (0..shape.value_heads).map(|head| head % 4);
        let keys = (0..shape.key_heads).map(|head| head % 4 / 2);
        let all = keys.clone().chain(keys.map(|head| head + 2)).chain(values.clone().map(|head| head + 4));
        Self {
            shape,
            heads: values.clone().collect(),
            value: channels(values, shape.head_dim),
            qkv: channels(all, shape.head_dim),
            head: channels([0], shape.head_dim),
        }
    }

    fn grow(&self, small: &DeltaWeights, hidden: &Axis, recipe: Recipe) -> DeltaWeights {
        DeltaWeights {
            shape: self.shape,
            qkv: grow(&small.qkv, &self.qkv, hidden, recipe.sensitive, 1.0),
            gate: grow(&small.gate, &self.value, hidden, recipe.dtype, 1.0),
            alpha: grow(&small.alpha, &self.heads, hidden, recipe.dtype, 1.0),
            beta: grow(&small.beta, &self.heads, hidden, recipe.dtype, 1.0),
            output: grow(&small.output, hidden, &self.value, recipe.dtype, recipe.gain),
            conv: self.qkv.iter().flat_map(|&channel| small.conv.as_chunks::<CONV_TAPS>().0[channel]).collect(),
            decay: pick(&small.decay, &self.heads),
            dt_bias: pick(&small.dt_bias, &self.heads),
            norm: pick(&small.norm, &self.head),
        }
    }
}

/// A larger F32 matrix. `source` gives each row's small row and a factor; added columns are zero.
fn padded(small: &Matrix, rows: usize, cols: usize, source: impl Fn(usize) -> (usize, f32)) -> Matrix {
    let (mut bytes, mut values) = (Vec::new(), vec![0.0; cols]);
    for (row, factor) in (0..rows).map(source) {
        small.dequantize_row(row, &mut values[..small.cols]);
        bytes.extend(values.iter().flat_map(|value| (value * factor).to_le_bytes()));
    }
    Matrix { dtype: DType::F32, rows, cols, data: bytes.into(), ..small.clone() }
}

/// Element (i, j) is `small[rows[i], cols[j]] * gain`, divided by how often that column repeats.
fn grow(small: &Matrix, rows: &Axis, cols: &Axis, dtype: DType, gain: f32) -> Matrix {
    let (source, row_axis, col_axis, row_bytes) =
        (small.clone(), rows.clone(), cols.clone(), dtype.row_bytes(cols.len()));
    let data = Bytes::lazy(rows.len() * row_bytes, move || {
        let wide = widen(&source, &col_axis, dtype, gain);
        row_axis.iter().map(|row| &wide[row * row_bytes..][..row_bytes]).collect::<Vec<_>>().concat()
    });
    Matrix { name: small.name.clone(), dtype, rows: rows.len(), cols: cols.len(), data, scales: Vec::new() }
}

/// The small matrix's rows at their grown width, quantised.
fn widen(small: &Matrix, cols: &[usize], dtype: DType, gain: f32) -> Vec<u8> {
    let mut repeats = vec![0.0; small.cols];
    cols.iter().for_each(|&col| repeats[col] += 1.0);
    // Most spans of 256 columns repeat an earlier one, whose blocks are copied.
    let spans = cols.as_chunks::<256>().0;
    let earlier: Vec<_> = (0..spans.len()).map(|at| spans[..at].iter().position(|span| *span == spans[at])).collect();
    let (mut out, mut values, span_bytes) = (Vec::new(), vec![0.0; small.cols], dtype.row_bytes(256));
    for row in 0..small.rows {
        small.dequantize_row(row, &mut values);
        let start = out.len();
        for (span, earlier) in spans.iter().zip(&earlier) {
            match earlier {
                Some(at) => out.extend_from_within(start + at * span_bytes..start + (at + 1) * span_bytes),
                None => {
                    let end = out.len();
                    out.resize(end + span_bytes, 0);
                    quantize::encode(dtype, &span.map(|col| values[col] * gain / repeats[col]), &mut out[end..]);
                }
            }
        }
    }
    out
}
