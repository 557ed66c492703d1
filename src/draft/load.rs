//! Loads a drafter's weights beside the target.

use std::sync::Arc;

use super::Proposer;
use super::assistant::Assistant;
use super::dflash::DFlash;
use super::foreign::ForeignModel;
use super::head::Head;
use super::mtp::Mtp;
use super::small_model::SmallModel;
use crate::Result;
use crate::backend::Side;
use crate::model::{Capacity, Embedding, Loader, Model};
use crate::text::{BuiltText, Text};
use crate::weights::{self, DType, Matrix, MixerWeights, Opened, TargetWeights, TowerSource};

/// A model of the target's vocabulary reads each prompt beside it, which delays the first token by about twice its share
/// of the weights. Beyond this share, one that nobody has named drafts through text, and so reads the prompt later.
const LARGEST_UNNAMED_FOLLOWER: f64 = 1.0 / 25.0;

/// A drafter that has weights, and how to load it.
#[derive(Clone)]
pub(crate) struct DraftNetwork {
    weights: Opened,
    /// The target's, for the copy that a stepwise drafter may need.
    target_embedding: Matrix,
    target_text: BuiltText,
    /// For a model that drafts through text: its tokenizer and the target's.
    texts: Option<[Arc<Text>; 2]>,
    /// What matrices of more bits become. With `None` all stays as in the file, and the head gets no shortlists.
    dtype: Option<DType>,
}

impl DraftNetwork {
    /// With a `window`, its attention sees at most so many positions.
    pub fn new(
        mut weights: Opened,
        target: &TargetWeights,
        dtype: Option<DType>,
        window: Option<usize>,
        is_named: bool,
    ) -> Result<Self> {
        let mut texts = None;
        let may_follow = |model: &TargetWeights| {
            is_named || model.weights_per_token() as f64 <= LARGEST_UNNAMED_FOLLOWER * target.weights_per_token() as f64
        };
        match &mut weights {
            Opened::Drafter(drafter) => {
                drafter.drop_copies_of(target);
                drafter.complete_head(target);
            }
            Opened::Target(model) if !may_follow(model) || !weights::shares_vocabulary(model, target)? => {
                texts = Some([model.text.build()?, target.text.build()?]);
            }
            Opened::Assistant(assistant) => assistant.attach(target),
            Opened::Target(_) | Opened::Mtp(_) => {}
        }
        for layer in weights.layers_mut() {
            if let MixerWeights::Attention(attention) = &mut layer.mixer {
                let mask = &mut attention.shape.mask;
                mask.window = mask.window.into_iter().chain(window).min();
            }
        }
        Ok(Self {
            weights,
            target_embedding: target.embedding.clone(),
            target_text: target.text.built.clone(),
            texts,
            dtype,
        })
    }

    pub fn name(&self) -> &str {
        self.weights.name()
    }

    /// Where its own tower may be, if it is a model that reads the target's tokens.
    pub fn tower(&self) -> Option<TowerSource> {
        let Opened::Target(model) = &self.weights else { return None };
        (self.texts.is_none() && model.takes_images()).then(|| TowerSource::of(model, None, None))
    }

    pub fn load(self, loader: &mut Loader, model: &mut Model) -> Result<Box<dyn Proposer>> {
        let Self { weights, target_embedding, target_text, texts, dtype } = self;
        loader.begin_drafter(dtype);
        let shared_head = model.target.head;
        let text = dtype.map(|_| target_text);
        let head = |loader: &mut Loader, own: Option<Matrix>, text: Option<BuiltText>, most_rows| {
            let whole = own.map_or(Ok(shared_head), |own| loader.matrix(Side::MAIN, own))?;
            Head::new(loader, whole, text, most_rows)
        };
        let Capacity { slots, logit_rows, .. } = loader.capacity;
        // Each draft is embedded for the next, so a table on the host would cost a wait per draft.
        let on_main = (model.target.embedding.side != Side::MAIN).then_some(target_embedding);
        Ok(match weights {
            Opened::Drafter(mut weights) => {
                // A reduced vocabulary is a shortlist already.
                let text = text.filter(|_| weights.tokens.is_none());
                let head = head(loader, weights.head.take(), text.clone(), logit_rows)?;
                Box::new(DFlash::load(loader, model, weights, (head, text))?)
            }
            Opened::Mtp(mut weights) => {
                let head = head(loader, weights.head.take(), text, slots)?;
                let embedding = own_or_targets(loader, weights.embedding.take().or(on_main), model)?;
                Box::new(Mtp::load(loader, model, weights, embedding, head)?)
            }
            Opened::Assistant(weights) => {
                let head = head(loader, Some(weights.head.clone()), text, slots)?;
                let embedding = own_or_targets(loader, on_main, model)?;
                Box::new(Assistant::load(loader, model, weights, embedding, head)?)
            }
            Opened::Target(weights) => match texts {
                Some(texts) => Box::new(ForeignModel::load(loader, weights, texts)?),
                None => Box::new(SmallModel::load(loader, model, weights)?),
            },
        })
    }
}

/// A drafter's own table of embeddings, or else the target's. Either gets the target's scale.
pub(super) fn own_or_targets(loader: &mut Loader, own: Option<Matrix>, model: &Model) -> Result<Embedding> {
    let Some(table) = own else { return Ok(model.target.embedding) };
    Ok(Embedding { table: loader.matrix(Side::MAIN, table)?, side: Side::MAIN, ..model.target.embedding })
}
