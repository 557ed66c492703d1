//! The operations that only drafters use.

use super::compare::{Expected, best, close, dot, same_bits, softmax, widen, within};
use super::rig::Rig;
use crate::Result;
use crate::backend::{Activations, BlockConv, FORBIDDEN, Op, Score, Segment, Select, Span, Spread};

/// The rows of the blocks in the batch.
const BLOCKS: [usize; 3] = [8, 1, 15];
const ROWS: usize = 24;

fn batch(rig: &mut Rig) -> Span {
    rig.batch(BLOCKS.map(|rows| Segment { rows: rows as u32, position: 40, ..Segment::default() }))
}

/// Each row's block, and its place in it.
fn places() -> impl Iterator<Item = (usize, usize)> {
    BLOCKS.into_iter().enumerate().flat_map(|(block, rows)| (0..rows).map(move |place| (block, place)))
}

pub fn block_conv(rig: &mut Rig) -> Result<()> {
    for &(width, taps, group_size) in rig.depth.take(1, &[(160, 2, 16), (5120, 2, 16), (96, 3, 8), (64, 1, 64)]) {
        for (side, accumulate, quantized) in [(0, false, true), (1, true, false), (1, false, false)] {
            rig.begin(format!("BlockConv of width {width}, {taps} taps, groups of {group_size}, side {side}"));
            let groups = width / group_size;
            let [inputs, bases, deltas, before] =
                [ROWS * width, 2 * taps * width, ROWS * 2 * taps * groups, ROWS * width]
                    .map(|len| rig.random.values(len, 1.0));
            let mut expected = if accumulate { widen(&before) } else { vec![0.0; ROWS * width] };
            for (row, (_, place)) in places().enumerate() {
                for tap in 0..taps.min(place + 1) {
                    for column in 0..width {
                        let base = bases[(side * taps + tap) * width + column];
                        let delta = deltas[((row * 2 + side) * taps + tap) * groups + column / group_size];
                        let input = inputs[(row - tap) * width + column];
                        expected[row * width + column] += (f64::from(base) + f64::from(delta)) * f64::from(input);
                    }
                }
            }

            let (input, base, delta, batch) =
                (rig.input(&inputs)?, rig.input(&bases)?, rig.input(&deltas)?, batch(rig));
            let op = |output| {
                Op::BlockConv(BlockConv {
                    input,
                    base,
                    delta,
                    side,
                    taps,
                    group_size,
                    width,
                    batch,
                    accumulate,
                    output,
                })
            };
            let got = if accumulate {
                let region = rig.filled(&before)?;
                rig.pass.push(op(Activations { values: region.buffer, quantized: None }));
                rig.read(region)?
            } else {
                let destination = rig.destination(ROWS, width, quantized)?;
                rig.pass.push(op(destination.activations()));
                rig.produced(destination)?.values
            };
            close(&rig.case, &got, &within(1e-6, &expected, width), width)?;
        }
    }
    Ok(())
}

pub fn select(rig: &mut Rig) -> Result<()> {
    for &(candidates, rank) in rig.depth.take(1, &[(16, 256), (64, 32), (3, 96), (1, 32)]) {
        rig.begin(format!(
            "Select among {candidates} candidates of rank {rank} (column 0: the id, 1: its probability)"
        ));
        let ids = rig.random.permutation(ROWS * candidates);
        let codebook = ROWS * candidates * rank;
        let [mut values, mut gate, anchors, predecessors, successors] =
            [ids.len(), ROWS * rank, BLOCKS.len() * rank, codebook, codebook].map(|len| rig.random.values(len, 0.6));
        // Row 2 is one tie, and the exponential of row 3 overflows.
        gate[2 * rank..3 * rank].fill(0.0);
        values[2 * candidates..3 * candidates].fill(1.5);
        values[3 * candidates..4 * candidates].iter_mut().for_each(|value| *value += 100.0);

        let mut expected = Vec::new();
        let mut previous = &anchors[..];
        for (row, (block, place)) in places().enumerate() {
            if place == 0 {
                previous = &anchors[block * rank..];
            }
            let score = |entry: usize| {
                let term = |i: usize| {
                    f64::from(previous[i]) * f64::from(gate[row * rank + i]) * f64::from(successors[entry * rank + i])
                };
                f64::from(values[entry]) + (0..rank).map(term).sum::<f64>()
            };
            let scores: Vec<f64> = (row * candidates..(row + 1) * candidates).map(score).collect();
            let choice = best(&scores, 1)[0];
            expected.push(Expected { value: ids[row * candidates + choice].into(), slack: 0.0 });
            expected.push(Expected { value: softmax(&scores)[choice], slack: 5e-5 });
            previous = &predecessors[(row * candidates + choice) * rank..];
        }

        let output = rig.output(2 * ROWS)?;
        let select = Select {
            ids: rig.ids(&ids)?,
            values: rig.input(&values)?,
            candidates,
            rank,
            gate: rig.input(&gate)?,
            anchors: rig.input(&anchors)?,
            predecessors: rig.input(&predecessors)?,
            successors: rig.input(&successors)?,
            batch: batch(rig),
            output: output.buffer,
        };
        rig.pass.push(Op::Select(select));
        let mut got = rig.read(output)?;
        got.iter_mut().step_by(2).for_each(|id| *id = id.to_bits() as f32);
        close(&rig.case, &got, &expected, 2)?;
    }
    Ok(())
}

pub fn spread(rig: &mut Rig) -> Result<()> {
    for (width, vocabulary, has_bias) in [(37, 1000, true), (300, 300, true), (64, 65, false)] {
        rig.begin(format!("Spread of {width} logits over {vocabulary}"));
        let rows = [4, 0, 4];
        let (base, bias) = (rig.random.values(5 * width, 3.0), rig.random.values(rows.len() * width, 1.0));
        let places = if width < vocabulary { rig.random.permutation(vocabulary) } else { (0..width as u32).collect() };
        let logit = |(index, row): (usize, usize), place: usize| match place < width {
            true => base[row * width + place] + if has_bias { bias[index * width + place] } else { 0.0 },
            false => FORBIDDEN,
        };
        let expected = rows.into_iter().enumerate().flat_map(|row| places.iter().map(move |&at| (row, at as usize)));
        let expected: Vec<f32> = expected.map(|(row, place)| logit(row, place)).collect();
        let output = rig.output(expected.len())?;
        let op = Spread {
            base: rig.input(&base)?,
            bias: has_bias.then(|| rig.input(&bias)).transpose()?,
            rows: rig.pass.add_words(rows.map(|row| row as u32)),
            width,
            places: (width < vocabulary).then(|| rig.ids(&places)).transpose()?,
            vocabulary,
            output: output.buffer,
        };
        rig.pass.push(Op::Spread(op));
        let got = rig.read(output)?;
        same_bits(&rig.case, &got, &expected, vocabulary)?;
    }
    Ok(())
}

pub fn score(rig: &mut Rig) -> Result<()> {
    let (first, count, first_row, rows, width, vocabulary) = (3, 70, 1, 2, 96, 200);
    rig.begin(format!("Score of {count} tokens"));
    let mut ids = rig.random.permutation(vocabulary)[..first + count].to_vec();
    ids[first + 1] = vocabulary as u32;
    let (table, input) = (rig.random.values(ids.len() * width, 1.0), rig.random.values(4 * width, 1.0));
    let logits = rig.random.values(4 * vocabulary, 3.0);
    let mut expected = widen(&logits);
    for row in first_row..first_row + rows {
        for (entry, &id) in ids.iter().enumerate().skip(first).filter(|(_, id)| **id < vocabulary as u32) {
            let [weights, hidden] = [&table[entry * width..], &input[row * width..]].map(|it| widen(&it[..width]));
            expected[row * vocabulary + id as usize] = dot(&weights, &hidden);
        }
    }
    let (logits, table, ids, input) = (rig.filled(&logits)?, rig.input(&table)?, rig.ids(&ids)?, rig.input(&input)?);
    let output = logits.buffer;
    rig.pass.push(Op::Score(Score { table, ids, first, count, input, first_row, rows, width, vocabulary, output }));
    let got = rig.read(logits)?;
    close(&rig.case, &got, &within(1e-5, &expected, vocabulary), vocabulary)
}
