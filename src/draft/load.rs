//! From a drafter's weights to a guest of the model.

use super::Proposer;
use super::dflash::DFlash;
use super::head::Head;
use super::mtp::Mtp;
use super::small_model::SmallModel;
use crate::Result;
use crate::backend::Side;
use crate::model::{Loader, Model};
use crate::weights::{Matrix, Opened, TargetWeights};

/// A drafter that has weights, and how to load it.
#[derive(Clone)]
pub(crate) struct DraftNetwork {
    weights: Opened,
    /// The target's, for the copies that some drafters need of them.
    target_embedding: Matrix,
    target_head: Matrix,
    /// Whether float matrices become Q8_0, and a large head gets shortlists.
    lighten: bool,
    /// The most positions that its attention sees.
    window: Option<usize>,
}

impl DraftNetwork {
    pub fn new(weights: Opened, target: &TargetWeights, lighten: bool, window: Option<usize>) -> Self {
        let (target_embedding, target_head) = (&target.embedding, target.head.as_ref().unwrap_or(&target.embedding));
        Self { weights, target_embedding: target_embedding.clone(), target_head: target_head.clone(), lighten, window }
    }

    pub fn name(&self) -> &str {
        self.weights.name()
    }

    pub fn load(self, loader: &mut Loader, model: &mut Model) -> Result<Box<dyn Proposer>> {
        let Self { weights, target_embedding, target_head, lighten, window } = self;
        loader.begin_guest(lighten);
        let shared_head = model.target.head;
        let head = |loader: &mut Loader, own: Option<Matrix>| match own {
            Some(own) => {
                let whole = loader.matrix(Side::Device, own.clone())?;
                Head::load(loader, whole, lighten.then_some(&own))
            }
            None => Head::load(loader, shared_head, lighten.then_some(&target_head)),
        };
        Ok(match weights {
            Opened::Drafter(mut weights) => {
                let head = head(loader, weights.head.take())?;
                Box::new(DFlash::load(loader, model, weights, head, window)?)
            }
            Opened::Mtp(mut weights) => {
                let head = head(loader, weights.head.take())?;
                // Each draft is embedded for the next, so a table on the host would cost a wait per draft.
                if model.target.embedding.1 == Side::Host {
                    weights.embedding.get_or_insert(target_embedding);
                }
                Box::new(Mtp::load(loader, model, weights, head, window)?)
            }
            Opened::Target(weights) => Box::new(SmallModel::load(loader, model, weights, window)?),
        })
    }
}
