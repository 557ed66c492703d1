//! GGUF, safetensors and hub files, turned into one canonical layout.
//!
//! `gguf` and `huggingface` each give a file's settings as a `config` and its table as `tensors`. A `family` turns the
//! config into a description of each `layer`. `target` and `drafter` then take each tensor that those call for, so both
//! formats pass the same checks.
//!
//! A target keeps the `checkpoint` that it was assembled from. `lora` merges an adapter into that, and `export` writes
//! it as GGUF, by the names that the reader enters in a `ledger`. `kept` holds quantised matrices between starts.

mod assistant;
mod bytes;
mod checkpoint;
pub(crate) mod codebook;
mod config;
mod copies;
#[cfg(any(test, feature = "demo"))]
mod demo;
mod dequantize;
mod draft_heads;
mod drafter;
mod dtype;
mod export;
mod family;
mod files;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gguf;
#[cfg(feature = "hub")]
mod hub;
mod huggingface;
mod kept;
mod layer;
mod layout;
mod ledger;
pub(crate) mod limits;
mod locate;
mod lora;
mod matrix;
mod mtp;
mod opened;
mod pairing;
mod parallel;
mod published;
mod quantize;
mod rope;
mod scope;
mod search;
mod settings;
mod shape;
mod source;
mod stamp;
mod target;
mod tensors;
#[cfg(test)]
mod tests;
mod tower;
mod unfinished;

pub(crate) use assistant::AssistantWeights;
pub(crate) use bytes::Bytes;
pub(crate) use dequantize::{FP4_VALUES, IQ4_VALUES, nvfp4_scale_code};
pub(crate) use dtype::DType;
pub(crate) use export::{Destination, Export};
#[cfg(feature = "hub")]
pub(crate) use hub::Hub;
#[cfg(feature = "hub")]
pub use hub::{Cached, Removed};
pub use kept::Kept;
pub(crate) use kept::{Store, quantize_and_keep};
pub(crate) use layout::*;
pub(crate) use lora::merge_adapter;
pub(crate) use matrix::{FP8_BLOCK, Matrix};
pub(crate) use mtp::MtpWeights;
pub(crate) use opened::Opened;
pub(crate) use pairing::shares_vocabulary;
pub(crate) use parallel::{for_each_chunk, threads_or_all};
pub(crate) use quantize::{Recipe, quantize_target};
pub(crate) use rope::Rope;
pub(crate) use search::{Found, Search};
#[cfg(feature = "remote")]
pub(crate) use source::open_whole_target;
pub(crate) use source::{DownloadScope, Source, open_any, open_drafter, open_target, read_chat_template};
#[cfg(feature = "hub")]
pub(crate) use source::{pull, remove};
pub(crate) use tower::*;
