//! Google's assistant for Gemma 4: a few layers with queries only, which read the target's KV cache.

use super::config::Config;
use super::family::gemma4;
use super::layer::LayerSpec;
use super::scope::{EMBEDDING, FINAL_NORM, Format, HEAD, Scope};
use super::tensors::Tensors;
use super::{AttentionWeights, KvWeights, LayerWeights, Matrix, MixerWeights, TargetWeights, limits};
use crate::error::{Result, error};

pub(super) const ARCHITECTURE: &str = "gemma4-assistant";
pub(super) const MODEL_TYPES: [&str; 2] = ["gemma4_assistant", "gemma4_unified_assistant"];

#[derive(Clone)]
pub(crate) struct AssistantWeights {
    pub name: String,
    pub norm_eps: f32,
    /// `[hidden, 2 * the target's hidden]`: it takes the embedding, then the hidden state.
    pub fusion: Matrix,
    /// [`AssistantWeights::attach`] tells each whose cache it reads.
    pub layers: Vec<LayerWeights>,
    pub final_norm: Vec<f32>,
    /// `[the target's hidden, hidden]`: it gives the next draft's hidden state.
    pub state_projection: Matrix,
    pub head: Matrix,
}

pub(super) struct AssistantShape {
    hidden: usize,
    target_hidden: usize,
    norm_eps: f32,
    layers: Vec<LayerSpec>,
}

impl AssistantShape {
    pub fn read(config: &Config) -> Result<Self> {
        let layers = gemma4::masks(config)?.into_iter().enumerate().map(|(index, mut mask)| {
            // The authors' mask keeps a whole window of keys before the target's last one.
            mask.window = mask.window.map(|window| window + 1);
            gemma4::layer(config, index, mask, Some(0))
        });
        Ok(Self {
            hidden: config.hidden,
            target_hidden: config.count(["backbone_hidden_size", "embedding_length_out"], limits::WIDTH)?,
            norm_eps: config.norm_eps()?,
            layers: layers.collect::<Result<_>>()?,
        })
    }
}

pub(super) fn assemble(
    name: String,
    shape: AssistantShape,
    format: Format,
    mut tensors: Tensors,
) -> Result<AssistantWeights> {
    let AssistantShape { hidden, target_hidden, norm_eps, .. } = shape;
    // The clusters only spare the authors' code most rows of the head, as a shortlist does here.
    tensors.skip(|name| name.starts_with("masked_emb"));
    let mut scope = Scope::new(&mut tensors, format, "", hidden, 0.0);
    let fusion = scope.matrix(["pre_projection.weight", "nextn.pre_projection.weight"], hidden, 2 * target_hidden)?;
    let state_projection =
        scope.matrix(["post_projection.weight", "nextn.post_projection.weight"], target_hidden, hidden)?;
    scope.prefix = format.pick(["model.", ""]).into();
    let table = scope.name(EMBEDDING);
    let vocabulary = scope.tensors.rows(&table).ok_or_else(|| error!(Load, "the tensor {table} is missing"))?;
    let vocabulary = limits::vocabulary(vocabulary)?;
    let (tied_head, final_norm) = (scope.matrix(EMBEDDING, vocabulary, hidden)?, scope.norm(FINAL_NORM, hidden)?);
    let layers = shape.layers.iter().enumerate().map(|(index, layer)| layer.read(&mut scope.layer(index)));
    let (layers, own_head) = (layers.collect::<Result<_>>()?, format.pick(HEAD));
    let head = if tensors.contains(own_head) { tensors.matrix(own_head, vocabulary, hidden)? } else { tied_head };
    tensors.finish()?;
    Ok(AssistantWeights { name, norm_eps, fusion, layers, final_norm, state_projection, head })
}

impl AssistantWeights {
    /// Every matrix, each once.
    pub fn matrices(&self) -> Vec<&Matrix> {
        let own = [&self.fusion, &self.state_projection, &self.head];
        own.into_iter().chain(self.layers.iter().flat_map(LayerWeights::matrices)).collect()
    }

    /// Refuses a target that it was not made for.
    pub(super) fn check(&self, target: &TargetWeights) -> Result<()> {
        let (hidden, vocabulary) = (self.state_projection.rows, self.head.rows);
        let cause = if (hidden, vocabulary) != (target.hidden, target.embedding.rows) {
            format!(
                "it is for a model with hidden size {hidden} and a vocabulary of {vocabulary}; the target has {} and {}",
                target.hidden, target.embedding.rows
            )
        } else if self.layers.iter().filter_map(LayerWeights::attention).any(|it| kv_owner(it, target).is_none()) {
            "the target has no KV cache of the shape that it reads".into()
        } else {
            return Ok(());
        };
        Err(error!(Load, "the assistant does not fit {}: {cause}", target.name))
    }

    /// The layers of a target whose caches it reads.
    pub fn kv_owners(&self, target: &TargetWeights) -> Vec<usize> {
        self.layers.iter().filter_map(|layer| kv_owner(layer.attention()?, target)).collect()
    }

    /// Points each layer at the cache that it reads, in a target that has passed the check.
    pub fn attach(&mut self, target: &TargetWeights) {
        for layer in &mut self.layers {
            if let MixerWeights::Attention(attention) = &mut layer.mixer
                && let Some(owner) = kv_owner(attention, target)
            {
                attention.kv = KvWeights::Of(owner);
            }
        }
    }
}

/// The target's last layer of the same kind, sliding or global, that has a cache. `None` unless that has the same heads.
fn kv_owner(reader: &AttentionWeights, target: &TargetWeights) -> Option<usize> {
    let slides = |attention: &AttentionWeights| attention.shape.mask.window.is_some();
    let is_owner = |attention: &AttentionWeights| attention.own_kv().is_some() && slides(attention) == slides(reader);
    let owner = target.layers.iter().rposition(|layer| layer.attention().is_some_and(is_owner))?;
    let heads = |attention: &AttentionWeights| (attention.shape.kv_heads, attention.shape.head_dim);
    (heads(target.layers[owner].attention()?) == heads(reader)).then_some(owner)
}
