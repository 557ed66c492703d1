//! One client's weights and buffers on a worker. They are freed when it is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::admission::{Handles, admit};
use super::protocol::{self, Digest, Frame, Operations, Request};
use crate::Result;
use crate::backend::{Backend, Pass, Results, WeightShape};
use crate::error::{ensure, error};
use crate::text::printable;
use crate::weights::{DType, LayerWeights, Matrix, TargetWeights};

/// Of buffers and of weights, each.
const MAX_HANDLES: usize = 16384;
const MAX_PARTS: usize = 1024;
/// What a buffer's part or a matrix may take beyond its size.
const OVERHEAD_BYTES: u64 = 4096;

/// What all sessions of a worker share.
pub(super) struct Shared {
    pub target: TargetWeights,
    /// For quantising.
    pub threads: Option<usize>,
    pub memory_bytes: u64,
    pub used_bytes: AtomicU64,
}

pub(super) struct Session {
    backend: Box<dyn Backend>,
    handles: Handles,
    /// It comes after the backend, so that memory is free before it counts as free.
    account: Account,
}

struct Account {
    shared: Arc<Shared>,
    bytes: u64,
}

impl Account {
    fn charge(&mut self, bytes: u64) -> Result<()> {
        let Shared { memory_bytes, used_bytes, .. } = &*self.shared;
        let add = |used: u64| used.checked_add(bytes).filter(|total| total <= memory_bytes);
        used_bytes.fetch_update(SeqCst, SeqCst, add).map_err(|used| {
            let others = used - self.bytes;
            error!(
                OutOfMemory,
                "its {memory_bytes} bytes are not enough for this share, beside {others} of other clients"
            )
        })?;
        self.bytes += bytes;
        Ok(())
    }
}

impl Drop for Account {
    fn drop(&mut self) {
        self.shared.used_bytes.fetch_sub(self.bytes, SeqCst);
    }
}

impl Session {
    pub fn new(shared: Arc<Shared>, backend: Box<dyn Backend>) -> Self {
        Self { backend, handles: Handles::default(), account: Account { shared, bytes: 0 } }
    }

    pub fn bytes(&self) -> u64 {
        self.account.bytes
    }

    /// Returns the answer, if the request has one.
    pub fn handle(&mut self, frame: Frame) -> Result<Option<Frame>> {
        let handles = self.handles.buffers.len().max(self.handles.weights.len());
        ensure!(handles <= MAX_HANDLES, InvalidInput, "a client may have at most {MAX_HANDLES} buffers and matrices");
        match frame.head()? {
            Request::Load { name, shape, digest } => {
                let stack = find(&self.account.shared, &name, shape, digest)?;
                self.account.charge(self.backend.weight_bytes(shape) + OVERHEAD_BYTES)?;
                self.handles.weights.push(self.backend.load(&stack)?);
                Ok(None)
            }
            Request::Alloc { parts, part_bytes } => {
                let most = self.backend.capabilities().max_part_bytes;
                let is_sound = (1..=MAX_PARTS).contains(&parts) && (4..=most).contains(&part_bytes);
                ensure!(is_sound, InvalidInput, "a buffer cannot have {parts} parts of {part_bytes} bytes");
                self.account.charge((part_bytes as u64 + OVERHEAD_BYTES).saturating_mul(parts as u64))?;
                let buffer = self.backend.alloc("a client's buffer", parts, part_bytes)?;
                self.handles.buffers.push((buffer, parts, part_bytes / 4));
                Ok(None)
            }
            Request::Prepare(operations) => {
                let pass = self.admitted(operations, frame.words)?;
                self.account.charge(self.backend.workspace_bytes(&pass))?;
                self.backend.prepare(&pass)?;
                Ok(Some(Frame::default()))
            }
            Request::Execute(operations) => {
                let (pass, mut results) = (self.admitted(operations, frame.words)?, Results::default());
                self.backend.execute(&pass, &mut results)?;
                Ok((!results.words.is_empty()).then(|| Frame { head: Vec::new(), words: results.words }))
            }
        }
    }

    fn admitted(&self, Operations { ops, segments }: Operations, words: Vec<u32>) -> Result<Pass> {
        admit(Pass { ops, words, segments }, &self.handles, &self.account.shared.target)
    }
}

/// The worker's own matrices with these bytes. If the client quantises as it loads, so does the worker.
fn find(shared: &Shared, name: &str, shape: WeightShape, digest: Digest) -> Result<Vec<Matrix>> {
    let (WeightShape { dtype, cols, .. }, Shared { target, threads, .. }) = (shape, shared);
    let can_make =
        matches!(dtype, DType::Q8_0 | DType::Q5_0 | DType::Q4_K | DType::Q6_K) && cols.is_multiple_of(dtype.block().0);
    // The parts of a fused tensor share its name.
    let named = target.layers.iter().flat_map(LayerWeights::stacks).filter(|stack| stack[0].name == name);
    let of_shape = named.filter(|stack| WeightShape { dtype, ..WeightShape::of(stack) } == shape);
    let of_type = |stack: &[Matrix]| match stack[0].dtype {
        own if own == dtype => Some(stack.to_vec()),
        own if can_make && !own.is_integer() => Some(stack.iter().map(|it| it.quantized(dtype, *threads)).collect()),
        _ => None,
    };
    of_shape.filter_map(of_type).find(|stack| protocol::stack_digest(stack) == digest).ok_or_else(|| {
        let name: String = printable(name).chars().take(200).collect();
        error!(Load, "it has different weights: the tensor {name} of its {} is not this model's", target.name)
    })
}
