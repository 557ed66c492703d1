//! Reference-counted pages of KV cache, shared by sequences and checkpoints.

use crate::Result;
use crate::backend::PAGE;
use crate::error::error;

pub(super) struct PagePool {
    references: Vec<u32>,
    /// Reused last in, first out, so that memory never touched stays uncommitted.
    free: Vec<u32>,
}

/// The pages of one sequence or checkpoint, from position 0.
#[derive(Debug, Default)]
pub(super) struct PageTable {
    pub pages: Vec<u32>,
    /// The pages before this one have left a sliding window and are no longer held.
    first_held: usize,
}

impl PageTable {
    /// A table of pages that no pool counts.
    pub fn of(pages: Vec<u32>) -> Self {
        Self { first_held: pages.len(), pages }
    }

    pub fn first_held(&self) -> usize {
        self.first_held
    }
}

impl PagePool {
    pub fn new(pages: usize) -> Self {
        Self { references: vec![0; pages], free: (0..pages as u32).rev().collect() }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn is_last_page_unshared(&self, table: &PageTable) -> bool {
        table.pages.last().is_some_and(|&page| self.references[page as usize] == 1)
    }

    fn take(&mut self) -> Result<u32> {
        let page = self.free.pop().ok_or_else(|| error!(Internal, "the KV cache has no free page"))?;
        self.references[page as usize] = 1;
        Ok(page)
    }

    fn release(&mut self, page: u32) {
        self.references[page as usize] -= 1;
        if self.references[page as usize] == 0 {
            self.free.push(page);
        }
    }

    /// Gives `table` pages for its first `positions`, and returns the new ones.
    pub fn reserve<'a>(&mut self, table: &'a mut PageTable, positions: usize) -> Result<&'a [u32]> {
        let before = table.pages.len();
        while table.pages.len() * PAGE < positions {
            table.pages.push(self.take()?);
        }
        Ok(&table.pages[before..])
    }

    /// Lets go of all pages after the first `kept`. None may have left a window.
    pub fn truncate(&mut self, table: &mut PageTable, kept: usize) {
        table.pages.drain(kept..).for_each(|page| self.release(page));
    }

    /// Lets go of the pages that lie wholly before `position`.
    pub fn release_before(&mut self, table: &mut PageTable, position: usize) {
        while table.first_held < (position / PAGE).min(table.pages.len()) {
            self.release(table.pages[table.first_held]);
            table.first_held += 1;
        }
    }

    pub fn release_all(&mut self, mut table: PageTable) {
        self.release_before(&mut table, usize::MAX);
    }

    /// Another hold on the first `positions` of `table`, for reading. The last page may be partial: its owner goes on
    /// appending to it, which leaves the shared positions as they are.
    pub fn share(&mut self, table: &PageTable, positions: usize) -> PageTable {
        let pages = table.pages[..positions.div_ceil(PAGE).min(table.pages.len())].to_vec();
        for &page in &pages[table.first_held..] {
            self.references[page as usize] += 1;
        }
        PageTable { pages, first_held: table.first_held }
    }

    /// Makes a shared table fit for appending at `position`. Returns the page to copy, and where to.
    pub fn own_tail(&mut self, table: &mut PageTable, position: usize) -> Result<Option<(u32, u32)>> {
        let Some(last) = table.pages.last_mut().filter(|_| !position.is_multiple_of(PAGE)) else { return Ok(None) };
        let shared = std::mem::replace(last, self.take()?);
        self.release(shared);
        Ok(Some((shared, *last)))
    }
}
