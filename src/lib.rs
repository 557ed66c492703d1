//! Exact speculative decoding for local language models, on Vulkan and the CPU.
#![allow(dead_code, unused_imports)] // TEMPORARY: until the rooms are joined

mod backend;
mod engine;
mod error;
mod model;
#[cfg(feature = "server")]
pub mod server;
mod speculate;
mod text;
mod weights;

/// Entry points for the targets in `fuzz/`.
#[cfg(fuzzing)]
pub mod fuzz {
    pub use crate::text::fuzz_streams as streams;
    pub use crate::weights::fuzz::{config, gguf, safetensors};
}

#[doc(hidden)]
pub use engine::diagnostics;
pub use engine::{
    AsyncStream, Backend, Device, DrafterType, Engine, EngineBuilder, Event, FinishReason, Info, KvType, MemoryItem,
    MemoryPlan, Progress, Reply, Request, Status, Stream, devices, testing,
};
pub use error::{Error, ErrorKind, Result};
pub use speculate::{Draft, DraftLen, Drafter, Logprobs, Origin, Rollback, Round, SpeculativeConfig, Stats, Token};
pub use text::{Message, Role, ToolCall};
