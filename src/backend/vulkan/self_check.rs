//! The start-up check: on this device, with this compiler, every variant in use must give its reference's bits.

use std::collections::{BTreeMap, BTreeSet};

use super::fusion::Fusion;
use super::kernel::Variant;
use super::probe::Probe;
use super::repack::TILE;
use super::runtime::Runtime;
use super::tuning::attention::AttentionSize;
use super::tuning::{BLOCK_ROWS, Task};
use crate::backend::check::same_bits;
use crate::backend::{Buffer, Embed, KvFormat, Op, Pass, Results, WeightShape};
use crate::error::ensure;
use crate::weights::DType;
use crate::{Error, ErrorKind, Result};

/// Tells a driver's refusal to compile from a lack of memory or a lost device, which no other variant would mend.
fn refusal<T>(compiled: Result<T>) -> Result<Option<Error>> {
    match compiled {
        Err(error) if error.kind() != ErrorKind::Internal => Err(error),
        _ => Ok(compiled.err()),
    }
}

impl Runtime {
    /// Checks the variants that `pass` may use at its widths and below. Turns off those that fail, and names them.
    pub fn self_check(&mut self, pass: &Pass) -> Result<Vec<String>> {
        let (mut warnings, all) = (Vec::new(), Task::all_of(pass, &self.store));
        let tuning = &self.tuning;
        let in_use = all.iter().flatten().flat_map(|&task| [tuning.choose(task), tuning.reference(task)]);
        self.compile_ahead(in_use.collect())?;
        // Turning one off brings others into use, in any task, which then need checking in their turn.
        while let Some((task, due)) = all.iter().find_map(|tasks| self.unchecked_choices(tasks)) {
            warnings.extend(self.turn_off_differing(task, due)?);
        }
        Ok(warnings)
    }

    /// With the first of `tasks`, whose probe serves them all.
    fn unchecked_choices(&self, tasks: &[Task]) -> Option<(Task, BTreeSet<Variant>)> {
        let chosen = tasks.iter().map(|&task| self.tuning.choose(task));
        let due: BTreeSet<_> = chosen.filter(|variant| !self.checked.contains(variant)).collect();
        (!due.is_empty()).then_some((tasks[0], due))
    }

    /// A variant that the driver refuses is dealt with when its turn comes to be checked.
    pub fn compile_ahead(&mut self, variants: BTreeSet<Variant>) -> Result<()> {
        refusal(self.queue.pipelines.make_all(variants)).map(drop)
    }

    /// Turns off the variants that differ or fail to compile, and returns a warning for each.
    pub fn turn_off_differing(&mut self, task: Task, mut due: BTreeSet<Variant>) -> Result<Vec<String>> {
        due.retain(|variant| !self.checked.contains(variant) && self.tuning.is_usable(variant));
        let (reference, mut faults) = (self.tuning.reference(task), BTreeMap::new());
        for &variant in due.iter().filter(|&&variant| variant != reference) {
            faults.extend(refusal(self.queue.pipelines.get(variant))?.map(|error| (variant, error.to_string())));
        }
        let compiled = due.iter().copied().filter(|variant| !faults.contains_key(variant)).collect();
        faults.extend(self.with_temporaries(|runtime| runtime.differing(task, &compiled))?);
        self.checked.extend(due);
        let mut warnings = Vec::new();
        for (variant, fault) in faults {
            if self.tuning.is_usable(&variant) {
                self.tuning.turn_off(variant);
                warnings.push(format!("{fault}, so that variant is turned off; replies are right without it"));
            }
        }
        Ok(warnings)
    }

    pub fn check_product_candidates(&mut self, dtype: DType) -> Result<()> {
        let shape = WeightShape { dtype, rows: 2560, cols: 2560, experts: 1 };
        self.check_candidates([Task::product(shape, 512, false), Task::together(shape, BLOCK_ROWS, Fusion::Gated)])
    }

    /// Experts, joined matrices and attention, at the sizes of Qwen3.5.
    pub fn check_layer_candidates(&mut self) -> Result<()> {
        let experts = WeightShape { dtype: DType::Q4_K, rows: 512, cols: 2048, experts: 1 };
        let attention = [KvFormat::F16, KvFormat::Q8_0].into_iter().flat_map(|format| {
            [4, 6].map(|ratio| Task::Attention(AttentionSize { format, head_dim: 256, ratio, block_rows: BLOCK_ROWS }))
        });
        let joined = Task::together(WeightShape { rows: 10_240, cols: 2560, ..experts }, BLOCK_ROWS, Fusion::Joined);
        self.check_candidates(attention.chain([Task::product(experts, 512, true), joined]))
    }

    /// Checks every candidate for these and all narrower tasks, whether it would be chosen or not. Those that fail are
    /// turned off, as at load, so that later checks are of what a model would run.
    fn check_candidates(&mut self, tasks: impl IntoIterator<Item = Task>) -> Result<()> {
        let mut warnings = Vec::new();
        for widest in tasks {
            let due: BTreeSet<_> = widest.and_narrower().flat_map(|task| self.tuning.candidates(task)).collect();
            self.compile_ahead(due.clone())?;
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
            let mut probe = Probe::new(runtime);
            let table = probe.weights(&[WeightShape { dtype: DType::F16, rows: TILE, cols: 64, experts: 1 }])?[0];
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

    /// The variants whose bits are not those of the reference, each with how they differ.
    pub fn differing(&mut self, task: Task, due: &BTreeSet<Variant>) -> Result<Vec<(Variant, String)>> {
        let reference = self.tuning.reference(task);
        if due.iter().all(|&variant| variant == reference) {
            return Ok(Vec::new());
        }
        let mut probe = Probe::new(self);
        match task {
            Task::Product(product) => probe.product(product, due)?,
            Task::Attention(size) => probe.attention(size, due)?,
        }
        let floats = probe.pass.ops.iter().find_map(|op| if let Op::Read { len, .. } = op { Some(*len) } else { None });
        let (floats, width, pass) = (floats.unwrap_or_default(), probe.width, probe.pass);
        let (mut expected, mut got) = (Results::default(), Results::default());
        self.run_forced(&pass, reference, &mut expected)?;
        // 8-bit codes, which some probes read after their floats, can be any bits.
        let finite = expected.words[..floats].iter().all(|&word| f32::from_bits(word).is_finite());
        ensure!(finite, Internal, "{} computes no numbers with {reference}", self.context.adapter.device.name);
        let mut differing = Vec::new();
        for &variant in due.iter().filter(|&&variant| variant != reference) {
            self.run_forced(&pass, variant, &mut got)?;
            let case = format!("{}: {variant} differs from {reference}", self.context.adapter.device.name);
            let [got, expected] =
                [&got, &expected].map(|results| bytemuck::cast_slice(&results.words).split_at(floats));
            let outcome = same_bits(&case, got.0, expected.0, width)
                .and_then(|()| same_bits(&format!("{case} in its later results"), got.1, expected.1, usize::MAX));
            differing.extend(outcome.err().map(|error| (variant, error.to_string())));
        }
        Ok(differing)
    }
}
