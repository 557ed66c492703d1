//! An attention sublayer.

use smallvec::SmallVec;

use super::batch::Spans;
use super::linear::Linear;
use super::loader::Loader;
use super::recorder::{Destination, Recorder, floats, input_for};
use super::rotations::{Rotation, Rotations};
use crate::Result;
use crate::backend::{self, Activations, Buffer, HeadTransform, KvCache, Norm, Op, Side, Span, StoreKv, Weights};
use crate::error::error;
use crate::weights::{AttentionShape, AttentionWeights, KvWeights, Rope};

pub(super) struct Attention {
    pub side: Side,
    shape: AttentionShape,
    /// The query's projection, and then those of the keys and values that it has.
    inputs: Vec<Linear>,
    query_norm: Option<Buffer>,
    query_rotation: Rotation,
    /// `None` if the cache is another layer's.
    own_kv: Option<OwnKv>,
    cache: KvCache,
    /// Whether the cache has the pages of sliding layers.
    slides: bool,
    sinks: Option<Buffer>,
    output: Linear,
}

struct OwnKv {
    key_norm: Option<Buffer>,
    key_rotation: Rotation,
    value_norm: Option<Buffer>,
}

impl Attention {
    /// A layer without keys of its own reads the cache of its `kv_owner`, and runs on that one's side.
    pub fn load(
        loader: &mut Loader,
        side: Side,
        weights: AttentionWeights,
        rotations: &mut Rotations,
        kv_owner: Option<&Self>,
    ) -> Result<Self> {
        let (shape, side) = (weights.shape, kv_owner.map_or(side, |owner| owner.side));
        let kv_width = shape.kv_heads * shape.head_dim;
        loader.footprint.widths.fit([weights.query.matrix.rows, kv_width, kv_width, 0], weights.output.matrix.cols);
        let slides = kv_owner.map_or(shape.mask.window.is_some(), |owner| owner.slides);
        loader.footprint.window = loader.footprint.window.max(shape.mask.window.filter(|_| slides));
        let mut inputs = vec![weights.query];
        let (own_kv, cache) = match weights.kv {
            KvWeights::Own(own) => {
                let cache = new_cache(loader, side, &shape)?;
                inputs.extend([own.key].into_iter().chain(own.value));
                let own = OwnKv {
                    key_norm: loader.optional_constant(side, own.key_norm.as_deref())?,
                    key_rotation: rotations.add(loader, side, &Rope { temperature: None, ..shape.rope.clone() }),
                    value_norm: loader.optional_constant(side, own.value_norm.as_deref())?,
                };
                (Some(own), cache)
            }
            KvWeights::Of(layer) => {
                (None, kv_owner.ok_or_else(|| error!(Internal, "layer {layer} has no cache"))?.cache)
            }
        };
        Ok(Self {
            side,
            inputs: Linear::load_together(loader, side, inputs)?,
            query_norm: loader.optional_constant(side, weights.query_norm.as_deref())?,
            query_rotation: rotations.add(loader, side, &shape.rope),
            own_kv,
            cache,
            slides,
            sinks: loader.optional_constant(side, weights.sinks.as_deref())?,
            output: Linear::load(loader, side, weights.output)?,
            shape,
        })
    }

    pub fn inputs(&self) -> SmallVec<[Weights; 6]> {
        self.inputs.iter().map(|linear| linear.weights).collect()
    }

    pub fn own_cache(&self) -> Option<KvCache> {
        self.own_kv.as_ref().map(|_| self.cache)
    }

    /// The batch over this layer's kind of page.
    pub fn batch(&self, spans: Spans) -> Span {
        if self.slides { spans.sliding } else { spans.full }
    }

    /// The batch's own keys go to the cache first and are read back from it like any others.
    pub fn forward(&self, recorder: &mut Recorder, input: Activations, spans: Spans, destination: Destination) {
        let AttentionShape { heads, gated, scale, mask, .. } = self.shape;
        let scratch = recorder.scratch();
        Linear::forward_all(&self.inputs, recorder, input, &scratch.projected);
        self.store(recorder, spans);
        let output = input_for(scratch.inner, &[self.output.weights]);
        recorder.push(Op::Attention(backend::Attention {
            queries: scratch.projected[0],
            heads,
            gated,
            transform: self.transform(recorder, self.query_norm, self.query_rotation),
            scale,
            sinks: self.sinks,
            cache: self.cache,
            causal: mask.causal,
            window: mask.window,
            anchored: mask.anchored,
            batch: self.batch(spans),
            output,
        }));
        self.output.forward(recorder, output, destination);
    }

    /// Caches the keys and values of rows that ask no queries.
    pub fn remember(&self, recorder: &mut Recorder, input: Activations, spans: Spans) {
        Linear::forward_all(&self.inputs[1..], recorder, input, &recorder.scratch().projected[1..]);
        self.store(recorder, spans);
    }

    /// Caches the keys and values that have been projected, if the cache is the layer's own.
    fn store(&self, recorder: &mut Recorder, spans: Spans) {
        let (Some(own), scratch) = (&self.own_kv, recorder.scratch()) else { return };
        let (keys, mut values) = (scratch.projected[1], scratch.projected[self.inputs.len() - 1]);
        if let weight @ Some(_) = own.value_norm {
            let (rows, width) = (recorder.rows * self.shape.kv_heads, self.shape.head_dim);
            let (input, output) = (std::mem::replace(&mut values, scratch.inner.values), floats(scratch.inner.values));
            recorder.push(Op::Norm(Norm { input, gather: None, weight, eps: recorder.eps, rows, width, output }));
        }
        let transform = self.transform(recorder, own.key_norm, own.key_rotation);
        recorder.push(Op::StoreKv(StoreKv { keys, values, transform, cache: self.cache, batch: self.batch(spans) }));
    }

    fn transform(&self, recorder: &Recorder, norm: Option<Buffer>, rotation: Rotation) -> HeadTransform {
        HeadTransform {
            norm,
            eps: recorder.eps,
            rotation: rotation.buffer(recorder.scratch()),
            pairs: self.shape.rope.frequencies.len(),
            adjacent_pairs: self.shape.rope.adjacent_pairs,
        }
    }
}

fn new_cache(loader: &mut Loader, side: Side, shape: &AttentionShape) -> Result<KvCache> {
    let AttentionShape { kv_heads, head_dim, mask, .. } = *shape;
    let (format, max_positions) = (loader.capacity.kv_format, loader.capacity.positions);
    let [keys, values] = [(); 2].map(|()| loader.pages(side, mask.window, kv_heads, format.page_words(head_dim)));
    Ok(KvCache { keys: keys?, values: values?, format, kv_heads, head_dim, max_positions })
}
