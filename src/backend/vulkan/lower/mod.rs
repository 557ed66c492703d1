//! Turns a pass into commands, and checks every range that they will touch. This calls no driver.

mod arguments;
mod attention;
mod batch;
mod delta;
mod matrix;
mod needs;
mod rows;
mod tokens;

use std::collections::HashMap;
use std::fmt::Display;

use ash::vk;

use self::arguments::Arguments;
#[cfg(test)]
pub use self::arguments::DECLARATIONS;
use self::batch::Batch;
use super::fusion::Products;
use super::kernel::Variant;
use super::schedule::{Access, Command, Schedule, Stamp, Transfer};
use super::store::{Split, Store};
use super::tuning::Tuning;
use super::workspace::{Area, Workspace};
use crate::Error;
use crate::backend::{Activations, Buffer, Op, Pass, Span};
use crate::error::error;
use crate::weights::DType;

/// Lavapipe silently leaves all loops once an invocation has made 65535 iterations, and counts some of them twice.
const MAX_ITERATIONS: usize = 24_000;
/// The workgroup of the kernels that take one item per invocation.
const LANES: usize = 64;
/// The activations that a workgroup of a row-wise kernel makes at a time, four in each invocation.
const GROUP_ELEMENTS: usize = 4 * 128;
const NONE: usize = u32::MAX as usize;

/// A pass, as far as it has been lowered.
pub struct Lowered {
    pub schedule: Schedule,
    pub ops: usize,
    /// Written words and parts of the table, which go into the staging area behind the `sent_words` of earlier pieces.
    pub staged: Vec<u32>,
    pub sent_words: usize,
    pub read_words: usize,
    /// The first broken bound. The piece that has it must not run.
    pub fault: Option<Error>,
    table: Vec<u32>,
    batches: HashMap<Span, Batch>,
    /// The place of each type's codebook in the table.
    codebooks: [Option<usize>; DType::ALL.len()],
}

impl Lowered {
    pub fn new(schedule: Schedule) -> Self {
        let (staged, table, batches, codebooks) = Default::default();
        Self { schedule, ops: 0, staged, sent_words: 0, read_words: 0, fault: None, table, batches, codebooks }
    }

    /// Returns the place that `words` will have in the staging area.
    pub fn stage(&mut self, words: &[u32]) -> usize {
        self.staged.extend_from_slice(words);
        self.sent_words + self.staged.len() - words.len()
    }
}

pub struct Lowering<'a> {
    pub pass: &'a Pass,
    pub store: &'a Store,
    pub workspace: &'a Workspace,
    pub tuning: &'a Tuning,
    pub out: &'a mut Lowered,
}

/// Where a kernel puts activations, as `activations.glsl` takes them.
struct Emitted {
    values: vk::Buffer,
    /// A binding that is not used still needs a buffer.
    quantized: vk::Buffer,
    quantize: bool,
}

impl<'a> Lowering<'a> {
    /// Lowers the next piece: the operations before `end`, and any that are fused with those.
    pub fn until(mut self, end: usize) {
        let (staging, table) = (&self.workspace[Area::Staging], &self.workspace[Area::Table]);
        // What the piece adds to the table is known only at its end.
        let first_entry = self.out.table.len();
        self.out.schedule.copy(Transfer::new((staging.raw, 0), (table.raw, first_entry), 1));
        let upload = self.out.schedule.commands.len() - 1;
        while let ops @ [op, ..] = &self.pass.ops[self.out.ops..]
            && self.out.ops < end
        {
            let products = Products::at_start_of(ops, self.store);
            let taken = products.as_ref().map_or(1, |products| products.ops().count());
            ops[..taken].iter().for_each(|&op| self.check_extents(op));
            self.out.ops += taken;
            match products {
                Some(products) => self.products(&products),
                None => self.op(op),
            }
        }
        let added = self.out.table[first_entry..].to_vec();
        let transfer = Transfer::new((staging.raw, self.out.stage(&added)), (table.raw, first_entry), added.len());
        self.out.schedule.commands.splice(upload..=upload, (!added.is_empty()).then_some(Command::Copy(transfer)));
        self.fits("the table", self.out.table.len(), table.words);
        // One more word of each is the pass's receipt.
        self.fits("staging", self.out.sent_words + self.out.staged.len() + 1, staging.words);
        self.fits("results", self.out.read_words + 1, self.workspace[Area::Readback].words);
    }

    fn op(&mut self, op: &Op) {
        match op {
            &Op::Write { buffer, part, offset, data } => {
                let (split, len) = (self.store.buffer(buffer), data.len as usize);
                // The whole slab, since the start-up check writes all tiles of its weights at once.
                let (target, start) = split.locate(part);
                self.fits(format_args!("the words of {}", split.label), start + offset + len, target.words);
                let source = (self.workspace[Area::Staging].raw, self.out.stage(self.pass.words(data)));
                self.out.schedule.copy(Transfer::new(source, (target.raw, start + offset), len));
            }
            &Op::Read { buffer, part, offset, len } => {
                let split = self.store.buffer(buffer);
                let (source, start) = split.locate(part.min(split.units - 1));
                let target = (self.workspace[Area::Readback].raw, self.out.read_words);
                self.out.schedule.copy(Transfer::new((source.raw, start + offset), target, len));
                self.out.read_words += len;
            }
            &Op::Fill { buffer, word } => {
                self.store
                    .buffer(buffer)
                    .slabs()
                    .for_each(|(slab, _)| self.out.schedule.fill(slab.raw, slab.words, word));
            }
            &Op::Copy { buffer, from, to, len } => {
                let split = self.store.buffer(buffer);
                self.fits("a copy's distance", len, from.abs_diff(to));
                for (slab, parts) in split.slabs() {
                    let run = Transfer::new((slab.raw, from), (slab.raw, to), len);
                    self.out.schedule.copy(Transfer { count: parts.len(), stride: split.unit_words, ..run });
                }
            }
            // On a device that has timestamps, a pass with marks starts with one.
            Op::Mark if self.out.schedule.stamps.is_empty() => {}
            Op::Mark => self.out.schedule.stamp(Stamp::Mark),
            Op::Embed(op) => self.embed(op),
            Op::Norm(op) => self.norm(op),
            Op::LayerNorm(op) => self.layer_norm(op),
            Op::Scatter(op) => self.scatter(op),
            &Op::MatMul(op) => self.products(&Products::single(op)),
            Op::SwiGlu(op) => self.swiglu(op),
            Op::RowWise(op) => self.row_wise(op),
            Op::StoreKv(op) => self.store_kv(op),
            Op::MoveKv { cache, batch } => self.move_kv(cache, *batch),
            Op::Attention(op) => self.attention(op),
            Op::DeltaNet(op) => self.delta_net(op),
            Op::DeltaReplay { state, batch } => self.delta_replay(state, *batch),
            Op::Route(op) => self.route(op),
            Op::ExpertMatMul(op) => self.expert_matmul(op),
            Op::Combine(op) => self.combine(op),
            Op::BlockConv(op) => self.block_conv(op),
            Op::Spread(op) => self.spread(op),
            Op::Score(op) => self.score(op),
            Op::Adjust(op) => self.adjust(op),
            Op::Forbid(op) => self.forbid(op),
            Op::Rank(op) => self.rank(op),
            Op::Select(op) => self.select(op),
        }
    }

    /// `groups` workgroups of `group_work` multiply-adds each.
    fn dispatch(
        &mut self,
        variant: impl Into<Variant>,
        arguments: impl Arguments,
        (groups, group_work): (usize, usize),
    ) {
        let mut buffers = arguments.buffers();
        buffers.insert(0, Access::whole(self.workspace[Area::Table].raw, false));
        self.out.schedule.dispatch(variant.into(), &buffers, &arguments.parameters(), groups, group_work);
    }

    fn fits(&mut self, what: impl Display, needed: usize, limit: usize) {
        if needed > limit && self.out.fault.is_none() {
            self.out.fault =
                Some(error!(Internal, "a pass needs {needed} of {what}, but the Vulkan backend has {limit}"));
        }
    }

    fn loops(&mut self, kernel: &str, iterations: usize) {
        self.fits(format_args!("loop iterations in {kernel}"), iterations, MAX_ITERATIONS);
    }

    /// A write has a wider bound, which it checks itself.
    fn check_extents(&mut self, mut op: Op) {
        if !matches!(op, Op::Write { .. }) {
            op.extents(self.pass)
                .into_iter()
                .for_each(|extent| _ = self.parts(*extent.buffer, extent.parts, extent.words));
        }
    }

    /// A buffer of which `words` words in each of `parts` parts will be used.
    fn parts(&mut self, buffer: Buffer, parts: usize, words: usize) -> &'a Split {
        let split = self.store.buffer(buffer);
        self.fits(format_args!("the parts of {}", split.label), parts, split.units);
        self.fits(format_args!("the words of {}", split.label), words, split.unit_words);
        split
    }

    /// A buffer of one part.
    fn buffer(&self, buffer: Buffer) -> vk::Buffer {
        self.store.buffer(buffer).locate(0).0.raw
    }

    fn activations(&self, Activations { values, quantized }: Activations) -> Emitted {
        let quantize = quantized.is_some();
        Emitted { values: self.buffer(values), quantized: self.buffer(quantized.unwrap_or(values)), quantize }
    }

    /// Appends to the table, and returns the place.
    fn tabulate(&mut self, words: &[u32]) -> usize {
        self.out.table.extend_from_slice(words);
        self.out.table.len() - words.len()
    }
}

/// The groups and their work for a kernel that makes `elements` activations, from `inputs` words each.
fn per_quad(elements: usize, inputs: usize) -> (usize, usize) {
    (elements.div_ceil(GROUP_ELEMENTS), GROUP_ELEMENTS * (inputs + 1) * super::schedule::WORD_WORK)
}

/// The groups and their work for a kernel in which each invocation moves `words` words of one item.
fn per_item(items: usize, words: usize) -> (usize, usize) {
    (items.div_ceil(LANES), LANES * words * super::schedule::WORD_WORK)
}
