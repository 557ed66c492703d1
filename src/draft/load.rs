//! Loads a drafter's weights beside the target.

use super::Proposer;
use super::assistant::Assistant;
use super::dflash::DFlash;
use super::head::Head;
use super::mtp::Mtp;
use super::small_model::SmallModel;
use crate::Result;
use crate::backend::Side;
use crate::model::{Embedding, Loader, Model};
use crate::weights::{DType, Matrix, MixerWeights, Opened, TargetWeights};

/// A drafter that has weights, and how to load it.
#[derive(Clone)]
pub(crate) struct DraftNetwork {
    weights: Opened,
    /// The target's, for the copy that a stepwise drafter may need.
    target_embedding: Matrix,
    /// What matrices of more bits become. With `None` all stays as in the file, and the head gets no shortlists.
    dtype: Option<DType>,
}

impl DraftNetwork {
    /// With a `window`, its attention sees at most so many positions.
    pub fn new(mut weights: Opened, target: &TargetWeights, dtype: Option<DType>, window: Option<usize>) -> Self {
        match &mut weights {
            Opened::Drafter(drafter) => drafter.complete_head(target),
            Opened::Assistant(assistant) => assistant.attach(target),
            Opened::Target(_) | Opened::Mtp(_) => {}
        }
        for layer in weights.layers_mut() {
            if let MixerWeights::Attention(attention) = &mut layer.mixer {
                let mask = &mut attention.shape.mask;
                mask.window = mask.window.into_iter().chain(window).min();
            }
        }
        Self { weights, target_embedding: target.embedding.clone(), dtype }
    }

    pub fn name(&self) -> &str {
        self.weights.name()
    }

    pub fn load(self, loader: &mut Loader, model: &mut Model) -> Result<Box<dyn Proposer>> {
        let Self { weights, target_embedding, dtype } = self;
        loader.begin_drafter(dtype);
        let shared_head = model.target.head;
        let head = |loader: &mut Loader, own: Option<Matrix>, is_reduced: bool| {
            let whole = own.map_or(Ok(shared_head), |own| loader.matrix(Side::MAIN, own));
            whole.map(|whole| Head::new(whole, dtype.is_some() && !is_reduced))
        };
        // Each draft is embedded for the next, so a table on the host would cost a wait per draft.
        let on_main = (model.target.embedding.side != Side::MAIN).then_some(target_embedding);
        Ok(match weights {
            Opened::Drafter(mut weights) => {
                let head = head(loader, weights.head.take(), weights.tokens.is_some())?;
                Box::new(DFlash::load(loader, model, weights, head)?)
            }
            Opened::Mtp(mut weights) => {
                let head = head(loader, weights.head.take(), false)?;
                let embedding = own_or_targets(loader, weights.embedding.take().or(on_main), model)?;
                Box::new(Mtp::load(loader, model, weights, embedding, head)?)
            }
            Opened::Assistant(weights) => {
                let head = head(loader, Some(weights.head.clone()), false)?;
                let embedding = own_or_targets(loader, on_main, model)?;
                Box::new(Assistant::load(loader, model, weights, embedding, head)?)
            }
            Opened::Target(weights) => Box::new(SmallModel::load(loader, model, weights)?),
        })
    }
}

/// A drafter's own table of embeddings, or else the target's. Either gets the target's scale.
pub(super) fn own_or_targets(loader: &mut Loader, own: Option<Matrix>, model: &Model) -> Result<Embedding> {
    let Some(table) = own else { return Ok(model.target.embedding) };
    Ok(Embedding { table: loader.matrix(Side::MAIN, table)?, side: Side::MAIN, ..model.target.embedding })
}
