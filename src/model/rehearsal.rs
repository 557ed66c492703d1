//! The largest round that the model can be asked for, recorded at load so that no round has to allocate or compile.

use super::pages::PageTable;
use super::store::Entry;
use super::{Input, Kept, MAX_BLOCK, Model, SequenceState};
use crate::Result;
use crate::backend::{Op, PAGE, Segment};

impl Model {
    /// Records every kind of operation, at its most rows and with its longest tables. The program is not meant to run.
    pub(super) fn rehearse(&mut self) -> Result<()> {
        let capacity = self.capacity;
        let end = self.rehearsed_end();
        let share = |total: usize, slot: usize| ((total + slot) / capacity.slots).min(end);
        let tokens = vec![0; capacity.rows];

        for redecode in [false, true] {
            let mut states = self.full_sequences(|slot| share(capacity.logit_rows, slot), 0);
            let kept = states.iter_mut().map(|state| {
                let (position, rows) = (state.position as u32, end - state.position);
                state.pending = Some(Segment { position, rows: u32::MAX, record: Some(0), ..Segment::default() });
                Kept { state, tokens: &tokens[..rows], path: &tokens[..rows], redecode }
            });
            self.commit(&mut kept.collect::<Vec<_>>());
            self.program.push(Op::Mark);
        }
        for _ in 0..capacity.checkpoints.min(2 * capacity.slots) {
            for entry in [Entry::Page, Entry::WindowPage, Entry::State] {
                self.store.copy(&mut self.program, entry, 0, 1);
            }
        }

        let mut states = self.full_sequences(|slot| share(capacity.rows, slot), 0);
        let inputs = states.iter_mut().enumerate().map(|(slot, state)| {
            Input::certain(state, &tokens[..share(capacity.rows, slot)], share(capacity.logit_rows, slot))
        });
        self.record_forward(&mut inputs.collect::<Vec<_>>())?;
        self.logits.rehearse(&mut self.program, capacity.logit_rows);
        Ok(())
    }

    /// The last position from which a drafter can run a whole block ahead.
    fn rehearsed_end(&self) -> usize {
        self.capacity.positions - MAX_BLOCK
    }

    /// For rehearsals: a sequence per slot, with room for just so many more rows and a drafter that is `backlog` rows
    /// behind, over pages that it does not hold.
    pub fn full_sequences(&self, room: impl Fn(usize) -> usize, backlog: usize) -> Vec<SequenceState> {
        let table = || PageTable::of(vec![0; self.capacity.positions.div_ceil(PAGE)]);
        let state = |slot| {
            let position = self.rehearsed_end() - room(slot);
            let drafter_position = Some(position.saturating_sub(backlog));
            SequenceState { position, pages: table(), window_pages: table(), drafter_position, ..self.open(slot, true) }
        };
        (0..self.capacity.slots).map(state).collect()
    }
}
