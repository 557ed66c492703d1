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
    /// That of the request's cache, if it uses one.
    scope: Option<Scope>,
    /// For each image, the order that it waits for, and whether it was the first to ask.
    orders: Vec<Option<(Arc<Order>, bool)>>,
}

impl Viewing {
    pub(super) fn new(encoder: Arc<Encoder>, images: Vec<Shown>, pad: u32) -> Self {
        Self { encoder, orders: vec![None; images.len()], images: images.into(), pad, scope: None }
    }

    pub fn within(self, scope: Option<Scope>) -> Self {
        Self { scope, ..self }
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
    pub fn supply(&mut self, sequence: &mut Sequence, batch: u64) -> Result<()> {
        let (needed_from, position) = (sequence.state.drafter_backlog().start, sequence.state.position());
        let (audience, mut ahead) = (self.scope.map_or(Audience::Batch(batch), Audience::Scope), 0);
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
                continue;
            };
            let (embeddings, time) = done.clone()?;
            placed.embeddings = Some(embeddings);
            if self.scope.is_some() {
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
