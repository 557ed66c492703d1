//! The ladder: minimal shaders, each with one construct of cooperative matrices, against answers from the host.
//! Where the real kernel is wrong on a driver, the lowest rung that fails names the cause.

use std::collections::BTreeSet;

use super::features::Fragments;
use super::kernel::Kernel::{self, *};
use super::kernel::Variant;
use super::probe::Probe;
use super::runtime::Runtime;
use super::schedule::Access;
use super::tuning::{BLOCK_ROWS, Task};
use crate::Result;
use crate::backend::check::same_bits;
use crate::backend::{Results, WeightShape, mix};
use crate::error::ensure;
use crate::weights::DType;

/// One test of the ladder.
#[derive(Clone, Copy, Debug)]
pub struct Rung {
    /// One word.
    pub name: &'static str,
    /// What it tries.
    pub construct: &'static str,
    /// Whether Redraft's kernels rely on that. The other rungs show what a faster kernel could use.
    pub is_needed: bool,
    trial: Trial,
}

#[derive(Clone, Copy, Debug)]
enum Trial {
    /// One product of fragments, in a workgroup of so many subgroups.
    Product {
        kernel: Kernel,
        subgroups: usize,
    },
    WholeKernel,
    Fma,
}

const fn rung(name: &'static str, construct: &'static str, is_needed: bool, trial: Trial) -> Rung {
    Rung { name, construct, is_needed, trial }
}

const fn product(kernel: Kernel, subgroups: usize) -> Trial {
    Trial::Product { kernel, subgroups }
}

/// From the bottom up.
pub const RUNGS: [Rung; 11] = [
    rung("product", "a bare 8-bit product, from vectors in shared memory", true, product(LadderProduct, 1)),
    rung("subgroups", "the same in four subgroups, behind a barrier", true, product(LadderProduct, 4)),
    rung("places", "elements at places learnt from a numbered product", true, product(LadderPlaces, 4)),
    rung("kernel", "the whole cooperative kernel, against the plainest", true, Trial::WholeKernel),
    rung("buffer", "fragments loaded straight from a storage buffer", false, product(LadderBuffer, 4)),
    rung("stride-zero", "integer fragments loaded at a stride of 0", false, product(LadderStrideZero, 4)),
    rung("float-bits", "float sums as bits in a global array of fragments", false, product(LadderFloatBits, 4)),
    rung("branch", "a subgroup's barrier, and a branch round the product", false, product(LadderSubgroupBarrier, 4)),
    rung("bias", "sums that start from the bits of a float", false, product(LadderBias, 4)),
    rung("fma", "an fma that rounds only once", false, Trial::Fma),
    rung("pairs", "fragments from pairs of words, behind 4 other bytes", false, product(LadderPairs, 4)),
];

impl Rung {
    /// Whether it may load from a misaligned address, for which a driver may reset the GPU.
    pub fn may_fault(&self) -> bool {
        matches!(self.trial, Trial::Product { kernel: LadderPairs, .. })
    }
}

impl Runtime {
    /// `false` if the device lacks what the rung tries.
    pub fn climb(&mut self, rung: Rung) -> Result<bool> {
        match (rung.trial, self.context.features.fragments) {
            (Trial::Fma, _) => self.fused_squares(rung)?,
            (_, None) => return Ok(false),
            (Trial::WholeKernel, _) => self.whole_kernel()?,
            (Trial::Product { kernel, subgroups }, Some(fragments)) => {
                self.fragment_product(rung, Variant::of_fragments(kernel, subgroups, fragments), fragments)?;
            }
        }
        Ok(true)
    }

    fn fragment_product(&mut self, rung: Rung, variant: Variant, Fragments { m, n, k, .. }: Fragments) -> Result<()> {
        let lines = Vec::from_iter((0..8 * (m + n) as u32).map(|index| mix(index + 1)));
        let code = |line: usize, column: usize| i32::from(lines[8 * line + column / 4].to_le_bytes()[column % 4] as i8);
        let answer = |o: usize, r: usize| {
            let spread = if variant.kernel == LadderStrideZero { (o + 1) * (r + 100) } else { 0 };
            (0..k).map(|column| code(o, column) * code(m + r, column)).sum::<i32>() + spread as i32
        };
        let expected = Vec::from_iter((0..m * n).map(|at| answer(at / n, at % n) as f32));
        let got = self.run_workgroup(variant, &lines, m * n)?;
        same_bits(rung.construct, &Vec::from_iter(got.into_iter().map(|dot| dot as i32 as f32)), &expected, n)
    }

    fn fused_squares(&mut self, rung: Rung) -> Result<()> {
        let numbers = (1..=64).map(|index| 1.0 + index as f32 / 8191.0);
        let inputs = Vec::from_iter(numbers.clone().flat_map(|x| [x, x * x]).map(f32::to_bits));
        let expected = Vec::from_iter(numbers.map(|x| x.mul_add(x, -(x * x))));
        let got = self.run_workgroup(LadderFma.into(), &inputs, expected.len())?;
        same_bits(rung.construct, bytemuck::cast_slice(&got), &expected, expected.len())
    }

    /// Every cut for a block of rows, and the likeliest for a prefill.
    fn whole_kernel(&mut self) -> Result<()> {
        for dtype in [DType::Q4_K, DType::Q6_K] {
            let shape = WeightShape { dtype, rows: 2560, cols: 2560, experts: 1 };
            let [block, prefill] = [BLOCK_ROWS, 512].map(|rows| Task::product(shape, rows, false));
            let all = self.tuning.candidates(block).into_iter().chain([self.tuning.choose(prefill)]);
            let due = BTreeSet::from_iter(all.filter(|variant| variant.kernel == MatMulCooperative));
            self.compile_ahead(due.clone())?;
            let faults = self.with_temporaries(|runtime| runtime.differing(block, &due))?;
            ensure!(faults.is_empty(), Mismatch, "{} of {} variants: {}", faults.len(), due.len(), faults[0].1);
        }
        Ok(())
    }

    fn run_workgroup(&mut self, variant: Variant, inputs: &[u32], output_words: usize) -> Result<Vec<u32>> {
        let (mut probe, mut results) = (Probe::new(self), Results::default());
        let (input, output) = (probe.buffer(inputs.len())?, probe.buffer(output_words)?);
        probe.pass.write(input, inputs.iter().copied());
        probe.runtime.execute(&std::mem::take(&mut probe.pass), &mut results)?;
        let access = |buffer| Access::whole(probe.runtime.store.buffer(buffer).locate(0).0.raw, buffer == output);
        let mut schedule = probe.runtime.schedule();
        schedule.dispatch(variant, &[input, input, output].map(access), &[], 1, 1);
        probe.runtime.queue.run(&schedule)?;
        probe.read(output, output_words);
        probe.runtime.execute(&probe.pass, &mut results).map(|()| results.words)
    }
}
