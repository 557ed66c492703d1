//! What a client and a worker say to each other, on one gRPC stream each way.
//!
//! The worker speaks first, with a [`Welcome`]. After that it answers each pass, in order, and nothing else. A client
//! waits only for what it needs, so loading and rolling back cost no round trip. Both ends number buffers and weights in the order of
//! their requests. Any fault ends the stream, and with it all that the client holds on the worker.

use std::path::Path;
use std::time::Duration;

use ring::digest::{Context, SHA256};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::backend::{Capabilities, Op, Pass, Segment, WeightShape, cpu, vulkan};
use crate::error::{ensure, error};
use crate::weights::{Matrix, TargetWeights};

/// Builds may differ in their bits, so both ends must have one release and the same kernels, which `build.rs`
/// fingerprints. The last number counts changes to the messages.
pub(crate) const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+", env!("REDRAFT_KERNELS"), "/3");
pub(crate) const SERVICE: &str = "redraft.Worker";
pub(crate) const METHOD: &str = "/redraft.Worker/Run";
pub(crate) const VERSION_HEADER: &str = "redraft-protocol";
pub(crate) const KEY_HEADER: &str = "redraft-key-bin";
const KEY_VARIABLE: &str = "REDRAFT_WORKER_KEY";

pub(crate) const MAX_FRAME_BYTES: usize = 256 << 20;
/// Decoded, an operation may take a hundred times its bytes.
const MAX_HEAD_BYTES: usize = 2 << 20;
/// Flow control lets a whole chunk of a prompt go in one round trip.
pub(crate) const WINDOW_BYTES: u32 = 64 << 20;
/// Each end pings after this silence, and gives up on the other if the answer takes `PING_TIMEOUT`.
pub(crate) const PING_INTERVAL: Duration = Duration::from_secs(2);
pub(crate) const PING_TIMEOUT: Duration = Duration::from_secs(8);

/// The one message of the stream.
#[derive(Clone, PartialEq, prost::Message)]
pub(crate) struct Frame {
    /// A [`Request`] or a [`Welcome`] in postcard's encoding. An answer has none.
    #[prost(bytes = "vec", tag = "1")]
    pub head: Vec<u8>,
    /// A pass's words, or what it has read.
    #[prost(fixed32, repeated, tag = "2")]
    pub words: Vec<u32>,
}

impl Frame {
    pub fn new(head: &impl Serialize, words: Vec<u32>) -> Result<Self> {
        let head = postcard::to_stdvec(head).map_err(|cause| error!(Internal, "a message has no encoding: {cause}"))?;
        Ok(Self { head, words })
    }

    pub fn head<T: DeserializeOwned>(&self) -> Result<T> {
        let len = self.head.len();
        ensure!(
            len <= MAX_HEAD_BYTES,
            InvalidInput,
            "a message's operations take {len} bytes, and the limit is {MAX_HEAD_BYTES}"
        );
        postcard::from_bytes(&self.head).map_err(|cause| error!(InvalidInput, "a message is malformed: {cause}"))
    }
}

pub(crate) type Digest = [u8; 32];

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub model: String,
    /// See [`layer_digests`].
    pub layers: Vec<Digest>,
    pub is_vulkan: bool,
    pub capabilities: Capabilities,
}

impl Welcome {
    pub fn new(target: &TargetWeights, is_vulkan: bool, capabilities: Capabilities) -> Self {
        Self { model: target.name.clone(), layers: layer_digests(target), is_vulkan, capabilities }
    }

    /// Both ends count memory by these, so that a plan that fits also loads.
    pub fn weight_bytes(&self, shape: WeightShape) -> u64 {
        if self.is_vulkan { vulkan::weight_bytes(shape) } else { cpu::weight_bytes(shape) }
    }

    /// A CPU's is small, and does not grow with what a client sends.
    pub fn workspace_bytes(&self, pass: &Pass) -> u64 {
        if self.is_vulkan { vulkan::workspace_bytes(pass, self.capabilities.max_part_bytes / 4) } else { 0 }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    /// Of the worker's own matrices. The name is a tensor's.
    Load {
        name: String,
        shape: WeightShape,
        digest: Digest,
    },
    Alloc {
        parts: usize,
        part_bytes: usize,
    },
    Prepare(Operations),
    Execute(Operations),
}

/// A pass without its words.
#[derive(Serialize, Deserialize)]
pub(crate) struct Operations {
    pub ops: Vec<Op>,
    pub segments: Vec<Segment>,
}

impl Operations {
    pub fn of(pass: &Pass) -> Self {
        Self { ops: pass.ops.clone(), segments: pass.segments.clone() }
    }
}

/// The words that a pass reads.
pub(crate) fn answer_words(pass: &Pass) -> usize {
    pass.ops.iter().map(|op| if let Op::Read { len, .. } = op { *len } else { 0 }).fold(0, usize::saturating_add)
}

fn sha256<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> Digest {
    let mut context = Context::new(&SHA256);
    pieces.into_iter().for_each(|piece| context.update(piece));
    let digest = context.finish();
    std::array::from_fn(|index| digest.as_ref()[index])
}

pub(crate) fn stack_digest(stack: &[Matrix]) -> Digest {
    sha256(stack.iter().flat_map(|matrix| [&matrix.data[..], bytemuck::cast_slice(&matrix.scales)]))
}

/// Of each layer's vectors, which tell another model at once. Its matrices are compared as they are loaded.
pub(crate) fn layer_digests(target: &TargetWeights) -> Vec<Digest> {
    target.layers.iter().map(|layer| sha256(layer.vectors().into_iter().map(bytemuck::cast_slice))).collect()
}

/// The key that was given, or else the environment's.
pub(crate) fn key(given: Option<&String>) -> Result<String> {
    let key = given.cloned().or_else(|| std::env::var(KEY_VARIABLE).ok()).filter(|key| !key.is_empty());
    key.ok_or_else(|| error!(InvalidInput, "a worker and its clients need the same key: set {KEY_VARIABLE}"))
}

pub(crate) fn read_pem(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path)
        .map_err(|cause| error!(InvalidInput, "cannot read {}: {cause}", path.display()).caused_by(cause))
}

/// A transport's own message says little; its deepest cause says what happened.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
