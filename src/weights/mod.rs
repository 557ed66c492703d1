//! GGUF, safetensors and hub files, turned into one canonical layout.

mod dtype;
mod layout;
mod matrix;

pub(crate) use dtype::DType;
pub(crate) use layout::*;
pub(crate) use matrix::{Bytes, Matrix};
