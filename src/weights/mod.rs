//! GGUF, safetensors and hub files, turned into one canonical layout.

mod bytes;
mod dequantize;
mod dtype;
mod layout;
mod matrix;
mod quantize;

pub(crate) use bytes::Bytes;
pub(crate) use dequantize::{IQ4_VALUES, fp8};
pub(crate) use dtype::DType;
pub(crate) use layout::*;
pub(crate) use matrix::{FP8_BLOCK, Matrix};
