//! Which side holds which weights.
//!
//! Backends round differently, so placement is part of the result. It follows from the target, the devices' total
//! memory and the options, and never from a drafter, the slots or the memory that is free.

use crate::backend::{Backend, Side, WeightShape};
use crate::weights::{KvWeights, Matrix, TargetWeights};

/// The head is always on the main side.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Placement {
    pub embedding: Side,
    /// The table of the inputs that layers have of their own.
    pub layer_inputs: Side,
    pub layers: Vec<LayerSides>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LayerSides {
    pub mixer: Side,
    pub ffn: Side,
}

impl LayerSides {
    pub const fn both(side: Side) -> Self {
        Self { mixer: side, ffn: side }
    }
}

impl Placement {
    pub fn on_main(layers: usize) -> Self {
        Self { embedding: Side::MAIN, layer_inputs: Side::MAIN, layers: vec![LayerSides::both(Side::MAIN); layers] }
    }

    /// Gives these layers, in order, to these sides in proportion to their shares.
    pub fn divide(&mut self, layers: &[usize], shares: &[(Side, f64)]) {
        let total: f64 = shares.iter().map(|(_, share)| share).sum();
        let (mut start, mut reached) = (0, 0.0);
        for &(side, share) in shares {
            reached += share;
            let end = (reached / total * layers.len() as f64).round() as usize;
            layers[start..end].iter().for_each(|&layer| self.layers[layer] = LayerSides::both(side));
            start = end;
        }
    }

    /// Takes each mixer that reads another layer's KV cache to that cache's side.
    pub fn join_kv_owners(&mut self, target: &TargetWeights) {
        for (index, layer) in target.layers.iter().enumerate() {
            if let Some(&KvWeights::Of(owner)) = layer.attention().map(|attention| &attention.kv) {
                self.layers[index].mixer = self.layers[owner].mixer;
            }
        }
    }

    /// The layers whose experts must leave a GPU, the first ones first, for its weights to fit `room`.
    pub fn experts_without_room(&self, target: &TargetWeights, side: Side, gpu: &dyn Backend, room: u64) -> Vec<usize> {
        let bytes = |stack: &[Matrix]| gpu.weight_bytes(WeightShape::of(stack));
        let head = std::slice::from_ref(target.head.as_ref().unwrap_or(&target.embedding));
        let (mut total, mut movable) = (if side == Side::MAIN { bytes(head) } else { 0 }, Vec::new());
        for (index, (layer, sides)) in target.layers.iter().zip(&self.layers).enumerate() {
            if sides.mixer == side {
                total += layer.mixer.matrices().into_iter().map(std::slice::from_ref).map(bytes).sum::<u64>();
            }
            if sides.ffn == side {
                let dense = layer.ffn.dense().into_iter().flat_map(|dense| dense.matrices());
                total += dense.map(std::slice::from_ref).map(bytes).sum::<u64>();
                movable
                    .extend(layer.ffn.experts().map(|it| (index, bytes(&it.gate) + bytes(&it.up) + bytes(&it.down))));
            }
        }
        total += movable.iter().map(|(_, bytes)| bytes).sum::<u64>();
        let must_leave = |&(_, bytes): &(usize, u64)| {
            total -= bytes;
            total + bytes > room
        };
        movable.into_iter().take_while(must_leave).map(|(index, _)| index).collect()
    }

    /// What runs on a side, such as `layers 0-3 and the FFNs of layers 6-7`. It is empty if no layer does.
    pub fn describe(&self, side: Side) -> String {
        let parts = [("", (true, true)), ("the mixers of ", (true, false)), ("the FFNs of ", (false, true))];
        let describe = |(part, wanted): (&str, (bool, bool))| {
            let is_here = |&layer: &usize| (self.layers[layer].mixer == side, self.layers[layer].ffn == side) == wanted;
            let layers: Vec<usize> = (0..self.layers.len()).filter(is_here).collect();
            let runs = layers.chunk_by(|a, b| a + 1 == *b).map(|run| format!("{}-{}", run[0], run[run.len() - 1]));
            (!layers.is_empty()).then(|| format!("{part}layers {}", runs.collect::<Vec<_>>().join(", ")))
        };
        parts.into_iter().filter_map(describe).collect::<Vec<_>>().join(" and ")
    }
}
