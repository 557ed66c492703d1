//! Which variant of a kernel runs. Every choice made here leaves the bits of the results as they are.

use std::collections::HashSet;

use smallvec::SmallVec;

use super::context::Context;
use super::device::DeviceKind;
use super::kernel::{Kernel, Variant};
use super::repack::{Layout, TILE};
use crate::backend::{KvFormat, WeightShape};

/// The variants of one kernel that differ only in width, narrowest first.
pub type Family = SmallVec<[Variant; 5]>;

/// The rows of a verify block. Up to here, weights and keys are read once.
pub const BLOCK_ROWS: usize = 16;

pub struct Tuning {
    /// A software device has few lanes and pays for every barrier, so one invocation takes a whole row of weights.
    software: bool,
    packed_dot: bool,
    invocations: usize,
    /// The multiply-adds in one submission: a few tenths of a second on a slow device of its kind.
    pub submission_work: u64,
    /// The variants that gave other bits than the narrowest of their family.
    pub disabled: HashSet<Variant>,
    /// Matrix kernels of this width sum a row in one segment, as if a compiler had reordered them.
    #[cfg(test)]
    pub miscompiled_width: Option<usize>,
}

impl Tuning {
    pub fn new(context: &Context, gpu_tiles: bool) -> Self {
        let kind = context.adapter.device.kind;
        Self {
            software: kind == DeviceKind::Software && !gpu_tiles,
            packed_dot: context.integer_dot,
            invocations: context.limits.invocations as usize,
            submission_work: if kind == DeviceKind::Discrete { 1 << 37 } else { 1 << 34 },
            disabled: HashSet::new(),
            #[cfg(test)]
            miscompiled_width: None,
        }
    }

    pub fn matrix_family(&self, shape: WeightShape, routed: bool) -> Family {
        let layout = Layout::new(shape.dtype, shape.cols);
        let packed = self.packed_dot && shape.dtype.is_integer();
        let [dtype, low, high, header] = layout.constants();
        let teams = if self.software { 1 } else { layout.segments().next_power_of_two().min(self.most_teams()) };
        let lanes = |rows: usize| {
            let kernel = if packed { Kernel::MatMulDot } else { Kernel::MatMul };
            let ahead = if self.software || rows > 4 { 1 } else { 2 + 2 * usize::from(rows == 1) };
            Variant::new(kernel, &[dtype, low, high, header, rows, teams, ahead, routed.into()], rows)
        };
        if routed {
            return [1, BLOCK_ROWS].into_iter().map(lanes).collect();
        }
        let mut family: Family = [1, 4, 8, BLOCK_ROWS].into_iter().map(lanes).collect();
        // Without packed products, integer weights are bound by arithmetic at 16 rows, and a tile's codes would spill.
        if !self.software && packed == shape.dtype.is_integer() {
            let kernel = if packed { Kernel::MatMulTiledDot } else { Kernel::MatMulTiled };
            let rows = if self.invocations >= 256 { 64 } else { 32 };
            family.push(Variant::new(kernel, &[dtype, low, high, header, rows, 4 * rows], rows));
        }
        family
    }

    /// The columns of a small matrix that has the family of `shape`, and as many segments as any matrix of that family.
    pub fn probe_cols(&self, shape: WeightShape) -> usize {
        let family = self.matrix_family(shape, false);
        let alike = |&cols: &usize| self.matrix_family(WeightShape { cols, ..shape }, false) == family;
        // Nine groups make segments of unequal length.
        [9 * 256, 4 * 256, 2 * 256].into_iter().find(alike).unwrap_or(256)
    }

    fn most_teams(&self) -> usize {
        1 << (self.invocations / TILE).ilog2()
    }

    pub fn attention_family(&self, format: KvFormat) -> Family {
        let quantized = usize::from(format == KvFormat::Q8_0);
        let variant = |queries| Variant::new(Kernel::AttentionChunks, &[quantized, queries], queries);
        [4, 8, 16].into_iter().map(variant).collect()
    }

    pub fn recurrence(&self, head_dim: usize) -> Variant {
        Variant::new(Kernel::DeltaRecurrence, &[head_dim, if self.software { 1 } else { head_dim / 32 }], 1)
    }

    /// The narrowest variant that takes `rows` at once, or else the widest. A prefill tile must be over half full.
    pub fn choose(&self, family: &[Variant], rows: usize) -> Variant {
        let usable = |variant: &&Variant| {
            !self.disabled.contains(variant) && (variant.width <= BLOCK_ROWS || 2 * rows > variant.width)
        };
        let mut usable = family.iter().filter(usable);
        *usable.clone().find(|variant| variant.width >= rows).or(usable.next_back()).unwrap_or(&family[0])
    }
}
