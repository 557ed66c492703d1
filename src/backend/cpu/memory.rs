//! Memory straight from the system, and the buffers made of it.

use std::cell::{Ref, RefCell, RefMut};
use std::ops::Range;

use bytemuck::Pod;
use memmap2::MmapMut;

use super::simd::LINE;
use crate::Result;
use crate::backend::Buffer;
use crate::error::{ensure, error};

const HUGE_PAGE: usize = 2 << 20;

/// Zeroed whole cache lines, which take up no room until they are touched.
pub(super) struct Memory {
    map: MmapMut,
    start: usize,
    len: usize,
}

impl Memory {
    pub fn new(label: &str, bytes: usize) -> Result<Self> {
        let failure = |cause: &dyn std::fmt::Display| error!(OutOfMemory, "no {bytes} bytes for {label}: {cause}");
        let len = bytes.max(1).checked_next_multiple_of(LINE).ok_or_else(|| failure(&"too large"))?;
        Ok(Self { map: MmapMut::map_anon(len).map_err(|cause| failure(&cause))?, start: 0, len })
    }

    /// Memory that will be written whole. Huge pages make it quicker to fill and to stream.
    pub fn dense(label: &str, bytes: usize) -> Result<Self> {
        if bytes < HUGE_PAGE {
            return Self::new(label, bytes);
        }
        let Self { map, .. } = Self::new(label, bytes.saturating_add(HUGE_PAGE))?;
        let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        // Only advice: small pages work too.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, bytes / HUGE_PAGE * HUGE_PAGE);
        Ok(Self { map, start, len: bytes.next_multiple_of(LINE) })
    }

    pub fn view<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.map[self.start..][..self.len - self.len % size_of::<T>()])
    }

    pub fn view_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map[self.start..][..self.len - self.len % size_of::<T>()])
    }
}

/// Room for weights, which stay to the end. Small matrices share slabs, so that they too lie in huge pages.
#[derive(Default)]
pub(super) struct Arena {
    slabs: Vec<Memory>,
    /// What is left of the shared slab.
    free: Place,
}

/// Bytes in an [`Arena`].
#[derive(Clone, Default)]
pub(super) struct Place {
    slab: usize,
    bytes: Range<usize>,
}

impl Arena {
    const SLAB: usize = 32 * HUGE_PAGE;

    pub fn take(&mut self, label: &str, bytes: usize) -> Result<Place> {
        if bytes > Self::SLAB / 8 {
            return self.add_slab(label, bytes);
        }
        let padded = bytes.max(1).next_multiple_of(LINE);
        if padded > self.free.bytes.len() {
            self.free = self.add_slab(label, Self::SLAB)?;
        }
        let start = self.free.bytes.start;
        self.free.bytes.start += padded;
        Ok(Place { slab: self.free.slab, bytes: start..start + bytes })
    }

    fn add_slab(&mut self, label: &str, bytes: usize) -> Result<Place> {
        self.slabs.push(Memory::dense(label, bytes)?);
        Ok(Place { slab: self.slabs.len() - 1, bytes: 0..bytes })
    }

    pub fn view(&self, place: &Place) -> &[u8] {
        &self.slabs[place.slab].view()[place.bytes.clone()]
    }

    pub fn view_mut(&mut self, place: &Place) -> &mut [u8] {
        &mut self.slabs[place.slab].view_mut()[place.bytes.clone()]
    }
}

/// The shape of a buffer, in words.
#[derive(Clone, Copy)]
pub(super) struct Parts {
    pub count: usize,
    pub len: usize,
    /// From one part to the next: whole cache lines.
    pub stride: usize,
}

struct Entry {
    label: String,
    parts: Parts,
    memory: RefCell<Memory>,
}

/// Every view is checked, so a wrong handle, a wrong size, or an output that is also an input gives an error.
#[derive(Default)]
pub(super) struct Buffers(Vec<Entry>);

impl Buffers {
    /// Also returns the bytes taken.
    pub fn add(&mut self, label: &str, count: usize, part_bytes: usize) -> Result<(Buffer, usize)> {
        let stride = part_bytes.div_ceil(LINE) * (LINE / 4);
        let bytes = stride.saturating_mul(4).saturating_mul(count);
        let memory = RefCell::new(Memory::new(label, bytes)?);
        self.0.push(Entry { label: label.into(), parts: Parts { count, len: part_bytes.div_ceil(4), stride }, memory });
        Ok((Buffer(self.0.len() as u32 - 1), bytes))
    }

    fn entry(&self, buffer: Buffer) -> Result<&Entry> {
        self.0.get(buffer.0 as usize).ok_or_else(|| error!(Internal, "there is no buffer {}", buffer.0))
    }

    /// The buffer's shape, if it has at least `count` parts of `len` words.
    pub fn parts(&self, buffer: Buffer, count: usize, len: usize) -> Result<Parts> {
        let Entry { label, parts, .. } = self.entry(buffer)?;
        ensure!(
            count <= parts.count && len <= parts.len,
            Internal,
            "{label} holds {} x {} words, and an operation needs {count} x {len}",
            parts.count,
            parts.len
        );
        Ok(*parts)
    }

    /// All parts, one after another.
    pub fn whole<T: Pod>(&self, buffer: Buffer) -> Result<Ref<'_, [T]>> {
        let Entry { label, memory, .. } = self.entry(buffer)?;
        Ok(Ref::map(memory.try_borrow().map_err(|_| used_twice(label))?, Memory::view))
    }

    pub fn whole_mut<T: Pod>(&self, buffer: Buffer) -> Result<RefMut<'_, [T]>> {
        let Entry { label, memory, .. } = self.entry(buffer)?;
        Ok(RefMut::map(memory.try_borrow_mut().map_err(|_| used_twice(label))?, Memory::view_mut))
    }
}

fn used_twice(label: &str) -> crate::Error {
    error!(Internal, "an operation writes {label} and also uses it for something else")
}
