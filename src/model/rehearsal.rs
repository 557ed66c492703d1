//! The largest round that the model can be asked for, recorded at load so that no round has to allocate or compile.

use super::pages::PageTable;
use super::{Block, Feed, Kept, Model, Query, Sequence};
use crate::Result;
use crate::backend::{Adjust, Op, PAGE, Segment};

impl Model {
    /// Records every kind of operation, at its most rows and with its longest tables. The program is not meant to run.
    pub(super) fn rehearse(&mut self) -> Result<()> {
        let capacity = self.capacity;
        let share = |total: usize, slot: usize| ((total + slot) / capacity.slots).min(capacity.context);
        let tokens = vec![0; capacity.rows];
        let greedy = |rows: usize| (0..rows).map(|row| Query { row, scale: 1.0, noise: None }).collect::<Vec<_>>();

        for redecode in [false, true] {
            let mut sequences = self.full_sequences(|slot| share(capacity.logit_rows, slot));
            let kept = sequences.iter_mut().map(|sequence| {
                let (position, rows) = (sequence.position as u32, capacity.context - sequence.position);
                sequence.fed = Some(Segment { position, rows: u32::MAX, record: Some(0), ..Segment::default() });
                Kept { sequence, tokens: &tokens[..rows], redecode }
            });
            self.commit(&mut kept.collect::<Vec<_>>());
            self.program.push(Op::Mark);
        }
        for _ in 0..capacity.checkpoints.min(2 * capacity.slots) {
            self.copy_pages(Some((0, 1)), Some((0, 1)));
            self.copy_state(0, 1);
        }

        if let Some(drafts) = self.max_drafts() {
            let mut sequences = self.full_sequences(|_| 1);
            for sequence in &mut sequences {
                sequence.ingested = Some(sequence.position.saturating_sub(capacity.ring_rows));
            }
            self.ingest(sequences.iter_mut())?;
            let drafting = sequences.iter_mut().take(capacity.logit_rows / (drafts + 1));
            let blocks = drafting.map(|sequence| Block { sequence, anchor: 0, queries: greedy(drafts) });
            self.draft(&mut blocks.collect::<Vec<_>>())?;
        }

        let mut sequences = self.full_sequences(|slot| share(capacity.rows, slot));
        let feeds = sequences.iter_mut().enumerate().map(|(slot, sequence)| Feed {
            sequence,
            tokens: &tokens[..share(capacity.rows, slot)],
            tentative: false,
            logits: share(capacity.logit_rows, slot),
        });
        self.feed(&mut feeds.collect::<Vec<_>>())?;
        let entries = self.program.add_words([0; 4]);
        self.program.push(Op::Adjust(Adjust { logits: self.logits.buffer, entries }));
        let rows = greedy(capacity.logit_rows);
        for (ranking, queries) in [(self.logits.best, rows.clone()), (self.logits.leading, rows.repeat(2))] {
            self.logits.rank(&mut self.program, ranking, &queries);
            ranking.read(&mut self.program, queries.len());
        }
        Ok(())
    }

    /// A sequence per slot with room for just so many more rows, over pages that it does not hold.
    fn full_sequences(&self, room: impl Fn(usize) -> usize) -> Vec<Sequence> {
        let table = || PageTable::unheld(self.capacity.max_positions().div_ceil(PAGE));
        let sequence = |slot| {
            let position = self.capacity.context - room(slot);
            let open = self.open(slot, true);
            Sequence {
                position,
                pages: table(),
                window_pages: table(),
                ingested: open.ingested.map(|_| position),
                ..open
            }
        };
        (0..self.capacity.slots).map(sequence).collect()
    }
}
