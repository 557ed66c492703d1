//! Exact speculative decoding for local language models, on Vulkan and the CPU.
#![allow(dead_code, unused_imports)] // TEMPORARY: until the rooms are joined

mod backend;
mod error;
mod text;
mod weights;

/// Entry points for the targets in `fuzz/`.
#[cfg(fuzzing)]
pub mod fuzz {
    pub use crate::text::fuzz_streams as streams;
    pub use crate::weights::fuzz::{config, gguf, safetensors};
}

pub use error::{Error, ErrorKind, Result};
pub use text::{Message, Role, ToolCall, printable};
