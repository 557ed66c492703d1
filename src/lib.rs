//! Exact speculative decoding for local language models, on Vulkan and the CPU.
//!
//! An [`Engine`] loads a target model and a drafter, and serves [`Request`]s. Drafting makes a reply faster and changes
//! no bit of it; [`SpeculativeConfig`] tunes it, and [`testing`] lets your own tests assert that.
//!
//! ```
//! use redraft::{Engine, Message, Request};
//!
//! // Or `Engine::builder("Qwen3.6-27B-Q4_K_M.gguf").drafter("Qwen3.6-27B-DFlash")`.
//! let engine = Engine::demo().build()?;
//! let reply = engine.generate(Request::chat([Message::user("Write the 7 times table up to 9.")]))?;
//! assert!(reply.text.starts_with("7 x 1 = 7"));
//! # Ok::<(), redraft::Error>(())
//! ```
#![warn(missing_docs)]
// Each item that needs a feature gets a badge that names it.
#![cfg_attr(docsrs, feature(doc_cfg))]

// The command line names the library as its users do.
#[cfg(all(feature = "cli", not(test)))]
extern crate self as redraft;

mod backend;
#[cfg(all(feature = "cli", not(test)))]
#[doc(hidden)]
pub mod cli;
mod constraint;
mod draft;
mod engine;
mod error;
#[cfg(test)]
#[path = "../fixtures/mod.rs"]
mod fixtures;
#[cfg(feature = "hub")]
pub mod hub;
mod images;
mod model;
pub mod quantized;
#[cfg(feature = "remote")]
pub mod remote;
mod sampling;
#[cfg(feature = "server")]
pub mod server;
mod speculate;
mod text;
mod weights;
#[cfg(feature = "remote")]
pub mod worker;

/// Entry points for the targets in `fuzz/`.
#[cfg(fuzzing)]
pub mod fuzz {
    pub use crate::text::fuzz_streams as streams;
    pub use crate::weights::fuzz::{config, gguf, safetensors};
    #[cfg(feature = "remote")]
    pub use crate::worker::fuzz::worker;
}

pub use constraint::{TokenSet, ToolChoice};
pub use draft::{Draft, Drafter};
#[doc(hidden)]
pub use engine::diagnostics;
pub use engine::{
    AsyncStream, Backend, CacheDir, CacheDirEntry, Canceller, Device, DevicePlan, DraftSource, DrafterType, Engine,
    EngineBuilder, EngineOptions, Event, FinishReason, Info, KvType, MemoryItem, MemoryPlan, Progress, Quantization,
    Reply, Request, Status, Stream, devices, testing,
};
pub use error::{Error, ErrorKind, Result};
pub use images::Image;
/// JSON, as schemas, tools and the arguments of calls are given.
#[doc(no_inline)]
pub use serde_json::Value;
pub use speculate::{DraftLen, Logprobs, Node, Origin, Rollback, Round, SpeculativeConfig, Stats, Token};
pub use text::{Effort, Message, Role, ToolCall};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
