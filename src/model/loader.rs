//! Puts weights and buffers on the backends, or only counts them: the memory plan is a dry run of the real load.

use std::collections::BTreeMap;
use std::hash::Hash;

use xxhash_rust::xxh3::Xxh3;

use super::store::{Entry, Owner, Region};
use super::{Capacity, Footprint};
use crate::Result;
use crate::backend::{Buffer, Devices, Pass, Program, Results, Side, WeightShape, Weights};
use crate::weights::{DType, Matrix};

/// Small constants are uploaded together, about this many words at a time.
const UPLOAD_WORDS: usize = 1 << 16;

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    Weights,
    KvCache,
    State,
    RollbackRecord,
    Ring,
    Scratch,
}

impl Use {
    pub fn label(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::KvCache => "KV cache",
            Self::State => "recurrent states",
            Self::RollbackRecord => "rollback record",
            Self::Ring => "hidden-state ring",
            Self::Scratch => "scratch",
        }
    }
}

/// For each side, the bytes by use and owner. Working memory counts as the target's.
pub(crate) type Tally = Vec<BTreeMap<(Use, Owner), u64>>;

pub(crate) struct Loader<'a> {
    devices: &'a mut Devices,
    /// Told the bytes of weights loaded so far. `None` in a dry run.
    progress: Option<&'a dyn Fn(u64)>,
    pub capacity: Capacity,
    pub footprint: Footprint,
    pub tally: Tally,
    /// Whose layers are being loaded.
    pub(super) owner: Owner,
    /// Whether a drafter's memory follows the target's positions.
    pub(super) has_follower: bool,
    /// What matrices of more bits become.
    quantize: Option<DType>,
    /// The threads for quantising.
    threads: Option<usize>,
    uploads: Vec<Pass>,
    /// If it is set, every matrix and constant is added to it as it is loaded.
    pub fingerprint: Option<Box<Xxh3>>,
}

impl<'a> Loader<'a> {
    pub fn new(
        devices: &'a mut Devices,
        capacity: Capacity,
        threads: Option<usize>,
        progress: &'a dyn Fn(u64),
    ) -> Self {
        Self { progress: Some(progress), threads, ..Self::dry(devices, capacity) }
    }

    pub fn dry(devices: &'a mut Devices, capacity: Capacity) -> Self {
        let sides = devices.sides().len();
        let (footprint, tally, uploads) =
            (Footprint::default(), vec![BTreeMap::new(); sides], vec![Pass::default(); sides]);
        Self {
            devices,
            progress: None,
            capacity,
            footprint,
            tally,
            owner: Owner::Target,
            has_follower: false,
            quantize: None,
            threads: None,
            uploads,
            fingerprint: None,
        }
    }

    /// What follows belongs to the drafter. With `quantize`, its matrices of more bits get that type.
    pub fn begin_drafter(&mut self, quantize: Option<DType>) {
        (self.owner, self.has_follower, self.quantize) = (Owner::Drafter, true, quantize);
    }

    /// The bytes of weights in a tally.
    pub fn weight_bytes(tally: &Tally) -> u64 {
        tally.iter().flatten().filter(|((purpose, _), _)| *purpose == Use::Weights).map(|(_, bytes)| bytes).sum()
    }

    pub(super) fn sides(&self) -> impl Iterator<Item = Side> + use<> {
        self.devices.sides()
    }

    fn count(&mut self, side: Side, purpose: Use, bytes: u64) {
        let is_shared = matches!(purpose, Use::RollbackRecord | Use::Ring | Use::Scratch);
        let owner = if is_shared { Owner::Target } else { self.owner };
        *self.tally[side.0].entry((purpose, owner)).or_default() += bytes;
    }

    pub fn matrix(&mut self, side: Side, matrix: Matrix) -> Result<Weights> {
        self.stack(side, vec![matrix])
    }

    /// Matrices that multiply the same input.
    pub(super) fn together(&mut self, side: Side, mut matrices: Vec<Matrix>) -> Result<Vec<Weights>> {
        let shapes: Vec<_> = matrices.chunks_mut(1).map(|matrix| self.admit(side, matrix)).collect();
        let Some(progress) = self.progress else {
            return Ok(shapes.into_iter().map(|shape| Weights { id: 0, shape }).collect());
        };
        let all = self.devices.on(side).load_together(&matrices).map_err(|error| error.context(&matrices[0].name))?;
        progress(Self::weight_bytes(&self.tally));
        Ok(all)
    }

    pub(super) fn stack(&mut self, side: Side, mut stack: Vec<Matrix>) -> Result<Weights> {
        let shape = self.admit(side, &mut stack);
        let Some(progress) = self.progress else { return Ok(Weights { id: 0, shape }) };
        let weights = self.devices.on(side).load(&stack).map_err(|error| error.context(&stack[0].name))?;
        progress(Self::weight_bytes(&self.tally));
        Ok(weights)
    }

    /// Counts a stack in the type that it will have, and quantises it to that unless this is a dry run.
    fn admit(&mut self, side: Side, stack: &mut [Matrix]) -> WeightShape {
        let mut shape = WeightShape::of(stack);
        let is_finer = |dtype: &DType| !shape.dtype.is_integer() || shape.dtype.row_bytes(256) > dtype.row_bytes(256);
        let quantize = self.quantize.filter(is_finer);
        shape.dtype = quantize.unwrap_or(shape.dtype);
        let bytes = self.devices.on(side).weight_bytes(shape);
        self.count(side, Use::Weights, bytes);
        for matrix in stack.iter_mut().filter(|_| quantize.is_some() && self.progress.is_some()) {
            let quantized = matrix.quantized(shape.dtype, self.threads);
            std::mem::replace(matrix, quantized).data.release();
        }
        if let Some(fingerprint) = &mut self.fingerprint {
            (shape.dtype, shape.rows, shape.cols).hash(fingerprint);
            for matrix in stack {
                fingerprint.update(&matrix.data);
                fingerprint.update(bytemuck::cast_slice(&matrix.scales));
            }
        }
        shape
    }

    pub fn buffer(&mut self, side: Side, purpose: Use, parts: usize, words: usize) -> Result<Buffer> {
        let part_bytes = words.max(1) * 4;
        self.count(side, purpose, parts as u64 * part_bytes as u64);
        match self.progress {
            Some(_) => self.devices.on(side).alloc(purpose.label(), parts, part_bytes),
            None => Ok(Buffer(0)),
        }
    }

    /// A buffer of KV pages, each of `words` in every part, for a layer with this window.
    pub(super) fn pages(&mut self, side: Side, window: Option<usize>, parts: usize, words: usize) -> Result<Buffer> {
        let (entry, count) = match window {
            Some(_) => (Entry::WindowPage, self.capacity.window_pages),
            None => (Entry::Page, self.capacity.pages),
        };
        let count = count + usize::from(self.capacity.has_blank_pages);
        let buffer = self.buffer(side, Use::KvCache, parts, count * words)?;
        self.footprint.store.regions.push(Region { buffer, side, owner: self.owner, entry, parts, words });
        Ok(buffer)
    }

    /// A buffer with a state of `words` in every part, for each slot and checkpoint. A drafter gets a spare per slot.
    pub fn states(&mut self, side: Side, parts: usize, words: usize) -> Result<Buffer> {
        let spare = if self.owner == Owner::Drafter { self.capacity.slots } else { 0 };
        let buffer = self.buffer(side, Use::State, parts, (self.capacity.states() + spare) * words)?;
        self.footprint.has_spare_states |= spare > 0;
        self.footprint.store.regions.push(Region {
            buffer,
            side,
            owner: self.owner,
            entry: Entry::State,
            parts,
            words,
        });
        Ok(buffer)
    }

    pub fn constant(&mut self, side: Side, values: &[f32]) -> Result<Buffer> {
        let buffer = self.buffer(side, Use::Weights, 1, values.len())?;
        self.fingerprint.iter_mut().for_each(|fingerprint| fingerprint.update(bytemuck::cast_slice(values)));
        if self.progress.is_some() {
            self.uploads[side.0].write(buffer, values.iter().map(|value| value.to_bits()));
            let most_words = UPLOAD_WORDS.min(self.devices.on(side).capabilities().max_part_bytes / 16);
            if self.uploads[side.0].words.len() >= most_words {
                self.upload(side)?;
            }
        }
        Ok(buffer)
    }

    pub(super) fn optional_constant(&mut self, side: Side, values: Option<&[f32]>) -> Result<Option<Buffer>> {
        values.map(|values| self.constant(side, values)).transpose()
    }

    fn upload(&mut self, side: Side) -> Result<()> {
        let pass = std::mem::take(&mut self.uploads[side.0]);
        if pass.ops.is_empty() { Ok(()) } else { self.devices.on(side).execute(&pass, &mut Results::default()) }
    }

    /// Uploads what is left, and has each backend get ready for `largest`.
    pub(super) fn finish(&mut self, largest: &Program) -> Result<()> {
        for side in self.sides() {
            let pass = largest.outline(side);
            let bytes = self.devices.on(side).workspace_bytes(&pass);
            self.count(side, Use::Scratch, bytes);
            if self.progress.is_some() {
                self.upload(side)?;
                self.devices.on(side).prepare(&pass)?;
            }
        }
        Ok(())
    }
}
