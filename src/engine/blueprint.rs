//! What to load. The memory plan and the real load both follow it.

use crate::Result;
use crate::backend::{Devices, KvFormat};
use crate::draft::{DraftNetwork, Proposer};
use crate::model::{Capacity, Footprint, Loader, Model, Placement};
use crate::weights::TargetWeights;

#[derive(Clone)]
pub(super) struct Blueprint {
    pub target: TargetWeights,
    pub placement: Placement,
    pub drafter: Option<DraftNetwork>,
}

type Networks = (Model, Option<Box<dyn Proposer>>);

impl Blueprint {
    /// What the layers need for each row, page and state.
    pub fn footprint(&self, devices: &mut Devices, kv_format: KvFormat) -> Result<Footprint> {
        let mut loader = Loader::dry(devices, Capacity::minimal(kv_format));
        self.clone().load_layers(&mut loader)?;
        Ok(loader.footprint)
    }

    /// Loads the networks, and gets the backends ready for their largest round.
    pub fn load(self, loader: &mut Loader) -> Result<Networks> {
        let (mut model, mut drafter) = self.load_layers(loader)?;
        drafter.iter_mut().try_for_each(|drafter| drafter.rehearse(&mut model))?;
        model.finish_loading(loader)?;
        Ok((model, drafter))
    }

    fn load_layers(self, loader: &mut Loader) -> Result<Networks> {
        let mut model = Model::load(loader, self.target, &self.placement)?;
        let drafter = self.drafter.map(|drafter| drafter.load(loader, &mut model)).transpose()?;
        Ok((model, drafter))
    }
}
