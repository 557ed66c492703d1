//! The start-up check: on this device, with this compiler, every variant in use must give its reference's bits.

use std::collections::BTreeSet;

use super::fusion::Gated;
use super::kernel::Variant;
use super::repack::TILE;
use super::runtime::Runtime;
use super::store::Split;
use super::tuning::{BLOCK_ROWS, Product, Task};
use crate::Result;
use crate::backend::{
    Activations, Attention, Buffer, Embed, ExpertMatMul, HeadTransform, KvCache, KvFormat, MatMul, Norm, Op, PAGE,
    Pass, Results, Route, Routing, Segment, StoreKv, SwiGlu, WeightShape, Weights, mix,
};
use crate::error::ensure;
use crate::weights::DType;

impl Runtime {
    /// Checks the variants that `pass` may use at its widths and below. Turns off those that differ, and names them.
    pub fn self_check(&mut self, pass: &Pass) -> Result<Vec<String>> {
        let (mut warnings, all) = (Vec::new(), Task::all_of(pass));
        let tuning = &self.tuning;
        let in_use = all.iter().flatten().flat_map(|&task| [tuning.choose(task), tuning.reference(task)]);
        self.queue.pipelines.make_all(in_use)?;
        for tasks in all {
            // Turning one off brings another into use, which then needs checking in its turn.
            loop {
                let chosen = tasks.iter().map(|&task| self.tuning.choose(task));
                let due: BTreeSet<_> = chosen.filter(|variant| !self.checked.contains(variant)).collect();
                if due.is_empty() {
                    break;
                }
                warnings.extend(self.turn_off_differing(tasks[0], due)?);
            }
        }
        Ok(warnings)
    }

    pub fn turn_off_differing(&mut self, task: Task, mut due: BTreeSet<Variant>) -> Result<Vec<String>> {
        due.retain(|variant| !self.checked.contains(variant) && self.tuning.is_usable(variant));
        let differing = self.with_temporaries(|runtime| runtime.differing(task, &due))?;
        self.checked.extend(due);
        let mut warnings = Vec::new();
        for variant in differing {
            if self.tuning.is_usable(&variant) {
                self.tuning.turn_off(variant);
                warnings.push(format!(
                    "{}, and is turned off; replies are right without it",
                    self.difference(task, variant)
                ));
            }
        }
        Ok(warnings)
    }

    /// Checks every candidate for a matrix of this type, whether it would be chosen or not. Those that differ are turned
    /// off, as at load, so that later checks are of what a model would run.
    pub fn check_candidates(&mut self, dtype: DType) -> Result<()> {
        let shape = WeightShape { dtype, rows: 2560, cols: 2560, experts: 1 };
        let mut warnings = Vec::new();
        for widest in [Task::product(shape, 512, false), Task::gated(shape, BLOCK_ROWS)] {
            let due: BTreeSet<_> = widest.and_narrower().flat_map(|task| self.tuning.candidates(task)).collect();
            self.queue.pipelines.make_all(due.iter().copied())?;
            warnings.extend(self.turn_off_differing(widest, due)?);
        }
        ensure!(warnings.is_empty(), Mismatch, "{}", warnings[0]);
        Ok(())
    }

    /// Real scales are often subnormal f16 numbers, which a device may turn into zero. Its kernels then widen them.
    pub fn check_halves(&mut self) -> Result<()> {
        if !self.halves_checked && !self.keeps_subnormal_halves()? {
            self.queue.pipelines.widen_halves_by_hand();
            let name = self.context.adapter.device.name.clone();
            ensure!(self.keeps_subnormal_halves()?, Internal, "{name} reads small f16 numbers wrongly");
        }
        self.halves_checked = true;
        Ok(())
    }

    /// Looks up a tile of weights that holds every f16 of either sign, up to the first normal ones.
    pub fn keeps_subnormal_halves(&mut self) -> Result<bool> {
        self.with_temporaries(|runtime| {
            let mut probe = Probe { runtime, pass: Pass::default(), seed: 0 };
            let table = probe.weights(WeightShape { dtype: DType::F16, rows: TILE, cols: 64, experts: 1 })?;
            let (count, halves) = (TILE * 64, (0..2048u16).flat_map(|bits| [bits, bits | 0x8000]));
            probe.pass.write(Buffer(table.id), (0..2048).map(|bits| bits | (bits | 0x8000) << 16));
            let (ids, output) = (probe.buffer(TILE)?, probe.buffer(count)?);
            probe.pass.write(ids, 0..TILE as u32);
            probe.pass.push(Op::Embed(Embed { table, ids, rows: TILE, output }));
            probe.read(output, count);
            let mut results = Results::default();
            probe.runtime.execute(&probe.pass, &mut results)?;
            // The order is that of the repacked layout.
            let expected: BTreeSet<_> = halves.map(|bits| half::f16::from_bits(bits).to_f32().to_bits()).collect();
            Ok(BTreeSet::from_iter(results.words) == expected)
        })
    }

    fn difference(&self, task: Task, variant: Variant) -> String {
        format!("{}: {variant} differs from {}", self.context.adapter.device.name, self.tuning.reference(task))
    }

    pub fn differing(&mut self, task: Task, due: &BTreeSet<Variant>) -> Result<Vec<Variant>> {
        let reference = self.tuning.reference(task);
        if due.iter().all(|&variant| variant == reference) {
            return Ok(Vec::new());
        }
        let mut probe = Probe { runtime: self, pass: Pass::default(), seed: 0 };
        match task {
            Task::Product(product) if product.gated => probe.gated(product.shape)?,
            Task::Product(product) => probe.product(product, due)?,
            Task::Attention(tile) => probe.attention(tile.format, tile.head_dim)?,
        }
        let floats = probe.pass.ops.iter().find_map(|op| if let Op::Read { len, .. } = op { Some(*len) } else { None });
        let (floats, pass) = (floats.unwrap_or_default(), probe.pass);
        let (mut expected, mut got) = (Results::default(), Results::default());
        self.run_forced(&pass, reference, &mut expected)?;
        // 8-bit codes, which a gated probe reads after its floats, can be any bits.
        let finite = expected.words[..floats].iter().all(|&word| f32::from_bits(word).is_finite());
        ensure!(finite, Internal, "{} computes no numbers with {reference}", self.context.adapter.device.name);
        let mut differing = Vec::new();
        for &variant in due.iter().filter(|&&variant| variant != reference) {
            self.run_forced(&pass, variant, &mut got)?;
            if got.words != expected.words {
                differing.push(variant);
            }
        }
        Ok(differing)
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

    /// Words that are valid weights of this type wherever they lie.
    fn randomise(&mut self, buffer: Buffer, words: usize, dtype: DType) {
        let (random_bits, set_bits) = match dtype {
            // Each byte is a modest exponent.
            DType::MXFP4 => (0x1f1f_1f1f, 0x6060_6060),
            // A modest number as an f32, and in both halves as an f16 or bf16.
            _ => (0x83ff_83ff, 0x3c00_3c00),
        };
        self.seed += 1 << 24;
        let seed = self.seed;
        self.pass.write(buffer, (0..words as u32).map(|index| mix(seed + index) & random_bits | set_bits));
    }

    fn random(&mut self, words: usize) -> Result<Buffer> {
        let buffer = self.runtime.alloc("the start-up check", 1, words)?;
        self.randomise(buffer, words, DType::F32);
        Ok(buffer)
    }

    fn weights(&mut self, shape: WeightShape) -> Result<Weights> {
        let runtime = &mut *self.runtime;
        let split = Split::for_weights(&runtime.memory, "the start-up check", shape, runtime.slab_words())?;
        Ok(Weights { id: runtime.store.add(split), shape })
    }

    fn random_weights(&mut self, dtype: DType, outputs: usize) -> Result<Weights> {
        // For teams, there are segments of two groups and a short last one.
        let cols = 256 * if self.runtime.tuning.software { 3 } else { 19 };
        let weights = self.weights(WeightShape { dtype, rows: outputs, cols, experts: 1 })?;
        let split = self.runtime.store.weights(weights);
        self.randomise(Buffer(weights.id), split.units * split.unit_words, dtype);
        Ok(weights)
    }

    fn activations(&mut self, rows: usize, width: usize) -> Result<Activations> {
        let quantized = Some(self.buffer(Activations::quantized_bytes(rows, width) / 4)?);
        Ok(Activations { values: self.buffer(rows * width)?, quantized })
    }

    fn random_activations(&mut self, rows: usize, width: usize) -> Result<Activations> {
        let (input, output) = (self.random(rows * width)?, self.activations(rows, width)?);
        self.pass.push(Op::Norm(Norm { input, gather: None, weight: None, eps: 0.0, rows, width, output }));
        Ok(output)
    }

    fn read(&mut self, buffer: Buffer, len: usize) {
        self.pass.push(Op::Read { buffer, part: 0, offset: 0, len });
    }

    fn gated(&mut self, like: WeightShape) -> Result<()> {
        let (rows, width) = (BLOCK_ROWS - 1, 96);
        let mut products = Vec::new();
        let weights = [self.random_weights(like.dtype, width)?, self.random_weights(like.dtype, width)?];
        let input = self.random_activations(rows, weights[0].shape.cols)?;
        for weights in weights {
            products.push(MatMul { weights, input, rows, accumulate: false, output: self.buffer(rows * width)? });
        }
        let (gate, up, output) = (products[0], products[1], self.activations(rows, width)?);
        let activation = SwiGlu { gate: gate.output, up: up.output, rows, width, output };
        self.pass.ops.extend(Gated { gate, up, activation }.ops());
        self.read(output.values, rows * width);
        self.read(output.quantized.unwrap_or(output.values), Activations::quantized_bytes(rows, width) / 4);
        Ok(())
    }

    fn product(&mut self, Product { shape: like, routed, .. }: Product, variants: &BTreeSet<Variant>) -> Result<()> {
        // Neither size fills the last workgroup.
        let rows = variants.iter().map(|variant| variant.width).fold(1, usize::max) + 1;
        let outputs = variants.iter().map(Variant::outputs).fold(TILE, usize::max) - 4;
        let weights = self.random_weights(like.dtype, outputs)?;
        let (input, output) = (self.random_activations(rows, weights.shape.cols)?, self.buffer(rows * outputs)?);
        if routed {
            let routing = Routing { buffer: self.buffer(Routing::words(rows, 1, 1))?, rows, experts: 1, chosen: 1 };
            self.pass.push(Op::Route(Route { logits: input.values, routing }));
            self.pass.push(Op::ExpertMatMul(ExpertMatMul { weights, input, input_per_choice: false, routing, output }));
        } else {
            self.pass.push(Op::MatMul(MatMul { weights, input, rows, accumulate: false, output }));
        }
        self.read(output, rows * outputs);
        Ok(())
    }

    /// A block of rows across the border between two chunks, of which the second has empty pages.
    fn attention(&mut self, format: KvFormat, head_dim: usize) -> Result<()> {
        let (heads, rows, positions) = (3, 7, 4 * PAGE + 3);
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
            anchored: false,
            batch,
            output,
        }));
        self.read(output.values, len);
        Ok(())
    }
}
