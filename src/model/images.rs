//! Images among a sequence's tokens: the ids that stand for their rows, the rows' places for RoPE, and their embeddings.

use std::ops::Range;
use std::sync::Arc;

use super::Owner;
use crate::weights::Grid;

/// An id with this bit is a row of an image. Its other bits come from the image's hash, so that whatever is keyed by
/// tokens tells images apart.
pub(crate) const IMAGE_ROW: u32 = 1 << 31;
/// So many rows of an image have enough of its hash that no other image can be made to match them.
const NAMING_ROWS: usize = 4;

pub(crate) fn is_image_row(id: u32) -> bool {
    id >= IMAGE_ROW
}

/// The rows of an image at the end of `tokens`, if they are too few to tell which image it is.
pub(crate) fn unnamed_rows(tokens: &[u32]) -> usize {
    tokens.iter().rev().take(NAMING_ROWS).take_while(|&&id| is_image_row(id)).count() % NAMING_ROWS
}

/// An image's rows in the target's width, and in the drafter's if that has a tower of its own.
pub(crate) struct Embeddings {
    pub target: Arc<[f32]>,
    pub drafter: Option<Arc<[f32]>>,
}

#[derive(Clone)]
pub(crate) struct PlacedImage {
    /// The position of its first row.
    pub start: usize,
    pub grid: Grid,
    /// They are there from when the tower is done until no network needs them any more.
    pub embeddings: Option<Arc<Embeddings>>,
}

impl PlacedImage {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.grid.tokens()
    }
}

/// The images of one prompt, in order.
#[derive(Clone, Default)]
pub(crate) struct Images {
    pub all: Vec<PlacedImage>,
    /// The vocabulary's token for a row of any image.
    pub pad: u32,
}

/// How a network's rows turn after an image.
#[derive(Clone, Copy, Default)]
pub(crate) enum Placing {
    /// By their positions, as if all rows were text.
    #[default]
    ByPosition,
    /// By the [places](Images::place) of their tokens.
    ByPlace,
    /// One further than the token before, whose hidden state the row goes on from.
    AfterPrevious,
}

impl Images {
    /// The token that the vocabulary has for an id.
    pub fn token(&self, id: u32) -> u32 {
        if is_image_row(id) { self.pad } else { id }
    }

    pub fn tokens(&self, ids: &[u32]) -> Vec<u32> {
        ids.iter().map(|&id| self.token(id)).collect()
    }

    /// The time, row and column of a position. An image starts at one time, and text goes on after its longer side.
    fn place(&self, position: usize) -> [usize; 3] {
        let mut saved = 0;
        for PlacedImage { start, grid, .. } in self.all.iter().take_while(|image| image.start <= position) {
            let (time, index) = (start - saved, position - start);
            if index < grid.tokens() {
                return [time, time + index / grid.cols, time + index % grid.cols];
            }
            saved += grid.tokens() - grid.rows.max(grid.cols);
        }
        [position - saved; 3]
    }

    pub(super) fn place_by(&self, placing: Placing, position: usize) -> [usize; 3] {
        match (placing, position.checked_sub(1)) {
            (Placing::ByPlace, _) => self.place(position),
            (Placing::AfterPrevious, Some(previous)) => self.place(previous).map(|place| place + 1),
            _ => [position; 3],
        }
    }

    /// The rows from `position` up to the first image whose embeddings are not there.
    pub(super) fn rows_at_hand(&self, position: usize) -> usize {
        let is_missing = |image: &&PlacedImage| image.positions().end > position && image.embeddings.is_none();
        self.all.iter().find(is_missing).map_or(usize::MAX, |image| image.start.saturating_sub(position))
    }
}

/// The tokens of a batch's rows, and the embeddings that take the place of some.
#[derive(Clone, Default)]
pub(crate) struct Inputs {
    pub(super) ids: Vec<u32>,
    pub(super) image_rows: Vec<ImageRows>,
}

#[derive(Clone)]
pub(super) struct ImageRows {
    pub first_row: usize,
    embeddings: Arc<[f32]>,
    elements: Range<usize>,
}

impl ImageRows {
    pub fn values(&self) -> &[f32] {
        &self.embeddings[self.elements.clone()]
    }
}

impl Inputs {
    /// Adds the `ids` from `position` on, for a network of the width of `owner`'s. One that has no embeddings of an image
    /// reads the pad token.
    pub fn add(&mut self, images: &Images, owner: Owner, position: usize, ids: &[u32]) {
        for image in &images.all {
            let rows = image.start.max(position)..image.positions().end.min(position + ids.len());
            let embeddings = image.embeddings.as_ref().filter(|_| !rows.is_empty()).and_then(|all| match owner {
                Owner::Target => Some(all.target.clone()),
                Owner::Drafter => all.drafter.clone(),
            });
            if let Some(embeddings) = embeddings {
                let [start, end] =
                    [rows.start, rows.end].map(|row| (row - image.start) * (embeddings.len() / image.grid.tokens()));
                let first_row = self.ids.len() + rows.start - position;
                self.image_rows.push(ImageRows { first_row, embeddings, elements: start..end });
            }
        }
        self.ids.extend(ids.iter().map(|&id| images.token(id)));
    }
}
