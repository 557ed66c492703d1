//! Bounds on everything that a file can ask for. `docs/models.md` lists them for users.

use crate::error::{Result, ensure};

pub(super) const TENSORS: usize = 1 << 20;
pub(super) const TENSOR_NAME: usize = 256;
pub(super) const DIMENSIONS: usize = 8;
/// Shards, or parts of a split GGUF.
pub(super) const FILES: usize = 1024;

pub(super) const GGUF_KEYS: usize = 1 << 16;
pub(super) const GGUF_KEY: usize = 65_535;
/// Some converters store the whole of `tokenizer.json` as one string.
pub(super) const GGUF_STRING: usize = 128 << 20;
pub(super) const GGUF_NESTING: usize = 8;
/// Everything before the tensor data.
pub(super) const GGUF_HEADER: usize = 512 << 20;
/// Array entries of one file together: each takes time to skip, and memory to keep.
pub(super) const GGUF_ENTRIES: usize = 1 << 24;

/// `config.json` and the other small text files, and a setting's text.
pub(super) const CONFIG_BYTES: usize = 4 << 20;
/// `tokenizer.json`, a shard index, or the header of a safetensors file, whose format sets this number.
pub(super) const TABLE_BYTES: usize = 100_000_000;

pub(super) const LAYERS: usize = 1024;
/// The hidden size, and the width of a feed-forward network.
pub(super) const WIDTH: usize = 1 << 18;
pub(crate) const HEADS: usize = 256;
pub(super) const VOCABULARY: usize = 1 << 22;
pub(super) const CONTEXT: usize = 1 << 24;
pub(super) const EXPERTS: usize = 512;
pub(super) const CHOSEN_EXPERTS: usize = 16;

pub(super) const DRAFT_BLOCK: usize = 64;
pub(super) const DRAFT_TAPS: usize = 64;
pub(super) const DRAFT_CONV_TAPS: usize = 16;
pub(super) const SELECTOR_RANK: usize = 4096;
pub(super) const SELECTOR_CANDIDATES: usize = 64;

/// The size of a vocabulary that a file shows only by a tensor or a list.
pub(super) fn vocabulary(size: usize) -> Result<usize> {
    ensure!((1..=VOCABULARY).contains(&size), Unsupported, "a vocabulary of {size} is not supported");
    Ok(size)
}
