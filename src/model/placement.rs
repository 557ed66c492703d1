//! Which weights go to the device and which stay on the host.
//!
//! The two sides round differently, so placement is part of the result. It follows from the target, the device's total
//! memory and the options, and never from a guest, the slots or the memory that is free.

use crate::backend::{Backend, Side, WeightShape};
use crate::weights::{FfnWeights, LayerWeights, Matrix, MixerWeights, TargetWeights};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Placement {
    pub embedding: Side,
    /// The first layers run on the host, and so do the experts of the first `host_expert_layers`.
    pub host_layers: usize,
    pub host_expert_layers: usize,
}

impl Placement {
    pub const ALL_ON_DEVICE: Self = Self { embedding: Side::Device, host_layers: 0, host_expert_layers: 0 };

    pub fn on_gpu(target: &TargetWeights, gpu: &dyn Backend, gpu_layers: Option<usize>, cpu_experts: bool) -> Self {
        let layers = &target.layers;
        let host_layers = gpu_layers.map_or(0, |count| layers.len().saturating_sub(count));
        let bytes = |stack: &[Matrix]| gpu.weight_bytes(WeightShape::of(stack));
        let expert_bytes = |layer: &LayerWeights| match &layer.ffn {
            FfnWeights::Experts(ffn) => bytes(&ffn.gate) + bytes(&ffn.up) + bytes(&ffn.down),
            FfnWeights::Dense(_) => 0,
        };
        let on_device = layers[host_layers..].iter();
        let others =
            on_device.clone().flat_map(plain_matrices).chain([target.head.as_ref().unwrap_or(&target.embedding)]);
        let mut total = others.map(|matrix| bytes(std::slice::from_ref(matrix))).sum::<u64>()
            + on_device.map(expert_bytes).sum::<u64>();

        // A fixed share is left for caches and a guest, whether or not there is one.
        let room = if cpu_experts { 0 } else { gpu.capabilities().memory_bytes / 6 * 5 };
        let mut host_expert_layers = 0;
        for (index, layer) in layers.iter().enumerate().skip(host_layers) {
            if total > room && expert_bytes(layer) > 0 {
                total -= expert_bytes(layer);
                host_expert_layers = index + 1;
            }
        }
        // Looking a row up is exact on either side, and an untied table has no other use.
        let embedding = if target.head.is_some() { Side::Host } else { Side::Device };
        Self { embedding, host_layers, host_expert_layers }
    }

    pub fn uses_host(&self) -> bool {
        *self != Self::ALL_ON_DEVICE
    }

    pub fn mixer(&self, layer: usize) -> Side {
        if layer < self.host_layers { Side::Host } else { Side::Device }
    }

    pub fn ffn(&self, layer: usize) -> Side {
        if layer < self.host_expert_layers { Side::Host } else { self.mixer(layer) }
    }
}

/// A layer's matrices, without the routed experts.
fn plain_matrices(layer: &LayerWeights) -> Vec<&Matrix> {
    let mut matrices = match &layer.mixer {
        MixerWeights::Attention(mixer) => vec![&mixer.query, &mixer.key, &mixer.value, &mixer.output],
        MixerWeights::Delta(mixer) => vec![&mixer.qkv, &mixer.gate, &mixer.alpha, &mixer.beta, &mixer.output],
    };
    let dense = match &layer.ffn {
        FfnWeights::Dense(dense) => Some(dense),
        FfnWeights::Experts(experts) => experts.shared.as_ref().map(|shared| &shared.ffn),
    };
    matrices.extend(dense.into_iter().flat_map(|dense| [&dense.gate, &dense.up, &dense.down]));
    matrices
}
