//! The Vulkan backend.
//!
//! [`lower`] turns a pass into a [`schedule`] of dispatches, copies and barriers, and the [`queue`] runs it. The
//! kernels are in `shaders/`. Only `instance`, `device`, `features`, `context`, `memory`, `pipelines`, `descriptors` and `queue`
//! call the driver.

mod cache;
mod context;
mod descriptors;
mod device;
#[cfg(test)]
mod fault;
mod features;
mod fusion;
mod heaps;
mod instance;
mod kernel;
mod ladder;
mod lower;
mod memory;
mod options;
mod overheads;
mod pace;
mod pipelines;
mod probe;
mod queue;
mod repack;
mod runtime;
mod schedule;
mod self_check;
mod store;
#[cfg(test)]
mod tests;
mod timed_passes;
mod timing;
mod tuning;
mod upload;
mod workspace;

use std::mem::ManuallyDrop;

pub use self::cache::SHADERS_HASH;
pub(crate) use self::device::{Device, DeviceKind, devices};
pub use self::ladder::{RUNGS, Rung};
pub(crate) use self::options::Options;
pub use self::overheads::Overheads;
use self::repack::Layout;
use self::runtime::Runtime;
use self::workspace::Needs;
#[cfg(test)]
pub(crate) use self::{fault::Fault, fault::Faults, options::Limits};
use super::{Backend, Buffer, Capabilities, Counters, KernelTime, Pass, Results, TuningRecord, WeightShape, Weights};
use crate::Result;
use crate::weights::{DType, Matrix};

pub(crate) struct VulkanBackend {
    capabilities: Capabilities,
    runtime: ManuallyDrop<Runtime>,
}

impl VulkanBackend {
    pub fn new(options: &Options) -> Result<Self> {
        let runtime = Runtime::new(&options.with_environment()?)?;
        let Device { name, driver, .. } = &runtime.context.adapter.device;
        let capabilities = Capabilities {
            name: name.clone(),
            arithmetic: format!("{name}, {driver}"),
            memory_bytes: runtime.memory.heaps.lock().device_bytes(),
            max_part_bytes: 4 * runtime.slab_words(),
        };
        runtime.context.instance.check_messages()?;
        Ok(Self { capabilities, runtime: ManuallyDrop::new(runtime) })
    }

    pub fn measure_overheads(&mut self) -> Result<Overheads> {
        self.guarded(Runtime::measure_overheads)
    }

    /// `false` if the device lacks what the rung tries.
    pub fn climb(&mut self, rung: Rung) -> Result<bool> {
        self.guarded(|runtime| runtime.climb(rung))
    }

    /// Refuses work after a loss, and turns the validation layer's messages into an error.
    fn guarded<T>(&mut self, call: impl FnOnce(&mut Runtime) -> Result<T>) -> Result<T> {
        self.runtime.context.check_alive()?;
        let outcome = call(&mut self.runtime);
        self.runtime.context.instance.check_messages()?;
        outcome
    }
}

pub(crate) fn weight_bytes(shape: WeightShape) -> u64 {
    4 * repack::tiles(shape) as u64 * Layout::new(shape.dtype, shape.cols).tile_words() as u64
}

pub(crate) fn workspace_bytes(pass: &Pass, slab_words: usize) -> u64 {
    Needs::for_pass(pass, slab_words, true).0.iter().map(|&words| 4 * words as u64).sum()
}

impl Backend for VulkanBackend {
    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn weight_bytes(&self, shape: WeightShape) -> u64 {
        weight_bytes(shape)
    }

    fn workspace_bytes(&self, pass: &Pass) -> u64 {
        workspace_bytes(pass, self.runtime.slab_words())
    }

    fn load(&mut self, stack: &[Matrix]) -> Result<Weights> {
        self.guarded(|runtime| Ok(runtime.load(&[stack])?[0]))
    }

    fn load_together(&mut self, matrices: &[Matrix]) -> Result<Vec<Weights>> {
        self.guarded(|runtime| runtime.load(&Vec::from_iter(matrices.chunks(1))))
    }

    fn alloc(&mut self, label: &str, parts: usize, part_bytes: usize) -> Result<Buffer> {
        self.guarded(|runtime| runtime.alloc(label, parts, part_bytes.div_ceil(4)))
    }

    fn prepare(&mut self, pass: &Pass) -> Result<()> {
        self.guarded(|runtime| runtime.prepare(pass))
    }

    fn execute(&mut self, pass: &Pass, results: &mut Results) -> Result<()> {
        self.guarded(|runtime| runtime.execute(pass, results))
    }

    fn check_variants(&mut self, dtype: DType) -> Result<()> {
        self.guarded(|runtime| runtime.check_product_candidates(dtype))
    }

    fn check_layer_variants(&mut self) -> Result<()> {
        self.guarded(Runtime::check_layer_candidates)
    }

    fn counters(&self) -> Counters {
        *self.runtime.context.counters.lock()
    }

    fn profile(&mut self, on: bool) -> Vec<KernelTime> {
        self.runtime.profile(on)
    }

    fn tuning_record(&self) -> TuningRecord {
        self.runtime.record.clone()
    }

    fn measure_bandwidth(&mut self) -> Result<f64> {
        self.guarded(Runtime::measure_bandwidth)
    }
}

impl Drop for VulkanBackend {
    fn drop(&mut self) {
        if !self.runtime.queue.settle() {
            // Freeing what a hung device still uses could block for ever, or take the driver down.
            return tracing::warn!("{} is still busy, so its memory is left to the system", self.capabilities.name);
        }
        if self.runtime.context.check_alive().is_ok() {
            self.runtime.queue.pipelines.save();
        }
        // SAFETY: the runtime is not used again.
        unsafe { ManuallyDrop::drop(&mut self.runtime) };
    }
}
