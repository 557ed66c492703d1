//! The networks' maths and a sequence's state, written once against the backend interface.
//!
//! Nothing here computes: each method records operations into the model's one [`Program`], and [`Model::run`] executes
//! what has been recorded. So a rollback, recorded after one round, opens the next round's submission.

mod attention;
mod capacity;
mod delta;
mod dflash;
mod ffn;
mod flow;
mod loader;
mod logits;
mod pages;
mod placement;
#[cfg(test)]
mod probe;
mod rehearsal;
mod scratch;
mod sequence;
mod target;

pub(crate) use capacity::{Capacity, MAX_BLOCK, MAX_SLOTS, Wishes};
pub(crate) use dflash::Block;
pub(crate) use loader::{Loader, Tally};
pub(crate) use logits::{Query, Ranking};
pub(crate) use placement::Placement;
pub(crate) use sequence::{Checkpoint, Feed, Kept, Sequence};

use self::dflash::DFlash;
use self::logits::Logits;
use self::pages::PagePool;
use self::scratch::{Scratch, Widths};
use self::target::Target;
use crate::Result;
use crate::backend::{Program, Results, Side, Split};
use crate::weights::{DrafterWeights, TargetWeights};

/// What to load, and how.
#[derive(Clone)]
pub(crate) struct Blueprint {
    pub target: TargetWeights,
    pub drafter: Option<DrafterWeights>,
    pub quantize_drafter: bool,
    pub placement: Placement,
}

/// A target, its DFlash drafter if it has one, and the memory of all sequences.
pub(crate) struct Model {
    pub capacity: Capacity,
    pub program: Program,
    pub logits: Logits,
    target: Target,
    drafter: Option<DFlash>,
    /// One per side.
    scratch: Vec<Scratch>,
    /// A page id names a page in every layer that keeps the whole context, the drafter's included.
    pages: PagePool,
    /// The pages of the drafter's sliding layers.
    window_pages: PagePool,
    /// The entries of the recurrent-state buffers that no checkpoint holds. Entry n belongs to slot n.
    spare_states: Vec<u32>,
}

impl Model {
    pub fn load(blueprint: Blueprint, capacity: Capacity, loader: &mut Loader) -> Result<Self> {
        let Blueprint { target, drafter, quantize_drafter, placement } = blueprint;
        let widths = Widths::of(&target, drafter.as_ref());
        let scratch = loader.sides().iter().map(|&side| Scratch::new(loader, side, &widths, capacity.rows));
        let scratch = scratch.collect::<Result<_>>()?;
        let logits = Logits::new(loader, target.embedding.rows, capacity.logit_rows)?;
        let target = Target::load(loader, target, &placement, &capacity)?;
        let drafter = drafter.map(|weights| DFlash::load(loader, weights, &target, quantize_drafter, &capacity));
        let mut model = Self {
            drafter: drafter.transpose()?,
            program: Program::default(),
            pages: PagePool::new(capacity.pages),
            window_pages: PagePool::new(capacity.window_pages),
            spare_states: (capacity.slots as u32..capacity.states() as u32).rev().collect(),
            capacity,
            logits,
            target,
            scratch,
        };
        model.rehearse()?;
        loader.finish(&model.program)?;
        model.program.clear();
        Ok(model)
    }

    /// The most drafts that the DFlash drafter gives in a round.
    pub fn max_drafts(&self) -> Option<usize> {
        self.drafter.as_ref().map(|drafter| drafter.block_size - 1)
    }

    /// Executes what has been recorded. After an error, no open sequence and no checkpoint can be trusted.
    pub fn run(&mut self, split: &mut Split, results: &mut Results) -> Result<()> {
        self.program.switch(Side::Device, None);
        let outcome = split.execute(&self.program, results);
        self.program.clear();
        outcome
    }
}
