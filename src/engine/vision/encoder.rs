//! The tower's thread. It has a backend of its own on the main device, which it opens for the first order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Instant;

use parking_lot::Mutex;

use super::orders::{Audience, Order, Orders};
use super::{DeviceTurns, Shown, Vision};
use crate::backend::Devices;
use crate::engine::Progress;
use crate::error::{ensure, error};
use crate::model::{Embeddings, Tower};
use crate::weights::{Preprocessing, TowerWeights};
use crate::{Error, ErrorKind, Result};

/// Opens the main device once more, and says how many patches a step should take there.
pub(in crate::engine) type OpenDevice = Arc<dyn Fn() -> Result<(Devices, usize)> + Send + Sync>;

type Task = (Shown, Weak<Order>);

pub(in crate::engine) struct Encoder {
    pub(super) preprocessing: Preprocessing,
    /// Of the target's tower, and then of the drafter's.
    pub(super) fingerprint: [u8; 32],
    pub(super) orders: Mutex<Orders>,
    thread: Mutex<Option<(Sender<Task>, JoinHandle<()>)>>,
}

impl Encoder {
    pub(super) fn start(vision: &Vision) -> Result<Self> {
        let report = |file: &str, done, total| (vision.progress)(Progress::of_download(file, done, total));
        let target = vision.target.open(&report)?;
        let blind = |cause: &Error| tracing::info!("the drafter does not see images: {cause}");
        let drafter = vision.drafter.as_ref().and_then(|source| source.open(&report).inspect_err(blind).ok());
        let fingerprint = [target.fingerprint, drafter.as_ref().map_or(0, |tower| tower.fingerprint)];
        let (preprocessing, (sender, tasks)) = (target.preprocessing.clone(), channel());
        let (open_device, turns, most_tokens) = (vision.open_device.clone(), vision.turns.clone(), vision.most_tokens);
        let load = move || Towers::load(&open_device, target, drafter, most_tokens);
        let thread = std::thread::Builder::new().name("redraft-tower".into()).spawn(move || serve(tasks, load, &turns));
        let thread = thread.map_err(|cause| error!(OutOfMemory, "the tower's thread did not start: {cause}"))?;
        Ok(Self {
            preprocessing,
            fingerprint: bytemuck::cast(fingerprint.map(u128::to_le_bytes)),
            orders: Mutex::default(),
            thread: Mutex::new(Some((sender, thread))),
        })
    }

    /// The order for an image, and whether the tower is going to encode it for this caller.
    pub(super) fn order(&self, audience: Audience, shown: &Shown) -> (Arc<Order>, bool) {
        let (order, is_new) = self.orders.lock().order((audience, shown.name));
        if let Some((sender, _)) = self.thread.lock().as_ref().filter(|_| is_new) {
            // Who waits for the order finds out if the thread has ended.
            let _ = sender.send((shown.clone(), Arc::downgrade(&order)));
        }
        (order, is_new)
    }

    pub(super) fn is_running(&self) -> bool {
        self.thread.lock().as_ref().is_some_and(|(_, thread)| !thread.is_finished())
    }

    pub(super) fn stop(&self) {
        let Some((sender, thread)) = self.thread.lock().take() else { return };
        drop(sender);
        // The thread catches its own panics, so it has nothing to report.
        let _ = thread.join();
    }
}

/// Encodes until the encoder goes. A fault of the device ends the thread too, and the next request starts another.
fn serve(tasks: Receiver<Task>, load: impl FnOnce() -> Result<Towers>, turns: &DeviceTurns) {
    let Ok(first) = tasks.recv() else { return };
    let mut tasks_in_order = [first].into_iter().chain(&tasks).filter(|(_, order)| order.strong_count() > 0).peekable();
    let run = || -> Result<()> {
        let mut towers = load()?;
        while let Some((shown, order)) = tasks_in_order.peek() {
            let began = Instant::now();
            match towers.encode(shown, turns, order) {
                // Those are faults of the image, which leave the tower as it was.
                Err(error) if !matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::NonFinite) => {
                    return Err(error);
                }
                encoded => deliver(order, encoded.map(|embeddings| (embeddings.into(), began.elapsed()))),
            }
            tasks_in_order.next();
        }
        Ok(())
    };
    let ended = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| Err(error!(Internal, "its thread panicked")));
    if let Err(cause) = ended.map_err(|cause| cause.context("the tower")) {
        tracing::warn!("{cause}");
        tasks_in_order.next().into_iter().chain(tasks.try_iter()).for_each(|(_, it)| deliver(&it, Err(cause.clone())));
    }
}

fn deliver(order: &Weak<Order>, result: Result<(Arc<Embeddings>, std::time::Duration)>) {
    if let Some(order) = order.upgrade() {
        order.get_or_init(|| result);
    }
}

struct Towers {
    devices: Devices,
    target: Tower,
    drafter: Option<Tower>,
}

impl Towers {
    fn load(
        open: &OpenDevice,
        target: TowerWeights,
        drafter: Option<TowerWeights>,
        most_tokens: usize,
    ) -> Result<Self> {
        let (mut devices, tile_rows) = open()?;
        let mut load = |weights| Tower::load(&mut devices, weights, most_tokens, tile_rows);
        let remedy = "a shorter context, fewer slots or a smaller prefix cache would leave it room";
        let target = load(target).map_err(|error| match error.kind() {
            ErrorKind::OutOfMemory => error.reworded(|message| format!("{message}; {remedy}")),
            _ => error,
        })?;
        // Whether a reply fails must not depend on its drafter.
        let blind = |cause: &Error| tracing::warn!("the drafter does not see images: {cause}");
        let drafter = drafter.and_then(|weights| load(weights).inspect_err(blind).ok());
        Ok(Self { devices, target, drafter })
    }

    fn encode(&mut self, shown: &Shown, turns: &DeviceTurns, order: &Weak<Order>) -> Result<Embeddings> {
        let size @ (width, height) = self.target.preprocessing.size(shown.grid);
        let rgb = shown.image.resized_rgb(width, height)?;
        let mut encode = |tower: &Tower| {
            let mut image = tower.begin(&rgb, shown.grid);
            turns.in_steps(|| {
                ensure!(order.strong_count() > 0, InvalidInput, "the image is no longer wanted");
                tower.step(&mut self.devices, &mut image)
            })?;
            let cause = "the tower's file is damaged, or the device computes wrongly";
            let is_finite = image.embeddings.iter().all(|value| value.is_finite());
            ensure!(is_finite, NonFinite, "an image's embeddings are not finite: {cause}");
            Ok(Arc::from(image.embeddings))
        };
        let target = encode(&self.target)?;
        let drafter = self.drafter.as_ref().filter(|tower| tower.preprocessing.size(shown.grid) == size);
        Ok(Embeddings { target, drafter: drafter.and_then(|tower| encode(tower).ok()) })
    }
}
