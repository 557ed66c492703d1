//! Which variant of a kernel runs. Every choice made here leaves the bits of the results as they are.

pub mod attention;
mod matrix;

use std::collections::{HashMap, HashSet};

use smallvec::SmallVec;

use self::attention::AttentionSize;
use super::context::Context;
use super::device::DeviceKind;
use super::features::Features;
use super::fusion::{Fusion, Products};
use super::kernel::{Kernel, Variant};
use super::repack::Layout;
use super::store::Store;
use crate::backend::{Op, Pass, WeightShape};

pub type Candidates = SmallVec<[Variant; 6]>;

/// The rows of a verify block: the most that share one load of a weight or a key, outside prefill's tiles.
pub const BLOCK_ROWS: usize = 16;
/// More rows than this change no choice.
const MOST_ROWS: usize = 512;
/// The widths that are timed, besides the widest. Compiling the candidates for all ten would make a first start long.
const TIMED_ROWS: [usize; 3] = [1, 4, BLOCK_ROWS];
/// The fewest workgroups that keep a large GPU busy.
pub const BUSY_WORKGROUPS: usize = 256;

/// Work for which there is a choice of variants. Sizes are rounded up to a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Task {
    Product(Product),
    Attention(AttentionSize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Product {
    pub shape: WeightShape,
    pub rows: usize,
    pub routed: bool,
    /// For several matrices, whose outputs `shape` has together. A variant with no fusion takes them one by one.
    pub fusion: Fusion,
}

impl Product {
    fn layout(&self) -> Layout {
        Layout::new(self.shape.dtype, self.shape.cols)
    }
}

impl Task {
    pub fn product(shape: WeightShape, rows: usize, routed: bool) -> Self {
        Self::Product(Product { shape, rows: rows.next_power_of_two().min(MOST_ROWS), routed, fusion: Fusion::None })
    }

    pub fn together(shape: WeightShape, rows: usize, fusion: Fusion) -> Self {
        Self::Product(Product { shape, rows: rows.next_power_of_two().min(BLOCK_ROWS), routed: false, fusion })
    }

    /// `None` for a single product, and beyond a block of rows, where a dispatch more costs nothing that shows.
    pub fn fused(products: &Products) -> Option<Self> {
        let (rows, fusion) = (products.all[0].rows, products.fusion());
        (fusion != Fusion::None && rows <= BLOCK_ROWS).then(|| Self::together(products.shape(), rows, fusion))
    }

    pub fn rows(self) -> usize {
        match self {
            Self::Product(Product { rows, .. }) => rows,
            Self::Attention(size) => size.block_rows,
        }
    }

    /// Whether it is timed, in a list of [`Task::all_of`] that starts with `widest`.
    pub fn is_timed(self, widest: Self) -> bool {
        TIMED_ROWS.contains(&self.rows()) || self.rows() == widest.rows()
    }

    /// The tasks of `pass`, each followed by the narrower ones that the same operations come to with fewer rows.
    pub fn all_of(pass: &Pass, store: &Store) -> Vec<Vec<Self>> {
        let others = pass.ops.iter().filter_map(|op| match op {
            Op::ExpertMatMul(op) => Some(Self::product(op.weights.shape, op.routing.rows, true)),
            Op::Attention(op) => Some(Self::Attention(AttentionSize::of(op, pass.rows(op.batch)))),
            _ => None,
        });
        let mut lists = Vec::new();
        for products in Products::all_of(&pass.ops, store) {
            let (rows, fusion) = (products.all[0].rows, products.fusion());
            let runs_alone = |task: &Self| fusion == Fusion::None || task.rows() > BLOCK_ROWS;
            let alone = products.all.iter().map(|op| Self::product(op.weights.shape, rows, false));
            lists.extend(alone.map(|widest| Vec::from_iter(widest.and_narrower().take_while(runs_alone))));
            if fusion != Fusion::None {
                lists.push(Self::together(products.shape(), rows, fusion).and_narrower().collect());
            }
        }
        lists.extend(others.map(|widest| widest.and_narrower().collect()));
        let mut seen = HashSet::new();
        lists.retain(|list| !list.is_empty() && seen.insert(list.clone()));
        lists
    }

    pub fn with_rows(self, rows: usize) -> Self {
        match self {
            Self::Product(product) => Self::Product(Product { rows, ..product }),
            Self::Attention(size) => Self::Attention(AttentionSize { block_rows: rows, ..size }),
        }
    }

    pub fn and_narrower(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |task| (task.rows() > 1).then(|| task.with_rows(task.rows() / 2)))
    }
}

/// The fewest teams that take `items` in as few turns as `most` teams would.
fn even_teams(items: usize, most: usize) -> usize {
    items.div_ceil(items.div_ceil(most.max(1)))
}

pub struct Tuning {
    /// A software device has few lanes and pays for every barrier, so one invocation takes a whole row of weights.
    pub software: bool,
    features: Features,
    invocations: usize,
    shared_memory: usize,
    /// What a kernel gets that asks for no size.
    pub usual_subgroup: usize,
    /// The variants that gave other bits than their reference, or did not compile.
    disabled: HashSet<Variant>,
    /// The candidates that were timed to be fastest on this device.
    pub fastest: HashMap<Task, Variant>,
    /// Runs in place of any choice that it can stand for, in order to be checked.
    pub forced: Option<Variant>,
    /// Matrix kernels of this width sum a row in one segment, as if a compiler had reordered them.
    #[cfg(test)]
    pub miscompiled_width: Option<usize>,
    /// This variant of attention writes nothing, as if a compiler had dropped its stores.
    #[cfg(test)]
    pub miscompiled_attention: Option<Variant>,
    /// Attention takes one of these numbers of queries, at random by the size of its batch.
    #[cfg(test)]
    pub forced_tiles: Option<&'static [usize]>,
}

impl Tuning {
    pub fn new(context: &Context) -> Self {
        Self {
            software: context.adapter.device.kind == DeviceKind::Software && !context.options.gpu_tiles,
            features: context.features,
            invocations: context.limits.invocations as usize,
            shared_memory: context.limits.shared_memory as usize,
            usual_subgroup: context.adapter.device.subgroup_size as usize,
            disabled: HashSet::new(),
            fastest: HashMap::new(),
            forced: None,
            #[cfg(test)]
            miscompiled_width: None,
            #[cfg(test)]
            miscompiled_attention: None,
            #[cfg(test)]
            forced_tiles: None,
        }
    }

    /// Cooperative matrices are laid out by the driver, so where one variant is wrong, none is trusted.
    pub fn turn_off(&mut self, variant: Variant) {
        self.disabled.insert(variant);
        self.features.fragments.take_if(|_| variant.kernel == Kernel::MatMulCooperative);
    }

    pub fn is_usable(&self, variant: &Variant) -> bool {
        !self.disabled.contains(variant)
            && (variant.kernel != Kernel::MatMulCooperative || self.features.fragments.is_some())
    }

    /// The fastest candidate, or the likeliest. If all are turned off, a narrower task's serves.
    pub fn choose(&self, task: Task) -> Variant {
        let usable = |variant: &Variant| self.is_usable(variant);
        let own = |task| {
            let fastest = self.fastest.get(&task).copied().filter(usable);
            fastest.or_else(|| self.candidates(task).into_iter().find(usable))
        };
        self.forced.or_else(|| task.and_narrower().find_map(own)).unwrap_or_else(|| self.reference(task))
    }

    /// Gives a width that is not timed the candidate most like the choice for twice its rows.
    pub fn follow_wider(&mut self, task: Task) {
        let Some(&wider) = self.fastest.get(&task.with_rows(2 * task.rows())) else { return };
        let traits = |variant: &Variant| {
            (
                variant.kernel != wider.kernel,
                variant.fusion() != wider.fusion(),
                variant.outputs() != wider.outputs(),
                *variant != wider,
            )
        };
        let alike = self.candidates(task).into_iter().filter(|variant| self.is_usable(variant)).min_by_key(traits);
        self.fastest.extend(alike.map(|variant| (task, variant)));
    }

    pub fn candidates(&self, task: Task) -> Candidates {
        match task {
            Task::Product(product) => self.product_candidates(product),
            Task::Attention(size) => self.attention_candidates(size),
        }
    }

    /// The plainest variant, whose bits all others must have.
    pub fn reference(&self, task: Task) -> Variant {
        match task {
            Task::Product(product) => self.plainest_product(product),
            Task::Attention(size) => self.plainest_attention(size),
        }
    }

    /// The delta net's. A team takes 32 keys of a head, and some rows wait in shared memory.
    pub fn recurrence(&self, head_dim: usize) -> Variant {
        let (teams, staged_rows) = if self.software { (1, 1) } else { (head_dim / 32, 8) };
        Variant::new(Kernel::DeltaRecurrence, &[head_dim, teams, staged_rows], 1)
    }

    /// The workgroups that share a row in a norm. Each of them sums the whole row, which pays only for a few rows.
    pub fn norm_slices(&self, rows: usize, most: usize) -> usize {
        if self.software || rows > 4 * BLOCK_ROWS { 1 } else { most }
    }
}
