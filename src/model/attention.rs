//! An attention sublayer, of the target or of a drafter.

use super::Capacity;
use super::flow::{Flow, Update, input_for};
use super::loader::{Loader, Use};
use crate::Result;
use crate::backend::{self, Activations, Buffer, HeadTransform, KvCache, Op, Pass, Side, Span, StoreKv, Weights};
use crate::weights::{AttentionShape, AttentionWeights};

/// Which keys a query sees.
#[derive(Clone, Copy)]
pub(super) struct Mask {
    pub causal: bool,
    pub window: Option<usize>,
}

pub(super) struct Attention {
    /// Query, key and value.
    pub inputs: [Weights; 3],
    output: Weights,
    head_norms: [Option<Buffer>; 2],
    shape: AttentionShape,
    pub mask: Mask,
    pub cache: KvCache,
}

impl Attention {
    pub fn load(
        loader: &mut Loader,
        side: Side,
        weights: AttentionWeights,
        shape: &AttentionShape,
        mask: Mask,
        capacity: &Capacity,
    ) -> Result<Self> {
        let AttentionShape { kv_heads, head_dim, .. } = *shape;
        let format = capacity.kv_format;
        let pages = if mask.window.is_some() { capacity.window_pages } else { capacity.pages };
        let purpose = if loader.owner == Use::TargetWeights { Use::TargetKv } else { Use::DrafterKv };
        let [keys, values] =
            [(); 2].map(|()| loader.buffer(side, purpose, kv_heads, pages * format.page_words(head_dim)));
        let max_positions = capacity.max_positions();
        Ok(Self {
            inputs: [
                loader.matrix(side, weights.query)?,
                loader.matrix(side, weights.key)?,
                loader.matrix(side, weights.value)?,
            ],
            output: loader.matrix(side, weights.output)?,
            head_norms: match weights.head_norms {
                Some([query, key]) => [Some(loader.constant(side, &query)?), Some(loader.constant(side, &key)?)],
                None => [None; 2],
            },
            shape: shape.clone(),
            mask,
            cache: KvCache { keys: keys?, values: values?, format, kv_heads, head_dim, max_positions },
        })
    }

    /// The batch's own keys go to the cache first and are read back from it like any others.
    pub fn forward(&self, flow: &mut Flow, input: Activations, batch: Span) -> Update {
        let [queries, keys, values] = flow.project_all(self.inputs, input);
        self.store(flow, keys, values, batch);
        let output = input_for(flow.scratch().inner, &[self.output]);
        flow.push(Op::Attention(backend::Attention {
            queries,
            heads: self.shape.heads,
            gated: self.shape.gated,
            transform: self.transform(flow, self.head_norms[0]),
            cache: self.cache,
            causal: self.mask.causal,
            window: self.mask.window,
            batch,
            output,
        }));
        Update { weights: self.output, input: output }
    }

    /// Caches the keys and values of rows that ask no queries.
    pub fn remember(&self, flow: &mut Flow, input: Activations, batch: Span) {
        let [_, keys, values, _] = flow.scratch().projected;
        flow.project(self.inputs[1], input, keys);
        flow.project(self.inputs[2], input, values);
        self.store(flow, keys, values, batch);
    }

    fn store(&self, flow: &mut Flow, keys: Buffer, values: Buffer, batch: Span) {
        let transform = self.transform(flow, self.head_norms[1]);
        flow.push(Op::StoreKv(StoreKv { keys, values, transform, cache: self.cache, batch }));
    }

    fn transform(&self, flow: &Flow, norm: Option<Buffer>) -> HeadTransform {
        HeadTransform {
            norm,
            eps: flow.eps,
            rotation: flow.scratch().rotation,
            pairs: self.shape.rope_frequencies.len(),
            adjacent_pairs: self.shape.adjacent_pairs,
        }
    }

    pub fn copy_page(&self, pass: &mut Pass, (from, to): (u32, u32)) {
        let len = self.cache.format.page_words(self.cache.head_dim);
        for buffer in [self.cache.keys, self.cache.values] {
            pass.push(Op::Copy { buffer, from: from as usize * len, to: to as usize * len, len });
        }
    }
}
