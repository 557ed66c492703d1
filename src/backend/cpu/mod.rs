//! The CPU backend: every operation on a pool of threads, with vector instructions chosen at run time.

// Kernels index several arrays of registers in step, and spell out the shifts and masks of the block layouts.
#![allow(clippy::needless_range_loop, clippy::precedence)]

mod activations;
mod attention;
mod context;
mod delta;
mod experts;
mod float;
mod formats;
mod integer;
mod kv;
mod matmul;
mod memory;
mod packed;
mod pool;
mod rank;
mod row_wise;
mod rows;
mod simd;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use context::{Context, count_allocation};
use memory::{Buffers, Memory};
use packed::WeightStore;
use pool::Pool;
pub(crate) use simd::Isa;
use simd::{Floats, Path, Simd, lanes, vectorized};

use super::{Backend, Buffer, Capabilities, Counters, KernelTime, Op, Pass, Results, WeightShape, Weights};
use crate::Result;
use crate::error::{ensure, error};
use crate::weights::{DType, Matrix};

const MAX_THREADS: usize = 1024;

#[derive(Clone, Debug, Default)]
pub(crate) struct Options {
    /// `None`: one for each processor that this process may use.
    pub threads: Option<usize>,
    /// `None`: the one that `REDRAFT_CPU` names, or else the best that the processor has.
    pub isa: Option<Isa>,
}

/// An operation's name, and the type of its weights.
type Kernel = (&'static str, Option<DType>);

pub(crate) struct CpuBackend {
    capabilities: Capabilities,
    path: Path,
    pool: Pool,
    buffers: Buffers,
    weights: WeightStore,
    workspace: RefCell<Option<Memory>>,
    counters: Cell<Counters>,
    /// Calls and time, while profiling.
    profile: RefCell<Option<BTreeMap<Kernel, (u64, Duration)>>>,
}

impl CpuBackend {
    pub fn new(options: &Options) -> Result<Self> {
        let isa = options.isa.map_or_else(Isa::from_environment, Ok)?;
        let path =
            Path::new(isa).ok_or_else(|| error!(NoDevice, "this processor does not have {isa}, which was forced"))?;
        let threads = options.threads.unwrap_or_else(|| super::host_cores::count().min(MAX_THREADS));
        ensure!(
            (1..=MAX_THREADS).contains(&threads),
            InvalidInput,
            "threads must be 1 to {MAX_THREADS}, not {threads}"
        );
        Ok(Self {
            capabilities: Capabilities {
                name: format!("CPU ({isa}, {threads} thread{})", if threads == 1 { "" } else { "s" }),
                arithmetic: format!("CPU ({isa})"),
                memory_bytes: super::host_memory::physical_bytes().unwrap_or(u64::MAX),
                max_part_bytes: isize::MAX as usize,
            },
            path,
            pool: Pool::new(threads)?,
            buffers: Buffers::default(),
            weights: WeightStore::default(),
            workspace: RefCell::default(),
            counters: Cell::default(),
            profile: RefCell::default(),
        })
    }

    fn context<'a>(&'a self, pass: &'a Pass) -> Context<'a> {
        let Self { path, pool, buffers, weights, workspace, counters, .. } = self;
        Context { path: *path, pool, buffers, weights, workspace, counters, pass, extents: &[] }
    }

    fn workspace_words(&self, pass: &Pass) -> usize {
        let words = |op: &Op| match op {
            Op::Attention(op) => attention::workspace_words(op, self.pool.threads()),
            Op::MatMul(op) => matmul::workspace_words(op),
            Op::ExpertMatMul(op) => experts::Groups::words(op.routing),
            _ => 0,
        };
        pass.ops.iter().map(words).max().unwrap_or(0)
    }
}

pub(crate) fn weight_bytes(shape: WeightShape) -> u64 {
    WeightStore::bytes(shape)
}

impl Backend for CpuBackend {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn weight_bytes(&self, shape: WeightShape) -> u64 {
        weight_bytes(shape)
    }

    fn workspace_bytes(&self, pass: &Pass) -> u64 {
        4 * self.workspace_words(pass) as u64
    }

    fn load(&mut self, stack: &[Matrix]) -> Result<Weights> {
        let weights = self.weights.add(&self.pool, stack)?;
        count_allocation(&self.counters, WeightStore::bytes(weights.shape));
        Ok(weights)
    }

    fn alloc(&mut self, label: &str, parts: usize, part_bytes: usize) -> Result<Buffer> {
        let (buffer, bytes) = self.buffers.add(label, parts, part_bytes)?;
        count_allocation(&self.counters, bytes as u64);
        Ok(buffer)
    }

    fn prepare(&mut self, pass: &Pass) -> Result<()> {
        self.context(pass).workspace::<u32>(self.workspace_words(pass)).map(drop)
    }

    fn execute(&mut self, pass: &Pass, results: &mut Results) -> Result<()> {
        results.words.clear();
        results.marks.clear();
        let (cx, mut profile, mut marked) = (self.context(pass), self.profile.borrow_mut(), Instant::now());
        for op in &pass.ops {
            let began = profile.is_some().then(Instant::now);
            cx.check_tables(*op)?;
            let kernel = run(&Context { extents: &op.clone().extents(pass), ..cx }, op, results, &mut marked)?;
            if let (Some(profile), Some(began)) = (&mut *profile, began) {
                let (calls, time) = profile.entry(kernel).or_default();
                (*calls, *time) = (*calls + 1, *time + began.elapsed());
            }
        }
        self.counters.update(|old| Counters {
            dispatches: old.dispatches + pass.ops.len() as u64,
            submissions: old.submissions + 1,
            host_waits: old.host_waits + 1,
            bytes_read_back: old.bytes_read_back + 4 * results.words.len() as u64,
            ..old
        });
        Ok(())
    }

    fn counters(&self) -> Counters {
        self.counters.get()
    }

    fn profile(&mut self, on: bool) -> Vec<KernelTime> {
        let time = |((name, dtype), (calls, time)): (Kernel, _)| KernelTime {
            kernel: dtype.map_or(name.into(), |dtype| format!("{name} {dtype:?}")),
            calls,
            time,
        };
        self.profile.replace(on.then(BTreeMap::new)).into_iter().flatten().map(time).collect()
    }

    fn measure_bandwidth(&mut self) -> Result<f64> {
        const BYTES: usize = 512 << 20;
        const CHUNK: usize = 64 << 10;
        let (path, mut memory) = (self.path, Memory::dense("the bandwidth test", BYTES)?);
        let floats = memory.view_mut::<f32>();
        self.pool.run_chunks(floats, CHUNK, BYTES, &|_, chunk, _| chunk.fill(1.0))?;
        let mut quickest = Duration::MAX;
        for _ in 0..5 {
            let began = Instant::now();
            self.pool.run_chunks(floats, CHUNK, BYTES, &|_, chunk, _| {
                std::hint::black_box(vectorized!(path, |s| {
                    let mut sum = s.splat(0.0);
                    for line in lanes(chunk) {
                        s.prefetch_ahead(bytemuck::bytes_of(line), packed::PREFETCH, 1);
                        sum = sum + s.load(line);
                    }
                    sum.sum()
                }));
            })?;
            quickest = quickest.min(began.elapsed());
        }
        Ok(BYTES as f64 / quickest.as_secs_f64())
    }
}

/// Runs one operation, and names it.
fn run(cx: &Context, op: &Op, results: &mut Results, marked: &mut Instant) -> Result<Kernel> {
    let (name, outcome) = match op {
        &Op::Write { buffer, part, offset, data } => {
            let (start, data) = (part * cx.parts(buffer)?.0.stride + offset, cx.words(data)?);
            ("write", cx.buffers.whole_mut(buffer).map(|mut words| words[start..][..data.len()].copy_from_slice(data)))
        }
        &Op::Read { buffer, part, offset, len } => {
            let start = part * cx.parts(buffer)?.0.stride;
            ("read", cx.buffers.whole(buffer).map(|words| results.words.extend(&words[start + offset..][..len])))
        }
        &Op::Fill { buffer, word } => ("fill", cx.buffers.whole_mut(buffer).map(|mut words| words.fill(word))),
        &Op::Copy { buffer, from, to, len } => {
            let (parts, _) = cx.parts(buffer)?;
            let words = &mut *cx.buffers.whole_mut::<u32>(buffer)?;
            let copy = |_, part: &mut [u32], _: &mut [f32]| part.copy_within(from..from + len, to);
            ("copy", cx.pool.run_chunks(words, parts.stride, parts.count * len, &copy))
        }
        Op::Mark => {
            let before = std::mem::replace(marked, Instant::now());
            results.marks.push(*marked - before);
            ("mark", Ok(()))
        }
        Op::Embed(op) => ("embed", matmul::embed(cx, op)),
        Op::Norm(op) => ("norm", rows::norm(cx, op)),
        Op::LayerNorm(op) => ("layer_norm", rows::layer_norm(cx, op)),
        Op::Scatter(op) => ("scatter", rows::scatter(cx, op)),
        Op::MatMul(op) => ("matmul", matmul::matmul(cx, op)),
        Op::SwiGlu(op) => ("swiglu", rows::swiglu(cx, op)),
        Op::RowWise(op) => ("row-wise", row_wise::row_wise(cx, op)),
        Op::StoreKv(op) => ("store kv", kv::store(cx, op)),
        Op::MoveKv { cache, batch } => ("move kv", kv::move_path(cx, cache, *batch)),
        Op::Attention(op) => ("attention", attention::attention(cx, op)),
        Op::DeltaNet(op) => ("delta net", delta::delta_net(cx, op)),
        Op::DeltaReplay { state, batch } => ("delta replay", delta::replay(cx, state, *batch)),
        Op::Route(op) => ("route", experts::route(cx, op)),
        Op::ExpertMatMul(op) => ("expert matmul", matmul::expert_matmul(cx, op)),
        Op::Combine(op) => ("combine", experts::combine(cx, op)),
        Op::BlockConv(op) => ("block conv", rows::block_conv(cx, op)),
        Op::Spread(op) => ("spread", rank::spread(cx, op)),
        Op::Score(op) => ("score", rank::score(cx, op)),
        Op::Adjust(op) => ("adjust", rank::adjust(cx, op)),
        Op::Forbid(op) => ("mask", rank::forbid(cx, op)),
        Op::Rank(op) => ("rank", rank::rank(cx, op)),
        Op::Select(op) => ("select", rank::select(cx, op)),
    };
    outcome.map_err(|error| error.context(name))?;
    let weights = match op {
        Op::MatMul(op) => Some(op.weights),
        Op::ExpertMatMul(op) => Some(op.weights),
        _ => None,
    };
    Ok((name, weights.map(|weights| weights.shape.dtype)))
}
