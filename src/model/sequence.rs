//! A sequence's state, and the only steps that move it: feed, commit, save and resume.

use smallvec::SmallVec;

use super::pages::PageTable;
use super::{MAX_BLOCK, Model};
use crate::Result;
use crate::backend::{PAGE, Pass, Segment, Side, Span};

/// One slot's place in a text. Its KV cache, recurrent state and ring all stand at `position`.
pub(crate) struct Sequence {
    pub(super) slot: u32,
    pub(super) position: usize,
    pub(super) pages: PageTable,
    pub(super) window_pages: PageTable,
    /// The positions that the drafter's KV cache holds; those from here on wait in the ring.
    /// `None` when hidden states are not captured.
    pub(super) ingested: Option<usize>,
    /// Rows that were fed and are not yet committed.
    pub(super) fed: Option<Segment>,
}

impl Sequence {
    pub fn position(&self) -> usize {
        self.position
    }

    /// The pages that feeding `rows`, or drafting after them, may take from the pool.
    pub fn pages_wanted(&self, rows: usize) -> usize {
        (self.position + rows + MAX_BLOCK - 1).div_ceil(PAGE).saturating_sub(self.pages.pages.len())
    }
}

/// A sequence as it stood at one position.
pub(crate) struct Checkpoint {
    position: usize,
    state: u32,
    pages: PageTable,
    window_pages: PageTable,
}

/// One sequence's rows in a pass.
pub(crate) struct Feed<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    /// Some of the tokens may be rejected, so the recurrent state stays as it is: it is the snapshot.
    pub tentative: bool,
    /// How many rows, at the end, get logits.
    pub logits: usize,
}

/// The start of the last feed that a sequence keeps.
pub(crate) struct Kept<'a> {
    pub sequence: &'a mut Sequence,
    pub tokens: &'a [u32],
    /// After a rejection, run the tokens through the whole target again and not only through the recurrence.
    pub redecode: bool,
}

/// Lays sequences' rows end to end.
#[derive(Default)]
pub(super) struct Batch {
    segments: SmallVec<[Segment; 8]>,
    pub rows: usize,
}

impl Batch {
    pub fn add(&mut self, pass: &mut Pass, table: &PageTable, segment: Segment) -> Segment {
        let used = ((segment.position + segment.rows) as usize).div_ceil(PAGE).min(table.pages.len());
        let pages = pass.add_words(table.pages[..used].iter().copied());
        let segment = Segment { first_row: self.rows as u32, pages, ..segment };
        self.rows += segment.rows as usize;
        self.segments.push(segment);
        segment
    }

    pub fn finish(self, pass: &mut Pass) -> Span {
        pass.add_segments(self.segments)
    }
}

impl Model {
    /// An empty sequence. Nothing needs clearing: position 0 ignores what the slot held.
    pub fn open(&self, slot: usize, capture: bool) -> Sequence {
        let ingested = (capture && self.drafter.is_some()).then_some(0);
        let (pages, window_pages) = Default::default();
        Sequence { slot: slot as u32, position: 0, pages, window_pages, ingested, fed: None }
    }

    pub fn close(&mut self, sequence: Sequence) {
        self.pages.release_all(sequence.pages);
        self.window_pages.release_all(sequence.window_pages);
    }

    pub fn free_pages(&self) -> usize {
        self.pages.free()
    }

    /// Records one target pass. The logits land in the order of the feeds.
    pub fn feed(&mut self, feeds: &mut [Feed]) -> Result<()> {
        let ring_rows = self.capacity.ring_rows;
        let overflows = |feed: &Feed| {
            feed.sequence.ingested.is_some_and(|done| feed.sequence.position + feed.tokens.len() - done > ring_rows)
        };
        self.ingest(feeds.iter_mut().filter(|feed| overflows(feed)).map(|feed| &mut *feed.sequence))?;

        let (mut batch, mut recorded) = (Batch::default(), 0);
        let (mut ring_targets, mut logit_rows) = (Vec::new(), Vec::new());
        for Feed { sequence, tokens, tentative, logits } in feeds.iter_mut() {
            let (position, rows) = (sequence.position, tokens.len());
            self.pages.reserve(&mut sequence.pages, position + rows)?;
            let record = tentative.then_some(recorded);
            recorded += if *tentative { rows as u32 } else { 0 };
            let segment = Segment {
                rows: rows as u32,
                position: position as u32,
                state: sequence.slot,
                record,
                ..Segment::default()
            };
            sequence.fed = Some(batch.add(&mut self.program, &sequence.pages, segment));
            logit_rows.extend((batch.rows - *logits) as u32..batch.rows as u32);
            let ring_row = |at| sequence.ingested.map_or(u32::MAX, |_| self.capacity.ring_row(sequence.slot, at));
            ring_targets.extend((position..position + rows).map(ring_row));
        }
        let batch = batch.finish(&mut self.program);
        let capturing = self.drafter.as_ref().filter(|_| ring_targets.iter().any(|&row| row != u32::MAX));
        let ring_targets = self.program.add_words(ring_targets);
        let logit_rows = self.program.add_words(logit_rows);

        let tokens = feeds.iter().flat_map(|feed| feed.tokens).copied();
        let flow = self.target.forward(&mut self.program, &self.scratch, batch, tokens, |flow, layer| {
            if let Some(drafter) = capturing {
                drafter.capture(flow, layer, ring_targets);
            }
        });
        if logit_rows.len > 0 {
            self.target.logits(flow, logit_rows, self.logits.buffer);
        }
        self.program.switch(Side::Device, None);
        Ok(())
    }

    /// Moves each sequence past the rows that it keeps, and records what brings its recurrent state there.
    /// Rejected rows need no undoing in the KV cache or the ring: nothing reads past the position.
    pub fn commit(&mut self, kept: &mut [Kept]) {
        let recurrent = self.target.delta_layers().next().is_some();
        let (mut replayed, mut redecoded, mut redecoded_tokens) = (Batch::default(), Batch::default(), Vec::new());
        for Kept { sequence, tokens, redecode } in kept {
            let Some(fed) = sequence.fed.take() else { continue };
            let segment = Segment { rows: tokens.len() as u32, ..fed };
            sequence.position += tokens.len();
            if fed.record.is_none() || !recurrent {
                continue;
            }
            if *redecode && segment.rows < fed.rows {
                redecoded.add(&mut self.program, &sequence.pages, Segment { record: None, ..segment });
                redecoded_tokens.extend_from_slice(tokens);
            } else {
                replayed.add(&mut self.program, &PageTable::default(), segment);
            }
        }
        if replayed.rows > 0 {
            let batch = replayed.finish(&mut self.program);
            self.target.replay(&mut self.program, batch);
        }
        if redecoded.rows > 0 {
            let batch = redecoded.finish(&mut self.program);
            self.target.forward(&mut self.program, &self.scratch, batch, redecoded_tokens, |_, _| {});
        }
        self.program.switch(Side::Device, None);
    }

    /// Copies the recurrent state and shares the pages. `None` if every checkpoint is taken.
    pub fn save(&mut self, sequence: &mut Sequence) -> Result<Option<Checkpoint>> {
        if self.spare_states.is_empty() {
            return Ok(None);
        }
        self.ingest([&mut *sequence].into_iter())?;
        let position = sequence.position;
        Ok(self.spare_states.pop().map(|state| {
            self.copy_state(sequence.slot, state);
            let pages = self.pages.share(&sequence.pages, position);
            Checkpoint {
                position,
                state,
                pages,
                window_pages: self.window_pages.share(&sequence.window_pages, position),
            }
        }))
    }

    /// Whether discarding `checkpoint` would free a page.
    pub fn alone_holds_a_page(&self, checkpoint: &Checkpoint) -> bool {
        self.pages.is_last_page_unshared(&checkpoint.pages)
    }

    pub fn discard(&mut self, checkpoint: Checkpoint) {
        self.spare_states.push(checkpoint.state);
        self.pages.release_all(checkpoint.pages);
        self.window_pages.release_all(checkpoint.window_pages);
    }

    /// Moves an empty sequence to a checkpoint. It takes one free page.
    pub fn resume(&mut self, sequence: &mut Sequence, checkpoint: &Checkpoint) -> Result<()> {
        let position = checkpoint.position;
        sequence.position = position;
        sequence.ingested = sequence.ingested.map(|_| position);
        sequence.pages = self.pages.share(&checkpoint.pages, position);
        sequence.window_pages = self.window_pages.share(&checkpoint.window_pages, position);
        let page = self.pages.own_tail(&mut sequence.pages, position)?;
        let window_page = self.window_pages.own_tail(&mut sequence.window_pages, position)?;
        self.copy_pages(page, window_page);
        self.copy_state(checkpoint.state, sequence.slot);
        Ok(())
    }

    pub(super) fn copy_pages(&mut self, page: Option<(u32, u32)>, window_page: Option<(u32, u32)>) {
        let drafter_layers = self.drafter.iter().flat_map(|drafter| drafter.attention_layers());
        for (layer, side) in self.target.attention_layers().chain(drafter_layers.map(|layer| (layer, Side::Device))) {
            if let Some(copy) = if layer.mask.window.is_some() { window_page } else { page } {
                self.program.switch(side, None);
                layer.copy_page(&mut self.program, copy);
            }
        }
    }

    pub(super) fn copy_state(&mut self, from: u32, to: u32) {
        for (layer, side) in self.target.delta_layers() {
            self.program.switch(side, None);
            layer.copy_state(&mut self.program, from, to);
        }
        self.program.switch(Side::Device, None);
    }
}
