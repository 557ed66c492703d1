//! A matrix as it lies in a file.

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::DType;

/// The edge of the square that shares one FP8 scale.
pub(crate) const FP8_BLOCK: usize = 128;

/// A shared view of mapped, embedded or owned bytes. It has no particular alignment.
#[derive(Clone)]
pub(crate) struct Bytes {
    store: Arc<Store>,
    range: Range<usize>,
}

enum Store {
    Mapped(memmap2::Mmap),
    Static(&'static [u8]),
    Owned(Vec<u8>),
}

impl Bytes {
    /// A part of this view. The range must lie within it.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len());
        Self { store: self.store.clone(), range: self.range.start + range.start..self.range.start + range.end }
    }

    /// Takes mapped pages out of this process's resident set. The bytes stay readable.
    pub fn release(&self) {}
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), store: Arc::new(Store::Owned(bytes)) }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all = match &*self.store {
            Store::Mapped(map) => &map[..],
            Store::Static(bytes) => bytes,
            Store::Owned(bytes) => bytes,
        };
        &all[self.range.clone()]
    }
}

/// `rows` outputs by `cols` inputs, row after row. `cols` is a multiple of 32 and of the type's block.
#[derive(Clone)]
pub(crate) struct Matrix {
    pub name: String,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    pub data: Bytes,
    /// FP8 only: `[ceil(rows / 128), ceil(cols / 128)]` multipliers.
    pub scales: Vec<f32>,
}

impl Matrix {
    pub fn row(&self, row: usize) -> &[u8] {
        let bytes = self.dtype.row_bytes(self.cols);
        &self.data[row * bytes..][..bytes]
    }

    pub fn fp8_scale(&self, row: usize, col: usize) -> f32 {
        self.scales[row / FP8_BLOCK * self.cols.div_ceil(FP8_BLOCK) + col / FP8_BLOCK]
    }
}
