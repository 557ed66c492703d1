//! Images in prompts. Nothing here opens a file, starts a thread or takes memory before the first image comes.
//!
//! [`Vision::place`] gives a prompt's images their rows, on the caller's thread. Once the request has a slot and the
//! caches have taken it as far as they can, its [`Viewing`] orders the images that are left from the `encoder`, whose
//! thread takes `turns` at the device with the engine's. `orders.rs` keeps what it has made.

mod encoder;
mod orders;
mod turns;
mod viewing;

use std::sync::Arc;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use self::encoder::Encoder;
pub(super) use self::encoder::OpenDevice;
pub(super) use self::turns::DeviceTurns;
pub(super) use self::viewing::Viewing;
use super::Progress;
use crate::model::IMAGE_ROW;
use crate::weights::{Grid, TowerSource};
use crate::{Image, Result};

/// Stands for an image as one tower sees it at one size.
type Name = [u8; 32];

pub(super) struct Vision {
    pub target: TowerSource,
    /// That of a smaller model which drafts. It drafts without the images if it has no tower.
    pub drafter: Option<TowerSource>,
    pub most_tokens: usize,
    pub open_device: OpenDevice,
    pub progress: Arc<dyn Fn(Progress) + Send + Sync>,
    pub turns: Arc<DeviceTurns>,
    pub encoder: Mutex<Option<Arc<Encoder>>>,
}

/// An image at its place in a prompt.
#[derive(Clone)]
struct Shown {
    image: Image,
    name: Name,
    start: usize,
    grid: Grid,
}

impl Vision {
    pub fn has_tower(&self) -> bool {
        self.encoder.try_lock().is_some_and(|encoder| encoder.is_some()) || self.target.exists()
    }

    /// Opens the tower, or opens it again after its device has failed.
    pub fn encoder(&self) -> Result<Arc<Encoder>> {
        let mut encoder = self.encoder.lock();
        match encoder.as_ref().filter(|encoder| encoder.is_running()) {
            Some(running) => Ok(running.clone()),
            None => Ok(encoder.insert(Encoder::start(self)?.into()).clone()),
        }
    }

    /// Ends the tower's thread, and frees its memory.
    pub fn stop(&self) {
        // Whoever holds the lock is downloading the tower, which has no thread yet.
        self.encoder.try_lock().and_then(|mut encoder| encoder.take()).iter().for_each(|encoder| encoder.stop());
    }

    /// Repeats the pad token of each image, whose index it comes with, once for each of its rows.
    pub fn place(&self, ids: &mut Vec<u32>, images: Vec<(usize, Image)>) -> Result<Option<Viewing>> {
        let Some(pad) = images.first().map(|&(index, _)| ids[index]) else { return Ok(None) };
        let (encoder, mut all, mut added) = (self.encoder()?, Vec::new(), 0);
        for (index, image) in images {
            let (start, grid) = (index + added, encoder.preprocessing.grid(image.size(), self.most_tokens));
            let hash = Sha256::new().chain_update(encoder.fingerprint).chain_update(image.digest());
            let name =
                hash.chain_update([grid.rows, grid.cols].map(|it| (it as u32).to_le_bytes()).concat()).finalize();
            ids.splice(start..start, std::iter::repeat_n(pad, grid.tokens() - 1));
            added += grid.tokens() - 1;
            all.push(Shown { image, name: name.into(), start, grid });
        }
        Ok(Some(Viewing::new(encoder, all, pad)))
    }
}

impl Shown {
    /// The ids of its rows. They go round the name, and count the rounds so that no run of them comes twice.
    fn ids(&self) -> impl Iterator<Item = u32> {
        let words = self.name.as_chunks().0;
        let id = |row: usize| u32::from_le_bytes(words[row % words.len()]).wrapping_add((row / words.len()) as u32);
        (0..self.grid.tokens()).map(move |row| id(row) | IMAGE_ROW)
    }
}
