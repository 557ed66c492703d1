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
use super::fusion::Gated;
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

pub struct Lowered {
    pub schedule: Schedule,
    /// What goes into the staging area: these runs of the pass's words, then the table.
    pub written: Vec<Span>,
    pub table: Vec<u32>,
    pub read_words: usize,
    /// The first broken bound. The commands must then not run.
    pub fault: Option<Error>,
}

pub struct Lowering<'a> {
    pass: &'a Pass,
    store: &'a Store,
    workspace: &'a Workspace,
    tuning: &'a Tuning,
    batches: HashMap<Span, Batch>,
    /// The place of each type's codebook in the table.
    codebooks: [Option<usize>; DType::ALL.len()],
    written_words: usize,
    out: Lowered,
}

/// Where a kernel puts activations, as `activations.glsl` takes them.
struct Emitted {
    values: vk::Buffer,
    /// A binding that is not used still needs a buffer.
    quantized: vk::Buffer,
    quantize: bool,
}

/// One past the largest of some indices.
fn extent(indices: impl IntoIterator<Item = u32>) -> usize {
    indices.into_iter().max().map_or(0, |largest| largest as usize + 1)
}

impl<'a> Lowering<'a> {
    pub fn new(
        pass: &'a Pass,
        store: &'a Store,
        workspace: &'a Workspace,
        tuning: &'a Tuning,
        schedule: Schedule,
    ) -> Self {
        let out = Lowered { schedule, written: Vec::new(), table: Vec::new(), read_words: 0, fault: None };
        Self {
            pass,
            store,
            workspace,
            tuning,
            batches: HashMap::new(),
            codebooks: Default::default(),
            written_words: 0,
            out,
        }
    }

    /// Without `timestamps`, marks are left out.
    pub fn finish(mut self, timestamps: bool) -> Lowered {
        let (staging, table) = (&self.workspace[Area::Staging], &self.workspace[Area::Table]);
        // The table's place and length are known only at the end.
        self.out.schedule.copy(Transfer::new((staging.raw, 0), (table.raw, 0), 1));
        if timestamps && (self.out.schedule.profile || self.pass.ops.contains(&Op::Mark)) {
            self.out.schedule.stamp(Stamp::Other);
        }
        let mut ops = &self.pass.ops[..];
        while let Some(op) = ops.first() {
            if let Some(gated) = Gated::at_start_of(ops) {
                self.gated(gated);
                ops = &ops[Gated::OPS..];
            } else {
                self.op(op, timestamps);
                ops = &ops[1..];
            }
        }
        match self.out.table.len() {
            0 => drop(self.out.schedule.commands.remove(0)),
            len => {
                let upload = Transfer::new((staging.raw, self.written_words), (table.raw, 0), len);
                self.out.schedule.commands[0] = Command::Copy(upload);
            }
        }
        self.fits("the table", self.out.table.len(), table.words);
        // One more word of each is the pass's receipt.
        self.fits("staging", self.written_words + self.out.table.len() + 1, staging.words);
        self.fits("results", self.out.read_words + 1, self.workspace[Area::Readback].words);
        self.out
    }

    fn op(&mut self, op: &Op, timestamps: bool) {
        match op {
            &Op::Write { buffer, data } => {
                let (split, len) = (self.store.buffer(buffer), data.len as usize);
                // The whole slab, since the start-up check writes all tiles of its weights at once.
                let target = split.locate(0).0;
                self.fits(format_args!("the words of {}", split.label), len, target.words);
                let source = (self.workspace[Area::Staging].raw, self.written_words);
                self.out.schedule.copy(Transfer::new(source, (target.raw, 0), len));
                self.out.written.push(data);
                self.written_words += len;
            }
            &Op::Read { buffer, part, offset, len } => {
                let split = self.parts(buffer, part + 1, offset + len);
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
                let split = self.parts(buffer, 1, from.max(to) + len);
                self.fits("a copy's distance", len, from.abs_diff(to));
                for (slab, parts) in split.slabs() {
                    let run = Transfer::new((slab.raw, from), (slab.raw, to), len);
                    self.out.schedule.copy(Transfer { count: parts.len(), stride: split.unit_words, ..run });
                }
            }
            Op::Mark if timestamps => self.out.schedule.stamp(Stamp::Mark),
            Op::Mark => {}
            Op::Embed(op) => self.embed(op),
            Op::Norm(op) => self.norm(op),
            Op::Scatter(op) => self.scatter(op),
            Op::MatMul(op) => self.matmul(op),
            Op::SwiGlu(op) => self.swiglu(op),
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

    /// A buffer of which `words` words in each of `parts` parts will be used.
    fn parts(&mut self, buffer: Buffer, parts: usize, words: usize) -> &'a Split {
        let split = self.store.buffer(buffer);
        self.fits(format_args!("the parts of {}", split.label), parts, split.units);
        self.fits(format_args!("the words of {}", split.label), words, split.unit_words);
        split
    }

    /// A buffer of one part, of which `words` words will be used.
    fn buffer(&mut self, buffer: Buffer, words: usize) -> vk::Buffer {
        self.parts(buffer, 1, words).locate(0).0.raw
    }

    fn activations(&mut self, output: Activations, rows: usize, width: usize) -> Emitted {
        let values = self.buffer(output.values, rows * width);
        let quantized = output.quantized.map(|buffer| self.buffer(buffer, quantized_words(rows, width)));
        Emitted { values, quantized: quantized.unwrap_or(values), quantize: quantized.is_some() }
    }

    /// Appends to the table, and returns the place.
    fn tabulate(&mut self, words: &[u32]) -> usize {
        self.out.table.extend_from_slice(words);
        self.out.table.len() - words.len()
    }
}

fn quantized_words(rows: usize, width: usize) -> usize {
    Activations::quantized_bytes(rows, width) / 4
}

/// The groups and their work for a kernel that makes `elements` activations, from `inputs` words each.
fn per_quad(elements: usize, inputs: usize) -> (usize, usize) {
    (elements.div_ceil(GROUP_ELEMENTS), GROUP_ELEMENTS * (inputs + 1) * super::schedule::WORD_WORK)
}

/// The groups and their work for a kernel in which each invocation moves `words` words of one item.
fn per_item(items: usize, words: usize) -> (usize, usize) {
    (items.div_ceil(LANES), LANES * words * super::schedule::WORD_WORK)
}
