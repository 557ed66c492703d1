//! Whether the model sees images, which the first request that has one finds out by opening the tower.
//!
//! That may take a download. So it happens outside the lanes in which other requests wait to be tokenized, and the
//! request is translated a second time.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tokio::sync::{Mutex, oneshot};

use super::error::{ApiError, ApiResult};
use crate::{Engine, ErrorKind};

/// The code with which a translation asks for the tower. No client gets it.
pub(super) const TOWER_WANTED: &str = "tower_wanted";

#[derive(Clone, Copy)]
pub(super) enum Sight {
    Unknown,
    Seeing,
    Blind,
}

#[derive(Default)]
pub(super) struct TowerOpener {
    is_open: AtomicBool,
    turn: Arc<Mutex<()>>,
}

impl TowerOpener {
    /// A tower that was missing may be there by the next request, so the model is never known to be blind.
    pub fn known(&self) -> Sight {
        if self.is_open.load(Relaxed) { Sight::Seeing } else { Sight::Unknown }
    }

    pub async fn open(&self, engine: Engine) -> ApiResult<Sight> {
        let (turn, (sender, opened)) = (self.turn.clone().lock_owned().await, oneshot::channel());
        // The runtime would wait for a blocking task of its own when the server stops.
        let started = std::thread::Builder::new().spawn(move || {
            let _turn = turn;
            sender.send(engine.open_tower())
        });
        let failed = || ApiError::internal("the tower could not be opened");
        started.map_err(|_| failed())?;
        match opened.await.map_err(|_| failed())? {
            Ok(()) => {
                self.is_open.store(true, Relaxed);
                Ok(Sight::Seeing)
            }
            Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Load) => {
                // The cause names the operator's files, so it goes to the log alone.
                tracing::warn!("a request has an image: {error}");
                Ok(Sight::Blind)
            }
            Err(error) => Err(error.into()),
        }
    }
}
