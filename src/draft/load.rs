//! From a drafter's weights to a guest of the model.

use super::Proposer;
use super::dflash::DFlash;
use crate::Result;
use crate::model::{Loader, Model};
use crate::weights::DrafterWeights;

/// A drafter that has weights, and how to load it.
#[derive(Clone)]
pub(crate) struct DraftNetwork {
    pub weights: DrafterWeights,
    /// Whether float matrices become Q8_0.
    pub quantize: bool,
    /// The most positions that its attention sees.
    pub window: Option<usize>,
}

impl DraftNetwork {
    pub fn load(self, loader: &mut Loader, model: &mut Model) -> Result<Box<dyn Proposer>> {
        loader.begin_guest(self.quantize);
        Ok(Box::new(DFlash::load(loader, model, self.weights, self.window)?))
    }
}
