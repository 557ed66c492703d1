//! Measurements and checks for this crate's own command line, benchmarks and tests. Not part of the stable API.

#[cfg(feature = "fault-injection")]
mod faulty;
mod kernels;
mod passes;
mod vulkan;

#[cfg(feature = "fault-injection")]
pub(super) use self::faulty::Faulty;
pub use self::kernels::MatMulBench;
pub use self::passes::{PassTimes, experts_read, step_bytes, time_passes};
pub use self::vulkan::{Overheads, RUNGS, Rung, SHADERS_HASH, climb, overheads};
use super::{Engine, EngineBuilder};
use crate::Result;
use crate::backend::Side;
pub use crate::backend::{CandidateTime, Counters, KernelTime, TuningRecord};
pub use crate::text::printable;

/// The built-in pair, grown to the shapes of Qwen3.5 `0.8b`, `4b`, `9b`, `27b` or `35b-a3b-full`, or to the first 8
/// layers of that, `35b-a3b`.
#[cfg(any(test, feature = "demo"))]
pub fn grown(shape: &str, vocabulary: Option<usize>) -> EngineBuilder {
    let source = crate::weights::Source::grown(shape, vocabulary);
    EngineBuilder::new(source.clone(), Some(source))
}

/// Turns on Vulkan's validation layer. Any message from it then fails the engine.
pub fn validated(mut builder: EngineBuilder) -> EngineBuilder {
    builder.vulkan.validate = true;
    builder
}

/// Has Vulkan time its kernel variants at load, whatever choices were saved, for [`tuning_record`].
pub fn retimed(mut builder: EngineBuilder) -> EngineBuilder {
    builder.vulkan.retime = true;
    builder
}

/// Keeps requests from drafting from earlier ones, so that a benchmark can repeat a prompt and still use the cache.
pub fn forgetful(builder: EngineBuilder) -> EngineBuilder {
    EngineBuilder { recalls: false, ..builder }
}

/// The variants that the device timed or turned off at load.
pub fn tuning_record(engine: &Engine) -> Result<TuningRecord> {
    engine.with_decoder(|decoder| Ok(decoder.devices.on(Side::MAIN).tuning_record()))
}

/// The device's running totals.
pub fn counters(engine: &Engine) -> Result<Counters> {
    engine.with_decoder(|decoder| Ok(decoder.devices.on(Side::MAIN).counters()))
}

/// Turns per-kernel timing on or off, and returns what was gathered since the last call.
pub fn profile(engine: &Engine, on: bool) -> Result<Vec<KernelTime>> {
    engine.with_decoder(move |decoder| Ok(decoder.devices.on(Side::MAIN).profile(on)))
}

/// How fast the device streams memory, in bytes per second.
pub fn bandwidth(engine: &Engine) -> Result<f64> {
    engine.with_decoder(|decoder| decoder.devices.on(Side::MAIN).measure_bandwidth())
}
