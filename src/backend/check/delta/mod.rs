//! The gated delta net and its replay. The state's layout is private, so it is compared only with other states.

mod trees;

pub use self::trees::trees;
use super::compare::{EPS, close, dot, pick, rms_norm, same_bits, sigmoid, silu, widen, within};
use super::rig::{Produced, Region, Rig};
use crate::Result;
use crate::backend::{DeltaNet, DeltaState, Op, Segment, Span};
use crate::weights::{CONV_TAPS, DeltaShape};

const TOLERANCE: f64 = 1e-4;
const ENTRIES: usize = 4;
const RECORD_ROWS: usize = 70;

const fn shape(key_heads: usize, ratio: usize, head_dim: usize, tiled_heads: bool) -> DeltaShape {
    DeltaShape { key_heads, value_heads: key_heads * ratio, head_dim, tiled_heads }
}

const SHAPES: [DeltaShape; 6] = [
    shape(2, 2, 128, true),
    shape(2, 3, 32, false),
    shape(3, 1, 64, false),
    shape(2, 2, 64, false),
    shape(3, 3, 32, true),
    shape(16, 3, 128, true),
];

/// Positions of the layer's one sequence, run in one entry of the state.
#[derive(Clone, Copy)]
struct Piece {
    entry: usize,
    position: usize,
    rows: usize,
    record: Option<usize>,
}

fn piece(entry: usize, position: usize, rows: usize) -> Piece {
    Piece { entry, position, rows, record: None }
}

impl Piece {
    fn segment(&self) -> Segment {
        let (rows, position, state) = (self.rows as u32, self.position as u32, self.entry as u32);
        Segment { rows, position, state, record: self.record.map(|row| row as u32), ..Segment::default() }
    }
}

/// Weights, the inputs of one sequence, and states on the backend.
struct Layer {
    shape: DeltaShape,
    conv: Vec<f32>,
    decay: Vec<f32>,
    dt_bias: Vec<f32>,
    norm: Vec<f32>,
    qkv: Vec<f32>,
    gate: Vec<f32>,
    alpha: Vec<f32>,
    beta: Vec<f32>,
    matrices: Region,
    windows: Region,
    record: Region,
}

impl Layer {
    fn new(rig: &mut Rig, shape: DeltaShape, len: usize) -> Result<Self> {
        rig.begin(format!("DeltaNet {shape:?}"));
        let (heads, channels) = (shape.value_heads, shape.channels());
        let mut alpha = rig.random.values(len * heads, 1.5);
        // The exponential inside the softplus overflows, and vanishes.
        alpha[5 * heads..][..2].copy_from_slice(&[100.0, -100.0]);
        Ok(Self {
            shape,
            conv: rig.random.values(channels * CONV_TAPS, 0.5),
            decay: (0..heads).map(|_| -rig.random.between(-5.0, 0.5).exp()).collect(),
            dt_bias: rig.random.values(heads, 1.0),
            norm: rig.random.norm_weights(shape.head_dim),
            qkv: rig.random.values(len * channels, 1.0),
            gate: rig.random.values(len * shape.value_width(), 2.0),
            alpha,
            beta: rig.random.values(len * heads, 2.0),
            matrices: rig.parts(heads, ENTRIES * DeltaState::matrix_words(shape))?,
            windows: rig.output(ENTRIES * DeltaState::window_words(shape))?,
            record: rig.output(RECORD_ROWS * DeltaState::record_words(shape))?,
        })
    }

    /// The outputs at the first `len` positions.
    fn reference(&self, len: usize) -> Vec<f64> {
        let DeltaShape { key_heads, value_heads, head_dim, tiled_heads } = self.shape;
        let channels = self.shape.channels();
        let unit = |head: &[f64]| -> Vec<f64> {
            let length = (dot(head, head) + 1e-6).sqrt();
            head.iter().map(|value| value / length).collect()
        };
        // Per head and value element: the column of the state over the key elements.
        let mut states = vec![vec![vec![0.0; head_dim]; head_dim]; value_heads];
        let mut outputs = Vec::new();
        for position in 0..len {
            let convolve = |channel: usize| {
                let term = |back: usize| {
                    let weight = self.conv[channel * CONV_TAPS + CONV_TAPS - 1 - back];
                    f64::from(weight) * f64::from(self.qkv[(position - back) * channels + channel])
                };
                silu((0..CONV_TAPS.min(position + 1)).map(term).sum())
            };
            let mixed: Vec<f64> = (0..channels).map(convolve).collect();
            let heads: Vec<&[f64]> = mixed.chunks(head_dim).collect();
            for (head, state) in states.iter_mut().enumerate() {
                let paired = if tiled_heads { head % key_heads } else { head / (value_heads / key_heads) };
                let (query, key) = (unit(heads[paired]), unit(heads[key_heads + paired]));
                let index = position * value_heads + head;
                let softplus = (f64::from(self.alpha[index]) + f64::from(self.dt_bias[head])).exp().ln_1p();
                let (retained, beta) =
                    ((f64::from(self.decay[head]) * softplus).exp(), sigmoid(self.beta[index].into()));
                let mut read = Vec::new();
                for (column, value) in state.iter_mut().zip(heads[2 * key_heads + head]) {
                    let update = beta * (value - retained * dot(column, &key));
                    column.iter_mut().zip(&key).for_each(|(entry, key)| *entry = retained * *entry + key * update);
                    read.push(dot(column, &query) / (head_dim as f64).sqrt());
                }
                let gates = widen(&pick(&self.gate, head_dim, &[index]));
                outputs.extend(rms_norm(&read, &self.norm).iter().zip(gates).map(|(value, gate)| value * silu(gate)));
            }
        }
        outputs
    }

    fn state(&self) -> DeltaState {
        let [matrices, windows, record] = [self.matrices, self.windows, self.record].map(|region| region.buffer);
        DeltaState { shape: self.shape, matrices, windows, record }
    }

    fn run(&self, rig: &mut Rig, pieces: &[Piece], quantized: bool) -> Result<Produced> {
        let batch = rig.batch(pieces.iter().map(Piece::segment));
        rig.step(&describe(pieces), |rig| self.run_batch(rig, batch, &positions(pieces), quantized))
    }

    /// `rows` says of which position each row of the batch has the inputs.
    fn run_batch(&self, rig: &mut Rig, batch: Span, rows: &[usize], quantized: bool) -> Result<Produced> {
        let shape = self.shape;
        let destination = rig.destination(rows.len(), shape.value_width(), quantized)?;
        let op = DeltaNet {
            qkv: rig.input(&pick(&self.qkv, shape.channels(), rows))?,
            gate: rig.input(&pick(&self.gate, shape.value_width(), rows))?,
            alpha: rig.input(&pick(&self.alpha, shape.value_heads, rows))?,
            beta: rig.input(&pick(&self.beta, shape.value_heads, rows))?,
            conv: rig.input(&self.conv)?,
            decay: rig.input(&self.decay)?,
            dt_bias: rig.input(&self.dt_bias)?,
            norm: rig.input(&self.norm)?,
            eps: EPS,
            state: self.state(),
            batch,
            output: destination.activations(),
        };
        rig.pass.push(Op::DeltaNet(op));
        rig.produced(destination)
    }

    /// Runs the pieces, which must give the bits that `whole` has at their positions.
    fn expect_bits(&self, rig: &mut Rig, pieces: &[Piece], whole: &Produced) -> Result<()> {
        let (got, rows) = (self.run(rig, pieces, true)?.observed, positions(pieces));
        let (case, width) = (format!("{}, {} against one batch", rig.case, describe(pieces)), got.len() / rows.len());
        same_bits(&case, &got, &pick(&whole.observed, width, &rows), width)
    }

    /// Each entry's words: its matrices, then its conv window.
    fn entries(&self, rig: &mut Rig) -> Result<Vec<Vec<f32>>> {
        let (matrices, windows) = (rig.read(self.matrices)?, rig.read(self.windows)?);
        let entry = |entry: usize| {
            let matrices = matrices.chunks(self.matrices.len / ENTRIES).skip(entry).step_by(ENTRIES);
            matrices.chain(windows.chunks(self.windows.len / ENTRIES).nth(entry)).flatten().copied().collect()
        };
        Ok((0..ENTRIES).map(entry).collect())
    }

    fn same_state(&self, rig: &Rig, what: &str, got: &[f32], expected: &[f32]) -> Result<()> {
        let case = format!("{}, {what} (a row per head, then the conv window)", rig.case);
        same_bits(&case, got, expected, DeltaState::matrix_words(self.shape))
    }

    fn copy(&self, rig: &mut Rig, from: usize, to: usize) {
        for Region { buffer, len, .. } in [self.matrices, self.windows] {
            let len = len / ENTRIES;
            rig.pass.push(Op::Copy { buffer, from: from * len, to: to * len, len });
        }
    }
}

fn positions(pieces: &[Piece]) -> Vec<usize> {
    pieces.iter().flat_map(|piece| piece.position..piece.position + piece.rows).collect()
}

fn describe(pieces: &[Piece]) -> String {
    let describe = |piece: &Piece| {
        let recorded = if piece.record.is_some() { " recorded" } else { "" };
        format!("{}{recorded} rows at {}", piece.rows, piece.position)
    };
    pieces.iter().map(describe).collect::<Vec<_>>().join(" + ")
}

pub fn accuracy(rig: &mut Rig) -> Result<()> {
    for &shape in rig.depth.take(2, &SHAPES) {
        let len = if shape.key_heads == 16 { 12 } else { 140 };
        let (layer, width) = (Layer::new(rig, shape, len)?, shape.value_width());
        let expected = within(TOLERANCE, &layer.reference(len), width);
        let check = |rig: &mut Rig, pieces: &[Piece], quantized: bool| {
            let (got, case) = (layer.run(rig, pieces, quantized)?, format!("{}, {}", rig.case, describe(pieces)));
            close(&case, &got.values, &pick(&expected, width, &positions(pieces)), width)
        };
        check(rig, &[piece(2, 0, 2)], false)?;
        check(rig, &[piece(2, 2, 1)], true)?;
        // A copy of the state serves as the original, and a used entry starts afresh at position 0.
        layer.copy(rig, 2, 0);
        check(rig, &[piece(2, 0, 4), piece(0, 3, len - 3)], true)?;
        for region in [layer.matrices, layer.windows] {
            for part in rig.read(region)?.chunks(region.len) {
                rig.untouched("an unused entry of the state", region, &pick(part, region.len / ENTRIES, &[1, 3]))?;
            }
        }
    }
    Ok(())
}

pub fn invariance(rig: &mut Rig) -> Result<()> {
    for &shape in rig.depth.take(1, &SHAPES[..3]) {
        let widths = rig.depth.widths();
        let len = widths.iter().sum::<usize>() + 5;
        let layer = Layer::new(rig, shape, len)?;
        let whole = layer.run(rig, &[piece(0, 0, len)], true)?;
        let mut position = 0;
        for (turn, &rows) in [1; 4].iter().chain(widths).chain(&[1]).enumerate() {
            let (chunk, neighbour) = (piece(1, position, rows), piece(3, turn, 1));
            let pieces = if turn % 2 == 0 { [chunk, neighbour] } else { [neighbour, chunk] };
            if turn % 3 == 0 {
                pieces.iter().try_for_each(|&alone| layer.expect_bits(rig, &[alone], &whole))?;
            } else {
                layer.expect_bits(rig, &pieces, &whole)?;
            }
            position += rows;
        }
        let entries = layer.entries(rig)?;
        layer.same_state(rig, "the state after chunks against one batch", &entries[1], &entries[0])?;
    }
    Ok(())
}

pub fn replay(rig: &mut Rig) -> Result<()> {
    const BLOCK: usize = 16;
    let counts = rig.depth.take(3, &[2, BLOCK, 1, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]);
    for &shape in rig.depth.take(1, &SHAPES[..3]) {
        let len = counts.iter().sum::<usize>() + BLOCK;
        let layer = Layer::new(rig, shape, len)?;
        let whole = layer.run(rig, &[piece(0, 0, len)], true)?;
        // Entries 1 and 3 are verified and replayed, beside entry 2, which runs the accepted rows alone.
        let mut position = 0;
        for &accepted in counts {
            let recorded = |entry, rows, record| Piece { entry, position, rows, record: Some(record) };
            let before = layer.entries(rig)?;
            let pieces = [recorded(1, BLOCK, 21), piece(2, position, accepted), recorded(3, accepted, 2)];
            layer.expect_bits(rig, &pieces, &whole)?;
            let after = layer.entries(rig)?;
            layer.same_state(rig, "the state after recorded rows against before", &after[1], &before[1])?;

            let batch = rig.batch([recorded(3, accepted, 2), recorded(1, accepted, 21)].iter().map(Piece::segment));
            rig.pass.push(Op::DeltaReplay { state: layer.state(), batch });
            let replayed = layer.entries(rig)?;
            let what = format!("DeltaReplay of {accepted} rows at {position} against running them");
            (1..ENTRIES).try_for_each(|entry| layer.same_state(rig, &what, &replayed[entry], &after[2]))?;
            position += accepted;
        }
        let (record, row) = (rig.read(layer.record)?, DeltaState::record_words(shape));
        rig.untouched(
            "an unused row of the record",
            layer.record,
            &pick(&record, row, &[0, 1, 18, 19, 20, 37, 38, 39]),
        )?;
    }
    Ok(())
}
