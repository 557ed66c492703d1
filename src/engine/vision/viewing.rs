//! One reply's way through the images of its prompt.

use std::sync::Arc;

use super::Shown;
use super::encoder::Encoder;
use super::orders::{Audience, Order};
use crate::Result;
use crate::draft::Scope;
use crate::error::ensure;
use crate::model::{Images, PlacedImage};
use crate::speculate::Sequence;

/// A prompt may have many images, and only so many of those ahead are encoded before they are needed.
const ORDERS_AHEAD: usize = 2;

#[derive(Clone)]
pub(in crate::engine) struct Viewing {
    encoder: Arc<Encoder>,
    images: Arc<[Shown]>,
    pad: u32,
    /// For each image, its order, and whether it was the first to ask.
    orders: Vec<Option<(Arc<Order>, bool)>>,
    /// The order without which it cannot take another row.
    awaited: Option<Arc<Order>>,
}

impl Viewing {
    pub(super) fn new(encoder: Arc<Encoder>, images: Vec<Shown>, pad: u32) -> Self {
        Self { encoder, orders: vec![None; images.len()], images: images.into(), pad, awaited: None }
    }

    /// Whether a slot is of no use to it just now.
    pub fn waits_for_the_tower(&self) -> bool {
        self.awaited.as_ref().is_some_and(|order| order.get().is_none()) && self.encoder.is_running()
    }

    /// Puts each image's ids in place of its pad tokens.
    pub fn name_rows(&self, prompt: &mut [u32]) -> Images {
        for shown in &*self.images {
            prompt[shown.start..].iter_mut().zip(shown.ids()).for_each(|(token, id)| *token = id);
        }
        let placed = |&Shown { start, grid, .. }: &Shown| PlacedImage { start, grid, embeddings: None };
        Images { all: self.images.iter().map(placed).collect(), pad: self.pad }
    }

    /// Orders the next images, gives the sequence those that are done, and takes away those that it has passed.
    /// `scope` is that of the request's cache, if it uses one.
    pub fn supply(&mut self, sequence: &mut Sequence, scope: Option<Scope>, batch: u64) -> Result<()> {
        self.awaited = None;
        let (needed_from, position) = (sequence.state.drafter_backlog().start, sequence.state.position());
        let (audience, mut ahead) = (scope.map_or(Audience::Batch(batch), Audience::Scope), 0);
        for ((placed, shown), order) in sequence.state.images.all.iter_mut().zip(&*self.images).zip(&mut self.orders) {
            if placed.positions().end <= needed_from {
                (placed.embeddings, *order) = (None, None);
            }
            ahead += usize::from(placed.positions().end > position);
            if placed.embeddings.is_some() || !(1..=ORDERS_AHEAD).contains(&ahead) {
                continue;
            }
            let (order, is_first) = order.get_or_insert_with(|| self.encoder.order(audience, shown));
            let is_running = self.encoder.is_running();
            let Some(done) = order.get() else {
                ensure!(is_running, Internal, "the tower has failed on an earlier image; send the request again");
                if placed.start <= position {
                    self.awaited = Some(order.clone());
                }
                continue;
            };
            let (embeddings, time) = done.clone()?;
            placed.embeddings = Some(embeddings);
            if scope.is_some() {
                self.encoder.orders.lock().keep(order);
            }
            if std::mem::take(is_first) {
                sequence.stats.encoded_images += 1;
                sequence.stats.image_time += time;
            }
        }
        Ok(())
    }
}
