//! Shares the device's time between the engine's rounds and the tower's steps.
//!
//! Run side by side, their threads would wait for each other's cores at every operation.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{FairMutex, FairMutexGuard};

/// The tower's turn is as long as the round that it has waited for, within these bounds. It ends with a whole step.
const SHORTEST_TURN: Duration = Duration::from_millis(10);
const LONGEST_TURN: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(in crate::engine) struct DeviceTurns {
    device: FairMutex<()>,
    /// The rounds that have asked for the device.
    rounds: AtomicU64,
}

impl DeviceTurns {
    pub fn for_a_round(&self) -> FairMutexGuard<'_, ()> {
        self.rounds.fetch_add(1, Relaxed);
        self.device.lock()
    }

    /// Calls `step` until it gives `false`. While there are rounds to run, they get at least half of the time.
    pub(super) fn in_steps<E>(&self, mut step: impl FnMut() -> Result<bool, E>) -> Result<(), E> {
        loop {
            let (asked, rounds) = (Instant::now(), self.rounds.load(Relaxed));
            let device = self.device.lock();
            let (began, length) = (Instant::now(), asked.elapsed().clamp(SHORTEST_TURN, LONGEST_TURN));
            while began.elapsed() < length {
                if !step()? {
                    return Ok(());
                }
            }
            drop(device);
            if self.rounds.load(Relaxed) != rounds {
                std::thread::sleep(began.elapsed());
            }
        }
    }
}
