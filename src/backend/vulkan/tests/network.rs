//! A small random network with one layer of each kind, recorded as the model records its own.

use crate::Result;
use crate::backend::*;
use crate::weights::{CONV_TAPS, DType, DeltaShape, Matrix};

const HIDDEN: usize = 256;
const FFN: usize = 768;
const VOCABULARY: usize = 2500;
const HEADS: usize = 8;
const KV_HEADS: usize = 4;
const HEAD_DIM: usize = 32;
const EXPERTS: usize = 10;
const DELTA: DeltaShape = DeltaShape { key_heads: 2, value_heads: 4, head_dim: 64, tiled_heads: true };
pub const SEQUENCES: usize = 8;
pub const POSITIONS: usize = 1024;

/// Every 16 bits are a small number as an f16 and as a bf16, so these are valid weights of any type.
pub fn matrix(dtype: DType, rows: usize, cols: usize, seed: u32) -> Matrix {
    let words = (0..dtype.row_bytes(rows * cols).div_ceil(4) as u32).map(|index| mix(mix(seed) ^ index));
    let exponents = if dtype.is_integer() { 0x0400_0400 } else { 0x3800_3800 };
    let data: Vec<u8> = words.flat_map(|word| (word & 0x877e_877e | exponents).to_le_bytes()).collect();
    let scales = vec![1e-2; Matrix::scale_count(dtype, rows, cols)];
    Matrix { name: "random".into(), dtype, rows, cols, data: data.into(), scales }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layer {
    Attention,
    Delta,
    /// With the delta net as its mixer.
    Experts,
}

pub const ALL_LAYERS: &[Layer] = &[Layer::Delta, Layer::Attention, Layer::Experts];

pub struct Network {
    embedding: Weights,
    /// Query, key or value, output; qkv, gate, alpha or beta; up, down; router, experts.
    weights: [Weights; 10],
    /// Serves as every norm weight, rotation and other constant.
    constants: Buffer,
    decay: Buffer,
    cache: KvCache,
    state: DeltaState,
    stream: Buffer,
    logits: Buffer,
    scratch: [Buffer; 6],
    normed: Activations,
    mixed: Activations,
}

impl Network {
    /// A network for passes of up to `rows` rows (at least 16), whose cache is full of random keys.
    pub fn load(backend: &mut dyn Backend, rows: usize) -> Result<Self> {
        let mut seed = 0;
        let mut random = |rows, cols| {
            seed += 1;
            matrix(DType::Q4_K, rows, cols, seed)
        };
        let (width, kv_width) = (HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM);
        let mut together = |outputs: &[usize], cols| {
            backend.load_together(&Vec::from_iter(outputs.iter().map(|&rows| random(rows, cols))))
        };
        let embedding = together(&[VOCABULARY], HIDDEN)?[0];
        let mut weights = [
            together(&[2 * width, kv_width], HIDDEN)?,
            together(&[HIDDEN], width)?,
            together(&[DELTA.channels(), DELTA.value_width(), DELTA.value_heads], HIDDEN)?,
            together(&[FFN], HIDDEN)?,
            together(&[HIDDEN], FFN)?,
            together(&[EXPERTS], HIDDEN)?,
        ]
        .concat();
        weights.push(backend.load(&Vec::from_iter((0..EXPERTS).map(|_| random(HIDDEN, HIDDEN))))?);

        let mut alloc = |parts: usize, words: usize| backend.alloc("test", parts, 4 * words);
        let mut activations = || -> Result<_> {
            let quantized = Some(alloc(1, Activations::quantized_bytes(rows, FFN) / 4)?);
            Ok(Activations { values: alloc(1, rows * FFN)?, quantized })
        };
        let (normed, mixed) = (activations()?, activations()?);
        let (format, constant_words) = (KvFormat::F16, (DELTA.channels() * CONV_TAPS).max(rows * HEAD_DIM));
        let cache_words = (POSITIONS / PAGE + SEQUENCES) * format.page_words(HEAD_DIM);
        let (keys, values) = (alloc(KV_HEADS, cache_words)?, alloc(KV_HEADS, cache_words)?);
        let state = DeltaState {
            shape: DELTA,
            matrices: alloc(DELTA.value_heads, SEQUENCES * DeltaState::matrix_words(DELTA))?,
            windows: alloc(1, SEQUENCES * DeltaState::window_words(DELTA))?,
            record: alloc(1, rows * DeltaState::record_words(DELTA))?,
        };
        let scratch = (0..6).map(|_| alloc(1, rows * FFN)).collect::<Result<Vec<_>>>()?;
        let network = Self {
            embedding,
            weights: weights.try_into().unwrap(),
            constants: alloc(1, constant_words)?,
            decay: alloc(1, DELTA.value_heads)?,
            cache: KvCache { keys, values, format, kv_heads: KV_HEADS, head_dim: HEAD_DIM, max_positions: POSITIONS },
            state,
            stream: alloc(1, rows * HIDDEN)?,
            logits: alloc(1, rows * VOCABULARY)?,
            scratch: scratch.try_into().unwrap(),
            normed,
            mixed,
        };

        let mut pass = Pass::default();
        let random = |index: usize| (mix(index as u32) as f32 / u32::MAX as f32 * 2.0 - 1.0).to_bits();
        pass.write(network.constants, (0..constant_words).map(random));
        for (buffer, value) in [(network.decay, -0.5f32), (state.matrices, 0.01), (state.windows, 0.1)] {
            pass.push(Op::Fill { buffer, word: value.to_bits() });
        }
        let (source, transform, cache) = (network.logits, network.transform(), network.cache);
        let (step, pages) = (16, pass.add_words(0..(POSITIONS / PAGE + SEQUENCES) as u32));
        let data = pass.add_words((0..POSITIONS + (SEQUENCES * PAGE) + step * KV_HEADS * HEAD_DIM).map(random));
        for position in (0..pages.len * PAGE as u32).step_by(step) {
            let data = Span { start: data.start + position, len: (step * KV_HEADS * HEAD_DIM) as u32 };
            pass.push(Op::Write { buffer: source, part: 0, offset: 0, data });
            let batch = pass.add_segments([Segment { rows: step as u32, position, pages, ..Segment::default() }]);
            pass.push(Op::StoreKv(StoreKv { keys: source, values: source, transform, cache, batch }));
            if pass.ops.len() > 32 {
                backend.execute(&pass, &mut Results::default())?;
                pass.ops.clear();
            }
        }
        backend.execute(&pass, &mut Results::default())?;
        Ok(network)
    }

    fn transform(&self) -> HeadTransform {
        HeadTransform {
            norm: Some(self.constants),
            eps: 1e-6,
            rotation: self.constants,
            pairs: 8,
            adjacent_pairs: false,
        }
    }

    /// A verify pass of `rows` rows for each of `sequences`, which share all pages but the last. It reads all logits.
    /// It moves no state, and so gives the same result every time.
    pub fn pass(&self, layers: &[Layer], sequences: usize, rows: usize, position: usize) -> Pass {
        let mut pass = Pass::default();
        let segments: Vec<_> = (0..sequences as u32)
            .map(|state| {
                let own = (POSITIONS / PAGE) as u32 + state;
                let pages = pass.add_words((0..(position / PAGE) as u32).chain([own, own + 1]));
                let (rows, position) = (rows as u32, position as u32);
                let first_row = state * rows;
                Segment { first_row, rows, position, pages, state, record: Some(first_row), ..Segment::default() }
            })
            .collect();
        let (batch, rows) = (pass.add_segments(segments), sequences * rows);
        let ids = self.scratch[5];
        pass.write(ids, (0..rows as u32).map(|row| mix(row) % VOCABULARY as u32));
        pass.push(Op::Embed(Embed { table: self.embedding, ids, rows, output: self.stream }));
        layers.iter().for_each(|&layer| self.layer(&mut pass, layer, batch, rows));
        self.norm(&mut pass, rows);
        product(&mut pass, self.embedding, self.normed, rows, self.logits, false);
        pass.push(Op::Read { buffer: self.logits, part: 0, offset: 0, len: rows * VOCABULARY });
        pass
    }

    fn norm(&self, pass: &mut Pass, rows: usize) {
        let (input, weight, output) = (self.stream, Some(self.constants), self.normed);
        pass.push(Op::Norm(Norm { input, gather: None, weight, eps: 1e-6, rows, width: HIDDEN, output }));
    }

    fn layer(&self, pass: &mut Pass, layer: Layer, batch: Span, rows: usize) {
        let [query, key, out, qkv, gate, alpha, up, down, router, experts] = self.weights;
        let ([a, b, c, d, ..], constants, output) = (self.scratch, self.constants, self.mixed);
        let project = |pass: &mut Pass, weights: &[Weights]| {
            self.norm(pass, rows);
            for (&weights, output) in weights.iter().zip(self.scratch) {
                product(pass, weights, self.normed, rows, output, false);
            }
        };
        if layer == Layer::Attention {
            project(pass, &[query, key, key]);
            let (transform, cache) = (self.transform(), self.cache);
            pass.push(Op::StoreKv(StoreKv { keys: b, values: c, transform, cache, batch }));
            let attention = Attention { gated: true, transform, ..Attention::plain(a, HEADS, cache, batch, output) };
            pass.push(Op::Attention(attention));
        } else {
            project(pass, &[qkv, gate, alpha, alpha]);
            let (conv, dt_bias, norm, decay, state) = (constants, constants, constants, self.decay, self.state);
            let (qkv, gate, alpha, beta, eps) = (a, b, c, d, 1e-6);
            pass.push(Op::DeltaNet(DeltaNet {
                qkv,
                gate,
                alpha,
                beta,
                conv,
                decay,
                dt_bias,
                norm,
                eps,
                state,
                batch,
                output,
            }));
        }
        product(pass, out, output, rows, self.stream, true);

        if layer == Layer::Experts {
            project(pass, &[router, out]);
            let routing = Routing { buffer: c, rows, experts: EXPERTS, chosen: 3 };
            pass.push(Op::Route(Route { logits: a, routing }));
            let (input, input_per_choice) = (self.normed, false);
            pass.push(Op::ExpertMatMul(ExpertMatMul { weights: experts, input, input_per_choice, routing, output: d }));
            let output = self.stream;
            let shared = Some(crate::backend::SharedExpert { values: b, gate: a });
            pass.push(Op::Combine(Combine { routed: d, routing, shared, width: HIDDEN, accumulate: true, output }));
        } else {
            project(pass, &[up, up]);
            pass.push(Op::SwiGlu(SwiGlu { gate: a, up: b, rows, width: FFN, output }));
            product(pass, down, output, rows, self.stream, true);
        }
    }
}

fn product(pass: &mut Pass, weights: Weights, input: Activations, rows: usize, output: Buffer, accumulate: bool) {
    pass.push(Op::MatMul(MatMul { weights, input, rows, accumulate, output }));
}

/// What a pass reads, which must be numbers, and not all the same.
pub fn run(backend: &mut dyn Backend, pass: &Pass) -> Result<Vec<u32>> {
    let mut results = Results::default();
    backend.execute(pass, &mut results)?;
    assert!(results.words.iter().all(|&word| f32::from_bits(word).is_finite()));
    assert!(results.words.iter().any(|&word| word != results.words[0]));
    Ok(results.words)
}
