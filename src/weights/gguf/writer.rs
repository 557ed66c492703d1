//! Writing the GGUF container.

use std::io::{self, Write};

use super::fields::Field;
use super::header::{Metadata, TYPE_NAMES};
use crate::weights::DType;

const VERSION: u32 = 3;
/// What a file has that does not state its alignment.
const ALIGNMENT: usize = 32;

/// A row of the tensor table.
pub(in crate::weights) struct TensorInfo {
    pub name: String,
    /// Outermost first.
    pub shape: Vec<usize>,
    pub dtype: DType,
}

impl TensorInfo {
    pub fn bytes(&self) -> usize {
        self.dtype.row_bytes(self.shape.iter().product())
    }
}

/// Writes all that comes before the tensors' data, which must follow in the table's order, each with its [`pad`].
pub(in crate::weights) fn header(out: &mut impl Write, metadata: &Metadata, table: &[&TensorInfo]) -> io::Result<()> {
    let mut bytes = b"GGUF".to_vec();
    VERSION.put(&mut bytes);
    (table.len() as u64).put(&mut bytes);
    (metadata.0.len() as u64).put(&mut bytes);
    // Tools that read only a file's start look there for the architecture, so the long lists go last.
    let mut keys: Vec<_> = metadata.0.iter().collect();
    keys.sort_by_key(|(key, _)| (!key.starts_with("general."), key.starts_with("tokenizer.")));
    for (key, value) in keys {
        key.put(&mut bytes);
        bytes.extend_from_slice(value);
    }
    let mut offset = 0;
    for tensor in table {
        tensor.name.put(&mut bytes);
        tensor.shape.len().put(&mut bytes);
        tensor.shape.iter().rev().for_each(|&size| (size as u64).put(&mut bytes));
        TYPE_NAMES.iter().take_while(|name| **name != tensor.dtype.name()).count().put(&mut bytes);
        (offset as u64).put(&mut bytes);
        offset += tensor.bytes().next_multiple_of(ALIGNMENT);
    }
    out.write_all(&bytes)?;
    pad(out, bytes.len())
}

/// Writes the zeros that follow `len` bytes.
pub(in crate::weights) fn pad(out: &mut impl Write, len: usize) -> io::Result<()> {
    out.write_all(&[0; ALIGNMENT][..len.next_multiple_of(ALIGNMENT) - len])
}
