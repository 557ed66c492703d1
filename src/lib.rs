//! Exact speculative decoding for local language models, on Vulkan and the CPU.
#![allow(dead_code, unused_imports)] // TEMPORARY: until the rooms are joined

mod backend;
mod error;
mod text;
mod weights;

pub use error::{Error, ErrorKind, Result};
pub use text::{Message, Role, ToolCall, printable};
