//! What an operation runs with, and the checks of the tables that it indexes.

use std::cell::{Cell, Ref, RefCell, RefMut};

use bytemuck::Pod;

use super::memory::{Buffers, Memory, Parts};
use super::packed::WeightStore;
use super::pool::Pool;
use super::simd::Path;
use crate::Result;
use crate::backend::{Buffer, Counters, Extent, Op, Pass, Segment, Span};
use crate::error::{ensure, error};

pub(super) struct Context<'a> {
    pub path: Path,
    pub pool: &'a Pool,
    pub buffers: &'a Buffers,
    pub weights: &'a WeightStore,
    /// Memory that one operation's tasks share.
    pub workspace: &'a RefCell<Option<Memory>>,
    pub counters: &'a Cell<Counters>,
    pub pass: &'a Pass,
    /// Those of the operation at hand.
    pub extents: &'a [Extent<'a>],
}

impl<'a> Context<'a> {
    /// Checks that the operation's tables lie within the pass.
    pub fn check_tables(&self, mut op: Op) -> Result<()> {
        op.words_mut().map(|words| self.words(*words)).transpose()?;
        op.batch_mut().map(|batch| self.segments(*batch)).transpose().map(drop)
    }

    /// The buffer's shape, if it holds what the operation uses of it, and the words that it uses.
    pub fn parts(&self, buffer: Buffer) -> Result<(Parts, usize)> {
        let own = self.extents.iter().filter(|extent| *extent.buffer == buffer);
        let (parts, words) = own.fold((1, 0), |(parts, words), it| (it.parts.max(parts), it.words.max(words)));
        Ok((self.buffers.parts(buffer, parts, words)?, words))
    }

    /// What the operation uses of a buffer.
    pub fn read<T: Pod>(&self, buffer: Buffer) -> Result<Ref<'a, [T]>> {
        let len = 4 * self.parts(buffer)?.1 / size_of::<T>();
        Ok(Ref::map(self.buffers.whole(buffer)?, |all| &all[..len]))
    }

    pub fn write<T: Pod>(&self, buffer: Buffer) -> Result<RefMut<'a, [T]>> {
        let len = 4 * self.parts(buffer)?.1 / size_of::<T>();
        Ok(RefMut::map(self.buffers.whole_mut(buffer)?, |all| &mut all[..len]))
    }

    pub fn read_optional(&self, buffer: Option<Buffer>) -> Result<Option<Ref<'a, [f32]>>> {
        buffer.map(|buffer| self.read(buffer)).transpose()
    }

    pub fn words(&self, span: Span) -> Result<&'a [u32]> {
        self.pass.words.get(span.range()).ok_or_else(|| error!(Internal, "{span:?} is outside the pass's words"))
    }

    pub fn segments(&self, span: Span) -> Result<&'a [Segment]> {
        let segments = self.pass.segments.get(span.range());
        let segments = segments.ok_or_else(|| error!(Internal, "{span:?} is outside the pass's segments"))?;
        ensure!(segments.iter().all(|segment| self.pass.has_sound_lineage(segment)), Internal, "a tree is malformed");
        Ok(segments)
    }

    /// Segments that cover their rows in order, and the number of those rows.
    pub fn batch(&self, span: Span) -> Result<(&'a [Segment], usize)> {
        let (segments, mut rows) = (self.segments(span)?, 0);
        for segment in segments {
            ensure!(
                segment.first_row as usize == rows && segment.rows > 0,
                Internal,
                "a batch's rows are not in order"
            );
            rows += segment.rows as usize;
        }
        Ok((segments, rows))
    }

    /// `len` words of the workspace, which grows if it must.
    pub fn workspace<T: Pod>(&self, len: usize) -> Result<RefMut<'a, [T]>> {
        let mut workspace = self.workspace.borrow_mut();
        if workspace.as_ref().map_or(0, |memory| memory.view::<T>().len()) < len {
            let bytes = len.saturating_mul(size_of::<T>());
            *workspace = Some(Memory::new("the CPU's workspace", bytes)?);
            count_allocation(self.counters, bytes as u64);
        }
        Ok(RefMut::map(workspace, |memory| memory.as_mut().map_or(&mut [][..], |memory| &mut memory.view_mut()[..len])))
    }
}

pub(super) fn count_allocation(counters: &Cell<Counters>, bytes: u64) {
    counters.update(|old| Counters {
        allocations: old.allocations + 1,
        allocated_bytes: old.allocated_bytes + bytes,
        ..old
    });
}
