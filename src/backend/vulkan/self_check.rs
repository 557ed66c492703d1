//! The start-up check: on this device, with this compiler, every width of a kernel must give the narrowest one's bits.

use super::kernel::Variant;
use super::runtime::Runtime;
use super::store::Split;
use super::tuning::{BLOCK_ROWS, Family};
use crate::Result;
use crate::backend::{
    Activations, Attention, Buffer, ExpertMatMul, HeadTransform, KvCache, KvFormat, MatMul, Norm, Op, PAGE, Pass,
    Results, Route, Routing, Segment, StoreKv, WeightShape, Weights, mix,
};
use crate::error::ensure;

/// What a family of variants computes.
#[derive(Clone, Copy)]
enum Subject {
    Matrix { shape: WeightShape, routed: bool },
    Attention(KvFormat),
}

impl Runtime {
    /// Checks the variants that `pass` may use at its widths and below. Turns off those that differ, and names them.
    pub fn self_check(&mut self, pass: &Pass) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for op in &pass.ops {
            let (subject, rows) = match op {
                Op::MatMul(op) => (Subject::Matrix { shape: op.weights.shape, routed: false }, op.rows),
                Op::ExpertMatMul(op) => (Subject::Matrix { shape: op.weights.shape, routed: true }, op.routing.rows),
                Op::Attention(op) => {
                    let queries = pass.rows(op.batch).min(BLOCK_ROWS) * op.heads / op.cache.kv_heads;
                    (Subject::Attention(op.cache.format), queries)
                }
                _ => continue,
            };
            let family = match subject {
                Subject::Matrix { shape, routed } => self.tuning.matrix_family(shape, routed),
                Subject::Attention(format) => self.tuning.attention_family(format),
            };
            // Turning one off brings another into use, which then needs checking in its turn.
            loop {
                let widest = self.tuning.choose(&family, rows).width;
                let due = |variant: &Variant| variant.width <= widest && !self.checked.contains(variant);
                let due: Family = family.iter().copied().filter(due).collect();
                if due.is_empty() {
                    break;
                }
                for variant in self.with_temporaries(|runtime| runtime.differing(subject, &family, &due))? {
                    let name = &self.context.adapter.device.name;
                    warnings.push(format!("{name}: {variant} differs from {}, and is turned off", family[0]));
                    self.tuning.disabled.insert(variant);
                }
                self.checked.extend(due);
            }
        }
        Ok(warnings)
    }

    fn differing(&mut self, subject: Subject, family: &Family, due: &Family) -> Result<Family> {
        let mut probe = Probe { runtime: self, pass: Pass::default(), seed: 0 };
        match subject {
            Subject::Matrix { shape, routed } => probe.matrix(shape, routed, due[due.len() - 1].width + 1)?,
            Subject::Attention(format) => probe.attention(format)?,
        }
        let pass = probe.pass;
        let expected = self.run_with(&pass, family, family[0])?;
        let finite = expected.iter().all(|&word| f32::from_bits(word).is_finite());
        ensure!(finite, Internal, "{} computes no numbers with {}", self.context.adapter.device.name, family[0]);
        let mut differing = Family::new();
        for &variant in due.iter().filter(|&&variant| variant != family[0]) {
            if self.run_with(&pass, family, variant)? != expected {
                differing.push(variant);
            }
        }
        Ok(differing)
    }

    fn run_with(&mut self, pass: &Pass, family: &Family, only: Variant) -> Result<Vec<u32>> {
        let others = family.iter().copied().filter(|&variant| variant != only).collect();
        let disabled = std::mem::replace(&mut self.tuning.disabled, others);
        let lowered = self.lower(pass);
        self.tuning.disabled = disabled;
        let mut results = Results::default();
        self.run(pass, lowered?, &mut results)?;
        Ok(results.words)
    }
}

/// A small pass on random data, which ends by reading its result.
struct Probe<'a> {
    runtime: &'a mut Runtime,
    pass: Pass,
    seed: u32,
}

impl Probe<'_> {
    /// It starts as NaN in every run, so that a variant cannot pass on what the one before it wrote.
    fn buffer(&mut self, words: usize) -> Result<Buffer> {
        let buffer = self.runtime.alloc("the start-up check", 1, words)?;
        self.pass.push(Op::Fill { buffer, word: u32::MAX });
        Ok(buffer)
    }

    /// Words that are modest numbers as an f32, and in both halves as an f16 or bf16: valid weights of any type.
    fn randomise(&mut self, buffer: Buffer, words: usize) {
        self.seed += 1 << 24;
        let seed = self.seed;
        self.pass.write(buffer, (0..words as u32).map(|index| mix(seed + index) & 0x83ff_83ff | 0x3c00_3c00));
    }

    fn random(&mut self, words: usize) -> Result<Buffer> {
        let buffer = self.runtime.alloc("the start-up check", 1, words)?;
        self.randomise(buffer, words);
        Ok(buffer)
    }

    fn matrix(&mut self, like: WeightShape, routed: bool, rows: usize) -> Result<()> {
        let shape = WeightShape { rows: 61, cols: self.runtime.tuning.probe_cols(like), experts: 1, ..like };
        let (runtime, width) = (&mut *self.runtime, shape.cols);
        let split = Split::for_weights(&runtime.memory, "the start-up check", shape, runtime.slab_words())?;
        let (words, weights) = (split.unit_words, Weights { id: runtime.store.add(split), shape });
        self.randomise(Buffer(weights.id), words);

        let (source, output) = (self.random(rows * width)?, self.buffer(rows * shape.rows)?);
        let quantized = Some(self.buffer(Activations::quantized_bytes(rows, width) / 4)?);
        let input = Activations { values: self.buffer(rows * width)?, quantized };
        self.pass.push(Op::Norm(Norm {
            input: source,
            gather: None,
            weight: None,
            eps: 0.0,
            rows,
            width,
            output: input,
        }));
        if routed {
            let routing = Routing { buffer: self.buffer(Routing::words(rows, 1, 1))?, rows, experts: 1, chosen: 1 };
            self.pass.push(Op::Route(Route { logits: source, routing }));
            self.pass.push(Op::ExpertMatMul(ExpertMatMul { weights, input, input_per_choice: false, routing, output }));
        } else {
            self.pass.push(Op::MatMul(MatMul { weights, input, rows, accumulate: false, output }));
        }
        self.pass.push(Op::Read { buffer: output, part: 0, offset: 0, len: rows * shape.rows });
        Ok(())
    }

    /// A block of rows across the border between two chunks.
    fn attention(&mut self, format: KvFormat) -> Result<()> {
        let (head_dim, heads, rows, positions) = (64, 3, 7, 4 * PAGE + 3);
        let page_count = positions.div_ceil(PAGE);
        let cache_words = page_count * format.page_words(head_dim);
        let (keys, values) = (self.buffer(cache_words)?, self.buffer(cache_words)?);
        let cache = KvCache { keys, values, format, kv_heads: 1, head_dim, max_positions: positions };
        let source = self.random(positions * head_dim)?;
        let transform = HeadTransform { norm: None, eps: 0.0, rotation: source, pairs: 0, adjacent_pairs: false };
        let pages = self.pass.add_words(0..page_count as u32);
        let [stored, batch] = [positions, rows].map(|rows| {
            let (position, rows) = ((positions - rows) as u32, rows as u32);
            self.pass.add_segments([Segment { rows, position, pages, ..Segment::default() }])
        });
        self.pass.push(Op::StoreKv(StoreKv { keys: source, values: source, transform, cache, batch: stored }));

        let len = rows * heads * head_dim;
        let output = Activations { values: self.buffer(len)?, quantized: None };
        let (queries, gated, causal, window) = (source, false, true, None);
        self.pass.push(Op::Attention(Attention {
            queries,
            heads,
            gated,
            transform,
            cache,
            causal,
            window,
            batch,
            output,
        }));
        self.pass.push(Op::Read { buffer: output.values, part: 0, offset: 0, len });
        Ok(())
    }
}
