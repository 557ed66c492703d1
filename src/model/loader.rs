//! Puts weights and buffers on the backends, or only counts them: the memory plan is a dry run of the real load.

use std::collections::BTreeMap;

use crate::Result;
use crate::backend::{Buffer, Pass, Program, Results, Side, Split, WeightShape, Weights};
use crate::weights::{DType, Matrix};

/// Small constants are uploaded together, about this many words at a time.
const UPLOAD_WORDS: usize = 1 << 16;

/// What memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    TargetWeights,
    DrafterWeights,
    TargetKv,
    DrafterKv,
    RecurrentState,
    RollbackRecord,
    Ring,
    Scratch,
}

impl Use {
    pub fn label(self) -> &'static str {
        match self {
            Self::TargetWeights => "target weights",
            Self::DrafterWeights => "drafter weights",
            Self::TargetKv => "target KV cache",
            Self::DrafterKv => "drafter KV cache",
            Self::RecurrentState => "recurrent states",
            Self::RollbackRecord => "rollback record",
            Self::Ring => "hidden-state ring",
            Self::Scratch => "scratch",
        }
    }
}

/// Bytes by use, for each side.
pub(crate) type Tally = [BTreeMap<Use, u64>; 2];

pub(crate) struct Loader<'a> {
    split: &'a mut Split,
    /// Told the bytes of weights loaded so far. `None` in a dry run.
    progress: Option<&'a dyn Fn(u64)>,
    pub tally: Tally,
    /// Whose weights are being loaded.
    pub(super) owner: Use,
    /// Whether float matrices become Q8_0.
    pub(super) quantize: bool,
    uploads: [Pass; 2],
}

impl<'a> Loader<'a> {
    pub fn new(split: &'a mut Split, progress: &'a dyn Fn(u64)) -> Self {
        Self { progress: Some(progress), ..Self::dry(split) }
    }

    pub fn dry(split: &'a mut Split) -> Self {
        let (tally, uploads) = Default::default();
        Self { split, progress: None, tally, owner: Use::TargetWeights, quantize: false, uploads }
    }

    /// The bytes of weights in a tally.
    pub fn weight_bytes(tally: &Tally) -> u64 {
        tally.iter().flatten().filter(|(purpose, _)| **purpose <= Use::DrafterWeights).map(|(_, bytes)| bytes).sum()
    }

    pub(super) fn sides(&self) -> &'static [Side] {
        self.split.sides()
    }

    fn count(&mut self, side: Side, purpose: Use, bytes: u64) {
        *self.tally[side as usize].entry(purpose).or_default() += bytes;
    }

    pub(super) fn matrix(&mut self, side: Side, matrix: Matrix) -> Result<Weights> {
        self.stack(side, vec![matrix])
    }

    pub(super) fn stack(&mut self, side: Side, mut stack: Vec<Matrix>) -> Result<Weights> {
        let mut shape = WeightShape::of(&stack);
        let quantize = self.quantize && !shape.dtype.is_integer();
        if quantize {
            shape.dtype = DType::Q8_0;
        }
        let bytes = self.split.on(side).weight_bytes(shape);
        self.count(side, self.owner, bytes);
        let Some(progress) = self.progress else { return Ok(Weights { id: 0, shape }) };
        for matrix in stack.iter_mut().filter(|_| quantize) {
            let quantized = matrix.quantize_q8_0();
            std::mem::replace(matrix, quantized).data.release();
        }
        let weights = self.split.on(side).load(&stack).map_err(|error| error.context(&stack[0].name))?;
        progress(Self::weight_bytes(&self.tally));
        Ok(weights)
    }

    pub(super) fn buffer(&mut self, side: Side, purpose: Use, parts: usize, words: usize) -> Result<Buffer> {
        let part_bytes = words.max(1) * 4;
        self.count(side, purpose, parts as u64 * part_bytes as u64);
        match self.progress {
            Some(_) => self.split.on(side).alloc(purpose.label(), parts, part_bytes),
            None => Ok(Buffer(0)),
        }
    }

    pub(super) fn constant(&mut self, side: Side, values: &[f32]) -> Result<Buffer> {
        let buffer = self.buffer(side, self.owner, 1, values.len())?;
        if self.progress.is_some() {
            self.uploads[side as usize].write(buffer, values.iter().map(|value| value.to_bits()));
            let most_words = UPLOAD_WORDS.min(self.split.on(side).capabilities().max_part_bytes / 16);
            if self.uploads[side as usize].words.len() >= most_words {
                self.upload(side)?;
            }
        }
        Ok(buffer)
    }

    fn upload(&mut self, side: Side) -> Result<()> {
        let pass = std::mem::take(&mut self.uploads[side as usize]);
        if pass.ops.is_empty() { Ok(()) } else { self.split.on(side).execute(&pass, &mut Results::default()) }
    }

    /// Uploads what is left, and has each backend get ready for `largest`.
    pub(super) fn finish(&mut self, largest: &Program) -> Result<()> {
        for &side in self.sides() {
            let pass = largest.outline(side);
            let bytes = self.split.on(side).workspace_bytes(&pass);
            self.count(side, Use::Scratch, bytes);
            if self.progress.is_some() {
                self.upload(side)?;
                self.split.on(side).prepare(&pass)?;
            }
        }
        Ok(())
    }
}
