//! The operations that only move words.

use super::compare::same_bits;
use super::rig::Rig;
use crate::Result;
use crate::backend::{Op, Scatter};
use crate::error::ensure;

pub fn transfers(rig: &mut Rig) -> Result<()> {
    for len in [3, 1000, 300_001] {
        rig.begin(format!("Write, Copy and Read of {len} words"));
        let mut expected: Vec<f32> = (0..len).map(|_| f32::from_bits(rig.random.word())).collect();
        let region = rig.filled(&expected)?;
        let (buffer, third) = (region.buffer, len / 3);
        // The second copy overwrites what the first has read, and the third reads what the first has written.
        for (from, to) in [(0, len - third), (third, 0), (len - third, third)] {
            rig.pass.push(Op::Copy { buffer, from, to, len: third });
            expected.copy_within(from..from + third, to);
        }
        let got = rig.read(region)?;
        same_bits(&rig.case, &got, &expected, len)?;
    }

    rig.begin("Write inside each part".into());
    let (buffer, mut expected) = (rig.parts(3, 700)?.buffer, vec![0.0; 3 * 700]);
    rig.pass.push(Op::Fill { buffer, word: 0 });
    for (part, offset) in [(2, 691), (0, 5), (1, 0)] {
        let values = rig.random.values(9, 1.0);
        let data = rig.pass.add_words(values.iter().map(|value| value.to_bits()));
        rig.pass.push(Op::Write { buffer, part, offset, data });
        expected[700 * part + offset..][..9].copy_from_slice(&values);
    }
    rig.pass.ops.extend((0..3).map(|part| Op::Read { buffer, part, offset: 0, len: 700 }));
    let got = rig.execute()?;
    same_bits(&rig.case, &got, &expected, 700)?;

    rig.begin("Fill and Read in turns, with Marks".into());
    let buffer = rig.parts(3, 700)?.buffer;
    let mut expected = Vec::new();
    for (part, value) in [(2, 1.5f32), (0, -2.0), (1, 0.0)] {
        rig.pass.push(Op::Fill { buffer, word: value.to_bits() });
        rig.pass.push(Op::Mark);
        rig.pass.push(Op::Read { buffer, part, offset: 691, len: 9 });
        expected.extend([value; 9]);
    }
    let got = rig.execute()?;
    let (words, marks) = (got.len(), rig.results.marks.len());
    ensure!(words == 27 && matches!(marks, 0 | 3), Mismatch, "{}: {words} words and {marks} marks", rig.case);
    same_bits(&rig.case, &got, &expected, 9)
}

pub fn scatter(rig: &mut Rig) -> Result<()> {
    for (rows, width, stride, offset) in [(1, 96, 96, 0), (7, 160, 480, 160), (19, 2560, 5120, 2560)] {
        rig.begin(format!("Scatter of {rows} x {width} at {offset} in rows of {stride}"));
        let values = rig.random.values(rows * width, 1.0);
        let mut targets = rig.random.permutation(rows + 3)[..rows].to_vec();
        targets.iter_mut().skip(2).step_by(4).for_each(|target| *target = u32::MAX);
        let output = rig.output((rows + 3) * stride)?;
        let mut expected = vec![f32::from_bits(output.poison()); output.len];
        for (row, &target) in values.chunks(width).zip(&targets).filter(|(_, target)| **target != u32::MAX) {
            expected[target as usize * stride + offset..][..width].copy_from_slice(row);
        }
        let (input, targets) = (rig.input(&values)?, rig.pass.add_words(targets));
        rig.pass.push(Op::Scatter(Scatter { input, width, targets, stride, offset, output: output.buffer }));
        let got = rig.read(output)?;
        same_bits(&rig.case, &got, &expected, stride)?;
    }
    Ok(())
}
