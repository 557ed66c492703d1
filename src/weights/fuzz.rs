//! What holds for any bytes, for property tests and for the fuzzer: they are refused, or give weights that can be read.

use super::files::Folder;
use super::huggingface::{self, CONFIG, GENERATION_CONFIG, INDEX, TOKENIZER_CONFIG, shards};
use super::tensors::Tensors;
use super::{Bytes, Matrix, Opened, demo};
use crate::error::{ErrorKind, Result};

/// Reads `data` as a GGUF file, then again with zeros after it, so that a header alone gets past the size check.
pub fn gguf(data: &[u8]) {
    for padding in [0, 3 << 20] {
        let (mut file, mut tensors) = (vec![0; data.len() + padding], Tensors::default());
        file[..data.len()].copy_from_slice(data);
        let metadata = super::gguf::header::parse(&file.into(), &mut tensors);
        check(metadata.and_then(|metadata| super::gguf::assemble(String::new(), &metadata, tensors)));
    }
}

/// Reads `data` as a safetensors file.
pub fn safetensors(data: &[u8]) {
    for (_, tensor) in shards::parse(&data.to_vec().into()).unwrap_or_default() {
        if let Ok((dtype, bytes)) = tensor.content {
            assert_eq!(bytes[..].len(), dtype.row_bytes(tensor.shape.iter().product()));
        }
    }
}

/// Puts `data` in the place of each JSON file of the built-in pair in turn.
pub fn config(data: &[u8]) {
    let in_target = [CONFIG, GENERATION_CONFIG, TOKENIZER_CONFIG, INDEX].map(|name| (demo::TARGET, name));
    for (files, name) in in_target.into_iter().chain([(demo::DRAFTER, CONFIG)]) {
        let others = files.iter().map(|&(name, bytes)| (name, Bytes::embedded(bytes)));
        let folder = Folder::Memory([(name, data.to_vec().into())].into_iter().chain(others).collect());
        check(huggingface::open(&folder, None, String::new()));
    }
}

fn check(opened: Result<Opened>) {
    let (matrices, layers) = match &opened {
        Ok(Opened::Target(target)) => (target.matrices(), &target.layers[..]),
        Ok(Opened::Drafter(drafter)) => (drafter.matrices(), &drafter.layers[..]),
        Ok(Opened::Mtp(head)) => (head.matrices(), std::slice::from_ref(&head.layer)),
        Ok(Opened::Assistant(assistant)) => (assistant.matrices(), &assistant.layers[..]),
        Err(error) => return assert!(matches!(error.kind(), ErrorKind::Load | ErrorKind::Unsupported)),
    };
    for shape in layers.iter().filter_map(|layer| Some(&layer.attention()?.shape)) {
        assert!(shape.heads.is_multiple_of(shape.kv_heads) && shape.rope.frequencies.len() <= shape.head_dim / 2);
        assert!(shape.rope.frequencies.iter().all(|frequency| frequency.is_finite()));
    }
    for matrix in matrices {
        assert!(matrix.cols > 0 && matrix.cols.is_multiple_of(matrix.dtype.block().0.max(32)));
        assert_eq!(matrix.data.len(), matrix.rows * matrix.dtype.row_bytes(matrix.cols));
        assert_eq!(matrix.scales.len(), Matrix::scale_count(matrix.dtype, matrix.rows, matrix.cols));
        matrix.dequantize_row(matrix.rows - 1, &mut vec![0.0; matrix.cols]);
    }
}
