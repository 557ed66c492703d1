//! A sequence's memory, and the only steps that move it in a round: forward and commit.

use super::pages::PageTable;
use super::store::Entry;
use super::{Batch, Images, Inputs, MAX_BLOCK, Model, Owner, Placing, Ring, Tokens};
use crate::Result;
use crate::backend::{PAGE, Segment, Side, Span};

/// One slot's place in a text. The target's KV cache and recurrent state, and the ring, all stand at `position`.
pub(crate) struct SequenceState {
    pub(super) slot: u32,
    pub(super) position: usize,
    pub(super) pages: PageTable,
    pub(super) window_pages: PageTable,
    /// The positions that the drafter has taken in, at most `ring_rows` fewer than the target.
    /// `None` if no drafter follows this sequence.
    pub(super) drafter_position: Option<usize>,
    /// The rows of the last forward pass, until they are committed.
    pub(super) pending: Option<Segment>,
    pub images: Images,
}

impl SequenceState {
    pub(super) fn empty(slot: usize) -> Self {
        let (pages, window_pages, images) = Default::default();
        Self { slot: slot as u32, position: 0, pages, window_pages, drafter_position: None, pending: None, images }
    }

    pub fn slot(&self) -> usize {
        self.slot as usize
    }

    pub fn position(&self) -> usize {
        self.position
    }

    /// How many more rows it can take before it comes to an image that has yet to be encoded.
    pub fn rows_at_hand(&self) -> usize {
        self.images.rows_at_hand(self.position)
    }

    /// The positions that the drafter has yet to take in.
    pub fn drafter_backlog(&self) -> std::ops::Range<usize> {
        self.drafter_position.unwrap_or(self.position)..self.position
    }

    /// Whether the drafter has to catch up before the target takes `rows` more.
    pub fn would_outrun_drafter(&self, rows: usize, ring_rows: usize) -> bool {
        self.drafter_position.is_some() && self.drafter_backlog().len() + rows > ring_rows
    }
}

/// One sequence's rows in a pass of the target.
pub(crate) struct Input<'a> {
    pub state: &'a mut SequenceState,
    pub tokens: &'a [u32],
    /// For a tree, the row that each row follows. It is empty for a chain.
    pub parents: &'a [u32],
    /// Some of the tokens may be rejected, so the recurrent state stays as it is: it is the snapshot.
    pub tentative: bool,
    /// How many rows, at the end, get logits.
    pub logits: usize,
}

impl<'a> Input<'a> {
    /// Tokens that follow each other, and will all be kept.
    pub fn certain(state: &'a mut SequenceState, tokens: &'a [u32], logits: usize) -> Self {
        Self { state, tokens, parents: &[], tentative: false, logits }
    }
}

/// What a sequence keeps of its last input.
pub(crate) struct Kept<'a> {
    pub state: &'a mut SequenceState,
    pub tokens: &'a [u32],
    /// The rows of those tokens, or nothing if they are the first.
    pub path: &'a [u32],
    /// After a rejection, run the tokens through the whole target again and not only through the recurrence.
    pub redecode: bool,
}

impl Model {
    /// An empty sequence. Nothing needs clearing: position 0 ignores what the slot held.
    pub fn open(&self, slot: usize, with_drafter: bool) -> SequenceState {
        SequenceState {
            drafter_position: (with_drafter && self.has_follower).then_some(0),
            ..SequenceState::empty(slot)
        }
    }

    pub fn close(&mut self, state: SequenceState) {
        self.pages.release_all(state.pages);
        self.window_pages.release_all(state.window_pages);
    }

    pub fn free_pages(&self) -> usize {
        self.pages.free()
    }

    /// The pages that `rows` more may take from the pool.
    pub fn pages_wanted(&self, state: &SequenceState, rows: usize) -> usize {
        let end = (state.position + rows).min(self.capacity.positions);
        end.div_ceil(PAGE).saturating_sub(state.pages.pages.len())
    }

    /// Gives a sequence the pages for its first `positions`.
    pub(super) fn reserve(&mut self, state: &mut SequenceState, positions: usize) -> Result<()> {
        let window_positions = self.capacity.window.map_or(0, |_| positions);
        let taken = [
            (Entry::Page, self.pages.reserve(&mut state.pages, positions)?),
            (Entry::WindowPage, self.window_pages.reserve(&mut state.window_pages, window_positions)?),
        ];
        for (entry, pages) in taken.into_iter().filter(|_| self.capacity.has_blank_pages) {
            let blank = self.blank_page(entry);
            pages.iter().for_each(|&page| self.store.copy(&mut self.program, entry, blank, page));
        }
        Ok(())
    }

    /// Frees the pages that have left every window, both the target's and the drafter's.
    fn slide(&mut self, state: &mut SequenceState) {
        if let Some(window) = self.capacity.kept_window() {
            let position = state.drafter_backlog().start;
            self.window_pages.release_before(&mut state.window_pages, position.saturating_sub(window));
        }
    }

    /// The layers of the target that a pass without logits runs.
    fn layers_without_logits(&self) -> usize {
        self.target.stack.remembering_layers().max(self.ring.as_ref().map_or(0, Ring::layers_needed))
    }

    /// How many of a prompt's `rows_left` should share a pass. Where only rows with logits need all layers, the last row
    /// is worth a pass of its own after a long run of others.
    pub fn prompt_rows_together(&self, rows_left: usize) -> usize {
        rows_left - usize::from(rows_left > MAX_BLOCK && self.layers_without_logits() < self.target.stack.len())
    }

    /// Records one pass of the target. The logits land in the order of the inputs.
    pub fn record_forward(&mut self, inputs: &mut [Input]) -> Result<()> {
        let (mut batch, mut embedded, mut recorded) = (Batch::placing(Placing::ByPlace), Inputs::default(), 0);
        let (mut ring_rows, mut logit_rows) = (Vec::new(), Vec::new());
        for Input { state, tokens, parents, tentative, logits } in inputs.iter_mut() {
            let (position, rows) = (state.position, tokens.len());
            self.reserve(state, position + rows)?;
            let record = tentative.then_some(recorded);
            recorded += if *tentative { rows as u32 } else { 0 };
            let segment = Segment {
                rows: rows as u32,
                position: position as u32,
                state: state.slot,
                record,
                parents: self.program.add_words(parents.iter().copied()),
                ..Segment::default()
            };
            batch.add_segment(&mut self.program, Some(state), segment);
            embedded.add(&state.images, Owner::Target, position, tokens);
            state.pending = Some(segment);
            logit_rows.extend((batch.rows() - *logits) as u32..batch.rows() as u32);
            let ring = self.ring.as_ref().filter(|_| state.drafter_position.is_some());
            ring_rows.extend((position..position + rows).map(|at| ring.map_or(u32::MAX, |ring| ring.row(state, at))));
        }
        let batch = batch.finish(&mut self.program);
        let ring = self.ring.as_ref().filter(|_| ring_rows.iter().any(|&row| row != u32::MAX));
        let ring_rows = self.program.add_words(ring_rows);
        let logit_rows = self.program.add_words(logit_rows);

        let layers = if logit_rows.len > 0 { self.target.stack.len() } else { self.layers_without_logits() };
        let tokens = Tokens::WithImages(embedded);
        let mut recorder = self.target.begin(&mut self.program, &self.scratch, batch, tokens);
        self.target.stack.forward_first(&mut recorder, batch, layers, |recorder, layer| {
            if let Some(ring) = ring {
                ring.capture(recorder, layer, ring_rows);
            }
        });
        if logit_rows.len > 0 {
            self.target.logits(&mut recorder, logit_rows, self.logits.buffer);
        }
        self.program.switch(Side::MAIN, None);
        Ok(())
    }

    /// Moves each sequence past the rows that it keeps, and records what brings its memory there.
    /// Rejected rows need no undoing in the KV cache or the ring: nothing reads past the position.
    pub fn commit(&mut self, kept: &mut [Kept]) {
        let recurrent = self.target.stack.is_recurrent();
        let (mut replayed, mut redecoded, mut redecoded_tokens) =
            (Batch::default(), Batch::placing(Placing::ByPlace), Vec::new());
        let mut moved = Batch::default();
        for Kept { state, tokens, path, redecode } in kept.iter_mut() {
            let Some(pending) = state.pending.take() else { continue };
            if let Some(ring) = self.ring.as_ref().filter(|_| state.drafter_position.is_some()) {
                ring.move_path(&mut self.program, state, path);
            }
            state.position += tokens.len();
            let chain = Segment { rows: tokens.len() as u32, parents: Span::default(), ..pending };
            if recurrent && *redecode && chain.rows < pending.rows {
                redecoded.add_segment(&mut self.program, Some(state), Segment { record: None, ..chain });
                redecoded_tokens.extend_from_slice(tokens);
                continue;
            }
            let segment = Segment { path: self.program.add_words(path.iter().copied()), ..chain };
            if !path.is_empty() {
                moved.add_segment(&mut self.program, Some(state), segment);
            }
            if recurrent && pending.record.is_some() {
                replayed.add_segment(&mut self.program, None, segment);
            }
        }
        if moved.rows() > 0 {
            let batch = moved.finish(&mut self.program);
            self.target.stack.move_kv(&mut self.program, batch);
        }
        if replayed.rows() > 0 {
            let batch = replayed.finish(&mut self.program);
            self.target.stack.replay(&mut self.program, batch.full);
        }
        if redecoded.rows() > 0 {
            let batch = redecoded.finish(&mut self.program);
            let tokens = Tokens::Listed(redecoded_tokens);
            let mut recorder = self.target.begin(&mut self.program, &self.scratch, batch, tokens);
            self.target.stack.forward(&mut recorder, batch);
        }
        self.program.switch(Side::MAIN, None);
        kept.iter_mut().for_each(|kept| self.slide(kept.state));
    }

    /// Notes that the drafter has taken in every position, and frees the pages that have left its window.
    /// Call it once the drafter's batch is recorded, so that no page is written by two sequences of that batch.
    pub fn drafter_caught_up(&mut self, state: &mut SequenceState) {
        state.drafter_position = state.drafter_position.map(|_| state.position);
        self.slide(state);
    }

    /// Records the copy of the drafter's state of a sequence to its spare entry.
    pub fn fork_drafter_state(&mut self, state: &SequenceState) {
        self.store.copy_drafter_state(&mut self.program, state.slot, self.capacity.spare_state(state.slot()));
    }
}
