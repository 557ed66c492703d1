//! Measurements and checks for this crate's own command line, benchmarks and tests. Not part of the stable API.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{Engine, EngineBuilder, Progress, devices};
use crate::Result;
use crate::backend::check::{CHECKS, Depth};
use crate::backend::{Activations, Backend, MatMul, Norm, Op, Pass, Results, Side, Weights};
pub use crate::backend::{Counters, KernelTime};
use crate::error::{ensure, error};
use crate::model::{Feed, Kept, Query, Sequence};
use crate::speculate::Decoder;
pub use crate::text::printable;
use crate::weights::{self, AttentionShape, DType, FfnWeights, Matrix, MixerWeights, Opened, Source};

/// The built-in pair, grown to the shapes of Qwen3.5 `0.8b`, `4b`, `9b` or `27b`.
#[cfg(any(test, feature = "demo"))]
pub fn grown(shape: &str, vocabulary: Option<usize>) -> EngineBuilder {
    let source = Source::Grown { shape: shape.into(), vocabulary };
    EngineBuilder::new(source.clone(), Some(source))
}

/// Turns on Vulkan's validation layer. Any message from it then fails the engine.
pub fn validated(mut builder: EngineBuilder) -> EngineBuilder {
    builder.vulkan.validate = true;
    builder
}

/// The device's running totals.
pub fn counters(engine: &Engine) -> Result<Counters> {
    engine.errand(|decoder| Ok(decoder.split.on(Side::Device).counters()))
}

/// Turns per-kernel timing on or off, and returns what was gathered since the last call.
pub fn profile(engine: &Engine, on: bool) -> Result<Vec<KernelTime>> {
    engine.errand(move |decoder| Ok(decoder.split.on(Side::Device).profile(on)))
}

/// How fast the device streams memory, in bytes per second.
pub fn bandwidth(engine: &Engine) -> Result<f64> {
    engine.errand(|decoder| decoder.split.on(Side::Device).measure_bandwidth())
}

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

/// Runs every kernel against its plain reference on the builder's device, and reports each result as it comes.
/// Returns the device's name.
pub fn check_kernels(builder: &EngineBuilder, mut report: impl FnMut(&str, Result<()>)) -> Result<String> {
    let mut backend = devices::open(builder)?.backend;
    for check in CHECKS {
        report(check.name, (check.run)(backend.as_mut(), Depth::Quick));
    }
    Ok(backend.capabilities().name.clone())
}

/// One matrix product on the builder's device, ready to be timed.
pub struct MatMulBench {
    backend: Box<dyn Backend>,
    pass: Pass,
    /// The size of the weights in a file.
    pub bytes: usize,
}

impl MatMulBench {
    /// The names of the weight types.
    pub fn types() -> Vec<String> {
        DType::ALL.iter().map(DType::to_string).collect()
    }

    pub fn new(builder: &EngineBuilder, weight_type: &str, outputs: usize, width: usize, rows: usize) -> Result<Self> {
        let dtype = DType::ALL.into_iter().find(|dtype| dtype.to_string() == weight_type);
        let dtype = dtype.ok_or_else(|| error!(InvalidInput, "there is no weight type {weight_type}"))?;
        ensure!(
            width.is_multiple_of(256) && outputs * width * rows > 0,
            InvalidInput,
            "the width must be a multiple of 256"
        );
        let bytes = outputs * dtype.row_bytes(width);
        // Bytes from 0x20 to 0x3f are ordinary numbers in every type.
        let data = (0..bytes).map(|at| 0x20 + (at % 31) as u8).collect::<Vec<_>>().into();
        let scales = vec![1.0; if dtype == DType::FP8 { outputs.div_ceil(128) * width / 128 } else { 0 }];
        let mut backend = devices::open(builder)?.backend;
        let weights =
            backend.load(&[Matrix { name: "benchmark".into(), dtype, rows: outputs, cols: width, data, scales }])?;
        let mut alloc = |bytes| backend.alloc("benchmark", 1, bytes);
        let quantized = Some(alloc(Activations::quantized_bytes(rows, width))?).filter(|_| dtype.is_integer());
        let (source, output) = (alloc(4 * rows * width)?, alloc(4 * rows * outputs)?);
        let input = Activations { values: alloc(4 * rows * width)?, quantized };

        let mut pass = Pass::default();
        pass.write(source, (0..rows * width).map(|at| (at as f32).sin().to_bits()));
        pass.push(Op::Norm(Norm { input: source, gather: None, weight: None, eps: 0.0, rows, width, output: input }));
        backend.execute(&pass, &mut Results::default())?;
        pass.clear();
        pass.push(Op::MatMul(MatMul { weights, input, rows, accumulate: false, output }));
        backend.prepare(&pass)?;
        Ok(Self { backend, pass, bytes })
    }

    pub fn run(&mut self) -> Result<()> {
        self.backend.execute(&self.pass, &mut Results::default())
    }
}

/// A model's or a drafter's shapes and tensor types, as a JSON object whose `kind` is `target` or `drafter`.
/// `None` describes the built-in target.
pub fn describe(path: Option<&Path>, progress: impl Fn(Progress)) -> Result<Value> {
    let source = match path {
        Some(path) => Source::Path(path.into()),
        #[cfg(any(test, feature = "demo"))]
        None => Source::Demo,
        #[cfg(not(any(test, feature = "demo")))]
        None => return Err(error!(InvalidInput, "this build has no built-in model")),
    };
    let report = |file: &str, done, total| progress(Progress { download: Some(file), done, total });
    Ok(match weights::open_any(&source, &report)? {
        Opened::Target(target) => {
            let recurrent = target.layers.iter().filter(|layer| matches!(layer.mixer, MixerWeights::Delta(_))).count();
            let ffn = target.layers.first().map(|layer| match &layer.ffn {
                FfnWeights::Dense(ffn) => json!({ "width": ffn.gate.rows }),
                FfnWeights::Experts(ffn) => json!({
                    "experts": ffn.gate.len(), "chosen": ffn.chosen,
                    "width": ffn.gate[0].rows, "shared_width": ffn.shared.gate.rows,
                }),
            });
            let delta = target.delta.map(|shape| {
                json!({
                    "layers": recurrent, "key_heads": shape.key_heads,
                    "value_heads": shape.value_heads, "head_dim": shape.head_dim,
                })
            });
            json!({
                "kind": "target", "name": target.name, "architecture": target.architecture,
                "layers": target.layers.len(), "hidden": target.hidden, "vocabulary": target.embedding.rows,
                "max_context": target.max_context, "tied_head": target.head.is_none(),
                "attention": attention(&target.attention, target.layers.len() - recurrent),
                "delta_net": delta, "ffn": ffn, "tensor_types": tensor_types(&target.matrices()),
            })
        }
        Opened::Drafter(drafter) => json!({
            "kind": "drafter", "name": drafter.name, "dialect": drafter.dialect,
            "architecture": if drafter.selector.is_some() { "dflash2" } else { "dflash" },
            "layers": drafter.layers.len(), "hidden": drafter.hidden, "block_size": drafter.block_size,
            "taps": drafter.taps, "mask_token": drafter.mask_token,
            "sliding_layers": drafter.layers.iter().filter(|layer| layer.window.is_some()).count(),
            "window": drafter.layers.iter().find_map(|layer| layer.window),
            "attention": attention(&drafter.attention, drafter.layers.len()),
            "ffn": drafter.layers.first().map(|layer| json!({ "width": layer.ffn.gate.rows })),
            "tensor_types": tensor_types(&drafter.matrices()),
        }),
    })
}

fn attention(shape: &AttentionShape, layers: usize) -> Value {
    json!({
        "layers": layers, "heads": shape.heads, "kv_heads": shape.kv_heads,
        "head_dim": shape.head_dim, "rotated": 2 * shape.rope_frequencies.len(),
    })
}

fn tensor_types(matrices: &[&Matrix]) -> Value {
    let mut types = BTreeMap::<DType, [usize; 3]>::new();
    for matrix in matrices {
        let [count, weights, bytes] = types.entry(matrix.dtype).or_default();
        *count += 1;
        *weights += matrix.rows * matrix.cols;
        *bytes += matrix.rows * matrix.dtype.row_bytes(matrix.cols);
    }
    let entry = |(dtype, [count, weights, bytes]): (DType, [usize; 3])| {
        (dtype.to_string(), json!({ "matrices": count, "weights": weights, "bytes": bytes }))
    };
    Value::Object(types.into_iter().map(entry).collect())
}
