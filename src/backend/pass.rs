//! A recorded pass: operations, and the tables that they index.

use std::time::Duration;

use super::{Buffer, Op};

/// The keys in one page of a KV cache. An attention chunk is a fixed number of whole pages.
pub(crate) const PAGE: usize = 64;

/// A run of entries in one of a pass's tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub(crate) struct Span {
    pub start: u32,
    pub len: u32,
}

impl Span {
    pub fn range(self) -> std::ops::Range<usize> {
        self.start as usize..self.start as usize + self.len as usize
    }
}

/// Rows of one sequence: consecutive positions, or a tree. A batch is a [`Span`] of segments, which cover its rows in order from 0.
/// No sequence is in a batch twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Segment {
    pub first_row: u32,
    pub rows: u32,
    /// The position of the first row. At 0 the recurrent state counts as zero, whatever its entry holds.
    pub position: u32,
    /// In `words`: the page that holds positions `i * PAGE..`, from i = 0. Pages that no row can see hold any value.
    pub pages: Span,
    /// The sequence's entry in the recurrent-state buffers.
    pub state: u32,
    /// `None`: the delta net advances the state over all rows. `Some(row)`: it leaves the state as it is, and records
    /// its inputs from that row of the record on, for [`Op::DeltaReplay`].
    pub record: Option<u32>,
    /// In `words`: for a tree, each row's parent, which is an earlier row. A row's position is then `position` plus its
    /// depth, its place in the KV cache is `position` plus its index, and it gets the bits that its path would give as
    /// a chain. The delta net needs a `record` for a tree, and attention must be causal.
    pub parents: Span,
    /// In `words`: for [`Op::DeltaReplay`] and [`Op::MoveKv`], the rows of a tree that are kept, if not its first.
    pub path: Span,
}

/// Operations in order, with their tables. What changes from round to round is in the tables.
#[derive(Clone, Debug, Default)]
pub(crate) struct Pass {
    pub ops: Vec<Op>,
    /// Row lists, page lists, and data to write.
    pub words: Vec<u32>,
    pub segments: Vec<Segment>,
}

impl Pass {
    pub fn clear(&mut self) {
        self.ops.clear();
        self.words.clear();
        self.segments.clear();
    }

    pub fn push(&mut self, op: Op) {
        self.ops.push(op);
    }

    pub fn add_words(&mut self, words: impl IntoIterator<Item = u32>) -> Span {
        let start = self.words.len() as u32;
        self.words.extend(words);
        Span { start, len: self.words.len() as u32 - start }
    }

    pub fn add_segments(&mut self, segments: impl IntoIterator<Item = Segment>) -> Span {
        let start = self.segments.len() as u32;
        self.segments.extend(segments);
        Span { start, len: self.segments.len() as u32 - start }
    }

    /// Records a write to the start of `buffer`.
    pub fn write(&mut self, buffer: Buffer, words: impl IntoIterator<Item = u32>) {
        let data = self.add_words(words);
        self.push(Op::Write { buffer, part: 0, offset: 0, data });
    }

    pub fn words(&self, span: Span) -> &[u32] {
        &self.words[span.range()]
    }

    pub fn segments(&self, batch: Span) -> &[Segment] {
        &self.segments[batch.range()]
    }

    /// The position of each row of a batch.
    pub fn positions(&self, batch: Span) -> Vec<usize> {
        let positions = |segment: &Segment| {
            let (first, lineage) = (segment.position as usize, self.lineage(segment));
            (0..segment.rows as usize).map(move |row| first + lineage.depth(row))
        };
        self.segments(batch).iter().flat_map(positions).collect()
    }

    /// The rows that a batch covers.
    pub fn rows(&self, batch: Span) -> usize {
        self.segments(batch).last().map_or(0, |last| (last.first_row + last.rows) as usize)
    }
}

/// What a pass gives back to the host.
#[derive(Clone, Debug, Default)]
pub(crate) struct Results {
    /// The data of every [`Op::Read`], in order.
    pub words: Vec<u32>,
    /// For every [`Op::Mark`], the device's time since the mark before it or the start of the pass.
    /// Empty on a device that cannot tell.
    pub marks: Vec<Duration>,
}
