//! Requests, slots, scheduling, the prefix cache and stopping.

mod blueprint;
mod builder;
mod cache;
mod conversion;
mod describe;
mod devices;
#[doc(hidden)]
pub mod diagnostics;
mod drafter;
mod forms;
mod handle;
mod job;
mod kernel_check;
mod load;
mod options;
mod plan;
mod prepare;
mod queue;
mod reply;
mod request;
mod request_form;
mod scheduler;
mod sides;
mod stream;
pub mod testing;
#[cfg(test)]
mod tests;
mod turns;
mod vision;

pub use builder::{Backend, DrafterType, EngineBuilder, KvType, Progress, Quantization};
pub use cache::{CacheDir, CacheDirEntry};
pub use devices::{Device, devices};
pub use drafter::DraftSource;
pub use handle::{Engine, Info, Status};
pub use options::EngineOptions;
pub use plan::{DevicePlan, MemoryItem, MemoryPlan};
pub use reply::{Event, FinishReason, Reply};
pub use request::Request;
pub use stream::{AsyncStream, Canceller, Stream};
