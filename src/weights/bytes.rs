//! Shared bytes: a mapped file, an embedded one, or a tensor made in memory.

use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, OnceLock};

use super::stamp::Stamp;

/// A shared view of mapped, embedded or owned bytes. It has no particular alignment.
#[derive(Clone)]
pub(crate) struct Bytes {
    store: Arc<Backing>,
    range: Range<usize>,
}

type Fill = Box<dyn FnOnce() -> Bytes + Send>;
type FillRows = Arc<dyn Fn(Range<usize>) -> Vec<u8> + Send + Sync>;

pub(super) struct MappedFile {
    pub path: PathBuf,
    /// From when it was mapped.
    pub stamp: Stamp,
    pub map: memmap2::Mmap,
}

/// Some rows of a tensor of which any rows can be made by themselves.
struct Rows {
    fill: FillRows,
    row_bytes: usize,
    range: Range<usize>,
    made: OnceLock<Vec<u8>>,
}

enum Backing {
    Mapped(MappedFile),
    #[cfg(any(test, feature = "demo"))]
    Static(&'static [u8]),
    Owned(Vec<u8>),
    Lazy(LazyLock<Bytes, Fill>),
    Rows(Rows),
    /// The header of a file that has not been downloaded.
    Header(Vec<u8>),
}

impl Bytes {
    fn whole(store: Backing, len: usize) -> Self {
        Self { store: Arc::new(store), range: 0..len }
    }

    pub(super) fn map(file: &File, path: &Path) -> io::Result<Self> {
        let stamp = Stamp::of(file)?;
        // SAFETY: the mapping is read-only. That nobody rewrites a model while it is in use is a documented condition.
        let map = unsafe { memmap2::Mmap::map(file) }?;
        let len = map.len();
        Ok(Self::whole(Backing::Mapped(MappedFile { path: path.into(), stamp, map }), len))
    }

    /// The file that this is a view of, and the view's offset in it.
    pub(super) fn place(&self) -> Option<(&MappedFile, usize)> {
        if let Backing::Mapped(file) = &*self.store { Some((file, self.range.start)) } else { None }
    }

    #[cfg(any(test, feature = "demo"))]
    pub(super) fn embedded(bytes: &'static [u8]) -> Self {
        Self::whole(Backing::Static(bytes), bytes.len())
    }

    /// `len` bytes that are made when they are first read, and freed with their last view.
    pub(super) fn lazy<B: Into<Self>>(len: usize, fill: impl FnOnce() -> B + Send + 'static) -> Self {
        Self::whole(Backing::Lazy(LazyLock::new(Box::new(|| fill().into()))), len)
    }

    /// Like [`lazy`](Self::lazy), but a slice makes and holds only its own rows. So a tensor that is read slice by
    /// slice is never in memory as a whole.
    pub(super) fn by_rows(
        rows: usize,
        row_bytes: usize,
        fill: impl Fn(Range<usize>) -> Vec<u8> + Send + Sync + 'static,
    ) -> Self {
        let all = Rows { fill: Arc::new(fill), row_bytes, range: 0..rows, made: OnceLock::new() };
        Self::whole(Backing::Rows(all), rows * row_bytes)
    }

    /// A file of `len` bytes, of which only the `header` is at hand. A view reads as its share of that, so those of
    /// tensors have their lengths and no bytes.
    pub(super) fn with_only(header: Vec<u8>, len: usize) -> Self {
        Self::whole(Backing::Header(header), len)
    }

    /// Whether all of this view can be read.
    pub(super) fn is_at_hand(&self) -> bool {
        !matches!(&*self.store, Backing::Header(header) if self.range.end > header.len())
    }

    /// The length, without reading or making the bytes.
    pub fn len(&self) -> usize {
        self.range.len()
    }

    /// A part of this view. The range must lie within it.
    pub fn slice(&self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.len());
        let (start, end) = (self.range.start + range.start, self.range.start + range.end);
        match &*self.store {
            Backing::Rows(Rows { fill, row_bytes, range: rows, made }) if made.get().is_none() => {
                let (first, last) = (start / row_bytes, end.div_ceil(*row_bytes));
                let (range, skipped) = (rows.start + first..rows.start + last, first * row_bytes);
                let own = Rows { fill: fill.clone(), row_bytes: *row_bytes, range, made: OnceLock::new() };
                Self { store: Arc::new(Backing::Rows(own)), range: start - skipped..end - skipped }
            }
            _ => Self { store: self.store.clone(), range: start..end },
        }
    }

    /// Takes mapped pages out of this process's resident set. The bytes stay readable.
    pub fn release(&self) {
        if let Backing::Lazy(lazy) = &*self.store
            && let Some(made) = LazyLock::get(lazy)
        {
            made.slice(self.range.clone()).release();
        }
        #[cfg(unix)]
        if let Backing::Mapped(MappedFile { map, .. }) = &*self.store {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the range lies in a read-only mapping of a file, so dropped pages come back with the same bytes.
            // The call is only advice: when it fails, the pages stay.
            let _ = unsafe { map.unchecked_advise_range(advice, self.range.start, self.len()) };
        }
        #[cfg(windows)]
        if let Backing::Mapped(_) = &*self.store {
            // SAFETY: the range lies in the mapping. Unlocking pages that are not locked only takes them out of the
            // working set, and reports an error that says so.
            unsafe { windows_sys::Win32::System::Memory::VirtualUnlock(self.as_ptr().cast(), self.len()) };
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        let len = bytes.len();
        Self::whole(Backing::Owned(bytes), len)
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let all = match &*self.store {
            Backing::Mapped(file) => &file.map[..],
            #[cfg(any(test, feature = "demo"))]
            Backing::Static(bytes) => bytes,
            Backing::Owned(bytes) => bytes,
            Backing::Lazy(bytes) => &bytes[..],
            Backing::Rows(rows) => rows.made.get_or_init(|| (rows.fill)(rows.range.clone())),
            Backing::Header(header) => {
                return &header[self.range.start.min(header.len())..self.range.end.min(header.len())];
            }
        };
        &all[self.range.clone()]
    }
}
