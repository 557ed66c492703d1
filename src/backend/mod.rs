//! A small set of fused operations, and the devices that run them.
//!
//! The model records a [`Pass`], a list of [`Op`]s over handles, and a [`Backend`] executes it. The bits of a row's
//! results never depend on the other rows, on their number, or on the thread count.

pub(crate) mod check;
pub(crate) mod cpu;
mod devices;
mod extents;
mod host_cores;
pub(crate) mod host_memory;
mod lineage;
mod op;
mod pass;
mod program;
mod submissions;
pub(crate) mod vulkan;

use std::time::Duration;

pub(crate) use devices::Devices;
pub(crate) use extents::{Extent, end_of};
pub(crate) use lineage::{MAX_TREE_ROWS, Visit};
pub(crate) use op::*;
pub(crate) use pass::*;
pub(crate) use program::{Carry, Program, Side, Ticket};

use crate::Result;
use crate::weights::{DType, Matrix};

/// Memory on a backend. It lives as long as the backend, and its first contents are unspecified.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct Buffer(pub u32);

/// A matrix, or a stack of experts, in a backend's own layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct Weights {
    pub id: u32,
    pub shape: WeightShape,
}

impl Weights {
    /// The first rows of a single matrix, for a product. Backends keep rows in order, so this needs no copy.
    pub fn first_rows(self, rows: usize) -> Self {
        Self { shape: WeightShape { rows: rows.min(self.shape.rows), ..self.shape }, ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct WeightShape {
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    /// 1 for a plain matrix.
    pub experts: usize,
}

impl WeightShape {
    pub fn of(stack: &[Matrix]) -> Self {
        Self { dtype: stack[0].dtype, rows: stack[0].rows, cols: stack[0].cols, experts: stack.len() }
    }
}

/// What a backend runs on.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Capabilities {
    pub name: String,
    /// What its bits depend on, besides this crate's kernels: the instruction set, or the GPU and its driver.
    pub arithmetic: String,
    /// The total size of the memory that the backend can use; never what is free just now.
    pub memory_bytes: u64,
    /// The largest part of a buffer.
    pub max_part_bytes: usize,
}

/// Running totals of the costs that carry over to any GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Counters {
    pub dispatches: u64,
    pub barriers: u64,
    pub submissions: u64,
    pub host_waits: u64,
    pub bytes_read_back: u64,
    /// To another machine.
    pub bytes_sent: u64,
    pub allocations: u64,
    pub allocated_bytes: u64,
    pub pipelines_created: u64,
}

/// The time spent in one kernel since profiling began.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct KernelTime {
    pub kernel: String,
    pub calls: u64,
    pub time: Duration,
}

/// What a backend found out about its kernel variants at load.
#[derive(Clone, Debug, Default)]
pub struct TuningRecord {
    /// The variants that were timed.
    pub times: Vec<CandidateTime>,
    /// For each variant that was turned off, the cause.
    pub faults: Vec<String>,
}

/// How long one of the kernel variants that can do some work took, when they were timed at load.
#[derive(Clone, Debug)]
pub struct CandidateTime {
    /// A matrix, or a layer's attention or recurrence.
    pub work: String,
    /// The rows that it was timed on.
    pub rows: usize,
    /// The kernel, and its constants.
    pub variant: String,
    /// For doing the work once.
    pub time: Duration,
    /// The weights that it reads, if they are the same for all inputs.
    pub bytes: Option<usize>,
    /// Whether it was the fastest.
    pub won: bool,
    /// What the driver says about its registers and spills, in the driver's own words.
    pub statistics: Vec<(String, u64)>,
}

pub(crate) trait Backend: Send {
    fn capabilities(&self) -> &Capabilities;

    /// What [`Backend::load`] would allocate.
    fn weight_bytes(&self, shape: WeightShape) -> u64;

    /// The private memory (staging, partial results) that the backend holds once it has prepared `pass`.
    /// Only the shapes in `pass` are looked at: its handles need not exist.
    fn workspace_bytes(&self, pass: &Pass) -> u64;

    /// Repacks one matrix, or one per expert, and releases its mapped pages on the way.
    fn load(&mut self, stack: &[Matrix]) -> Result<Weights>;

    /// Loads single matrices that will multiply the same input, which a backend may then do in one kernel.
    fn load_together(&mut self, matrices: &[Matrix]) -> Result<Vec<Weights>> {
        matrices.chunks(1).map(|matrix| self.load(matrix)).collect()
    }

    /// A buffer of equal parts. Caches have one part per head, so that a device can split them; all else has one.
    fn alloc(&mut self, label: &str, parts: usize, part_bytes: usize) -> Result<Buffer>;

    /// Creates whatever is needed to run these operations at their row counts and any lower ones, at any position that
    /// the caches allow. An operation that was not prepared still runs, but may allocate or compile.
    fn prepare(&mut self, pass: &Pass) -> Result<()>;

    /// Runs the operations as if one after another, waits once, and replaces the contents of `results`.
    fn execute(&mut self, pass: &Pass, results: &mut Results) -> Result<()>;

    /// Fails unless all kernels among which the backend chooses for products of this type give the same bits.
    /// A backend that has one kernel for each width needs nothing here.
    fn check_variants(&mut self, _dtype: DType) -> Result<()> {
        Ok(())
    }

    /// Fails unless all kernels for experts, joined matrices and attention give the same bits.
    fn check_layer_variants(&mut self) -> Result<()> {
        Ok(())
    }

    /// Fails if a backend on another machine has been lost, and with it all that its buffers held.
    fn check_link(&mut self) -> Result<()> {
        Ok(())
    }

    /// Goes on bringing back a backend that was lost, to where it stood after [`Backend::prepare`]. It does not wait,
    /// and fails, as all passes do, until that is done.
    fn reconnect(&mut self) -> Result<()> {
        Ok(())
    }

    fn counters(&self) -> Counters;

    /// Turns per-kernel timing on or off, and returns what was gathered since the last call.
    fn profile(&mut self, on: bool) -> Vec<KernelTime>;

    fn tuning_record(&self) -> TuningRecord {
        TuningRecord::default()
    }

    /// Measures how fast this device streams memory that does not fit its caches, in bytes per second.
    fn measure_bandwidth(&mut self) -> Result<f64>;
}
