//! The images that are being encoded, and the latest that have been. Neither is encoded a second time.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use super::Name;
use crate::Result;
use crate::draft::Scope;
use crate::model::Embeddings;

/// The memory for embeddings that no request needs just now.
const KEPT_BYTES: usize = 256 << 20;

/// An image's embeddings and the time that they took, once the tower is done. It gives up an order that nobody holds.
pub(super) type Order = OnceLock<Result<(Arc<Embeddings>, Duration)>>;

/// Who may share an order. Speed reveals what is kept, so it is those who share a prefix cache.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Audience {
    Scope(Scope),
    /// The replies to one call that uses no cache.
    Batch(u64),
}

pub(super) type Key = (Audience, Name);

#[derive(Default)]
pub(super) struct Orders {
    held: Vec<(Key, Weak<Order>)>,
    /// The least lately used first.
    kept: VecDeque<Arc<Order>>,
}

impl Orders {
    /// The order for an image, and whether it is new.
    pub fn order(&mut self, key: Key) -> (Arc<Order>, bool) {
        self.held.retain(|(_, order)| order.upgrade().is_some_and(|order| !matches!(order.get(), Some(Err(_)))));
        if let Some(order) = self.held.iter().find(|(known, _)| *known == key).and_then(|(_, order)| order.upgrade()) {
            return (order, false);
        }
        let order = Arc::default();
        self.held.push((key, Arc::downgrade(&order)));
        (order, true)
    }

    /// Keeps an order that is done for later requests.
    pub fn keep(&mut self, order: &Arc<Order>) {
        self.kept.retain(|kept| !Arc::ptr_eq(kept, order));
        self.kept.push_back(order.clone());
        while self.kept.iter().map(|order| bytes(order)).sum::<usize>() > KEPT_BYTES {
            self.kept.pop_front();
        }
    }
}

fn bytes(order: &Order) -> usize {
    let Some(Ok((embeddings, _))) = order.get() else { return 0 };
    embeddings.drafter.iter().chain([&embeddings.target]).map(|rows| size_of_val(&**rows)).sum()
}
