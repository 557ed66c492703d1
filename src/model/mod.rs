//! A network's maths and a sequence's memory, written once against the backend interface.
//!
//! Nothing here computes: each method records operations into the model's one [`Program`], and [`Model::run`] executes
//! what has been recorded. So a rollback, recorded after one round, opens the next round's submission.
//!
//! A *drafter* is a second network that follows the target through each sequence. It is built elsewhere from the layers
//! here, and shares the target's scratch, page ids and checkpoints. One of another vocabulary has an [`Annex`] instead.

mod annex;
mod attention;
mod batch;
mod blocks;
mod capacity;
mod checkpoint;
mod conv;
mod delta;
mod experts;
mod ffn;
mod fingerprint;
mod images;
#[cfg(test)]
mod inspection;
mod layer;
mod layer_inputs;
mod linear;
mod loader;
mod logits;
mod network;
mod pages;
mod placement;
mod recorder;
mod rehearsal;
mod ring;
mod rotations;
mod scratch;
mod sequence;
mod stack;
mod store;
mod tower;

pub(crate) use annex::Annex;
pub(crate) use batch::{Batch, Spans};
pub(crate) use blocks::{Block, BlockLayout};
#[cfg(feature = "remote")]
pub(crate) use capacity::MAX_PASS_ROWS;
pub(crate) use capacity::{CHECKPOINT_INTERVAL, Capacity, Footprint, MAX_BLOCK, MAX_SLOTS, Requested};
pub(crate) use checkpoint::Checkpoint;
pub(crate) use images::{Embeddings, IMAGE_ROW, Images, Inputs, PlacedImage, Placing, is_image_row, unnamed_rows};
pub(crate) use loader::{Loader, Tally, Use};
pub(crate) use logits::{Candidates, LEARNT_TOKENS, Logits, Query, TopK, TopKTicket};
pub(crate) use network::Network;
pub(crate) use placement::{LayerSides, Placement};
pub(crate) use recorder::{Embedding, Recorder, Tokens, floats, input_for};
pub(crate) use ring::{Ring, Tapped};
pub(crate) use scratch::Scratch;
pub(crate) use sequence::{Input, Kept, SequenceState};
pub(crate) use stack::Stack;
pub(crate) use store::{Entry, Owner};
pub(crate) use tower::Tower;

use self::pages::PagePool;
use self::store::SequenceStore;
use crate::Result;
use crate::backend::{Devices, Program, Results, Side};
use crate::weights::TargetWeights;

/// A target, and the memory of all sequences.
pub(crate) struct Model {
    pub capacity: Capacity,
    pub program: Program,
    pub logits: Logits,
    pub target: Network,
    /// One per side.
    pub scratch: Vec<Scratch>,
    /// The target's hidden states, if a drafter reads any.
    ring: Option<Ring>,
    /// Whether a drafter's memory follows the target's positions.
    has_follower: bool,
    store: SequenceStore,
    /// A page id names a page in every layer that keeps the whole context, a drafter's included.
    pages: PagePool,
    /// The same for every sliding layer.
    window_pages: PagePool,
    /// The state entries that no checkpoint holds. Entry n belongs to slot n.
    free_states: Vec<u32>,
}

impl Model {
    /// Loads the target. A drafter may follow, and then [`Model::finish_loading`] must.
    pub fn load(loader: &mut Loader, target: TargetWeights, placement: &Placement) -> Result<Self> {
        let capacity = loader.capacity;
        let scratch = loader.sides().map(|side| Scratch::new(loader, side)).collect::<Result<_>>()?;
        Ok(Self {
            capacity,
            program: Program::default(),
            logits: Logits::new(loader, capacity.logit_rows, target.embedding.rows)?,
            target: Network::load(loader, target, placement)?,
            scratch,
            ring: None,
            has_follower: false,
            store: SequenceStore::default(),
            pages: PagePool::new(capacity.pages),
            window_pages: PagePool::new(capacity.window_pages),
            free_states: (capacity.slots as u32..capacity.states() as u32).rev().collect(),
        })
    }

    /// Has the outputs of these target layers kept for a drafter to read.
    pub fn tap(&mut self, loader: &mut Loader, layers: Vec<usize>, tapped: Tapped) -> Result<Ring> {
        let ring = Ring::new(loader, layers, tapped, self.target.stack.hidden)?;
        Ok(self.ring.insert(ring).clone())
    }

    /// Takes over the sequence memory that the layers have registered, and gets the backends ready for the largest
    /// round. A drafter's part of that round must have been recorded.
    pub fn finish_loading(&mut self, loader: &mut Loader) -> Result<()> {
        self.store = loader.footprint.store.clone();
        self.has_follower = loader.has_follower;
        self.rehearse()?;
        loader.finish(&self.program)?;
        self.program.clear();
        Ok(())
    }

    /// Executes what has been recorded. After an error, no open sequence and no checkpoint can be trusted.
    pub fn run<'a>(&mut self, devices: &'a mut Devices) -> Result<&'a Results> {
        self.program.switch(Side::MAIN, None);
        let results = devices.execute(&self.program);
        self.program.clear();
        results
    }
}
